import json

import numpy as np
import pytest
from common import NUMERIC_FEATURES, ROLES, get_effect, get_public_data_path, is_near
from interval_coverage import DESIGNS, QuickLearner, average_results, run_replicate
from irregular_designs import SCENARIOS
from learners import SharedValueLearner

import chainlift
from chainlift.config.options import Limits, Money, Roles
from chainlift.io.table import Table
from chainlift.policy.constraints import build_constraints
from chainlift.policy.costs import Payoffs
from chainlift.predictors.base import Predictor

COSTS = {"cost": {"coupon_a": 0.4, "coupon_b": 0.8}, "margin": 0.3}


def run_table(table, model=None, **options):
    return chainlift.run(table, model=model or QuickLearner(), **{**ROLES, "features": NUMERIC_FEATURES, **options})


def get_arm_indices(plan, simulation):
    return np.array([simulation.arms.index(arm) for arm in plan.table["arm"].to_pylist()])


def compute_true_profit(plan, simulation):
    profit = 0.3 * simulation.value - [0, 0.4, 0.8]
    return (profit[np.arange(len(profit)), get_arm_indices(plan, simulation)] - profit[:, 0]).sum()


@pytest.fixture(scope="module")
def simulation():
    return chainlift.simulate(60_000, seed=1)


@pytest.fixture(scope="module")
def result(simulation):
    return run_table(simulation.table, SharedValueLearner(), **COSTS, budget=8000)


def test_the_headline_is_what_the_plan_earns_from_new_customers(result):
    later = chainlift.simulate(60_000, seed=2)
    plan = chainlift.plan(result.model, later.table)
    assert is_near(result.evaluation.plan.gain, compute_true_profit(plan, later), 2.5)
    assert plan.expected_gain == pytest.approx(compute_true_profit(plan, later), rel=0.3)
    assert 7999 < np.array([0, 0.4, 0.8])[get_arm_indices(plan, later)].sum() <= 8000 + 1e-6


def test_baselines_match_the_plans_spend(result, simulation):
    for arm, (baseline, cost) in enumerate(zip(result.evaluation.plan.single_arms, (0.4, 0.8), strict=True), 1):
        assert is_near(
            baseline.gain, 8000 / cost * (0.3 * (simulation.value[:, arm] - simulation.value[:, 0]).mean() - cost)
        )
    assert str(result).startswith("Targeting is shown to beat the best single arm")


def test_the_curve_passes_through_the_plan_and_peaks_near_the_most_profitable_budget(result):
    plan, curve = result.evaluation.plan, result.evaluation.curve
    spends, gains = np.array([(point.spend, point.gain.value) for point in curve.points]).T
    assert (np.diff(spends) > 0).all() and spends[0] == gains[0] == 0
    assert np.interp(8000, spends, gains) == pytest.approx(plan.gain.value, rel=0.02)
    assert is_near(curve.most_profitable.gain, gains.max(), 1) and gains[-1] < gains.max()


def test_stage_contributions_sum_to_the_effect(result):
    contributions = [stage.estimate.value for stage in result.evaluation.stage_parts if stage.arm == "coupon_b"]
    assert sum(contributions) == pytest.approx(
        get_effect(result.evaluation.audit, "coupon_b", "order").value, abs=1e-12
    )


def test_drivers_segments_and_the_rule_identify_who_responds(result):
    responders = result.evaluation.responders
    assert responders.drivers[0].feature in ("days_since_order", "share_on_sale", "past_spend")
    assert any(text.startswith("days_since_order is over") for text in responders.rule.conditions)
    assert 0.5 * responders.rule.plan_gain.value < responders.rule.gain.value and len(responders.rule.conditions) <= 3
    bargain_hunters = [
        segment for segment in responders.segments if segment.feature == "share_on_sale" and segment.arm == "coupon_b"
    ][-1]
    assert bargain_hunters.conditional_effect.high < 0 < bargain_hunters.effect.low  # the chain bias


def test_the_same_seed_gives_the_same_result():
    table = chainlift.simulate(4000).table
    first, repeated, other = (run_table(table, **COSTS, seed=seed).evaluation.to_json() for seed in (0, 0, 1))
    assert first == repeated != other


