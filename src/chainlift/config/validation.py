"""Type validation, by msgspec. It is imported on first use, so that `chainlift --help` does not load it."""

import ast
from contextlib import suppress
from numbers import Real
from typing import Any

from chainlift.errors import DataError

_CONSTANTS = {"true": True, "false": False, "none": None}
_TYPE_NAMES = {
    "BoolType": "True or False",
    "IntType": "an integer",
    "FloatType": "a number",
    "StrType": "a string",
    "NoneType": "none",
}


def validate_type(value: object, annotation: Any, name: str) -> None:
    """Raise ValueError unless `value`, which was read from a file, has the type `annotation`."""
    import msgspec

    try:
        msgspec.convert(value, annotation, from_attributes=True)  # which admits the subclasses of a dataclass
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is invalid: {error}") from None


def convert_value(value: Any, annotation: Any, name: str) -> Any:
    """Convert a caller's `value`, or its text form, to the type `annotation`. Raise DataError if it has another."""
    import msgspec

    native = value.tolist() if hasattr(value, "tolist") else value  # NumPy scalars and arrays
    numbers = [float(native)] if isinstance(native, Real) else []  # such as False, or a Fraction
    for candidate in (_parse_literal(native) if isinstance(native, str) else native, str(value), *numbers):
        with suppress(msgspec.ValidationError):
            converted = msgspec.convert(candidate, annotation, strict=False)
            return tuple(converted) if isinstance(converted, list) else converted
    raise DataError(f"{name} must be {_describe_type(msgspec.inspect.type_info(annotation))}, but is {value!r}.")


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _CONSTANTS.get(text.lower(), text)


def _describe_type(type_info: Any) -> str:
    alternatives = [*map(_describe_type, getattr(type_info, "types", ())), *map(repr, getattr(type_info, "values", ()))]
    return " or ".join(alternatives) or _TYPE_NAMES.get(type(type_info).__name__, "a list such as [2,1]")
