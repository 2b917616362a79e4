"""Running the training loop in a group of Ray Train's workers."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray.train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed


def run_worker_group(function: Callable[[], Any], worker_count: int, use_gpus: bool) -> Any:
    """On a single node the rendezvous is a file, since PyTorch's TCP store listens on every address."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    node_id = ray.get_runtime_context().get_node_id()
    is_single_node = all(node["NodeID"] == node_id for node in ray.nodes())
    with tempfile.TemporaryDirectory(prefix="chainlift-") as directory:

        def join_and_run() -> Any:
            url, rank = Path(directory, "rendezvous").as_uri(), ray.train.get_context().get_world_rank()
            distributed.init_process_group("nccl" if use_gpus else "gloo", url, world_size=worker_count, rank=rank)
            return function()

        trainer = TorchTrainer(
            join_and_run if is_single_node else lambda: function(),
            torch_config=_NoRendezvousConfig() if is_single_node else None,
            scaling_config=ray.train.ScalingConfig(num_workers=worker_count, use_gpu=use_gpus),
            run_config=ray.train.RunConfig(storage_path=directory),
        )
        return trainer.fit().return_value  # type: ignore[attr-defined]  # Ray's hints name its older Result


class _NoBackend(Backend):
    share_cuda_visible_devices = True


class _NoRendezvousConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NoBackend
