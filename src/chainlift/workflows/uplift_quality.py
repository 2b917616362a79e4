"""The ranking quality and calibration of predicted uplift."""

from itertools import pairwise

import numpy as np

from chainlift.causal.effects import list_outcome_names
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.results.uplift_quality import Quality, Quintile
from chainlift.stats.calibration import estimate_slope
from chainlift.stats.estimates import Rows, WeightedSample, index_from_mask
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.stats.ranking import Ranking
from chainlift.workflows.cross_validation import OutOfFoldPredictions

_QUINTILE_EDGES = np.arange(6) / 5


def measure_uplift_quality(eval_set: EvaluationSet, scores: Outcomes, held_out: OutOfFoldPredictions) -> list[Quality]:
    """`scores` are those of the held-out rows. A constant uplift is omitted."""
    experiment, qualities = eval_set.experiment, []
    raw_value = None if held_out.amount is None else held_out.raw[:, :, -1] * held_out.amount
    raw = [] if held_out.raw is held_out.outcomes.funnel else Outcomes(held_out.raw, raw_value).list_columns()
    constant_stages = np.flatnonzero(eval_set.dataset.reached.all(axis=0))
    names, baselines = list_outcome_names(experiment), held_out.baseline.list_columns() if held_out.baseline else []
    columns = list(zip(held_out.outcomes.list_columns(), scores.list_columns(), strict=False))
    for arm in range(1, len(experiment.arms)):
        rows = index_from_mask(eval_set.support[held_out.rows, arm] & (eval_set.dataset.weight[held_out.rows] > 0))
        sample, folds = eval_set.sample[held_out.rows[rows]], held_out.folds[rows]
        for index, (predicted, scored) in enumerate(columns):
            uplift, effect = _compute_uplift(predicted, rows, arm), _compute_uplift(scored, rows, arm)
            if index in constant_stages or np.isnan((slope := estimate_slope(uplift, effect, sample, folds)).value):
                continue
            ranking = Ranking(uplift, effect, sample, folds)
            curve = ranking.curve(_QUINTILE_EDGES[1:])
            versus = _compute_uplift(baselines[index], rows, arm) if baselines else np.zeros(1)
            raw_uplift = _compute_uplift(raw[index], rows, arm) if index < len(raw) else None
            quality = Quality(
                arm=experiment.arms[arm],
                outcome=names[index],
                qini=ranking.qini,
                rate=ranking.autoc,
                top_uplift=curve[0] * 5,
                curve=curve,
                slope=slope,
                raw_slope=None if raw_uplift is None else estimate_slope(raw_uplift, effect, sample, folds),
                quintiles=compute_quintiles(ranking, uplift),
                qini_lead=(ranking - Ranking(versus, effect, sample, folds)).qini if np.ptp(versus) else None,
            )
            qualities.append(quality)
    return qualities


def _compute_uplift(by_arm: np.ndarray, rows: Rows, arm: int) -> np.ndarray:
    return (by_arm[rows, arm] - by_arm[rows, 0]).astype(np.float64)


def compute_quintiles(ranking: Ranking, predicted: np.ndarray) -> list[Quintile]:
    """Return the groups in descending order of `predicted`, which `ranking` must order the rows by."""
    weight, cluster, top_masks = ranking.sample.weight, ranking.sample.cluster, map(ranking.top, _QUINTILE_EDGES)
    samples = (WeightedSample(weight * (wider - narrower), cluster) for narrower, wider in pairwise(top_masks))
    return [Quintile(float(sample.normalized_weight @ predicted), sample.mean(ranking.effect)) for sample in samples]
