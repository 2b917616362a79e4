"""The columns of a table that is spilled to disk, which are loaded one at a time or for a subset of the rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from chainlift.errors import DataError
from chainlift.io.column import ALL_ROWS, Column, RowIndex
from chainlift.io.locale_formats import FormatResolver
from chainlift.io.storage import BufferLoader, SpillFile
from chainlift.io.strings import format_values


class DiskColumns:
    """The concatenation of batches that have the same columns."""

    def __init__(self, batches: Iterable[pa.Table], formats: FormatResolver) -> None:
        spill_file, self._formats, row_counts = SpillFile(), formats, [0]
        self._loaders = defaultdict[str, list[BufferLoader]](list)
        self.dtypes = defaultdict[str, set[pa.DataType]](set)
        for batch in batches:
            row_counts.append(len(batch))
            for field in batch.schema:
                self.dtypes[field.name].add(field.type)
                self._loaders[field.name].append(spill_file.write(_serialize(batch.select([field.name]))))
        pa.default_memory_pool().release_unused()
        self._offsets = np.cumsum(row_counts)
        self._cached_column: Column | None = None
        self._cached_numbers: dict[tuple[str, str], np.ndarray] = {}
        self._number_loaders: dict[str, BufferLoader] = {}

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def load_values(self, name: str, rows: RowIndex) -> pa.ChunkedArray:
        if isinstance(rows, np.ndarray) and (rows[1:] < rows[:-1]).any():
            sorted_rows, inverse = np.unique(rows, return_inverse=True)
            return self.load_values(name, sorted_rows).take(inverse)
        offsets, chunks = self._offsets, []
        bounds = offsets.clip(*rows.indices(len(self))[:2]) if isinstance(rows, slice) else rows.searchsorted(offsets)
        for index in np.flatnonzero(np.diff(bounds)):
            values, (start, stop) = _deserialize(self._loaders[name][index]()), bounds[index : index + 2]
            if isinstance(rows, slice):
                chunks += values[start - offsets[index] : stop - offsets[index]].chunks
            else:
                chunks += values.take(rows[start:stop] - offsets[index]).chunks
        return concat_chunks(chunks, self.dtypes[name])

    def load_column(self, name: str, cache: bool = True) -> Column:
        """Load all rows. The last column is cached, since calls for one column tend to be consecutive."""
        if (column := self._cached_column) is None or column.name != name:
            column = None
            self._evict_column()
            column = Column(name, self.load_values(name, ALL_ROWS), self._formats)
        self._cached_column = column if cache else None
        return column

    def load_subset(self, name: str, rows: RowIndex) -> Column:
        """Load `rows` alone. A format that only other rows could decide, as of 03/04/2026, is then an error."""
        self._evict_column()
        formats = FormatResolver(self._formats.options, defaults_to_point=False)
        return Column(name, self.load_values(name, rows), formats)

    def load_numbers(self, name: str, rows: RowIndex, column_type: str) -> np.ndarray:
        """Parse `rows` as part of the whole column, which is loaded only if they are ambiguous or invalid."""
        if column_type == "number" and name in self._number_loaders:
            return self._number_loaders[name]().view(np.float64)[rows].copy()
        if (name, column_type) not in self._cached_numbers:
            with suppress(DataError):
                return self.load_subset(name, rows).to_numbers(column_type)
            self._cached_numbers[name, column_type] = self.load_column(name, cache=False).to_numbers(column_type)
        return self._cached_numbers[name, column_type][rows]

    def spill_numbers(self, column: Column, get_spill_file: Callable[[], SpillFile]) -> None:
        """Keep the numbers that `column` has parsed, so that `load_numbers` need not, unless their text is smaller."""
        numbers = column.get_cast_numbers()
        if numbers is not None and numbers.nbytes <= column.values.nbytes and column.name not in self._number_loaders:
            self._number_loaders[column.name] = get_spill_file().write(numbers)

    def _evict_column(self) -> None:
        if self._cached_column is not None:
            self._cached_column = None
            pa.default_memory_pool().release_unused()  # or Arrow keeps the memory, where NumPy cannot use it


def concat_chunks(chunks: list[pa.Array], dtypes: set[pa.DataType]) -> pa.ChunkedArray:
    """A column to which files give several `dtypes` becomes text."""
    if len(dtypes) == 1:
        return pa.chunked_array(chunks, *dtypes)
    return pa.chunked_array(map(format_values, chunks), pa.string())


def _serialize(table: pa.Table) -> pa.Buffer:
    sink, table = pa.BufferOutputStream(), table.replace_schema_metadata()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue()


def _deserialize(mapped: np.ndarray) -> pa.ChunkedArray:
    copy = pa.allocate_buffer(len(mapped))  # so that the values hold no memory map open
    np.frombuffer(copy, np.uint8)[:] = mapped
    return pa.ipc.open_stream(copy).read_all().column(0)
