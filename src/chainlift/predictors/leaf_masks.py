"""Bitmask evaluation of small trees, which predicts large batches several times faster than traversal.

A tree's leaves are the bits of one word. Each feature's value masks out the leaves that it cannot reach, and the one
bit left is the row's leaf. So a row costs one lookup per feature for all trees, and its arms share those lookups.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from chainlift.predictors.booster_text import LINKS, BoosterText, Tree

_MAX_LEAVES = 64
_MAX_TABLE_ENTRIES = 2**22  # in the mask tables and the temporary arrays that build them
_INVERSE_LINKS = {None: np.asarray, "Sigmoid": expit, "Exp": np.exp}


class _Split(NamedTuple):
    tree_index: int
    threshold: float
    left_levels: list[int] | None
    is_missing_left: bool
    left_mask: int  # the leaves of the left subtree
    right_mask: int


@dataclass(frozen=True)
class _MaskTable:
    """The reachable leaves of each tree, for each bin of one feature."""

    feature: int
    thresholds: np.ndarray | None  # descending; None for a categorical feature
    masks: np.ndarray  # (bins, trees)

    @classmethod
    def from_splits(cls, feature: int, splits: list[_Split], tree_count: int, dtype: np.dtype) -> Self:
        tree_indexes, thresholds, left_levels, is_missing_left, left_masks, right_masks = zip(*splits, strict=True)
        if left_levels[0] is None:
            edges = _round_down_to_float32(np.unique([*thresholds, np.inf])[::-1])
            is_left = np.vstack([is_missing_left, edges[:, None] <= np.array(thresholds)])
        else:
            edges, is_left = None, np.zeros((_count_bins(splits), len(splits)), bool)
            for index, levels in enumerate(left_levels):
                is_left[levels, index] = True
        unreachable = np.zeros((len(is_left), tree_count), dtype)
        trees, starts = np.unique(tree_indexes, return_index=True)
        untaken_branches = np.where(is_left, np.array(right_masks, dtype), np.array(left_masks, dtype))
        unreachable[:, trees] = np.bitwise_or.reduceat(untaken_branches, starts, axis=1)
        return cls(feature, edges, ~unreachable)

    def get_masks(self, values: np.ndarray) -> np.ndarray:
        # A number's bin is the count of thresholds at or above it, so 0 if missing. That is faster than binary search.
        bins = values if self.thresholds is None else (values <= self.thresholds[:, None]).sum(axis=0, dtype=np.uint16)
        return self.masks.take(bins.astype(np.intp), axis=0, mode="clip")


@dataclass(frozen=True)
class LeafMasks:
    tables: list[_MaskTable]
    arm_masks: np.ndarray  # (arms, trees)
    leaf_values: np.ndarray  # (trees, max leaves)
    link: str | None

    @classmethod
    def from_booster(cls, booster: BoosterText, arm_count: int) -> Self | None:
        """Return None if the trees are too large. The last feature of `booster` is the arm."""
        trees, groups = booster.trees, defaultdict(list)
        if not 0 < (max_leaves := max((len(tree.leaf_value) for tree in trees), default=0)) <= _MAX_LEAVES:
            return None
        for index, tree in enumerate(trees):
            for feature, split in zip(tree.split_feature, _list_splits(index, tree), strict=True):
                groups[feature, split.left_levels is None].append(split)
        if sum(_count_bins(splits) * (len(trees) + len(splits)) for splits in groups.values()) > _MAX_TABLE_ENTRIES:
            return None
        dtype, tables = np.min_scalar_type(2**max_leaves - 1), []
        arm_masks = np.array([[2 ** len(tree.leaf_value) - 1 for tree in trees]] * arm_count, dtype)
        for (feature, _), splits in groups.items():
            tables.append(_MaskTable.from_splits(feature, splits, len(trees), dtype))
            if feature == booster.feature_count - 1:
                arm_masks &= tables.pop().get_masks(np.arange(arm_count))
        leaf_values = np.array([tree.leaf_value + [0] * (max_leaves - len(tree.leaf_value)) for tree in trees])
        return cls(tables, arm_masks, leaf_values, LINKS[booster.objective])

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return predictions, (rows, arms), for float32 `features`."""
        tree_count, max_leaves = self.leaf_values.shape
        reachable = ~np.zeros((len(features), tree_count), self.arm_masks.dtype)
        for table in self.tables:
            reachable &= table.get_masks(np.ascontiguousarray(features[:, table.feature]))
        raw_scores = np.empty((len(features), len(self.arm_masks)))
        for arm, arm_mask in enumerate(self.arm_masks):
            leaves = np.bitwise_count((reachable & arm_mask) - 1)
            raw_scores[:, arm] = np.einsum("ij->i", self.leaf_values.take(leaves + np.arange(tree_count) * max_leaves))
        return _INVERSE_LINKS[self.link](raw_scores)


def _list_splits(tree_index: int, tree: Tree) -> list[_Split]:
    def compute_mask(node: int) -> int:
        if node < 0:
            return 1 << ~node
        child_masks[node] = left, right = compute_mask(tree.left_child[node]), compute_mask(tree.right_child[node])
        return left | right

    child_masks = [(0, 0)] * len(tree.threshold)
    compute_mask(0 if child_masks else ~0)
    return [
        _Split(tree_index, threshold, tree.get_left_levels(node), tree.is_missing_left(node), *child_masks[node])
        for node, threshold in enumerate(tree.threshold)
    ]


def _count_bins(splits: list[_Split]) -> int:
    """Return an upper bound on the number of classes of value that the `splits` on one feature distinguish."""
    if splits[0].left_levels is None:
        return len({split.threshold for split in splits}) + 2
    return max(max(split.left_levels or [0]) for split in splits) + 2


def _round_down_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """Rounding down preserves the result of `value <= threshold` for every float32 value."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
