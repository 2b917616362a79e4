"""What it means when several rows have the same id."""

from typing import Literal

import numpy as np

from chainlift.causal.experiment import Experiment
from chainlift.data.checks import read_unit_codes

Repeats = Literal["sum", "mean"]
"""Whether one offer acts on all of an id's rows, whose gains add up, or on one of them, so that they are averaged."""


def detect_repeats(experiment: Experiment) -> Repeats:
    """Return "sum" if ids repeat and each kept one arm, so that one offer was measured on all its rows."""
    if not (experiment.roles.id and experiment.repeated_id_count):
        return "mean"
    included = experiment.dataset.weight > 0
    unit, arm = read_unit_codes(experiment.table, experiment.roles.id)[included], experiment.dataset.arm[included]
    return "sum" if np.bincount(unit).max() > 1 and has_one_arm_per_unit(unit, arm) else "mean"


def has_one_arm_per_unit(unit: np.ndarray, arm: np.ndarray) -> bool:
    unit_arm = np.empty(unit.max(initial=0) + 1, arm.dtype)
    unit_arm[unit] = arm
    return bool((unit_arm[unit] == arm).all())
