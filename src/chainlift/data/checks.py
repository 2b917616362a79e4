"""Reading and validating the columns that have a role."""

from collections.abc import Iterable, Sequence

import numpy as np

from chainlift.errors import DataError
from chainlift.io.strings import factorize, find_matching_labels
from chainlift.io.table import Table


def validate_rows(table: Table, column: str, is_invalid: np.ndarray, rule: str, remedy: str) -> None:
    """Raise DataError if any row `is_invalid`, giving the column, the rule, the count, an example and the remedy."""
    if is_invalid.any():
        count, row = int(is_invalid.sum()), int(is_invalid.argmax())
        value = table.get_value(column, row)
        example = "is empty" if value is None or value != value or value == "" else f"holds {value!r}"
        raise DataError(
            f"Column {column!r} {rule}, but {count:,} {'row is' if count == 1 else 'rows are'} invalid: "
            f"row {row + 1:,} {example}. {remedy}"
        )


def read_finite_numbers(table: Table, column: str) -> np.ndarray:
    values = table.get_numbers(column).astype(np.float64, copy=False)
    is_invalid = ~np.isfinite(values)
    validate_rows(table, column, is_invalid, "must hold a number in every row", "Fill in or remove those rows.")
    return values


def read_unit_codes(table: Table, column: str) -> np.ndarray:
    """Return each row's unit as a code from 0. A row without an id is its own unit."""
    codes = factorize(table.get_ids(column))[0].astype(np.int64)
    is_missing = codes < 0
    codes[is_missing] = codes.max() + 1 + np.arange(is_missing.sum())
    return codes


def split_column_names(table: Table, items: Iterable[str]) -> list[str]:
    """Split lists such as "a,b", except for a column name that contains a comma."""
    names = (name for item in items for name in ([item] if table.has_column(item) else item.split(",")))
    return list(dict.fromkeys(filter(str.strip, names)))


def find_columns(table: Table, items: Iterable[str], role: str) -> tuple[str, ...]:
    return tuple(table.find_column(name, role) for name in split_column_names(table, items))


def find_label(label: object, labels: Sequence[str], role: str, noun: str = "arms") -> int:
    """Return the index of an arm or stage that the option `role` names, ignoring case and spacing."""
    if len(indexes := find_matching_labels(label, labels)) == 1:
        return indexes[0]
    raise DataError(f"{role} names {label!r}, which is not one of the {noun}. Use one of: {format_list(labels)}.")


def format_list(items: Sequence[object], max_items: int = 12) -> str:
    text = ", ".join(map(repr, items[:max_items]))
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items:,} more"
