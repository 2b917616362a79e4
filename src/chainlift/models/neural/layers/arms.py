"""Layers and operations that involve the arm: its embedding, factual outputs and propensities."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.layers.linear import ACTIVATIONS, Activation, Dense

EPSILON = 1e-12


def embed_arm(table: Tensor, arm: Tensor | None) -> Tensor:
    """Look up `arm` in `table` (arms, width), giving (1, rows, width). With None, return (arms, 1, width)."""
    if arm is None:
        return table.unsqueeze(1)
    # Unlike a lookup's, a matrix product's gradient accumulates in float32, and in a fixed order on every device.
    return (F.one_hot(arm, len(table)).to(table.dtype) @ table).unsqueeze(0)


def select_factual(values: Tensor, arm: Tensor | None) -> Tensor:
    """Select each row's `arm` from `values` (arms, rows, width), giving (1, rows, width). With None, keep all arms."""
    return values if arm is None else values.gather(0, arm[None, :, None].expand(1, -1, values.shape[2]))


def normalize_within_arms(arm: Tensor, weight: Tensor, arm_count: int) -> Tensor:
    """Return weights (arms, rows) that sum to 1 over each arm's rows. They are all 0 for an arm without rows."""
    arm_weights = F.one_hot(arm, arm_count).T * weight
    return arm_weights / arm_weights.sum(1, keepdim=True).clamp(min=EPSILON)


def compute_log_propensities(logits: Tensor, arm: Tensor, weight: Tensor) -> Tensor:
    """Return log propensities (rows, arms), offset so that zero `logits` give the arms' weighted frequencies.

    With unequal arms, a head initialised at uniform propensities would bias the outcomes that it multiplies.
    """
    totals = weight @ F.one_hot(arm, logits.shape[1]).to(weight.dtype)
    return (logits + totals.clamp(min=EPSILON).log()).log_softmax(1)


class ArmDense(nn.Module):
    """A dense layer on the embeddings and the arm, from (rows, in_features) to (rows or arms * rows, out_features).

    As one more input, the arm would only shift the pre-activations. So it is a bias, and one product serves all arms.
    """

    def __init__(self, arm_count: int, in_features: int, out_features: int, activation: Activation = "none") -> None:
        super().__init__()
        self.activation = activation
        self.dense = Dense(in_features, out_features, activation if arm_count == 1 else "none")
        self.arm_bias = nn.Parameter(0.1 * torch.randn(arm_count, out_features)) if arm_count > 1 else None

    def forward(self, inputs: Tensor, arm: Tensor | None) -> Tensor:
        if self.arm_bias is None:
            return self.dense(inputs)
        return ACTIVATIONS[self.activation](self.dense(inputs) + embed_arm(self.arm_bias, arm)).flatten(0, 1)
