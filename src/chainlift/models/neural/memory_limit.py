"""A limit on the memory and time that building a network from an untrusted model file may take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FACTORY_FUNCTIONS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_TENSOR_OVERHEAD = 1_000  # the cost of creating a tensor, in elements
_SLACK = 1_000_000


class TensorSizeLimit(TorchFunctionMode):
    """A context that raises before the tensors created in it would exceed about twice the total of `weight_sizes`."""

    def __init__(self, weight_sizes: Sequence[int]) -> None:
        super().__init__()
        self.remaining = 2 * (sum(weight_sizes) + _TENSOR_OVERHEAD * len(weight_sizes)) + _SLACK

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FACTORY_FUNCTIONS:
            size = args[0] if isinstance(args[0], Sequence) else args
            self.remaining -= abs(math.prod(map(int, size))) + _TENSOR_OVERHEAD
            if self.remaining < 0:
                raise ValueError("its settings specify a larger network than its weights fill")
        return function(*args, **(kwargs or {}))
