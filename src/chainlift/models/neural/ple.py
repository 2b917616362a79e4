"""PLE: progressive layered extraction."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import ArmDense
from chainlift.models.neural.layers.experts import Experts, mix_experts, reshape_logits
from chainlift.models.neural.layers.mlp import BatchedMLP, split_columns
from chainlift.models.neural.multitask import MultiTaskNetwork
from chainlift.models.settings import Count


class PLE(MultiTaskNetwork):
    """At every extraction level, each stage mixes its task-specific experts with shared ones.

    Attributes:
        experts: The number of experts per level that are specific to a stage, and the number that are shared.
        levels: The number of extraction levels, each of two layers.

    >>> PLE(experts=2).fit(X, y).predict_funnel(X)  # (rows, 1, stages)
    """

    search_space: ClassVar = MultiTaskNetwork.search_space | {"experts": (1, 2), "levels": (1, 2)}

    experts: Count = 1
    levels: Count = 2

    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        return PLEBody(shape, self.embedding_dim, widths, self.experts, self.levels)


class PLEBody(nn.Module):
    """A group of experts for each stage, then a shared group. A stage's gate masks the other stages' experts."""

    gate_mask: Tensor

    def __init__(self, shape: Shape, dim: int, widths: tuple[int, ...], group_size: int, level_count: int) -> None:
        super().__init__()
        group_count, (wide, narrow, _), later_levels = shape.stage_count + 1, widths, range(level_count - 1)
        self.shape, self.group_size, expert_count = shape, group_size, group_count * group_size
        self.first_experts = Experts(shape, dim, expert_count, (wide, narrow))
        self.first_gates = ArmDense(shape.arm_count, shape.feature_count * dim, group_count * expert_count)
        self.experts = nn.ModuleList(BatchedMLP(expert_count, (narrow, wide, narrow)) for _ in later_levels)
        self.gates = nn.ModuleList(BatchedMLP(group_count, (narrow,), out_features=expert_count) for _ in later_levels)
        self.towers = BatchedMLP(shape.stage_count, widths[1:], out_features=1)
        allowed = torch.eye(group_count)
        allowed[-1] = allowed[:, -1] = 1
        self.register_buffer("gate_mask", allowed.log().repeat_interleave(group_size, 1)[:, None], persistent=False)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        gate_logits = split_columns(self.first_gates(embeddings.flatten(1), arm), len(self.gate_mask))
        outputs = self.first_experts(embeddings, arm)
        for gates, experts in zip(self.gates, self.experts, strict=True):
            mixtures = mix_experts(gate_logits + self.gate_mask, outputs)
            inputs = mixtures[:, None].expand(-1, self.group_size, -1, -1).flatten(0, 1)
            gate_logits, outputs = gates(mixtures), experts(inputs)
        return reshape_logits(self.towers(mix_experts((gate_logits + self.gate_mask)[:-1], outputs)), self.shape, arm)
