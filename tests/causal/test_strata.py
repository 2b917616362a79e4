import numpy as np
import pandas as pd
import pytest
from common import covers_truth, get_finding_kinds, get_message, is_near

import chainlift
from chainlift.cli import main


def create_ramp(trial, fraction):
    progress = trial.rng.random(trial.row_count)
    launched = pd.Timestamp("2025-02-01") + pd.to_timedelta(40 * progress, "D")
    return trial.add_outcomes(trial.draw_mask(fraction(progress)), 0.05 + 0.4 * progress, launched=launched.floor("s"))


@pytest.mark.parametrize("options", [{}, {"time": "launched"}, {"drop": "launched"}, {"features": "activity"}])
@pytest.mark.parametrize("fraction", [lambda x: np.where(x < 0.3, 0.05, 0.6), lambda x: 0.1 + 0.8 * x])
def test_a_ramp_up_is_stratified_whatever_the_role_of_its_time(create_trial, fraction, options):
    create_ramp(trial := create_trial(1), fraction)
    audit = trial.audit(**options)
    assert audit.arms["promo"].rates["bought"] - audit.arms["holdback"].rates["bought"] > 0.08
    assert covers_truth(audit, 0) and "unresolved" not in get_finding_kinds(audit)
    assert "periods of 'launched' are strata" in " ".join(audit.design)


def test_readout_uses_the_same_design(create_trial):
    table = create_ramp(trial := create_trial(2), lambda x: 0.1 + 0.8 * x)
    readout = chainlift.readout(table, **trial.roles)
    assert is_near(readout.readings[1].change, 0, 3) and "are strata" in str(readout)


def test_periods_with_one_arm_are_left_out_and_restrict_no_plan(create_trial):
    table = create_ramp(trial := create_trial(3), lambda x: np.select([x < 0.2, x > 0.7], [0, 1], 0.5))
    assert covers_truth(audit := trial.audit(time="launched"), 0) and "rows are left out" in get_message(
        audit, "strata"
    )
    assert trial.fit(time="launched").fitted.support is None and len(table) == audit.rows


@pytest.mark.parametrize("options", [{}, {"time": "launched"}])
def test_a_before_and_after_comparison_has_no_overlap(create_trial, options):
    create_ramp(trial := create_trial(4), lambda x: x > 0.5)
    assert "almost no overlap" in get_message(trial.audit(**options), "unresolved")


def test_fractions_that_alternate_by_weekday_are_stratified(create_trial):
    day = (trial := create_trial(5, 12_000)).rng.integers(42, size=12_000)
    weekend = day % 7 >= 5
    trial.add_outcomes(trial.draw_mask(0.3 + 0.4 * weekend), 0.1 + 0.3 * weekend, day=day)
    assert covers_truth(audit := trial.audit(), 0) and "unresolved" not in get_finding_kinds(audit)


def write_files(directory, tables):
    for index, subset in enumerate(tables):
        subset.to_csv(directory / f"part{index}.csv", index=False)
    return directory


def test_files_with_different_fractions_are_strata_but_row_order_is_only_a_finding(create_trial, tmp_path):
    trial, late = create_trial(6), np.arange(6_000) >= 2_500
    treated = trial.draw_mask(np.where(late, 0.2, 0.85))
    table = trial.add_outcomes(treated, 0.05 + 0.3 * late + 0.06 * treated)
    assert covers_truth(trial.audit(write_files(tmp_path, [table[~late], table[late]])), 0.06)
    assert "row-order" in get_finding_kinds(stacked := trial.audit()) and not covers_truth(stacked, 0.06)


