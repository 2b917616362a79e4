"""Fitting the cube root of long-tailed amounts, which estimates ratios of their means with less variance.

Each arm is then scaled back to its own mean. Within an arm, that is unbiased only if amounts have one shape around
their mean. So the result is kept only if a Hausman test finds that the two scales' estimating equations agree.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.posterior import FitResult
from chainlift.bayesian.predictor import BasisExpansion
from chainlift.causal.balance import build_basis
from chainlift.data.dataset import Dataset
from chainlift.predictors.base import predict_rows
from chainlift.stats.potential_outcomes import select_arm

_POWER = 1 / 3
_MIN_EFFICIENCY = 1.25  # over the original scale; lognormal amounts with a sigma of 1 give 1.6, and gamma ones 0.9
_MIN_AMOUNTS = 1_000  # with fewer, the test has too little power
_ARM_FACTOR_VARIANCE = 0.2**2  # in the prior of the logarithm of an arm's factor, relative to the pooled one
_ALPHA = 0.05  # for the arms' tests together, and again for the features'
_MAX_TEST_VALUES = 4_000_000


def transform_amounts(dataset: Dataset, link: AmountLink) -> tuple[Dataset, AmountLink] | None:
    """Return the dataset with the roots as its value, and their log link. Return None if that gains little."""
    if not link.curvature:
        return None
    roots, converted = np.asarray(dataset.value).clip(0) ** _POWER, dataset.compute_depth() == dataset.stage_count
    root_link = AmountLink.from_amounts(roots[converted], dataset.weight[converted])
    curvature = root_link.scale / root_link.center
    if converted.sum() < _MIN_AMOUNTS or (link.curvature * _POWER / curvature) ** 2 < _MIN_EFFICIENCY:
        return None
    return replace(dataset, value=roots), replace(root_link, curvature=curvature)


def restore_scale(result: FitResult, dataset: Dataset, link: AmountLink, rng: np.random.Generator) -> FitResult | None:
    """Convert a fit to the roots into one of the mean amount. Return None if the amounts' shape is shown to vary."""
    value = result.value
    assert isinstance(value, BasisExpansion) and value.link
    converted = dataset[dataset.compute_depth() == dataset.stage_count]
    mean_roots = select_arm(predict_rows(value, converted.store, converted.rows), converted.arm)
    unscaled = mean_roots.clip(1e-30) ** (1 / _POWER)
    factor = np.average(converted.value / unscaled, weights=converted.weight)
    ratios, weight = converted.value / (factor * unscaled), converted.weight
    roots = ratios**_POWER
    differences = ratios - 1 - (roots / np.average(roots, weights=weight) - 1) / _POWER
    if _has_varying_shape(converted, differences, np.log(unscaled), rng):
        return None
    center, curvature = float(factor * value.link.center ** (1 / _POWER)), value.link.curvature / _POWER
    link = replace(link, center=center, scale=center * curvature, curvature=curvature)

    # An arm's mean difference is the relative error of its mean amount.
    terms = weight, weight**2, weight * differences
    totals, squares, sums = (np.bincount(converted.arm, term, dataset.arm_count) for term in terms)
    precisions = totals**2 / (squares * np.average(differences**2, weights=weight) + 1e-30)
    variances = 1 / (precisions + 1 / _ARM_FACTOR_VARIANCE)
    shifts = np.log1p(sums / totals.clip(1e-30) * precisions * variances)

    def rescale(expansion: BasisExpansion) -> BasisExpansion:
        coefficients = expansion.coefficients.copy()
        coefficients[-1, :, -1] += shifts / curvature
        return replace(expansion, coefficients=coefficients, link=link)

    if posterior := result.posterior:
        is_amount = np.eye(posterior.deviations.shape[1])[-1]
        posterior = posterior.add_intercept_variance(np.outer(variances / curvature**2, is_amount))
        posterior = replace(posterior, mean=rescale(posterior.mean))
    return replace(result, value=rescale(value), posterior=posterior)


def _has_varying_shape(
    converted: Dataset, differences: np.ndarray, log_means: np.ndarray, rng: np.random.Generator
) -> bool:
    """Test whether the `differences` of the two scales' residuals vary by arm, or along a feature or the mean."""
    weight, by_arm, by_feature = converted.weight, [], []
    variance = np.average(differences**2, weights=weight)
    for arm in np.unique(converted.arm):
        rows = np.flatnonzero(converted.arm == arm)
        if len(rows) < len(converted):
            contrast = weight * ((converted.arm == arm) - weight[rows].sum() / weight.sum())
            by_arm.append(_compute_z_scores(contrast[:, None], differences, variance))
        rows = rng.permutation(rows)[: _MAX_TEST_VALUES // converted.store.shape[1] // converted.arm_count]
        basis = np.column_stack(
            [build_basis(converted[rows].load_features(), converted.cardinalities)[0], log_means[rows]]
        )
        contrasts = weight[rows, None] * (basis - np.average(basis, axis=0, weights=weight[rows]))
        by_feature.append(_compute_z_scores(contrasts, differences[rows], variance))
    families = (np.concatenate(scores) for scores in (by_arm, by_feature) if scores)
    return any(np.abs(scores).max() > -ndtri(_ALPHA / 2 / len(scores)) for scores in families)


def _compute_z_scores(contrasts: np.ndarray, differences: np.ndarray, variance: float) -> np.ndarray:
    """Use the larger of the pooled and the sandwich variance, since a long tail makes either too small at times."""
    variances = np.maximum(differences**2 @ contrasts**2, variance * (contrasts**2).sum(axis=0))
    return differences @ contrasts / np.sqrt(variances + 1e-30)
