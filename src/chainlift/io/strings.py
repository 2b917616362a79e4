"""Operations on string columns: missing-value tokens, label normalization, factorization and formatting."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT_TYPES = (pa.string(), pa.large_string())

_NO_VALUE = ["", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?", "null", "(null)", "\\n", "none", "missing"]
MISSING_TOKENS = pa.array([*_NO_VALUE, "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "unknown"])
# How databases and data frames write null. Unlike "none" or "NA", these are never a real id or label.
NULL_TOKENS = ("", "\\N", "NULL", "null", "Null", "(null)", "NaN", "nan", "<NA>", "#N/A")
TRUE_TOKENS = pa.array(["true", "yes", "t", "y", "wahr", "ja", "vrai", "oui", "verdadero", "sí", "是"])
FALSE_TOKENS = pa.array(["false", "no", "f", "n", "falsch", "nein", "faux", "non", "falso", "否"])

_PADDED_DECIMAL = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+|(\.[0-9]*[1-9])0+)")
_SCALED_ZERO = re.compile(r"0E-[0-9]+")  # how Java, Python and Arrow print a decimal zero of scale 7 or more
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---", "\u200b\ufeff")
_BOOLEAN_LABELS = {"true": "True", "false": "False"}
# Characters whose normalized form is their lower case: ASCII, most Latin accents, Cyrillic, kana, Chinese and Korean.
_SIMPLE_WORD = r"[!-~À-Þà-įĴ-ľŁ-ňŊ-ž\x{400}-\x{45f}ぁ-ゖァ-ヺ\x{4e00}-\x{9fff}가-힣]+"


def clean_label(label: str) -> str:
    """Return a label's display form: stripped, a decimal without trailing zeros, and booleans as True and False."""
    label = label.strip()
    if padded := _PADDED_DECIMAL.fullmatch(label):
        return padded[1] + (padded[2] or "")
    return "0" if _SCALED_ZERO.fullmatch(label) else _BOOLEAN_LABELS.get(label.lower(), label)


def normalize_label(label: object) -> str:
    """Return the key by which labels are compared, which ignores case, spacing, and forms of accent, quote or dash."""
    text = str(label)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    return " ".join(clean_label(text).casefold().split())


def find_matching_labels(label: object, candidates: Sequence[str]) -> list[int]:
    """Return the indexes of the `candidates` that equal `label`. Trailing zeros decide only between 1.1 and 1.10."""
    key = normalize_label(label)
    indexes = [index for index, candidate in enumerate(candidates) if normalize_label(candidate) == key]
    return [index for index in indexes if candidates[index] == str(label).strip()] or indexes


def clean_labels(labels: pa.Array) -> pa.Array:
    return _map_labels(clean_label, labels, vectorized=lambda simple_labels: simple_labels)


def normalize_labels(labels: pa.Array) -> pa.Array:
    return _map_labels(normalize_label, labels, vectorized=pc.utf8_lower)


def _map_labels(
    function: Callable[[str], str], labels: pa.Array, vectorized: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Apply `function`. Among many labels, such as e-mail addresses, the simple ones use its `vectorized` form."""
    if len(labels) < 200:
        return pa.array(map(function, labels.to_pylist()), pa.string())
    is_special = ~match_regex(labels, f"^{_SIMPLE_WORD}(?: {_SIMPLE_WORD})*$")
    is_special |= match_regex(labels, r"^(?:-?\d+\.\d*0|0E-\d+|(?i:true|false))$")
    replacements = pa.array(map(function, labels.filter(is_special).to_pylist()), pa.string())
    return pc.replace_with_mask(vectorized(labels), is_special, replacements)


def iter_buffers(text: pa.Array | pa.ChunkedArray) -> Iterator[tuple[pa.Array, np.ndarray, np.ndarray]]:
    """Yield each chunk of a string column, its offsets and its bytes, which are many times faster to search."""
    for chunk in text.chunks if isinstance(text, pa.ChunkedArray) else [text]:
        _, offsets, data = chunk.buffers()
        if len(chunk) and data:
            yield chunk, np.frombuffer(offsets, np.int32, len(chunk) + 1, 4 * chunk.offset), np.frombuffer(data, "u1")


def may_contain(text: pa.Array | pa.ChunkedArray, substring: bytes) -> bool:
    """Search the concatenated values of a string column. False means that no value contains `substring`."""
    return any(substring in data[offsets[0] : offsets[-1]].tobytes() for _, offsets, data in iter_buffers(text))


def convert_fullwidth_digits(text: pa.Array) -> pa.Array:
    """Replace the full-width digits of Chinese and Japanese keyboards, and the signs that go with them, by ASCII."""
    if may_contain(text, b"\xef\xbc") and match_regex(text, r"[\x{ff10}-\x{ff19}]").any():
        for character in "0123456789.,-+%/:":
            text = pc.replace_substring(text, chr(ord(character) + 0xFEE0), character)
    return text


def mask_missing(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Strip whitespace, and replace each missing-value token by null."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), MISSING_TOKENS), None, text)


def to_numpy_mask(mask: pa.Array) -> np.ndarray:
    """Convert Arrow booleans to NumPy's, with False for null."""
    return (mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False)


def match_regex(text: pa.Array, pattern: str) -> np.ndarray:
    return to_numpy_mask(pc.match_substring_regex(text, pattern))


def match_tokens(text: pa.Array, tokens: pa.Array) -> np.ndarray:
    return to_numpy_mask(pc.is_in(pc.ascii_lower(text), tokens))


def combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def factorize(values: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's code, -1 for a null, and the unique values in order of appearance."""
    encoded = combine_chunks(pc.dictionary_encode(values))
    codes = encoded.indices
    return (codes.fill_null(-1) if codes.null_count else codes).to_numpy(), encoded.dictionary


def format_values(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Format typed values as they would be written in a CSV file."""
    values = combine_chunks(values)
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    if pa.types.is_floating(values.type):
        # Arrow writes large integral floats with an exponent, and those are often ids.
        floats = values.to_numpy(zero_copy_only=False)
        is_integer = (floats == np.trunc(floats)) & (np.abs(floats) < 2.0**63)
        digits = pa.array(np.where(is_integer, floats, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(is_integer, digits, pa.array(floats, from_pandas=True).cast(pa.string()))
    if pa.types.is_decimal(values.type):
        return _format_decimals(values)
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(values.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", "")
    return values.cast(pa.string())


def _format_decimals(values: pa.Array) -> pa.Array:
    """Format decimals without an exponent or trailing zeros, so that the text does not depend on their scale."""
    text = values.cast(pa.string())
    if may_contain(text, b"E"):
        codes, uniques = factorize(text)
        has_exponent = match_regex(uniques, "E")
        expanded = pa.array([f"{Decimal(value):f}" for value in uniques.filter(has_exponent).to_pylist()], pa.string())
        text = pc.replace_with_mask(uniques, has_exponent, expanded).take(pa.array(codes, mask=codes < 0))
    return pc.utf8_rtrim(pc.utf8_rtrim(text, "0"), ".") if values.type.scale > 0 else text
