"""The sampler's input: rows binned, reweighted and sorted so that each arm's rows at risk form a few ranges."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from chainlift.bayesian.basis import compute_bins, compute_codes
from chainlift.bayesian.basis_kernels import BLOCK, make_blocks
from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.propensity_index import PropensityIndex
from chainlift.data.dataset import Dataset
from chainlift.parallel.threads import split_range

_VALUES_PER_CHUNK = 2**20
_MAX_SINGLE_EMBEDDING_LEVELS = 8  # a larger category may need one order for prognosis and another for treatment effects
_MAX_DESIGN_EFFECT = 3  # that of large clusters is uninformative about the features that vary within them


@dataclass(frozen=True)
class EmbeddedColumn:
    """The entries of a column whose values are learned: all of a categorical one, or a numeric one's missing values."""

    index: int
    level_count: int
    row_indexes: np.ndarray
    codes: np.ndarray  # the level of each of those rows

    def write_bins(self, bins: np.ndarray, embedding: np.ndarray) -> None:
        bins[self.index, self.row_indexes] = compute_bins(embedding)[self.codes]


@dataclass(frozen=True)
class ColumnLayout:
    """The columns that factors read: one per feature and propensity score, then a second one per large category."""

    feature_indexes: tuple[int, ...]  # the scores are numbered after the features
    numeric_count: int
    feature_count: int
    level_counts: tuple[int, ...]  # per column; a numeric column has one level, for its missing values
    propensity_index: PropensityIndex | None

    @classmethod
    def from_dataset(cls, dataset: Dataset, index: PropensityIndex | None = None) -> Self:
        counts = (1,) * dataset.numeric_count + dataset.cardinalities + (1,) * (len(index.table) if index else 0)
        repeated = [column for column, count in enumerate(counts) if count > _MAX_SINGLE_EMBEDDING_LEVELS]
        columns = (*range(len(counts)), *(repeated if dataset.arm_count > 1 else ()))
        level_counts = tuple(counts[column] for column in columns)
        return cls(columns, dataset.numeric_count, dataset.store.shape[1], level_counts, index)

    def is_categorical(self, feature_index: int) -> bool:
        return self.numeric_count <= feature_index < self.feature_count

    def bin_features(self, chunks: Iterable[np.ndarray]) -> tuple[np.ndarray, list[EmbeddedColumn]]:
        """Return the bins, (columns, rows), of `chunks` of features, and the columns that still need `write_bins`."""
        bins, entries, start = [], defaultdict(list), 0
        is_categorical = np.array(list(map(self.is_categorical, self.feature_indexes)))
        for features in chunks:
            values = features.T
            if self.propensity_index:
                scores = self.propensity_index.compute_scores(compute_codes(features, self.numeric_count))
                values = np.concatenate([values, scores])
            values = values[list(self.feature_indexes)]
            is_missing = np.isnan(values)
            values[is_missing] = 0
            bins.append(compute_bins(values))
            for index in np.flatnonzero(is_missing.any(axis=1) | is_categorical).tolist():
                rows = np.flatnonzero(is_missing[index] | is_categorical[index])
                entries[index].append([start + rows, values[index, rows].astype(np.intp)])
            start += len(features)
        columns = [EmbeddedColumn(i, self.level_counts[i], *np.hstack(entries[i])) for i in sorted(entries)]
        return np.ascontiguousarray(np.hstack(bins)), columns


