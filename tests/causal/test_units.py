import numpy as np
import pandas as pd
import pytest
from common import covers_truth, get_finding_kinds, get_message

import chainlift


def create_cluster_trial(trial, unit_count, name_unit):
    unit = trial.rng.integers(unit_count, size=trial.row_count)
    treated, rate = trial.rng.random(unit_count) < 0.5, trial.rng.beta(1, 3, unit_count)
    return trial.add_outcomes(treated[unit], rate[unit], site=name_unit(unit))


@pytest.mark.parametrize("options", [{}, {"drop": "site"}])
@pytest.mark.parametrize(
    ("unit_count", "name_unit"), [(45, lambda unit: unit), (2_500, lambda unit: unit.astype(str) + "h")]
)
def test_a_detected_unit_gives_the_intervals_of_a_declared_one(create_trial, unit_count, name_unit, options):
    create_cluster_trial(trial := create_trial(1), unit_count, name_unit)
    detected, declared = (trial.audit(**roles).effects[0].effect for roles in (options, {"cluster": "site"}))
    assert detected.error == pytest.approx(declared.error, rel=0.02)


def test_a_detected_unit_leaves_arms_and_costs_per_customer(create_trial):
    table = create_cluster_trial(trial := create_trial(2), 50, lambda unit: unit)
    model = trial.fit(worth=1, cost={"promo": 0.001})
    assert model.fitted.roles.cluster is None
    plan = chainlift.plan(model, table.drop(columns="site"), cost={"promo": 0.5}, worth=10_000, explore=0.5, seed=0)
    assert set(plan.to_frame().expected_cost) == {0, 0.5}


def test_a_few_misassigned_rows_do_not_hide_the_unit(create_trial):
    table = create_cluster_trial(trial := create_trial(3), 40, lambda unit: unit)
    table.loc[trial.draw_mask(0.02), "group"] = "promo"
    assert "'site'" in get_message(trial.audit(), "clusters")


def test_randomised_days_are_units(create_trial):
    day = (trial := create_trial(4)).rng.integers(50, size=6_000)
    timestamp = pd.Timestamp("2025-06-01") + pd.to_timedelta(day + trial.rng.random(6_000), "D")
    trial.add_outcomes(day % 2 == 0, trial.rng.beta(2, 6, 50)[day], at=timestamp)
    assert covers_truth(audit := trial.audit(), 0) and "a day of 'at'" in " ".join(audit.design)


def test_a_threshold_on_a_whole_number_is_not_a_unit(create_trial):
    (trial := create_trial(5)).add_outcomes(trial.table.tenure > 25, 0.2)
    assert "clusters" not in get_finding_kinds(audit := trial.audit()) and "no overlap" in get_message(
        audit, "unresolved"
    )


def test_ids_logged_under_two_arms_are_left_out(create_trial):
    treated = (trial := create_trial(6)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.3 * treated)
    copies = table[:2_000].assign(group=lambda rows: np.where(rows.group == "promo", "holdback", "promo"))
    audit = trial.audit(pd.concat([table, copies]).sample(frac=1, random_state=0))
    assert covers_truth(audit, 0.3) and get_message(audit, "mixed-ids").startswith("2,000 of the 6,000 ids")


@pytest.mark.parametrize("id_count", [700, 12_000])
def test_ids_that_were_randomised_on_each_row_stay(create_trial, id_count):
    treated = (trial := create_trial(7)).draw_mask(0.3)
    trial.add_outcomes(treated, 0.1 + 0.3 * treated, user=trial.rng.integers(id_count, size=6_000))
    assert covers_truth(audit := trial.audit(), 0.3) and get_finding_kinds(audit) == {"repeated-ids"}


def test_repeated_rows_with_one_outcome_are_not_independent_assignments(create_trial):
    treated = (trial := create_trial(8)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.3 * treated)
    copies = table[:4_000].assign(group=trial.rng.choice(["promo", "holdback"], 4_000))
    assert covers_truth(audit := trial.audit(pd.concat([table, copies])), 0.3) and "mixed-ids" in get_finding_kinds(
        audit
    )
