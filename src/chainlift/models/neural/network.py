"""The structure of every network: feature embeddings, a body and a funnel head."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.heads import FunnelHead, MaskedHead
from chainlift.models.neural.layers.linear import freeze_network
from chainlift.models.neural.threads import open_thread_pool

_CHUNK_ELEMENTS = 2**21  # Smaller chunks are bound by Python overhead, and larger ones by memory bandwidth.


class FunnelNet(nn.Module):
    """Maps features (rows, features) to probabilities (rows, arms, stages), non-increasing along the stages.

    `body(embeddings, arm)` takes (rows, features, dim). Given each row's `arm` (rows,), it returns the factual logits
    (1, rows, stages); given None, every arm's (arms, rows, stages). Training may run the body in bfloat16 and on
    several threads at once, so it must keep no state but its parameters, and must not use the global generator.
    """

    def __init__(
        self, shape: Shape, embedding: FeatureEmbedding, body: nn.Module, head: FunnelHead | None = None
    ) -> None:
        super().__init__()
        self.shape, self.embedding, self.body, self.head = shape, embedding, body, head or MaskedHead(shape.stage_count)

    def get_chunk_size(self, arm_count: int) -> int:
        """Return the number of rows whose activations under `arm_count` arms fit in cache."""
        feature_count, stage_count = self.shape.feature_count, self.shape.stage_count
        return max(_CHUNK_ELEMENTS // (feature_count**2 + arm_count * (32 * feature_count + 512 * stage_count)), 8)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.compute_logits(features, None)).transpose(0, 1)

    def compute_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        """Return the mean over rows of `weight` times the factual loss."""
        return (self.head.compute_loss(self.compute_logits(features, arm).squeeze(0), labels) * weight).mean()

    def compute_logits(self, features: Tensor, arm: Tensor | None) -> Tensor:
        return self.body(self.embed_features(features), arm).to(self.head.bias.dtype)

    def embed_features(self, features: Tensor) -> Tensor:
        """Return the embeddings in the body's dtype."""
        return self.embedding(features).to(next(self.body.parameters()).dtype)


class AuxiliaryLossNet(FunnelNet, ABC):
    """A network whose training loss has further terms. Early stopping still uses the factual loss alone."""

    @abstractmethod
    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        """Return the training loss on one chunk of a batch, in which an arm may have no rows."""

    def compute_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        return (self.compute_training_loss if self.training else super().compute_loss)(features, arm, labels, weight)


def predict_funnel(net: FunnelNet, features: np.ndarray) -> np.ndarray:
    """Return float32 probabilities (rows, arms, stages) from a network on the CPU."""
    funnel = np.empty((len(features), net.shape.arm_count, net.shape.stage_count), np.float32)
    chunk_size, frozen_net = net.get_chunk_size(net.shape.arm_count), freeze_network(net)

    def predict_chunk(start: int) -> None:
        rows = slice(start, start + chunk_size)
        with torch.inference_mode():
            funnel[rows] = frozen_net(torch.from_numpy(np.array(features[rows], np.float32))).numpy()

    with open_thread_pool() as (pool, _):
        list((pool.map if len(features) > chunk_size else map)(predict_chunk, range(0, len(features), chunk_size)))
    return funnel
