"""Separating a table's data from its presentation: titles, blank rows and columns, a units row, a totals row."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, pairwise, repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chainlift.config.options import ParseOptions
from chainlift.errors import DataError, warn_about_data
from chainlift.io.numbers import parse_numbers
from chainlift.io.strings import format_values, mask_missing, normalize_label
from chainlift.io.table import check_column_names

HEAD_ROWS = 200  # in which the header is searched for

_TOTALS_LABEL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|合计|总计")
_NUMERAL = re.compile(r"\W*\d[\d\W]*")


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the row that names the columns."""
    value_counts = {index: count for index, row in enumerate(rows) if (count := _count_values(row))}
    if not value_counts:
        raise DataError("It is empty.")
    median_count = sorted(value_counts.values())[len(value_counts) // 2]
    candidates = [index for index, count in value_counts.items() if count > median_count / 2]
    for index, next_index in pairwise(candidates):
        # A row is a title if the next one has more values and no numbers.
        if value_counts[next_index] <= value_counts[index] or any(map(_NUMERAL.fullmatch, rows[next_index])):
            return index
    return candidates[-1]


def _count_values(row: Sequence[str]) -> int:
    count = sum(map(bool, map(str.strip, row)))
    # pandas and R leave the name of their index blank.
    return len(row) if count == len(row) - 1 > 0 and not row[0] else count


def is_totals_label(value: object) -> bool:
    return bool(_TOTALS_LABEL.fullmatch(normalize_label(value).strip(" :")))


def clean_batches(
    header: Sequence[str], batches: Iterable[Sequence[pa.Array | pa.ChunkedArray]], path: Path, options: ParseOptions
) -> Iterator[pa.Table]:
    """Name the columns of one batch or more, and remove blank rows, blank unnamed columns, units and totals."""
    batches = iter(batches)
    columns = next(batches)
    names = {
        index: name.strip() or f"Unnamed: {index}"
        for index, (name, column) in enumerate(zip(chain(header, repeat("")), columns, strict=False))
        if name.strip() or column.null_count < len(column)
    }
    unique_names = _deduplicate_names(names, options.duplicates)
    table, is_first = _build_table(columns, names, unique_names), True
    for columns in batches:
        if len(next_table := _build_table(columns, names, unique_names)):
            yield _drop_units_row(table, path) if is_first else table
            table, is_first = next_table, False
    if len(table) > 2 or not is_first:
        table = _drop_totals_row(table, options.totals)
    yield _drop_units_row(table, path) if is_first else table


def _deduplicate_names(names: dict[int, str], duplicates: str | None) -> dict[int, str]:
    """Return a unique name for each column index to keep."""
    unique_names, counts = {}, Counter[str]()
    for index, name in names.items():
        counts[name] += 1
        if counts[name] == 1 or duplicates == "number":
            unique_names[index] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    if duplicates is None and len(unique_names) < len(names):
        name, count = counts.most_common(1)[0]
        raise DataError(
            f"{count} columns are named {name!r}. Pass --duplicates first to keep only the first, or "
            f"--duplicates number to read the next as {name + ' (2)'!r}."
        )
    check_column_names(list(unique_names.values()))
    return unique_names


def _build_table(columns: Sequence[pa.ChunkedArray], names: dict[int, str], unique_names: dict[int, str]) -> pa.Table:
    for index, column in enumerate(columns):
        if index not in names and column.null_count < len(column):
            raise DataError(
                f"Column {index + 1} has no name and starts empty, but later holds {column.drop_null()[0].as_py()!r}. "
                "Name it, or clear it."
            )
    table = pa.table({name: columns[index] for index, name in unique_names.items()})
    if all(column.null_count for column in table.columns):
        table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    return table


def _drop_totals_row(table: pa.Table, totals: str | None) -> pa.Table:
    """The last row holds totals if its first value is a label such as "Total" that no other row has."""
    column = next(column for column in table.columns if column[-1].is_valid)
    label = column[-1].as_py()
    if totals == "keep" or not is_totals_label(label) or pc.sum(pc.equal(column, label)).as_py() > 1:
        return table
    if totals != "skip":
        raise DataError(
            f"Its last row starts with {label!r}, so it looks like totals, not data. "
            "Pass --totals skip to leave it out, or --totals keep if it is a customer's."
        )
    return table[:-1]


def _drop_units_row(table: pa.Table, path: Path) -> pa.Table:
    """The first row holds units if it has text above every numeric column, or only tokens such as "-"."""
    if len(table) <= 2:
        return table
    units, first_row = [], []
    for text in map(format_values, table[:20].columns):
        first_row.append(text[0].as_py())
        text = mask_missing(text)
        is_number = ~np.isnan(np.fmax(*parse_numbers(text).values()))
        if is_number[0]:
            return table
        if text[0].is_valid and 0 < is_number.sum() == len(text[1:].drop_null()):
            units.append(first_row[-1])
    if len(first_row) > 2 and not mask_missing(pa.array(first_row, pa.string())).drop_null():
        units = list(filter(None, first_row))
    if len(units) < 2:
        return table
    message = f"The row under the header of {path.name} holds units ({', '.join(map(repr, units[:3]))}), not data"
    warn_about_data(f"{message}, and was skipped.")
    return table[1:]
