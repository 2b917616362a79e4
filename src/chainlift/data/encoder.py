"""Encoding columns as the float32 matrix that every model reads: numeric features first, then category codes."""

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from chainlift.data import privacy
from chainlift.data.checks import format_list
from chainlift.errors import DataError
from chainlift.io.strings import MISSING_TOKENS, NULL_TOKENS, normalize_label, normalize_labels
from chainlift.io.table import Table
from chainlift.parallel.threads import MIN_VALUES_PER_THREAD, split_range, stream_in_threads
from chainlift.progress import track_progress

MAX_LEVELS = 5_000  # of one category; rarer ones get code 0, as unseen ones do
MIN_LEVEL_ROWS = 5
MISSING_LEVEL = ""  # the level of a blank value
# Every model reads this as code 0, like an unseen label. Its sign bit lets the drift check count missing values.
MISSING_CODE = -0.0
ID_NAME = re.compile(r"(?i:(^|[\W_]|user|customer|client|member|account|order|gu|uu)id)$|[a-z]I[dD]$")
_NULL_KEYS = frozenset(map(normalize_label, NULL_TOKENS))
_MISSING_KEYS = _NULL_KEYS.union(MISSING_TOKENS.to_pylist())  # "NA" or "none" is missing only if it is no level
_CACHE_BLOCK_VALUES = 2**15
_QUANTILE_LEVELS = (np.arange(100) + 0.5) / 100
_NORMAL_QUANTILES = ndtri(_QUANTILE_LEVELS) / ndtri(_QUANTILE_LEVELS).std()


