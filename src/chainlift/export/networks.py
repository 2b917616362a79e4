"""A network as ONNX nodes, through PyTorch's exporter."""

import logging
import warnings

import numpy as np
import torch
from onnx import GraphProto, numpy_helper

from chainlift.export.graph import OPSET, GraphBuilder
from chainlift.models.neural.network import FunnelNet
from chainlift.models.neural.predictor import NetworkPredictor

_EXAMPLE_ROWS = 7


def add_network(graph: GraphBuilder, network: NetworkPredictor, features: str, cache: dict[str, GraphProto]) -> str:
    """Return predictions (rows, arms * stages) from float32 `features`.

    The exporter takes seconds, so networks that differ only in their weights reuse one graph in `cache`.
    """
    key = repr((network.model, network.settings, network.shape, [weight.shape for weight in network.weights.values()]))
    if key not in cache:
        cache[key] = _export_module(network.module)
    weights = network.module.state_dict()
    for initializer in cache[key].initializer:
        if initializer.name in weights:
            initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name].numpy(), initializer.name))
    return graph.cast(graph.add_node("Flatten", graph.inline_graph(cache[key], features)), np.float64)


def _export_module(module: FunnelNet) -> GraphProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of every optional package that is absent
    inputs, shapes = (torch.zeros(_EXAMPLE_ROWS, module.shape.feature_count),), ({0: torch.export.Dim.DYNAMIC},)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Unoptimised, so that the weights keep their names. ONNX Runtime folds constants when it loads the file.
        program = torch.onnx.export(
            module, inputs, dynamic_shapes=shapes, opset_version=OPSET, optimize=False, verbose=False
        )
    assert program is not None
    return program.model_proto.graph