@pytest.mark.parametrize("roles", [{}, {"cluster": "household"}, {"time": "joined"}, {"assign_by": "household"}])
def test_no_row_or_unit_is_predicted_by_a_model_fitted_on_it(roles):
    class MemorisingPredictor(Predictor):
        def __init__(self, memorised):
            self.memorised = memorised

        def predict(self, features):
            return np.where(np.isin(features[:, 0], self.memorised)[:, None, None], [[0.5, 0.1], [0.9, 0.9]], 0.1)

    class MemorisingLearner(QuickLearner):
        def learn(self, dataset, seed, context):
            return MemorisingPredictor(dataset.load_features()[dataset.reached[:, 1] & (dataset.arm == 1), 0])

    log = chainlift.simulate(6000, arms=2, household=3).table.to_pandas()
    log["mark"] = np.random.default_rng(0).random(6000)
    if "time" not in roles and roles:
        log["mark"] = log.groupby("household").mark.transform("first")
    evaluation = run_table(log, MemorisingLearner(), features="mark", **roles).evaluation
    assert [
        quality for quality in evaluation.quality if quality.outcome == "order"
    ] == []  # it recognised no row, so ranked none
    assert evaluation.evaluation_row_count == pytest.approx(1800 if "time" in roles else 4800, abs=10)


def test_when_every_arm_harms_the_advice_is_to_treat_nobody():
    result = run_table(chainlift.simulate(30_000, variety=0, effect=-0.8).table, value=None)
    assert result.plan.rows["none"] == 30_000
    assert "the advice is to treat nobody" in str(result)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"budget": 10, "explore": 0.5}, "The budget of 10 cannot be met"),
        ({"cap": {"coupon_a": 10}, "explore": 0.5}, "The cap of 10 on arm 'coupon_a' cannot be met"),
        ({"cap": {"coupon_a": 0.1}}, "whole number"),
    ],
)
def test_a_limit_that_cannot_be_met_is_named_as_it_was_given(limits, message):
    with pytest.raises(chainlift.DataError, match=message):
        run_table(chainlift.simulate(2000).table, **COSTS, **limits)


def test_a_fold_that_cannot_meet_min_roi_does_not_end_the_run():
    class LateLearner(QuickLearner):  # predicts no effect until it is fitted on two folds
        def learn(self, dataset, seed, context):
            return super().learn(dataset, seed, context) if len(dataset) > 3000 else FlatPredictor()

    class FlatPredictor(Predictor):
        def predict(self, features):
            return np.full((len(features), 3, 2), 0.05)

    table = chainlift.simulate(10_000).table
    result = run_table(table, LateLearner(), **COSTS, min_roi=0.7, explore=0.1, seed=0, customers=table)
    assert result.plan.expected_gain >= 0.699 * result.plan.expected_spend > 0
    assert result.evaluation.plan.spend.value == pytest.approx(result.plan.expected_spend)
    options = {**ROLES, **COSTS, "features": NUMERIC_FEATURES, "min_roi": 0.7, "explore": 0.1}
    assert chainlift.compare(table, models={"slow": LateLearner()}, **options).models["slow"].plan.spend.value > 0


def test_the_nearest_plan_keeps_the_draws_and_adds_only_rows_above_min_roi():
    table, money = Table.from_data(chainlift.simulate(500).table), Money(cost=("b=1",), worth=("1",), budget=90)
    constraints = build_constraints(
        table, Roles(funnel=("y",)), ("a", "b"), money, Limits(min_roi=1.9, explore=0.3), None, 0
    )
    gain, cost = np.column_stack([np.zeros(500), np.linspace(0, 2, 500)]), np.tile([0.0, 1.0], (500, 1))
    expected, weight = Payoffs(gain, cost, gain), np.ones(500)
    with pytest.raises(chainlift.DataError, match="minimum ROI"):
        constraints.make_plan(expected, weight)
    drawn = chainlift.allocate(gain[:, 1:], explore=0.3, keys=constraints.keys)
    planned, arm = drawn.group == 0, constraints.find_nearest_plan(expected, weight)
    assert (arm == drawn.arm)[~planned].all() and arm.sum() <= 90
    assert arm[planned].any() and (gain[planned & (arm == 1), 1] > 1.9).all()


def test_drift_in_the_customers_appears_in_the_answer_the_report_and_the_summary(tmp_path):
    log = chainlift.simulate(2000).table.to_pandas()
    with pytest.warns(chainlift.DataWarning, match="Drift"):
        result = run_table(log, "s-learner", customers=log.assign(past_spend=log.past_spend * 100))
    result.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [finding["columns"] for finding in summary["send_list"]["findings"]] == [["past_spend"]]
    assert "may not carry over" in " ".join(summary["answer"]) and "may not carry over" in str(result)
    assert "past_spend&#39; (higher)" in (tmp_path / "report.html").read_text().partition("</header>")[0]
    assert "carry over" not in str(run_table(log, customers=log))


