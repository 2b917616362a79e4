"""The prior over basis functions, which adapts to those that a chain holds, and kernels that sample from it."""

import math
from typing import NamedTuple

import numpy as np

from chainlift.bayesian import basis
from chainlift.bayesian.basis import COLUMN, FORM, FORM_COUNT, SECOND_COLUMN, SECOND_WEIGHT, SIGMOID, WEIGHT
from chainlift.bayesian.jit import inline_kernel

DEGREE_PRIOR = np.array([0.0, 0.4, 0.5, 0.1])
COEFFICIENT_VARIANCES = np.array([0.08, 0.28, 0.85]) ** 2  # of a scale mixture of normals, in log-odds
MIN_ANGLE = 0.1  # of an oblique projection from either axis, in radians

_UNIFORM_PROPOSAL_FRACTION = 0.3
_COLUMN_PSEUDO_COUNT = 1.5  # in total over all columns
_SCALE_PSEUDO_COUNTS = np.array([3, 3, 0.7])  # in each component
_OBLIQUE_PSEUDO_COUNT, _FACTOR_PSEUDO_COUNT = 1, 4
# A factor's shape is its bandwidth and form: (axis-aligned or oblique, bandwidths, forms). No oblique split is hard.
_BANDWIDTH_PSEUDO_COUNTS = np.array([[2, 1, 1, 1, 1], [0, 0.3, 0.6, 1, 1]])
_SHAPE_PSEUDO_COUNTS = _BANDWIDTH_PSEUDO_COUNTS[:, :, None] * np.full(FORM_COUNT, 1 / FORM_COUNT)
_SHAPE_PSEUDO_COUNTS[0, 0] *= [1.4, 1.4, 0.2]
_SIGMOID_PRIORS = (np.arange(basis.BANDWIDTH_COUNT)[:, None] == basis.BANDWIDTH_INDEX) * basis.THRESHOLD_PRIOR


class Prior(NamedTuple):
    """The probabilities of a basis function's discrete parameters."""

    oblique: float  # that a factor's projection is oblique
    shapes: np.ndarray  # (axis-aligned or oblique, bandwidths * forms)
    scales: np.ndarray  # (components, coefficient variances)
    columns: np.ndarray  # (columns,)
    column_proposal: np.ndarray  # `columns` mixed with the uniform distribution


def estimate_prior(functions: np.ndarray, column_count: int, component_count: int, annealing_factor: float) -> Prior:
    """Return the frequencies of columns, shapes and scales among the basis `functions`, smoothed by pseudo-counts.

    So a column that predicts one stage is proposed more often for the others, and noise columns rarely.
    `annealing_factor` multiplies the columns' pseudo-count, so that early sweeps do not lock onto the first ones used.
    """
    factors, active = basis.list_factors(functions)[0], functions[functions["degree"] > 0]
    is_oblique = np.sign(factors[:, SECOND_WEIGHT]) ** 2
    shapes, scales = np.zeros(_SHAPE_PSEUDO_COUNTS.shape), np.zeros((component_count, len(COEFFICIENT_VARIANCES)))
    np.add.at(shapes, (is_oblique, basis.BANDWIDTH_INDEX[factors[:, SIGMOID]], factors[:, FORM]), 1)
    np.add.at(scales, (active["component"], active["scale"]), 1)
    shapes[:, :, :2] = shapes[:, :, :2].mean(axis=2, keepdims=True)  # increasing and decreasing are equally likely
    second_counts = np.bincount(factors[:, SECOND_COLUMN], is_oblique, column_count)
    counts = np.bincount(factors[:, COLUMN], minlength=column_count) + second_counts
    columns = _normalize_counts(counts + annealing_factor * _COLUMN_PSEUDO_COUNT / column_count)
    return Prior(
        float((is_oblique.sum() + _OBLIQUE_PSEUDO_COUNT) / (len(factors) + _FACTOR_PSEUDO_COUNT)),
        _normalize_counts((shapes + _SHAPE_PSEUDO_COUNTS).reshape(2, -1)),
        _normalize_counts(scales + _SCALE_PSEUDO_COUNTS),
        columns,
        (1 - _UNIFORM_PROPOSAL_FRACTION) * columns + _UNIFORM_PROPOSAL_FRACTION / column_count,
    )


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=-1, keepdims=True)


@inline_kernel
def sample_categorical(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    remainder, last_index = rng.random(), 0
    for index in range(len(probabilities)):
        if probabilities[index] > 0:
            remainder, last_index = remainder - probabilities[index], index
            if remainder < 0:
                break
    return last_index


@inline_kernel
def set_projection(projection: np.ndarray, column: int, second_column: int, angle: float) -> None:
    """Overwrite `projection`, (4,). It is axis-aligned if the two columns are the same."""
    angle *= column != second_column
    projection[COLUMN], projection[SECOND_COLUMN] = column, second_column
    projection[WEIGHT] = np.rint(basis.PROJECTION_NORM * math.cos(angle))
    projection[SECOND_WEIGHT] = np.rint(basis.PROJECTION_NORM * math.sin(angle))


@inline_kernel
def sample_projection(out: np.ndarray, column: int, oblique: float, prior: Prior, rng: np.random.Generator) -> None:
    """Write a projection along `column` to `out`, rotated towards a second column with the probability `oblique`."""
    second_column = sample_categorical(prior.columns, rng) if rng.random() < oblique else column
    uniform = 2 * rng.random() - 1
    angle = math.copysign(MIN_ANGLE, uniform) + uniform * (math.pi / 4 - MIN_ANGLE)
    set_projection(out, column, second_column, angle)


@inline_kernel
def sample_factor(factor: np.ndarray, prior: Prior, bins: np.ndarray, rng: np.random.Generator) -> None:
    """Overwrite `factor`, (6,), with a draw from the prior. A hard split's threshold is the bin of a random row."""
    sample_projection(factor, sample_categorical(prior.columns, rng), prior.oblique, prior, rng)
    shape = sample_categorical(prior.shapes[1 if factor[SECOND_WEIGHT] else 0], rng)
    bandwidth, factor[FORM] = shape // FORM_COUNT, shape % FORM_COUNT
    if bandwidth:
        factor[SIGMOID] = sample_categorical(_SIGMOID_PRIORS[bandwidth], rng)
    else:
        factor[SIGMOID] = bins[factor[COLUMN], int(rng.random() * bins.shape[1])]
