"""EFIN: the explicit feature interaction network."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import compute_log_propensities, embed_arm
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.linear import Dense
from chainlift.models.neural.layers.mlp import SharedInputMLP, halve_widths
from chainlift.models.neural.network import AuxiliaryLossNet, FunnelNet
from chainlift.models.settings import Count


class EFIN(StagewiseNetwork):
    """Self-attention over the features predicts control; each arm attends to the features to predict its uplift.

    >>> EFIN(control="none", hidden=32).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    embedding_dim: Count = 32

    def build_network(self, shape: Shape) -> FunnelNet:
        return InterventionConstraintNet(shape, self.embedding_dim, halve_widths(self.hidden, 3))


class EFINBody(nn.Module):
    def __init__(self, shape: Shape, dim: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.query, self.key, self.value, self.feature_score = (Dense(dim, dim) for _ in range(4))
        self.control = SharedInputMLP(1, (shape.feature_count * dim, widths[0], *widths))
        self.arm_embedding = nn.Parameter(0.5 * torch.randn(shape.arm_count, dim))
        self.arm_score = nn.Linear(dim, dim, bias=False)
        self.score = nn.Parameter(torch.randn(dim) / math.sqrt(dim))
        self.uplift = SharedInputMLP(1, (2 * dim, *widths))

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        # Paper leaves open: a bounded output. Both branches give logits, where the authors' code adds probabilities.
        control = self.control(self.apply_self_attention(embeddings).flatten(1))
        arm_indices = torch.arange(len(self.arm_embedding), device=embeddings.device)[:, None].to(embeddings.dtype)
        is_treated = embed_arm(arm_indices, arm) > 0
        return torch.where(is_treated, control.detach() + self.compute_uplift(embeddings, arm), control)

    def apply_self_attention(self, embeddings: Tensor) -> Tensor:
        normalized = embeddings * (embeddings.square().sum(1, keepdim=True) + 1e-6).rsqrt()  # across features
        weights = (self.query(normalized) @ self.key(normalized).mT / math.sqrt(embeddings.shape[2])).sigmoid().exp()
        # Unlike the authors' code, there is a residual connection. No weight exceeds e times another, so attention
        # alone gives every feature nearly the same mean, and control's errors would bias the uplift.
        return embeddings + weights @ self.value(normalized) / weights.sum(2, keepdim=True)

    def compute_uplift(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        # Paper leaves open: multiple arms. The authors' code applies a sigmoid to both the arm and the feature before
        # this ReLU, so the arm cancels in the softmax. Here they interact inside it, and later layers see the arm.
        arm_vectors = embed_arm(self.arm_embedding, arm)
        scores = (self.feature_score(embeddings) + self.arm_score(arm_vectors)[:, :, None]).relu() @ self.score
        pooled = (scores.softmax(2).transpose(0, 1) @ embeddings).transpose(0, 1) * embeddings.shape[1]
        inputs = torch.cat([pooled, arm_vectors.expand_as(pooled)], 2)
        return self.uplift(inputs.flatten(0, 1)).view(len(arm_vectors), -1, 1)


class InterventionConstraintNet(AuxiliaryLossNet):
    def __init__(self, shape: Shape, dim: int, widths: tuple[int, ...]) -> None:
        super().__init__(shape, FeatureEmbedding(shape, dim), EFINBody(shape, dim, widths))
        self.intervention_head = SharedInputMLP(1, (dim, widths[-1]), out_features=shape.arm_count)

    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        embeddings = self.embed_features(features)
        # Paper leaves open: the constraint's label for multiple arms. Its inverted label only negates a propensity
        # head, so this is one. It pools the embeddings without the arm, which would leak its label.
        log_propensities = compute_log_propensities(self.intervention_head(embeddings.mean(1).float())[0], arm, weight)
        factual_loss = self.head.compute_loss(self.body(embeddings, arm)[0].float(), labels)
        return ((factual_loss + F.nll_loss(log_propensities, arm, reduction="none")) * weight).mean()
