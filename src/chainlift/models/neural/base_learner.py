"""A small multilayer perceptron as the base learner of a meta-learner."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chainlift.data.dataset import Dataset
from chainlift.models.neural.base import NetworkModel
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.linear import Dense
from chainlift.models.neural.network import FunnelNet
from chainlift.models.neural.predictor import NetworkPredictor
from chainlift.models.stagewise import fit_stagewise
from chainlift.models.trees.pseudo_outcomes import pool_arms
from chainlift.parallel.context import ExecutionContext
from chainlift.predictors.base import Predictor
from chainlift.predictors.composites import Concatenation, ConstantPredictor, WeightedSum


class NetworkBaseLearner(NetworkModel):
    """A `BaseLearner`. A model file restores its networks through the meta-learner registered as `model_name`."""

    model_name: str
    context: ExecutionContext
    embedding_dim: int = 4

    def build_network(self, shape: Shape) -> FunnelNet:
        dim = self.embedding_dim
        return FunnelNet(shape, FeatureEmbedding(shape, dim), MLPBody(shape, dim, self.hidden))

    def fit_pooled(self, dataset: Dataset, seed: int) -> Predictor:
        return NetworkPredictor(self.model_name, {}, *self.fit_weights(dataset, seed, self.context))

    def fit_per_arm(self, dataset: Dataset, seed: int) -> Predictor:
        subsets = (pool_arms(dataset[dataset.arm == arm]) for arm in range(dataset.arm_count))
        return Concatenation(tuple(fit_stagewise(subset, seed, self.fit_pooled) for subset in subsets), axis=1)

    def fit_regressor(self, dataset: Dataset, target: np.ndarray, seed: int) -> Predictor:
        """Min-max scale `target`, because the mean of any target within [0, 1] minimises the log loss."""
        minimum, scale = float(target.min()), float(np.ptp(target))
        scaled = replace(dataset, reached=((target - minimum) / scale)[:, None])
        return WeightedSum((self.fit_pooled(scaled, seed), ConstantPredictor(np.ones(1))), (scale, minimum))

    def map_fits(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Run sequentially, because training one network uses every core."""
        return [function(item) for item in items]


class MLPBody(nn.Module):
    """Two hidden layers. The arm is one more input, so it is a bias on the first."""

    def __init__(self, shape: Shape, dim: int, hidden: int) -> None:
        super().__init__()
        self.first_layer = Dense(shape.feature_count * dim, hidden)
        self.arm_embedding = nn.Parameter(0.2 * torch.randn(shape.arm_count, hidden))
        self.second_layer = Dense(hidden, hidden // 2, "relu")
        self.output_layer = Dense(hidden // 2, shape.stage_count)
        # Untrained, it predicts the base rate for every row. Noise here would bias the uplift.
        nn.init.zeros_(self.output_layer.weight)
        nn.init.zeros_(self.output_layer.bias)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        arm_bias = self.arm_embedding[:, None] if arm is None else self.arm_embedding.index_select(0, arm)[None]
        return self.output_layer(self.second_layer((self.first_layer(embeddings.flatten(1)) + arm_bias).relu()))
