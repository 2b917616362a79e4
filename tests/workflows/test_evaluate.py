import numpy as np
import pytest
from common import NUMERIC_FEATURES, ROLES, get_effect, is_near
from interval_coverage import QuickLearner

import chainlift

SCORES = {"coupon_a": "a", "coupon_b": "b"}
ROLES_WITHOUT_VALUE = {**ROLES, "value": None, "features": NUMERIC_FEATURES}


@pytest.fixture(scope="module")
def training_log():
    return chainlift.simulate(30_000, seed=1).table.to_pandas()


@pytest.fixture(scope="module")
def model(training_log):
    return chainlift.fit(
        training_log, model=QuickLearner(), **ROLES, features=NUMERIC_FEATURES, cost={"coupon_a": 1, "coupon_b": 2}
    )


@pytest.fixture(scope="module")
def later():
    simulation = chainlift.simulate(40_000, seed=2, control_share=0.7)
    uplift = simulation.funnel[:, 1:, 1] - simulation.funnel[:, :1, 1]
    return simulation, simulation.table.to_pandas().assign(a=uplift[:, 0], b=uplift[:, 1])


def test_the_estimated_gain_matches_the_plans_true_gain_on_a_later_experiment(model, later):
    simulation, log = later
    arm = chainlift.plan(model, log, budget=9000).table["arm"].to_pandas().map(simulation.arms.index)
    profit = simulation.value - [0, 1, 2]
    evaluation = chainlift.evaluate(model, log, budget=9000)
    assert is_near(evaluation.plan.gain, (profit[np.arange(len(log)), arm] - profit[:, 0]).sum())
    assert "“coupon_b” costs 2 to send" in evaluation.constraints


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(3000)])
def test_training_rows_are_rejected_in_any_order_or_subset(model, training_log, rows):
    with pytest.raises(chainlift.DataError, match="was fitted on"):
        chainlift.evaluate(model, training_log[rows])


def test_the_same_customers_in_a_new_experiment_are_accepted(model, training_log):
    redrawn = chainlift.simulate(30_000, seed=3).table.to_pandas()
    repeated = training_log.assign(**{name: redrawn[name] for name in ("click", "order", "spend")})
    assert chainlift.evaluate(model, repeated).evaluation_row_count == 30_000


def test_giving_everyone_an_arm_is_worth_that_arms_effect(later):
    evaluation = chainlift.evaluate(None, later[1].assign(rule="coupon_a"), policy="rule", **ROLES_WITHOUT_VALUE)
    assert vars(evaluation.plan.gain) == pytest.approx(vars(get_effect(evaluation.audit, "coupon_a", "order") * 40_000))
    assert not evaluation.plan.beats_baselines


def test_a_policy_is_evaluated_without_bias_under_unequal_arms_and_compared_with_scores(later):
    log = later[1].assign(rule=lambda rows: np.where(rows.days_since_order > 90, "coupon_b", "none"))
    evaluation = chainlift.evaluate(None, log, scores=SCORES, policy="rule", **ROLES_WITHOUT_VALUE)
    assert is_near(evaluation.others[0].gain, log.b[log.rule != "none"].sum())
    assert is_near(evaluation.plan.gain, log[["a", "b"]].max(axis=1).clip(0).sum())


def test_scores_five_times_too_large_have_a_calibration_slope_of_a_fifth(later):
    log = later[1]
    quality = chainlift.evaluate(
        None, log.assign(a=5 * log.a, b=5 * log.b), scores=SCORES, **ROLES_WITHOUT_VALUE
    ).quality[-1]
    assert is_near(quality.slope, 0.2) and quality.slope.high < 0.3 and quality.qini.low > 0


def test_two_scores_get_a_paired_difference(model, later):
    log = later[1]
    evaluation = chainlift.evaluate(model, log.assign(a=-log.a, b=-log.b), scores=SCORES)
    assert [quality for quality in evaluation.quality if quality.outcome == "order"][-1].qini_lead.low > 0


def test_inflated_uplift_is_calibrated_at_a_rare_outcome():
    from chainlift.predictors.composites import CalibratedFunnel
    from chainlift.stats.calibration import Calibration

    class InflatedLearner(QuickLearner):
        def learn(self, dataset, seed, context):
            return CalibratedFunnel(
                super().learn(dataset, seed, context), Calibration(np.ones(2), np.zeros((2, 2)), np.full((2, 2), 5.0))
            )

    def simulate_rare_orders(rows, seed):  # a twentieth of the orders: control's rate is 0.3%
        simulation = chainlift.simulate(rows, seed=seed)
        log = simulation.table.to_pandas()
        log["order"] &= np.random.default_rng(seed).random(rows) < 0.05
        return log, (simulation.funnel[:, 2, 1] - simulation.funnel[:, 0, 1]) / 20

    (log, _), (calibration_log, _), (new, truth) = (
        simulate_rare_orders(150_000, 4),
        simulate_rare_orders(150_000, 5),
        simulate_rare_orders(20_000, 6),
    )
    raw = InflatedLearner(control="none").fit(log[NUMERIC_FEATURES], log[["click", "order"]], treatment=log.offer)
    assert np.polyfit(raw.predict(new)[:, 1], truth, 1)[0] < 0.3
    assert np.mean((raw.predict(new)[:, 1] - truth) ** 2) > 10 * truth.var()
    for calibrated in (
        chainlift.fit(log, model=InflatedLearner(), **ROLES_WITHOUT_VALUE),
        chainlift.calibrate(raw, calibration_log),
    ):
        assert np.mean((calibrated.predict(new)[:, 1] - truth) ** 2) < truth.var()
        assert calibrated.predict(new)[:, 1].mean() == pytest.approx(truth.mean(), rel=0.4)


def test_a_missing_score_or_an_unknown_arm_in_a_policy_raises(later):
    log = later[1][:2000]
    with pytest.raises(chainlift.DataError, match=r"'a'.*2,000 rows"):
        chainlift.evaluate(None, log.assign(a=np.nan), scores=SCORES, **ROLES_WITHOUT_VALUE)
    with pytest.raises(chainlift.DataError, match=r"'rule'.*'coupon_c'"):
        chainlift.evaluate(None, log.assign(rule="coupon_c"), policy="rule", **ROLES_WITHOUT_VALUE)
