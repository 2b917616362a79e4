"""Discretizing a feature into a few bins with readable labels."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_HALF_UP, Context
from itertools import pairwise

import numpy as np

from chainlift.io.table import Table

_MIN_LEVEL_FRACTION = 0.02  # of the rows, for a level to get its own bin
_MAX_DISTINCT_NUMBERS, _MAX_GROUPS = 12, 60  # of a column that the user segments by
_MISSING_LABEL, _OTHER_LABEL = "empty", "other"


@dataclass(frozen=True)
class Bins:
    feature: str
    codes: np.ndarray  # each row's index into `labels`
    labels: tuple[str, ...]
    edges: tuple[str, ...] = ()  # of a numeric feature: bin i ends at edge i, and one more bin follows the last edge

    def list_conditions(self) -> dict[str, np.ndarray]:
        """Return simple conditions on the feature, as text, each with a mask of the bins that satisfy it."""
        indexes, masks = np.arange(len(self.labels)), {}
        for index, edge in enumerate(self.edges):
            masks[f"{self.feature} is at most {edge}"] = indexes <= index
            masks[f"{self.feature} is over {edge}"] = (indexes > index) & (indexes <= len(self.edges))
        for index, label in enumerate(self.labels):
            if label == _MISSING_LABEL or not (self.edges or label == _OTHER_LABEL):
                masks[f"{self.feature} is {label}"] = indexes == index
                if len(self.labels) > 2:
                    masks[f"{self.feature} is not {label}"] = indexes != index
        return masks


def bin_feature(table: Table, feature: str, column_type: str, max_bins: int) -> Bins:
    """Return at most `max_bins` quantile bins, and one for missing values."""
    if column_type in ("category", "boolean"):
        return _bin_by_label(table, feature, max_bins + 3)
    values = table.get_numbers(feature, column_type)
    is_missing, finite = np.isnan(values), np.sort(values[np.isfinite(values)])
    if len(np.unique(finite)) <= 2:
        return _bin_by_label(table, feature, max_bins + 3)
    edges = finite[(np.arange(1, max_bins) * len(finite)) // max_bins].astype(np.float64)
    is_date, tolerance = column_type == "date", len(finite) / (4 * max_bins)
    edges = np.unique(np.floor(edges) if is_date else [_round_edge(edge, finite, tolerance) for edge in edges])
    edges = edges[edges < finite[-1]] if (edges < finite[-1]).any() else finite[finite < finite[-1]][-1:]
    edge_labels = [str(np.datetime64(int(edge), "D")) if is_date else f"{edge:.12g}" for edge in edges]
    labels = format_bin_labels(edge_labels)
    codes = np.where(is_missing, len(labels), np.searchsorted(edges, values))
    return Bins(feature, codes, (*labels, *[_MISSING_LABEL] * bool(is_missing.any())), tuple(edge_labels))


def group_rows(table: Table, column: str) -> Bins:
    """Return a group for each label or each of a few numbers, and otherwise for each quartile."""
    column_type = table.get_type(column)
    if column_type in ("number", "date") and len(np.unique(table.get_numbers(column))) > _MAX_DISTINCT_NUMBERS:
        return bin_feature(table, column, column_type, 4)
    groups = _bin_by_label(table, column, _MAX_GROUPS, min_fraction=0)
    if column_type != "number":
        return groups
    order = np.argsort(np.bincount(groups.codes, table.get_numbers(column)) / np.bincount(groups.codes))
    return Bins(column, np.argsort(order)[groups.codes], tuple(groups.labels[code] for code in order))


def format_bin_labels(edges: list[str]) -> list[str]:
    return [f"up to {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"over {edges[-1]}"]


def _round_edge(edge: float, sorted_values: np.ndarray, tolerance: float) -> float:
    """Round to the fewest digits, from two, that move at most `tolerance` values to the other side of `edge`."""
    rank = np.searchsorted(sorted_values, edge, "right")
    for digits in range(2, 12):
        for rounding in (ROUND_HALF_UP, ROUND_CEILING):  # many rows may equal the edge, and must stay under it
            rounded = float(Context(digits, rounding).create_decimal(repr(float(edge))))
            if abs(np.searchsorted(sorted_values, rounded, "right") - rank) <= tolerance:
                return rounded
    return edge


def _bin_by_label(table: Table, feature: str, max_bins: int, min_fraction: float = _MIN_LEVEL_FRACTION) -> Bins:
    codes, labels = table.get_labels(feature)
    labels, counts = [_MISSING_LABEL, *labels], np.bincount(codes + 1, minlength=len(labels) + 1)
    order = np.argsort(-counts, kind="stable")[:max_bins]
    top = sorted(order[counts[order] >= max(min_fraction * len(codes), 1)], key=lambda code: (code == 0, labels[code]))
    bin_indexes = np.full(len(labels), len(top))
    bin_indexes[top] = np.arange(len(top))
    other = [_OTHER_LABEL] * bool(counts[top].sum() < len(codes))
    return Bins(feature, bin_indexes[codes + 1], (*(labels[code] for code in top), *other))
