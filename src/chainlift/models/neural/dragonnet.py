"""DragonNet: a head for each arm and a propensity head on one representation, with targeted regularisation."""

import torch
from torch import Tensor, nn

from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import compute_log_propensities, select_factual
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.mlp import BatchedMLP, MultiHeadBody, halve_widths
from chainlift.models.neural.network import AuxiliaryLossNet, FunnelNet

_MIN_PROPENSITY = 0.01


class DragonNet(StagewiseNetwork):
    """Three shared layers, and two half as wide for each arm. Predictions omit the targeted correction.

    >>> DragonNet(control="none", hidden=32).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    def build_network(self, shape: Shape) -> FunnelNet:
        return TargetedRegularizationNet(shape, self.embedding_dim, *halve_widths(self.hidden, 2))


class TargetedRegularizationNet(AuxiliaryLossNet):
    body: MultiHeadBody

    def __init__(self, shape: Shape, dim: int, wide: int, narrow: int) -> None:
        body = MultiHeadBody(shape.arm_count, (shape.feature_count * dim, *[wide] * 3), [narrow] * 2, normalize=False)
        super().__init__(shape, FeatureEmbedding(shape, dim), body)
        self.propensity = BatchedMLP(1, (wide,), out_features=shape.arm_count)
        self.epsilon = nn.Parameter(torch.zeros(shape.arm_count))

    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        # Paper leaves open: multiple arms and a binary outcome. The propensity is a softmax, epsilon is per arm, and
        # the heads take a log loss. Unlike the authors' code, losses are means, and weight decay is the L2 penalty.
        representation = self.body.compute_representation(self.embed_features(features))
        logits = select_factual(self.body.heads(representation), arm)[0].float()
        propensity_logits = self.propensity(representation.float()[None])[0]
        log_propensity = compute_log_propensities(propensity_logits, arm, weight).gather(1, arm[:, None])
        correction = self.epsilon[arm, None] / log_propensity.exp().clamp(min=_MIN_PROPENSITY)
        targeted_loss = (labels - self.head(logits) - correction).square()
        return ((self.head.compute_loss(logits, labels) + (targeted_loss - log_propensity)[:, 0]) * weight).mean()
