"""Strata that the user did not declare: periods and source files with different arm fractions."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, chdtri, xlogy

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import MIN_SURPRISAL
from chainlift.data.dataset import Dataset, cross_codes, cross_tabulate, sum_by_code

_SAMPLE_ROWS = 500_000
_MAX_BINS, _COARSE_BINS = 1_000, 30
_ALPHA = 0.002
_SEARCH_PENALTY = 40  # the effective number of tests in a search for one change point
_MIN_ARM_ROWS = 30  # smaller arms are too skewed for a chi-squared test
_MIN_EXPECTED = 5
_MIN_COMPARABLE_FRACTION = 0.02
_SMALL_UNIT_COUNT, _SMALL_SAMPLE_ALPHA = 200, 0.2  # such a test has little power, and a superfluous period costs little


class _ArmCounts:
    """Arm counts in ordered bins, beside those expected from the current strata. A unit's rows count as one."""

    def __init__(self, dataset: Dataset, bins: np.ndarray) -> None:
        arm, stratum = dataset.arm, dataset.stratum
        is_tested = np.bincount(arm) >= _MIN_ARM_ROWS
        weight = dataset.compute_unit_fractions() * is_tested[arm]
        by_stratum = cross_tabulate(stratum, arm, weight)[:, is_tested]
        fractions = by_stratum / by_stratum.sum(axis=1, keepdims=True).clip(1e-12)
        self.observed = cross_tabulate(bins, arm, weight)[:, is_tested]
        self.expected = sparse.csr_array((weight, (bins, stratum))) @ fractions
        self.residual = self.observed - self.expected
        self.degrees = int(is_tested.sum()) - 1
        has_few_units = dataset.unit is not None and weight.sum() < _SMALL_UNIT_COUNT
        self.alpha, self._min_count = (_SMALL_SAMPLE_ALPHA, 1) if has_few_units else (_ALPHA, _MIN_EXPECTED)

    @classmethod
    def from_values(cls, dataset: Dataset, values: np.ndarray) -> tuple[Self, np.ndarray]:
        """Bin the rows by their `values`. Also returns each bin's lowest value."""
        ordered = np.sort(values[~np.isnan(values)])
        if len(starts := np.unique(ordered)) > _MAX_BINS:
            starts = np.unique(ordered[np.arange(_MAX_BINS) * len(ordered) // _MAX_BINS])
        return cls(dataset, np.searchsorted(starts[1:], values, side="right")), starts

    def test_groups(self, group: np.ndarray) -> float:
        """Return the p-value for equal arm fractions in all the groups of bins."""
        residual, expected = (sum_by_code(group, array) for array in (self.residual, self.expected))
        usable = expected >= self._min_count
        degrees = (usable.any(axis=1).sum() - 1) * self.degrees
        if degrees < 1:
            return 1.0
        statistic = (residual[usable] ** 2 / expected[usable]).sum()
        return float(chdtrc(degrees, statistic))

    def test_trend(self) -> float:
        """Return the p-value for constant arm fractions, against one change point or against any pattern."""
        if self.degrees < 1:
            return 1.0
        before = self.expected.cumsum(axis=0)
        variance = before * (1 - before / before[-1].clip(1e-12))
        statistics = np.where(variance >= self._min_count, self.residual.cumsum(axis=0) ** 2 / variance.clip(1e-12), 0)
        position = self.observed.sum(axis=1).cumsum() / self.observed.sum()
        test_count = min(len(position), _SEARCH_PENALTY, self.observed.sum() / 5)
        change_point_p_value = chdtrc(self.degrees, statistics.sum(axis=1).max()) * test_count
        coarse = np.arange(len(position)) if len(position) <= 4 * _COARSE_BINS else position * _COARSE_BINS
        return min(2 * min(change_point_p_value, self.test_groups(coarse.astype(int))), 1)

    def find_change_points(self) -> list[int]:
        """Return the first bin of each period but the first, by binary segmentation.

        The threshold is lenient, since a superfluous period costs one degree of freedom and a missed one adds bias.
        """
        lenient, strict = chdtri(self.degrees, [max(0.005, self.alpha / 4), 1e-7])
        change_points, pending = [], [(0, len(self.observed))]
        while pending:
            start, stop = pending.pop()
            if stop - start < 2:
                continue
            counts = self.observed[start:stop]
            left, total = counts.cumsum(axis=0)[:-1], counts.sum(axis=0)
            right = (total - left).clip(0)
            gain = _compute_deviance(total) - (_compute_deviance(left) + _compute_deviance(right))
            keeps_arms = (np.minimum(left, right)[:, total > 0] >= 2 * self._min_count).all(axis=1)
            # Fractions that alternate, as by weekday, have no single good change point.
            dispersion = _compute_deviance(total) - _compute_deviance(counts).sum()
            alternates = chdtrc((stop - start - 1) * self.degrees, dispersion / 1.3) < 1e-4
            gain *= (gain > strict) | (keeps_arms & (alternates | (gain > lenient)))
            if gain.max() > 0:
                change_points.append(cut := start + 1 + int(gain.argmax()))
                pending += [(start, cut), (cut, stop)]
        return sorted(change_points)


def _compute_deviance(counts: np.ndarray) -> np.ndarray:
    return -2 * xlogy(counts, counts / counts.sum(axis=-1, keepdims=True).clip(1e-12)).sum(axis=-1)


def stratify_by_file(experiment: Experiment, record: DesignRecord) -> Experiment:
    """Make the source files strata if their arm fractions differ, unless they were cut by arm or by outcome."""
    row_counts = experiment.table.file_row_counts
    if len(row_counts) < 2 or sum(row_counts) != len(experiment):
        return experiment
    record.checks.append("arm fractions across files")
    rows, file_index = experiment.sample_rows(_SAMPLE_ROWS), np.repeat(np.arange(len(row_counts)), row_counts)
    counts = _ArmCounts(sample := experiment.dataset[rows], file_index[rows])
    p_value = counts.test_groups(np.arange(len(counts.observed)))
    if p_value >= counts.alpha or _is_sorted(sample) or _determines_outcome(sample, file_index[rows]):
        return experiment
    return _add_strata(experiment, file_index, f"{np.count_nonzero(row_counts):,} files", (), record)


def stratify_by_time(experiment: Experiment, times: Mapping[str, np.ndarray], record: DesignRecord) -> Experiment:
    """Make periods strata, for each of the columns `times` over which the arm fractions change."""
    rows, remaining = experiment.sample_rows(_SAMPLE_ROWS), dict(times)
    record.checks += [f"arm fractions over {name!r}" for name in times]
    while remaining:
        sample = experiment.dataset[rows]
        binned = {name: _ArmCounts.from_values(sample, values[rows]) for name, values in remaining.items()}
        p_values = {name: counts.test_trend() for name, (counts, _) in binned.items()}
        counts, starts = binned[name := min(p_values, key=p_values.__getitem__)]
        if p_values[name] >= counts.alpha / len(times):
            break
        period = np.searchsorted(starts[counts.find_change_points()], remaining.pop(name), side="right")
        if period.any() and not _determines_outcome(sample, period[rows]):
            experiment = _add_strata(experiment, period, f"{period.max() + 1:,} periods of {name!r}", (name,), record)
            if name != experiment.roles.time and record.findings and record.findings[-1].columns == (name,):
                record.assumptions.append(
                    f"These figures assume that {name!r} is the time of assignment. If the offer can change it, pass "
                    "the true one to --time, or remove the column."
                )
    return experiment


def check_row_order(experiment: Experiment, record: DesignRecord) -> None:
    """Report arm fractions that change down the file. Sorting also does that, so the design is left unchanged."""
    record.checks.append("arm fractions by row order")
    sample = experiment.dataset[experiment.sample_rows(_SAMPLE_ROWS)]
    p_value = _ArmCounts(sample, np.arange(len(sample)) * min(len(sample), 200) // len(sample)).test_trend()
    if p_value < _ALPHA / 4 and not _is_sorted(sample):
        message = (
            "The arm fractions change down the rows. That is harmless if the rows were sorted or stacked by arm. If "
            "they are in order of time or of campaign, effects may be biased: add that column, and pass it to --time "
            "or --strata."
        )
        record.add_finding("row-order", message)


def _is_sorted(dataset: Dataset) -> bool:
    """Return whether the rows are sorted by arm, by a stage or by value."""
    for column in (column.astype(np.int64) for column in (dataset.arm, *dataset.reached.T)):
        level_count = np.count_nonzero(counts := np.bincount(column))
        if np.count_nonzero(np.diff(column)) == level_count - 1 and len(column) - counts.max() >= 10:
            return True
    steps = np.zeros(1) if dataset.value is None else np.diff(dataset.value)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _determines_outcome(dataset: Dataset, group: np.ndarray) -> bool:
    """Return whether all rows of some group reach a stage, and that is significant."""
    sizes, events = np.bincount(group)[:, None], sum_by_code(group, dataset.reached)
    log_rates = np.log(dataset.reached.mean(axis=0).clip(1e-9, 1 - 1e-9))
    return bool((-sizes * (events == sizes) * log_rates).max() > MIN_SURPRISAL)


def _add_strata(
    experiment: Experiment, group: np.ndarray, label: str, columns: tuple[str, ...], record: DesignRecord
) -> Experiment:
    """Cross the strata with `group`. Groups that lack control, or have nothing else, get weight 0."""
    dataset = experiment.dataset
    control, total = (np.bincount(group, dataset.weight * mask) for mask in (dataset.arm == 0, True))
    is_comparable = (control > 0) & (control < total * (1 - 1e-12))
    excluded = ~is_comparable[group] & (dataset.weight > 0)
    row_count = np.count_nonzero(dataset.weight)
    if row_count - excluded.sum() < max(_MIN_COMPARABLE_FRACTION * row_count, min(100, row_count / 2)):
        return experiment  # the arm is a function of the group, which the overlap check reports
    fractions = (control / total.clip(1e-12))[total > 0]
    message = (
        f"The arm fractions differ between {label}: {experiment.arms[0]!r} has from {fractions.min():.0%} to "
        f"{fractions.max():.0%} of the rows. Arms are compared only within each."
    )
    if excluded.any():
        message += f" {excluded.sum():,} rows are left out, from those that lack either control or any other arm."
    record.add_finding("strata", message, *columns, correction=f"The {label} are strata (detected).")
    return experiment.reweight(~excluded).replace_dataset(stratum=cross_codes(dataset.stratum, group))
