import numpy as np
import pytest
from common import covers_truth, get_finding_kinds, get_message

import chainlift
from chainlift.cli import main


@pytest.fixture
def mediated_trial(create_trial):
    treated = (trial := create_trial(1)).draw_mask(0.5)
    browsed = trial.draw_mask(0.15 + 0.4 * treated)
    trial.add_outcomes(treated, 0.05 + 0.3 * browsed, browsed=browsed)
    return trial


def test_imbalance_that_changes_the_estimate_raises_except_in_audit(mediated_trial, tmp_path, capsys):
    for job in (chainlift.fit, chainlift.run, chainlift.compare, chainlift.readout):
        with pytest.raises(
            chainlift.DataError, match=r"'browsed'.*is \+1\d\.\d points.*`design.*is [-+][012]\.\d points"
        ):
            job(mediated_trial.table, **mediated_trial.roles)
    mediated_trial.table.to_csv(tmp_path / "log.csv", index=False)
    assert (
        main(["audit", str(tmp_path / "log.csv"), *(f"--{key}={value}" for key, value in mediated_trial.roles.items())])
        == 0
    )
    assert "--design randomized" in " ".join(capsys.readouterr().out.split())
    effect = mediated_trial.audit().effects[0].effect
    assert effect.low < 0 and effect.high > 0.12


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"design": "randomized"}, 0.12),
        ({"drop": "browsed"}, 0.12),
        ({"features": "activity"}, 0.12),
        ({"design": "observational"}, 0),
        ({"features": "activity,browsed"}, 0),
        ({"strata": "browsed"}, 0),
    ],
)
def test_an_option_resolves_the_timing_ambiguity(mediated_trial, options, expected):
    assert covers_truth(audit := mediated_trial.audit(**options), expected) and "unresolved" not in get_finding_kinds(
        audit
    )


def test_a_balance_that_includes_the_order_raises(create_trial):
    treated = (trial := create_trial(2)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.2 + 0.18 * treated)
    table["balance"] = trial.rng.gamma(9, 10, 6_000) + 45 * table.bought
    table[[f"noise{index}" for index in range(30)]] = trial.rng.normal(size=(6_000, 30))
    assert "'balance'" in get_message(trial.audit(), "unresolved")


def test_imbalance_that_does_not_change_the_estimate_is_only_a_finding(create_trial):
    treated = (trial := create_trial(3)).draw_mask(0.5)
    trial.add_outcomes(treated, 0.1 + 0.2 * treated, waited=trial.rng.normal(0.2 * treated))
    assert covers_truth(audit := trial.audit(), 0.2) and get_finding_kinds(audit) == {"imbalance"}


@pytest.mark.parametrize("absent", [0, np.nan])
def test_a_realised_amount_is_a_leak_and_no_cost(create_trial, absent):
    treated = (trial := create_trial(4)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.15 + 0.1 * treated)
    table["rebate"] = np.where(table.bought & treated, trial.rng.gamma(3, 3, 6_000), absent)
    assert covers_truth(audit := trial.audit(), 0.1) and audit.excluded_features == ["rebate"]
    with pytest.raises(chainlift.DataError, match="'rebate' must"):
        trial.fit(worth=30, redemption_cost={"promo": "@rebate"})


def test_a_page_that_only_the_offer_leads_to_is_left_out(create_trial):
    treated = (trial := create_trial(5)).draw_mask(0.5)
    is_responsive = trial.draw_mask(0.3)
    page = np.where(is_responsive & treated, "offer", trial.rng.choice(["home", "search"], 6_000))
    trial.add_outcomes(treated, 0.05 + 0.4 * is_responsive + 0.05 * treated, page=page)
    assert covers_truth(audit := trial.audit(), 0.05) and audit.excluded_features == ["page"]


def test_copies_of_the_arm_and_own_outputs_are_left_out(create_trial):
    treated = (trial := create_trial(6)).draw_mask(0.5)
    copies = {"variant": np.where(treated, "B", "A"), "percent_off": treated * trial.rng.choice([5, 10, 15], 6_000)}
    trial.add_outcomes(treated, 0.1 + 0.1 * treated, **copies, expected_gain=treated * trial.rng.random(6_000) - 0.01)
    assert covers_truth(audit := trial.audit(), 0.1) and set(audit.excluded_features) == {*copies, "expected_gain"}
    assert "unresolved" not in get_finding_kinds(audit) | get_finding_kinds(trial.audit(drop=list(copies)))


