"""Converting a CSV file to string columns in one pass. Blocks are parsed in parallel: Arrow's streaming reader is not.

A block is cut at any line end, and Arrow's parser shows whether that was inside a quoted value. If so, the unfinished
row is prepended to the next block, which is parsed again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from chainlift.errors import DataError
from chainlift.io import mysql, storage
from chainlift.io.csv_schema import MAX_ROW_BYTES, ROW_TOO_LONG, CsvSchema, infer_schema, open_as_utf8
from chainlift.io.encoding import ASSUMED_ENCODING, UTF8, detect_encoding, warn_assumed_encoding
from chainlift.io.locale_formats import FormatResolver
from chainlift.io.strings import match_regex, may_contain
from chainlift.io.table_detection import clean_batches
from chainlift.io.writing import unescape_formulas
from chainlift.parallel.threads import stream_in_threads

_MAX_RAGGED_ROWS = 1000  # that are counted


@dataclass(frozen=True)
class _ParsedBlock:
    data: bytes | bytearray
    columns: list[pa.ChunkedArray]
    ragged_rows: list[csv.InvalidRow]
    unfinished_row: bytes


def read_delimited(path: Path, formats: FormatResolver, report_progress: Callable[[float], None]) -> Iterator[pa.Table]:
    """Return the file's rows in batches, with every value as written. `report_progress` gets the fraction read."""
    schema = infer_schema(path, formats.options.encoding)
    # Semicolons are the delimiter where the comma is the decimal mark, so 1.234 may well be 1234 there.
    formats.defaults_to_point &= schema.delimiter != ";"
    header = unescape_formulas(pa.chunked_array([schema.header])).to_pylist()
    batches = _read_columns(path, schema, formats.options.encoding, report_progress)
    return clean_batches(header, batches, path, formats.options)


def _read_columns(
    path: Path, schema: CsvSchema, declared_encoding: str | None, report_progress: Callable[[float], None]
) -> Iterator[list[pa.ChunkedArray]]:
    # Appended to a block, this is always part of a row with too many fields, whether or not it closes a quote.
    sentinel = 'end of block"'.join([schema.delimiter * schema.column_count] * 2).encode()

    def decode_and_parse(data: bytes | bytearray) -> tuple[_ParsedBlock, str]:
        # The first non-ASCII character may come after the head, from which the schema has its encoding.
        encoding = detect_encoding(data, declared_encoding) if schema.encoding == UTF8 else UTF8
        legacy_text = "" if encoding == UTF8 else data.decode(encoding)
        data = legacy_text.encode() or data
        data = mysql.remove_nulls(data, schema.delimiter) if schema.escape_char else data
        return _parse_block(data, schema, sentinel), legacy_text

    ragged_rows, unfinished_row, must_warn = [], b"", declared_encoding is None
    with open_as_utf8(path, schema.encoding) as (stream, file):
        stream.read(schema.data_offset)
        for block, legacy_text in stream_in_threads(decode_and_parse, _split_blocks(stream, sentinel)):
            if must_warn and (legacy_text or schema.encoding == ASSUMED_ENCODING):
                warn_assumed_encoding(path, legacy_text or schema.head.decode())
                must_warn = False
            if unfinished_row:
                block = _parse_block(unfinished_row + block.data, schema, sentinel)
            if len(unfinished_row := block.unfinished_row) > MAX_ROW_BYTES:
                raise DataError(ROW_TOO_LONG)
            ragged_rows += block.ragged_rows
            if len(ragged_rows) >= _MAX_RAGGED_ROWS:
                break
            if not ragged_rows:
                _check_columns(block.columns, schema, has_quotes=block.data.find(b'"', 0, -len(sentinel)) >= 0)
                yield list(map(unescape_formulas, block.columns)) if b"'" in block.data else block.columns
            report_progress(file.tell() / file.size())
    if ragged_rows:
        count = f"{'at least ' * (len(ragged_rows) >= _MAX_RAGGED_ROWS)}{len(ragged_rows):,}"
        raise DataError(
            f"Rows must have {schema.column_count} cells, but {count} did not, such as {ragged_rows[0].text[:80]!r}, "
            f"which has {ragged_rows[0].actual_columns}. Complete or delete such rows, and put quotes around cells "
            f"that contain {schema.delimiter!r}."
        )
    if unfinished_row:
        raise DataError(
            f"The row that starts {unfinished_row.decode()[:40]!r} never closes a quote. Close or remove it."
        )


def _split_blocks(stream: pa.NativeFile, sentinel: bytes) -> Iterator[bytearray]:
    """Yield one block of whole lines or more, each followed by `sentinel`."""
    partial_line, read_size = bytearray(), storage.BATCH_BYTES // 2
    while True:
        # The stream is read into place, and the block is only ever shortened, so its bytes are never copied.
        block, start = bytearray(len(partial_line) + read_size + len(sentinel) + 1), len(partial_line)
        block[:start] = partial_line
        stop = start + stream.readinto(memoryview(block)[start : start + read_size])
        end = max(newline := block.rfind(b"\n", 0, stop), block.rfind(b"\r", newline + 1, stop)) + 1
        if stop - end > MAX_ROW_BYTES:
            raise DataError(ROW_TOO_LONG)
        if stop < start + read_size:
            block[stop:] = b"\n" + sentinel
            yield block
            return
        partial_line, block[end:] = block[end:stop], sentinel
        if end:
            yield block


def _parse_block(data: bytes | bytearray, schema: CsvSchema, sentinel: bytes) -> _ParsedBlock:
    ragged_rows, unfinished_row = [], b""

    def handle_invalid_row(row: csv.InvalidRow) -> str:
        nonlocal unfinished_row
        if (text := row.text.encode()).endswith(sentinel):
            unfinished_row = text.removesuffix(sentinel)
        elif row.text.replace(schema.delimiter, "").strip(" \t\x1a"):
            ragged_rows.append(row)
        return "skip" if len(ragged_rows) < _MAX_RAGGED_ROWS else "error"

    names, escape = list(map(str, range(schema.column_count))), schema.escape_char or False
    nulls, types = [""] if schema.escape_char else ["", mysql.NULL], dict.fromkeys(names, pa.string())
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=schema.delimiter, escape_char=escape, invalid_row_handler=handle_invalid_row),
            csv.ConvertOptions(column_types=types, null_values=nulls, strings_can_be_null=True, check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not ragged_rows:
            raise
    return _ParsedBlock(data, [] if ragged_rows else table.columns, ragged_rows, unfinished_row)


def _check_columns(columns: list[pa.ChunkedArray], schema: CsvSchema, has_quotes: bool) -> None:
    """Raise DataError for values beyond the header, or for a stray quote that makes one value of the following rows."""
    if any(column.null_count < len(column) for column in columns[len(schema.header) :]):
        raise DataError(
            f"Its header has {len(schema.header)} cells but its rows have {schema.column_count}. "
            f"Name every column, and put quotes around cells that contain {schema.delimiter!r}."
        )
    delimiter = rf"\x{ord(schema.delimiter):02x}"
    repetitions = schema.column_count - 1 if schema.column_count <= 200 else "200,"
    row = rf"(?:[^\n{delimiter}]*{delimiter}){{{repetitions}}}[^\n{delimiter}]*"
    for column in (column for column in columns if has_quotes and may_contain(column, b"\n")):
        if len(merged_rows := column.filter(match_regex(column, rf"\n{row}\n(?:$|{row}(?:\n|$))"))):
            raise DataError(
                f"The cell that starts {merged_rows[0].as_py()[:40]!r} opens a quote and runs on over other rows. "
                "Close or remove that quote."
            )
