"""An ANU-style network. ANU's equations and code were not available, so this follows only its abstract."""

import math

import torch
from torch import Tensor, nn

from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import embed_arm, select_factual
from chainlift.models.neural.layers.attention import compute_attention
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.mlp import SharedInputMLP
from chainlift.models.neural.network import FunnelNet
from chainlift.models.settings import Count


class ANUStyle(StagewiseNetwork):
    """In the style of ANU, not a reproduction: the arm attends to the features, and one MLP serves every arm.

    >>> ANUStyle(control="none", hidden=32).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    embedding_dim: Count = 32

    def build_network(self, shape: Shape) -> FunnelNet:
        body = ANUBody(shape.arm_count, self.embedding_dim, self.hidden)
        return FunnelNet(shape, FeatureEmbedding(shape, self.embedding_dim), body)


class ANUBody(nn.Module):
    # Paper leaves open: everything but the idea. The arm's embedding is the query; the features' are keys and values.
    def __init__(self, arm_count: int, dim: int, hidden: int) -> None:
        super().__init__()
        self.arm_embedding = nn.Parameter(0.3 * torch.randn(arm_count, dim))
        self.outcome = SharedInputMLP(1, (2 * dim, hidden, hidden), "relu")

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        pooled = select_factual(compute_attention(self.arm_embedding[None], embeddings).transpose(0, 1), arm)
        pooled = pooled * math.sqrt(embeddings.shape[1])  # or a mean of many features would be small beside the arm
        inputs = torch.cat([pooled, embed_arm(self.arm_embedding, arm).expand_as(pooled)], 2)
        return self.outcome(inputs.flatten(0, 1)).view(len(inputs), -1, 1)
