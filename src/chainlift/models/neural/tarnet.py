"""TARNet: the treatment-agnostic representation network, a shared representation with a head for each arm."""

from dataclasses import replace

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.mlp import MultiHeadBody, halve_widths
from chainlift.models.neural.network import FunnelNet
from chainlift.parallel.context import ExecutionContext


class TARNet(StagewiseNetwork):
    """Three shared layers, scaled to unit norm, and three half as wide for each arm. A row trains its factual head.

    >>> TARNet(control="none", hidden=32).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    def build_network(self, shape: Shape) -> FunnelNet:
        dim, (wide, narrow) = self.embedding_dim, halve_widths(self.hidden, 2)
        body = MultiHeadBody(shape.arm_count, (shape.feature_count * dim, *[wide] * 3), [narrow] * 3, normalize=True)
        return FunnelNet(shape, FeatureEmbedding(shape, dim), body)

    def fit_weights(self, dataset: Dataset, seed: int, context: ExecutionContext) -> tuple[dict, dict[str, np.ndarray]]:
        return super().fit_weights(equalize_arm_weights(dataset), seed, context)


def equalize_arm_weights(dataset: Dataset) -> Dataset:
    """Reweight the rows so that every arm has the same total weight, as the paper does for two arms."""
    totals = np.bincount(dataset.arm, dataset.weight)
    factor = totals.sum() / (np.count_nonzero(totals) * totals[dataset.arm])
    # The propensities are scaled with the weights, or the arms would be equalized twice.
    return replace(dataset, weight=dataset.weight * factor, propensity=dataset.propensity * factor)
