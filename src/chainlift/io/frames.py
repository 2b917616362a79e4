"""Extracting the columns of a data frame, an array or other Python data."""

from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from chainlift.errors import DataError
from chainlift.io.column import Values


def extract_columns(data: Any) -> tuple[list[object] | None, list[Values], int]:
    """Return the names if there are any, the columns, and the row count of an array, which may have no columns."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data.column_names, data.columns, 0
    if isinstance(data, dict) or nw.dependencies.is_pandas_dataframe(data):
        # Column by column, because converting a frame takes a millisecond and fails on values of mixed types.
        return list(data), [convert_column(column) for _, column in data.items()], 0
    if nw.dependencies.is_into_dataframe(data):
        return extract_columns(nw.from_native(data, eager_only=True).to_arrow())
    if nw.dependencies.is_into_series(data) or isinstance(data, pa.Array):
        name = getattr(data, "name", None)
        return None if name in (None, "") else [name], [convert_column(data)], 0
    array = np.array(data, dtype=object) if isinstance(data, list | tuple) else data
    array = array if np.ma.isMaskedArray(array) else np.asarray(array)
    if array.ndim not in (1, 2):
        raise DataError(
            f"Expected a data frame, a series or a 1-D or 2-D array, but got a {type(data).__name__} "
            f"with {array.ndim} dimensions. Make sparse or lazy data dense first."
        )
    return None, [convert_column(column) for column in (array.T if array.ndim == 2 else [array])], len(array)


def convert_column(column: Any) -> Values:
    """Convert any sequence to Arrow or NumPy. Values of mixed types become text, whose type is inferred later."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if nw.dependencies.is_polars_series(column):
        return column.to_arrow()
    dtype = getattr(column, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtype.char in "?bhilqBHILQfd" and dtype.isnative
    if is_numeric and column.ndim == 1 and not np.ma.isMaskedArray(column):
        return np.asarray(column)
    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(column, from_pandas=True)
        # Intervals and periods are meaningful only as text.
        if not isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType):
            return array
    text = pa.array([format_scalar(value) for value in column], pa.string())
    return text.dictionary_encode() if str(dtype) == "category" else text


def format_scalar(value: object) -> str | None:
    """Format a Python value as it would be written in a CSV file."""
    if value is None or isinstance(value, str):
        return value
    text = str(value)
    return None if text in ("nan", "NaT", "<NA>") else text.removesuffix(".0")
