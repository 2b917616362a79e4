"""Dot-product attention over a row's feature embeddings, in the form that each device runs fastest."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# A softmax normalizer between this and its reciprocal is far from overflow and underflow in float32 and bfloat16.
_MAX_NORMALIZER = 1e15


def compute_attention(queries: Tensor, keys: Tensor) -> Tensor:
    """Return `softmax(queries @ keys.mT) @ keys`, for `queries` (rows or 1, n, dim) and `keys` (rows, m, dim)."""
    # An exported graph can have no data-dependent branch.
    if keys.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing() and len(keys):
        return _ShortSequenceAttention.apply(queries, keys)
    queries, keys = queries.expand(keys.shape[0], -1, -1)[:, None], keys[:, None]
    return F.scaled_dot_product_attention(queries, keys, keys, scale=1.0)[:, 0]


class _ShortSequenceAttention(torch.autograd.Function):
    """Attention over a few short vectors, for CPUs, where PyTorch does not vectorise a softmax along so short an axis.

    It normalizes the pooled vectors instead of the far more numerous weights, and skips the softmax's subtraction of
    the maximum unless a normalizer is out of range.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        if keys.dtype == torch.bfloat16:
            # Short sums and broadcasts are slow in bfloat16. A product with ones does both.
            weights = _compute_scores(queries, keys).exp_()
            normalizer = weights @ keys.new_ones(keys.shape[1:])
        else:
            # In float32, exp2 is four times as fast as exp.
            weights = _compute_scores(queries * math.log2(math.e), keys).exp2_()
            normalizer = weights.sum(-1, keepdim=True)
        minimum, maximum = normalizer[..., 0].float().aminmax()
        if not 1 / _MAX_NORMALIZER < float(minimum) <= float(maximum) < _MAX_NORMALIZER:
            weights, normalizer = _compute_scores(queries, keys).softmax(-1), torch.ones_like(normalizer)
        pooled = torch.bmm(weights, keys).div_(normalizer)
        ctx.save_for_backward(queries, keys, weights, normalizer, pooled)
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_pooled: Tensor) -> tuple[Tensor, Tensor | None]:
        queries, keys, weights, normalizer, pooled = ctx.saved_tensors
        grad_sum = grad_pooled / normalizer
        grad_scores = torch.bmm(grad_sum, keys.mT)
        grad_scores.flatten(0, 1).addmm_((grad_sum * pooled).flatten(0, 1), keys.new_full(keys.mT.shape[1:], -1))
        grad_scores *= weights
        grad_keys = None
        if ctx.needs_input_grad[1]:
            grad_keys = torch.bmm(weights.mT, grad_sum).baddbmm_(grad_scores.mT, queries.expand_as(pooled))
        return torch.bmm(grad_scores, keys).sum_to_size(queries.shape), grad_keys


def _compute_scores(queries: Tensor, keys: Tensor) -> Tensor:
    queries = queries.expand(len(keys), -1, -1)
    if keys.dtype == torch.float32 and queries.shape[1] > keys.shape[1]:
        return torch.bmm(keys, queries.mT).mT  # MKL is faster with the longer dimension last
    return torch.bmm(queries, keys.mT)
