"""Folding the embedding into the linear layers that read it, so that inference need not compute it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.layers.arms import ArmDense
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.linear import ACTIVATIONS, Affine, Dense, FreezableModule
from chainlift.models.neural.network import FunnelNet

_MAX_TABLE_ELEMENTS = 2**21  # Larger tables would miss the cache, and be slower than the product that they replace.


class FoldedEmbeddingNet(FunnelNet, FreezableModule):
    """A network whose body passes the flattened embeddings to `ArmDense` layers only."""

    def get_chunk_size(self, arm_count: int) -> int:
        return 3 * super().get_chunk_size(arm_count)  # the embeddings have no self-attention, and do not vary by arm

    def freeze(self) -> None:
        layers = [module for module in self.body.modules() if isinstance(module, ArmDense)]
        if sum(self.shape.cardinalities) * sum(len(layer.dense.weight) for layer in layers) <= _MAX_TABLE_ELEMENTS:
            for layer in layers:
                layer.add_module("dense", FoldedDense(self.embedding, layer.dense, self.shape.cardinalities))
            self.add_module("embedding", nn.Identity())


class FoldedDense(nn.Module):
    """`dense(embedding(features).flatten(1))`, as a lookup for each category and two inputs for each number."""

    def __init__(self, embedding: FeatureEmbedding, dense: Dense, cardinalities: tuple[int, ...]) -> None:
        super().__init__()
        self.numeric_count, self.category_offsets = embedding.numeric_count, embedding.category_offsets
        self.activation = dense.activation
        weights = dense.weight.unflatten(1, embedding.bias.shape).permute(1, 2, 0)  # (features, dim, out_features)
        bias = dense.bias + dense.weight @ embedding.bias.flatten()
        if count := self.numeric_count:
            folded = torch.stack([embedding.numeric_weight, embedding.missing_embedding], 1) @ weights[:count]
            self.numeric_layer = Affine(folded.permute(2, 1, 0).flatten(1), bias).prepack()
        if cardinalities:
            tables = list(map(torch.matmul, embedding.category_embedding.split(cardinalities), weights[count:]))
            tables[0] += 0 if count else bias
            self.table = torch.cat(tables)

    def forward(self, features: Tensor) -> Tensor:
        values, codes, sums = features[:, : self.numeric_count], features[:, self.numeric_count :], []
        if self.numeric_count:
            sums.append(self.numeric_layer(torch.cat([values.nan_to_num(), values.isnan().to(values.dtype)], 1)))
        if len(self.category_offsets):
            sums.append(F.embedding_bag(codes.long() + self.category_offsets, self.table, mode="sum"))
        return ACTIVATIONS[self.activation](sums[0].add_(sums[1]) if sums[1:] else sums[0])
