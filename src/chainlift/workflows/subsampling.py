"""Selecting a weighted subsample of a large experiment, since evaluation holds arrays of rows x arms x outcomes."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import Finding
from chainlift.data.checks import read_unit_codes
from chainlift.data.dataset import count_codes, sample_by_group
from chainlift.policy.constraints import ASSIGN_BY_ROW

MAX_VALUES = 4_000_000  # rows x arms
_MAX_ARMS = 20  # beyond which the sample shrinks no further
_MAX_UNIT_SIZE = 100  # a larger unit is sampled row by row, or the sample size would depend on a few draws


def select_evaluation_set(experiment: Experiment, seed: int, assign_by: str | None = None) -> EvaluationSet:
    """Return all rows of a small experiment; otherwise about equally many for each arm and funnel depth.

    Units are sampled whole, since a plan made from only some rows of a unit would overfit those rows.
    """
    dataset, table, unit = experiment.dataset, experiment.table, experiment.dataset.unit
    if len(dataset) <= (max_rows := MAX_VALUES // min(max(dataset.arm_count, 2), _MAX_ARMS)):
        return EvaluationSet(experiment)
    group = dataset.compute_depth().astype(np.int16) * dataset.arm_count + dataset.arm.astype(np.int16)
    if assign_by not in (None, ASSIGN_BY_ROW):
        unit = merge_units(unit, read_unit_codes(table, table.find_column(assign_by, "--assign-by")))
    if unit is not None:
        unit = np.where(np.bincount(unit)[unit] > _MAX_UNIT_SIZE, unit.max() + 1 + np.arange(len(unit)), unit)
        deepest = np.zeros(unit.max() + 1, group.dtype)
        np.maximum.at(deepest, unit, group)
        group = deepest[unit]
    rows = sample_by_group(group, max_rows, np.random.default_rng([seed, 6]), unit)[0]
    # Weights from the realised counts reproduce each arm's rates exactly.
    sampling_weight = count_codes(group)[group[rows]] / count_codes(group[rows])[group[rows]]

    stage, events = experiment.stages[-1], dataset.reached[:, -1]
    message = (
        f"Effects and gains are measured on a weighted sample of {len(rows):,} of the {len(dataset):,} rows, which "
        f"favours rare outcomes: it keeps {events[rows].sum():,} of the {events.sum():,} that reach {stage!r}. "
        "Intervals are wider than all rows would give. Counts, rates and any send list come from all rows, and the "
        "saved model is given them all."
    )
    return EvaluationSet(experiment, rows, sampling_weight, (Finding("sampled", message),))


def merge_units(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    """Return codes of the smallest groups that split no unit of `first` or `second`."""
    if first is None:
        return second
    offset = first.max() + 1
    size = offset + second.max() + 1
    links = sparse.coo_array((np.ones(len(first), dtype=bool), (first, offset + second)), shape=(size, size))
    return connected_components(links, directed=False)[1][first]
