"""Regions of the feature space, defined on raw columns, in which only some arms can be evaluated or are useful."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chainlift.io.strings import normalize_label
from chainlift.io.table import Table


@dataclass(frozen=True)
class Predicate:
    """A test of one column. `at_most` also holds for a missing value, and `equals` with no `value` only for one."""

    column: str
    kind: str  # that the column is read as
    operator: Literal["at_most", "equals"]
    value: float | str | None
    negated: bool = False

    def evaluate(self, table: Table) -> np.ndarray:
        if self.kind == "category":
            codes, labels = table.get_labels(self.column)
            expected = normalize_label(self.value or "")
            return np.array([normalize_label(label) == expected for label in (*labels, "")])[codes] != self.negated
        values = table.get_numbers(self.column, self.kind)
        if self.value is None:
            return np.isnan(values) != self.negated
        is_true = np.isclose(values, self.value, 1e-7, 0) if self.operator == "equals" else ~(values > self.value)
        return is_true != self.negated

    def __str__(self) -> str:
        if self.value is None:
            text = "empty"
        elif isinstance(self.value, str):
            text = repr(self.value)
        else:
            text = str(np.datetime64(int(self.value), "D")) if self.kind == "date" else f"{self.value:.6g}"
        verbs = ("is", "is not") if self.operator == "equals" else ("is at most", "is over")
        return f"{self.column!r} {verbs[self.negated]} {text}"


@dataclass(frozen=True)
class Region:
    """The rows that meet every predicate."""

    predicates: tuple[Predicate, ...]
    arms: tuple[bool, ...]  # those that its rows may get
    is_structural_zero: bool = False  # its rows never reach the last stage, under any arm

    def contains(self, table: Table) -> np.ndarray:
        return np.logical_and.reduce([predicate.evaluate(table) for predicate in self.predicates])

    def __str__(self) -> str:
        return " and ".join(map(str, self.predicates))


def list_region_columns(regions: Iterable[Region]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(predicate.column for region in regions for predicate in region.predicates))


def compute_allowed_arms(regions: tuple[Region, ...], table: Table, arm_count: int) -> np.ndarray:
    """Return the arms that no region denies to each row, (rows, arms)."""
    allowed = np.ones((len(table), arm_count), dtype=bool)
    for region in regions:
        allowed[region.contains(table)] &= region.arms
    return allowed
