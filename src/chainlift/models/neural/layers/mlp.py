"""Multilayer perceptrons (MLPs), single and batched. Experts, towers and per-arm heads are all batched MLPs."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.layers.arms import select_factual
from chainlift.models.neural.layers.linear import ACTIVATIONS, Activation, Affine, Dense, FreezableModule

_MIN_UNBATCHED_ROWS = 128  # With fewer, one batched call beats a faster product for each MLP.


class BatchedMLP(FreezableModule):
    """`count` MLPs on inputs (count, rows, widths[0]), with one batched matrix product per layer.

    With `out_features` they end in a linear layer. It is initialised at zero, because its noise would bias the uplift.
    """

    def __init__(self, count: int, widths: Sequence[int], activation: Activation = "relu", out_features: int = 0):
        super().__init__()
        weights = [torch.randn(count, fan_in, fan_out) / math.sqrt(fan_in) for fan_in, fan_out in pairwise(widths)]
        self.activations: list[Activation] = [activation] * len(weights)
        if out_features:
            weights.append(torch.zeros(count, widths[-1], out_features))
            self.activations.append("none")
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(count, 1, weight.shape[2]) for weight in weights)
        self.prepacked_mlps: list[tuple[Callable[[Tensor], Tensor], ...]] = []

    def freeze(self) -> None:
        """Give each MLP its own layers, because oneDNN's faster product has no batched form."""
        layers = []
        for weights, biases, activation in zip(self.weights, self.biases, self.activations, strict=True):
            pairs = zip(weights.mT.contiguous(), biases[:, 0], strict=True)
            layers.append([Affine(weight, bias, activation).prepack() for weight, bias in pairs])
        self.prepacked_mlps = list(zip(*layers, strict=True))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.prepacked_mlps and inputs.shape[1] >= _MIN_UNBATCHED_ROWS:
            return torch.stack(list(map(_apply_layers, self.prepacked_mlps, inputs)))
        for weight, bias, activation in zip(self.weights, self.biases, self.activations, strict=True):
            inputs = ACTIVATIONS[activation](torch.baddbmm(bias, inputs, weight))
        return inputs


class SharedInputMLP(nn.Module):
    """`count` MLPs on one input, from (rows, widths[0]) to (count, rows, out_features), with a fused first layer."""

    def __init__(self, count: int, widths: Sequence[int], activation: Activation = "elu", out_features: int = 1):
        super().__init__()
        self.count = count
        self.first_layer = _build_dense(widths[0], count * widths[1], activation)
        self.remaining_layers = BatchedMLP(count, widths[1:], activation, out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.remaining_layers(split_columns(self.first_layer(inputs), self.count))


class MultiHeadBody(nn.Module):
    """A single-outcome body: a shared trunk, scaled to unit norm if `normalize`, and a head for each arm."""

    def __init__(self, arm_count: int, trunk_widths: Sequence[int], head_widths: Sequence[int], normalize: bool):
        super().__init__()
        self.trunk, self.normalize = build_elu_mlp(trunk_widths), normalize
        self.heads = SharedInputMLP(arm_count, (trunk_widths[-1], *head_widths))

    def compute_representation(self, embeddings: Tensor) -> Tensor:
        representation = self.trunk(embeddings.flatten(1))
        return F.normalize(representation, eps=1e-6) if self.normalize else representation

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        return select_factual(self.heads(self.compute_representation(embeddings)), arm)


def build_elu_mlp(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(_build_dense(fan_in, fan_out, "elu") for fan_in, fan_out in pairwise(widths)))


def split_columns(outputs: Tensor, count: int) -> Tensor:
    """Reshape a fused layer's `outputs` (rows, count * width) to a `BatchedMLP`'s input (count, rows, width)."""
    return outputs.unflatten(1, (count, -1)).transpose(0, 1)


def halve_widths(width: int, count: int) -> tuple[int, ...]:
    """Return `count` layer widths that start at `width` and halve."""
    return tuple(max(width >> depth, 1) for depth in range(count))


def _apply_layers(layers: Sequence[Callable[[Tensor], Tensor]], inputs: Tensor) -> Tensor:
    for layer in layers:
        inputs = layer(inputs)
    return inputs


def _build_dense(in_features: int, out_features: int, activation: Activation) -> Dense:
    """Use LeCun initialisation, as `BatchedMLP` does. With PyTorch's smaller default, the signal would vanish."""
    layer = Dense(in_features, out_features, activation)
    nn.init.normal_(layer.weight, std=1 / math.sqrt(in_features))
    nn.init.zeros_(layer.bias)
    return layer
