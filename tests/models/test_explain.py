"""Feature contributions against exact Shapley values, and the reasons that are made from them."""

import re
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chainlift

FEATURES = ["noise", "idle_days", "=tier", "constant", "spend_before"]


def sample_experiment(row_count, seed, confounding=0.0):
    """The coupon's uplift interacts `idle_days` with the tier, and the mail has none."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"noise": rng.normal(size=row_count), "idle_days": rng.integers(300, size=row_count)})
    table["=tier"], table["constant"] = rng.choice(["gold", "basic"], row_count), 1
    table["spend_before"] = np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count))
    prognosis = table.spend_before.fillna(-1)
    is_treated = rng.random(row_count) < expit(0.7 + confounding * (prognosis + table.idle_days / 150 - 1))
    table["offer"] = np.where(is_treated, rng.choice(["coupon", "mail"], row_count), "none")
    uplift = (table.idle_days > 150) * np.where(table["=tier"] == "gold", 0.4, 0.2)
    table["order"] = rng.random(row_count) < 0.5 * expit(prognosis) + uplift * (table.offer == "coupon")
    return table.assign(spend=table.order * rng.lognormal(3 + 0.3 * prognosis, 0.5))


CUSTOMERS = sample_experiment(300, 1)[FEATURES]


@cache
def fit_model(name, confounding=0.0):
    table, settings = sample_experiment(9_000, 0, confounding), {"auto": {"sweeps": 50}, "tarnet": {"max_epochs": 3}}
    model = chainlift.MODELS[name](control="none", **settings.get(name, {}))
    return model.fit(table[FEATURES], table.order, treatment=table.offer, value=table.spend)


def compute_shapley_values(model, rows, stage):
    """Average over every order of the features, from each of the other customers as the background."""
    names, values = [name for name in FEATURES if name != "constant"], np.zeros((len(rows), 2, len(FEATURES)))
    repeated = rows.loc[rows.index.repeat(len(CUSTOMERS))].reset_index(drop=True)
    background = pd.concat([CUSTOMERS] * len(rows), ignore_index=True)

    @cache
    def compute_mean(known):
        uplift = model.predict(background.assign(**{name: repeated[name] for name in known}), stage)
        return uplift.reshape(len(rows), -1, 2).mean(axis=1)

    for order in (orders := list(permutations(names))):
        for count, name in enumerate(order):
            change = compute_mean(frozenset(order[: count + 1])) - compute_mean(frozenset(order[:count]))
            values[:, :, FEATURES.index(name)] += change / len(orders)
    return values


@pytest.mark.parametrize("stage", [None, "value"])
@pytest.mark.parametrize("case", [("auto",), ("auto", 1.0), ("x-learner",), ("tarnet",)])
def test_contributions_sum_to_the_prediction_and_approximate_shapley_values(case, stage):
    model = fit_model(*case)
    contributions, uplift = model.explain(CUSTOMERS, stage), model.predict(CUSTOMERS, stage)
    assert contributions.shape == (len(CUSTOMERS), 2, len(FEATURES) + 1)
    np.testing.assert_allclose(contributions.sum(axis=2), uplift, atol=1e-5)
    np.testing.assert_allclose(contributions[:, :, -1] - uplift.mean(axis=0), 0, atol=0.3 * uplift.std())
    expected = compute_shapley_values(model, CUSTOMERS[:20], stage)
    assert np.std(contributions[:20, :, :-1] - expected) < 0.3 * expected.std()


def test_a_targeted_log_is_explained_through_its_propensity_score():
    assert (
        fit_model("auto", 1.0).fitted.posterior.mean.propensity_index
        and not fit_model("auto").fitted.posterior.mean.propensity_index
    )


def test_features_without_an_effect_get_almost_nothing():
    sizes = dict(
        zip(
            fit_model("auto").feature_names_in_,
            np.abs(fit_model("auto").explain(CUSTOMERS)).mean(axis=(0, 1)),
            strict=False,
        )
    )
    assert sizes["constant"] == 0 and sizes["noise"] < 0.03 * sizes["idle_days"]


@pytest.mark.parametrize("name", ["auto", "x-learner"])
def test_a_rows_contributions_do_not_depend_on_the_other_rows(name):
    model = fit_model(name)
    np.testing.assert_allclose(model.explain(CUSTOMERS[7:8]), model.explain(CUSTOMERS)[7:8], atol=1e-6)


def test_reasons_name_the_largest_contributions_with_the_customers_values():
    model, scores = fit_model("auto"), chainlift.score(fit_model("auto"), CUSTOMERS, reasons=6).to_pandas()
    value, order = (model.explain(CUSTOMERS, stage)[:, 0, :-1] for stage in ("value", "order"))
    for row, text in enumerate(scores.reason_1_coupon):
        name, given, amount, points = re.fullmatch(
            r"(\S+) (?:= (\S+)|is empty): (\S+) spend(?: \((\S+) points\))?", text
        ).groups()
        feature = np.abs(value[row]).argmax()
        assert name == FEATURES[feature]
        expected = CUSTOMERS[name][row]
        assert (
            given == expected
            if name == "=tier"
            else float(given or "nan") == pytest.approx(expected, rel=1e-3, nan_ok=True)
        )
        assert float(amount) == pytest.approx(value[row, feature], rel=0.05)
        assert float(points or 0) == pytest.approx(100 * order[row, feature], rel=0.05, abs=0.005)
    assert scores.reason_5_coupon.isna().all() and scores.reason_6_mail.isna().all()


def test_the_send_list_gives_reasons_for_the_offer_and_none_for_control(tmp_path):
    model = fit_model("auto")
    send_list = chainlift.plan(model, CUSTOMERS, cost={"coupon": 2, "mail": 0.01}, reasons=2)
    table, scores = send_list.to_frame(), chainlift.score(model, CUSTOMERS, reasons=2).to_pandas()
    assert {"none", "coupon"} <= set(table.arm) and table.reason_1[table.arm == "none"].isna().all()
    for arm in ("coupon", "mail"):
        assert table.reason_2[table.arm == arm].tolist() == scores[f"reason_2_{arm}"][table.arm == arm].tolist()
    send_list.save(tmp_path / "plan.csv")
    assert "\"'=tier = gold: +" in (text := (tmp_path / "plan.csv").read_text()) and '"=tier' not in text


def test_reasons_for_a_plan_that_treats_nobody_are_empty():
    table = chainlift.plan(fit_model("auto"), CUSTOMERS, cost={"coupon": 999, "mail": 999}, reasons=1).table
    assert table["reason_1"].null_count == len(CUSTOMERS)


def test_reasons_need_a_model_a_treatment_and_a_valid_count():
    with pytest.raises(chainlift.DataError, match="reasons needs a model"):
        chainlift.plan(None, CUSTOMERS, scores={"coupon": "noise"}, reasons=1)
    with pytest.raises(chainlift.DataError, match="from 0 to 100, but is -1"):
        chainlift.score(fit_model("auto"), CUSTOMERS, reasons=-1)
    with pytest.raises(chainlift.DataError, match="without a treatment"):
        chainlift.SLearner().fit(CUSTOMERS, CUSTOMERS.noise > 0).explain(CUSTOMERS)
