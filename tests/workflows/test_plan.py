import hashlib

import coupon_profit
import numpy as np
import pytest
from common import NUMERIC_FEATURES, ROLES, get_effect, is_near
from interval_coverage import QuickLearner

import chainlift
from chainlift.policy.plan_file import read_prices

COST = {"coupon_a": 1.0, "coupon_b": 2.0}


@pytest.fixture(scope="module")
def model():
    return chainlift.fit(
        chainlift.simulate(60_000, seed=1).table, model=QuickLearner(), **ROLES, features=NUMERIC_FEATURES
    )


@pytest.fixture(scope="module")
def simulation():
    return chainlift.simulate(9000, seed=2, household=3)


def plan_frame(model, table, **options):
    return chainlift.plan(model, table, **options).table.to_pandas()


def test_each_row_gets_the_arm_of_a_reference_calculation(model, simulation):
    customers = simulation.table.to_pandas().assign(postage=np.linspace(0, 2, 9000))
    money = {"cost": {"none": 0.2, "coupon_a": "@postage"}, "redemption_cost": {"coupon_a": 3, "coupon_b": "15%"}}
    send_list = plan_frame(model, customers, **money, worth={"click": 0.5}, margin=0.6)
    funnel, value = model.predict_funnel(customers), model.predict_value(customers)
    cost = np.column_stack([np.full(9000, 0.2), customers.postage + 3 * funnel[:, 1, 1], 0.15 * value[:, 2]])
    profit = 0.6 * (value + 0.5 * funnel[:, :, 0]) - cost
    assert send_list.arm.tolist() == [simulation.arms[arm] for arm in profit.argmax(axis=1)]
    assert send_list.arm.nunique() == 3
    np.testing.assert_allclose(send_list.expected_gain, profit.max(axis=1) - profit[:, 0], atol=1e-9)
    np.testing.assert_allclose(send_list.expected_cost, cost[np.arange(9000), profit.argmax(axis=1)])


def test_the_budget_counts_controls_cost(model, simulation):
    send_list = plan_frame(model, simulation.table, cost={"none": 0.5, **COST}, budget=5000)
    assert 4998 < send_list.arm.map({"none": 0.5, **COST}).sum() <= 5000
    with pytest.raises(chainlift.DataError, match=r"budget of 4,000 cannot be met.*4,500"):
        plan_frame(model, simulation.table, cost={"none": 0.5, **COST}, budget=4000)


def test_caps_eligibility_and_roi_hold_together(model, simulation):
    limits = {"cap": {"coupon_b": 300}, "eligible": {"coupon_a": "channel=app"}, "min_roi": 3}
    send_list = plan_frame(model, simulation.table, cost=COST, keep="channel", **limits)
    assert (send_list.arm == "coupon_b").sum() <= 300 and set(send_list.channel[send_list.arm == "coupon_a"]) == {"app"}
    assert send_list.expected_gain.sum() / send_list.expected_cost.sum() == pytest.approx(3.0, abs=0.01)


def test_a_household_gets_one_arm_and_one_sending_cost(model, simulation):
    send_list = plan_frame(model, simulation.table, cost=COST, budget=700, assign_by="household")
    assert send_list.groupby("household").arm.nunique().max() == 1
    assert (
        send_list.groupby("household").arm.first().map(COST).sum()
        == pytest.approx(send_list.expected_cost.sum())
        == pytest.approx(700, abs=1)
    )


@pytest.mark.parametrize("missing_arm", ["coupon_b", "none"])
def test_no_row_gets_an_arm_that_its_stratum_lacked(missing_arm, simulation):
    log = chainlift.simulate(20_000).table.to_pandas().assign(wave=1)
    log = log[(log.channel != "web") | (log.offer != missing_arm)]
    result = chainlift.run(
        log, model=QuickLearner(), **ROLES, features=NUMERIC_FEATURES, strata="channel,wave", cost=COST, keep="channel"
    )
    customers = simulation.table.to_pandas().assign(wave=2)
    later, unrestricted = (
        plan_frame(result.model, customers, keep="channel", any_arm=any_arm) for any_arm in (False, True)
    )
    for send_list in (result.plan.table.to_pandas(), later):
        assert set(send_list.channel[send_list.arm == missing_arm]) == {"app", "store"}
    assert "web" in set(unrestricted.channel[unrestricted.arm == missing_arm])


def test_stored_money_is_used_unless_overridden(simulation):
    options = {**ROLES, "value": None, "features": NUMERIC_FEATURES, "cost": COST, "worth": 40, "budget": 500}
    model = chainlift.fit(chainlift.simulate(9000).table, model=QuickLearner(), **options)
    assert chainlift.plan(model, simulation.table).expected_spend == pytest.approx(500, abs=1)
    changed = chainlift.plan(model, simulation.table, cost={"Coupon_B": 3}, worth=50, budget=np.inf)
    assert changed.expected_spend > 600
    assert {"“coupon_a” costs 1 to send", "“coupon_b” costs 3 to send", "“order” is worth 50", "no budget"} <= set(
        changed.constraints
    )


def test_external_scores_replace_a_model():
    customers = {"who": ["007", "008", "009"], "up": [0.01, 0.3, 0.2]}
    send_list = plan_frame(
        None, customers, scores={"mail": "up"}, id="who", control="nothing", worth=10, cost={"mail": 1}, budget=1
    )
    assert send_list[["who", "arm"]].to_numpy().tolist() == [["007", "nothing"], ["008", "mail"], ["009", "nothing"]]


