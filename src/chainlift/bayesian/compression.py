"""Compression of the posterior draws onto a few hundred of their basis functions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import ssyrk

from chainlift.bayesian import basis
from chainlift.bayesian.draws import PosteriorDraw
from chainlift.bayesian.predictor import BasisExpansion
from chainlift.bayesian.training_data import ColumnLayout

_CANDIDATES_PER_ROW = 0.3
_TOLERANCE = 0.004  # the squared error of the compressed mean, as a fraction of the posterior variance
_VARIANCE_ROWS = 256
_EFFECT_WEIGHT = 3  # of an error in a treatment effect, relative to one in control's linear predictor
_MAX_EMBEDDED_LEVELS = 450_000  # over those draws, which bounds the size of the model file
_RIDGE = 1e-5
_MAX_VARIANCE_RATIO = 4  # by which the draws' variance is restored after their projection


class Compressor:
    """Fits sparse basis expansions to the linear predictors of `draws` on `features`, (rows, features).

    Consecutive draws have nearly the same basis functions, so a few hundred of the thousands span them all.
    """

    def __init__(self, draws: Sequence[PosteriorDraw], features: np.ndarray) -> None:
        self._layout, self._binned = draws[0].layout, draws[0].layout.bin_features([features])
        self._targets, importances, samples = np.zeros((len(features), *draws[0].intercepts.shape)), [], []
        for draw in draws:
            values = draw.evaluate_basis(*self._binned)
            self._targets += (linear := draw.combine_basis(values)) / len(draws)
            samples.append(linear[:_VARIANCE_ROWS].copy())
            importances.append(np.linalg.norm(draw.coefficients, axis=(1, 2)) * values[:, ::8].std(axis=1))
        # A selected function brings its draw's embeddings, so with large categories only some draws give candidates.
        step = min(len(draws) * sum(self._layout.level_counts) // _MAX_EMBEDDED_LEVELS + 1, len(draws) // 4 + 1)
        importance = np.concatenate([values * (index % step == 0) for index, values in enumerate(importances)])
        # Sampled by importance, not ranked by it, or duplicates of a few strong functions would be the only candidates.
        keys = np.sqrt(importance) / np.random.default_rng(0).exponential(size=len(importance))
        is_candidate = np.zeros(len(importance), bool)
        is_candidate[np.argsort(-keys)[: int(_CANDIDATES_PER_ROW * len(features))]] = True
        masks = np.split(is_candidate & (importance > 1e-9), np.cumsum([len(draw.functions) for draw in draws])[:-1])
        subsets = [replace(draw, functions=draw.functions[mask]) for draw, mask in zip(draws, masks, strict=True)]
        self._functions = [(function, subset) for subset in subsets for function in subset.functions]
        self._values, start = np.empty((len(self._functions), len(features)), np.float32), 0
        for subset in subsets:
            self._values[start : (start := start + len(subset.functions))] = subset.evaluate_basis(*self._binned)
        self._means = self._values.mean(axis=1)
        self._values -= self._means[:, None]
        # Only the upper triangle is filled.
        self._gram = ssyrk(1 / len(features), self._values.T, trans=1) if start else np.zeros((0, 0))
        self._contrasts = np.eye(self._targets.shape[1]) * _EFFECT_WEIGHT
        self._contrasts[:, 0] = -_EFFECT_WEIGHT
        self._contrasts[0, 0] = 1
        centered = samples - np.mean(samples, axis=1, keepdims=True)  # the intercepts need no functions
        self._posterior_variances = (self._contrasts @ centered).var(axis=0).sum(axis=1).mean(axis=0)  # (stages,)
        self._used: set[int] = set()

    def compress_mean(self, stages: slice, max_functions: int) -> BasisExpansion:
        """Return an expansion whose linear predictors approximate the draws' mean at `stages`."""
        targets = self._targets[:, :, stages]
        variance = min(self._posterior_variances[stages].sum(), (self._contrasts @ targets).var(axis=0).sum() / 4)
        tolerance = _TOLERANCE * variance + 1e-9
        selected, coefficients = self._select_functions(targets - targets.mean(axis=0), max_functions, tolerance)
        self._used.update(selected)
        return self._build_expansion(selected, self._append_intercepts(selected, coefficients, targets))

    def project_draws(self, draws: Sequence[PosteriorDraw]) -> tuple[BasisExpansion, np.ndarray]:
        """Project the mean, and the deviations of `draws` from it, on the functions that `compress_mean` selected.

        The deviations, (arms, stages, draws, functions), are scaled up by the variance that the projection loses.
        """
        selected = sorted(self._used)
        values, (eigenvalues, eigenvectors) = (
            self._values[selected],
            np.linalg.eigh(self._gram[np.ix_(selected, selected)].astype(np.float64), "U"),
        )
        inverse = eigenvectors / (eigenvalues.clip(0) + _RIDGE) @ eigenvectors.T

        def project_targets(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the coefficients with the intercepts, and the explained and the total mean square."""
            flat = targets.reshape(len(targets), -1).astype(np.float32)
            covariances = values @ (flat - (mean := flat.mean(axis=0))) / len(flat)
            coefficients = inverse @ covariances
            squares = (coefficients * covariances).sum(axis=0) + mean**2, np.square(flat).mean(axis=0)
            shape = targets.shape[1:]
            return self._append_intercepts(selected, coefficients.reshape(-1, *shape), targets), np.reshape(
                squares, (2, *shape)
            )

        projections = []
        for draw in draws:
            deviations = draw.combine_basis(draw.evaluate_basis(*self._binned)) - self._targets
            projections.append(project_targets(self._contrasts @ deviations))
        coefficients, squares = map(np.array, zip(*projections, strict=True))
        explained, total = squares.sum(axis=0) + 1e-30
        coefficients = np.linalg.solve(
            self._contrasts, coefficients * np.sqrt((total / explained).clip(1, _MAX_VARIANCE_RATIO))
        )
        joined = np.concatenate([[project_targets(self._targets)[0]], coefficients]).swapaxes(0, 1)
        expansion = self._build_expansion(selected, joined)  # which rescales the coefficients of every draw
        mean, deviations = expansion.coefficients[:, 0], expansion.coefficients[:, 1:].transpose(2, 3, 1, 0)
        return replace(expansion, coefficients=mean.copy()), deviations.copy()

    def _select_functions(
        self, targets: np.ndarray, max_functions: int, tolerance: float
    ) -> tuple[list[int], np.ndarray]:
        """Regress the centered `targets` on a greedy subset of the candidates, by incremental Cholesky updates."""
        (row_count, *shape), gram = targets.shape, self._gram
        targets = (self._contrasts @ targets).reshape(row_count, -1).astype(np.float32)
        variances = gram.diagonal().astype(np.float64) + _RIDGE  # these two are partial, given the selected candidates
        covariances = (targets.T @ self._values.T).astype(np.float64) / row_count
        unexplained = float(np.square(targets).sum()) / row_count
        cholesky, projected = np.zeros((max_functions, len(gram))), np.zeros((max_functions, targets.shape[1]))
        selected: list[int] = []
        while (rank := len(selected)) < min(max_functions, len(gram)) and unexplained > tolerance:
            gains = np.einsum("ij,ij->j", covariances, covariances) / variances.clip(_RIDGE)
            gains[selected] = -1
            pivot = int(gains.argmax())
            row = np.concatenate([gram[:pivot, pivot], gram[pivot, pivot:]]) - cholesky[:rank, pivot] @ cholesky[:rank]
            row[pivot] = max(variances[pivot], _RIDGE)
            cholesky[rank], projected[rank] = row / row[pivot] ** 0.5, covariances[:, pivot] / row[pivot] ** 0.5
            covariances -= np.outer(projected[rank], cholesky[rank])
            variances -= cholesky[rank] ** 2
            unexplained -= gains[pivot]
            selected.append(pivot)
        coefficients = solve_triangular(cholesky[:rank, selected], projected[:rank])
        return selected, np.linalg.solve(self._contrasts, coefficients.reshape(rank, *shape))

    def _append_intercepts(self, selected: list[int], coefficients: np.ndarray, targets: np.ndarray) -> np.ndarray:
        intercepts = targets.mean(axis=0) - np.tensordot(self._means[selected], coefficients, 1)
        return np.concatenate([coefficients, [intercepts]])

    def _build_expansion(self, selected: list[int], coefficients: np.ndarray) -> BasisExpansion:
        return _build_predictor([self._functions[index] for index in selected], coefficients, self._layout)


def _build_predictor(
    functions: list[tuple[np.void, PosteriorDraw]], coefficients: np.ndarray, layout: ColumnLayout
) -> BasisExpansion:
    """Deduplicate factors and inputs, which are features with one draw's embedding. The intercept's row comes last."""
    inputs = {(0, bytes(layout.level_counts[0])): 0}
    factors: dict[tuple[float, ...], int] = {(0, 0, 0, 0, 0, 1): 0}  # factor 0 is the constant 1

    def register_input(column: int, draw: PosteriorDraw) -> int:
        bins = basis.compute_bins(draw.embeddings[column])
        return inputs.setdefault((layout.feature_indexes[column], bins.tobytes()), len(inputs))

    function_factors = np.zeros((basis.MAX_DEGREE, len(coefficients)), np.int64)
    for function_index, (function, draw) in enumerate(functions):
        for index in range(function["degree"]):
            column, second_column, weight, second_weight, form, sigmoid = function["factors"][index]
            scale, slope = basis.INVERSE_BANDWIDTH[sigmoid] / basis.PROJECTION_NORM, basis.FORM_SLOPE[form]
            pair = register_input(column, draw), register_input(second_column, draw)
            offsets = -basis.INVERSE_BANDWIDTH[sigmoid] * basis.THRESHOLD[sigmoid], basis.FORM_OFFSET[form] / slope
            factor = (*pair, scale * weight, scale * second_weight, *offsets)
            function_factors[index, function_index] = factors.setdefault(factor, len(factors))
            coefficients[function_index] *= slope
    all_bins = bytes(range(basis.BIN_COUNT))  # a numeric feature's table has these before the missing value's entry
    tables = [np.frombuffer(all_bins * (not layout.is_categorical(index)) + bins, np.uint8) for index, bins in inputs]
    factor_matrix = np.array(list(factors)).T
    return BasisExpansion(
        numeric_count=layout.numeric_count,
        input_features=np.array([feature for feature, _ in inputs]),
        table_offsets=np.cumsum([0, *map(len, tables[:-1])]),
        lookup_table=basis.BIN_CENTERS[np.concatenate(tables)].astype(np.float32),
        factor_inputs=factor_matrix[:2].astype(np.int64),
        factor_parameters=factor_matrix[2:].astype(np.float32),
        function_factors=function_factors,
        coefficients=coefficients.astype(np.float32),
        propensity_index=layout.propensity_index,
    )
