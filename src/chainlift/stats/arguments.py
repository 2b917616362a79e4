"""Validating the arguments of `chainlift.metrics` as arrays. Rows are matched by position, never by a frame's index."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chainlift.config.values import parse_float
from chainlift.errors import DataError


def require_all(name: str, values: np.ndarray, is_valid: np.ndarray, rule: str, remedy: str) -> None:
    if not is_valid.all():
        count, example = f"{np.count_nonzero(~is_valid):,} of {is_valid.size:,}", values[~is_valid][0]
        raise DataError(f"{name} must {rule}, but {count} do not, such as {example}. {remedy}")


def read_numbers(name: str, values: Any, row_count: int | None = None) -> np.ndarray:
    """Return one finite number per row."""
    return _as_finite(name, _as_column(name, values, row_count))


def read_arm_columns(
    name: str, values: Any, arms: list[Any], row_count: int, *, broadcast: bool, only_arm: Any = None
) -> np.ndarray:
    """Return a finite column for each of `arms`, or for `only_arm`. With `broadcast`, one column may serve all arms.

    A table's columns are selected by name, and its other columns are ignored.
    """
    selected = arms if only_arm is None else [only_arm]
    # An Arrow table's `columns` are its data.
    keys = values if isinstance(values, Mapping) else getattr(values, "column_names", getattr(values, "columns", []))
    columns = {str(key): key for key in keys}
    missing = [arm for arm in selected if str(arm) not in columns]
    if not missing:
        arrays = [read_numbers(f"{name} for {arm!r}", values[columns[str(arm)]], row_count) for arm in selected]
        return np.column_stack(arrays)
    if len(columns) > 1 or any(str(arm) in columns for arm in arms):
        raise DataError(
            f"{name} has no column named for arm {missing[0]!r}, only {list(columns)}. Pick one column, name the "
            f"columns by arm, or pass an array whose columns are in the order {arms}."
        )
    table = _as_array(values[next(iter(columns.values()))] if columns else values)
    if table.shape in ((row_count,), (row_count, 1)) and (broadcast or len(arms) == 1):
        return _as_finite(name, table.reshape(row_count, 1))
    if table.shape != (row_count, len(arms)):
        remedy = "" if broadcast or len(arms) == 1 else " To evaluate one arm's score, name it with arm=."
        raise DataError(
            f"{name} must have {row_count:,} rows, as y does, and a column for each of the arms {arms}, but its shape "
            f"is {table.shape}.{remedy}"
        )
    return _as_finite(name, table[:, [arms.index(arm) for arm in selected]])


def factorize_labels(name: str, values: Any, row_count: int) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels, and each row's index into them."""
    column = _as_column(name, values, row_count)
    if column.dtype == object:
        label_codes: dict[Any, int] = {}
        codes = np.fromiter((label_codes.setdefault(label, len(label_codes)) for label in column), np.intp, row_count)
        labels = [label.item() if isinstance(label, np.generic) else label for label in label_codes]
    else:
        distinct = np.unique(column)
        labels, codes = distinct.tolist(), np.searchsorted(distinct, column)
    is_present = [isinstance(label, str) or str(label) not in ("None", "nan", "<NA>", "NaT") for label in labels]
    require_all(name, column, np.array(is_present)[codes], "have a label on every row", "Fill in or drop those rows.")
    return labels, codes


def encode_treatment(treatment: Any, control: Any, row_count: int) -> tuple[list[Any], np.ndarray]:
    """Return the arms, control first and the rest sorted, and the index of each row's assigned arm."""
    labels, codes = factorize_labels("treatment", treatment, row_count)
    if len(labels) < 2:
        raise DataError(f"treatment must contain a control and another arm, but has only {labels}. Pass every arm.")
    if control is None and set(labels) == {0, 1}:
        control = 0
    if control not in labels:
        raise DataError(f"control must name one of the {len(labels):,} arms, {labels[:10]}, but is {control!r}.")
    arms = sorted(labels, key=lambda label: (label != control, isinstance(label, str), label))
    return arms, np.array([arms.index(label) for label in labels])[codes]


def encode_policy(name: str, values: Any, arms: list[Any], row_count: int) -> np.ndarray:
    """Return each row's index into `arms`, from one label per row or one label for all rows."""
    column = _as_array(values)
    labels, codes = factorize_labels(name, column if column.ndim else np.broadcast_to(column, row_count), row_count)
    arm = np.array([arms.index(label) if label in arms else -1 for label in labels])[codes]
    rule = f"name one of the arms {arms} on every row"
    require_all(name, np.array(labels, dtype=object)[codes], arm >= 0, rule, "Use the labels in treatment.")
    return arm


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values)
    # In a list that contains strings, NumPy would convert a NaN to the label "nan".
    return np.array(values, dtype=object) if array.dtype.kind == "U" and not isinstance(values, np.ndarray) else array


def _as_column(name: str, values: Any, row_count: int | None) -> np.ndarray:
    array = _as_array(values)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise DataError(f"{name} must be one column, but its shape is {array.shape}. Pass one column at a time.")
    if len(array) == 0:
        raise DataError(f"{name} has no rows. Pass the experiment's rows.")
    if row_count is not None and len(array) != row_count:
        raise DataError(f"{name} has {len(array):,} rows, but y has {row_count:,}. Pass the same rows, in order.")
    return array.reshape(-1)


def _as_finite(name: str, array: np.ndarray) -> np.ndarray:
    numbers = array.astype(np.float64) if array.dtype == bool else array
    if numbers.dtype.kind not in "fiu":
        numbers = np.fromiter(map(parse_float, array.flat), np.float64, array.size).reshape(array.shape)
    require_all(name, array, np.isfinite(numbers), "have a finite number on every row", "Fill in or drop those rows.")
    return numbers
