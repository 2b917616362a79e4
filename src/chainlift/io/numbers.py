"""Parsing formatted numbers: decimal commas, thousands separators, currency and percent signs."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chainlift.io.strings import factorize, iter_buffers, mask_missing, match_regex, may_contain, to_numpy_mask
from chainlift.parallel.threads import MIN_VALUES_PER_THREAD, split_range, stream_in_threads

_CURRENCY = r"(?:US|AU?|CA?|NZ|HK|S|R)?\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|kr\.?|zł|元"
_UNIT = rf"\p{{Zs}}*(?:{_CURRENCY}|%)\p{{Zs}}*"
_SPACER = r"[\p{Zs}'\x{2019}]"  # thousands separators that go with either decimal mark
_SUBSTITUTIONS = (
    ("\N{MINUS SIGN}", "-"),
    (rf"^([-+(]?){_UNIT}|{_UNIT}([-)]?)$", r"\1\2"),  # only at either end, or 1€50 would become 150
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),
    (_SPACER, " "),
)


def _build_pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{thousands}\d\d)*(?:{thousands}\d{{3}})+|(?:{_SPACER}\d{{3}})+)"
    return rf"^[-+]?(?:(?:(?:\d+|{grouped})(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"


_PATTERNS = {"point": _build_pattern(r"\.", ","), "comma": _build_pattern(",", r"\.")}


def cast_unformatted_numbers(text: pa.Array | pa.ChunkedArray, decimal: str | None) -> np.ndarray | None:
    """The fast path: cast to floats, or return None unless all values are plain and the decimal mark is unambiguous."""
    head = text[:1000]
    has_commas = may_contain(head, b",")

    def cast_batch(batch: pa.Array, has_missing_tokens: bool) -> np.ndarray | None:
        batch = mask_missing(batch) if has_missing_tokens else batch
        with suppress(pa.ArrowInvalid):
            batch = pc.replace_substring(batch, ",", ".") if has_commas else batch
            return batch.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return None if has_missing_tokens else cast_batch(batch, True)

    # A cast is slow to fail, so try the head first.
    if (head_values := cast_batch(head, False)) is None:
        return None
    has_points = may_contain(head, b".") or may_contain(text, b".")
    if has_commas and has_points:
        return None
    mark, mark_name = (",", "comma") if has_commas else (r"\.", "point")
    not_thousands = rf"{mark}(\d{{0,2}}|\d{{4,}})$|^-?(0?|\d{{4,}}){mark}"
    is_decimal_mark = (match_regex(sample, not_thousands).any() for sample in (head[:20], head))
    if decimal != mark_name and (has_commas or has_points) and (decimal or not any(is_decimal_mark)):
        return None
    values, has_missing_tokens = np.empty(len(text)), np.isnan(head_values).sum() > head.null_count

    def fill_rows(rows: slice) -> bool:
        if (batch_values := cast_batch(text[rows], has_missing_tokens)) is not None:
            values[rows] = batch_values
        return batch_values is not None

    is_plain = stream_in_threads(fill_rows, split_range(len(text), 2**16), len(text) // MIN_VALUES_PER_THREAD)
    return values if all(is_plain) else None


def parse_numbers(text: pa.Array) -> dict[str, np.ndarray]:
    """Return the values under each decimal mark, "point" and "comma", with NaN for text that is not a number."""
    stripped = text
    for unit in find_units(text[:100])[:1]:
        if len(unit) == 1:  # the usual case, which needs no slow pattern
            stripped = pc.utf8_trim(stripped, f"{unit} \N{NO-BREAK SPACE}")
    if match_regex(stripped, r"[^-\d.,]|.-$").any():
        for pattern, replacement in _SUBSTITUTIONS:
            if match_regex(stripped, pattern).any():
                stripped = pc.replace_substring_regex(stripped, pattern, replacement)
    if (is_zero := to_numpy_mask(pc.equal(stripped, "-"))).any():  # the accounting format writes $0 as $-
        is_zero[is_zero] = match_regex(text.filter(is_zero), _CURRENCY)
        stripped = pc.if_else(is_zero, "0", stripped)
    divisor = np.where(match_regex(text, "%"), 100.0, 1.0)
    values = {}
    for mark, pattern in _PATTERNS.items():
        digits = stripped.filter(is_valid := match_regex(stripped, pattern))
        for old, new in ((" ", ""), ("," if mark == "point" else ".", ""), (",", ".")):
            digits = pc.replace_substring(digits, old, new) if may_contain(digits, old.encode()) else digits
        values[mark] = np.full(len(text), np.nan)
        values[mark][is_valid] = digits.cast(pa.float64()).to_numpy() / divisor[is_valid]
    return values


def find_units(text: pa.Array) -> list[str]:
    """Return the unique currency and percent signs."""
    affixes = factorize(pc.utf8_trim(text, "0123456789.,"))[1]
    return pc.unique(pc.extract_regex(affixes, f"(?P<unit>{_CURRENCY}|%)").drop_null().field("unit")).to_pylist()


def has_leading_zeros(text: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether any value is a zero followed by digits, as a postcode may be."""
    for chunk, offsets, data in iter_buffers(pc.utf8_trim_whitespace(text) if may_contain(text, b" ") else text):
        rows = np.flatnonzero((data.take(offsets[:-1], mode="clip") == ord("0")) & (np.diff(offsets) > 1))
        rows = rows[data[offsets[rows] + 1] >= ord("0")]
        if len(rows) and match_regex(chunk.take(rows), r"^\d+$").any():
            return True
    return False
