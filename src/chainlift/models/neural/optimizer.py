"""AdamW with weight averaging, data-parallel over threads and processes."""

import copy
import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from chainlift.models.neural.batch import BatchLoader
from chainlift.models.neural.layers.linear import freeze_network
from chainlift.models.neural.network import FunnelNet

_MIN_ROWS_PER_THREAD = 128  # With fewer, Python overhead dominates.
_AVERAGING_DEGREE = 1  # Polynomial-decay averaging: a step's weight grows as its number to this power.
_ROWS_PER_TRANSFER = 32_768

DeviceBatch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    learning_rate: float
    weight_decay: float
    max_epochs: int
    evaluation_interval: int  # rows


class AveragedAdamW:
    """Runs AdamW on a network's weights, held as one float32 vector, and keeps their running average in `net`.

    Gradients come from `training_net`, a copy whose body is in bfloat16 where the device has instructions for it.
    With `data_parallel`, every process of the `torch.distributed` group gets the same batches and takes its shard.
    """

    def __init__(
        self, net: FunnelNet, schedule: Schedule, device: torch.device, pool: tuple[Executor, int], data_parallel: bool
    ) -> None:
        self.net, self.device, (self.pool, self.thread_count) = net.to(device).eval(), device, pool
        self.rank, self.world_size = (distributed.get_rank(), distributed.get_world_size()) if data_parallel else (0, 1)
        self.training_net = copy.deepcopy(net).train()
        if has_bfloat16() if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False):
            self.training_net.body.bfloat16()
        self.parameters = list(self.training_net.parameters())
        self.weights = parameters_to_vector(net.parameters()).detach()
        self.master_views = self.weights.split([parameter.numel() for parameter in self.parameters])
        self.training_views = [parameter.detach().view(-1) for parameter in self.parameters]
        self.average = self.weights.clone()
        vector_to_parameters(self.average, net.parameters())
        self.adamw = torch.optim.AdamW(
            [self.weights], schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        self.step_count = 0

    def load_batches(self, dataset: BatchLoader, size: int, rng: np.random.Generator | None) -> Iterator[DeviceBatch]:
        """Yield batches of `size` rows. Many are transferred at once, because a GPU is idle during a transfer."""
        for arrays in dataset.iterate_batches(size * math.ceil(_ROWS_PER_TRANSFER / size), rng):
            yield from zip(*(torch.tensor(array, device=self.device).split(size) for array in arrays), strict=True)

    def step(self, batch: DeviceBatch) -> None:
        """Update the weights on one batch. The chunks' gradients are summed in a fixed order, for determinism."""
        gradients = list(self.pool.map(lambda chunk: self._compute_gradient(chunk, len(batch[0])), self._shard(batch)))
        self.weights.grad = self._all_reduce(reduce(Tensor.add_, gradients or [torch.zeros_like(self.weights)]))
        self.adamw.step()
        self.step_count += 1
        self.average.lerp_(self.weights, (_AVERAGING_DEGREE + 1) / (self.step_count + _AVERAGING_DEGREE))
        self._update_training_net()

    def evaluate_loss(self, dataset: BatchLoader) -> float:
        """Return the averaged network's mean loss, computed in float32."""
        net = freeze_network(self.net) if self.device.type == "cpu" else self.net

        @torch.no_grad()
        def sum_loss(chunk: DeviceBatch) -> float:
            return net.compute_loss(*chunk).item() * len(chunk[0])

        batches = self.load_batches(dataset, 16_384, None)
        total = sum(sum(self.pool.map(sum_loss, self._shard(batch))) for batch in batches)
        return self._all_reduce(torch.tensor(total, dtype=torch.float64, device=self.device)).item() / len(dataset)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return everything that later steps depend on. At least one step must have been taken."""
        tensors = {"weights": self.weights, "average": self.average, **self.adamw.state[self.weights]}
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        tensors = {name: torch.tensor(array, device=self.device) for name, array in state.items()}
        self.weights.copy_(tensors.pop("weights"))
        self.average.copy_(tensors.pop("average"))
        self.adamw.state[self.weights], self.step_count = tensors, int(state["step"])
        self._update_training_net()

    def _update_training_net(self) -> None:
        for training_view, master_view in zip(self.training_views, self.master_views, strict=True):
            training_view.copy_(master_view)

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def _compute_gradient(self, chunk: DeviceBatch, batch_size: int) -> Tensor:
        loss = self.training_net.compute_loss(*chunk) * (len(chunk[0]) / batch_size)
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _shard(self, batch: DeviceBatch) -> list[DeviceBatch]:
        """Return this process's chunks: one on a GPU; on a CPU, equal ones that fit in cache, as many per thread."""
        row_count, chunk_count = len(batch[0]), min(self.world_size, len(batch[0]))
        if self.device.type == "cpu":
            thread_count = min(self.thread_count * self.world_size, math.ceil(row_count / _MIN_ROWS_PER_THREAD))
            chunk_count = thread_count * math.ceil(row_count / thread_count / self.net.get_chunk_size(1))
        chunks = list(zip(*(tensor.tensor_split(chunk_count) for tensor in batch), strict=True))
        return chunks[self.rank :: self.world_size]


def has_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 matrices in hardware. Emulation is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()
