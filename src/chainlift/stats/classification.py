"""Metrics of predicted probabilities of a binary event."""

import numpy as np

from chainlift.stats.estimates import LinearizedStatistic, WeightedSample
from chainlift.stats.potential_outcomes import MIN_PROBABILITY


def compute_log_losses(probability: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each prediction's log loss, in nats."""
    probability = probability.astype(np.float64)
    return -np.log(np.where(y, probability, 1 - probability).clip(MIN_PROBABILITY))


def compute_auc(score: np.ndarray, y: np.ndarray, sample: WeightedSample, folds: np.ndarray) -> LinearizedStatistic:
    """Return the ROC AUC: the fraction of positive-negative pairs that are concordant, ties counting half, or NaN.

    Rows are paired only within a fold, since scores from different models are not comparable.
    """
    concordant, paired = np.zeros((2, len(score)))
    for fold in np.unique(folds[sample.weight > 0]):
        rows = np.flatnonzero(folds == fold)
        is_positive, weight = y[rows], sample.weight[rows] / sample.weight[rows].sum()
        rank = np.unique(score[rows], return_inverse=True)[1]
        positives, negatives = np.bincount(rank, weight * is_positive), np.bincount(rank, weight * ~is_positive)
        below, above = negatives.cumsum() - negatives / 2, positives.sum() - positives.cumsum() + positives / 2
        concordant[rows] = np.where(is_positive, below[rank], above[rank])
        paired[rows] = np.where(is_positive, negatives.sum(), positives.sum())
    pair_weight = float(sample.normalized_weight @ paired) or np.nan
    auc = float(sample.normalized_weight @ concordant) / pair_weight
    return auc, 2 * (concordant - auc * paired) / pair_weight  # doubled, as a row may be either member of a pair
