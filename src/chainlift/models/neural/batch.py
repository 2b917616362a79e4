"""The shape and the batch format of a network's training data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# features (rows, features) float32; arm (rows,) int64; labels (rows, stages) float32; weight (rows,) float32, mean 1
Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Shape:
    """The input and output dimensions of a network.

    Features are one float32 matrix. The first `numeric_count` columns are centred and of about unit scale, with NaN for
    a missing value. Column `numeric_count + j` holds category codes below `cardinalities[j]`; 0 means rare or unseen.
    """

    numeric_count: int
    cardinalities: tuple[int, ...]
    arm_count: int
    stage_count: int

    @property
    def feature_count(self) -> int:
        return self.numeric_count + len(self.cardinalities)


class BatchLoader(Protocol):
    """Rows that can be iterated any number of times."""

    def __len__(self) -> int: ...

    def iterate_batches(self, batch_size: int, rng: np.random.Generator | None, /) -> Iterator[Batch]:
        """Yield every row once, at most `batch_size` at a time, shuffled if `rng` is given."""
