"""A score test of covariate balance: in a randomised experiment, features must not predict the arm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from chainlift.data.dataset import Dataset

_ALPHA = 0.01  # the false positive rate of the joint test
_STRICT_ALPHA = 0.0004  # for each of the two tests; below it, imbalance can raise an error
_ROW_RANGE, _MAX_VALUES = (60_000, 300_000), 1_500_000
_MIN_EXPECTED = 5  # rows of an arm with a basis column's rarer value
_BLOCK_FEATURES = 50
_BORDERLINE_ALPHA, _MIN_EXPLAINED_FRACTION = 0.1, 0.2  # a p-value, and a fraction of the last stage's variance
_TOP_LEVELS = 12
_ALL_LEVELS_ALPHA = 1e-7  # strict, since small levels are skewed
_MIN_FREQUENCY = 0.01  # rarer indicators are too skewed for a chi-squared test


@dataclass(frozen=True)
class Balance:
    p_value: float
    features: tuple[int, ...]  # the indices of those that predict the arm on their own, strongest first
    prognostic_p_value: float = 1.0  # for the one combination of features that best predicts an outcome
    borderline_feature: int | None = None  # a numeric one that largely predicts the last stage, if that p-value is low

    @property
    def is_balanced(self) -> bool:
        return self.p_value >= _ALPHA and not self.is_clearly_imbalanced

    @property
    def is_clearly_imbalanced(self) -> bool:
        return min(self.p_value, self.prognostic_p_value) < _STRICT_ALPHA


def build_basis(features: np.ndarray, levels: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return a (rows, columns) basis on which the arm may depend, and the feature index of each column.

    A number gives its value, magnitude and missingness; a category gives indicators of its most frequent levels.
    """
    numeric_count = features.shape[1] - len(levels)
    is_missing = np.isnan(features[:, :numeric_count])
    values = np.where(is_missing, 0, features[:, :numeric_count]).clip(-4, 4)
    incomplete = np.flatnonzero(is_missing.any(axis=0))
    columns = [values, abs(values), is_missing[:, incomplete]]
    indices = [np.arange(numeric_count), np.arange(numeric_count), incomplete]
    for index, cardinality in enumerate(levels, numeric_count):
        top = np.arange(1, min(cardinality, _TOP_LEVELS + 1))
        columns.append(features[:, [index]] == top)
        indices.append(np.full(len(top), index))
    return np.concatenate(columns, axis=1, dtype=np.float32), np.concatenate(indices)


