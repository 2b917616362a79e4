"""Effect heterogeneity: the features that drive predicted uplift, effects by segment, and a simple targeting rule."""

import numpy as np

from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.data.bins import bin_feature
from chainlift.policy.evaluator import PolicyEvaluator
from chainlift.policy.rules import find_rule
from chainlift.results.uplift_quality import FeatureImportance, Responders
from chainlift.stats.effects import compute_explained_variance, estimate_segment_effects
from chainlift.stats.estimates import index_from_mask
from chainlift.stats.potential_outcomes import Outcomes

_MAX_DRIVERS, _MAX_SEGMENTED_DRIVERS = 8, 3
_MIN_EXPLAINED_VARIANCE = 0.02
_MAX_ROWS = 30_000


def find_responders(
    eval_set: EvaluationSet, rows: np.ndarray, scores: Outcomes, evaluator: PolicyEvaluator, policy: np.ndarray
) -> Responders:
    """Select features and conditions from one fold's predictions, and estimate only on rows held out from its model.

    The second fold is the compromise: its model has enough training rows, and most held-out rows come after it.
    """
    later = index_from_mask(evaluator.folds >= min(1, evaluator.folds.max()))
    rows, evaluator, policy = rows[later], evaluator[later], policy[later]
    training = np.flatnonzero(evaluator.folds == 0)
    subset = training[:: len(training) // _MAX_ROWS + 1]
    experiment, table = eval_set.experiment, eval_set.experiment.table.take(eval_set.rows)
    dtypes = {feature.name: feature.kind for feature in experiment.encoder.features}

    benefit = evaluator.expected.benefit[subset] / evaluator.constraints.cost_model[subset].exposure
    uplift, weight, subset_table = benefit[:, 1:] - benefit[:, :1], evaluator.weight[subset], table.take(rows[subset])
    explained = {
        name: compute_explained_variance(bin_feature(subset_table, name, dtype, 10).codes, uplift, weight)
        for name, dtype in dtypes.items()
    }
    ranked = sorted(explained, key=lambda name: -explained[name])
    names = [name for name in ranked[:_MAX_DRIVERS] if explained[name] >= _MIN_EXPLAINED_VARIANCE]

    table, arms, support, segments = table.select(names).take(rows), experiment.arms, eval_set.support[rows], []
    for name in names[:_MAX_SEGMENTED_DRIVERS]:
        bins, sample = bin_feature(table, name, dtypes[name], 4), evaluator.sample
        segments += estimate_segment_effects(name, bins.labels, bins.codes, scores[later], arms, support, sample)
    rule = find_rule(evaluator, policy, [bin_feature(table, name, dtypes[name], 10) for name in names], training)
    drivers = [FeatureImportance(name, explained[name]) for name in names]
    return Responders(drivers=drivers, segments=segments, rule=rule, evaluation_row_count=len(rows))
