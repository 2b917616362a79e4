"""Finding the data that a file name, directory or glob refers to."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from chainlift.errors import DataError, warn_about_data
from chainlift.files import StrPath, expand_path
from chainlift.io.delta import DeltaSnapshot, is_delta_table

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
COMPRESSION_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ARCHIVE_SUFFIXES = (".zip", ".7z", ".xz", ".tar")

_DATA_SUFFIXES = {".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES}
_BACKUP_OR_CHECKSUM = re.compile(r"(~|\.(bak|backup|old|orig|save|swp|tmp|crc|md5|sha\d+))(\.\w+)?$", re.IGNORECASE)


def find_sources(path: StrPath) -> dict[Path, DeltaSnapshot | None]:
    """Return the files to read, in sorted order. A whole Delta table is one entry: its directory and its snapshot."""
    location, files = Path(path).expanduser(), expand_path(path)
    if location.is_dir() and is_delta_table(location):
        return {location: DeltaSnapshot.load(location.resolve())}
    sources = _resolve_tables(files if location.is_file() else _filter_data_files(files, location), location)
    if not sources:
        raise DataError(f"There is no CSV, TSV, Parquet or xlsx file at {path}. Check the path.")
    return sources


def _filter_data_files(files: list[Path], location: Path) -> list[Path]:
    """Drop copies such as a.csv.bak, and in a directory every other file without a data suffix."""
    is_directory, selected, unknown = location.is_dir(), [], []
    for file in files:
        suffixes = [suffix.lower() for suffix in file.suffixes]
        # An archive is selected so that reading it raises an error: skipping it would lose rows.
        while suffixes and suffixes[-1] in (*COMPRESSION_CODECS, *ARCHIVE_SUFFIXES):
            suffixes.pop()
        has_glob_suffix = not is_directory and file.suffix == location.suffix != ""
        if (has_glob_suffix and len(suffixes) == len(file.suffixes)) or _DATA_SUFFIXES.intersection(suffixes[-1:]):
            selected.append(file)
        elif _BACKUP_OR_CHECKSUM.search(file.name):
            continue
        elif _DATA_SUFFIXES.intersection(suffixes):
            unknown.append(file)
        elif not is_directory:
            selected.append(file)
    if unknown:
        message = f"Skipped {len(unknown):,} of the files at {location} for an unknown suffix, such as "
        message += f"{unknown[0].name}. To read them, rename them or pass a glob that ends in it."
        warn_about_data(message)
    return selected


def _resolve_tables(files: list[Path], location: Path) -> dict[Path, DeltaSnapshot | None]:
    """Replace the Parquet files that belong to a Delta table by the table, or by those of them that are live."""

    @cache
    def find_table_root(directory: Path) -> Path | None:
        if is_delta_table(directory):
            return directory
        _check_table_format(directory)
        return None if directory.parent == directory else find_table_root(directory.parent)

    resolve_directory = cache(Path.resolve)
    sources: dict[Path, DeltaSnapshot | None] = dict.fromkeys(files)
    members = defaultdict[Path, dict[Path, Path]](dict)  # by table root: the resolved path and the path as given
    for file in files:
        if file.suffix.lower() in PARQUET_SUFFIXES and (root := find_table_root(resolve_directory(file.parent))):
            members[root][resolve_directory(file.parent) / file.name] = file
    for root, paths in members.items():
        snapshot = DeltaSnapshot.load(root)
        sources = {file: entry for file, entry in sources.items() if not file.parent.resolve().is_relative_to(root)}
        live_files = snapshot.live_files.intersection(paths)
        if location.is_dir() and root.is_relative_to(location.resolve()):
            sources[location / root.relative_to(location.resolve())] = snapshot
        elif live_files == snapshot.live_files:
            sources[root] = snapshot
        else:
            snapshot.check_plain_files(live_files)
            sources |= dict.fromkeys(paths[file] for file in live_files)
        if not sources:
            raise DataError(f"{location} has no live file of the Delta Lake table {root}. Pass the table's directory.")
    return dict(sorted(sources.items()))


def _check_table_format(directory: Path) -> None:
    """Raise DataError for table formats that keep deleted rows in their Parquet files and are not supported."""
    if (directory / ".hoodie").is_dir():
        table_format = "Hudi"
    elif any((directory / "metadata").glob("*.metadata.json*")):
        table_format = "Iceberg"
    else:
        return
    raise DataError(
        f"{directory} is an Apache {table_format} table, which is not supported: its Parquet files may hold deleted "
        "and outdated rows. Export the table's current rows to Parquet in another directory."
    )
