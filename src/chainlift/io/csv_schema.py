"""Inferring the schema of a CSV file from its first lines: encoding, dialect, header and column count."""

import codecs
import csv
import re
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa

from chainlift.errors import DataError
from chainlift.io import mysql
from chainlift.io.discovery import COMPRESSION_CODECS
from chainlift.io.encoding import UTF8, detect_encoding
from chainlift.io.table import check_column_count
from chainlift.io.table_detection import HEAD_ROWS, find_header

MAX_ROW_BYTES = 2**21
ROW_TOO_LONG = "A row is longer than the limit, 2 MB. Look for a quote that is never closed, or leave out long texts."


@dataclass(frozen=True)
class CsvSchema:
    encoding: str
    delimiter: str
    escape_char: str | None  # None if a quote is escaped by doubling it
    header: list[str]  # stripped, and with its blank fields
    column_count: int
    data_offset: int  # of the row after the header, in bytes of UTF-8
    head: bytes  # the lines that the schema was inferred from


def infer_schema(path: Path, declared_encoding: str | None) -> CsvSchema:
    with open_as_utf8(path, UTF8) as (stream, _):
        encoding = detect_encoding(stream.read(MAX_ROW_BYTES), declared_encoding, is_complete=not stream.read(1))
    with open_as_utf8(path, encoding) as (stream, _):
        head, is_complete = stream.read(MAX_ROW_BYTES), not stream.read(1)
    bom = codecs.BOM_UTF8 * head.startswith(codecs.BOM_UTF8)
    lines = head.removeprefix(bom).splitlines(keepends=True)[: None if is_complete else -1]
    if not (is_complete or lines):
        raise DataError(ROW_TOO_LONG)
    head = head[len(bom) : len(bom) + sum(map(len, lines))]
    check_column_count(_count_delimiters(b"".join(lines[:1])) + 1)  # before the sniffer takes 30 kB per column
    delimiter, escape_char = _sniff_dialect(lines[:HEAD_ROWS])
    escape_char = "\\" if escape_char == "\\" or mysql.uses_backslash_escapes(head, delimiter) else None

    decoded_lines = ((mysql.remove_nulls(line, delimiter) if escape_char else line).decode() for line in lines)
    reader = csv.reader(decoded_lines, delimiter=delimiter, escapechar=escape_char)
    rows, last_line_numbers = [], []
    for row in islice(reader, HEAD_ROWS):
        rows.append(row)
        last_line_numbers.append(reader.line_num)
    header_index = find_header(rows)
    header = [name.strip() for name in rows[header_index]]
    # Some programs end the header with a delimiter but not the rows, or the other way round.
    row_width = statistics.mode([len(row) for row in rows[header_index + 1 :] if "".join(row).strip()] or [0])
    column_count = max(row_width, *(number for number, name in enumerate(header, 1) if name))
    check_column_count(column_count)
    data_offset = len(bom) + sum(map(len, lines[: last_line_numbers[header_index]]))
    return CsvSchema(encoding, delimiter, escape_char, header, column_count, data_offset, head)


@contextmanager
def open_as_utf8(path: Path, encoding: str) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
    """Yield a stream that decompresses the file and transcodes it from `encoding`, and the underlying file."""
    with pa.OSFile(str(path)) as file:
        stream = pa.input_stream(file, compression=COMPRESSION_CODECS.get(path.suffix.lower()))
        yield stream if encoding == UTF8 else pa.transcoding_input_stream(stream, encoding, UTF8), file


def _count_delimiters(line: bytes) -> int:
    return max(map(line.count, b",;\t|"))


def _sniff_dialect(lines: list[bytes]) -> tuple[str, str | None]:
    """Return the delimiter and the escape character that DuckDB detects."""
    lines = [line.rstrip(b"\r\n") + b"\n" for line in lines if line.strip()]
    if len({line.count(b",") for line in lines}) == 1 and not re.search(rb'[;\t|\\]|\n.*"', b"".join(lines)):
        return ",", None  # nothing else is possible, and DuckDB takes 25 ms to start
    # The sniffer takes its first line for the header, so skip titles, which have few delimiters of any type.
    counts = list(map(_count_delimiters, lines)) or [0]
    start = next(index for index, count in enumerate(counts) if count >= statistics.median(counts) / 2)
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as connection:
        sample_path = Path(directory, "sample.csv")
        # It fails on a sample that ends inside a quoted value. The added line closes one, or is ignored as invalid.
        sample_path.write_bytes(b"".join(lines[start:]) + b'x"\n')
        query = """SELECT Delimiter, Escape
            FROM sniff_csv(?, all_varchar = true, ignore_errors = true, quote = '"', comment = '')"""
        return connection.execute(query, [str(sample_path)]).fetchall()[0]
