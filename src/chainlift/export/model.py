"""Export of a fitted model to an ONNX file, by a traversal of its predictors that depends on no estimator."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from chainlift.errors import DataError
from chainlift.export.encoder import add_encoder
from chainlift.export.graph import GraphBuilder
from chainlift.export.parity import compute_max_difference, get_example_value
from chainlift.export.runtime import METADATA_KEY, InputColumn, ModelMetadata, OnnxModel
from chainlift.export.tracing import SymbolicTensor, to_tensor, trace_tensor
from chainlift.export.trees import add_tree_ensemble
from chainlift.files import StrPath, replace_atomically
from chainlift.models.base import FunnelModel
from chainlift.models.neural.predictor import NetworkPredictor
from chainlift.policy.fitted_model import FittedModel, predict_outcomes
from chainlift.predictors.base import Predictor
from chainlift.predictors.trees import TreePredictor
from chainlift.progress import logger
from chainlift.registry import MODELS

_TOLERANCE = 1e-5


def export_model(model: FunnelModel, path: StrPath) -> float:
    """Write the file atomically if it passes the parity check, and return the maximum difference."""
    fitted = model.fitted
    with replace_atomically(path) as (temporary_path,):
        logger.info("Building the graph")
        proto = _build_graph(fitted)
        columns = [InputColumn(item.name, item.kind, get_example_value(item)) for item in fitted.encoder.features]
        name, signature = MODELS.get_name(model), fitted.compute_signature()
        metadata = ModelMetadata(name, fitted.arms, fitted.stages, fitted.roles.value, signature, columns)
        onnx.helper.set_model_props(proto, {METADATA_KEY: metadata.to_json()})
        content = proto.SerializeToString()
        logger.info("Checking it against the model")
        if not (difference := compute_max_difference(fitted, OnnxModel(content))) <= _TOLERANCE:
            raise DataError(
                f"The exported model would differ from this one by {difference:.2g}, above the tolerance of "
                f"{_TOLERANCE:g}, so {path} was not written. Score with `chainlift score`, or fit another model."
            )
        temporary_path.write_bytes(content)
    return difference


def _build_graph(fitted: FittedModel) -> onnx.ModelProto:
    """The outputs are the funnel; the last stage's uplift, given several arms; and value, if the model has one."""
    graph = GraphBuilder([feature.name for feature in fitted.encoder.features])
    float32_features = add_encoder(graph, fitted.encoder)
    features = SymbolicTensor(graph, graph.cast(float32_features, np.float64), max(len(fitted.encoder.features), 1))
    network_cache: dict[str, onnx.GraphProto] = {}

    def convert_leaves(predictor: Predictor | None) -> Any:
        """Add nodes for boosters and networks. Every other predictor is arithmetic, which is traced as it runs."""
        if isinstance(predictor, TreePredictor):
            name, shape = add_tree_ensemble(graph, predictor, features.name), [predictor.arm_count]
        elif isinstance(predictor, NetworkPredictor):
            from chainlift.export.networks import add_network  # imports torch, which other models do not need

            name = add_network(graph, predictor, float32_features, network_cache)
            shape = [predictor.module.shape.arm_count, predictor.module.shape.stage_count]
        else:
            return None if predictor is None else predictor.map(convert_leaves)
        return _ConvertedPredictor(trace_tensor(graph, name, shape))

    row = trace_tensor(graph, features.name, [features.width])
    outcomes = predict_outcomes(convert_leaves(fitted.funnel), convert_leaves(fitted.value), row)
    uplift = outcomes.funnel[:, 1:, -1] - outcomes.funnel[:, :1, -1]
    for name, array in {"funnel": outcomes.funnel, "uplift": uplift, "value": outcomes.value}.items():
        if array is not None and array.size:
            graph.add_output(to_tensor(array, features), name, array.shape[1:])
    return graph.build_model()


@dataclass(frozen=True)
class _ConvertedPredictor:
    """Replaces a predictor whose nodes are already in the graph."""

    predictions: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.predictions.copy()