def test_draws_are_stable_by_id_and_online_decisions_match_the_list(model, simulation):
    customers, options = (
        simulation.table.to_pandas(),
        {"cost": COST, "budget": 4000, "holdout": 0.1, "explore": 0.2, "seed": 0},
    )
    plan = chainlift.plan(model, customers, **options)
    send_list, shuffled = plan.table.to_pandas(), plan_frame(model, customers.sample(4000, random_state=0), **options)
    assert send_list.expected_cost.sum() <= 4000
    assert shuffled.group.tolist() == send_list.set_index("customer_id").group[shuffled.customer_id].tolist()

    value, cost = model.predict_value(customers), np.array([1.0, 2.0])
    keys = [
        int.from_bytes(hashlib.md5(str(customer_id).encode()).digest()[:8], "little")
        for customer_id in customers.customer_id
    ]
    online = read_prices(plan.prices).decide(value[:, 1:] - value[:, :1] - cost, cost, keys=np.array(keys, np.uint64))
    assert (np.array(simulation.arms)[online.arm] != send_list.arm).sum() <= 5


def test_realised_spend_falls_in_its_interval():
    simulation = chainlift.simulate(9000, seed=2)  # without households, whose random effects the model cannot predict
    model = chainlift.fit(chainlift.simulate(40_000, seed=1).table, model="s-learner", **ROLES)
    plan = chainlift.plan(model, simulation.table, redemption_cost={"coupon_a": 4, "coupon_b": 8}, budget=3000)
    arm = plan.table["arm"].to_pandas().map(simulation.arms.index).to_numpy()
    spent = (np.random.default_rng(0).random((200, 9000)) < simulation.funnel[np.arange(9000), arm, 1]) @ (4.0 * arm)
    low, high = plan.realised_spend
    assert ((low < spent) & (spent < high)).mean() > 0.8 and high - low < 0.6 * spent.mean()


@pytest.fixture(scope="module")
def next_campaign(model):
    """Simulate the responses to a plan with exploration, from the true probabilities."""
    simulation = chainlift.simulate(80_000, seed=3)
    send_list = plan_frame(
        model, simulation.table, cost=COST, budget=60_000, holdout=0.1, explore=0.3, keep=NUMERIC_FEATURES, seed=0
    )
    rows, arm = np.arange(80_000), send_list.arm.map(simulation.arms.index)
    send_list[["click", "order"]] = np.random.default_rng(0).random((80_000, 1)) < simulation.funnel[rows, arm]
    return (
        simulation,
        send_list.assign(spend=send_list.order * simulation.value[rows, arm] / simulation.funnel[rows, arm, 1]),
        arm,
    )


def test_a_run_on_the_next_campaign_recovers_the_true_effects(next_campaign):
    simulation, log, _ = next_campaign
    result = chainlift.run(
        log, model=QuickLearner(), **ROLES | {"treatment": "arm"}, propensity="propensity", drop="group"
    )
    audit, truth = result.evaluation.audit, simulation.funnel[:, 2, 1] - simulation.funnel[:, 0, 1]
    assert audit.excluded_features == ["expected_gain", "expected_cost"]
    assert is_near(get_effect(audit, "coupon_b", "order"), truth.mean(), 3)
    assert not is_near(
        get_effect(audit, "coupon_b", "order"),
        audit.arms["coupon_b"].rates["order"] - audit.arms["none"].rates["order"],
    )
    assert np.corrcoef(result.model.predict(log)[:, 1], truth)[0, 1] > 0.75


def test_a_readout_compares_the_plan_with_its_holdout(next_campaign):
    simulation, log, arm = next_campaign
    readout = chainlift.readout(
        log, treatment="group", control="holdout", funnel="order", value="spend", arm="arm", cost=COST
    )
    readings = {reading.measure: reading for reading in readout.readings if reading.policy == "plan"}
    planned, holdout = log[log.group == "plan"], log[log.group == "holdout"]
    extra = (simulation.value[np.arange(80_000), arm] - simulation.value[:, 0])[planned.index].mean()
    assert readings["order"].relative_change.value == pytest.approx(planned.order.mean() / holdout.order.mean() - 1)
    assert readings["ROI"].level == readout.extra_roi["plan"]
    assert readings["gross return"].level.value == pytest.approx(planned.spend.sum() / planned.expected_cost.sum())
    assert is_near(readings["spend"].change, extra)
    assert is_near(readout.extra_roi["plan"], extra / planned.expected_cost.mean() - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": None, "cost": COST}, "nothing to weigh them against.*`worth`.*`budget`"),
        ({"budget": 10}, "no arm has a cost"),
        ({"cost": {"coupon_c": 1}}, "'coupon_c'.*'coupon_a'"),
        ({"cost": {"coupon_a": "a lot"}}, "`cost` needs a plain number"),
        ({"cost": ["coupon_a=1", "coupon_a=2"]}, "both 1 and 2"),
        ({"worth": 5}, "twice"),
        ({"margin": 30}, "such as 0.3"),
        ({"value": None, "worth": "@spend"}, "'spend' must be known before"),
        ({"value": None, "budget": 5, "redemption_cost": {"coupon_a": "10%"}}, "needs an order value"),
        ({"cap": {"none": 5}}, "names the control"),
        ({"bugdet": 5}, "no option 'bugdet'"),
    ],
)
def test_invalid_money_raises_with_a_remedy(simulation, options, message):
    with pytest.raises(chainlift.DataError, match=message):
        chainlift.run(simulation.table, model=QuickLearner(), **{**ROLES, "features": NUMERIC_FEATURES, **options})


def test_pricing_a_percent_off_coupon_by_row_beats_an_average_cost():
    by_row, _, by_average, _ = coupon_profit.compare_plans(0, "s-learner", rows=40_000)
    assert by_row > max(1.1 * by_average, 0)
