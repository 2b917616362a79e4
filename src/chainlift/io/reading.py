"""Reading a table from a file, a directory or a glob."""

import csv
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineError

from chainlift.config.options import ParseOptions
from chainlift.errors import DataError, summarize_error
from chainlift.files import StrPath
from chainlift.io import storage
from chainlift.io.delimited import read_delimited
from chainlift.io.delta import DeltaSnapshot
from chainlift.io.discovery import ARCHIVE_SUFFIXES, PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, find_sources
from chainlift.io.locale_formats import FormatResolver
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table, check_column_names
from chainlift.io.workbook import read_workbook
from chainlift.progress import ProgressReporter

_UNSUPPORTED_SUFFIXES = (*ARCHIVE_SUFFIXES, ".json", ".jsonl", ".feather", ".arrow", ".pkl", ".chainlift")


def read_table(path: StrPath, **options: Any) -> Table:
    """Read CSV or TSV (also compressed), Parquet, xlsx, a directory or glob of them, or a Delta table, in file order.

    `options` are the fields of `ParseOptions`. Each file is read once.
    """
    formats, files = FormatResolver(ParseOptions(**options)), find_files(path)
    sizes = [1 + (file.snapshot.byte_count if file.snapshot else file.path.stat().st_size) for file in files]
    row_counts, progress = [0] * len(files), ProgressReporter(f"Reading {Path(path).name}")

    def read_files() -> Iterator[pa.Table]:
        names, start, total = None, 0, sum(sizes)
        for index, (file, size) in enumerate(zip(files, sizes, strict=True)):
            for batch in file.read_batches(formats, lambda fraction: progress((start + fraction * size) / total)):  # noqa: B023
                row_counts[index] += len(batch)
                names = names or batch.column_names
                yield align_columns(batch, names, files[0].path, file.path)
            start += size

    if not len(table := Table.from_batches(read_files(), formats, sum(sizes))):
        raise DataError(f"{path} has a header but no rows.")
    return replace(table, file_row_counts=tuple(row_counts))


