import numpy as np
import pandas as pd
import pytest
from common import covers_truth, get_finding_kinds, get_message, is_near
from scipy import stats

import chainlift
from chainlift.causal.diagnostics.maturity import estimate_arrived_fraction
from chainlift.causal.diagnostics.outliers import find_value_cap
from chainlift.causal.effects import compute_rate_interval


def to_timestamp(days):
    return (pd.Timestamp("2025-09-01") + pd.to_timedelta(days, "D")).floor("s")


@pytest.fixture
def delayed_trial(create_trial):
    treated = (trial := create_trial(1, 12_000)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.2 + 0.4 * treated)
    sent, delay = trial.rng.uniform(0, 30, 12_000), trial.rng.exponential(5, 12_000)
    arrived = (table.bought == 1) & (sent + delay < 30)
    trial.table = table.drop(columns="bought").assign(
        sent=to_timestamp(sent), paid=to_timestamp(np.where(arrived, sent + delay, np.nan))
    )
    trial.roles["funnel"] = "paid:present"
    return trial


def test_the_delay_distribution_is_recovered_from_truncated_events():
    rng = np.random.default_rng(0)
    delay, age = rng.exponential(4, 20_000), rng.uniform(0, 40, 20_000)
    ages = np.array([1.0, 4.0, 10.0])
    estimated = estimate_arrived_fraction(delay[delay < age], age[delay < age], ages)
    assert estimated == pytest.approx(stats.expon.cdf(ages, scale=4), abs=0.015)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 0.4), ({"time": "sent"}, 0.4), ({"time": "sent", "window": "72h"}, 0.4 * 0.451)]
)
def test_immature_rows_do_not_dilute_the_effect(delayed_trial, options, expected):
    assert covers_truth(audit := delayed_trial.audit(**options), expected) and "immature" in get_finding_kinds(audit)


def test_the_plan_gain_includes_outcomes_that_have_not_arrived(delayed_trial):
    result = chainlift.run(
        delayed_trial.table, model="t-learner", **delayed_trial.roles, time="sent", worth=10, cost={"promo": 1}
    )
    assert is_near(result.evaluation.plan.gain, 12_000 * 3, 3) and len(result.plan.table) == 12_000


def test_a_signup_date_is_not_taken_for_the_time_of_the_offer(create_trial):
    table = (trial := create_trial(2)).add_outcomes(
        trial.draw_mask(0.5), 0.3, signup=to_timestamp(-trial.rng.uniform(0, 300, 6_000))
    )
    table["paid"] = to_timestamp(np.where(table.pop("bought"), trial.rng.exponential(3, 6_000), np.nan))
    assert trial.audit(funnel="paid:present").findings == []


def test_without_event_times_a_fall_in_the_latest_rows_is_a_finding(delayed_trial):
    delayed_trial.table["paid"] = delayed_trial.table.paid.notna()
    assert "latest" in get_message(delayed_trial.audit(funnel="paid", time="sent"), "immature")
    assert covers_truth(delayed_trial.audit(funnel="paid", time="sent", window="3w"), 0.4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "14d"}, "Pass `time`"),
        ({"window": "soon", "time": "sent"}, "such as 14d"),
        ({"window": "9w", "time": "sent"}, "shorter"),
    ],
)
def test_an_invalid_window_raises(delayed_trial, options, message):
    with pytest.raises(chainlift.DataError, match=message):
        delayed_trial.audit(**options)


@pytest.mark.parametrize("errors", [[90_000], [-40_000], [70_000, 71_000, 69_000]])
def test_isolated_values_are_capped_and_both_estimates_are_reported(create_trial, errors):
    treated = (trial := create_trial(3)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.2 + 0.1 * treated)
    table["amount"] = table.bought * trial.rng.gamma(3, 10, 6_000)
    table.loc[table.index[(table.bought == 1) & ~treated][: len(errors)], "amount"] = errors
    audit = trial.audit(value="amount")
    assert (
        covers_truth(audit, 3)
        and audit.effects[-1].effect.error < 1
        and "with the cap" in get_message(audit, "outlier")
    )
    assert trial.audit(value="amount", value_cap="none").effects[-1].effect.error > 10
    assert trial.audit(value="amount", value_cap=1).arms["promo"].value == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("distribution", [stats.lognorm(2), stats.pareto(1.2), stats.gamma(2)])
