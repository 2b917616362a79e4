"""Delta Lake tables, whose transaction log decides which rows of which Parquet files are live."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import pyarrow as pa

from chainlift.errors import DataError, MissingExtraError, require_extra, summarize_error

# With one partition, every scan of a version returns the rows in the same order.
_SCAN_CONFIG = {"datafusion.execution.target_partitions": 1}


def is_delta_table(directory: Path) -> bool:
    return (directory / "_delta_log").is_dir()


@dataclass(frozen=True)
class DeltaSnapshot:
    """One version of a table. Later commits do not change what it reads."""

    root: Path
    version: int
    byte_count: int
    live_files: frozenset[Path]
    files_with_deletions: frozenset[Path]
    has_column_mapping: bool

    @classmethod
    def load(cls, root: Path) -> Self:
        """Read the log of the table at the absolute path `root`."""
        try:
            require_extra("delta", "deltalake")
        except MissingExtraError as error:
            raise MissingExtraError(f"{root} is a Delta Lake table. {error}") from None
        from deltalake import DeltaTable

        with _translate_errors(root):
            table = DeltaTable(root)
            actions = pa.table(table.get_add_actions(flatten=True))
            files = [root / unquote(path) for path in actions["path"].to_pylist()]
            vector_column = "deletion_vector.storageType"
            vectors = actions[vector_column].to_pylist() if vector_column in actions.column_names else []
            return cls(
                root=root,
                version=table.version(),
                byte_count=sum(actions["size_bytes"].to_pylist()),
                live_files=frozenset(files),
                files_with_deletions=frozenset(file for file, vector in zip(files, vectors, strict=False) if vector),
                has_column_mapping=table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none",
            )

    def check_plain_files(self, files: Collection[Path]) -> None:
        """Raise DataError unless the live `files` mean the same without the log."""
        if self.has_column_mapping or not self.files_with_deletions.isdisjoint(files):
            feature = "column mapping" if self.has_column_mapping else "deletion vectors"
            raise DataError(
                f"The Delta Lake table {self.root} uses {feature}, so some of its files cannot be read without the "
                "others. Pass the table's directory."
            )

    @contextmanager
    def open_reader(self) -> Iterator[pa.RecordBatchReader]:
        """Stream the live rows, with deletion vectors, column mapping and partition values applied."""
        from deltalake import DeltaTable

        with _translate_errors(self.root):
            scan = DeltaTable(self.root, version=self.version).scan(session_config=_SCAN_CONFIG)
            reader = pa.RecordBatchReader.from_stream(scan)
            # Most of Arrow's string kernels do not accept string views.
            fields = [
                field.with_type(pa.string()) if field.type == pa.string_view() else field for field in reader.schema
            ]
            yield reader.cast(pa.schema(fields))


@contextmanager
def _translate_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # deltalake raises its own errors, OSError and plain Exception
        raise DataError(
            f"The Delta Lake table {root} is damaged or uses an unsupported feature: {summarize_error(error)}. "
            "Export its rows to Parquet."
        ) from error