@dataclass(frozen=True)
class InputFile:
    path: Path
    partitions: dict[str, str | None]  # the Hive partition columns, from directory names such as arm=coupon/
    row_groups: Sequence[int] | None = None  # to read from a Parquet file; None for all
    snapshot: DeltaSnapshot | None = None  # if `path` is the directory of a Delta table

    def split_row_groups(self) -> "list[InputFile]":
        """Split a Parquet file into ranges of row groups, which can be read independently."""
        if not (metadata := self._read_metadata()) or metadata.num_row_groups < 2:
            return [self]
        indexes = np.arange(metadata.num_row_groups)
        end_bytes = 8 * metadata.num_columns * np.cumsum([metadata.row_group(index).num_rows for index in indexes])
        ranges = np.split(indexes, np.flatnonzero(np.diff(end_bytes // storage.BATCH_BYTES)) + 1)
        return [replace(self, row_groups=row_groups.tolist()) for row_groups in ranges]

    @property
    def dtype_key(self) -> Hashable:
        """A key that is equal only for files that give their columns the same data types."""
        if metadata := self._read_metadata():
            return frozenset((field.name, field.type) for field in metadata.schema.to_arrow_schema())
        return self.path if self.snapshot or self.path.suffix.lower() in WORKBOOK_SUFFIXES else "text"

    def _read_metadata(self) -> pyarrow.parquet.FileMetaData | None:
        with _translate_errors(self.path):
            is_parquet = not self.snapshot and self.path.suffix.lower() in PARQUET_SUFFIXES
            return pyarrow.parquet.read_metadata(self.path) if is_parquet else None

    def read_batches(self, formats: FormatResolver, report_progress: Callable[[float], None]) -> Iterator[pa.Table]:
        """Yield the rows in order, in one batch or more. `report_progress` gets the fraction read."""
        with _translate_errors(self.path):
            for batch in self._read_format(formats, report_progress):
                for name, value in self.partitions.items():
                    if name not in batch.column_names:
                        batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
                yield batch

    def _read_format(self, formats: FormatResolver, report_progress: Callable[[float], None]) -> Iterator[pa.Table]:
        suffix = self.path.suffix.lower()
        if self.snapshot:
            with self.snapshot.open_reader() as reader:
                yield from _coalesce_batches(reader, reader.schema)
        elif suffix in _UNSUPPORTED_SUFFIXES:
            raise DataError(f"{suffix} files are not supported. Unpack it, or save it as CSV, Parquet or xlsx.")
        elif suffix in WORKBOOK_SUFFIXES:
            yield read_workbook(self.path, formats.options)
        elif suffix in PARQUET_SUFFIXES:
            yield from self._read_parquet(report_progress)
        else:
            yield from read_delimited(self.path, formats, report_progress)

    def _read_parquet(self, report_progress: Callable[[float], None]) -> Iterator[pa.Table]:
        # Without `buffer_size`, a whole row group is read at once, and that may be the whole file.
        # In the default unit, nanoseconds, an INT96 timestamp outside the years 1677 to 2262 overflows.
        options = {"pre_buffer": False, "buffer_size": 2**18, "coerce_int96_timestamp_unit": "us"}
        with pyarrow.parquet.ParquetFile(self.path, **options) as file:
            check_column_names(file.schema_arrow.names)
            schema = pa.schema(field for field in file.schema_arrow if not field.name.startswith("__index_level_"))
            batch_size, row_count = max(storage.BATCH_BYTES // (8 * len(file.schema_arrow)), 1), 0
            for batch in _coalesce_batches(file.iter_batches(batch_size, self.row_groups, schema.names), schema):
                yield batch
                row_count += len(batch)
                report_progress(row_count / max(file.metadata.num_rows, 1))


def find_files(path: StrPath) -> list[InputFile]:
    root, files = Path(path).expanduser(), []
    for source, snapshot in find_sources(path).items():
        directories = (source if snapshot else source.parent).relative_to(root).parts if root.is_dir() else ()
        pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
        partitions = {name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}
        files.append(InputFile(source, partitions, snapshot=snapshot))
    return files


def align_columns(batch: pa.Table, names: Sequence[str], first_path: Path, path: Path) -> pa.Table:
    """Rename and order the columns of a batch from `path` as `names`, the columns of `first_path`."""
    if batch.column_names == names:
        return batch
    names_by_key = {normalize_label(name): name for name in names}
    renamed = [name if name in names else names_by_key.get(normalize_label(name), name) for name in batch.column_names]
    if sorted(renamed) != sorted(names):
        mismatched = ", ".join(map(repr, sorted(set(renamed) ^ set(names) or renamed)[:5]))
        raise DataError(
            f"{first_path} and {path} have different columns: {mismatched}. "
            "Give every file the same columns, or use a glob that selects only such files."
        )
    return batch.rename_columns(renamed).select(names)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot read {path}. {error.args[0]}") from None
    except (UnicodeError, OSError, csv.Error, pa.ArrowException, duckdb.Error, CalamineError) as error:
        remedy = "Check that it is complete and matches its extension."
        if isinstance(error, UnicodeError):
            remedy = "Pass --encoding with the name of its encoding."
        raise DataError(f"Cannot read {path}: {summarize_error(error)}. {remedy}") from error


def _coalesce_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    """Group `batches` into tables of about `storage.BATCH_BYTES`. At least one is yielded, even if it has no rows."""
    buffered, byte_count = list[pa.RecordBatch](), 0
    for batch in batches:
        if byte_count >= storage.BATCH_BYTES:
            yield pa.Table.from_batches(buffered)
            buffered, byte_count = [], 0
        buffered.append(batch)
        byte_count += batch.get_total_buffer_size()
    yield pa.Table.from_batches(buffered, schema)
