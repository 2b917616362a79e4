"""Shared bottom: one encoder, and a tower for each stage."""

from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import ArmDense
from chainlift.models.neural.layers.experts import reshape_logits
from chainlift.models.neural.layers.linear import Dense
from chainlift.models.neural.layers.mlp import SharedInputMLP
from chainlift.models.neural.multitask import MultiTaskNetwork


class SharedBottom(MultiTaskNetwork):
    """Two layers shared by all stages, then one for each stage.

    >>> SharedBottom(head="masked").fit(X, y).predict_funnel(X)  # (rows, 1, stages)
    """

    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        return SharedBottomBody(shape, self.embedding_dim, widths)


class SharedBottomBody(nn.Module):
    def __init__(self, shape: Shape, dim: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.first_layer = ArmDense(shape.arm_count, shape.feature_count * dim, widths[0], "relu")
        self.second_layer = Dense(widths[0], widths[1], "relu")
        self.towers = SharedInputMLP(shape.stage_count, widths[1:], "relu")

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        representation = self.second_layer(self.first_layer(embeddings.flatten(1), arm))
        return reshape_logits(self.towers(representation), self.shape, arm)
