"""CFRNet: counterfactual regression, which is TARNet with a penalty on imbalance between the arms' representations."""

from typing import ClassVar, Literal

from torch import Tensor
from torch.nn import functional as F

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import normalize_within_arms, select_factual
from chainlift.models.neural.layers.mlp import MultiHeadBody
from chainlift.models.neural.layers.representation_distances import compute_linear_mmd, compute_wasserstein
from chainlift.models.neural.network import AuxiliaryLossNet, FunnelNet
from chainlift.models.neural.tarnet import TARNet
from chainlift.models.settings import Penalty

_DISTANCES = {"mmd": compute_linear_mmd, "wasserstein": compute_wasserstein}
_PENALIZED_ROWS = slice(256)  # of a chunk, because optimal transport is quadratic in time and memory


class CFRNet(TARNet):
    """Counterfactual regression.

    Attributes:
        distance: The integral probability metric between each arm's representations and control's.
        imbalance_penalty: The weight of that distance; 0 is TARNet. A trial has no true imbalance, so keep it small.

    >>> CFRNet(control="none", distance="wasserstein").fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    search_space: ClassVar = TARNet.search_space | {
        "distance": ("mmd", "wasserstein"),
        "imbalance_penalty": (0.003, 0.03, 0.3),
    }

    distance: Literal["mmd", "wasserstein"] = "mmd"
    imbalance_penalty: Penalty = 0.03

    def build_network(self, shape: Shape) -> FunnelNet:
        return BalancedRepresentationNet(super().build_network(shape), self.distance, self.imbalance_penalty)


class BalancedRepresentationNet(AuxiliaryLossNet):
    body: MultiHeadBody

    def __init__(self, tarnet: FunnelNet, distance: str, penalty: float) -> None:
        super().__init__(tarnet.shape, tarnet.embedding, tarnet.body, tarnet.head)
        self.compute_distances, self.penalty = _DISTANCES[distance], penalty

    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        representation, rows = self.body.compute_representation(self.embed_features(features)), _PENALIZED_ROWS
        logits = select_factual(self.body.heads(representation), arm)[0].float()
        factual_loss = (self.head.compute_loss(logits, labels) * weight).mean()
        imbalance = self.compute_imbalance(representation[rows].float(), arm[rows], weight[rows])
        return factual_loss + self.penalty * imbalance

    def compute_imbalance(self, representation: Tensor, arm: Tensor, weight: Tensor) -> Tensor:
        # Paper leaves open: multiple arms. This is their mean distance from control, where both have at least two rows.
        has_two_rows = F.one_hot(arm, self.shape.arm_count).sum(0) >= 2
        mask = has_two_rows[1:] & has_two_rows[0]
        distances = self.compute_distances(representation, normalize_within_arms(arm, weight, self.shape.arm_count))
        return (distances * mask).sum() / mask.sum().clamp(min=1)
