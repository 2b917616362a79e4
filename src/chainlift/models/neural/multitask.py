"""The base estimator of the multi-task networks, which learn all stages jointly with any body and any head."""

from abc import abstractmethod
from typing import ClassVar, Literal

from torch import nn

from chainlift.errors import DataError
from chainlift.models.neural.base import NetworkModel
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.folded_embedding import FoldedEmbeddingNet
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.heads import ChainHead, FunnelHead, IndependentHead, MaskedHead
from chainlift.models.neural.layers.mlp import halve_widths
from chainlift.models.neural.network import FunnelNet
from chainlift.models.settings import Count, LossWeights, Penalty


class MultiTaskNetwork(NetworkModel):
    """The base class of the multi-task networks. A subclass implements `build_body`.

    Attributes:
        hidden: The width of the first of three hidden layers. Each later one is half as wide.
        head: "chain" takes the loss of the product of conditional probabilities on all rows; "masked" takes that of a
            conditional probability on the rows that reached the previous stage; "independent" has separate outputs.
        stage_weights: The weights of the stages' losses: None for equal, one number per stage, or "learned".
        ordering_penalty: The independent head's loss per unit of probability by which a stage exceeds the previous one.
    """

    search_space: ClassVar = NetworkModel.search_space | {"head": ("masked", "chain", "independent")}

    hidden: Count = 128
    head: Literal["chain", "masked", "independent"] = "chain"
    stage_weights: LossWeights | Literal["learned"] | None = None
    ordering_penalty: Penalty = 1.0

    @abstractmethod
    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        """Return an untrained body with three hidden `widths`. Only `ArmDense` layers may read the embeddings."""

    def build_network(self, shape: Shape) -> FunnelNet:
        body, head = self.build_body(shape, halve_widths(self.hidden, 3)), self._build_head(shape.stage_count)
        return FoldedEmbeddingNet(shape, FeatureEmbedding(shape, self.embedding_dim), body, head)

    def _build_head(self, stage_count: int) -> FunnelHead:
        weights = self.stage_weights
        if not isinstance(weights, str | None) and len(weights) != stage_count:
            raise DataError(f"stage_weights must be {stage_count} numbers, one for each stage, got {weights!r}.")
        if self.head == "independent":
            return IndependentHead(stage_count, weights, self.ordering_penalty)
        return (ChainHead if self.head == "chain" else MaskedHead)(stage_count, weights)
