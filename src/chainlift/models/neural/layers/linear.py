"""Dense layers, and freezing for inference: constant folding and prepacking of weights."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Activation = Literal["none", "relu", "elu", "sigmoid"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu_,
    "elu": F.elu_,
    "sigmoid": torch.sigmoid_,
}


class FreezableModule(nn.Module, ABC):
    @abstractmethod
    def freeze(self) -> None:
        """Optimise for inference on the CPU, in place. The module will not be trained or copied again."""


class FoldableModule(FreezableModule):
    """A module that combines its weights before it applies them, and caches the result when frozen."""

    _folded_weights: Any = None

    @abstractmethod
    def fold_weights(self) -> Any:
        """Compute everything that `forward` needs and that does not depend on the inputs."""

    def get_folded_weights(self) -> Any:
        return self._folded_weights or self.fold_weights()

    def freeze(self) -> None:
        self._folded_weights = [item.prepack() if isinstance(item, Affine) else item for item in self.fold_weights()]


def freeze_network[Net: nn.Module](net: Net) -> Net:
    """Return a frozen copy of a network on the CPU, for inference only. A frozen network is returned as it is."""
    if not any(parameter.requires_grad for parameter in net.parameters()):
        return net
    net = copy.deepcopy(net).eval().requires_grad_(False)
    for module in net.modules():
        if isinstance(module, FreezableModule):
            module.freeze()
    return net


class Affine:
    """`activation(inputs @ weight.T + bias)`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> None:
        self.weight, self.bias, self.activation = weight, bias, activation

    def __call__(self, inputs: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](F.linear(inputs, self.weight, self.bias))

    def prepack(self) -> Callable[[Tensor], Tensor]:
        """Return the same map on oneDNN, without gradients. On AMD CPUs it is twice as fast as the default, MKL."""
        if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
            return self
        # The operators that torch.compile emits. The public API, `to_mkldnn`, copies every input and output.
        weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
        linear = torch.ops.mkldnn._linear_pointwise.default
        if self.activation == "elu":  # which the operator cannot fuse
            return lambda inputs: F.elu_(linear(inputs, weight, self.bias, "none", [], ""))
        return lambda inputs: linear(inputs, weight, self.bias, self.activation, [], "")


class Dense(FoldableModule):
    """A linear layer and its activation."""

    def __init__(self, in_features: int, out_features: int, activation: Activation = "none") -> None:
        super().__init__()
        linear = nn.Linear(in_features, out_features)
        self.weight, self.bias, self.activation = linear.weight, linear.bias, activation

    def fold_weights(self) -> tuple[Affine]:
        return (Affine(self.weight, self.bias, self.activation),)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.get_folded_weights()[0](inputs)
