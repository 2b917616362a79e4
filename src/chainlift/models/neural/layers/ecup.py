"""The layers of ECUP. Equation numbers are the paper's; docs/ecup.md explains the algebraic rearrangements."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import embed_arm
from chainlift.models.neural.layers.attention import compute_attention
from chainlift.models.neural.layers.linear import Affine, Dense, FoldableModule

HEAD_COUNT = 2  # of attention
_GAMMA = 2.0  # Paper leaves open: the task gate's scale. With 2, an untrained gate is near 1.


class ECUPBody(FoldableModule):
    """A tower on the enhanced embeddings, shared by all stages and scaled by each stage's gates (equation 7)."""

    def __init__(self, shape: Shape, dim: int, widths: tuple[int, int], enhancer: nn.Module, gate: nn.Module | None):
        super().__init__()
        self.enhancer, self.gate = enhancer, gate
        self.first_layer = Dense((shape.feature_count + 1) * dim, widths[0], "relu")
        self.second_layer = nn.Linear(*widths)
        self.output = _create_weight(shape.stage_count, widths[1])

    def fold_weights(self) -> tuple[Affine, Affine]:
        if self.gate is None:
            return Affine(self.second_layer.weight, self.second_layer.bias, "relu"), Affine(self.output)
        # ReLU is positively homogeneous, so both gates' gamma folds into the small output weights.
        second_layer = Affine(self.second_layer.weight, self.second_layer.bias / _GAMMA, "relu")
        return second_layer, Affine(torch.block_diag(*(_GAMMA**2 * self.output)))

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        second_layer, output_layer = self.get_folded_weights()
        enhanced = self.enhancer(embeddings, arm)
        inputs, stage_count = enhanced.flatten(0, 1), len(self.output)
        hidden = self.first_layer(inputs)  # the same for every stage
        if self.gate is None:
            hidden = second_layer(hidden)
        else:
            first_gate, second_gate = self.gate(inputs.detach().unflatten(1, (-1, embeddings.shape[2])))
            gated = _apply_gate(torch.cat([hidden] * stage_count, 1), first_gate).view(-1, hidden.shape[1])
            hidden = _apply_gate(second_layer(gated).view_as(second_gate), second_gate)
        return output_layer(hidden).view(enhanced.shape[0], -1, stage_count)


class TaskGate(FoldableModule):
    """TAEGate (equations 5 and 6): each stage attends to the embeddings, and the result gates each tower layer."""

    def __init__(self, stage_count: int, dim: int, hidden: int, widths: tuple[int, int]) -> None:
        super().__init__()
        self.task_embedding = nn.Parameter(torch.randn(stage_count, dim))
        self.query, self.key, self.value = (_create_weight(dim, dim) for _ in range(3))
        self.output_projection = nn.Linear(dim, dim)
        self.gates = nn.ModuleList(
            nn.Sequential(Dense(stage_count * dim, hidden, "relu"), Dense(hidden, stage_count * width, "sigmoid"))
            for width in widths
        )

    def fold_weights(self) -> tuple[Tensor, Affine]:
        # The queries are the same for every row, so they absorb the key matrix, and the value matrix is applied after
        # pooling. Neither then multiplies every embedding.
        stage_count, dim = self.task_embedding.shape
        queries = F.linear(self.task_embedding / math.sqrt(dim / HEAD_COUNT), self.query)
        queries = (queries.view(stage_count, HEAD_COUNT, -1, 1) * self.key.view(HEAD_COUNT, -1, dim)).sum(2)
        weight = self.output_projection.weight @ torch.block_diag(*self.value.chunk(HEAD_COUNT))
        return queries.view(1, -1, dim), Affine(weight, self.output_projection.bias)

    def forward(self, embeddings: Tensor) -> list[Tensor]:
        """Return gates (rows, stages * width) between 0 and 1, for each tower layer."""
        queries, projection = self.get_folded_weights()
        pooled = compute_attention(queries, embeddings).reshape(-1, HEAD_COUNT * embeddings.shape[2])
        task_prior = projection(pooled).view(-1, self.task_embedding.numel())
        return [gate(task_prior) for gate in self.gates]


