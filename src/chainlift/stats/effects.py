"""Each arm's treatment effect: on average, decomposed by funnel stage, and by segment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chainlift.stats.estimates import Estimate, WeightedSample
from chainlift.stats.potential_outcomes import Outcomes

_MIN_SEGMENT_ROWS = 100


@dataclass(frozen=True)
class Effect:
    """The control mean and the average treatment effect, over the rows in the support of both the arm and control."""

    arm: str
    outcome: str
    control: float
    effect: Estimate


@dataclass(frozen=True)
class StageContribution:
    """One stage's contribution to an arm's effect on the last stage."""

    arm: str
    stage: str
    estimate: Estimate


@dataclass(frozen=True)
class Segment:
    feature: str
    label: str
    fraction: float  # of the total weight
    arm: str
    effect: Estimate  # on the objective, over all the segment's rows
    stage_effect: Estimate  # on the last stage
    conditional_effect: Estimate | None  # the same, conditional on reaching the first stage; not a causal effect


def get_objective(outcomes: Outcomes) -> np.ndarray:
    """Return the outcome that uplift is evaluated on, (rows, arms): the value before costs, or else the last stage."""
    return outcomes.funnel[:, :, -1] if outcomes.value is None else outcomes.value


def estimate_arm_effects(
    outcome: str, scores: np.ndarray, arms: Sequence[str], support: np.ndarray, sample: WeightedSample
) -> list[Effect]:
    """Estimate each treated arm's effect from the AIPW scores of one outcome, (rows, arms)."""
    return [
        Effect(arms[arm], outcome, float(subset.average(scores[:, 0])), subset.mean(scores[:, arm] - scores[:, 0]))
        for arm, subset in enumerate(map(sample.restrict, support.T[1:]), start=1)
    ]


def decompose_by_stage(
    funnel: np.ndarray, arms: Sequence[str], stages: Sequence[str], support: np.ndarray, sample: WeightedSample
) -> list[StageContribution]:
    """Replace control's conditional stage rates by the arm's, in funnel order, and return each step's change.

    The steps sum to the last-stage effect. Later ones include changes in who reaches the stage, so they are not causal.
    """
    contributions = []
    for arm in range(1, len(arms)):
        supported = sample.restrict(support[:, arm])
        control, treated = funnel[:, 0], funnel[:, arm]
        control_mean, treated_mean = supported.average(control), supported.average(treated)
        # Each row's linearized score for the last stage, before and after the rate of `stage` is replaced.
        before = after = control[:, -1]
        for stage, name in enumerate(stages):
            if stage == len(stages) - 1:
                after = treated[:, -1]
            elif control_mean[stage] > 0:
                conversion, lift = control_mean[-1] / control_mean[stage], treated_mean[stage] / control_mean[stage]
                after = conversion * treated[:, stage] + lift * (control[:, -1] - conversion * control[:, stage])
            contributions.append(StageContribution(arms[arm], name, supported.mean(after - before)))
            before = after
    return contributions


def compute_explained_variance(codes: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    """Return the fraction of the variance of `predicted` (rows, arms) that is between the segments in `codes`."""
    centered = predicted - weight @ predicted / weight.sum()
    segment_weights = np.bincount(codes, weight).clip(1e-12)
    between = sum(float(np.bincount(codes, weight * column) ** 2 @ (1 / segment_weights)) for column in centered.T)
    total = float((weight @ centered**2).sum())
    return between / total if total > 1e-14 * weight.sum() else 0.0


def estimate_segment_effects(
    feature: str,
    labels: Sequence[str],
    codes: np.ndarray,
    scores: Outcomes,
    arms: Sequence[str],
    support: np.ndarray,
    sample: WeightedSample,
) -> list[Segment]:
    """Estimate each treated arm's effect in each segment of `feature`. `codes` (rows,) are indices into `labels`."""
    segments = []
    for code, label in enumerate(labels):
        rows = np.flatnonzero(codes == code)
        fraction, objective = float(sample.average(codes == code)), get_objective(scores)[rows].T
        first, last = (scores.funnel[rows, :, stage].T for stage in (0, -1))
        for arm in range(1, len(arms)):
            if np.count_nonzero(is_supported := support[rows, arm]) < _MIN_SEGMENT_ROWS:
                continue
            supported, conditional = sample[rows].restrict(is_supported), None
            if scores.funnel.shape[2] > 1:
                treated_rate, control_rate = (supported.ratio_scores(last[index], first[index]) for index in (arm, 0))
                conditional = supported.mean(treated_rate - control_rate)
            effects = supported.mean(objective[arm] - objective[0]), supported.mean(last[arm] - last[0])
            segments.append(Segment(feature, label, fraction, arms[arm], *effects, conditional))
    return segments


def is_every_arm_losing(arm_gains: Sequence[Effect]) -> bool:
    """Return whether every arm that can be measured is shown to lose on average."""
    bounds = [gain.effect.high for gain in arm_gains if not math.isnan(gain.effect.high)]
    return bool(bounds) and max(bounds) < 0
