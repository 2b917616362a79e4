"""Hashing ids, to give each row a key that does not depend on the other rows."""

import re
from collections.abc import Iterable, Sequence
from hashlib import md5

import duckdb
import numpy as np
import pyarrow as pa

from chainlift.io.strings import NULL_TOKENS, to_numpy_mask
from chainlift.io.table import Table
from chainlift.progress import track_progress

_MIN_DUCKDB_IDS = 10_000  # Python hashes fewer ids before DuckDB has started
_PLAIN_ID = re.compile(r"(?!.*\.0+$|0E-)[!-~]+")  # an id that a table does not normalize


def hash_ids(table: Table, column: str | None, sql_function: str = "md5_number_upper") -> np.ndarray:
    """Return the first eight bytes of the MD5 of each row's id, little-endian, or its row index if it has no id."""
    keys = np.arange(len(table), dtype=np.uint64)
    if column:
        batches = table.iter_batches(1)
        for rows, batch in track_progress("Reading the ids", batches, len(table), lambda item: len(item[1])):
            ids = batch.get_ids(column)
            is_valid, ids = to_numpy_mask(ids.is_valid()), ids.drop_null()
            is_small = len(table) < _MIN_DUCKDB_IDS
            keys[rows][is_valid] = _hash_in_python(ids.to_pylist()) if is_small else _hash_in_duckdb(ids, sql_function)
    return keys


def hash_canonical_ids(ids: Sequence[object]) -> np.ndarray | None:
    """`hash_ids` without a table, which costs more than a few hashes. Return None if any id may need normalizing."""
    are_plain = all(type(value) in (int, str) and _PLAIN_ID.fullmatch(str(value)) for value in ids)
    return _hash_in_python(map(str, ids)) if are_plain and set(ids).isdisjoint(NULL_TOKENS) else None


def are_ids_unique(table: Table, column: str) -> bool:
    """Compare hashes, which takes little memory. True is certain; False is wrong only for a hash collision."""
    keys = hash_ids(table, column, sql_function="hash")  # faster than MD5
    keys.sort()
    return bool((keys[1:] != keys[:-1]).all())


def _hash_in_python(ids: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(md5(text.encode()).digest()[:8] for text in ids), "<u8")


def _hash_in_duckdb(ids: pa.Array, sql_function: str) -> np.ndarray:
    with duckdb.connect() as connection:
        result = connection.from_arrow(pa.table({"id": ids})).select(f"{sql_function}(id) AS key").fetchnumpy()
    return np.asarray(result["key"])
