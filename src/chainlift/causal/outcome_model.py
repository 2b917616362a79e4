"""The doubly robust scores of an evaluation set, from one cross-fitted outcome model."""

from dataclasses import replace
from typing import Any

import numpy as np

from chainlift.causal.effects import list_observed_outcomes
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.data.dataset import Dataset
from chainlift.parallel.context import LOCAL_CONTEXT, ExecutionContext
from chainlift.predictors.base import predict_rows
from chainlift.predictors.boosting import MAX_BOOSTING_ROWS, fit_by_arm
from chainlift.predictors.composites import Concatenation, StageProduct
from chainlift.progress import logger
from chainlift.stats.potential_outcomes import Outcomes, compute_aipw_scores, select_arm

_FOLDS = 3
_MIN_CELL_UNITS = 20
# With known propensities the model only reduces variance, and a coarse one does so nearly as well.
_FAST_SETTINGS, _FAST_ROW_RANGE, _FAST_VALUES = {"learning_rate": 0.3}, (20_000, 60_000), 2_500_000


def estimate_scores(
    eval_set: EvaluationSet, seed: int, context: ExecutionContext = LOCAL_CONTEXT, excluded: np.ndarray | None = None
) -> tuple[Outcomes, Outcomes]:
    """Return each row's AIPW scores for every outcome and arm, and the out-of-fold predictions that they use.

    The rows in the mask `excluded` are scored, but have no weight in the outcome model.
    """
    logger.info("Estimating each arm's effect")
    dataset = eval_set.dataset
    dataset = dataset if excluded is None else replace(dataset, weight=dataset.weight * ~excluded)
    rng, method = np.random.default_rng([seed, 2]), eval_set.experiment.design.propensity_method
    is_fast = dataset.arm_count > 1 and method in ("shares", "strata")
    max_rows = int(np.clip(_FAST_VALUES / dataset.store.shape[1], *_FAST_ROW_RANGE)) if is_fast else MAX_BOOSTING_ROWS
    settings = _FAST_SETTINGS if is_fast else {}
    folds, fold_rngs = dataset.assign_folds(_FOLDS, rng).astype(np.int8), rng.spawn(_FOLDS)

    def predict_fold(fold: int) -> np.ndarray:
        rng = fold_rngs[fold]
        training = dataset[folds != fold].sample(max_rows, rng)
        stages, converted = fit_stage_boosters(training, rng, **settings).stages, training[training.reached[:, -1]]
        if converted.value is not None:
            stages += (fit_by_arm(converted, converted.value, "regression", rng, **settings),)
        guardrails = [fit_by_arm(training, column, "regression", rng, **settings) for column in training.guardrails]
        predictor = Concatenation((StageProduct(stages), *guardrails), axis=2)
        return predict_rows(predictor, dataset.store, dataset.rows[folds == fold]).astype(np.float32)

    columns, stages, has_value = list_observed_outcomes(dataset), dataset.stage_count, dataset.value is not None
    predicted = np.empty((len(dataset), dataset.arm_count, len(columns)), dtype=np.float32)
    for fold, predictions in enumerate(context.map(predict_fold, range(_FOLDS))):
        predicted[folds == fold] = predictions
    observed = np.stack(columns, axis=1, dtype=np.float64)
    centered = center_predictions(dataset, observed, predicted) if method == "strata" else predicted

    def to_outcomes(array: np.ndarray) -> Outcomes:
        value = array[..., stages] if has_value else None
        return Outcomes(array[..., :stages], value, array[..., stages + has_value :])

    return to_outcomes(compute_aipw_scores(observed, dataset.arm, dataset.propensity, centered)), to_outcomes(predicted)


def center_predictions(dataset: Dataset, observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Shift `predicted`, (rows, arms, outcomes), by its mean residual in each stratum and arm that has enough units.

    Propensities that are a stratum's arm fractions make this leave every estimate unchanged. It removes the
    differences between strata from the variance, where the features do not capture them.
    """
    cell, size = dataset.stratum * dataset.arm_count + dataset.arm, (int(dataset.stratum.max()) + 1) * dataset.arm_count
    totals, residuals = np.bincount(cell, dataset.weight, size), observed - select_arm(predicted, dataset.arm)
    unit_weight = dataset.weight if dataset.unit is None else np.bincount(dataset.unit, dataset.weight)[dataset.unit]
    effective_units = totals**2 / np.bincount(cell, dataset.weight * unit_weight, size).clip(1e-300)
    shifts = np.column_stack([np.bincount(cell, dataset.weight * column, size) for column in residuals.T])
    shifts *= ((effective_units >= _MIN_CELL_UNITS) / totals.clip(1e-300))[:, None]
    return predicted + shifts.astype(np.float32).reshape(-1, *predicted.shape[1:])[dataset.stratum]


def fit_stage_boosters(dataset: Dataset, rng: np.random.Generator, **settings: Any) -> StageProduct:
    """Fit one booster for each stage, on the rows that reached the stage before."""
    stages = []
    for stage in range(dataset.stage_count):
        stages.append(fit_by_arm(dataset, dataset.reached[:, stage].astype(np.float32), "binary", rng, **settings))
        dataset = dataset[dataset.reached[:, stage]]
    return StageProduct(tuple(stages))
