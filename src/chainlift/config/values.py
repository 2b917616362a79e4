"""Parsers of option values. Each takes the caller's value and the option's flag, and raises DataError.

A parsed value is a `str` with attributes: it is printed and stored as it was typed, and used through the attributes.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

from chainlift.errors import DataError

type Parser[T] = Callable[[Any, str], T]

_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(min(?:ute)?|h(?:our)?|d(?:ay)?|w(?:eek)?)s?")
_DAYS_PER_UNIT = {"m": 1 / 1440, "h": 1 / 24, "d": 1.0, "w": 7.0}
_LABELED_FRACTION = r".+?=[\d.]+%?"


class ParsedText(str):
    @classmethod
    def create(cls, text: object, **attributes: Any) -> Self:
        vars(parsed := cls(text)).update(attributes)
        return parsed


class Amount(ParsedText):
    number: float = math.nan  # 0.1 for "10%"; NaN for a column
    column: str | None = None
    is_percentage: bool = False


class ColumnReference(ParsedText):
    name: str  # a column or a condition, without any leading "@"


class Duration(ParsedText):
    days: float


class NumberList(ParsedText):
    numbers: list[float]


class LabeledValue[T](ParsedText):
    """A value for one arm or stage.

    Both sides of LABEL=VALUE may contain "=", and only the data can tell which is the separator. So `candidates` has
    every valid split, longest label first. The label None stands for the last stage.
    """

    candidates: dict[str | None, T]

    @classmethod
    def from_pair(cls, label: object, value: T) -> Self:
        return cls.create(f"{label}={value}", candidates={str(label): value})


def parse_strings(value: object, option: str = "") -> tuple[str, ...]:
    """Return an iterable, or a single value or None, as a tuple of strings."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [] if value is None else [value]
    return tuple(item if isinstance(item, ParsedText) else str(item) for item in items)


def parse_labeled[T](
    items: object, option: str, parse_value: Parser[T], is_label_optional: bool = False
) -> tuple[LabeledValue[T], ...]:
    """Parse a mapping, or LABEL=VALUE strings."""
    if isinstance(items, Mapping):
        values = [f"{value:.12g}" if isinstance(value, float) else str(value).strip() for value in items.values()]
        return tuple(map(LabeledValue.from_pair, items, [parse_value(value, option) for value in values]))

    def parse_item(text: str) -> LabeledValue[T]:
        if isinstance(text, LabeledValue):
            return text
        if "=" not in text and is_label_optional:
            return LabeledValue.create(text, candidates={None: parse_value(text.strip(), option)})
        candidates, error = {}, DataError(f"{option} must start with one of the arms and '=', as in {'ARM=' + text!r}.")
        for index in reversed([index for index, character in enumerate(text) if character == "="]):
            try:
                candidates[text[:index]] = parse_value(text[index + 1 :].strip(), option)
            except DataError as value_error:
                error = value_error
        if not candidates:
            raise error
        return LabeledValue.create(text, candidates=candidates)

    return tuple(map(parse_item, parse_strings(items)))


def parse_number(value: object, option: str, minimum: float = 0.0) -> float:
    number = parse_float(str(value))
    if not (math.isfinite(number) and number >= minimum):
        rule = "a plain number" if minimum < 0 else "a plain number of 0 or more"
        remedy = f" Repeat {option} for each amount." * ("=" in str(value))
        raise DataError(f"{option} needs {rule}, such as 1500 or 0.25, but got {value!r}.{remedy}")
    return number


def parse_amount(text: str, option: str, minimum: float = 0.0) -> Amount:
    """Parse a number or @COLUMN."""
    if text.startswith("@"):
        return Amount.create(text, column=text[1:])
    return Amount.create(text, number=parse_number(text, option, minimum))


def parse_redemption_cost(text: str, option: str) -> Amount:
    amount = _parse_fraction(text, option) if text.endswith("%") else parse_amount(text, option)
    if amount.is_percentage and amount.number > 1:
        raise DataError(f"{option} must be at most 100% of the order, but is {text}.")
    return amount


def parse_worth(items: object, option: str) -> tuple[LabeledValue[Amount], ...]:
    """A worth may be negative, since a stage may be harmful."""
    return parse_labeled(items, option, lambda text, _: parse_amount(text, option, -math.inf), is_label_optional=True)


def parse_count(text: str, option: str) -> Amount:
    if (number := parse_number(text, option)) % 1:
        raise DataError(f"{option} is a whole number of customers, not a fraction, but got {text!r}.")
    return Amount.create(text, number=number)


def parse_column(text: str, option: str) -> ColumnReference:
    return ColumnReference.create(text, name=text.removeprefix("@"))


def parse_split(items: object, option: str) -> tuple[LabeledValue[Amount], ...]:
    """Also accept several arms in one string, as in "a=0.9,b=0.1"."""

    def split_at_commas(text: str) -> list[str]:
        is_list = not isinstance(text, LabeledValue) and re.fullmatch(_LABELED_FRACTION, text)
        return re.findall(f"({_LABELED_FRACTION})(?:,|$)", text) if is_list else [text]

    if not isinstance(items, Mapping):
        items = [item for text in parse_strings(items) for item in split_at_commas(text)]
    return parse_labeled(items, option, _parse_fraction)


def parse_duration(value: object, option: str) -> Duration:
    match = _DURATION.fullmatch(str(value).strip().lower())
    if not match or not float(match[1]):
        raise DataError(f"{option} must be a positive duration in min, h, d or w, such as 14d, but is {value!r}.")
    return Duration.create(value, days=float(match[1]) * _DAYS_PER_UNIT[match[2][0]])


def parse_value_cap(value: object, option: str) -> Amount:
    """Parse a positive number, or "none" as infinity."""
    number = math.inf if str(value).strip().lower() == "none" else parse_float(str(value))
    if not number > 0:
        raise DataError(f"{option} must be a positive amount or none, but is {value!r}.")
    return Amount.create(value, number=number)


def parse_bands(items: object, option: str) -> tuple[NumberList, ...]:
    bands = tuple(
        NumberList.create(text, numbers=[*map(parse_float, text.split(","))]) for text in parse_strings(items)
    )
    edges = [edge for item in bands for edge in item.numbers]
    if any(map(math.isnan, edges)) or any(low >= high for low, high in pairwise(edges)):
        raise DataError(f"{option} must be rising numbers, such as 6,8, but is {','.join(bands)!r}.")
    return bands


def _parse_fraction(text: str, option: str) -> Amount:
    is_percentage = text.endswith("%")
    number = parse_number(text.removesuffix("%"), option) / (100 if is_percentage else 1)
    return Amount.create(text, number=number, is_percentage=is_percentage)


def parse_float(value: Any) -> float:
    """Return NaN unless `value` is a number, or the text of one."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
