"""Effects in the groups that `segment` names, against the simulator's truth."""

import numpy as np
import pytest
from common import NUMERIC_FEATURES, ROLES, is_near
from interval_coverage import QuickLearner

import chainlift

OPTIONS = ROLES | {"features": NUMERIC_FEATURES, "cost": {"coupon_a": 0.4, "coupon_b": 0.8}, "margin": 0.3}


@pytest.fixture(scope="module")
def simulation():
    return chainlift.simulate(30_000, seed=5, targeting=0.5)


@pytest.fixture(scope="module")
def run(simulation):
    return chainlift.run(simulation.table, model=QuickLearner(), segment="member,days_since_order", **OPTIONS)


def evaluate_rule(table, segment):
    table = table.assign(rule=np.where(table.days_since_order > 90, "coupon_b", "none"))
    return chainlift.evaluate(None, table, policy="rule", segment=segment, **OPTIONS)


def test_effects_match_the_truth_in_each_group_of_a_targeted_log(simulation, run):
    is_member = np.asarray(simulation.table["member"])
    for group in run.evaluation.segments[:2]:
        rows = is_member == (group.label.lower() == "true")
        truth = (simulation.funnel[rows, 1:] - simulation.funnel[rows, :1]).mean(axis=0).T.ravel()
        assert group.rows == rows.sum() and len(group.effects) == 6
        assert all(is_near(effect.effect, value) for effect, value in zip(group.effects, truth, strict=False))


def test_groups_add_up_to_the_totals(run):
    evaluation = run.evaluation
    groups = [group for group in evaluation.segments if group.column == "days_since_order"]
    assert len(groups) == 4 and sum(group.plan_gain.value for group in groups) == pytest.approx(
        evaluation.plan.gain.value
    )
    effects = [[effect.effect.value for effect in group.effects] for group in groups]
    expected = [effect.effect.value for effect in evaluation.audit.effects]
    np.testing.assert_allclose(np.average(effects, axis=0, weights=[group.rows for group in groups]), expected)


def test_groups_appear_in_every_output(run):
    assert "Effects per customer by member" in str(run) and "The gain by member" in run.evaluation._render_page()
    assert len(run.to_frame("segment_effects")) == 6 * len(run.evaluation.to_dict()["segments"]) == 36


@pytest.fixture(scope="module")
def trial():
    return chainlift.simulate(8_000, seed=6).table.to_pandas()


def test_few_numbers_get_a_group_each_and_a_group_without_control_gets_no_figure(trial):
    table = trial.assign(visits=np.arange(len(trial)) % 3 * 5.0)
    table.loc[:99, "visits"], table.loc[table.index[table.offer == "coupon_b"][-3:], "visits"] = np.nan, 20
    groups = evaluate_rule(table, "visits").segments
    assert [group.label for group in groups] == ["0", "5", "10", "20", "empty"]
    assert np.isnan([groups[3].plan_gain.value, *(effect.effect.value for effect in groups[3].effects)]).all()


@pytest.mark.parametrize("column", ["click", "spend", "offer", "opened", "refunded"])
def test_a_column_from_after_the_offer_is_refused(trial, column):
    rng = np.random.default_rng(0)
    opened = rng.random(len(trial)) < np.where(trial.offer == "none", 0.3, 0.5)
    table = trial.assign(opened=opened, refunded=(trial.order == 1) & (rng.random(len(trial)) < 0.5))
    with pytest.raises(chainlift.DataError, match=f"'{column}'.*before the offer"):
        evaluate_rule(table, column)


def test_segments_need_a_treatment_and_an_existing_column(trial):
    with pytest.raises(chainlift.DataError, match="segment is for choosing among arms"):
        chainlift.run(trial, funnel="click", features=NUMERIC_FEATURES, segment="member")
    with pytest.raises(chainlift.DataError, match="chanel"):
        evaluate_rule(trial, "chanel")


def test_a_group_without_orders_gets_no_interval_on_its_value(trial):
    is_small = (np.arange(len(trial)) < 30) & (trial.order == 0)
    small = evaluate_rule(trial.assign(town=np.where(is_small, "small", "large")), "town").segments[1]
    assert [np.isnan(effect.effect.high) for effect in small.effects] == [False] * 4 + [True] * 2
