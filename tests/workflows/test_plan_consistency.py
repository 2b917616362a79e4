"""The advice, the headline, the curve and the send list describe the same plan."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from common import is_near
from interval_coverage import QuickLearner

import chainlift
from chainlift.cli import main
from chainlift.policy.plan_file import read_prices
from chainlift.predictors.composites import CalibratedFunnel
from chainlift.stats.calibration import Calibration

ROLES = {"treatment": "offer", "control": "none", "funnel": "order", "id": "id", "features": ["x", "z"]}
MONEY = {"worth": 20, "cost": {"a": 1}}


def create_log(row_count, effects=(lambda x: 0.3 * x,), seed=0):
    """Orders have probability 0.3 under control; `effects` gives each offer's uplift from x, uniform on (0, 1)."""
    rng = np.random.default_rng(seed)
    x, arm = rng.random(row_count), rng.integers(len(effects) + 1, size=row_count)
    probability = 0.3 + np.choose(arm, [0 * x, *(effect(x) for effect in effects)])
    columns = {"id": np.arange(row_count), "x": x, "z": rng.random(row_count), "member": rng.random(row_count) < 0.4}
    order = rng.random(row_count) < probability
    spend = order * rng.gamma(8, 2.5, row_count)
    return pd.DataFrame(columns | {"offer": np.array(["none", "a", "b"])[arm], "order": order, "spend": spend})


def run_log(log, model=None, **options):
    return chainlift.run(log, model=model or QuickLearner(), **ROLES | options)


def get_treated(send_list):
    return send_list.table.to_pandas().arm.to_numpy() != "none"


def scale_uplift(predictor, slope):
    return CalibratedFunnel(predictor, Calibration(np.ones(1), np.zeros((1, 1)), np.full((1, 1), slope)))


class UnderfitLearner(QuickLearner):
    """Understates uplift threefold unless it has 10,000 rows, as the fold models here do not."""

    def learn(self, dataset, seed, context):
        return scale_uplift(super().learn(dataset, seed, context), 1.0 if len(dataset) >= 10_000 else 1 / 3)


class NoisyBaselineLearner(QuickLearner):
    """Predicts that every arm's order rate depends on z, which it does not."""

    def learn(self, dataset, seed, context):
        predictor = super().learn(dataset, seed, context)
        coefficients = predictor.coefficients.copy()
        coefficients[2] += 0.15
        return replace(predictor, coefficients=coefficients)


def check_consistency(result):
    evaluation, send_list = result.evaluation, result.plan.table.to_pandas()
    plan, curve = evaluation.plan, evaluation.curve
    assert plan.spend.value == pytest.approx(send_list.expected_cost.sum(), rel=0.05)
    assert result.plan.expected_spend == pytest.approx(send_list.expected_cost.sum())
    assert ("treat nobody" in str(result)) == (send_list.arm == "none").all()
    assert not plan.gain.high < 0
    assert curve.plan in curve.points and curve.plan.gain.value == pytest.approx(plan.gain.value, abs=1e-6)
    assert curve.plan.spend == pytest.approx(plan.spend.value if plan.has_costs else (send_list.arm != "none").sum())
    if curve.most_profitable:
        assert curve.most_profitable in curve.points
        assert result.plan.prices["budget"] is not None or curve.most_profitable == curve.plan
    if (budget := result.plan.prices["budget"]) is not None:
        assert result.plan.expected_spend <= budget * (1 + 1e-6)
    if plan.roi:
        assert plan.roi.value == pytest.approx(plan.gain.value / plan.extra_spend)


