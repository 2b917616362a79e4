"""A table's decimal mark and date order, for values such as 1,234 and 03/04/2026 that can be parsed in two ways."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from chainlift.config.options import ParseOptions
from chainlift.errors import DataError
from chainlift.io.dates import parse_dates
from chainlift.io.numbers import parse_numbers
from chainlift.io.strings import TEXT_TYPES, factorize, mask_missing

PARSERS = {"decimal": parse_numbers, "dates": parse_dates}  # by the option that chooses between a parser's formats
_SAMPLE_ROWS = 2000


@dataclass
class FormatResolver:
    """The user's options, and samples of a table's columns from which to infer those that are not set."""

    options: ParseOptions = field(default_factory=ParseOptions)
    defaults_to_point: bool = True  # whether 1.234 is a decimal if nothing else decides
    _samples: list[pa.Array | pa.ChunkedArray] = field(default_factory=list)
    _inferred: dict[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option in fields(self.options):
            choices, value = get_args(get_args(option.type)[0]), getattr(self.options, option.name)
            if choices and value not in (None, *choices):
                raise DataError(f"--{option.name} must be {' or '.join(choices)}, not {value!r}.")
        try:
            "a".encode("utf-8" if (name := self.options.encoding) is None else name)
        except (LookupError, ValueError):
            raise DataError(f"--encoding must name a text encoding, such as cp1250 or gbk, not {name!r}.") from None

    def add_samples(self, columns: Iterable[Any]) -> None:
        self._samples += [column[:_SAMPLE_ROWS] for column in columns if getattr(column, "type", None) in TEXT_TYPES]

    def infer_format(self, option: str) -> str | None:
        """Return the value of "decimal" or "dates" that some samples require, or None if none do or they conflict."""
        if option not in self._inferred:
            required = set()
            for sample in self._samples:
                parsed = PARSERS[option](mask_missing(factorize(sample)[1]).drop_null())
                valid_formats = [name for name, values in parsed.items() if not np.isnan(values).any()]
                required.update(valid_formats if len(valid_formats) == 1 else [])
            self._inferred[option] = required.pop() if len(required) == 1 else None
        return self._inferred[option]
