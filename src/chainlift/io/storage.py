"""Spilling data that is too large for memory to a temporary file."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chainlift.errors import DataError
from chainlift.parallel.context import DiskBuffer

MAX_MEMORY_BYTES = 2**28  # of a table, or of its encoded features; a larger one is spilled
BATCH_BYTES = 2**24

BufferLoader = Callable[[], np.ndarray]


class SpillFile:
    """An unnamed file: no other user can open it, and it is deleted with its last buffer or with the process."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="chainlift-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def write(self, data: Any) -> BufferLoader:
        remaining = view = memoryview(data).cast("B")
        with self._lock:
            offset = self.file.seek(0, 2)
            try:
                while remaining:
                    remaining = remaining[self.file.write(remaining) :]
            except OSError as error:
                raise DataError(
                    f"Data this large is kept in {tempfile.gettempdir()} while the job runs, but writing failed after "
                    f"{offset:,} bytes: {error.strerror}. Free space, or set TMPDIR to a directory on a larger disk."
                ) from None
        return SpilledBuffer(self, offset, len(view))


@dataclass(frozen=True)
class SpilledBuffer(DiskBuffer):
    """Bytes of a spill file. Mapped pages count as the process's memory, so they are mapped only while in use."""

    spill_file: SpillFile
    offset: int
    size: int

    def __call__(self) -> np.ndarray:
        return np.asarray(np.memmap(self.spill_file.file, np.uint8, "r", self.offset, self.size))


@dataclass(frozen=True)
class DiskMatrix:
    """A float32 matrix on disk, in blocks of rows. Like an array, it is indexed by row numbers or a slice."""

    loaders: tuple[BufferLoader, ...]
    offsets: np.ndarray  # each block's first row, then the row count
    width: int

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        order = np.argsort(rows) if (rows[1:] < rows[:-1]).any() else None
        sorted_rows = rows if order is None else rows[order]
        result, bounds = np.empty((len(rows), self.width), np.float32), np.searchsorted(sorted_rows, self.offsets)
        for index in np.flatnonzero(np.diff(bounds)):
            span = slice(bounds[index], bounds[index + 1])
            block = self.loaders[index]().view(np.float32).reshape(-1, self.width)
            result[span if order is None else order[span]] = block.take(sorted_rows[span] - self.offsets[index], axis=0)
        return result

    @cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        for load in self.loaders:
            hasher.update(load().data)
        return hasher.digest()


FeatureMatrix = np.ndarray | DiskMatrix


def stack_blocks(blocks: Iterable[np.ndarray], row_count: int, width: int) -> FeatureMatrix:
    """Concatenate blocks of rows, in memory if the result is small."""
    if 4 * row_count * width > MAX_MEMORY_BYTES:
        return _spill_blocks(blocks, width)
    matrix, start = np.empty((row_count, width), np.float32), 0
    for block in blocks:
        matrix[start : (start := start + len(block))] = block
    return matrix


def copy_rows(matrix: FeatureMatrix, rows: np.ndarray) -> FeatureMatrix:
    """Copy `rows` to a new matrix, which is on disk if `matrix` is."""
    if isinstance(matrix, np.ndarray):
        return take_rows(matrix, rows)
    batches = np.array_split(rows, 4 * len(rows) * matrix.width // BATCH_BYTES + 1)
    return _spill_blocks((matrix[batch] for batch in batches), matrix.width)


def take_rows(matrix: FeatureMatrix, rows: np.ndarray) -> np.ndarray:
    """Return `matrix[rows]`, several times faster for an array."""
    return matrix.take(rows, axis=0) if isinstance(matrix, np.ndarray) else matrix[rows]


def _spill_blocks(blocks: Iterable[np.ndarray], width: int) -> DiskMatrix:
    file = SpillFile()
    loaders, row_counts = zip(*((file.write(np.ascontiguousarray(block)), len(block)) for block in blocks), strict=True)
    return DiskMatrix(loaders, np.cumsum([0, *row_counts]), width)