@dataclass(frozen=True)
class NumericFeature:
    """A number, date or boolean, made roughly normal: asinh((x - centre) / width) * scale + shift.

    The transform is monotone, linear near `centre` and logarithmic far from it. x is first clipped to the training
    range, and NaN stays NaN.
    """

    name: str
    kind: str
    low: float
    high: float
    centre: float
    width: float
    scale: float
    shift: float

    @classmethod
    def fit(cls, name: str, kind: str, values: np.ndarray) -> Self:
        """Choose the centre and width that bring finite, varying `values` nearest to a normal shape."""
        low, high = float(values.min()), float(values.max())
        sorted_sample = np.sort(values[:: len(values) // 50_000 + 1]).astype(np.float64)
        quantiles = sorted_sample[(_QUANTILE_LEVELS * len(sorted_sample)).astype(int)]
        if quantiles[0] == quantiles[-1]:  # nearly constant: only its tails can give it a scale
            quantiles[[0, -1]] = low, high
        spread = quantiles[84] - quantiles[15] or quantiles[-1] - quantiles[0]
        centres, widths = (grid.ravel() for grid in np.meshgrid(quantiles[[50, 0, -1]], spread / 4.0 ** np.r_[-1:4]))
        transformed = np.arcsinh((quantiles - centres[:, None]) / widths[:, None])
        best = int(np.argmax((transformed @ _NORMAL_QUANTILES / transformed.std(axis=1)).round(6)))
        scale = 1 / transformed[best].std()
        shift = -transformed[best].mean() * scale
        return cls(name, kind, low, high, *map(float, (centres[best], widths[best], scale, shift)))

    @property
    def constants(self) -> tuple[float, ...]:
        return self.low, self.high, self.centre, self.width, self.scale, self.shift


def transform_numbers(values: np.ndarray, *constants: float | np.ndarray) -> np.ndarray:
    """Apply the transform of a `NumericFeature` in place.

    It works in float64, so that every machine and runtime rounds to the same float32 and a tree takes the same branch.
    """
    low, high, centre, width, scale, shift = constants
    values.clip(low, high, out=values)
    values -= centre
    values *= 1 / width
    np.arcsinh(values, out=values)
    values *= scale
    values += shift
    return values


@dataclass(frozen=True)
class CategoricalFeature:
    """An ordinal encoding: `levels` get 1, 2, ... by descending frequency, and rare or unseen labels get 0."""

    name: str
    levels: tuple[str, ...]
    kind: str = "category"

    @cached_property
    def _codes(self) -> dict[str, int]:
        keys = normalize_labels(pa.array(self.levels, pa.string())).to_pylist()
        return {key: code for code, key in enumerate(keys, 1)}

    @cached_property
    def missing_codes(self) -> list[int]:
        """The codes of the levels that mean null, where the training rows had enough of them."""
        return [code for key, code in self._codes.items() if key in _NULL_KEYS]

    def encode(self, table: Table, out: np.ndarray) -> None:
        codes, labels = table.get_labels(self.name)
        keys = normalize_labels(pa.array([*labels, MISSING_LEVEL])).to_pylist()
        encoded = [self._codes.get(key, MISSING_CODE if key in _MISSING_KEYS else 0) for key in keys]
        np.array(encoded, dtype=np.float32).take(codes, out=out, mode="wrap")


type Feature = NumericFeature | CategoricalFeature


@dataclass(frozen=True)
class Encoder:
    """`columns` are all those of the training table, in order: an array without names is matched to them."""

    numbers: tuple[NumericFeature, ...]
    categories: tuple[CategoricalFeature, ...]
    columns: tuple[str, ...]

    @property
    def features(self) -> tuple[Feature, ...]:
        return (*self.numbers, *self.categories)

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def cardinalities(self) -> tuple[int, ...]:
        """The number of codes of each categorical feature."""
        return tuple(len(category.levels) + 1 for category in self.categories)

    def __add__(self, other: "Encoder") -> "Encoder":
        return Encoder(self.numbers + other.numbers, self.categories + other.categories, self.columns)

    def select_features(self, names: Collection[str]) -> "Encoder":
        categories = tuple(feature for feature in self.categories if feature.name in names)
        return Encoder(tuple(feature for feature in self.numbers if feature.name in names), categories, self.columns)

    def drop_features(self, names: Collection[str]) -> "Encoder":
        return self.select_features(set(self.names).difference(names))

    def encode(self, table: Table) -> np.ndarray:
        """Return the (rows, features) matrix. Without features it is a column of zeros, so models fit means."""
        if missing := [name for name in self.names if not table.has_column(name)]:
            raise DataError(
                f"The model needs {len(missing):,} {'column' if len(missing) == 1 else 'columns'} that the data "
                f"lacks: {format_list(missing)}. Add what is missing, or fit again with --drop."
            )
        transposed = np.zeros((max(len(self.features), 1), len(table)), dtype=np.float32)
        # Numbers are transformed in blocks that fit in cache: many short columns, or a slice of one long column.
        groups = split_range(len(self.numbers), max(_CACHE_BLOCK_VALUES // (len(table) or 1), 1))
        tasks = [partial(_encode_numbers, self.numbers[group], table, transposed[group]) for group in groups]
        for index, category in enumerate(self.categories, len(self.numbers)):
            tasks.append(partial(category.encode, table, transposed[index]))
        list(stream_in_threads(operator.call, tasks, transposed.size // MIN_VALUES_PER_THREAD))
        return np.ascontiguousarray(transposed.T)


def _encode_numbers(numbers: Sequence[NumericFeature], table: Table, out: np.ndarray) -> None:
    columns = [table.get_numbers(number.name, number.kind) for number in numbers]
    constants = np.array([number.constants for number in numbers]).T[:, :, None]
    for rows in split_range(len(table), _CACHE_BLOCK_VALUES):
        out[:, rows] = transform_numbers(np.array([column[rows] for column in columns], np.float64), *constants)


def fit_encoder(
    table: Table,
    names: Sequence[str],
    columns: Sequence[str],
    *,
    customer: np.ndarray | None = None,
    categorical: Collection[str] = (),
) -> tuple[Encoder, dict[str, str]]:
    """Fit an encoder to the columns `names`. Also return the excluded ones, as "constant", "id" or "personal".

    Args:
        customer: Each row's customer as a code from 0. Pass it also where no customer has two rows.
        categorical: Columns to encode as categories, whatever their values.
    """
    names = sorted(names)  # so that the order of a file's columns changes nothing
    declared = {table.find_column(name, "--categorical") for name in categorical}
    fit_feature = partial(_fit_feature, customers=privacy.Customers(table, names, customer), categorical=declared)
    results = list(track_progress("Inferring column types", table.map_columns(fit_feature, names), len(names)))
    numbers = tuple(result for result in results if isinstance(result, NumericFeature))
    categories = tuple(result for result in results if isinstance(result, CategoricalFeature))
    excluded = {name: result for name, result in zip(names, results, strict=True) if isinstance(result, str)}
    return Encoder(numbers, categories, tuple(columns)), excluded


def _fit_feature(table: Table, name: str, customers: privacy.Customers, categorical: Collection[str]) -> Feature | str:
    kind = "category" if name in categorical else table.get_type(name)
    if kind == "empty":
        return "constant"
    if kind == "category":
        return _fit_category(table, name, customers)
    values = np.ascontiguousarray(table.get_numbers(name))
    finite = values if (is_finite := np.isfinite(values)).all() else values[is_finite]
    low, high = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
    if not len(finite) or (low == high and len(finite) == len(values)):
        return "constant"
    is_integer = kind == "number" and all((sample == sample.round()).all() for sample in (finite[:100], finite))
    is_code = low < high and ID_NAME.search(name)  # store 12 is not more than store 11
    if is_integer and (is_code or privacy.are_identifier_numbers(name, finite)):
        return _fit_category(table, name, customers)
    if low == high:  # an indicator: only whether it is missing carries information
        return NumericFeature(name, kind, low, high, low, 1.0, 1.0, 0.0)
    if is_integer and _is_row_counter(finite):
        return "id"
    number = NumericFeature.fit(name, kind, finite)
    return _round_constants(number) if is_integer and high >= privacy.MIN_IDENTIFIER else number


def _round_constants(number: NumericFeature) -> NumericFeature:
    """Round the constants that are values of single rows, which in a column of long integers may be identifiers."""
    step = 10 ** np.floor(np.log10(min(number.width, number.high - number.low) / 10))
    low, high = np.floor(number.low / step) * step, np.ceil(number.high / step) * step
    return replace(number, low=float(low), high=float(high), centre=float(np.round(number.centre / step) * step))


def _is_row_counter(integers: np.ndarray) -> bool:
    """Return whether `integers` are unique, and either dense or increasing, as a row counter is."""
    if len(integers) < 100 or len(np.unique(integers[:1000])) < len(integers[:1000]):
        return False
    is_dense = np.ptp(integers) < 3 * len(integers)
    return bool((np.diff(integers) > 0).all() or (is_dense and len(np.unique(integers)) == len(integers)))


def _is_nearly_unique(table: Table, name: str) -> bool:
    """Return whether a sample shows that over 90% of labels are unique. If not, it averages 60 duplicates or more."""
    if (size := int(25 * len(table) ** 0.5)) > len(table) / 10:
        return False
    rows = np.sort(np.random.default_rng(0).choice(len(table), size, replace=False))
    return len(Table.from_data({name: table.take(rows).get_values(name)}).get_labels(name)[1]) > size - 15


def _fit_category(table: Table, name: str, customers: privacy.Customers) -> CategoricalFeature | str:
    if _is_nearly_unique(table, name):
        return "id"
    codes, labels = table.get_labels(name)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)
    if np.count_nonzero(counts) == 1:
        return "constant"
    if np.count_nonzero(counts[1:]) > max(20, (0.3 if ID_NAME.search(name) else 0.9) * counts[1:].sum()):
        return "id"
    is_common = counts >= MIN_LEVEL_ROWS
    if is_common[1:].any():
        is_common[1:] &= privacy.find_shared_labels(name, codes, labels, customers)
        if not is_common[1:].any():
            return "personal"
    common = pa.table({"count": counts, "level": (MISSING_LEVEL, *labels)}).filter(is_common)
    common = common.append_column("key", normalize_labels(common["level"].combine_chunks()))
    levels = common.sort_by([("count", "descending"), ("key", "ascending")])["level"]
    return CategoricalFeature(name, tuple(levels[:MAX_LEVELS].to_pylist()))