def test_guardrails_are_measured_for_each_arm_and_the_plan():
    log = chainlift.simulate(20_000).table.to_pandas()
    log["left"] = np.random.default_rng(0).random(20_000) < np.where(log.offer == "coupon_b", 0.08, 0.02)
    evaluation = run_table(log, guardrail="left").evaluation
    assert is_near(get_effect(evaluation.audit, "coupon_b", "left"), 0.06) and is_near(
        get_effect(evaluation.audit, "coupon_a", "left"), 0
    )
    assert is_near(evaluation.plan.outcomes["left"], 0.06 * evaluation.plan.rows["coupon_b"])


def test_totals_are_for_the_customers_list(simulation):
    customers = chainlift.simulate(6000, seed=3)
    result = run_table(
        simulation.table, **COSTS, budget=800, customers=customers.table.select(["customer_id", *NUMERIC_FEATURES])
    )
    assert len(result.plan.table) == 6000
    assert is_near(result.evaluation.plan.gain, compute_true_profit(result.plan, customers))


@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_cover_the_truth(design):
    coverage = average_results([run_replicate(design, seed, rows=3000) for seed in range(30)])
    win_rate = coverage.pop("says targeting wins")
    assert (coverage.pop("says imbalanced") > 0.5) == (design == "targeted")
    assert min(coverage.values()) >= 0.8 and np.mean(list(coverage.values())) >= 0.9
    assert design != "no-difference" or win_rate <= 0.1


@pytest.mark.parametrize("design", SCENARIOS)
def test_intervals_cover_the_truth_in_irregular_designs(design):
    coverage = average_results([run_replicate(design, seed, rows=3000) for seed in range(8)])
    assert coverage["stopped"] == 0 and coverage["false claims"] <= 0.25
    assert min(coverage["arm effects"], coverage["plan's gain"]) >= 0.75


def test_ecup_finds_who_responds_to_the_womens_email_on_hillstrom():
    import pandas as pd

    log = pd.read_csv(get_public_data_path("hillstrom.csv"))
    model = chainlift.ECUP(control="No E-Mail").fit(
        log.drop(columns="spend"), log[["visit", "conversion"]], treatment=log.segment
    )
    uplift = model.predict(log, "visit")[:, model.arms_.index("Womens E-Mail") - 1]
    assert uplift[log.womens == 1].mean() - uplift[log.womens == 0].mean() > 0.03


def test_ecup_avoids_the_chain_bias_of_a_model_fitted_on_clickers():
    simulation, later = (chainlift.simulate(rows, arms=2, seed=seed) for rows, seed in ((40_000, 0), (10_000, 1)))
    log, features = simulation.table.to_pandas(), list(simulation.features)
    clickers = log[log.click == 1]
    full_funnel = chainlift.ECUP(control="none").fit(log[features], log[["click", "order"]], treatment=log.offer)
    clickers_only = chainlift.ECUP(control="none").fit(clickers[features], clickers.order, treatment=clickers.offer)
    truth = later.funnel[:, 1, 1] - later.funnel[:, 0, 1]
    uplift, biased_uplift = (model.predict(later.table)[:, 0] for model in (full_funnel, clickers_only))
    bargain_hunters = (later.table["share_on_sale"].to_numpy() > 0.6) & (
        later.table["days_since_order"].to_numpy() < 50
    )
    assert (
        biased_uplift[bargain_hunters].mean()
        < 0
        < uplift[bargain_hunters].mean()
        == pytest.approx(truth[bargain_hunters].mean(), abs=0.03)
    )
    assert np.mean((uplift - truth) ** 2) < 0.4 * truth.var() < np.mean((biased_uplift - truth) ** 2) / 3


def test_rows_of_weight_zero_have_no_influence():
    log = chainlift.simulate(1_500, seed=3).table.to_pandas().assign(weight=np.resize([1.0, 1.0, 0.0], 1_500))
    roles = {"treatment": "offer", "control": "none", "funnel": "order", "value": "spend", "weight": "weight"}
    options = {**roles, "features": "days_since_order", "model": "s-learner", "cost": {"coupon_a": 1}, "budget": 100}
    inflated = log.assign(spend=log.spend.where(log.weight > 0, 1_000 * log.spend))
    plain, other = (chainlift.run(table, **options).evaluation.plan.gain for table in (log, inflated))
    assert plain.error > 0
    assert vars(other) == pytest.approx(vars(plain))
    latest = chainlift.run(log.assign(weight=log.index < 1_000, day=log.index), time="day", **options)
    assert latest.evaluation.evaluation_row_count == 300
