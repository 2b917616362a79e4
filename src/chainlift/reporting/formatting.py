"""Formatted text: numbers to their significant digits, lists in English, and tables of such values."""

import math
from dataclasses import dataclass

from chainlift.stats.estimates import Estimate


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_count: int = 1  # the number of leading columns that hold labels; the rest hold numbers


type Block = str | TextTable  # what the text renderers take


def format_number(value: float, scale: float | None = None, sign: bool = False) -> str:
    """Round to three significant digits of `scale`, by default `value`. Integer digits are never rounded."""
    if not math.isfinite(value):
        return "unknown"
    scale = abs(value) if scale is None or not math.isfinite(scale) else scale
    decimals = min(max(2 - math.floor(math.log10(scale)), 0), 8) if scale > 1e-9 else 0
    return f"{value:{'+' if sign and round(value, decimals) else ''}z,.{decimals}f}"


def format_estimate(
    estimate: Estimate | None, factor: float = 1.0, unit: str = "", sign: bool = False, labeled: bool = False
) -> str:
    """Format as "1,204 (310 to 2,098)", or as "" for None. `labeled` puts "95% interval" before the bounds."""
    if estimate is None:
        return ""
    estimate = estimate * factor
    if not math.isfinite(estimate.value):
        return "unknown"
    scale = max(abs(estimate.value), estimate.error * 2) if math.isfinite(estimate.error) else None
    value, low, high = (format_number(number, scale, sign) for number in (estimate.value, estimate.low, estimate.high))
    return f"{value}{unit}" if low == high else f"{value}{unit} ({'95% interval ' * labeled}{low} to {high})"


def format_percent(fraction: float) -> str:
    return f"{format_number(100 * fraction)}%"


def capitalize_first(text: str) -> str:
    """Unlike `str.capitalize`, preserve the case of the other characters, which may be a user's label."""
    return text[:1].upper() + text[1:]


def join_words(items: list[str], last_separator: str = " and ") -> str:
    """Join as "a, b and c"."""
    return last_separator.join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
