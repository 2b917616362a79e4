"""A validating parser and a writer for LightGBM's model text.

LightGBM's own parser trusts its input: a wrong count or index can crash it, and a cycle hangs it. So it is only ever
given text that was regenerated from validated numbers.
"""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from chainlift.io.table import MAX_COLUMNS

# The ONNX operator of each objective's inverse link.
LINKS = {"regression": None, "binary sigmoid:1": "Sigmoid", "cross_entropy": "Sigmoid", "poisson": "Exp"}
_MAX_LEAVES = 2**17  # LightGBM's own limit
_MAX_TOKENS = 2**22
_TREE_REGEX = re.compile(r"^Tree=\d+\n((?:.+\n){1,20})", re.MULTILINE)
_CATEGORICAL, _DEFAULT_LEFT, _MISSING_TYPE_MASK, _MISSING_NAN = 1, 2, 12, 8  # bits of `decision_type`


class Tree(NamedTuple):
    """The fields have LightGBM's names. Split 0 is the root, and a negative child `c` is the leaf `~c`."""

    split_feature: list[int]
    threshold: list[float]
    decision_type: list[int]
    left_child: list[int]
    right_child: list[int]
    leaf_value: list[float]
    cat_boundaries: list[int]
    cat_threshold: list[int]

    @classmethod
    def read(cls, text: str, feature_count: int) -> Self:
        lines = dict(line.partition("=")[::2] for line in text.splitlines())
        parsers = (int, float, int, int, int, float, int, int)
        tokens = (lines.get(name, "").split(maxsplit=_MAX_TOKENS) for name in cls._fields)
        tree = cls(*(list(map(parse, line)) for parse, line in zip(parsers, tokens, strict=True)))
        if lines.get("is_linear", "0") != "0" or not tree._is_valid(feature_count):
            raise ValueError("a booster contains an invalid tree")
        return tree

    def _is_valid(self, feature_count: int) -> bool:
        split_count, bounds = len(self.leaf_value) - 1, self.cat_boundaries
        children = [*range(-split_count - 1, 0), *range(1, split_count)] if 0 < split_count < _MAX_LEAVES else []
        return (
            all(len(column) == split_count < _MAX_LEAVES for column in self[:5])
            # Every node but the root has exactly one parent, so no path from the root has a cycle.
            and sorted(self.left_child + self.right_child) == children
            and all(0 <= feature < feature_count for feature in self.split_feature)
            and all(map(math.isfinite, self.leaf_value))
            and all(0 <= word < 2**32 for word in self.cat_threshold)
            and all(low <= high for low, high in pairwise([0, *bounds, len(self.cat_threshold)]))
            and all(
                0 <= flags < 16
                and flags & _MISSING_TYPE_MASK in (0, _MISSING_NAN)
                and (0 <= threshold < len(bounds) - 1 if flags & _CATEGORICAL else not math.isnan(threshold))
                for flags, threshold in zip(self.decision_type, self.threshold, strict=True)
            )
        )

    def get_left_levels(self, split: int) -> list[int] | None:
        """Return the category codes that go left at `split`, or None if it is a numeric split."""
        if not self.decision_type[split] & _CATEGORICAL:
            return None
        start, end = self.cat_boundaries[int(self.threshold[split]) :][:2]
        words = enumerate(self.cat_threshold[start:end])
        return [32 * index + bit for index, word in words if word for bit in range(32) if word >> bit & 1]

    def is_missing_left(self, split: int) -> bool:
        """If training saw no missing value, LightGBM treats one as zero."""
        flags = self.decision_type[split]
        return bool(flags & _DEFAULT_LEFT) if flags & _MISSING_TYPE_MASK == _MISSING_NAN else self.threshold[split] >= 0

    def write(self) -> str:
        counts = f"num_leaves={len(self.leaf_value)}\nnum_cat={max(len(self.cat_boundaries) - 1, 0)}\n"
        return counts + "".join(f"{name}={' '.join(map(repr, values))}\n" for name, values in self._asdict().items())


@dataclass(frozen=True)
class BoosterText:
    """The subset of a booster's model text that prediction needs."""

    feature_count: int
    objective: str
    trees: tuple[Tree, ...]

    @classmethod
    def read(cls, text: str) -> Self:
        """Raise ValueError unless `text` is a valid booster."""
        match = re.search(r"^max_feature_idx=(\d{1,9})\nobjective=(.{1,40})\nfeature_names=", text, re.MULTILINE)
        if not (match and int(match[1]) <= MAX_COLUMNS and match[2] in LINKS and "\nend of trees" in text):
            raise ValueError("a booster is truncated, or has an unsupported objective or feature count")
        feature_count = int(match[1]) + 1
        return cls(feature_count, match[2], tuple(Tree.read(tree, feature_count) for tree in _TREE_REGEX.findall(text)))

    def write(self) -> str:
        return (
            f"tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0\n"
            f"max_feature_idx={self.feature_count - 1}\nobjective={self.objective}\n"
            f"feature_names={' '.join(map(str, range(self.feature_count)))}\n"
            f"feature_infos={' '.join(['none'] * self.feature_count)}\n\n"
            + "".join(f"Tree={index}\n{tree.write()}\n\n" for index, tree in enumerate(self.trees))
            + "end of trees\n"
        )
