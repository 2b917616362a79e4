import numpy as np
import pytest
from common import ROLES, get_effect, get_finding_kinds, get_public_data_path, is_near

import chainlift


def compute_true_effect(simulation, arm=1):
    return (simulation.funnel[:, arm, -1] - simulation.funnel[:, 0, -1]).mean()


def test_a_valid_experiment_has_no_findings_and_the_true_effects():
    simulation = chainlift.simulate(20_000)
    audit = chainlift.audit(simulation.table, **ROLES)
    assert audit.findings == []
    assert audit.features["joined"] == "date" and audit.features["city"] == "category"
    assert is_near(get_effect(audit, "coupon_b", "order"), compute_true_effect(simulation, 2))
    assert is_near(get_effect(audit, "coupon_b", "spend"), (simulation.value[:, 2] - simulation.value[:, 0]).mean())


def test_leaks_are_excluded_and_strong_features_are_kept():
    simulation = chainlift.simulate(8000)
    log, rng = simulation.table.to_pandas(), np.random.default_rng(0)
    leaks = {
        "delivery_days": np.where(log.order, rng.gamma(2, size=8000), np.nan),
        "opened_coupon": (log.offer != "none") & (rng.random(8000) < 0.1),
        "dwell": log.click * 10 + rng.random(8000),
        "refund": np.where(log.order & (rng.random(8000) < 0.1), "yes", "no"),
    }
    log = log.assign(**leaks, strong=log.click + rng.normal(0, 0.5, 8000), nearly=log.click ^ (rng.random(8000) < 0.02))
    audit = chainlift.audit(log, **ROLES)
    assert set(audit.excluded_features) == set(leaks)
    assert {finding.columns[0] for finding in audit.findings if finding.kind == "leak"} == {*leaks, "nearly"}
    assert [finding.columns for finding in audit.findings if finding.kind == "overlap"] == [("opened_coupon",)]
    assert "dwell" in chainlift.audit(log, **ROLES, features=["dwell", "age"]).features


@pytest.mark.parametrize("direction", [1, -1])
def test_a_count_with_a_smooth_logistic_effect_is_kept(direction):
    rng = np.random.default_rng(0)
    visits = rng.geometric(0.15, 20_000)
    bought = rng.random(20_000) < 1 / (1 + np.exp(direction * (9 - visits)))
    audit = chainlift.audit(
        {"visits": visits, "arm": rng.integers(0, 2, 20_000), "y": bought}, treatment="arm", funnel="y"
    )
    assert list(audit.features) == ["visits"]


def test_undeclared_clusters_are_reported():
    table = chainlift.simulate(3000, household=2).table
    assert [finding.columns for finding in chainlift.audit(table, **ROLES).findings if finding.kind == "clusters"] == [
        ("household",)
    ]
    assert "clusters" not in get_finding_kinds(chainlift.audit(table, **ROLES, cluster="household"))


def test_targeted_assignment_is_detected_and_adjusted_for():
    simulation = chainlift.simulate(40_000, arms=2, targeting=2)
    audit = chainlift.audit(simulation.table, **ROLES)
    effect = get_effect(audit, "coupon_a", "click")
    raw = audit.arms["coupon_a"].rates["click"] - audit.arms["none"].rates["click"]
    assert audit.assignment == "model" and audit.findings[0].columns[0] == "days_since_order"
    assert is_near(effect, np.diff(simulation.funnel[:, :, 0]).mean(), 3) and not is_near(effect, raw, 3)


def test_given_propensities_adjust_without_the_feature_and_treatment_probabilities_raise():
    simulation = chainlift.simulate(40_000, arms=2, targeting=2)
    log = simulation.table.to_pandas().assign(treated=simulation.propensity[:, 1])
    log["own"] = np.where(log.offer == "none", 1 - log.treated, log.treated)
    audit = chainlift.audit(log, **ROLES, features="age", propensity="own")
    assert audit.findings == [] and is_near(get_effect(audit, "coupon_a", "order"), compute_true_effect(simulation), 3)
    with pytest.raises(chainlift.DataError, match="looks like the probability of 'coupon_a'"):
        chainlift.audit(log, **ROLES, features="age", propensity="treated")