def draw_run_arguments(seed):
    rng = np.random.default_rng(seed)
    effects = [np.polynomial.Polynomial(rng.uniform([-0.15, 0], [0.1, 0.25])) for _ in range(2)]
    row_count = int(rng.integers(600, 2_500))
    log, options = create_log(row_count, effects, seed), {"value": "spend", "seed": seed}
    if rng.random() < 0.5:
        row_count = int(rng.integers(50, 4_000))
        options["customers"] = create_log(row_count, seed=seed + 1_000)
    costs = [
        {},
        {"cost": {"a": rng.uniform(0.1, 3), "b": rng.uniform(0.1, 3)}},
        {"cost": {"b": "@z"}},
        {"cost": {"none": 0.1, "a": 0.05, "b": 1}},
        {"redemption_cost": {"a": "5%", "b": "15%"}},
        {"cost": {"a": 0.2}, "redemption_cost": {"a": 1, "b": 4}},
    ][seed % 6]
    limits = {
        "cap": {"a": row_count // 4},
        "eligible": {"b": "member"},
        "holdout": 0.15,
        "explore": 0.05,
        **({"budget": rng.uniform(0.25, 0.6) * row_count} if costs else {}),
    }
    options |= costs | {name: value for name, value in limits.items() if rng.random() < 0.4}
    if costs and "explore" not in options and rng.random() < 0.3:
        options["min_roi"] = rng.uniform(0, 2)
    return log, ["t-learner", QuickLearner(), NoisyBaselineLearner(), QuickLearner()][rng.integers(4)], options


@pytest.mark.filterwarnings("ignore::chainlift.DataWarning")
@pytest.mark.parametrize("seed", range(24))
def test_headline_curve_and_advice_agree_with_the_send_list(seed):
    log, model, options = draw_run_arguments(seed)
    check_consistency(run_log(log, model, **options))


@pytest.fixture(scope="module")
def log():
    return create_log(10_000)


@pytest.fixture(scope="module")
def result(log):
    return run_log(log, UnderfitLearner(), worth=20, cost={"a": 4.5})


def test_folds_that_would_spend_less_are_evaluated_at_the_lists_spend(log, result):
    treated = get_treated(result.plan)
    assert treated.mean() == pytest.approx(0.25, abs=0.1)  # 20 * 0.3 * x > 4.5
    assert result.evaluation.plan.spend.value == pytest.approx(4.5 * treated.sum())
    assert is_near(result.evaluation.plan.gain, (6 * log.x - 4.5)[treated].sum(), 2.5)
    check_consistency(result)


def test_only_a_later_experiment_may_scale_up_the_final_models_uplift(log, result):
    assert result.evaluation.quality[0].raw_slope.low > 1.5
    assert np.polyfit(result.model.predict(log)[:, 0], 0.3 * log.x, 1)[0] == pytest.approx(1, abs=0.2)
    later = create_log(10_000, seed=1)
    underfit = chainlift.fit(log[:6_000], model=UnderfitLearner(), **ROLES)
    slopes = [
        np.polyfit(model.predict(log)[:, 0], 0.3 * log.x, 1)[0]
        for model in (underfit, chainlift.calibrate(underfit, later))
    ]
    assert slopes[0] > 2 and slopes[1] == pytest.approx(1, abs=0.25)


def test_a_list_of_training_rows_is_flagged_and_omits_predicted_gains(result, tmp_path):
    result.plan.save(tmp_path / "plan.csv")
    assert pd.read_csv(tmp_path / "plan.csv").expected_gain.isna().all()
    assert json.loads(result.plan.to_json())["expected_gain"] is None and "Without --customers" in str(result)
    assert "The prediction is" not in str(result.plan)


@pytest.mark.parametrize(
    "options", [{}, {"budget": 900, "holdout": 0.2}, {"redemption_cost": {"a": 1}, "cap": {"a": 400}}]
)
def test_evaluate_measures_the_list_that_allocate_sends(result, options):
    later = create_log(4_000, seed=2)
    send_list = chainlift.plan(result.model, later, seed=0, **options)
    plan = chainlift.evaluate(result.model, later, **options).plan
    assert plan.spend.value == pytest.approx(send_list.expected_spend) and send_list.expected_spend > 0
    assert plan.rows["a"] == pytest.approx(send_list.rows["a"], rel=0.02)


def test_mispredicted_redemption_spend_is_measured_and_baselines_match_it():
    log = create_log(20_000, [lambda x: 0.2 + 0 * x])
    result = run_log(log, NoisyBaselineLearner(), value="spend", redemption_cost={"a": "10%"}, budget=4_000)
    plan, treated_count = result.evaluation.plan, get_treated(result.plan).sum()
    # Each coupon costs 10% of an order of 20 with probability 0.5, and earns 0.2 * 20 before that.
    assert treated_count * 1.0 == pytest.approx(4_000, rel=0.1)
    assert result.evaluation.predicted_spend < 0.8 * plan.spend.value and "That spend is measured" in str(result)
    assert is_near(plan.best_single_arm.gain, 3 * treated_count, 2.5) and is_near(plan.best_single_arm.lead, 0, 2.5)
    check_consistency(result)


@pytest.mark.parametrize("options", [{}, {"explore": 0.2, "holdout": 0.1, "seed": 0}])
def test_a_plan_with_a_significant_loss_is_replaced_by_control(options):
    early, late = create_log(3_500, [lambda x: 0.3 + 0 * x]), create_log(1_500, [lambda x: -0.15 + 0 * x], seed=1)
    log = pd.concat([early, late]).assign(id=np.arange(5_000), day=np.arange(5_000))
    result = run_log(log, time="day", **MONEY, **options)
    assert result.evaluation.withheld.gain.high < 0 and not get_treated(result.plan).any()
    assert not read_prices(result.plan.prices).decide(np.ones((500, 1))).arm.any()
    assert str(result).startswith("Targeting is shown to do worse") and "is not sent" in str(result)
    check_consistency(result)


def test_a_violated_limit_is_reported_first(result):
    weaker = create_log(20_000, [lambda x: 0.06 + 0 * x], seed=3)  # ROI is 20 * 0.06 / 1 - 1 = 0.2
    evaluation = chainlift.evaluate(result.model, weaker, cost={"a": 1}, min_roi=1.5)
    assert str(evaluation).startswith("The plan is shown to miss its minimum ROI of 1.5")
    assert is_near(evaluation.plan.roi, 0.2)
    assert not chainlift.evaluate(result.model, weaker[:4_000], cost={"a": 1}, min_roi=0.1).violations
    rule = chainlift.evaluate(None, weaker[:2_000], policy="member", **ROLES, **MONEY, budget=100, cap={"a": 50})
    assert [violation.option for violation in rule.violations] == ["budget", "cap"]


def test_roi_and_its_minimum_exclude_the_cost_of_control(log):
    result = run_log(log, worth=20, cost={"none": 2, "a": 3}, min_roi=3.5, customers=log)
    plan, treated = result.evaluation.plan, get_treated(result.plan)
    assert result.plan.expected_gain / treated.sum() == pytest.approx(3.5, rel=0.01)
    assert is_near(plan.roi, 6 * log.x[treated].mean() - 1, 2.5) and plan.roi.low > 2
    assert plan.spend.value == pytest.approx(20_000 + treated.sum())


def test_repeating_customers_in_a_list_changes_neither_the_plan_nor_the_headline(log):
    customers = create_log(1_500, seed=4)[["id", "x", "z"]]
    repeated = pd.concat([customers, customers[:700], customers[:200]]).sample(frac=1, random_state=0)
    once, twice = (run_log(log[:3_000], **MONEY, budget=400, customers=table) for table in (customers, repeated))
    for send_list in (twice.plan, chainlift.plan(twice.model, repeated)):
        by_id = send_list.table.to_pandas().groupby("id")
        assert by_id.arm.nunique().max() == 1 and send_list.customers["a"] == 400
        np.testing.assert_allclose(by_id.expected_cost.sum(), once.plan.table["expected_cost"])
    assert twice.evaluation.customers == 1_500 and "Send once to each id" in str(twice)
    assert twice.evaluation.plan.gain.value == pytest.approx(once.evaluation.plan.gain.value)


@pytest.mark.parametrize(("rerandomized", "gain_per_id"), [(True, 20 * 0.2 - 1), (False, 4 * 20 * 0.2 - 1)])
def test_one_offer_earns_one_rows_effect_only_where_ids_were_rerandomized(rerandomized, gain_per_id):
    log = create_log(8_000, [lambda x: 0.2 + 0 * x])
    log = (log if rerandomized else log.sort_values("offer")).assign(id=np.arange(8_000) // 4)
    log = log[log.groupby("id").offer.transform("nunique").eq(1) | rerandomized]
    result = run_log(log, **MONEY, budget=500)
    by_id = result.plan.table.to_pandas().groupby("id")
    assert by_id.arm.nunique().max() == 1 and (by_id.arm.first() == "a").sum() == 500
    assert is_near(result.evaluation.plan.gain, 500 * gain_per_id) and result.evaluation.plan.gain.low > 0
    check_consistency(result)


def test_a_list_with_more_eligible_customers_than_the_experiment_is_matched_by_scaling(log):
    customers = create_log(2_000, seed=5).assign(member=True)
    result = run_log(log[:5_000], worth=20, cost={"a": 0.1}, eligible={"a": "member"}, customers=customers)
    assert is_near(result.evaluation.plan.gain, (6 * customers.x - 0.1)[get_treated(result.plan)].sum(), 2.5)
    assert result.evaluation.customers == 2_000 and "the figures are scaled" in str(result)
    check_consistency(result)


def test_compare_matches_every_fold_to_one_spend(log):
    class LateLearner(QuickLearner):  # in the first three folds, no predicted gain exceeds the cost
        def learn(self, dataset, seed, context):
            return scale_uplift(super().learn(dataset, seed, context), 1.0 if len(dataset) > 7_000 else 0.05)

    comparison = chainlift.compare(log, models={"late": LateLearner()}, **ROLES, worth=20, cost={"a": 3.9})
    assert comparison.models["late"].plan.rows["a"] == pytest.approx(3_500, rel=0.4)


def test_each_campaign_has_its_own_holdout_unless_a_name_or_seed_fixes_it(tmp_path, capsys):
    create_log(2_000).to_csv(data := tmp_path / "list.csv", index=False)

    def allocate(*options):
        paths = ["--out", str(tmp_path / "sent.csv"), "--prices", str(tmp_path / "plan.json")]
        assert main(["allocate", str(data), "--scores", "a=x", "--id", "id", *paths, *options]) == 0
        return pd.read_csv(tmp_path / "sent.csv"), json.loads((tmp_path / "plan.json").read_text())

    (first, plan), (second, _) = allocate("--holdout", "0.2"), allocate("--holdout", "0.2")
    assert ((first.group == "holdout") & (second.group == "holdout")).mean() < 0.08  # 0.04 if independent
    assert f"campaign {plan['campaign']}" in capsys.readouterr().out
    assert allocate("--holdout", "0.2", "--campaign", plan["campaign"])[0].equals(first)
    assert allocate("--holdout", "0.2", "--seed", str(plan["prices"]["seed"]))[0].equals(first)
    assert allocate()[1] == allocate("--seed", "0")[1]
