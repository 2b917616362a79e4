"""Funnel heads, which map a body's logits to the probability of reaching each stage, and to a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

StageWeights = Sequence[float] | Literal["learned"] | None


class FunnelHead(nn.Module, ABC):
    """Treats each logit as that of a stage's probability given the previous stage. Subclasses differ in their loss.

    `weights` scale the stages' losses; None weights them equally.
    """

    base_logit: Tensor
    fixed_weights: Tensor | None

    def __init__(self, stage_count: int, weights: StageWeights = None) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(stage_count))
        # Separate from the bias, so that weight decay shrinks towards the base rates and not towards 0.5.
        self.register_buffer("base_logit", torch.zeros(stage_count))
        learned = isinstance(weights, str)
        self.log_weights = nn.Parameter(torch.zeros(stage_count)) if learned else None
        fixed = None if learned or weights is None else torch.tensor(weights, dtype=torch.float32)
        self.register_buffer("fixed_weights", fixed, persistent=False)

    def set_base_rates(self, rates: Tensor) -> None:
        """Make zero logits predict `rates`, the fraction of rows that reach each stage."""
        self.base_logit.copy_((rates / _lag_stages(rates)).logit(eps=1e-6))

    def add_bias(self, logits: Tensor) -> Tensor:
        return logits + self.bias + self.base_logit

    def forward(self, logits: Tensor) -> Tensor:
        """Return the probability of reaching each stage, from `logits` (..., stages)."""
        # Explicit products, because graph exporters' support for `cumprod` is incomplete.
        return torch.stack(list(accumulate(self.add_bias(logits).sigmoid().unbind(-1), torch.mul)), -1)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss (rows,) from the factual `logits` and the binary `labels`, both (rows, stages)."""
        losses = self.compute_stage_losses(self.add_bias(logits), labels)
        if self.fixed_weights is not None:
            losses = losses * self.fixed_weights
        # Paper leaves open: how weights are learned. Here each converges to the reciprocal of its stage's loss, as in
        # uncertainty weighting. Validation omits them, or it would reward a change in the weights alone.
        if self.log_weights is not None and self.training:
            losses = losses * self.log_weights.exp() - self.log_weights
        return losses.sum(-1)

    @abstractmethod
    def compute_stage_losses(self, log_odds: Tensor, labels: Tensor) -> Tensor:
        """Return the loss (rows, stages)."""


class ChainHead(FunnelHead):
    """The entire-chain loss: the log loss of reaching each stage, over all rows."""

    def compute_stage_losses(self, log_odds: Tensor, labels: Tensor) -> Tensor:
        return compute_log_loss(F.logsigmoid(log_odds).cumsum(-1), labels)


class MaskedHead(FunnelHead):
    """The log loss of each stage's conditional probability, over the rows that reached the previous stage."""

    def compute_stage_losses(self, log_odds: Tensor, labels: Tensor) -> Tensor:
        # Paper leaves open: the stages' weights. It averages each stage over its at-risk rows; here every row counts
        # once, so the sum is a likelihood. Weights of one over each stage's at-risk fraction give the paper's averages.
        return F.binary_cross_entropy_with_logits(log_odds, labels, _lag_stages(labels), reduction="none")


class IndependentHead(FunnelHead):
    """Treats each logit as that of reaching its stage, and penalises a probability above the previous stage's."""

    def __init__(self, stage_count: int, weights: StageWeights = None, penalty: float = 1.0) -> None:
        super().__init__(stage_count, weights)
        self.penalty = penalty

    def set_base_rates(self, rates: Tensor) -> None:
        self.base_logit.copy_(rates.logit(eps=1e-6))

    def forward(self, logits: Tensor) -> Tensor:
        # Paper leaves open: rows that the penalty fails to order. Each stage is capped at the previous one.
        return torch.stack(list(accumulate(self.add_bias(logits).sigmoid().unbind(-1), torch.minimum)), -1)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        penalty = self.penalty * self.add_bias(logits).sigmoid().diff().relu().sum(-1) if self.penalty else 0
        return super().compute_loss(logits, labels) + penalty

    def compute_stage_losses(self, log_odds: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(log_odds, labels, reduction="none")


def compute_log_loss(log_probability: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy in log space, so that a product of probabilities never rounds to 0 or 1."""
    log_complement = torch.log(-torch.expm1(log_probability.clamp(max=-1e-12)))
    return -torch.lerp(log_complement, log_probability, labels)


def _lag_stages(values: Tensor) -> Tensor:
    """Return the previous stage's value at each stage. It is 1 at the first, because every row enters the funnel."""
    return F.pad(values[..., :-1], (1, 0), value=1.0)
