"""Outcomes that had not all arrived when the data was extracted."""

from collections.abc import Mapping

import numpy as np

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.data.dataset import Dataset
from chainlift.data.window import read_event_times
from chainlift.errors import DataError
from chainlift.stats.potential_outcomes import select_arm

_MIN_EVENTS, _MIN_ARM_EVENTS = 30, 100  # for estimating the delay at all, and for one arm alone
_MIN_COMPLETENESS = 0.75  # the fraction of a row's eventual events that must have arrived for the row to be kept
_MIN_KEPT_FRACTION = 0.3
_MAX_FACTOR = 20
_NEGLIGIBLE_FRACTION = 0.01
_MIN_EVIDENCE = 5.0  # the log likelihood ratio that an undeclared time column needs
_MAX_CAMPAIGN_DAYS = 400  # an undeclared date with a longer span describes the customer, not the campaign


def correct_maturity(experiment: Experiment, times: Mapping[str, np.ndarray], record: DesignRecord) -> Experiment:
    """Leave out or reweight the rows whose outcomes are incomplete. `times` holds the possible times of assignment."""
    roles = experiment.roles
    event_times = read_event_times(experiment.table, roles.funnel, roles.time)
    if roles.window:
        return _apply_window(experiment, event_times, record)
    start_column = _find_start_column(times, next(iter(event_times.values()), np.empty(0)), roles.time)
    if start_column is None or len(roles.funnel) - 1 not in event_times:
        _check_latest_rows(experiment, times, record)
    if start_column is None:
        return experiment
    record.checks.append(f"the delay of outcomes after {start_column!r}")
    start = times[start_column]
    age = np.nan_to_num(_find_end(start, event_times) - start)
    arrived, arm_arrived = np.ones((2, len(experiment), len(roles.funnel)))
    for stage, event_time in event_times.items():
        is_event = ~np.isnan(delay := (event_time - start).clip(0)) & (experiment.dataset.weight > 0)
        if is_event.sum() < _MIN_EVENTS:
            continue
        pooled = estimate_arrived_fraction(delay[is_event], age[is_event], age).clip(1e-3)
        evidence = np.log(pooled[is_event] / pooled.mean()).sum()  # that the rate of events follows that curve
        if pooled.mean() > 1 - _NEGLIGIBLE_FRACTION or evidence < (0 if start_column == roles.time else _MIN_EVIDENCE):
            continue
        arrived[:, stage] = arm_arrived[:, stage] = pooled
        for arm in np.flatnonzero(np.bincount(experiment.dataset.arm[is_event]) >= _MIN_ARM_EVENTS):
            in_arm = experiment.dataset.arm == arm  # an offer may also change how soon people act
            by_arm = estimate_arrived_fraction(delay[in_arm & is_event], age[in_arm & is_event], age[in_arm])
            arm_arrived[in_arm, stage] = by_arm.clip(0.5 * pooled[in_arm])
    if (completeness := arrived.min(axis=1)).min() == 1:
        return experiment
    is_mature = completeness >= min(_MIN_COMPLETENESS, np.quantile(completeness, 1 - _MIN_KEPT_FRACTION))
    factor = is_mature * _compute_depth_weights(experiment.dataset, experiment.dataset.weight * is_mature, arm_arrived)
    message = (
        f"About {1 - completeness.mean():.0%} of the outcomes had not yet arrived, estimated from their delay after "
        f"{start_column!r}. The {(~is_mature).sum():,} rows with under {age[is_mature].min():.3g} days of follow-up "
        f"are left out, and the others are reweighted for what is still to come within {age.max():.3g} days. Pass "
        "--window to count a fixed period instead."
    )
    statement = f"{(~is_mature).sum():,} immature rows are left out, and the others are reweighted for late outcomes."
    record.add_finding("immature", message, start_column, correction=statement)
    return experiment.reweight(factor)


def estimate_arrived_fraction(delay: np.ndarray, event_age: np.ndarray, age: np.ndarray) -> np.ndarray:
    """Return the distribution function of the delay at each `age`, by the Lynden-Bell estimator.

    An event is seen only if its `delay` is at most its row's `event_age`, so the delays are right-truncated.
    """
    delays, counts = np.unique(delay, return_counts=True)
    at_risk = counts.cumsum() - np.searchsorted(np.sort(np.maximum(event_age, delay)), delays)
    below = (1 - counts / at_risk)[::-1].cumprod()[::-1]
    return np.append(below, 1.0)[np.searchsorted(delays, age, side="right")]


