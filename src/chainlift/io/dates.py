"""Parsing formatted dates and times to days since 1970."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chainlift.io.strings import mask_missing, match_regex, to_numpy_mask

_ORDERS = ("day-first", "month-first")
_MONTHS = pa.array(["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"])
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_SEP = r"(?:st|nd|rd|th)?(?:[-/.,年月] *| +)"
_DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    rf"(?P<first>\d{{4}}|\d\d?|{_MONTH})\.?{_SEP}(?P<second>\d\d?|{_MONTH})\.?{_SEP}(?P<third>\d{{4}}|\d\d?)日?"
    r"(?:(?:t|,? +)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"\p{Zs}*(?P<am_pm>[ap]m)? *(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_VERSION_NUMBER = r"^(\d\.\d+|\d\d\.\d)\.\d\d$|^\d\d?\W+\d\d?\W+\d$"  # such as 4.10.12 and 1.2.3
_TICKS_PER_DAY = {"s": 86400, "ms": 86400 * 10**3, "us": 86400 * 10**6, "ns": 86400 * 10**9}


def to_days(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert Arrow dates, timestamps (in UTC if they have a zone), times of day or durations to days."""
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    ticks = values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return ticks.to_numpy(zero_copy_only=False) / float(_TICKS_PER_DAY[values.type.unit])


def parse_dates(text: pa.Array) -> dict[str, np.ndarray]:
    """Return the days under each order, "day-first" and "month-first", with NaN for text that is not a date."""
    # Arrow parses ISO 8601, the usual format, many times faster. A cast is slow to fail, so try the head first.
    for dtype in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            mask_missing(text[:100]).cast(dtype)
            return dict.fromkeys(_ORDERS, to_days(mask_missing(text).cast(dtype)))
    text = pc.replace_substring_regex(pc.ascii_lower(text), r"^(\d\d?)([a-z]{3})(\d)", r"\1 \2 \3")  # 08MAR2026
    matches = pc.extract_regex(text, _DATE)
    if matches.null_count == len(matches):
        return dict.fromkeys(_ORDERS, np.full(len(text), np.nan))
    groups = dict(zip(matches.type.names, matches.flatten(), strict=True))
    first, second, third = (_parse_digits(groups[name]) for name in ("first", "second", "third"))
    named_first, named_second = _parse_month_name(groups["first"]), _parse_month_name(groups["second"])
    is_year_first = first >= 1000
    year = np.where(is_year_first, first, np.where(third >= 100, third, third + np.where(third < 69, 2000, 1900)))
    time = np.where(match_regex(text, _VERSION_NUMBER), np.nan, _parse_time_of_day(groups))
    days = {}
    for order in _ORDERS:
        is_month_first = ~is_year_first & np.isnan(named_second) & (~np.isnan(named_first) | (order == "month-first"))
        month = np.where(is_month_first, np.fmax(first, named_first), np.fmax(second, named_second))
        day = np.where(is_year_first, third, np.where(is_month_first, second, first))
        days[order] = _compute_epoch_days(year, month, day) + time
    return days


def _parse_digits(text: pa.Array) -> np.ndarray:
    starts_with_digit = pc.and_(pc.greater_equal(text, "0"), pc.less(text, ":"))
    return pc.if_else(starts_with_digit, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _parse_month_name(text: pa.Array) -> np.ndarray:
    return pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), _MONTHS).to_numpy(zero_copy_only=False) + 1.0


def _parse_time_of_day(groups: dict[str, pa.Array]) -> np.ndarray:
    hour, minute, seconds, zone_hour, zone_minute = (
        np.nan_to_num(_parse_digits(groups[name])) for name in ("hour", "minute", "seconds", "zone_hour", "zone_minute")
    )
    is_24_hour, is_pm = (to_numpy_mask(pc.equal(groups["am_pm"], suffix)) for suffix in ("", "pm"))
    hour = np.where(is_24_hour, hour, hour % 12 + 12 * is_pm)
    utc_offset = (zone_hour * 60 + zone_minute) * np.where(to_numpy_mask(pc.equal(groups["sign"], "-")), -1, 1)
    return (hour * 3600 + (minute - utc_offset) * 60 + seconds) / 86400


def _compute_epoch_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64)
    start, end = ((months + step).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) for step in (0, 1))
    is_valid = (year > 0) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(is_valid, start + day - 1, np.nan)
