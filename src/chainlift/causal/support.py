"""Which arms an experiment has evidence for, by stratum and by region, so that later plans keep to them."""

from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from chainlift.causal.feature_regions import Predicate, Region, compute_allowed_arms, list_region_columns
from chainlift.data.checks import format_list
from chainlift.data.dataset import compute_stratum_codes
from chainlift.errors import DataError
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table

_PREDICATE_KEYS = ("column", "kind", "operator", "value", "negated")  # in plan.json, in the order of the fields
_REGION_KEYS = ("predicates", "arms", "is_structural_zero")


@dataclass(frozen=True)
class Support:
    columns: tuple[str, ...]  # of the declared strata
    strata: tuple[tuple[str, ...], ...]  # each stratum's labels
    seen: np.ndarray  # (strata, arms): whether the stratum has evidence for the arm
    regions: tuple[Region, ...] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read the `support` entry of plan.json. Format 1 has no regions."""
        regions: tuple[Region, ...] = ()
        for region in stored.get("regions", ()):
            items, arms, is_structural_zero = (region[key] for key in _REGION_KEYS)
            predicates = tuple(Predicate(*(item[key] for key in _PREDICATE_KEYS)) for item in items)
            regions += (Region(predicates, tuple(arms), is_structural_zero),)
        return cls(tuple(stored["columns"]), tuple(map(tuple, stored["strata"])), np.array(stored["seen"]), regions)

    def to_dict(self) -> dict[str, Any]:
        regions = []
        for region in self.regions:
            predicates = tuple(dict(zip(_PREDICATE_KEYS, astuple(item), strict=True)) for item in region.predicates)
            regions.append(dict(zip(_REGION_KEYS, (predicates, region.arms, region.is_structural_zero), strict=True)))
        return {"columns": self.columns, "strata": self.strata, "seen": self.seen.tolist(), "regions": regions}

    def find_columns(self, table: Table) -> list[str]:
        """Return the columns of `table` that `compute_allowed` reads."""
        names = *self.columns, *list_region_columns(self.regions)
        return [table.find_column(name) for name in names if table.has_column(name)]

    def check_customers(self, table: Table) -> None:
        """Raise DataError if a whole list of customers cannot be planned for."""
        if missing := [name for name in list_region_columns(self.regions) if not table.has_column(name)]:
            raise DataError(
                f"The customers lack {format_list(missing)}, which determined who could get or respond to an offer. "
                "Add it. If it is known only after the offer, fit again with --drop and --design randomized."
            )
        for region in self.regions:
            if region.is_structural_zero and len(table) > 1 and region.contains(table).all():
                raise DataError(
                    f"{region} for all {len(table):,} customers, and no such row of the experiment converted. That "
                    "suggests a column that is filled in after the offer. If so, fit again with --drop; if not, pass "
                    "--any-arm."
                )

    def compute_allowed(self, table: Table) -> np.ndarray:
        """Return the arms that each row may get, (rows, arms)."""
        allowed = compute_allowed_arms(self.regions, table, self.seen.shape[1])
        return allowed & (self._look_up_strata(table) if self.columns else self.seen[0])

    def _look_up_strata(self, table: Table) -> np.ndarray:
        """A label that is new, such as next month's wave, matches any; the row gets the arms common to its matches."""
        present = [index for index, column in enumerate(self.columns) if table.has_column(column)]
        columns = [self.columns[index] for index in present]
        _, first, stratum = np.unique(compute_stratum_codes(table, columns), return_index=True, return_inverse=True)
        exact = dict(zip(self.strata, self.seen, strict=True))
        known = np.array(self.strata)[:, present]
        allowed = []
        for labels in read_stratum_labels(table.take(first), columns):
            if labels in exact:
                allowed.append(exact[labels])
                continue
            is_equal = known == np.array(labels, dtype=str)
            matches = (is_equal | ~is_equal.any(axis=0)).all(axis=1)
            allowed.append(self.seen[matches if matches.any() else slice(None)].all(axis=0))
        return np.array(allowed)[stratum]


def read_stratum_labels(table: Table, columns: tuple[str, ...] | list[str]) -> tuple[tuple[str, ...], ...]:
    encoded = [(codes, [*map(normalize_label, labels), ""]) for codes, labels in map(table.get_labels, columns)]
    return tuple(tuple(labels[codes[row]] for codes, labels in encoded) for row in range(len(table)))