@dataclass(frozen=True)
class TrainingData:
    """The stages are the funnel's, of which there may be none, and with a `link` the amount's mean and variance."""

    layout: ColumnLayout
    link: AmountLink | None
    bins: np.ndarray  # (columns, rows)
    embedded_columns: list[EmbeddedColumn]
    arm: np.ndarray  # (rows,)
    unit: np.ndarray | None
    outcomes: np.ndarray  # (funnel stages, rows)
    weights: np.ndarray  # (funnel stages, rows), in units of independent rows; 0 where a row is not at risk
    amounts: np.ndarray  # standardized; of the first rows, which are those that reached the last stage
    amount_weights: np.ndarray
    sampling_offsets: np.ndarray  # (arms, stages): the log-odds under `weights` minus those under the dataset's weights
    blocks: np.ndarray  # cover the rows at risk at each stage

    @classmethod
    def from_dataset(cls, dataset: Dataset, layout: ColumnLayout, link: AmountLink | None = None) -> Self:
        funnel_count, depth = dataset.stage_count, dataset.compute_depth()
        stage_count = funnel_count + 2 * bool(link)
        risk_depth = np.where(depth == funnel_count, stage_count, depth + 1)  # the number of stages at risk
        order = np.argsort(
            ((stage_count - risk_depth) * dataset.arm_count + dataset.arm).astype(np.uint16), kind="stable"
        )
        dataset, risk_depth = dataset[order], risk_depth[order]
        bounds = np.r_[0, np.flatnonzero(np.diff(dataset.arm) | np.diff(risk_depth)) + 1, len(dataset)]
        blocks = [make_blocks(start, stop, dataset.arm[start], risk_depth[start]) for start, stop in pairwise(bounds)]
        weights, offsets = (
            np.empty((funnel_count, len(dataset)), np.float32),
            np.zeros((dataset.arm_count, stage_count)),
        )
        for stage in range(funnel_count):
            weights[stage], offsets[:, stage] = _compute_stage_weights(dataset, stage, risk_depth > stage)
        converted = dataset[: np.count_nonzero(risk_depth > funnel_count)]
        amounts = link.standardize(np.asarray(converted.value)) if link else np.zeros(0)
        chunks = split_range(len(dataset), _VALUES_PER_CHUNK // len(layout.feature_indexes) + 1)
        return cls(
            layout,
            link,
            *layout.bin_features(dataset[rows].load_features() for rows in chunks),
            dataset.arm,
            dataset.unit,
            np.ascontiguousarray(dataset.reached.T, np.float32),
            weights,
            amounts,
            _compute_amount_weights(converted, amounts),
            offsets,
            np.concatenate(blocks, dtype=BLOCK),
        )

    def count_informative_rows(self) -> np.ndarray:
        """Return, for each stage, the number of rows with its rarer outcome, or of amounts."""
        successes, trials = (self.weights * self.outcomes).sum(axis=1), self.weights.sum(axis=1)
        return np.append(np.minimum(successes, trials - successes), [self.amount_weights.sum()] * 2 * bool(self.link))


def _compute_stage_weights(dataset: Dataset, stage: int, is_at_risk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the weights of each arm's successes, and of its failures, to sum to their effective sample size.

    As in case-control sampling, that only offsets the intercepts. Return the weights, (rows,), and offsets, (arms,).
    """
    outcome, weights = dataset.reached[:, stage], dataset.weight * is_at_risk
    group = 2 * dataset.arm + outcome
    total, square = (np.bincount(group, power, 2 * dataset.arm_count).reshape(-1, 2) for power in (weights, weights**2))
    has_both = total.all(axis=1, keepdims=True)
    total, square = (np.where(has_both, sums, sums.sum(axis=1, keepdims=True)) for sums in (total, square))
    scale = np.divide(total, square, out=np.ones(total.shape), where=square > 0)
    return _divide_by_design_effect(weights * scale.ravel()[group], outcome, dataset), np.log(scale[:, 1] / scale[:, 0])


def _compute_amount_weights(converted: Dataset, amounts: np.ndarray) -> np.ndarray:
    """Scale the weights of each arm to sum to their effective sample size."""
    total, square = (np.bincount(converted.arm, converted.weight**power)[converted.arm] for power in (1, 2))
    return _divide_by_design_effect(converted.weight * total / square, amounts, converted)


def _divide_by_design_effect(weights: np.ndarray, outcome: np.ndarray, dataset: Dataset) -> np.ndarray:
    if dataset.unit is None or not weights.any():
        return weights
    residuals = weights * (outcome - np.average(outcome, weights=weights))
    design_effect = (np.bincount(dataset.unit, residuals) ** 2).sum() / (residuals @ residuals + 1e-12)
    return weights / np.clip(design_effect, 1, _MAX_DESIGN_EFFECT)
