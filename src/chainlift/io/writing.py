"""Writing a table in the format that its file extension specifies."""

import gzip
import io
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import xlsxwriter

from chainlift.errors import DataError
from chainlift.files import StrPath
from chainlift.io.strings import format_values, match_regex, may_contain
from chainlift.parallel.threads import split_range, stream_in_threads

_EXTENSIONS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 1_048_575, 16_384
_BATCH_VALUES = 250_000

# A leading sign is common in ids and labels ("-10%", "+44 20 7946", "@sam"), and can execute nothing without an
# operator, a bracket or a link after it. Such text is not escaped, so that any program can join on it.
_FORMULA = r"(?s:'*\s*(?:=|[-+@].*[=+*/^&<>(|!\[\\]).*)"


def get_output_extension(path: StrPath) -> str:
    """Return the extension that selects the output format, or raise DataError if there is none."""
    for extension in _EXTENSIONS:
        if (name := Path(path).name).lower().endswith(extension):
            return extension
    raise DataError(f"Cannot infer the format of {name!r}. End its name with one of {', '.join(_EXTENSIONS)}.")


def write_table(data: pa.Table | Iterable[pa.Table], path: StrPath) -> None:
    """Write a table, or its batches in order, directly to `path`. Wrap the call in `files.replace_atomically`."""
    extension = get_output_extension(path)
    remaining = iter([data] if isinstance(data, pa.Table) else data)
    first = next(remaining, pa.table({}))
    batches = itertools.chain([first], remaining)
    if extension == ".parquet":
        text_columns = [field.name for field in first.schema if not pa.types.is_primitive(field.type)]
        with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=text_columns) as writer:
            for batch in batches:
                writer.write_table(batch)
    elif extension == ".xlsx":
        try:
            _write_workbook(first.column_names, batches, Path(path))
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # the OSError that the other formats raise
    else:
        format_csv = partial(_format_csv, delimiter="\t" if ".tsv" in extension else ",")
        names = _escape_column(pa.array(first.column_names, pa.string())).to_pylist()
        batch_size = _BATCH_VALUES // max(len(names), 1) + 1
        small_batches = (batch[rows] for batch in batches for rows in split_range(len(batch), batch_size))
        with gzip.open(path, "wb", compresslevel=1) if extension.endswith(".gz") else Path(path).open("wb") as file:
            file.write(format_csv(first[:0].rename_columns(names), include_header=True))
            file.writelines(stream_in_threads(format_csv, small_batches))


def _format_csv(table: pa.Table, delimiter: str, include_header: bool = False) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=include_header, delimiter=delimiter, batch_size=8192)
    pyarrow.csv.write_csv(pa.table(list(map(_escape_column, table.columns)), table.column_names), sink, options)
    return sink.getvalue()


def _escape_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Replace NaN by null, and put an apostrophe before text that a spreadsheet would execute as a formula."""
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_primitive(column.type):
        return column
    text = format_values(column) if pa.types.is_decimal(column.type) else column.cast(pa.string())
    if any(may_contain(text, sign) for sign in (b"=", b"+", b"-", b"@")) and match_regex(text, f"^{_FORMULA}$").any():
        return pc.replace_substring_regex(text, f"^({_FORMULA})$", r"'\1")
    return text


def unescape_formulas(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the apostrophes that `_escape_column` adds."""
    may_be_escaped = may_contain(text, b"'") and pc.any(pc.starts_with(text, "'")).as_py()
    return pc.replace_substring_regex(text, f"^'({_FORMULA})$", r"\1") if may_be_escaped else text


def _write_workbook(names: list[str], batches: Iterator[pa.Table], path: Path) -> None:
    options = {
        "constant_memory": True,
        "strings_to_formulas": False,
        "strings_to_urls": False,
        "nan_inf_to_errors": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    # After an error XlsxWriter leaves its archive open and does not delete its temporary files, which hold the rows.
    archive = io.BytesIO()
    with TemporaryDirectory() as directory:
        workbook = xlsxwriter.Workbook(archive, {**options, "tmpdir": directory})
        sheet = workbook.add_worksheet()
        # The default handler writes "{=...}" as a formula regardless of `options`.
        sheet.add_write_handler(str, type(sheet).write_string)
        sheet.write_row(0, 0, names)
        row_count = 0
        for batch in batches:
            if row_count + len(batch) > _MAX_SHEET_ROWS or len(names) > _MAX_SHEET_COLUMNS:
                raise DataError(
                    f"An xlsx sheet holds at most {_MAX_SHEET_ROWS:,} rows and {_MAX_SHEET_COLUMNS:,} columns, "
                    "and this table is larger. Write .csv or .parquet instead."
                )
            for row in zip(*map(_to_sheet_values, batch.columns), strict=True):
                row_count += 1
                if sheet.write_row(row_count, 0, row):
                    raise DataError(f"Row {row_count:,} has text too long for an xlsx cell. Write .csv or .parquet.")
        workbook.close()
    path.write_bytes(archive.getbuffer())


def _to_sheet_values(column: pa.ChunkedArray) -> list[object]:
    if pa.types.is_floating(column.type):
        column = _escape_column(column)
    elif pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
        # A spreadsheet keeps 15 digits of a number, so longer ids are written as text.
        text = format_values(column)
        column = text if pc.any(pc.greater(pc.binary_length(text), 15)).as_py() else column
    return list(column.to_pylist())
