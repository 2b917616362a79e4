"""ECUP: entire-chain uplift modelling with context-enhanced learning."""

from typing import ClassVar, Literal

from chainlift.errors import DataError
from chainlift.models.neural.base import NetworkModel
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.ecup import ENHANCERS, HEAD_COUNT, ECUPBody, TaskGate
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.heads import ChainHead, MaskedHead
from chainlift.models.neural.network import FunnelNet
from chainlift.models.settings import Count


class ECUP(NetworkModel):
    """One network for every arm and stage, trained on all rows. It also takes `NetworkModel`'s settings.

    Attributes:
        embedding_dim: The width of a feature's embedding.
        hidden: The width of the tower's first layer.
        gate_hidden: The width of the task gate's hidden layer.
        enhancer: How the arm transforms the embeddings. "attention" and "none" are the paper's ablations of TENet.
        task_gate: False is the paper's ablation without TAEGate.
        entire_chain: False is its ablation without ECENet: a stage trains on the rows that reached the previous one.

    >>> ECUP(control="none").fit(X, y, treatment=arm).predict_funnel(X)  # (rows, arms, stages)
    """

    search_space: ClassVar = {  # the paper's Table 2
        "embedding_dim": (8, 16, 32),
        "learning_rate": (1e-4, 1e-3, 1e-2),
        "hidden": (128, 256, 512),
        "gate_hidden": (64, 128, 256, 512),
    }

    embedding_dim: Count = 16
    hidden: Count = 256
    gate_hidden: Count = 128
    enhancer: Literal["tenet", "attention", "none"] = "tenet"
    task_gate: bool = True
    entire_chain: bool = True

    def build_network(self, shape: Shape) -> FunnelNet:
        if (dim := self.embedding_dim) < HEAD_COUNT or dim % HEAD_COUNT:
            raise DataError(f"embedding_dim must be a multiple of the {HEAD_COUNT} attention heads, got {dim}.")
        widths = (self.hidden, max(self.hidden // 2, 1))  # Paper leaves open: the second layer's width.
        gate = TaskGate(shape.stage_count, dim, self.gate_hidden, widths) if self.task_gate else None
        body = ECUPBody(shape, dim, widths, ENHANCERS[self.enhancer](shape, dim), gate)
        head = (ChainHead if self.entire_chain else MaskedHead)(shape.stage_count)
        return FunnelNet(shape, FeatureEmbedding(shape, dim), body, head)
