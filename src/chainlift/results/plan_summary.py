"""Sentences and labels that compare a policy's value with its baselines."""

from collections.abc import Container
from dataclasses import replace

from chainlift.policy.baselines import BaselineComparison
from chainlift.policy.policy_value import PolicyValue
from chainlift.quoting import quote_label
from chainlift.reporting.formatting import capitalize_first, format_estimate, format_number
from chainlift.stats.estimates import Estimate


def list_baselines(
    plan: PolicyValue, others: list[BaselineComparison], control: str | None, arms: Container[str] | None = None
) -> list[BaselineComparison]:
    """Return all baselines with their display names. `arms`, if given, selects among the single arms."""
    single_arms = {baseline.name: baseline for baseline in (*plan.single_arms, plan.best_single_arm)}
    selected = [baseline for arm, baseline in single_arms.items() if arms is None or arm in arms]
    suffix = ", at its own spend" * plan.has_costs
    return [
        *(replace(baseline, name=f"{quote_label(baseline.name)} alone") for baseline in selected),
        replace(plan.random, name=capitalize_first(plan.random.name)),
        BaselineComparison(f"Everyone on {quote_label(control)}", Estimate(0, 0, 0, 0), plan.gain),
        *(replace(other, name=capitalize_first(other.name) + suffix) for other in others),
    ]


def describe_best_arm(plan: PolicyValue) -> str:
    """Name the best single arm, and the customers that get it."""
    treated_fraction, arm = plan.best_arm_treated_fraction, quote_label(plan.best_single_arm.name)
    if treated_fraction < 0.995 * plan.best_arm_eligible_fraction:
        return f"{arm} at random"
    return f"{arm} {'for everyone' if treated_fraction > 0.995 else 'for all who may get it'}"


def describe_significance(plan: PolicyValue, control: str) -> str:
    """Return the predicate of a sentence that says which baselines the plan significantly beats."""
    lead = plan.best_single_arm.lead
    baseline = f"the best single arm ({describe_best_arm(plan)}){' at the same spend' * plan.has_costs}"
    if plan.beats_baselines:
        return f"is shown to beat {baseline}"
    if _is_zero(plan.gain) or (lead.low > 0 and not plan.gain.low > 0):
        return f"is not shown to beat leaving everyone on {control}"
    if lead.high < 0 and not _is_zero(lead):
        return f"does worse than {baseline}"
    if lead.low > 0 and not _is_zero(lead):
        other = "every other single arm" if plan.random.lead.low > 0 else "handing out its own mix of arms at random"
        return f"is ahead of {baseline}, but is not shown to beat {other}"
    return f"is not shown to beat {baseline}"


def describe_baselines(plan: PolicyValue, subject: str) -> list[str]:
    best, arm, arm_count = plan.best_single_arm, quote_label(plan.best_single_arm.name), len(plan.single_arms)
    gain = format_estimate(best.gain) + f", allowing for its being the best of {arm_count} arms" * (arm_count > 1)
    if _is_zero(plan.gain):
        best_arm_gain = [] if _is_zero(best.gain) else [f"The best single arm, {arm}, earns {gain}."]
        return ["Among the evaluated rows it is the same as treating nobody.", *best_arm_gain]
    if _is_zero(best.lead):
        return [f"Among the evaluated rows it is the same as {arm} alone."]
    gains = f"{arm} alone earns {gain}{',' * (arm_count > 1)} and random targeting {format_estimate(plan.random.gain)}"
    lead = f"{subject}'s lead over {arm} is {format_estimate(best.lead, sign=True)}"
    caveat = ["Not shown does not mean no gain: this experiment is too small to tell them apart."]
    return [f"{'At the same spend, ' * plan.has_costs}{gains}; {lead}.", *caveat * (best.lead.low < 0 < best.lead.high)]


def format_constraints(constraints: list[str]) -> str:
    return f"Terms: {'; '.join(constraints)}."


def format_spend(expected: float, prediction_interval: tuple[float, float]) -> str:
    low, high = (format_number(bound, expected) for bound in prediction_interval)
    amount = format_number(expected)
    return amount if low == high else f"about {amount} ({low} to {high}, by who redeems)"


def _is_zero(estimate: Estimate) -> bool:
    """Return whether it is 0 for every row, to within rounding."""
    return abs(estimate.value) + estimate.error < 1e-9