@pytest.mark.parametrize("values", [(False, True), ("no card", "visa"), (0, 3.5)])
def test_a_structural_zero_is_kept_and_gets_no_offer(create_trial, tmp_path, values):
    treated, can_convert = (trial := create_trial(7)).draw_mask(0.5), trial.draw_mask(0.6)
    table = trial.add_outcomes(
        treated, can_convert * (0.15 + 0.15 * treated), wallet=np.array(values)[can_convert.astype(int)]
    )
    result = chainlift.run(table, model="t-learner", **trial.roles, worth=50, cost={"promo": 0.1})
    assert ((result.plan.to_frame().arm == "promo") == can_convert).mean() > 0.95
    assert "assume that 'wallet' is known before the offer" in " ".join(result.to_dict()["answer"])
    result.model.save(path := tmp_path / "model.chainlift")
    with pytest.raises(chainlift.DataError, match="lack 'wallet'"):
        chainlift.plan(path, table.drop(columns="wallet"))
    with pytest.raises(chainlift.DataError, match="for all 6,000 customers"):
        chainlift.plan(path, table.assign(wallet=values[0]))


def test_a_step_that_the_offer_moves_is_not_a_structural_zero(create_trial):
    treated = (trial := create_trial(8)).draw_mask(0.5)
    checkout = trial.draw_mask(0.3 + 0.2 * treated)
    trial.add_outcomes(treated, 0.5 * checkout, checkout=checkout)
    assert covers_truth(audit := trial.audit(), 0.1) and audit.excluded_features == ["checkout"]


def test_given_propensities_explain_targeting_but_not_a_mediator(create_trial):
    probability = np.where((trial := create_trial(9)).table.activity > 0, 0.85, 0.25)
    treated = trial.draw_mask(probability)
    browsed = trial.draw_mask(0.15 + 0.4 * treated)
    own = np.where(treated, probability, 1 - probability)
    trial.add_outcomes(treated, 0.3 * probability + 0.3 * browsed, browsed=browsed, own=own)
    assert "clearly in 'browsed'," in get_message(trial.audit(propensity="own"), "unresolved")
    assert trial.audit(propensity="own", drop="browsed").findings == []
    assert covers_truth(
        audit := trial.audit(propensity="own", design="randomized"), 0.12
    ) and audit.excluded_features == ["browsed"]


def test_a_total_that_includes_the_value_is_left_out_and_is_rejected_as_an_amount(create_trial):
    treated = (trial := create_trial(10)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.02 * treated)
    table["amount"] = table.bought * trial.rng.gamma(8, 12, 6_000)
    table["lifetime"], table["credit_limit"] = table.amount + trial.rng.gamma(2, 25, 6_000), 500 + table.tenure
    assert trial.audit(value="amount").excluded_features == ["lifetime"]
    with pytest.raises(chainlift.DataError, match="'lifetime' must be known before"):
        trial.fit(value="amount", worth={"bought": "@lifetime"})


def test_a_strong_feature_with_borderline_balance_is_a_stated_assumption(create_trial):
    outcomes = []
    for seed in range(6):
        treated = (trial := create_trial(seed)).draw_mask(0.5)
        table = trial.add_outcomes(treated, 0.1 + 0.03 * treated)
        audit = trial.audit(table.assign(balance=trial.rng.gamma(2, 20, 6_000) + 100 * table.bought))
        outcomes.append(
            "unresolved" in get_finding_kinds(audit) or "'balance' is known before" in " ".join(audit.assumptions)
        )
    assert sum(outcomes) >= 5


def test_a_strong_mediator_that_was_dropped_restricts_nothing(create_trial):
    treated = (trial := create_trial(11)).draw_mask(0.5)
    sessions = trial.rng.normal(5 + 3 * treated)
    trial.add_outcomes(treated, (0.04 * sessions).clip(0), sessions=sessions)
    assert covers_truth(audit := trial.audit(drop="sessions"), 0.12) and "overlap" not in get_finding_kinds(audit)
    assert "'sessions'" in " ".join(audit.assumptions)


def test_a_realised_discount_is_left_out_of_an_estimators_features(create_trial):
    treated = (trial := create_trial(12)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.1 * treated)
    features = table[["activity"]].assign(rebate=treated * table.bought * trial.rng.uniform(5, 15, 6_000))
    with pytest.warns(chainlift.DataWarning, match="Left out 'rebate'"):
        model = chainlift.TLearner().fit(features, table.bought, treatment=treated)
    assert model.predict(features).mean() == pytest.approx(0.1, abs=0.03)


def test_a_later_experiment_is_checked_on_columns_that_the_model_lacks(create_trial):
    (first := create_trial(13)).add_outcomes(first.draw_mask(0.5), 0.2)
    north = (later := create_trial(14)).draw_mask(0.5)
    later.add_outcomes(later.draw_mask(0.2 + 0.6 * north), 0.1 + 0.3 * north, north=north)
    with pytest.raises(chainlift.DataError, match="differ clearly in 'north'"):
        chainlift.evaluate(first.fit(), later.table)


def test_imbalance_over_many_small_levels_is_detected(create_trial):
    campaign = (trial := create_trial(15, 12_000)).rng.integers(150, size=12_000)
    level = trial.rng.random(150)[campaign]
    trial.add_outcomes(trial.draw_mask(0.15 + 0.7 * level), 0.4 * level, campaign_id=campaign)
    assert "'campaign_id'" in get_message(trial.audit(), "unresolved")
