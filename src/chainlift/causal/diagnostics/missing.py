"""Missing values in the value column, which may mean zero or unknown."""

import numpy as np

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment

_MAX_MISSING_FRACTION = 0.8  # beyond this fraction, an empty value is how the file writes "bought nothing"


def is_missing_value_ambiguous(experiment: Experiment) -> bool:
    missing = experiment.dataset.is_value_missing
    return missing is not None and experiment.roles.missing_value is None and missing.mean() < _MAX_MISSING_FRACTION


def describe_missing_values(experiment: Experiment, missing: np.ndarray) -> str:
    row_arm = experiment.dataset.arm
    counts = zip(experiment.arms, np.bincount(row_arm, missing), np.bincount(row_arm), strict=True)
    by_arm = ", ".join(f"{count:,.0f} of {total:,} in {arm!r}" for arm, count, total in counts)
    return f"{experiment.roles.value!r} is empty in {missing.sum():,} rows: {by_arm}."


def apply_missing_value(experiment: Experiment, record: DesignRecord) -> Experiment:
    """Apply `--missing-value`. Those rows already hold 0, so only `drop` changes the experiment."""
    if (missing := experiment.dataset.is_value_missing) is None:
        return experiment
    column, description = str(experiment.roles.value), describe_missing_values(experiment, missing)
    if experiment.roles.missing_value != "drop":
        statement = f"An empty {column!r} counts as 0."
        record.add_finding("missing", f"{description} They count as 0.", column, correction=statement)
        return experiment
    statement = f"{missing.sum():,} rows with an empty {column!r} are left out."
    record.add_finding("missing", f"{description} Those rows are left out.", column, correction=statement)
    record.assumptions.append(
        f"These figures assume that rows with an empty {column!r} are like the other rows of their arm."
    )
    # Where the funnel shows that they converted, the arm's other converters are reweighted to keep its rates.
    arm, weight, converted = experiment.dataset.arm, experiment.dataset.weight, experiment.dataset.reached[:, -1]
    total, known = (np.bincount(arm, weight * mask) for mask in (converted, converted & ~missing))
    return experiment.reweight(~missing * np.where(converted, (total / known.clip(1e-300))[arm], 1))
