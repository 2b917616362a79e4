"""ESMM: the entire-space multi-task model."""

from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.experts import Experts, reshape_logits
from chainlift.models.neural.multitask import MultiTaskNetwork


class ESMM(MultiTaskNetwork):
    """A separate tower for each stage. The stages are coupled only by the embeddings and by the chain head's loss.

    >>> ESMM(hidden=64).fit(X, y).predict_funnel(X)  # (rows, 1, stages)
    """

    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        return ESMMBody(shape, self.embedding_dim, widths)


class ESMMBody(nn.Module):
    def __init__(self, shape: Shape, dim: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.towers = shape, Experts(shape, dim, shape.stage_count, widths, out_features=1)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        return reshape_logits(self.towers(embeddings, arm), self.shape, arm)
