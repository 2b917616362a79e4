"""The expert networks and gating of the multi-task bodies."""

import torch
from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import ArmDense
from chainlift.models.neural.layers.mlp import BatchedMLP, split_columns


class Experts(nn.Module):
    """`count` MLPs on the embeddings and the arm, giving (count, rows or arms * rows, out_features or last width)."""

    def __init__(self, shape: Shape, dim: int, count: int, widths: tuple[int, ...], out_features: int = 0) -> None:
        super().__init__()
        self.count = count
        self.first_layer = ArmDense(shape.arm_count, shape.feature_count * dim, count * widths[0], "relu")
        self.remaining_layers = BatchedMLP(count, widths, out_features=out_features)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        return self.remaining_layers(split_columns(self.first_layer(embeddings.flatten(1), arm), self.count))


def mix_experts(gate_logits: Tensor, expert_outputs: Tensor) -> Tensor:
    """Sum `expert_outputs` (experts, rows, width), weighted by the softmax of `gate_logits` (gates, rows, experts)."""
    # A softmax along the last axis does not vectorise when that is so short.
    weights, outputs = gate_logits.mT.contiguous().softmax(1).unsqueeze(3).unbind(1), expert_outputs.unbind()
    mixture = weights[0] * outputs[0]
    for weight, output in zip(weights[1:], outputs[1:], strict=True):
        mixture = torch.addcmul(mixture, weight, output)
    return mixture


def reshape_logits(tower_outputs: Tensor, shape: Shape, arm: Tensor | None) -> Tensor:
    """Reshape `tower_outputs` (stages, rows or arms * rows, 1) to a body's (1 or arms, rows, stages)."""
    return tower_outputs.view(shape.stage_count, shape.arm_count if arm is None else 1, -1).permute(1, 2, 0)
