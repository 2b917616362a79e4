"""Each arm's average effect, with an interval that also holds for few rows or few events."""

from dataclasses import replace

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.causal.experiment import Experiment
from chainlift.data.dataset import Dataset
from chainlift.stats.effects import Effect, estimate_arm_effects
from chainlift.stats.estimates import UNKNOWN, Estimate, WeightedSample
from chainlift.stats.potential_outcomes import Outcomes

_MIN_NORMAL_EVENTS = 20  # in either arm; from here on the normal approximation serves
_MIN_WILSON_EVENTS = 5  # with fewer, Wilson's interval is too short
_MIN_ROWS = 10  # for an interval on an amount
_DOMINANT_WEIGHT = 0.1  # one row's fraction of its arm's weight
_Z = float(ndtri(0.975))


def list_outcome_names(experiment: Experiment) -> list[str]:
    """Return the names of the outcomes, in the order of `Outcomes.list_columns`."""
    roles = experiment.roles
    return [*roles.funnel, *([roles.value] if roles.value else []), *roles.guardrail]


def list_observed_outcomes(dataset: Dataset) -> list[np.ndarray]:
    """Return one observed column for each of those names."""
    return [*dataset.reached.T, *([] if dataset.value is None else [dataset.value]), *dataset.guardrails]


def estimate_effects(eval_set: EvaluationSet, scores: Outcomes) -> list[Effect]:
    experiment, effects = eval_set.experiment, []
    names, observed_columns = list_outcome_names(experiment), list_observed_outcomes(eval_set.dataset)
    for name, observed, column in zip(names, observed_columns, scores.list_columns(), strict=True):
        by_arm = estimate_arm_effects(name, column, experiment.arms, eval_set.support, eval_set.sample)
        for arm, effect in enumerate(by_arm, 1):
            estimate = adjust_for_few_events(effect.effect, eval_set, observed, arm)
            if observed is eval_set.dataset.value and not observed[np.isin(eval_set.dataset.arm, (0, arm))].any():
                estimate = replace(UNKNOWN, value=0.0)  # a bound on the rate of orders says nothing of their size
            effects.append(replace(effect, effect=estimate))
    return effects


def adjust_for_few_events(estimate: Estimate, eval_set: EvaluationSet, observed: np.ndarray, arm: int) -> Estimate:
    """Return `estimate`, the effect of `arm` on `observed`, with a count-based interval if either arm has few events.

    Each arm's mean gets its own interval, and the two are combined by the method of variance estimates recovery.
    """
    dataset, has_support = eval_set.dataset, eval_set.support[:, arm]
    groups = [np.flatnonzero((dataset.arm == code) & has_support & (dataset.weight > 0)) for code in (0, arm)]
    if not all(map(len, groups)):
        return estimate
    pairs = [(observed[rows], dataset.weight[rows] / dataset.propensity[rows]) for rows in groups]
    is_binary = observed.dtype == bool or all(((values == 0) | (values == 1)).all() for values, _ in pairs)
    rates = np.array([np.average(values != 0, weights=weight) for values, weight in pairs])
    sizes = [_compute_effective_size(weight) for _, weight in pairs]
    counts = (np.minimum(rates, 1 - rates) if is_binary else rates) * sizes
    if min(counts) >= _MIN_NORMAL_EVENTS or (is_binary and min(rates) == 1) or not (is_binary or any(rates)):
        return estimate
    amounts = None if is_binary else np.concatenate([values[values != 0] for values, _ in pairs]).astype(np.float64)
    control, treated = (
        _estimate_mean(values, WeightedSample(weight, None if dataset.unit is None else dataset.unit[rows]), amounts)
        for (values, weight), rows in zip(pairs, groups, strict=True)
    )
    difference = treated.value - control.value
    low = difference - float(np.hypot(treated.value - treated.low, control.high - control.value))
    high = difference + float(np.hypot(treated.high - treated.value, control.value - control.low))
    bounds = (-control.value, 1 - control.value) if is_binary else (-np.inf, np.inf)
    value = np.fmin(np.fmax(np.clip(estimate.value, *bounds), low), high)  # the adjusted one, as in other figures
    return Estimate(float(value), (high - low) / (2 * _Z), low, high)


def _compute_effective_size(weight: np.ndarray) -> float:
    """Return Kish's effective sample size."""
    return float(weight.sum() ** 2 / (weight @ weight))


def _estimate_mean(values: np.ndarray, sample: WeightedSample, pooled_amounts: np.ndarray | None) -> Estimate:
    """Estimate a rate or, given both arms' non-zero `pooled_amounts`, a rate times a mean amount."""
    size, weight = _compute_effective_size(sample.sum_by_cluster(sample.weight)), sample.normalized_weight
    rate, mean = float(weight @ (values != 0)), float(weight @ values)
    rare_rate = min(rate, 1 - rate) if pooled_amounts is None else rate
    if rare_rate * _compute_effective_size(sample.weight) >= _MIN_NORMAL_EVENTS:
        return sample.mean(values.astype(np.float64))
    low, high = compute_rate_interval(rate, size)
    if pooled_amounts is None:
        if weight.max() > _DOMINANT_WEIGHT > 1 / len(values):  # one row's outcome is not several rows' evidence
            others = _estimate_mean(np.delete(values, weight.argmax()), WeightedSample(np.ones(len(values) - 1)), None)
            low, high = min(low, others.low), max(high, others.high)
        return Estimate(rate, np.nan, low, high)
    if size < _MIN_ROWS or len(pooled_amounts) < 2:
        return Estimate(mean, np.nan, np.nan, np.nan)
    # A few amounts estimate their own mean and variance poorly, so the pooled ones give a lower bound on both.
    nonzero, event_count = values[values != 0], max(rate * size, 1)
    amount = max(abs(mean) / rate if rate else 0, np.abs(pooled_amounts).mean())
    deviation = max(nonzero.std() if len(nonzero) else 0, pooled_amounts.std(ddof=1))
    half_width = stdtrit(len(pooled_amounts) - 1, 0.975) * deviation / np.sqrt(event_count)
    lower = mean - np.hypot(amount * (rate - low), rate * half_width)
    upper = mean + np.hypot(amount * (high - rate), (rate + high) / 2 * half_width)
    return Estimate(mean, np.nan, float(max(lower, 0) if pooled_amounts.min() > 0 else lower), float(upper))


def compute_rate_interval(rate: float, size: float) -> tuple[float, float]:
    """Return a 95% interval for a binomial rate: Wilson's or, with very few events or non-events, the exact one."""
    events, others = rate * size, max((1 - rate) * size, 0)
    if min(events, others) < _MIN_WILSON_EVENTS:
        low = betaincinv(events, others + 1, 0.025) if events > 1e-9 else 0.0
        return float(low), float(betaincinv(events + 1, others, 0.975) if others > 1e-9 else 1.0)
    center, half_width = events + _Z**2 / 2, _Z * np.sqrt(events * others / size + _Z**2 / 4)
    return float((center - half_width) / (size + _Z**2)), float((center + half_width) / (size + _Z**2))
