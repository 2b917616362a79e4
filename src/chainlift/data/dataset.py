"""The per-row arrays of an experiment, with their splits, weighted samples and batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chainlift.data.encoder import Encoder
from chainlift.io.storage import FeatureMatrix, stack_blocks, take_rows
from chainlift.io.table import Table
from chainlift.parallel.threads import split_range
from chainlift.progress import logger, track_progress

MAX_STAGES = 20
_MIN_LOGGED_OMISSION = 100_000  # rows
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_BUFFER_BYTES, _BLOCK_BYTES = 2**26, 2**16


@dataclass(frozen=True)
class Dataset:
    """Encoded rows. Subsets share `store` and index it by `rows`; every other array has one entry per row."""

    store: FeatureMatrix  # (all rows, features) float32, in memory or on disk
    cardinalities: tuple[int, ...]  # the cardinality of each categorical feature; those follow the numeric ones
    arm_count: int
    rows: np.ndarray  # indices into `store`
    arm: np.ndarray  # codes from 0, which is control
    reached: np.ndarray  # (rows, stages) bool
    weight: np.ndarray  # sample weights
    propensity: np.ndarray  # of the arm received
    unit: np.ndarray | None  # cluster codes from 0, never split apart; None if rows are independent
    stratum: np.ndarray
    time: np.ndarray | None
    has_design_propensity: bool = False  # given or from strata, so it may depend on more than the features
    value: np.ndarray | None = None  # 0 unless the last stage was reached
    is_continuous: bool = False  # whether the value is the outcome itself, and the one stage only marks it as nonzero
    is_value_missing: np.ndarray | None = None  # an empty value, held as 0, that may be unknown; None if there are none
    guardrails: tuple[np.ndarray, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> "Dataset":
        rows = self.rows[index]
        # An array that is one value broadcast over the rows stays so, and takes no memory.
        arrays: dict[str, Any] = {
            name: np.broadcast_to(array[:1], rows.shape) if array.strides == (0,) else array[index]
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray) and name not in ("store", "rows")
        }
        return replace(self, rows=rows, guardrails=tuple(column[index] for column in self.guardrails), **arrays)

    def extract(self, index: np.ndarray, store: FeatureMatrix, sampling_weight: np.ndarray | float = 1.0) -> "Dataset":
        """Return the rows at `index` with a `store` of their own, renumbered, and with weights of mean 1."""
        subset = self[index]
        weight, rows = subset.weight * sampling_weight, np.arange(len(subset), dtype=self.rows.dtype)
        unit = None if subset.unit is None else np.unique(subset.unit, return_inverse=True)[1]
        return replace(subset, store=store, rows=rows, weight=weight / weight.mean(), unit=unit)

    @property
    def stage_count(self) -> int:
        return self.reached.shape[1]

    @property
    def numeric_count(self) -> int:
        """The number of numeric features."""
        return self.store.shape[1] - len(self.cardinalities)

    def load_features(self, arm: np.ndarray | int | None = None) -> np.ndarray:
        """Return all features in memory, with any `arm` as a last column. Call `sample` first on a large dataset."""
        if arm is None:
            return take_rows(self.store, self.rows)
        joined = np.empty((len(self), self.store.shape[1] + 1), np.float32)
        for rows in split_range(len(self), _BUFFER_BYTES // 64 // joined.shape[1] + 1):
            joined[rows, :-1] = take_rows(self.store, self.rows[rows])
        joined[:, -1] = arm
        return joined

    def compute_depth(self) -> np.ndarray:
        """Return the number of stages that each row reached."""
        return sum((stage.astype(bool, copy=False) for stage in self.reached.T), np.zeros(len(self), np.int8))

    def compute_unit_fractions(self) -> np.ndarray:
        """Return one over the size of each row's unit, so that a unit counts as one independent observation."""
        return np.broadcast_to(1.0, len(self)) if self.unit is None else 1 / np.bincount(self.unit)[self.unit]

    def compute_balanced_weight(self) -> np.ndarray:
        """Return stabilised inverse propensity weights of mean 1, under which each arm resembles the population."""
        chunks, weight = split_range(len(self)), np.empty(len(self))
        totals = [np.bincount(self.arm[rows], self.weight[rows], self.arm_count) for rows in chunks]
        arm_fractions = np.sum(totals, axis=0) / np.sum(totals)
        for rows in chunks:
            # Truncation trades a little balance for much less variance; evaluation does not use these weights.
            weight[rows] = self.weight[rows] * np.minimum(arm_fractions[self.arm[rows]] / self.propensity[rows], 10)
        weight /= weight.mean()
        return weight

    def iterate_batches(
        self, batch_size: int, rng: np.random.Generator | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield features, arm, stages reached and balanced weight; shuffled over all rows if `rng` is given."""
        weight = self.compute_balanced_weight().astype(np.float32)
        for index in self._iterate_buffers(batch_size, rng):
            features, arm = take_rows(self.store, self.rows[index]), self.arm[index].astype(np.int64, copy=False)
            reached, weights = self.reached.take(index, axis=0).astype(np.float32), weight[index]
            for start in range(0, len(index), batch_size):
                rows = slice(start, start + batch_size)
                yield features[rows].copy(), arm[rows], reached[rows], weights[rows]
            del features  # before the next buffer is loaded

    def _iterate_buffers(self, batch_size: int, rng: np.random.Generator | None) -> Iterator[np.ndarray]:
        """Yield the row indices of each shuffle buffer, which holds a whole number of batches.

        A buffer mixes hundreds of short blocks from all over the data. So the order of the file does not show in a
        batch, and an epoch reads the store once.
        """
        row_bytes = 4 * (self.store.shape[1] + self.stage_count + 8)
        buffer_rows = max(_BUFFER_BYTES // row_bytes // batch_size, 1) * batch_size
        block_rows = max(_BLOCK_BYTES // row_bytes, 1)
        if rng is None:
            yield from (np.arange(rows.start, rows.stop) for rows in split_range(len(self), buffer_rows))
        elif len(self) <= buffer_rows:
            yield rng.permutation(len(self))
        else:
            starts, remainder = block_rows * rng.permutation(-(-len(self) // block_rows)), np.empty(0, np.int64)
            for block_starts in np.array_split(starts, -(-len(self) // buffer_rows)):
                index = np.concatenate([remainder, (block_starts[:, None] + np.arange(block_rows)).ravel()])
                index = rng.permutation(index[index < len(self)])
                index, remainder = np.split(index, [len(index) // batch_size * batch_size])
                yield index
            yield remainder

    def compute_positions(self, rng: np.random.Generator, by_time: bool = True) -> np.ndarray:
        """Return a position in [0, 1) for each row, such that any interval of positions is a valid split.

        A unit's rows share a position. Units are ordered by time if there is one and `by_time` is set; otherwise at
        random, by a low-discrepancy sequence that spreads each stratum's arms evenly.
        """
        first: Any = slice(None)
        unit_index: Any = slice(None)
        if self.unit is not None:
            _, first, unit_index = np.unique(self.unit, return_index=True, return_inverse=True)
        if is_chronological := self.time is not None and by_time:
            key = self.time if self.unit is None else np.bincount(unit_index, self.time) / np.bincount(unit_index)
        else:
            key, start = (self.stratum * self.arm_count + self.arm)[first], rng.random()
            key = key.astype(np.min_scalar_type(key.max(initial=0)))  # which sorts several times faster
        order = rng.permutation(len(key))
        order = order[np.argsort(key[order], kind="stable")]
        position = np.empty(len(key))
        if is_chronological:  # units of weight 0, such as the latest and immature ones, take up no length
            has_weight = (self.weight if self.unit is None else np.bincount(unit_index, self.weight))[order] > 0
            position[order] = (has_weight.cumsum() - 1).clip(0) / max(has_weight.sum(), 1)
        else:
            for rows in split_range(len(key)):
                position[order[rows]] = (start + _INVERSE_GOLDEN_RATIO * np.arange(rows.start, rows.stop)) % 1
        return position[unit_index]

    def split(self, fraction: float, rng: np.random.Generator) -> tuple["Dataset", "Dataset | None"]:
        """Split off a `fraction` of the rows for validation. That is None if either side would have no weight."""
        is_validation = self.compute_positions(rng) >= 1 - fraction if fraction else np.zeros(len(self), dtype=bool)
        if self.weight[is_validation].any() and self.weight[~is_validation].any():
            return self[~is_validation], self[is_validation]
        return self, None

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's fold for cross-fitting, ignoring time."""
        return (self.compute_positions(rng, by_time=False) * fold_count).astype(np.int64)

    def sample(self, max_rows: int, rng: np.random.Generator) -> "Dataset":
        """Return a case-control sample of about `max_rows`: rare outcomes are kept, and common ones reweighted."""
        if len(self) <= max_rows:
            return self
        rows, probability = sample_by_group(self.compute_depth(), max_rows, rng)
        return replace(subset := self[rows], weight=subset.weight / probability)

    def sample_for_training(self, max_rows: int, rng: np.random.Generator) -> "Dataset":
        """Return a `sample` to train on, and log it if that omits many rows."""
        subset = self.sample(max_rows, rng)
        if len(self) - len(subset) >= _MIN_LOGGED_OMISSION:
            logger.info("Learning from a weighted sample of %s of %s rows", f"{len(subset):,}", f"{len(self):,}")
        return subset


def sample_by_group(
    group: np.ndarray, max_rows: int, rng: np.random.Generator, unit: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return about `max_rows` indices, balanced over groups, and their inclusion probabilities. Units share a draw."""
    counts, group_count = count_codes(group), int(group.max()) + 1
    probability, remaining = np.ones(group_count), float(max_rows)
    for rank, code in enumerate(np.argsort(counts)):
        probability[code] = min(1.0, remaining / (group_count - rank) / max(counts[code], 1))
        remaining -= probability[code] * counts[code]
    unit_draws = None if unit is None else rng.random(unit.max() + 1)[unit]
    masks = []
    for rows in split_range(len(group)):
        draws = rng.random(len(group[rows])) if unit_draws is None else unit_draws[rows]
        masks.append(draws < probability[group[rows]])
    selected = np.flatnonzero(np.concatenate(masks))
    return selected, probability[group[selected]]


def compute_stratum_codes(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Return a code from 0 for each combination of the labels in `columns`."""
    stratum = np.broadcast_to(np.int64(0), len(table))
    for column in columns:
        stratum = cross_codes(stratum, table.get_labels(column)[0] + 1)
    return stratum


def cross_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a code from 0 for each combination of two arrays of non-negative codes."""
    return np.unique(first * (int(second.max()) + 1) + second, return_inverse=True)[1]


def cross_tabulate(rows: np.ndarray, columns: np.ndarray, weight: np.ndarray | None, width: int = 0) -> np.ndarray:
    """Return the total `weight`, or the count, of each pair of codes, as a matrix of at least `width` columns."""
    height, width = int(rows.max()) + 1, max(int(columns.max()) + 1, width)
    return np.bincount(rows.astype(np.intp, copy=False) * width + columns, weight, height * width).reshape(-1, width)


def sum_by_code(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of the matrix `values` for each code."""
    return np.column_stack([np.bincount(codes, column) for column in values.T])


def count_codes(codes: np.ndarray) -> np.ndarray:
    """Return `np.bincount(codes)`, without its eight-byte copy of narrow codes."""
    code_count = int(codes.max()) + 1
    return np.sum([np.bincount(codes[rows], minlength=code_count) for rows in split_range(len(codes))], axis=0)


def encode_table(encoder: Encoder, table: Table) -> FeatureMatrix:
    """Return `encoder.encode(table)`, computed in chunks, and kept on disk if it is large."""
    width = max(len(encoder.features), 1)
    blocks = (encoder.encode(chunk) for _, chunk in table.iter_batches(width))
    return stack_blocks(track_progress("Encoding", blocks, len(table), len), len(table), width)
