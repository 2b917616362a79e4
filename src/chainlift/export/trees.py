"""A LightGBM booster as one ONNX TreeEnsemble node, with a copy of each tree for each arm."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import numpy_helper

from chainlift.export.graph import ML_DOMAIN, GraphBuilder
from chainlift.predictors.booster_text import LINKS, BoosterText, Tree
from chainlift.predictors.trees import TreePredictor

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # ONNX's node modes
_TENSOR_DTYPES = {"nodes_splits": float, "leaf_weights": float, "nodes_modes": np.uint8, "membership_values": float}


def add_tree_ensemble(graph: GraphBuilder, predictor: TreePredictor, features: str) -> str:
    """Return predictions (rows, arms) from float64 `features`, with LightGBM's precision in thresholds and sums."""
    booster = BoosterText.read(predictor.booster.model_to_string())
    attributes: dict[str, Any] = defaultdict(list)
    for arm in range(predictor.arm_count):
        for tree in booster.trees:
            _append_tree(attributes, tree, booster.feature_count - 1, arm)
    for name in attributes.keys() & _TENSOR_DTYPES:
        attributes[name] = numpy_helper.from_array(np.array(attributes[name], _TENSOR_DTYPES[name]))
    raw_score = graph.add_node("TreeEnsemble", features, domain=ML_DOMAIN, n_targets=predictor.arm_count, **attributes)
    link = LINKS[booster.objective]
    return graph.add_node(link, raw_score) if link else raw_score


def _append_tree(attributes: dict[str, list], tree: Tree, arm_feature: int, arm: int) -> None:
    def skip_arm_splits(node: int) -> int:
        """Follow `arm` down from `node` to the first leaf or split on another feature."""
        while node >= 0 and tree.split_feature[node] == arm_feature:
            levels = tree.get_left_levels(node)
            goes_left = arm <= tree.threshold[node] if levels is None else arm in levels
            node = (tree.left_child if goes_left else tree.right_child)[node]
        return node

    def add_split(feature: int, threshold: float, levels: list[int] | None, missing_left: bool, *children: int) -> None:
        attributes["nodes_featureids"].append(feature)
        attributes["nodes_splits"].append(threshold)
        attributes["nodes_modes"].append(_BRANCH_LEQ if levels is None else _BRANCH_MEMBER)
        attributes["nodes_missing_value_tracks_true"].append(int(missing_left))
        if levels is not None:
            attributes["membership_values"] += [*levels, np.nan]
        for branch, child in zip(("true", "false"), children, strict=True):
            child_id = len(attributes["leaf_weights"]) if child < 0 else root_id + len(queue)
            attributes[f"nodes_{branch}leafs"].append(int(child < 0))
            attributes[f"nodes_{branch}nodeids"].append(child_id)
            if child < 0:
                attributes["leaf_weights"].append(tree.leaf_value[~child])
                attributes["leaf_targetids"].append(arm)
            else:
                queue.append(child)

    root_id, queue = len(attributes["nodes_modes"]), [skip_arm_splits(0 if tree.left_child else ~0)]
    attributes["tree_roots"].append(root_id)
    for node in queue:
        if node < 0:  # a root must be a split
            add_split(0, 0.0, None, False, node, node)
        else:
            levels = tree.get_left_levels(node)
            children = map(skip_arm_splits, (tree.left_child[node], tree.right_child[node]))
            missing_left = levels is None and tree.is_missing_left(node)
            add_split(tree.split_feature[node], tree.threshold[node], levels, missing_left, *children)