def test_weights_undo_downsampling():
    simulation = chainlift.simulate(60_000, arms=2)
    log = simulation.table.to_pandas()
    log = log[(log.click == 1) | (np.arange(60_000) % 10 == 0)].assign(w=lambda rows: 10 - 9 * rows.click)
    assert is_near(
        get_effect(chainlift.audit(log, **ROLES, weight="w"), "coupon_a", "order"), compute_true_effect(simulation)
    )
    assert not is_near(get_effect(chainlift.audit(log, **ROLES), "coupon_a", "order"), compute_true_effect(simulation))


def test_repeating_every_row_does_not_narrow_intervals():
    log = chainlift.simulate(3000, arms=2).table.to_pandas()
    once, four_times = (
        chainlift.audit(log.loc[log.index.repeat(times)], **ROLES, features="member") for times in (1, 4)
    )
    assert "repeated-ids" in get_finding_kinds(four_times)
    assert get_effect(four_times, "coupon_a", "order").error == pytest.approx(
        get_effect(once, "coupon_a", "order").error, rel=0.05
    )


def test_hillstrom_has_its_published_rates():
    audit = chainlift.audit(
        get_public_data_path("hillstrom.csv"),
        treatment="segment",
        control="No E-Mail",
        funnel="visit,conversion",
        value="spend",
    )
    rates = [
        [round(100 * rate, 3) for rate in arm.rates.values()] + [round(arm.value, 3)] for arm in audit.arms.values()
    ]
    assert rates == [[10.617, 0.573, 0.653], [18.276, 1.253, 1.423], [15.140, 0.884, 1.077]]
    assert audit.findings == []


def test_social_pressure_is_balanced_by_household():
    roles = {"treatment": "treatment", "control": "Control", "funnel": "voted", "cluster": "hh_id", "strata": "cluster"}
    audit = chainlift.audit(get_public_data_path("social_pressure.csv.gz"), **roles)
    assert [round(arm.rates["voted"], 3) for arm in audit.arms.values()] == [0.297, 0.315, 0.322, 0.378, 0.345]
    assert not get_finding_kinds(audit) & {"imbalance", "leak", "overlap"}
    assert is_near(get_effect(audit, "Neighbors", "voted"), 0.081, 1)


def test_the_raw_difference_in_loan_offers_is_mostly_confounded_by_risk():
    roles = {
        "treatment": "offer4",
        "bands": [6, 8],
        "control": "up to 6",
        "funnel": "applied,tookup",
        "value": "loansize",
    }
    audit = chainlift.audit(get_public_data_path("loan_offers.csv.gz"), **roles, strata="risk,wave")
    assert {"final4", "lnoffer4", "rejected", "term", "sales_netincome", "grossinterest", "pstdue_average"} <= set(
        audit.excluded_features
    )
    assert {"risk", "low", "itcscore", "lastamount"} <= set(audit.features)
    assert -0.02 < get_effect(audit, "over 8", "applied").value < 0  # the raw difference is -0.044
    assert any("5,375 rows could not have got 'over 8'" in finding.message for finding in audit.findings)


def test_criteo_excludes_its_two_leaks_and_keeps_its_strong_feature():
    audit = chainlift.audit(get_public_data_path("criteo_10k.csv.gz"), treatment="treatment", funnel="visit,conversion")
    assert audit.excluded_features == ["exposure", "treatment_group"]
    assert {"leak", "few-events"} <= get_finding_kinds(audit)


def test_cookie_cats_rounds_are_reported_as_a_possible_leak_and_kept():
    roles = {"treatment": "version", "control": "gate_30", "funnel": "retention_7", "id": "userid"}
    audit = chainlift.audit(get_public_data_path("cookie_cats.csv.gz"), **roles, drop="retention_1")
    assert [finding.columns for finding in audit.findings if finding.kind == "leak"] == [("sum_gamerounds",)]
    assert "sum_gamerounds" in audit.features


def test_cookie_cats_retention_is_not_a_funnel():
    with pytest.raises(chainlift.DataError, match=r"3,599 rows.*`fill_earlier=True`"):
        chainlift.audit(
            get_public_data_path("cookie_cats.csv.gz"),
            treatment="version",
            control="gate_30",
            funnel="retention_1,retention_7",
        )
