"""An embedding of every numeric and categorical feature."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from chainlift.models.neural.batch import Shape


class FeatureEmbedding(nn.Module):
    """Maps features (rows, features) to embeddings (rows, features, dim).

    Every feature has a bias, to which a number adds its value times a weight vector, and a missing value or a category
    adds its own embedding. Those are initialised at zero, so one that training never saw gives the bias alone.
    """

    category_offsets: Tensor

    def __init__(self, shape: Shape, dim: int) -> None:
        super().__init__()
        self.numeric_count = shape.numeric_count
        self.bias = nn.Parameter(0.2 * torch.randn(shape.feature_count, dim))
        self.numeric_weight = nn.Parameter(0.2 * torch.randn(shape.numeric_count, dim))
        self.missing_embedding = nn.Parameter(torch.zeros(shape.numeric_count, dim))
        self.category_embedding = nn.Parameter(torch.zeros(sum(shape.cardinalities), dim))
        offsets = list(accumulate(shape.cardinalities, initial=0))[:-1]
        self.register_buffer("category_offsets", torch.tensor(offsets, dtype=torch.long), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        embeddings = []
        if self.numeric_count:
            values = features[:, : self.numeric_count].T
            # One small matrix product per feature: broadcasting over so short a last axis would not vectorise.
            inputs = torch.stack([values.nan_to_num(), values.isnan().to(values.dtype), torch.ones_like(values)], 1)
            weights = torch.stack([self.numeric_weight, self.missing_embedding, self.bias[: self.numeric_count]], 1)
            embeddings.append(torch.bmm(inputs.mT, weights).transpose(0, 1))
        if len(self.category_offsets):
            codes = features[:, self.numeric_count :].long() + self.category_offsets
            vectors = self.category_embedding.index_select(0, codes.flatten()).unflatten(0, (-1, codes.shape[1]))
            embeddings.append(vectors + self.bias[self.numeric_count :])
        return torch.cat(embeddings, 1).contiguous()
