"""The base estimators of the networks, which train one and wrap it in a `NetworkPredictor`."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from chainlift.data.dataset import Dataset
from chainlift.models.base import FunnelModel
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.network import FunnelNet
from chainlift.models.neural.predictor import NetworkPredictor
from chainlift.models.neural.stored_names import SHAPE_FIELDS, get_stored_name
from chainlift.models.neural.training import train_network
from chainlift.models.settings import Count, HoldoutFraction, Positive, check_settings
from chainlift.models.stagewise import fit_stagewise
from chainlift.parallel.context import ExecutionContext
from chainlift.persistence.checkpoints import Checkpoint
from chainlift.predictors.base import Predictor
from chainlift.progress import ProgressReporter
from chainlift.registry import MODELS

_MAX_VALIDATION_ROWS = 100_000
MIN_DISTRIBUTED_ROWS = 200_000  # With fewer, local training ends before a cluster's workers would have started.


class NetworkModel(FunnelModel):
    """The base class of the neural estimators. A subclass implements `build_network`.

    Attributes:
        embedding_dim: The width of a feature's embedding.
        hidden: The width of the widest hidden layers.
        batch_size, learning_rate, max_epochs: None derives the value from the number of rows.
        validation_fraction: The fraction of units held out for early stopping; 0 disables it.
    """

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "embedding_dim": (4, 8, 16, 32),
        "hidden": (32, 64, 128, 256),
        "learning_rate": (1e-3, 4e-3, 1e-2),
    }

    embedding_dim: Count = 8
    hidden: Count = 64
    batch_size: Count | None = None
    learning_rate: Positive | None = None
    max_epochs: Count | None = None
    validation_fraction: HoldoutFraction = 0.15
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @abstractmethod
    def build_network(self, shape: Shape) -> FunnelNet:
        """Return an untrained network, which must depend only on the settings and `shape`."""

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        check_settings(self)
        settings = {**self.get_params(), "control": None}
        return NetworkPredictor(MODELS.get_name(self), settings, *self.fit_weights(dataset, seed, context))

    def fit_weights(self, dataset: Dataset, seed: int, context: ExecutionContext) -> tuple[dict, dict[str, np.ndarray]]:
        """Train a network, on the cluster if there is one. Return its shape and weights under their stored names."""
        shape = Shape(dataset.numeric_count, dataset.cardinalities, dataset.arm_count, dataset.stage_count)
        validation_fraction = min(self.validation_fraction, _MAX_VALIDATION_ROWS / len(dataset))
        training, validation = dataset.split(validation_fraction, np.random.default_rng(seed))
        settings = "training", type(self).__name__, self.get_params(), seed
        checkpoint = Checkpoint(context.checkpoint_directory, dataset, *settings)
        saved_state, progress = checkpoint.load(), ProgressReporter("Training", "at most")

        def run_training(data_parallel: bool = False) -> dict[str, np.ndarray]:
            net = train_network(
                lambda: self.build_network(shape),
                training,
                validation,
                batch_size=self.batch_size,
                learning_rate=self.learning_rate,
                max_epochs=self.max_epochs,
                device=self.device,
                seed=seed,
                report_progress=progress,
                save_state=checkpoint.save_if_due,
                saved_state=saved_state,
                data_parallel=data_parallel,
            )
            return {get_stored_name(key): tensor.numpy() for key, tensor in net.state_dict().items()}

        stored_shape = {key: getattr(shape, name) for key, name in SHAPE_FIELDS.items()}
        if context.executor and len(dataset) >= MIN_DISTRIBUTED_ROWS:
            return stored_shape, context.executor.run_distributed(lambda: run_training(True), self.device != "cpu")
        return stored_shape, run_training()

    def restore_network(self, shape: dict[str, Any], weights: dict[str, np.ndarray]) -> FunnelNet:
        """Return the trained network from the output of `fit_weights`."""
        check_settings(self)
        with torch.random.fork_rng(devices=[]):  # initialisation would advance the user's generator
            net = self.build_network(Shape(**{SHAPE_FIELDS[key]: size for key, size in shape.items()}))
        state_keys = {get_stored_name(key): key for key in net.state_dict()}
        net.load_state_dict({state_keys[name]: torch.tensor(array) for name, array in weights.items()})
        return net.eval()


class StagewiseNetwork(NetworkModel):
    """The base class of single-outcome networks: one per stage, fitted on the rows that reached the previous stage."""

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        return fit_stagewise(dataset, seed, partial(super().learn, context=context))