class TreatmentEnhancer(FoldableModule):
    """TENet (equations 9 to 16). Its two treatment-aware units are stacked along each weight's first axis.

    A unit is self-attention over the embeddings, scaled elementwise by the arm. The first gives the treatment-aware
    embeddings, and the second the bit-level weights that interpolate between those and the initial ones.
    """

    def __init__(self, shape: Shape, dim: int) -> None:
        super().__init__()
        self.arm_embedding = nn.Parameter(0.5 * torch.randn(shape.arm_count, dim))
        self.feature_count = shape.feature_count
        self.query, self.key, self.value = (_create_weight(2, dim, dim) for _ in range(3))
        self.output_projection, self.extractor = (_create_weight(2, dim, dim) for _ in range(2))
        self.extractor_bias = nn.Parameter(torch.ones(2, 1, dim))  # so that no ReLU unit starts dead

    def fold_weights(self) -> tuple[Affine, Affine, Affine, Tensor, Tensor]:
        # Four matrices fold into two, and one attention serves both units and every arm.
        query = (self.key.mT @ self.query / math.sqrt(self.arm_embedding.shape[1])).flatten(0, 1)
        aware_weight, gate_weight = torch.block_diag(*(self.output_projection @ self.value)).chunk(2)
        scales = (self.arm_embedding @ self.extractor.mT + self.extractor_bias).relu()
        aware_scale, gate_scale = scales.repeat(1, 1, self.feature_count)
        return Affine(query), Affine(aware_weight), Affine(gate_weight), aware_scale, gate_scale

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        query, aware_projection, gate_projection, aware_scale, gate_scale = self.get_folded_weights()
        _, feature_count, dim = embeddings.shape
        pooled = compute_attention(query(embeddings).view(-1, 2 * feature_count, dim), embeddings).reshape(-1, 2 * dim)
        flat_shape = (1, -1, feature_count * dim)
        aware = aware_projection(pooled).view(flat_shape) * embed_arm(aware_scale, arm)
        gate = (gate_projection(pooled).view(flat_shape) * embed_arm(gate_scale, arm)).sigmoid_()
        if torch.is_grad_enabled():  # lerp is slow in bfloat16, and so is its gradient
            return _append_arm(torch.addcmul(aware, gate, embeddings.view(flat_shape) - aware), self.arm_embedding, arm)
        return _append_arm(aware.lerp_(embeddings.view(flat_shape), gate), self.arm_embedding, arm)


class ConcatenationEnhancer(nn.Module):
    """Ablation: the arm is one more feature."""

    def __init__(self, shape: Shape, dim: int) -> None:
        super().__init__()
        self.arm_embedding = nn.Parameter(0.5 * torch.randn(shape.arm_count, dim))

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        return _append_arm(embeddings.flatten(1), self.arm_embedding, arm)


class AttentionEnhancer(ConcatenationEnhancer):
    """Ablation: the arm is one more feature, in standard multi-head self-attention."""

    def __init__(self, shape: Shape, dim: int) -> None:
        super().__init__(shape, dim)
        self.attention = nn.MultiheadAttention(dim, HEAD_COUNT, batch_first=True)

    def forward(self, embeddings: Tensor, arm: Tensor | None) -> Tensor:
        inputs = super().forward(embeddings, arm)
        tokens = inputs.flatten(0, 1).unflatten(1, (-1, embeddings.shape[2]))
        return inputs + self.attention(tokens, tokens, tokens, need_weights=False)[0].reshape_as(inputs)


# An enhancer maps the embeddings and each row's arm (or None) to (1 or arms, rows, (features + 1) * dim).
ENHANCERS = {"tenet": TreatmentEnhancer, "attention": AttentionEnhancer, "none": ConcatenationEnhancer}


def _append_arm(embeddings: Tensor, arm_embedding: Tensor, arm: Tensor | None) -> Tensor:
    arm_vectors = embed_arm(arm_embedding, arm)
    size = (arm_vectors.shape[0], embeddings.shape[-2], -1)
    return torch.cat([embeddings.expand(size), arm_vectors.expand(size).contiguous()], 2)


def _apply_gate(values: Tensor, gate: Tensor) -> Tensor:
    return values * gate if torch.is_grad_enabled() else values.mul_(gate)


def _create_weight(*size: int) -> nn.Parameter:
    """Return a weight with `nn.Linear`'s initialisation."""
    return nn.Parameter(torch.empty(size).uniform_(-1, 1) / math.sqrt(size[-1]))
