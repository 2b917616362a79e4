"""Integral probability metrics between each treated arm's representations and control's, of shape (arms - 1,).

`arm_weights` (arms, rows) come from `normalize_within_arms`.
"""

import torch
from torch import Tensor

from chainlift.models.neural.layers.arms import EPSILON

_INVERSE_TEMPERATURE, _SINKHORN_ITERATIONS = 10, 10


def compute_linear_mmd(representation: Tensor, arm_weights: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy under a linear kernel."""
    means = arm_weights @ representation
    return (means[1:] - means[0]).square().sum(1)


def compute_wasserstein(representation: Tensor, arm_weights: Tensor) -> Tensor:
    """Return the entropy-regularised Wasserstein distance, by Sinkhorn iterations."""
    # Paper leaves open: multiple arms. They use one cost matrix, so its mean over all pairs sets the bandwidth.
    # Unlike the authors' code, no gradient passes through the transport plan, and there are no dummy points: with the
    # two marginals weighted equally, those would only be matched with each other.
    costs = torch.cdist(representation, representation)
    with torch.no_grad():
        kernel = torch.exp(-_INVERSE_TEMPERATURE * costs / costs.mean().clamp(min=EPSILON)) + 1e-6
        treated_scaling = arm_weights[1:]
        for _ in range(_SINKHORN_ITERATIONS):
            control_scaling = arm_weights[0] / (treated_scaling @ kernel).clamp(min=EPSILON)
            treated_scaling = arm_weights[1:] / (control_scaling @ kernel).clamp(min=EPSILON)
    return (treated_scaling @ (kernel * costs) * control_scaling).sum(1)