def check_balance(dataset: Dataset, rng: np.random.Generator, skipped: Sequence[int] = ()) -> Balance:
    """A score test of arm against features, within strata, with the variance that randomising whole units gives.

    Each arm is tested against the arms before it. Under randomisation those tests are independent, so their
    chi-squared statistics add up to one. A second test takes only the direction that predicts the last stage or the
    value: imbalance there is what moves an adjusted estimate. The features in `skipped` are not tested.
    """
    if dataset.arm_count == 1:
        return Balance(1.0, ())
    if len(dataset) > (max_rows := np.clip(_MAX_VALUES // dataset.store.shape[1], *_ROW_RANGE)):
        dataset = dataset[dataset.compute_positions(rng, by_time=False) < max_rows / len(dataset)]
    dataset = dataset[dataset.weight > 0]
    features, numeric_count = dataset.load_features(), dataset.numeric_count
    features[:, list(skipped)] = 0
    outcomes = [dataset.reached[:, -1], *([] if dataset.value is None else [_winsorize(dataset.value)])]
    cell = np.unique(dataset.stratum * dataset.arm_count + dataset.arm, return_inverse=True)[1]
    means = _build_sum_matrix(cell, dataset.weight / np.bincount(cell, dataset.weight)[cell])
    residuals = np.column_stack([outcome - (means @ outcome.astype(np.float64))[cell] for outcome in outcomes])
    # The cost is cubic in the basis size, so a wide table is tested in blocks, with a Bonferroni correction.
    blocks = np.array_split(np.arange(features.shape[1]), features.shape[1] // _BLOCK_FEATURES + 1)
    results = []
    for block in blocks:
        levels = tuple(dataset.cardinalities[index - numeric_count] for index in block if index >= numeric_count)
        results.append(_test_block(dataset, residuals, features[:, block], levels))
    p_values, prognostic_p_values, by_block = zip(*results, strict=True)
    by_feature = np.concatenate(by_block)
    for index, level_count in enumerate(dataset.cardinalities, numeric_count):
        if level_count > _TOP_LEVELS + 1 and dataset.unit is None:
            pearson, degrees = _test_all_levels(dataset, features[:, index].astype(np.intp))
            if degrees and (p_value := float(chdtrc(degrees, pearson))) < _ALL_LEVELS_ALPHA:
                p_values, by_feature[index] = (*p_values, p_value), (pearson, degrees)
    statistic, df = by_feature[:, 0], np.maximum(by_feature[:, 1], 1)
    order = np.argsort((df - statistic) / np.sqrt(df))
    is_significant = chdtrc(df, statistic)[order] < 0.05 / len(order)
    p_value, prognostic_p_value = (min(min(values) * len(blocks), 1.0) for values in (p_values, prognostic_p_values))
    borderline_feature = None
    if prognostic_p_value < _BORDERLINE_ALPHA and numeric_count:
        centered = np.nan_to_num(features[:, :numeric_count])
        centered -= centered.mean(axis=0)
        outcome = residuals[:, 0]
        explained = (outcome @ centered) ** 2 / ((centered**2).sum(axis=0) * (outcome @ outcome)).clip(1e-12)
        borderline_feature = int(explained.argmax()) if explained.max() > _MIN_EXPLAINED_FRACTION else None
    imbalanced = tuple(order[: max(is_significant.sum(), 1)].tolist())
    return Balance(p_value, imbalanced, prognostic_p_value, borderline_feature)


def _test_all_levels(dataset: Dataset, codes: np.ndarray) -> tuple[float, int]:
    """Return Pearson's statistic for control against the rest over all of a category's levels, within strata."""
    weight, is_control = dataset.weight, dataset.arm == 0
    control_totals, totals = np.bincount(dataset.stratum, weight * is_control), np.bincount(dataset.stratum, weight)
    fraction = (control_totals / totals.clip(1e-300))[dataset.stratum]
    residual = np.bincount(codes, weight * (is_control - fraction))
    variance = np.bincount(codes, weight**2 * fraction * (1 - fraction))
    usable = np.bincount(codes, fraction * (1 - fraction)) >= 1
    return float((residual[usable] ** 2 / variance[usable]).sum()), int(usable.sum())


def _winsorize(values: np.ndarray) -> np.ndarray:
    limit = np.quantile(np.abs(values[values != 0]), 0.99) if values.any() else 0.0
    return values.clip(-limit, limit)


def _test_block(
    dataset: Dataset, residuals: np.ndarray, features: np.ndarray, levels: tuple[int, ...]
) -> tuple[float, float, np.ndarray]:
    """Return the joint and the prognostic p-value, and each feature's own statistic and degrees of freedom."""
    basis, indices = build_basis(features, levels)
    rarity = np.minimum((basis != basis[0]).mean(axis=0), (basis != basis[-1]).mean(axis=0))
    covariance = basis.T @ (dataset.weight[:, None] * residuals).astype(np.float32)
    joint, prognostic, tests = np.zeros(2), np.zeros((residuals.shape[1], 2)), []
    arm_rows = np.bincount(dataset.arm, minlength=dataset.arm_count)
    for arm in range(1, dataset.arm_count):
        usable = rarity >= max(_MIN_FREQUENCY, _MIN_EXPECTED / max(min(arm_rows[arm], arm_rows[:arm].sum()), 1))
        if not usable.any():
            continue
        rows = np.flatnonzero(dataset.arm <= arm)
        score, variance = _compute_score(dataset[rows], basis[rows].compress(usable, axis=1), arm)
        whitening = _whiten(variance)
        white_score, directions = score @ whitening, covariance[usable].T @ whitening
        joint += white_score @ white_score, len(white_score)
        lengths = (directions**2).sum(axis=1)
        prognostic += np.column_stack([(directions @ white_score) ** 2 / lengths.clip(1e-300), lengths > 0])
        tests.append((indices[usable], score, variance))
    totals = joint, *prognostic
    p_value, *prognostic_p_values = (float(chdtrc(degrees, total)) if degrees else 1.0 for total, degrees in totals)
    prognostic_p_value, by_feature = min(prognostic_p_values) * len(prognostic), np.zeros((features.shape[1], 2))
    if min(p_value, prognostic_p_value) < 0.05:  # there is no feature to name otherwise
        for tested_indices, score, variance in tests:
            for index in np.unique(tested_indices):
                columns = np.flatnonzero(tested_indices == index)
                white_score = score[columns] @ _whiten(variance[np.ix_(columns, columns)])
                by_feature[index] += white_score @ white_score, len(white_score)
    return p_value, prognostic_p_value, by_feature


def _compute_score(dataset: Dataset, basis: np.ndarray, arm: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted covariance of `basis` with receiving `arm`, and its variance under randomisation."""
    weight, in_arm = dataset.weight, dataset.arm == arm
    stratum = np.unique(dataset.stratum, return_inverse=True)[1]
    means = _build_sum_matrix(stratum, weight / np.bincount(stratum, weight)[stratum])
    fraction = (means @ in_arm)[stratum].clip(0, 1)
    basis -= (means @ basis)[stratum]
    score = (weight * (in_arm - fraction)).astype(np.float32) @ basis

    # Centring uses up one unit of each stratum.
    unit = np.arange(len(dataset)) if dataset.unit is None else np.unique(dataset.unit, return_inverse=True)[1]
    size = np.bincount(unit)
    units = np.bincount(stratum, 1 / size[unit])[stratum]
    scale = weight * np.sqrt(fraction * (1 - fraction) * units / np.maximum(units - 1, 1e-9))
    basis *= scale[:, None].astype(np.float32)
    variance = (basis.T @ basis).astype(np.float64)
    if size.max() > 1:
        # A household shares its arm, and a returning customer may not: the intra-unit correlation of arms covers both.
        residual = (in_arm - fraction) / np.sqrt(np.maximum(fraction * (1 - fraction), 1e-12))
        cross_products = (np.bincount(unit, residual) ** 2).sum() - residual @ residual
        correlation = np.clip(cross_products / max(((size[unit] - 1) * residual**2).sum(), 1e-12), 0, 1)
        totals = _build_sum_matrix(unit, np.ones(len(unit))) @ basis
        variance += correlation * (totals.T @ totals - variance)
    return score.astype(np.float64), variance


def _build_sum_matrix(codes: np.ndarray, weight: np.ndarray) -> sparse.csc_array:
    """Return the matrix that sums rows by `codes`, with `weight`."""
    return sparse.csc_array((weight.astype(np.float32), codes, np.arange(len(codes) + 1)))


def _whiten(variance: np.ndarray) -> np.ndarray:
    """Return the matrix that maps scores to independent standard normals, less directions that do not vary."""
    eigenvalues, eigenvectors = np.linalg.eigh(variance)
    varies = eigenvalues > max(1e-5 * eigenvalues[-1], 1e-3)
    return eigenvectors[:, varies] / np.sqrt(eigenvalues[varies])