def test_an_ordinary_heavy_tail_is_not_capped(distribution):
    samples = distribution.rvs((500, 800), random_state=0)
    assert sum(find_value_cap(sample) is not None for sample in samples) <= 2


def test_a_dominant_weight_is_named_and_widens_the_interval(create_trial):
    treated = (trial := create_trial(4)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.2, size=np.r_[np.ones(41), 5_000, np.ones(5_958)])
    table.loc[41, "bought"] = 1
    audit = trial.audit(weight="size")
    assert "Row 42" in get_message(audit, "outlier") and audit.effects[0].effect.low < 0 < audit.effects[0].effect.high


def test_missing_values_raise_until_an_option_resolves_them(create_trial):
    treated = (trial := create_trial(5, 2_000)).draw_mask(0.5)
    amount = np.where(trial.draw_mask(0.35 - 0.25 * treated), np.nan, trial.rng.normal(50 - 2 * treated, 5))
    trial.table = trial.add_outcomes(treated, 0, amount=amount).drop(columns="bought")
    trial.roles |= {"funnel": None, "value": "amount"}
    with pytest.raises(
        chainlift.DataError, match=r"\d+ of [\d,]+ in 'holdback'.*missing_value=.zero.*missing_value=.drop"
    ):
        trial.fit()
    assert covers_truth(trial.audit(missing_value="drop"), -2) and covers_truth(trial.audit(missing_value="zero"), 10.7)
    trial.table["amount"] = trial.table.amount.where(trial.draw_mask(0.1))
    assert "unresolved" not in get_finding_kinds(trial.audit())


@pytest.mark.parametrize(("events", "size"), [(0, 30), (1, 1), (3, 8), (12, 40)])
def test_rate_intervals_match_scipy(events, size):
    expected = stats.binomtest(events, size).proportion_ci(method="exact" if events < 5 else "wilson")
    assert compute_rate_interval(events / size, size) == pytest.approx((expected.low, expected.high))


def test_an_arm_without_events_gets_a_wide_interval_within_feasible_bounds(create_trial):
    table = (trial := create_trial(6)).add_outcomes(trial.draw_mask(0.5), 0.04)
    table.loc[:24, ["group", "bought"]] = "sms", 0
    table["amount"] = table.bought * trial.rng.gamma(4, 10, 6_000)
    audit = trial.audit(value="amount")
    rate, amount = (result.effect for result in audit.effects if result.arm == "sms")
    assert -0.05 < rate.low < -0.03 and rate.high > 0.05 and amount.low < 0 < amount.high


@pytest.mark.parametrize("row_count", [1, 25])
def test_an_arm_with_too_little_evidence_is_named_and_not_given(create_trial, row_count):
    treated = (trial := create_trial(7, 2_500)).draw_mask(0.5)
    table = trial.add_outcomes(treated, 0.1 + 0.1 * treated)
    table.loc[: row_count - 1, ["group", "bought"]] = "gift", 1
    result = chainlift.run(table, model="t-learner", **trial.roles, worth=30, cost={"promo": 1})
    assert result.plan.rows["gift"] == 0 < result.plan.rows["promo"]
    assert chainlift.plan(result.model, create_trial(8, 500).table).rows["gift"] == 0
    assert "'gift' has only" in str(result)


def test_a_repeated_placeholder_is_capped():
    values = np.r_[np.random.default_rng(0).gamma(3, 10, 900), np.full(40, 99_999)]
    assert find_value_cap(values) == values[:900].max()


def test_a_window_applies_to_event_times_in_days(delayed_trial):
    start = delayed_trial.table.sent.min()
    table = delayed_trial.table.assign(
        **{name: (delayed_trial.table[name] - start).dt.total_seconds() / 86_400 for name in ("sent", "paid")}
    )
    assert covers_truth(delayed_trial.audit(table, time="sent", window="3d"), 0.4 * 0.451)
