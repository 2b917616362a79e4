"""The proposal distribution over the projections along which candidate factors are scored."""

import math

import numpy as np

from chainlift.bayesian import basis
from chainlift.bayesian.basis import COLUMN, FORM_COUNT, PROJECTION_SIZE, SECOND_COLUMN, SECOND_WEIGHT, WEIGHT
from chainlift.bayesian.jit import inline_kernel
from chainlift.bayesian.priors import MIN_ANGLE, Prior, sample_categorical, sample_projection, set_projection

_PROJECTION_COUNT = 4  # scored in one update
_COLUMNS_PER_EXTRA_PROJECTION = 25


@inline_kernel
def propose_projections(
    factor: np.ndarray, is_change: bool, prior: Prior, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return projections, (projections, 4), and the importance-weighted prior, (projections, bandwidths, forms).

    If `is_change`, the current `factor` is being replaced, and its projection must be among them.
    """
    count = _PROJECTION_COUNT + (not is_change) + len(prior.columns) // _COLUMNS_PER_EXTRA_PROJECTION
    projections, weights = np.empty((count, PROJECTION_SIZE), np.int64), np.empty(count)
    is_oblique, uniform = factor[SECOND_WEIGHT] != 0, rng.random()
    for entry in range(PROJECTION_SIZE):
        projections[0, entry] = factor[entry]
    if not is_change or uniform < 0.4:  # independent proposals over all columns
        for index in range(count):
            if index or not is_change:
                column = sample_categorical(prior.column_proposal, rng)
                sample_projection(projections[index], column, prior.oblique, prior, rng)
            column = projections[index, COLUMN]
            weights[index] = prior.columns[column] / prior.column_proposal[column] / count
    elif is_oblique and uniform < 0.7:  # the same two columns, at three adjacent angles
        step_size, first_step, count = 0.07 if rng.random() < 0.5 else 0.2, -int(3 * rng.random()), 1
        for step in range(first_step, first_step + 3):
            angle = math.atan2(factor[SECOND_WEIGHT], factor[WEIGHT]) + step_size * step
            if step and MIN_ANGLE < abs(angle) < math.pi / 2 - MIN_ANGLE:
                set_projection(projections[count], factor[COLUMN], factor[SECOND_COLUMN], angle)
                count += 1
        weights[:] = 1 / 3
    else:  # the same first column: axis-aligned once, and otherwise oblique
        count = _PROJECTION_COUNT if basis.BANDWIDTH_INDEX[factor[basis.SIGMOID]] else 2
        for index in range(count):
            is_aligned = index == is_oblique
            if index:
                oblique = 0.0 if is_aligned else np.sign(prior.oblique)
                sample_projection(projections[index], factor[COLUMN], oblique, prior, rng)
            weights[index] = 1 - prior.oblique if is_aligned else prior.oblique / (count - 1)
    return _merge_projections(projections[:count], weights, prior)


@inline_kernel
def _merge_projections(projections: np.ndarray, weights: np.ndarray, prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """Merge equal axis-aligned `projections` in place, so that each is scored once, and add up their prior weights."""
    priors, unique_count = np.zeros((len(projections), basis.BANDWIDTH_COUNT, FORM_COUNT)), 0
    for index in range(len(projections)):
        projection, target, is_oblique = projections[index], 0, projections[index, SECOND_WEIGHT] != 0
        while target < unique_count and (
            projections[target, COLUMN] != projection[COLUMN] or projections[target, SECOND_WEIGHT] or is_oblique
        ):
            target += 1
        for entry in range(PROJECTION_SIZE):
            projections[target, entry] = projection[entry]
        for shape, probability in enumerate(prior.shapes[1 if is_oblique else 0]):
            priors[target, shape // FORM_COUNT, shape % FORM_COUNT] += weights[index] * probability
        unique_count = max(unique_count, target + 1)
    return projections[:unique_count], priors
