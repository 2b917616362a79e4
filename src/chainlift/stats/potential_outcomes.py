"""Potential outcomes of every row under every arm. A model's predictions and the AIPW scores both have this shape."""

from dataclasses import dataclass

import numpy as np

from chainlift.stats.estimates import Rows

MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Outcomes:
    funnel: np.ndarray  # (rows, arms, stages)
    value: np.ndarray | None = None  # (rows, arms)
    guardrails: np.ndarray | None = None  # (rows, arms, guardrails)

    def __len__(self) -> int:
        return len(self.funnel)

    def __getitem__(self, rows: Rows) -> "Outcomes":
        value, guardrails = (None if array is None else array[rows] for array in (self.value, self.guardrails))
        return Outcomes(self.funnel[rows], value, guardrails)

    def list_columns(self) -> list[np.ndarray]:
        """Return each stage, the value and each guardrail, as (rows, arms)."""
        value = [] if self.value is None else [self.value]
        guardrails = [] if self.guardrails is None else list(np.moveaxis(self.guardrails, 2, 0))
        return [*np.moveaxis(self.funnel, 2, 0), *value, *guardrails]


def select_arm(by_arm: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Return each row's value under its `arm`."""
    return by_arm[np.arange(len(arm)), arm]


def compute_uplift(by_arm: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Return each row's value under its `arm`, minus that under control."""
    return select_arm(by_arm, arm) - by_arm[:, 0]


def project_funnel(funnel: np.ndarray) -> np.ndarray:
    """Clip probabilities (rows, arms, stages) to range and make them non-increasing along the stages, in place.

    The last stage is kept, and earlier ones are raised to at least its value.
    """
    funnel.clip(MIN_PROBABILITY, 1, out=funnel)
    for stage in range(funnel.shape[2] - 1, 0, -1):
        np.maximum(funnel[:, :, stage - 1], funnel[:, :, stage], out=funnel[:, :, stage - 1])
    return funnel


def compute_aipw_scores(
    observed: np.ndarray, arm: np.ndarray, propensity: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Return doubly robust (AIPW) scores: each row's estimate of each potential outcome, (rows, arms, outcomes).

    `observed` is (rows, outcomes), and `propensity` the probability of each row's assigned `arm`. `predicted` is
    (rows, arms, outcomes) or (arms, outcomes); its errors add variance, but no bias given true propensities.
    """
    scores = np.array(np.broadcast_to(predicted, (len(arm), *predicted.shape[-2:])), dtype=np.float64, order="C")
    flat, assigned = scores.reshape(-1, scores.shape[2]), np.arange(len(arm)) * scores.shape[1] + arm
    prediction = flat.take(assigned, axis=0)
    flat[assigned] = prediction + (observed - prediction) / propensity[:, None]
    return scores
