"""The mixtures of experts: MoE with one gate, and MMoE with a gate for each stage."""

from typing import ClassVar

from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import ArmDense
from chainlift.models.neural.layers.experts import Experts, mix_experts, reshape_logits
from chainlift.models.neural.layers.mlp import BatchedMLP, split_columns
from chainlift.models.neural.multitask import MultiTaskNetwork
from chainlift.models.settings import Count, Positive


class MixtureNetwork(MultiTaskNetwork):
    """The base class of the mixtures of experts.

    Attributes:
        experts: The number of experts, each of two layers.
        temperature: The gates' softmax temperature. A high one averages the experts, and a low one selects one per row.
    """

    search_space: ClassVar = MultiTaskNetwork.search_space | {"experts": (2, 4, 8), "temperature": (0.5, 1.0, 2.0)}

    experts: Count = 4
    temperature: Positive = 1.0


class MoE(MixtureNetwork):
    """Mixture of experts: one gate mixes the experts, and every stage's tower reads that mixture.

    >>> MoE(experts=8).fit(X, y).predict_funnel(X)  # (rows, 1, stages)
    """

    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        return MixtureBody(shape, widths, self, gate_count=1)


class MMoE(MixtureNetwork):
    """Multi-gate mixture of experts: each stage has its own gate over the shared experts.

    >>> MMoE(experts=8).fit(X, y).predict_funnel(X)  # (rows, 1, stages)
    """

    def build_body(self, shape: Shape, widths: tuple[int, ...]) -> nn.Module:
        return MixtureBody(shape, widths, self, gate_count=shape.stage_count)


class MixtureBody(nn.Module):
    def __init__(self, shape: Shape, widths: tuple[int, ...], settings: MixtureNetwork, gate_count: int) -> None:
        super().__init__()
        self.shape, self.gate_count, self.temperature = shape, gate_count, settings.temperature
        dim, expert_count = settings.embedding_dim, settings.experts
        self.experts = Experts(shape, dim, expert_count, widths[:-1])
        # Paper leaves open: a gate's depth. It is one linear layer, with no normalisation to undo the temperature.
        self.gates = ArmDense(shape.arm_count, shape.feature_count * dim, gate_count * expert_count)
        self.towers = BatchedMLP(shape.stage_count, widths[-2:], out_features=1)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        gate_logits = split_columns(self.gates(embeddings.flatten(1), arm) / self.temperature, self.gate_count)
        mixtures = mix_experts(gate_logits, self.experts(embeddings, arm))
        return reshape_logits(self.towers(mixtures.expand(self.shape.stage_count, -1, -1)), self.shape, arm)
