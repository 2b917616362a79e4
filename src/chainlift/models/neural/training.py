"""The training loop of every network: schedule, early stopping and checkpointing."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from chainlift.errors import DataError
from chainlift.models.neural.batch import BatchLoader
from chainlift.models.neural.network import FunnelNet
from chainlift.models.neural.optimizer import AveragedAdamW, Schedule
from chainlift.models.neural.threads import open_thread_pool

EARLY_STOPPING_ROUNDS = 3  # evaluations without a lower validation loss
_DEFAULT_LEARNING_RATE = 4e-3
_WEIGHT_DECAY_EPOCHS = 8
_MAX_WEIGHT_DECAY = 0.3


@dataclass
class TrainingState:
    rng_state: dict[str, Any]  # at the start of the current epoch
    rows_seen: int = 0
    best_loss: float = math.inf  # on the validation set
    rounds_since_best: int = 0
    best_weights: np.ndarray | None = None  # the running average that gave `best_loss`


def choose_schedule(
    rows: int, validation_rows: int, batch_size: int | None, learning_rate: float | None, max_epochs: int | None
) -> Schedule:
    """Derive the settings that are None from the numbers of training and validation rows."""
    batch_size = batch_size or (256 if rows < 10_000 else 512 if rows < 40_000 else 1024 if rows < 400_000 else 2048)
    max_epochs = max_epochs or (40 if validation_rows else 4)
    # Evaluation costs about half as much per row as training, so a large validation set is evaluated less often.
    evaluation_interval = min(rows, max(40_000, 4 * validation_rows))
    # The time constant of weight decay is a fixed number of epochs, so it regularises less as the rows grow.
    weight_decay = min(batch_size / (max(rows, 1) * _DEFAULT_LEARNING_RATE * _WEIGHT_DECAY_EPOCHS), _MAX_WEIGHT_DECAY)
    return Schedule(batch_size, learning_rate or _DEFAULT_LEARNING_RATE, weight_decay, max_epochs, evaluation_interval)


def train_network(
    build_network: Callable[[], FunnelNet],
    dataset: BatchLoader,
    validation: BatchLoader | None,
    *,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    max_epochs: int | None = None,
    device: str = "auto",
    seed: int = 0,
    report_progress: Callable[[float, str], None] | None = None,
    save_state: Callable[[Callable[[], dict[str, Any]]], None] | None = None,
    saved_state: dict[str, Any] | None = None,
    data_parallel: bool = False,
) -> FunnelNet:
    """Train the network that `build_network` returns, and return it on the CPU in evaluation mode.

    Its weights are a running average of the optimizer's. With `validation`, training stops when that average stops
    improving, and the best one is returned. The same seed, machine and thread count give the same network.

    After every evaluation, `report_progress` gets the fraction of `max_epochs` completed and a message, and
    `save_state` gets a function that returns the whole state. Passing one as `saved_state` resumes exactly. With
    `data_parallel`, every process of a `torch.distributed` group makes the same call, and computes a shard of a step.
    """
    schedule = choose_schedule(len(dataset), len(validation or ()), batch_size, learning_rate, max_epochs)
    with open_thread_pool() as pool:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            net = build_network()
        net.head.set_base_rates(_compute_base_rates(dataset))
        optimizer = AveragedAdamW(net, schedule, _get_device(device), pool, data_parallel)
        rng = np.random.default_rng(seed)
        state = TrainingState(**saved_state["loop"]) if saved_state else TrainingState(dict(rng.bit_generator.state))
        if saved_state:
            optimizer.load_state(saved_state["optimizer"])
        for epoch in _run_epochs(optimizer, dataset, schedule, rng, state):
            message = f"epoch {epoch:.1f}"
            if validation:
                loss = optimizer.evaluate_loss(validation)
                message += f", validation loss {loss:.4f}"
                state.rounds_since_best += 1
                if loss < state.best_loss:
                    state.best_loss, state.rounds_since_best = loss, 0
                    state.best_weights = optimizer.average.cpu().numpy().copy()
            if report_progress:
                report_progress(epoch / schedule.max_epochs, message)
            if state.rounds_since_best == EARLY_STOPPING_ROUNDS:
                break
            if save_state and optimizer.rank == 0:
                save_state(lambda: {"loop": vars(state).copy(), "optimizer": optimizer.get_state()})
        if state.best_weights is not None:
            optimizer.average.copy_(torch.from_numpy(state.best_weights))
    for parameter in net.cpu().parameters():
        if not parameter.isfinite().all():
            raise DataError(f"Training diverged to non-finite weights. Lower learning_rate={schedule.learning_rate}.")
        parameter.data = parameter.data.clone()  # They were views of one vector, which safetensors rejects.
    return net


def _run_epochs(
    optimizer: AveragedAdamW, dataset: BatchLoader, schedule: Schedule, rng: np.random.Generator, state: TrainingState
) -> Iterator[float]:
    """Train from `state`, and yield the fractional epoch after every evaluation interval and at the end."""
    first_epoch, rows_in_epoch = divmod(state.rows_seen, len(dataset))
    last_evaluation, rng.bit_generator.state = state.rows_seen, state.rng_state
    if state.rows_seen and not rows_in_epoch:  # saved at the end of an epoch, whose random draws must be replayed
        first_epoch, rows_in_epoch = first_epoch - 1, len(dataset)
    skipped_batches = math.ceil(rows_in_epoch / schedule.batch_size)
    for _ in range(first_epoch, schedule.max_epochs):
        state.rng_state = dict(rng.bit_generator.state)
        for batch in itertools.islice(optimizer.load_batches(dataset, schedule.batch_size, rng), skipped_batches, None):
            optimizer.step(batch)
            state.rows_seen += len(batch[0])
            if state.rows_seen - last_evaluation >= schedule.evaluation_interval:
                last_evaluation = state.rows_seen
                yield state.rows_seen / len(dataset)
        skipped_batches = 0
    if state.rows_seen > last_evaluation:
        yield state.rows_seen / len(dataset)


def _compute_base_rates(dataset: BatchLoader) -> torch.Tensor:
    """Return the weighted fraction of rows that reach each stage, smoothed away from 0 and 1."""
    event_weight, total_weight = np.array([0.5]), 1.0
    for _, _, labels, weight in dataset.iterate_batches(65_536, None):
        event_weight = event_weight + (weight[:, None] * labels).sum(0, dtype=np.float64)
        total_weight += float(weight.sum())
    return torch.tensor(event_weight / total_weight)


def _get_device(name: str) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        # With an index, because the pool's threads do not inherit this process's current GPU.
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise DataError('device is "cuda", but PyTorch finds no GPU. Use "auto" or "cpu".')
    return torch.device("cpu")
