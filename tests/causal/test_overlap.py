import json

import numpy as np
import pytest
from common import covers_truth, get_finding_kinds, get_message
from scipy.special import expit

import chainlift
from chainlift.causal.support import Support
from chainlift.io.table import Table

RULES = {
    "threshold": lambda rows: rows.activity > 0.3,
    "oblique": lambda rows: rows.activity + rows.tenure / 20 > 2.5,
    "nested": lambda rows: np.where(rows.plan == "max", rows.activity > -1, rows.tenure > 40),
}


@pytest.mark.parametrize("options", [{}, {"drop": "activity,tenure"}, {"design": "observational"}])
@pytest.mark.parametrize("rule", RULES)
def test_a_deterministic_rule_raises(create_trial, rule, options):
    (trial := create_trial(1, 3_000)).add_outcomes(RULES[rule](trial.table), expit(trial.table.activity - 1))
    with pytest.raises(chainlift.DataError, match="almost no overlap"):
        trial.fit(**options)
    assert np.isnan(trial.audit(**options).effects[0].effect.value)


@pytest.mark.parametrize("options", [{}, {"drop": "activity"}])
@pytest.mark.parametrize(("below", "above"), [(0, 0.5), (0, 1), (0.5, 1)])
def test_effects_are_estimated_where_arms_overlap(create_trial, below, above, options):
    activity = (trial := create_trial(2)).table.activity
    treated = trial.draw_mask(np.select([activity < -0.5, activity > 0.8], [below, above], 0.5))
    trial.add_outcomes(treated, 0.6 * expit(3 * activity) + 0.1 * treated)
    audit = trial.audit(**options)
    assert (
        covers_truth(audit, 0.1)
        and "unresolved" not in get_finding_kinds(audit)
        and "'activity'" in get_message(audit, "overlap")
    )


def test_a_flag_that_forces_the_offer_is_a_rule_if_the_rest_is_split_evenly(create_trial):
    vip = (trial := create_trial(3)).draw_mask(0.2)
    trial.add_outcomes(vip | trial.draw_mask(0.5), 0.1 + 0.4 * vip, vip=vip)
    assert covers_truth(trial.audit(), 0)


def test_a_row_gets_only_arms_with_support(create_trial, tmp_path):
    trial = create_trial(4)
    treated = trial.draw_mask(0.5 * (trial.table.tenure > 15))
    trial.add_outcomes(treated, 0.1 + 0.3 * treated)
    trial.fit(worth=20, cost={"promo": 0.5}).save(path := tmp_path / "model.chainlift")
    customers = create_trial(5).table
    plan = chainlift.plan(path, customers)
    assert ((plan.to_frame().arm == "promo") == (customers.tenure > 15)).all()
    stored = Support.from_dict(json.loads(json.dumps(plan.prices["support"])))
    assert (stored.compute_allowed(Table.from_data(customers))[:, 1] == (customers.tenure > 15)).all()
    assert "tenure" in plan.prices["columns"]


def test_strata_that_name_people_are_not_stored(create_trial):
    person = (trial := create_trial(6, 2_000)).rng.integers(500, size=2_000)
    trial.add_outcomes(trial.draw_mask(0.5), 0.2, user=person, contact=[f"p{index}@example.org" for index in person])
    assert trial.fit(strata="contact").fitted.support is None


def test_a_forced_offer_raises_where_no_split_explains_it(create_trial):
    vip = (trial := create_trial(7, 12_000)).draw_mask(0.25)
    trial.add_outcomes(vip | trial.draw_mask(0.7), 0.1 + 0.4 * vip, vip=vip)
    assert "'vip'" in get_message(trial.audit(), "unresolved") and covers_truth(trial.audit(design="observational"), 0)


def test_the_recommendation_allows_for_customers_who_always_got_the_offer(create_trial):
    vip = (trial := create_trial(8)).draw_mask(0.2)
    table = trial.add_outcomes(vip | trial.draw_mask(0.5), 0.1 + 0.4 * vip, vip=vip)
    job = {"model": "t-learner", "worth": 5, "cost": {"promo": 1}, **trial.roles}
    result = chainlift.run(table, **job)
    assert result.plan.rows["promo"] == vip.sum() and "treat nobody" not in str(result)
    with pytest.raises(chainlift.DataError, match=r"keep an offer.*`any_arm=True`"):
        chainlift.run(table, **job, budget=100)
