"""One column: inference of its type, and conversion of its values to numbers, labels or ids."""

import string
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chainlift.errors import AmbiguousValueError, DataError
from chainlift.io import strings
from chainlift.io.dates import to_days
from chainlift.io.locale_formats import PARSERS, FormatResolver
from chainlift.io.numbers import cast_unformatted_numbers, find_units, has_leading_zeros
from chainlift.io.strings import factorize, format_values, match_regex, match_tokens, may_contain, to_numpy_mask

ColumnType = Literal["number", "boolean", "date", "category", "empty"]
type Values = pa.Array | pa.ChunkedArray | np.ndarray  # NumPy's numbers are not converted: Arrow may copy them
RowIndex = slice | np.ndarray

ALL_ROWS = slice(None)
_MIN_PARSED_FRACTION = 0.9  # of the rows or the unique values of a column of numbers or dates
_SAMPLE_ROWS = 2000
_MAX_OFFER_LEVELS = 20  # up to which mixed units, as in $5 and 10%, make a category
_REQUIREMENTS = {"decimal": "must hold numbers", "dates": "must hold dates such as 2026-03-31"}


class Column:
    """Values as they were read. The type is inferred on first use, and text is parsed once per unique value."""

    def __init__(self, name: str, values: Values, formats: FormatResolver) -> None:
        self.name, self.values, self._formats = name, values, formats
        self._parsed: dict[str, np.ndarray] = {}  # by key of PARSERS

    @cached_property
    def _decoded(self) -> Values:
        """The values as numbers, booleans, times or strings."""
        values, types = self.values, pa.types
        if isinstance(values, np.ndarray):
            return values
        if types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if types.is_float16(values.type):
            return values.cast(pa.float32())
        is_supported = types.is_primitive(values.type) or types.is_decimal(values.type) or types.is_string(values.type)
        if is_supported and not types.is_null(values.type):
            return values
        try:
            return values.cast(pa.string())
        except pa.ArrowException:
            raise DataError(
                f"Column {self.name!r} holds {values.type}, but a cell must be one number, date or text. "
                "Split it into plain columns, or leave it out with --drop."
            ) from None

    @property
    def _is_dictionary_text(self) -> bool:
        """Whether the column can be factorized without decoding every row."""
        return bool(pa.types.is_dictionary(dtype := _get_dtype(self.values)) and dtype.value_type in strings.TEXT_TYPES)

    @cached_property
    def _is_text(self) -> bool:
        return self._is_dictionary_text or bool(pa.types.is_string(_get_dtype(self._decoded)))

    @cached_property
    def _is_datetime(self) -> bool:
        return bool(pa.types.is_timestamp(dtype := _get_dtype(self._decoded)) or pa.types.is_date(dtype))

    @cached_property
    def _numeric(self) -> Values | None:
        """The values in a type that converts directly to floats, or None for text that needs the full parser."""
        decimal = self._formats.options.decimal
        return cast_unformatted_numbers(self._decoded, decimal) if self._is_text else self._decoded

    def get_cast_numbers(self) -> np.ndarray | None:
        """Return the floats that the text has already been cast to, if it has."""
        return self._numeric if "_numeric" in vars(self) and self._is_text else None

    @cached_property
    def spellings(self) -> tuple[np.ndarray, pa.Array]:
        """Each row's code, -1 for a null, and the text of each code as it was written."""
        if self._is_dictionary_text:
            encoded = strings.combine_chunks(self.values)
            codes, used_indices = factorize(encoded.indices)
            return codes, encoded.dictionary.take(used_indices).cast(pa.string()).fill_null("")
        codes, uniques = factorize(self._decoded)
        return codes, uniques if self._is_text else format_values(uniques).fill_null("")

    @cached_property
    def _uniques(self) -> pa.Array:
        """The stripped text of each code, then an empty string, which the code -1 indexes."""
        return pa.concat_arrays([pc.utf8_trim_whitespace(self.spellings[1]), pa.array([""])])

    @cached_property
    def _unique_counts(self) -> np.ndarray:
        return np.roll(np.bincount(self.spellings[0] + 1, minlength=len(self._uniques)), -1)

    @cached_property
    def _is_unique_present(self) -> np.ndarray:
        return ~match_tokens(self._uniques, strings.MISSING_TOKENS)

    @cached_property
    def inferred_type(self) -> ColumnType:
        if pa.types.is_dictionary(_get_dtype(self.values)):
            return "category" if as_arrow(self.values).null_count < len(self.values) else "empty"
        if self._numeric is None:
            return "category" if self._is_free_text() else self._infer_text_type()
        if not (self.is_present(slice(100)).any() or self.is_present().any()):
            return "empty"
        if self._is_text:
            is_integer = self._numeric == np.trunc(self._numeric)
            integers = self._decoded if is_integer.all() else pc.filter(self._decoded, is_integer)
            return "category" if has_leading_zeros(integers) else "number"
        return "date" if self._is_datetime else "boolean" if _get_dtype(self._decoded) == pa.bool_() else "number"

    def _is_free_text(self) -> bool:
        """Return whether a sample is categorical, which saves factorizing a million notes or addresses."""
        if (step := len(self.values) // _SAMPLE_ROWS) < 10:
            return False
        sample = Column(self.name, self._decoded.take(np.arange(_SAMPLE_ROWS) * step), self._formats)
        with suppress(DataError):
            return bool(sample._is_unique_present.sum() > _SAMPLE_ROWS / 2) and sample.inferred_type == "category"
        return False

    def _infer_text_type(self) -> ColumnType:
        if not len(text := strings.convert_fullwidth_digits(self._uniques.filter(self._is_unique_present))):
            return "empty"
        if has_leading_zeros(text):
            return "category"
        if not any(may_contain(text, digit.encode()) for digit in string.digits):
            boolean_tokens = pa.concat_arrays([strings.TRUE_TOKENS, strings.FALSE_TOKENS])
            return "boolean" if match_tokens(text, boolean_tokens).all() else "category"
        if len(text) <= _MAX_OFFER_LEVELS and len(find_units(text)) > 1:
            return "category"
        # A systematic sample of the rows decides, so that a text column is not parsed in full.
        cumulative = self._unique_counts[self._is_unique_present].cumsum()
        rows = np.linspace(0, cumulative[-1] - 1, min(cumulative[-1], _SAMPLE_ROWS))
        sampled_codes, weights = np.unique(np.searchsorted(cumulative, rows, side="right"), return_counts=True)
        for option, parse in PARSERS.items():
            is_parsed = ~np.isnan(np.fmax(*parse(text.take(sampled_codes)).values()))
            if max(np.average(is_parsed, weights=weights), is_parsed.mean()) >= _MIN_PARSED_FRACTION:
                self._parse_uniques(option)
                return "date" if option == "dates" else "number"
        return "category"

    def is_present(self, rows: RowIndex = ALL_ROWS) -> np.ndarray:
        if self._numeric is None:
            return self._is_unique_present[self.spellings[0][rows]]
        return ~np.isnan(self.to_numbers(None, rows))

    def to_numbers(self, column_type: str | None, rows: RowIndex = ALL_ROWS) -> np.ndarray:
        if self._numeric is None:
            option = "dates" if (column_type or self.inferred_type) == "date" else "decimal"
            return self._parse_uniques(option).take(self.spellings[0][rows])
        if column_type and self._is_datetime != (column_type == "date") and (is_present := self.is_present()).any():
            requirement = _REQUIREMENTS["dates" if column_type == "date" else "decimal"]
            raise self._create_error(requirement, is_present, "Give it as it was when the model was fitted.")
        return _to_floats(take_values(self._numeric, rows))

    def _parse_uniques(self, option: str) -> np.ndarray:
        """Parse and validate the unique values with `PARSERS[option]`."""
        if option not in self._parsed:
            values = self._resolve_format(option)
            if option == "decimal":
                values = np.where(match_tokens(self._uniques, strings.FALSE_TOKENS), 0.0, values)
                values = np.where(match_tokens(self._uniques, strings.TRUE_TOKENS), 1.0, values)
                self._check_units(values)
            if (is_invalid := np.isnan(values) & self._is_unique_present).any():
                remedy = "Correct or blank those cells. If the column is a feature, --drop leaves it out."
                raise self._create_error(_REQUIREMENTS[option], is_invalid[self.spellings[0]], remedy)
            self._parsed[option] = values
        return self._parsed[option]

    def _check_units(self, values: np.ndarray) -> None:
        units = find_units(self._uniques.filter(~np.isnan(values)))
        if len(units) > 1:
            is_invalid = to_numpy_mask(pc.match_substring(self._uniques, units[1]))
        else:  # beside 12%, 0.15 is a fraction, but 15 may have lost its sign
            is_invalid = ~to_numpy_mask(pc.match_substring(self._uniques, "%")) & (abs(values) > 1) & (units == ["%"])
        if is_invalid.any():
            requirement = f"must be in one unit, {units[0]}"
            raise self._create_error(requirement, is_invalid[self.spellings[0]], "Convert those cells.")

    def _resolve_format(self, option: str) -> np.ndarray:
        """Parse the unique values in the format that the user, else this column, else the other columns specify."""
        parsed = PARSERS[option](strings.convert_fullwidth_digits(self._uniques))
        first, second = parsed.values()
        if choice := getattr(self._formats.options, option):
            return parsed[choice]
        if np.array_equal(first, second, equal_nan=True):
            return first
        first_count, second_count = (self._unique_counts @ ~np.isnan(values) for values in (first, second))
        if first_count != second_count:
            return first if first_count > second_count else second
        if choice := self._formats.infer_format(option):
            return parsed[choice]
        if option == "decimal" and self._formats.defaults_to_point and not match_regex(self._uniques, ",").any():
            return parsed["point"]
        is_ambiguous = ((first != second) & self._is_unique_present)[self.spellings[0]]
        remedy = f"Say which with {' or '.join(f'--{option} {choice}' for choice in parsed)}."
        raise self._create_error("can be read in two ways", is_ambiguous, remedy, AmbiguousValueError)

    def _create_error(
        self, requirement: str, is_invalid: np.ndarray, remedy: str, error_type: type[DataError] = DataError
    ) -> DataError:
        codes, rows = self.spellings[0], np.flatnonzero(is_invalid)
        example_rows = np.sort(rows[np.unique(codes[rows], return_index=True)[1]])[:3]
        examples = ", ".join(f"{self._uniques[codes[row]].as_py()[:40]!r} in row {row + 1:,}" for row in example_rows)
        return error_type(
            f"Column {self.name!r} {requirement}: {len(rows):,} of {len(is_invalid):,} cells "
            f"{'is' if len(rows) == 1 else 'are'} {'not' if error_type is DataError else 'ambiguous'} ({examples}). "
            f"{remedy}"
        )

    @cached_property
    def labels(self) -> tuple[np.ndarray, pa.Array]:
        """Each row's code, -1 for a blank, and each code's label in its most frequent spelling."""
        text = self._uniques
        # Whether 1,5 and 1.0e+00 are numbers depends on the rest of the column, so `normalize_label` cannot know.
        if self._is_text and match_regex(text, r"^-?\d+(,\d+|\.\d+[eE][-+]\d+)$").any():
            with suppress(DataError):
                if self.inferred_type == "number" and not find_units(text):
                    text = format_values(pa.array(self._resolve_format("decimal"))).fill_null("")
        spelling_codes, spellings = factorize(text)
        keys = strings.normalize_labels(spellings)
        label_codes, unique_keys = factorize(pc.if_else(pc.equal(keys, ""), None, keys))
        displayed = np.flatnonzero(label_codes >= 0)
        if len(displayed) > len(unique_keys):
            displayed = displayed[np.argsort(-np.bincount(spelling_codes, self._unique_counts)[displayed], stable=True)]
            displayed = displayed[np.unique(label_codes[displayed], return_index=True)[1]]
        return label_codes[spelling_codes].take(self.spellings[0]), strings.clean_labels(spellings.take(displayed))

    def to_ids(self) -> pa.Array:
        if not self._is_text:
            return format_values(self._decoded)
        text = pc.utf8_trim_whitespace(strings.combine_chunks(self._decoded))
        if may_contain(text, b".0"):
            text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
        if may_contain(text, b"0E-"):
            text = pc.replace_substring_regex(text, r"^0E-\d+$", "0")
        return pc.if_else(pc.is_in(text, pa.array(strings.NULL_TOKENS)), None, text)


def as_arrow(values: Values) -> pa.Array | pa.ChunkedArray:
    return pa.array(values) if isinstance(values, np.ndarray) else values


def take_values(values: Values, rows: RowIndex) -> Values:
    return values[rows] if isinstance(rows, slice) or isinstance(values, np.ndarray) else values.take(rows)


def _get_dtype(values: Values) -> pa.DataType:
    return pa.from_numpy_dtype(values.dtype) if isinstance(values, np.ndarray) else values.type


def _to_floats(values: Values) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        if pa.types.is_temporal(values.type):
            return to_days(values)
        if pa.types.is_boolean(values.type) or pa.types.is_decimal(values.type):
            values = values.cast(pa.float64())
        values = values.to_numpy(zero_copy_only=False)
    return values if values.dtype.kind == "f" else values.astype(np.float64)
