"""DESCN: deep entire-space cross networks."""

from torch import Tensor
from torch.nn import functional as F

from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import compute_log_propensities, normalize_within_arms
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.heads import compute_log_loss
from chainlift.models.neural.layers.mlp import MultiHeadBody, SharedInputMLP, halve_widths
from chainlift.models.neural.network import AuxiliaryLossNet, FunnelNet

_PROPENSITY_WEIGHT, _CONTROL_CROSS_WEIGHT = 0.5, 0.5  # the other losses have weight 1


class DESCN(StagewiseNetwork):
    """An arm's head trains on all rows through the propensity, and on control rows through a pseudo treatment effect.

    Uplift is the difference between heads; the pseudo treatment effects are used only in training.

    >>> DESCN(control="none", hidden=32).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    def build_network(self, shape: Shape) -> FunnelNet:
        embedding = FeatureEmbedding(shape, self.embedding_dim)
        return CrossNet(shape, embedding, DESCNBody(shape, self.embedding_dim, *halve_widths(self.hidden, 2)))


class DESCNBody(MultiHeadBody):
    def __init__(self, shape: Shape, dim: int, wide: int, narrow: int) -> None:
        # Paper leaves open: the regularisation, which differs by data set. There is no dropout, as in its ACIC runs.
        super().__init__(shape.arm_count, (shape.feature_count * dim, wide, wide, narrow), [narrow] * 3, normalize=True)
        # Head 0 gives the propensity logits. The first output of head k is arm k's pseudo treatment effect.
        self.auxiliary_heads = SharedInputMLP(shape.arm_count, [narrow] * 4, out_features=shape.arm_count)


class CrossNet(AuxiliaryLossNet):
    body: DESCNBody

    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        head, arm_count = self.head, self.shape.arm_count
        representation = self.body.compute_representation(self.embed_features(features))
        logits, auxiliary = self.body.heads(representation).float(), self.body.auxiliary_heads(representation).float()
        log_propensity, assigned = compute_log_propensities(auxiliary[0], arm, weight).T, F.one_hot(arm, arm_count).T
        joint = compute_log_loss(log_propensity + F.logsigmoid(head.add_bias(logits))[:, :, 0], assigned * labels.T)
        # Paper leaves open: the rows' weights. The authors' code weights the propensity loss unlike the joint ones,
        # which biases the heads unless the arms are of equal size, and drops randomised rows. Here all use `weight`.
        entire_space_loss = ((joint - _PROPENSITY_WEIGHT * assigned * log_propensity).sum(0) * weight).mean()

        # Paper leaves open: multiple arms. Each is crossed with control, and the losses are averaged.
        arm_weights, effects = normalize_within_arms(arm, weight, arm_count), auxiliary[1:, :, :1]
        labels = labels.expand_as(effects)
        treated_loss = head.compute_loss(logits[:1] + effects, labels) * arm_weights[1:]
        control_loss = _CONTROL_CROSS_WEIGHT * head.compute_loss(logits[1:] - effects, labels) * arm_weights[0]
        return entire_space_loss + (treated_loss + control_loss).sum() / max(arm_count - 1, 1)