def _compute_depth_weights(dataset: Dataset, weight: np.ndarray, arrived: np.ndarray) -> np.ndarray:
    """Return each row's eventual probability of its funnel depth, over the probability of that depth at its age."""
    depth, factor = dataset.reached.sum(axis=1), np.ones(len(dataset))
    for arm in np.unique(dataset.arm[weight > 0]):
        rows = np.flatnonzero((dataset.arm == arm) & (weight > 0))
        rates = np.minimum.accumulate(np.average(dataset.reached[rows] / arrived[rows], 0, weight[rows]).clip(max=1))
        eventual = -np.diff(rates, prepend=1, append=0)[depth[rows]]
        observed = select_arm(-np.diff(rates * arrived[rows], prepend=1, append=0), depth[rows])
        factor[rows] = (eventual / observed.clip(1e-12)).clip(1 / _MAX_FACTOR, _MAX_FACTOR)
    return factor


def _find_start_column(times: Mapping[str, np.ndarray], event_time: np.ndarray, declared: str | None) -> str | None:
    """Return the time column that the events follow most closely."""
    if not (is_event := ~np.isnan(event_time)).any():
        return None
    delays = {name: event_time[is_event] - values[is_event] for name, values in times.items()}
    medians = {name: np.nanmedian(delay) for name, delay in delays.items() if np.mean(delay > -1) > 0.95}
    return declared if declared in medians else min(medians, key=medians.__getitem__, default=None)


def _find_end(start: np.ndarray, event_times: Mapping[int, np.ndarray]) -> float:
    """Return the latest time in the data. Placeholders far in the future, such as 9999-12-31, do not count."""
    latest, span = np.nanmax(start), max(np.nanmax(start) - np.nanmin(start), 365)
    ends = [values[values < latest + 2 * span].max(initial=latest) for values in event_times.values()]
    return float(max(ends, default=latest))


def _apply_window(experiment: Experiment, event_times: Mapping[int, np.ndarray], record: DesignRecord) -> Experiment:
    roles, start = experiment.roles, np.asarray(experiment.dataset.time)
    age = _find_end(start, event_times) - start
    is_mature = age >= (roles.window.days if roles.window else 0)
    record.statements.append(f"Outcomes count within {roles.window} of {roles.time!r}.")
    if not is_mature.any():
        raise DataError(
            f"--window is {roles.window}, but the data ends {age.max():.3g} days after the earliest {roles.time!r}, so "
            "no row is known to have matured. Use a shorter window, or leave it out if every outcome is final."
        )
    if count := np.count_nonzero(~is_mature):
        reason = f"their {roles.time!r} is less than {roles.window} before the end of the data"
        message, statement = f"{count:,} rows are left out, because {reason}.", f"{count:,} immature rows are left out."
        record.add_finding("immature", message, str(roles.time), correction=statement)
    return experiment.reweight(is_mature)


def _check_latest_rows(experiment: Experiment, times: Mapping[str, np.ndarray], record: DesignRecord) -> None:
    """Without event times, immaturity shows only as a fall in the last stage's rate, which may also be real."""
    reached, weight, arm = experiment.dataset.reached[:, -1], experiment.dataset.weight, experiment.dataset.arm
    for name, values in times.items():
        if name != experiment.roles.time and np.nanmax(values) - np.nanmin(values) > _MAX_CAMPAIGN_DAYS:
            continue
        record.checks.append(f"a fall in outcomes in the latest rows of {name!r}")
        for threshold in np.nanquantile(values[:: len(values) // 100_000 + 1], [0.8, 0.9, 0.97]):
            is_latest = values >= threshold
            earlier, latest = weight * ~is_latest, weight * is_latest
            rates = np.bincount(arm, earlier * reached) / np.bincount(arm, earlier).clip(1e-12)
            observed, expected = latest @ reached, latest @ rates[arm]
            variance = latest**2 @ (rates * (1 - rates))[arm] * (1 + latest.sum() / max(earlier.sum(), 1e-12))
            if observed < 0.85 * expected and expected - observed > 3.7 * np.sqrt(variance):
                message = (
                    f"The latest {is_latest.sum():,} rows by {name!r} reach {experiment.stages[-1]!r} at "
                    f"{observed / expected:.0%} of the earlier rate. If their outcomes are still to come, effects are "
                    "understated: pass --time and --window, or give the time of the event as `COLUMN:present`."
                )
                record.add_finding("immature", message, name)
                return
