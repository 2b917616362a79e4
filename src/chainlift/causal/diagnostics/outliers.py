"""Single rows that dominate the value or the weights."""

import numpy as np

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.data.dataset import Dataset
from chainlift.errors import DataError

_MIN_VALUES, _TAIL_SIZE = 10, 100
_ALPHA = 0.001
_MIN_RATIO = 3.0  # between an outlier and the next value, however light the tail
_PLACEHOLDER_RATIO, _MAX_PLACEHOLDER_FRACTION = 30, 0.1
_DOMINANT_FRACTION = 0.5  # the fraction of a sum of squares


def find_value_cap(magnitudes: np.ndarray) -> float | None:
    """Return the largest ordinary value, if those above it are isolated from a Pareto tail fitted to the rest.

    Under such a tail, rank times the spacing of consecutive log values is exponential, with one mean at every rank.
    Lighter tails, such as the lognormal, have smaller spacings at the top, so the test is conservative for them.
    """
    if len(magnitudes) < _MIN_VALUES:
        return None
    is_largest = magnitudes == magnitudes.max()
    if 1 < is_largest.sum() <= _MAX_PLACEHOLDER_FRACTION * len(magnitudes):  # such as 99999 for "unknown"
        others = magnitudes[~is_largest]
        if magnitudes.max() > _PLACEHOLDER_RATIO * others.max():
            return float(others.max())
    max_outliers = int(np.clip(len(magnitudes) // 100, 2, 20))
    tail_size = min(_TAIL_SIZE, len(magnitudes) // 2) + max_outliers
    largest = np.sort(np.partition(magnitudes, -tail_size - 1)[-tail_size - 1 :])[::-1]
    spacings = -np.diff(np.log(largest)) * np.arange(1, tail_size + 1)
    for count in range(max_outliers, 0, -1):
        reference = spacings[count:]
        p_value = (1 + spacings[count - 1] / max(reference.sum(), 1e-12)) ** -len(reference)
        dominates = largest[:count] @ largest[:count] > _DOMINANT_FRACTION / 2 * (magnitudes @ magnitudes)
        if p_value < _ALPHA / count**3 and largest[count - 1] > _MIN_RATIO * largest[count] and dominates:
            return float(largest[count])
    return None


def cap_value(experiment: Experiment, record: DesignRecord) -> Experiment:
    """Winsorise the value at `--value-cap` or, by default, only where it has isolated outliers."""
    value, column, option = experiment.dataset.value, experiment.roles.value, experiment.roles.value_cap
    if value is None or column is None:
        if option is not None:
            raise DataError(f"--value-cap is {option}, but there is no value column. Pass --value.")
        return experiment
    record.checks.append(f"outliers in {column!r}")
    magnitude = np.abs(value) * (experiment.dataset.weight > 0)
    cap = find_value_cap(magnitude[magnitude > 0]) if option is None else option.number
    row = int(magnitude.argmax())
    largest = f"row {row + 1:,}, with {value[row]:,.10g}"
    if cap is None or magnitude[row] <= cap:
        dominates = magnitude[row] ** 2 > _DOMINANT_FRACTION * (magnitude @ magnitude)
        if dominates and np.count_nonzero(magnitude) >= _MIN_VALUES:
            message = (
                f"Most of the variance of {column!r} comes from {largest}. It is not capped, and intervals allow for "
                "it. If it is an error, correct it or pass --value-cap."
            )
            record.add_finding("outlier", message, column)
        return experiment
    capped, count = value.clip(-cap, cap), int((magnitude > cap).sum())
    message = f"{column!r} is capped at {cap:,.10g} in every arm, which changes {count:,} of its values; "
    message += f"the largest is {largest}."
    if len(experiment.arms) > 1:
        before, after = (_compute_differences(values, experiment.dataset) for values in (value, capped))
        arm = int(np.abs(before - after).argmax())
        message += (
            f" The unadjusted effect of {experiment.arms[arm + 1]!r} is {after[arm]:+,.4g} with the cap, and "
            f"{before[arm]:+,.4g} without."
        )
    if option is None:
        message += " The tail of the other values cannot explain that. Pass --value-cap none to count it in full."
    record.add_finding("outlier", message, column, correction=f"{column!r} is capped at {cap:,.10g}.")
    return experiment.replace_dataset(value=capped)


def check_weights(experiment: Experiment, record: DesignRecord) -> None:
    """Name a row whose sample weight or inverse propensity dominates its arm."""
    columns = tuple(filter(None, (experiment.roles.weight, *experiment.roles.propensity)))
    if not columns:
        return
    record.checks.append("dominant weights")
    weight, arm = experiment.dataset.weight / experiment.dataset.propensity, experiment.dataset.arm
    fraction = weight**2 / np.bincount(arm, weight**2).clip(1e-300)[arm] * (np.bincount(arm, weight > 0) >= 30)[arm]
    if fraction[row := int(fraction.argmax())] > _DOMINANT_FRACTION:
        message = (
            f"Row {row + 1:,} holds {weight[row] / weight[arm == arm[row]].sum():.1%} of the weight of "
            f"{experiment.arms[arm[row]]!r} and causes most of that arm's variance. Intervals allow for it. Check its "
            f"{' and '.join(map(repr, columns))}."
        )
        record.add_finding("outlier", message, *columns)


def _compute_differences(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    arm, weight = dataset.arm, dataset.weight / dataset.propensity
    means = np.bincount(arm, weight * values) / np.bincount(arm, weight).clip(1e-300)
    return means[1:] - means[0]
