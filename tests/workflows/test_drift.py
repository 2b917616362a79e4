import warnings

import numpy as np
import pandas as pd
import pytest
from common import NUMERIC_FEATURES, ROLES

import chainlift
from chainlift.cli import main


def draw_customers(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "spend": rng.lognormal(3, 1, rows),
            "height": rng.normal(170, 10, rows),
            "visits": rng.poisson(0.2, rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(18, 80, rows)),
            "opted_in": rng.random(rows) < 0.97,
            "joined": np.datetime64("2024-01-01") + rng.integers(0, 900, rows),
            "channel": rng.choice(["app", "web", "store"], rows, p=[0.6, 0.3, 0.1]),
            "city": [f"s{code}" for code in rng.integers(500, size=rows)],  # near the minimum frequency of a level
        }
    )


def fit_on_customers(rows, seed=0):
    return chainlift.SLearner(max_trees=1).fit(draw_customers(rows, seed), np.arange(rows) % 2).fitted


FITTED = fit_on_customers(2_000)


def find_shifts(*batches, fitted=FITTED):
    drift = fitted.create_drift_monitor()
    for batch in batches:
        drift.add(fitted.encoder.encode(fitted.to_table(batch)))
    return drift.find_shifts()


@pytest.mark.parametrize("training_row_count", [150, 2_000, 30_000])
def test_new_rows_from_the_same_distribution_show_no_shift_at_any_size(training_row_count):
    fitted = fit_on_customers(training_row_count)
    for seed, rows in enumerate([1, 2, 5, 20, 100, 500] * 8 + [3_000, 60_000], 1):
        assert find_shifts(draw_customers(rows, seed), fitted=fitted) == []


@pytest.mark.parametrize(
    ("column", "change", "description"),
    [
        ("spend", lambda values: 100 * values, "higher"),
        ("height", lambda values: values - 7, "lower"),
        ("height", lambda values: 3 * values - 340, "spread differently"),
        ("visits", lambda values: values + 1, "higher"),
        ("age", lambda values: np.nan, "empty in 100% of rows, against 10%"),
        ("opted_in", lambda values: False, "true less often"),
        ("joined", lambda values: values + pd.Timedelta(days=400), "later"),
        ("channel", lambda values: values.replace("web", "site"), "new or rare values in 28% of rows, against 0%"),
        ("channel", lambda values: "store", "'store' in 100% of rows"),
        ("city", lambda values: values + "x", "new or rare values in 100%"),
    ],
)
def test_only_the_shifted_column_is_reported(column, change, description):
    new = draw_customers(2_000, 1)
    (shift,) = find_shifts(new.assign(**{column: change(new[column])}))
    assert shift.column == column
    assert shift.description.startswith(description)


def test_the_distance_is_that_of_two_normals_and_a_small_one_is_ignored():
    new, fitted = draw_customers(50_000, 1), fit_on_customers(20_000)
    assert find_shifts(new.assign(height=new.height + 10), fitted=fitted)[0].distance == pytest.approx(0.383, abs=0.025)
    assert find_shifts(new.assign(height=new.height + 2), fitted=fitted) == []


def test_batches_are_weighted_by_rows_so_that_a_sorted_file_shows_no_shift():
    new = draw_customers(30_000, 1).sort_values("height")
    batches = [new[:4_000], new[4_000:]]
    assert [shift.column for shift in find_shifts(batches[0])] == ["height"]
    assert find_shifts(*batches) == []


def check_filled(rows, fitted=FITTED):
    drift = fitted.create_drift_monitor()
    for batch in (rows[:3], rows[3:]):
        batch_drift = fitted.create_drift_monitor()
        fitted.predict(fitted.to_table(batch), drift=batch_drift)
        drift.merge(batch_drift)
    drift.check_filled()


@pytest.mark.parametrize("value", [None, np.nan, "", "NULL", "NA"])
@pytest.mark.parametrize("column", ["height", "age", "opted_in", "joined", "channel", "city"])
def test_a_column_that_has_become_empty_is_an_error_except_in_a_few_rows(column, value):
    rows = draw_customers(40, 1).assign(**{column: value})
    with pytest.raises(chainlift.DataError, match=rf"^Column '{column}' is empty in 40 of 40 rows[^']*'s training"):
        check_filled(rows)
    check_filled(rows[:6])


def test_one_filled_row_does_not_hide_an_empty_column():
    rows = draw_customers(900, 1)
    with pytest.raises(chainlift.DataError, match="899 of 900"):
        check_filled(rows.assign(height=rows.height[:1]))
    check_filled(rows.assign(height=rows.height[:200], channel="new label"))


@pytest.mark.parametrize("values", [[1.5, 2.5], ["red", "blue"]])
def test_a_sparse_column_must_be_empty_in_more_rows(values):
    def create_rows(row_count):
        return pd.DataFrame({"x": [None] * row_count})

    training = pd.DataFrame({"x": ([None] * 8 + values) * 100})
    fitted = chainlift.SLearner(max_trees=1).fit(training, np.arange(1_000) // 10 % 2).fitted
    check_filled(create_rows(20), fitted)  # 0.8 ** 20 is 0.012
    with pytest.raises(chainlift.DataError, match="filled in 20%"):
        check_filled(create_rows(60), fitted)


def test_score_allocate_and_run_name_the_column(tmp_path, capsys):
    log, unshifted = (chainlift.simulate(2_000, seed=seed).table.to_pandas() for seed in (0, 1))
    shifted, options = (
        unshifted.assign(past_spend=unshifted.past_spend * 100),
        {"model": "s-learner", "features": NUMERIC_FEATURES},
    )
    with pytest.warns(chainlift.DataWarning, match=r"in 'past_spend' \(higher\)\."):
        model = chainlift.run(log, customers=shifted, **options, **ROLES).model
    with warnings.catch_warnings(action="error", category=chainlift.DataWarning):
        chainlift.score(model, unshifted), chainlift.plan(model, unshifted)
    model.save(tmp_path / "m.chainlift")
    shifted.to_csv(tmp_path / "moved.csv", index=False)
    for command in ("score", "allocate"):
        assert (
            main([command, str(tmp_path / "m.chainlift"), str(tmp_path / "moved.csv"), f"--out={tmp_path}/o.csv"]) == 0
        )
        assert capsys.readouterr().err.count("'past_spend' (higher)") == 1

    unshifted.assign(past_spend=None).to_csv(empty_path := tmp_path / "empty.csv", index=False)
    for command in ("score", "allocate"):
        assert main([command, str(tmp_path / "m.chainlift"), str(empty_path), f"--out={tmp_path}/new/o.csv"]) != 0
        assert "'past_spend' is empty in 2,000 of 2,000 rows" in capsys.readouterr().err
        assert not (tmp_path / "new").exists()
    with pytest.raises(chainlift.DataError, match="'past_spend' is empty"):
        chainlift.run(log, customers=empty_path, **options, **ROLES)
