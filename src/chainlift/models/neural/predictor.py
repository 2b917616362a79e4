"""A fitted network as NumPy arrays. PyTorch is imported on the first prediction."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from chainlift.data.encoder import Encoder
from chainlift.errors import require_valid
from chainlift.predictors.base import Predictor
from chainlift.registry import MODELS, load_module

if TYPE_CHECKING:
    from chainlift.models.neural.network import FunnelNet


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    """The network that the registered `model` builds from `settings`. `shape` and `weights` use the stored names."""

    model: str
    settings: dict[str, Any]
    shape: dict[str, Any]
    weights: dict[str, np.ndarray]

    @cached_property
    def module(self) -> "FunnelNet":
        return MODELS[self.model](**self.settings).restore_network(self.shape, self.weights)

    @cached_property
    def _frozen_module(self) -> "FunnelNet":
        from chainlift.models.neural.layers.linear import freeze_network

        return freeze_network(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the cached modules, because prepacked weights cannot be copied."""
        return NetworkPredictor, (self.model, self.settings, self.shape, self.weights)

    def predict(self, features: np.ndarray) -> np.ndarray:
        from chainlift.models.neural.network import predict_funnel

        return predict_funnel(self._frozen_module, features).astype(np.float64)

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        limit = load_module("models.neural.memory_limit").TensorSizeLimit
        shape, cardinalities = self.shape, encoder.cardinalities
        require_valid(shape["numbers"] + len(cardinalities) == (len(encoder.features) or 1), "a network")
        require_valid(shape["levels"] == cardinalities, "a network")
        require_valid(0 < shape["arms"] <= arm_count and 0 < shape["stages"] <= stage_count, "a network")
        require_valid(all(np.isfinite(weight).all() for weight in self.weights.values()), "a network's weight")
        with limit([weight.size for weight in self.weights.values()]):
            _ = self.module
        max_codes = [np.nan] * shape["numbers"] + [cardinality - 1 for cardinality in cardinalities]
        self.predict(np.array([max_codes], np.float32))
