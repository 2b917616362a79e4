"""Stages and other binary outcomes: a 0/1 column, or a simple condition on a column."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from chainlift.config.values import parse_float
from chainlift.data.checks import validate_rows
from chainlift.errors import DataError
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table

COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(rf"(.+?)\s*({'|'.join(COMPARISONS)}|:present$)\s*(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    """A test on one column. Without a `comparison`, the column itself is 0/1."""

    column: str
    comparison: str = ""
    operand: str = ""

    @classmethod
    def parse(cls, text: str, table: Table, role: str) -> Self:
        match = _CONDITION.fullmatch(text.strip())
        if table.has_column(text) or not match:
            return cls(table.find_column(text, role))
        return cls(table.find_column(match[1], role), match[2].lower(), match[3])

    def __str__(self) -> str:
        return f"{self.column}{self.comparison}{self.operand}"

    def evaluate(self, table: Table, may_be_missing: np.ndarray | None = None, *, partial: bool = False) -> np.ndarray:
        """Return where the condition is true. A missing value is an error, except where `may_be_missing`: it is false.

        A label that no row has is an error too, unless the table is `partial`: a few rows of a larger one.
        """
        if self.comparison == ":present":
            return table.is_present(self.column)
        is_label = self.comparison in ("=", "==", "!=") and (
            np.isnan(parse_float(self.operand)) or table.get_type(self.column) == "category"
        )
        is_true, is_missing = self._compare_labels(table, partial) if is_label else self._compare_numbers(table)
        # A blank amount means none: files leave `revenue` empty for people who bought nothing.
        if self.comparison not in (">", ">=") and (self.comparison, self.operand) != ("!=", "0"):
            is_invalid = is_missing if may_be_missing is None else is_missing & ~may_be_missing
            validate_rows(table, self.column, is_invalid, "must not be empty", "Fill in or remove those rows.")
        return is_true & ~is_missing

    def _compare_labels(self, table: Table, partial: bool) -> tuple[np.ndarray, np.ndarray]:
        codes, labels = table.get_labels(self.column)
        keys = [normalize_label(label) for label in labels] + [normalize_label(self.operand)] * partial
        if normalize_label(self.operand) not in keys:
            raise DataError(
                f"The condition {str(self)!r} names a value that column {self.column!r} never holds. "
                f"Use one that it does, such as {', '.join(map(repr, labels[:5]))}."
            )
        return COMPARISONS[self.comparison](codes, keys.index(normalize_label(self.operand))), codes < 0

    def _compare_numbers(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        rule = "must hold only 0 or 1"
        if not self.comparison and table.get_type(self.column) in ("category", "date"):
            codes, labels = table.get_labels(self.column)
            is_invalid = np.array([*(label not in ("0", "1") for label in labels), False])[codes]
            remedy = f"Give a condition instead, such as '{self.column}={labels[0]}' or '{self.column}:present'."
            validate_rows(table, self.column, is_invalid, rule, remedy)
        is_missing = np.isnan(numbers := table.get_numbers(self.column))
        if not self.comparison:
            is_invalid = (numbers != 0) & (numbers != 1) & ~is_missing
            validate_rows(table, self.column, is_invalid, rule, f"Give a condition instead, such as '{self.column}>0'.")
            return numbers == 1, is_missing
        if np.isnan(threshold := parse_float(self.operand)):
            raise DataError(f"The condition {str(self)!r} must end in a number, as '{self.column}>0' does.")
        return COMPARISONS[self.comparison](numbers, threshold), is_missing


def read_reached_stages(table: Table, stages: Sequence[Condition], fill_earlier: bool) -> np.ndarray:
    """Return which stages each row reached, (rows, stages). One may be blank if the previous one was not reached."""
    reached = np.empty((len(table), len(stages)), dtype=bool)
    for index, stage in enumerate(stages):
        reached[:, index] = stage.evaluate(table, ~reached[:, index - 1] if index else None)
    for index in range(len(stages) - 1, 0, -1):
        if fill_earlier:
            reached[:, index - 1] |= reached[:, index]
        elif len(skipped := np.flatnonzero(reached[:, index] & ~reached[:, index - 1])):
            earlier, later = str(stages[index - 1]), str(stages[index])
            raise DataError(
                f"Each stage of a funnel needs the one before, but {len(skipped):,} rows reach {later!r} without "
                f"{earlier!r} (the first is row {skipped[0] + 1:,}). List the stages in funnel order; or pass "
                f"--fill-earlier if {earlier!r} went untracked; or, if these are not a funnel, use {later!r} alone."
            )
    return reached