@pytest.mark.parametrize("key", ["group", "bought"])
@pytest.mark.parametrize("split_by_key", [True, False])
def test_files_that_were_cut_or_sorted_by_arm_or_outcome_change_nothing(create_trial, tmp_path, key, split_by_key):
    treated = (trial := create_trial(7)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.3 + 0.25 * treated).sort_values(key)
    tables = [subset for _, subset in table.groupby(key if split_by_key else np.arange(6_000) // 1_700)]
    assert covers_truth(audit := trial.audit(write_files(tmp_path, tables)), 0.25) and audit.findings == []


@pytest.mark.parametrize(
    ("fraction", "split", "expected"),
    [
        (0.55, (), True),
        (0.7, (), False),
        (0.55, {"promo": 0.55, "holdback": 0.45}, False),
        (0.7, {"promo": "75%"}, True),
    ],
)
def test_the_sample_ratio_is_tested(create_trial, fraction, split, expected):
    (trial := create_trial(8)).add_outcomes(trial.draw_mask(fraction), 0.2)
    audit = trial.audit(split=split)
    assert ("sample-ratio" in get_finding_kinds(audit)) == expected
    assert "Nothing looks wrong" not in str(audit) and "Checked:" in str(audit)


def test_a_split_must_add_up(create_trial):
    (trial := create_trial(9, 200)).add_outcomes(trial.draw_mask(0.5), 0.2)
    with pytest.raises(chainlift.DataError, match="`split` must give each of"):
        trial.audit(split={"promo": 0.5, "holdback": 0.2})


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("exposure_ts", lambda times: times.astype("datetime64[s]").astype(int)),
        ("week", lambda times: times.dt.strftime("%Y-W%W")),
    ],
)
def test_a_dropped_time_need_not_be_a_date(create_trial, name, convert):
    table = create_ramp(trial := create_trial(10), lambda x: 0.1 + 0.8 * x)
    table[name] = convert(table.pop("launched"))
    assert covers_truth(trial.audit(drop=name), 0)


@pytest.mark.parametrize(
    "arguments",
    ["--split promo=0.9 holdback=0.1", "--split promo=0.9 --split holdback=0.1", "--split=promo=90%,holdback=10%"],
)
def test_the_command_takes_a_split_in_any_usual_form(create_trial, tmp_path, capsys, arguments):
    (trial := create_trial(11, 600)).add_outcomes(trial.draw_mask(0.7), 0.2).to_csv(
        path := tmp_path / "log.csv", index=False
    )
    assert (
        main(["audit", *arguments.split(), str(path), *(f"--{key}={value}" for key, value in trial.roles.items())]) == 0
    )
    assert "against 90.0%" in " ".join(capsys.readouterr().out.split())


def test_a_rollout_file_is_left_out_and_the_others_are_strata(create_trial, tmp_path):
    trial, file = create_trial(12, 12_000), np.repeat([0, 1, 2], [2_000, 2_000, 8_000])
    treated = trial.draw_mask(np.array([0.8, 0.2, 1])[file])
    table = trial.add_outcomes(treated, np.array([0.1, 0.4, 0.02])[file] + 0.05 * treated)
    assert covers_truth(trial.audit(write_files(tmp_path, [subset for _, subset in table.groupby(file)])), 0.05)


def test_a_nominal_propensity_does_not_hide_a_ramp_up(create_trial):
    table = create_ramp(trial := create_trial(13), lambda x: 0.1 + 0.8 * x)
    assert covers_truth(trial.audit(table.assign(nominal=0.5), propensity="nominal"), 0)


def test_a_date_that_the_offer_moves_is_not_a_period_beside_a_declared_time(create_trial):
    treated = (trial := create_trial(14)).draw_mask(0.5)
    delay, start = trial.rng.exponential(np.where(treated, 2, 10)), pd.Timestamp("2025-02-01")
    times = {"sent": start - pd.to_timedelta(trial.rng.integers(5, size=6_000), "D")}
    trial.add_outcomes(treated, 0.6 * np.exp(-delay / 10), **times, responded=start + pd.to_timedelta(delay, "D"))
    assert covers_truth(trial.audit(time="sent", drop="responded"), 0.2)


def test_arms_tested_in_different_periods_are_offerable_to_all_rows(create_trial):
    day = (trial := create_trial(15, 10_000)).rng.integers(20, size=10_000)
    treated = trial.draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.2 * (day >= 10) + 0.2 * treated * (day < 10), day=day)
    table.loc[treated & (day >= 10), "group"] = "gift"
    result = chainlift.run(table, model="t-learner", **trial.roles, time="day", worth=10, cost={"promo": 1, "gift": 1})
    assert result.plan.rows["promo"] > 9_500 and is_near(result.evaluation.plan.gain, 10_000, 3)


def test_a_ramp_up_over_few_clusters_is_stratified(create_trial):
    store = (trial := create_trial(16)).rng.integers(40, size=6_000)
    treated, late = np.r_[np.arange(20) % 5 == 0, np.arange(20) % 4 > 0][store], store >= 20
    trial.add_outcomes(treated, 0.08 + 0.2 * late, store_id=store, week=late + 1)
    assert covers_truth(audit := trial.audit(), 0) and "strata" in get_finding_kinds(audit)
