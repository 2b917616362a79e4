"""Parsing a model's settings, and the strings that name models, such as `ecup:hidden=64,t-learner`."""

import re
from collections.abc import Mapping
from typing import Any

from chainlift.config.validation import convert_value
from chainlift.config.values import parse_strings
from chainlift.errors import DataError
from chainlift.keywords import Settings


def split_model_list(text: str) -> list[str]:
    """Split at commas, except those within a list such as [2,1]."""
    return re.split(r",(?![^\[]*\])", text)


def split_model_name(text: str) -> tuple[str, list[str]]:
    """Return the name and the settings of `NAME:SETTING=VALUE:...`."""
    name, *settings = text.split(":")
    return name.strip().lower(), settings


def parse_settings(settings: Settings, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a mapping or NAME=VALUE strings, converting each value to its type in `annotations`."""
    items = settings.items() if isinstance(settings, Mapping) else [s.split("=", 1) for s in parse_strings(settings)]
    parsed = {}
    for key, *values in items:
        if not values or (name := str(key).strip().replace("-", "_")) not in annotations:
            names = ", ".join(map(repr, annotations))
            raise DataError(f"A setting is {key!r}, but must be NAME=VALUE with one of: {names}.")
        value = values[0].strip() if isinstance(values[0], str) else values[0]
        parsed[name] = convert_value(value, annotations[name], f"The setting {name}")
    return parsed
