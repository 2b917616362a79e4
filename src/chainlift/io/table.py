"""One table type for files, data frames and arrays."""

import difflib
import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.config.options import ParseOptions
from chainlift.errors import DataError
from chainlift.io import storage
from chainlift.io.column import ALL_ROWS, Column, ColumnType, RowIndex, Values, as_arrow, take_values
from chainlift.io.frames import extract_columns
from chainlift.io.locale_formats import FormatResolver
from chainlift.io.spilled_columns import DiskColumns, concat_chunks
from chainlift.io.strings import normalize_label
from chainlift.parallel.threads import MIN_VALUES_PER_THREAD, split_range, stream_in_threads

MAX_COLUMNS = 20_000
BATCH_VALUES = 2_000_000
_MAX_CONCURRENT_VALUES = 2**22  # in the whole columns that are processed at once


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, whose types are inferred on first use.

    `take` and `select` return views: a type is inferred from all of a column's rows, and every view agrees with it.
    The columns of a large file stay in a temporary file, from which a view loads only its own rows.
    Returned arrays may be shared with the cache or the caller's data, so they are read-only.
    """

    _columns: Mapping[str, Column | DiskColumns]
    _length: int
    has_names: bool = True  # False if the column names are generated
    _rows: RowIndex = ALL_ROWS
    file_row_counts: tuple[int, ...] = ()  # of the source files, in order; they describe the whole table, not a view

    @classmethod
    def from_data(cls, data: Any) -> "Table":
        """Convert a pandas, polars or Arrow table, a series, a dict of columns, or an array or list of rows."""
        if isinstance(data, Table):
            return data
        names, columns, length = extract_columns(data)
        table = cls.from_columns(names or [f"x{index}" for index in range(len(columns))], columns, length=length)
        return replace(table, has_names=names is not None)

    @classmethod
    def from_columns(
        cls, names: Sequence[object], arrays: Sequence[Values], formats: FormatResolver | None = None, length: int = 0
    ) -> "Table":
        check_column_names(names := [str(name) for name in names])
        if len(lengths := set(map(len, arrays))) > 1:
            raise DataError(f"Columns must be equally long, but have from {min(lengths):,} to {max(lengths):,} rows.")
        (formats := formats or FormatResolver()).add_samples(arrays)
        columns = {name: Column(name, values, formats) for name, values in zip(names, arrays, strict=True)}
        return cls(columns, max(lengths, default=length))

    @classmethod
    def from_batches(cls, batches: Iterator[pa.Table], formats: FormatResolver, min_bytes: int) -> "Table":
        """Concatenate one batch or more, on disk if they are large. `min_bytes` is a known lower bound on the size."""
        buffered, byte_count = deque[pa.Table](), 0
        for batch in batches:
            buffered.append(batch)
            byte_count += batch.get_total_buffer_size()
            if max(byte_count, min_bytes) > storage.MAX_MEMORY_BYTES:
                formats.add_samples(buffered[0].columns)
                drained = (buffered.popleft() for _ in range(len(buffered)))
                disk = DiskColumns(itertools.chain(drained, batches), formats)
                return cls(dict.fromkeys(disk.dtypes, disk), len(disk))
        columns = [
            concat_chunks([chunk for array in arrays for chunk in array.chunks], {array.type for array in arrays})
            for arrays in zip(*(batch.columns for batch in buffered), strict=True)
        ]
        return cls.from_columns(buffered[0].column_names, columns, formats)

    @classmethod
    def from_batch(cls, batch: pa.Table, options: ParseOptions) -> "Table":
        """Wrap one batch of a larger table. A format that its rows leave open raises `AmbiguousValueError`."""
        formats = FormatResolver(options, defaults_to_point=False)
        return cls({name: Column(name, batch[name], formats) for name in batch.column_names}, len(batch))

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows: {', '.join(self.names)})"

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    @property
    def _is_subset(self) -> bool:
        return not isinstance(self._rows, slice) or self._rows.stop is not None

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Table":
        """Return a view of the rows that an index array, a slice or a boolean mask selects."""
        current = self._rows if self._is_subset else slice(0, len(self))
        if isinstance(rows, slice) and isinstance(current, slice) and rows.step in (None, 1):
            span = range(current.start, current.stop)[rows]
            return replace(self, _length=len(span), _rows=slice(span.start, span.start + len(span)))
        indexes = np.arange(current.start, current.stop) if isinstance(current, slice) else current
        indexes = indexes[rows if isinstance(rows, slice | np.ndarray) else list(rows)]
        return replace(self, _length=len(indexes), _rows=indexes)

    def iter_batches(self, values_per_row: int) -> Iterator[tuple[slice, "Table"]]:
        """Yield consecutive slices and their views, sized for work that allocates `values_per_row`."""
        batch_size = max(BATCH_VALUES // max(values_per_row, 8), 100)
        for rows in split_range(len(self), batch_size):
            yield rows, self if len(self) <= batch_size else self.take(rows)

    def select(self, names: Iterable[str]) -> "Table":
        return replace(self, _columns={name: self._columns[name] for name in map(self.find_column, names)})

    def map_columns[R](self, function: Callable[["Table", str], R], names: Sequence[str]) -> Iterator[R]:
        """Call `function` with each column, as a table in memory, and its name. Long columns use several threads."""
        get_spill_file = functools.cache(storage.SpillFile)

        def apply(name: str) -> R:
            column = self._load_column(name, cache=False)
            result = function(replace(self, _columns={name: column}), name)
            if isinstance(disk := self._columns[column.name], DiskColumns):
                disk.spill_numbers(column, get_spill_file)
            return result

        max_threads = _MAX_CONCURRENT_VALUES // len(self) if len(self) >= MIN_VALUES_PER_THREAD else 1
        return stream_in_threads(apply, names, max_threads)

    def _match_names(self, name: str) -> list[str]:
        if name in self._columns:
            return [name]
        key = normalize_label(name)
        return [column for column in self._columns if normalize_label(column) == key] or [
            column for column in self._columns if normalize_label(column).replace("_", " ") == key.replace("_", " ")
        ]

    def has_column(self, name: str) -> bool:
        return bool(self._match_names(name))

    def find_column(self, name: str, role: str | None = None) -> str:
        """Return a column's exact name, ignoring case, spacing and underscores. `role` is the option that named it."""
        matches = self._match_names(name)
        if len(matches) == 1:
            return matches[0]
        subject = f"{name!r} ({role})" if role else repr(name)
        if matches:
            raise DataError(f"Column {subject} could be {' or '.join(map(repr, matches))}. Spell it exactly.")
        quoted_names = {normalize_label(column): repr(column) for column in self._columns}
        if similar := [quoted_names[key] for key in difflib.get_close_matches(normalize_label(name), quoted_names)]:
            raise DataError(f"There is no column {subject}. Did you mean {' or '.join(similar)}?")
        rest = f" and {len(self._columns) - 20:,} more" if len(self._columns) > 20 else ""
        raise DataError(f"There is no column {subject}. The columns are {', '.join(map(repr, self.names[:20]))}{rest}.")

    def _load_column(self, name: str, cache: bool = True) -> Column:
        column = self._columns[name := self.find_column(name)]
        return column.load_column(name, cache) if isinstance(column, DiskColumns) else column

    def get_values(self, name: str) -> Values:
        """Return the values as they were read, in Arrow or NumPy, without a copy."""
        column = self._columns[name := self.find_column(name)]
        if isinstance(column, DiskColumns):
            return column.load_values(name, self._rows)
        return take_values(column.values, self._rows)

    def get_array(self, name: str) -> pa.Array | pa.ChunkedArray:
        """Return the values as they were read, in Arrow."""
        return as_arrow(self.get_values(name))

    def get_value(self, name: str, row: int) -> Any:
        return self.take(slice(row, row + 1)).get_array(name)[0].as_py()

    def get_type(self, name: str) -> ColumnType:
        return self._load_column(name).inferred_type

    def is_present(self, name: str) -> np.ndarray:
        """Return which values are neither blank nor a missing-value token, such as NA."""
        return self._load_column(name).is_present(self._rows)

    def get_numbers(self, name: str, column_type: str | None = None) -> np.ndarray:
        """Return floats, with NaN for a missing value, booleans as 1 and 0, and dates as days since 1970.

        `column_type`, as stored in a model, overrides the inferred type.
        """
        column = self._columns[name := self.find_column(name)]
        if column_type and self._is_subset and isinstance(column, DiskColumns):
            return column.load_numbers(name, self._rows, column_type)
        return _make_read_only(self._load_column(name).to_numbers(column_type, self._rows))

    def get_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's code, -1 for a blank, and the labels that occur, merged by `normalize_label`."""
        column = self._columns[name := self.find_column(name)]
        if self._is_subset and isinstance(column, DiskColumns):
            codes, labels = column.load_subset(name, self._rows).labels
        else:
            codes, labels = self._load_column(name).labels
            if self._is_subset:
                codes, labels = _drop_unused_labels(codes[self._rows], labels)
        return _make_read_only(codes), labels.to_pylist()

    def get_raw_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's code, -1 for a null, and the unique values as written. A view may not use them all."""
        codes, spellings = self._load_column(name).spellings
        return _make_read_only(codes[self._rows]), spellings.to_pylist()

    def get_ids(self, name: str) -> pa.Array:
        """Return each row's stripped text, or null for a blank or NULL. Case and inner spacing count, but 7.0 is 7."""
        return Column(name, self.get_array(name), FormatResolver()).to_ids()


def _drop_unused_labels(codes: np.ndarray, labels: pa.Array) -> tuple[np.ndarray, pa.Array]:
    is_used = np.zeros(len(labels) + 1, dtype=bool)
    for sample in (codes[:4096], codes):  # a few labels usually all occur in the first rows
        is_used[sample] = True
        if is_used[:-1].all():
            return codes, labels
    is_used[-1] = False
    return np.where(is_used, is_used.cumsum() - 1, -1)[codes], labels.filter(is_used[:-1])


def _make_read_only(values: np.ndarray) -> np.ndarray:
    (view := values.view()).flags.writeable = False
    return view


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise DataError(f"The table has {count:,} columns; the limit is {MAX_COLUMNS:,}. Keep those you need.")


def check_column_names(names: Sequence[str]) -> None:
    check_column_count(len(names))
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise DataError(f"{count} columns are named {name!r}. Give each column its own name, or remove the copies.")
