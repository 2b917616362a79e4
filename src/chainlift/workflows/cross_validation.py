"""Out-of-fold predictions, and the calibration that is fitted to them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chainlift.bayesian.posterior import FitResult
from chainlift.data.dataset import Dataset
from chainlift.errors import DataError
from chainlift.models.base import FunnelModel
from chainlift.parallel.context import ExecutionContext
from chainlift.persistence.checkpoints import Checkpoint
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.predictors.composites import CalibratedValue
from chainlift.progress import logger
from chainlift.stats import calibration
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.preparation import Analysis, Config
from chainlift.workflows.subsampling import merge_units

SEQUENTIAL = "sequential folds"
EXTERNAL_HOLDOUT = "given rows"  # predicted by the final model itself, so a calibration slope may exceed 1
FOLD_COUNT = 4  # excluding the rows that only train
MIN_ROWS_FOR_HOLDOUT = 200_000  # from which one holdout replaces sequential folds
_HOLDOUT_FRACTION = 0.3
_MIN_UNITS = 20
_MAX_ROWS_FOR_MEANS = 100_000

Learner = FunnelModel | Callable[[Dataset, int, ExecutionContext], Predictor]  # a function fits only a funnel


@dataclass(frozen=True)
class Split:
    """Rows of fold -1 only train. Each later fold is predicted by a model fitted on preceding folds only."""

    fold: np.ndarray
    method: str  # "sequential folds", "holdout" or "latest rows"

    @property
    def evaluated_rows(self) -> np.ndarray:
        return np.flatnonzero(self.fold >= 0)


@dataclass(frozen=True)
class FoldFit:
    fold: int
    training: Dataset  # the rows of all preceding folds
    result: FitResult
    raw: np.ndarray  # its funnel for the fold's rows
    amount: np.ndarray | None  # and its value given the last stage
    seconds: float


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Each array has an entry for each of the `rows`."""

    rows: np.ndarray
    folds: np.ndarray
    raw: np.ndarray  # the funnel before calibration
    outcomes: Outcomes  # calibrated on the preceding folds
    method: str
    seconds: float = 0.0  # the duration of the largest fit
    amount: np.ndarray | None = None  # (rows, arms): the value given the last stage, before calibration
    baseline: Outcomes | None = None  # other predictions, to compare the ranking with
    last_fold: FoldFit | None = None

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, amount: np.ndarray | None = None) -> "OutOfFoldPredictions":
        """Wrap predictions for every row by a model that was fitted on other data."""
        rows = np.arange(len(outcomes))
        return cls(rows, np.zeros_like(rows), outcomes.funnel, outcomes, EXTERNAL_HOLDOUT, amount=amount)


def split_rows(analysis: Analysis, assignment_unit: np.ndarray | None = None, method: str | None = None) -> Split:
    """Assign folds that split neither a unit of randomisation nor a plan's `assignment_unit`."""
    dataset = analysis.dataset
    if assignment_unit is not None:
        dataset = replace(dataset, unit=merge_units(dataset.unit, assignment_unit))
    if (unit_count := len(dataset) if dataset.unit is None else len(np.unique(dataset.unit))) < _MIN_UNITS:
        raise DataError(
            f"Cross-validation requires at least {_MIN_UNITS} independent rows or units, got {unit_count}. Add rows, "
            "or pass a finer-grained --cluster and --assign-by. `chainlift audit` gives the unit and average effects."
        )
    if method is None:
        is_large = len(dataset) >= MIN_ROWS_FOR_HOLDOUT
        method = "latest rows" if dataset.time is not None else "holdout" if is_large else SEQUENTIAL
    start = 1 / (FOLD_COUNT + 1) if method == SEQUENTIAL else 1 - _HOLDOUT_FRACTION
    position = dataset.compute_positions(np.random.default_rng([analysis.config.seed, 4]))
    fold = np.searchsorted(np.linspace(start, 1, FOLD_COUNT + 1)[:-1], position, side="right") - 1
    fold[dataset.weight == 0] = -1  # such rows, which include those that the design excludes, are not evaluated
    if not (dataset.weight[fold < 0].any() and dataset.weight[fold >= 0].any()):
        raise DataError("--weight is 0 on all training rows, or on all held-out rows. Remove the rows of weight 0.")
    return Split(fold, method)


def learn_with_checkpoint(
    model: FunnelModel, dataset: Dataset, config: Config, previous: FitResult | None = None, is_final: bool = True
) -> FitResult:
    """Call `model.learn_outcomes`, unless a checkpoint holds the finished fit."""
    start = [state["intercepts"].tobytes() for state in previous.chain_states] if previous else None
    settings = "finished", type(model).__name__, model.get_params(), config.seed, start, is_final
    checkpoint = Checkpoint(config.context.checkpoint_directory, dataset, *settings)
    if (result := checkpoint.load()) is None:
        result = model.learn_outcomes(dataset, config.seed, config.context, previous, is_final)
        checkpoint.save_if_due(lambda: result)
    return result


def fit_folds(dataset: Dataset, learner: Learner, split: Split, config: Config) -> Iterator[FoldFit]:
    """A holdout is divided into folds too, so that all but its first can be calibrated; they share one model.

    A warm start comes from the preceding fold's fit, which saw none of the later rows.
    """
    folds = np.unique(split.fold[split.evaluated_rows])
    refitted = (folds if split.method == SEQUENTIAL else folds[:1]).tolist()
    result, is_warm = None, isinstance(learner, FunnelModel) and learner.has_warm_start

    def fit_fold(fold: int) -> tuple[FitResult, float]:
        training, start = dataset[split.fold < fold], time.perf_counter()
        logger.info("Fitting on %s rows, for cross-validation", f"{len(training):,}")
        if isinstance(learner, FunnelModel):
            fit = learn_with_checkpoint(learner, training, config, result if is_warm else None, is_final=False)
        else:
            fit = FitResult(learner(training, config.seed, config.context))
        return fit, time.perf_counter() - start

    # A local fit uses every core, and runs only when its fold is reached.
    executor = config.context.executor if len(refitted) > 1 and not is_warm else None
    fits = iter(executor.map(fit_fold, refitted) if executor else map(fit_fold, refitted))
    for fold in folds:
        if fold in refitted:
            result, seconds = next(fits)
        assert result
        rows = dataset.rows[split.fold == fold]
        amount = predict_rows(result.value, dataset.store, rows) if result.value else None
        raw = predict_rows(result.funnel, dataset.store, rows)
        yield FoldFit(fold, dataset[split.fold < fold], result, raw, amount, seconds)


def cross_predict_raw(dataset: Dataset, learner: Learner, split: Split, config: Config) -> OutOfFoldPredictions:
    """Predict each fold's funnel, without calibration or value."""
    rows = split.evaluated_rows
    folds, raw = split.fold[rows], np.empty((len(rows), dataset.arm_count, dataset.stage_count), dtype=np.float32)
    for fit in fit_folds(replace(dataset, value=None), learner, split, config):
        raw[folds == fit.fold] = fit.raw
    return OutOfFoldPredictions(rows, folds, raw, Outcomes(raw), split.method, fit.seconds)


def cross_predict(analysis: Analysis, model: FunnelModel, split: Split) -> OutOfFoldPredictions:
    """Predict each fold's funnel and value, calibrated on the preceding folds."""
    # The scores are estimated before these arrays are allocated, which lowers the peak memory.
    dataset, has_value, rows = analysis.dataset, analysis.scores.value is not None, split.evaluated_rows
    folds = split.fold[rows]
    raw, funnel = np.empty((2, len(rows), dataset.arm_count, dataset.stage_count), dtype=np.float32)
    raw_amount, amount = np.zeros((2, *raw.shape[:2]), dtype=np.float32)
    for fit in fit_folds(dataset, model, split, analysis.config):
        current, before, result = folds == fit.fold, folds < fit.fold, fit.result
        raw[current] = fit.raw
        earlier = OutOfFoldPredictions(
            rows[before], folds[before], raw[before], Outcomes(funnel[before]), split.method, amount=raw_amount[before]
        )
        funnel[current] = fit_funnel_calibration(analysis, result.funnel, fit.training, earlier).apply(raw[current])
        if result.value:
            raw_amount[current] = fit.amount
            amount[current] = calibrate_value(analysis, result.value, fit.training, earlier).apply(raw_amount[current])
    outcomes = Outcomes(funnel, funnel[:, :, -1] * amount if has_value else None)
    predictions = OutOfFoldPredictions(rows, folds, raw, outcomes, split.method, fit.seconds, last_fold=fit)
    return replace(predictions, amount=raw_amount) if has_value else predictions


def fit_funnel_calibration(
    analysis: Analysis, predictor: Predictor, training: Dataset, held_out: OutOfFoldPredictions
) -> calibration.Calibration:
    """Estimate the means from all `training` rows, and the slopes from the raw `held_out` predictions."""
    subset, rows = training.sample(_MAX_ROWS_FOR_MEANS, np.random.default_rng(0)), held_out.rows
    scores, support, sample = analysis.scores.funnel, analysis.support, _weight_folds(analysis, held_out)
    predicted = predict_rows(predictor, subset.store, subset.rows)
    return calibration.fit_calibration(
        calibration.compute_arm_means(predicted, support[subset.rows], subset.weight),
        calibration.compute_arm_means(scores[training.rows], support[training.rows], training.weight),
        calibration.estimate_slopes(held_out.raw, scores[rows], support[rows], sample, held_out.folds),
        can_scale_up=held_out.method == EXTERNAL_HOLDOUT,
    )


def calibrate_value(
    analysis: Analysis, predictor: Predictor, training: Dataset, held_out: OutOfFoldPredictions
) -> CalibratedValue:
    """Calibrate `predictor`, the value given the last stage, on the same rows as the funnel."""
    assert held_out.amount is not None
    subset = training.sample(_MAX_ROWS_FOR_MEANS, np.random.default_rng(0))
    amount, scores = predict_rows(predictor, subset.store, subset.rows), analysis.scores[subset.rows]
    effects = calibration.compute_amount_scores(scores, amount)
    held_out_effects = calibration.compute_amount_scores(analysis.scores[held_out.rows], held_out.amount)
    subset_sample, held_out_sample = WeightedSample(subset.weight, subset.unit), _weight_folds(analysis, held_out)
    offsets, scales = np.zeros(training.arm_count - 1), np.ones(training.arm_count - 1)
    for arm in range(1, training.arm_count):
        sample = subset_sample.restrict(analysis.support[subset.rows, arm])
        reached, difference = scores.funnel[:, arm, -1], amount[:, arm] - amount[:, 0]
        if not sample.normalized_weight @ reached > 0:
            continue
        predicted = held_out.outcomes.funnel[:, arm, -1] * (held_out.amount[:, arm] - held_out.amount[:, 0])
        supported = held_out_sample.restrict(analysis.support[held_out.rows, arm])
        slope = calibration.estimate_slope(predicted, held_out_effects[:, arm - 1], supported, held_out.folds)
        scales[arm - 1] = scale = calibration.compute_shrinkage(slope, can_scale_up=held_out.method == EXTERNAL_HOLDOUT)
        mean_difference = sample.ratio(reached * difference, reached).value
        residual = sample.ratio(effects[:, arm - 1] - reached * difference, reached)
        offsets[arm - 1] = (1 - scale) * mean_difference + calibration.shrink_offset(residual)
    return CalibratedValue(predictor, offsets, scales)


def _weight_folds(analysis: Analysis, held_out: OutOfFoldPredictions) -> WeightedSample:
    """Give later sequential folds more weight, since their models had more rows, as the refitted one does."""
    sample = analysis.sample[held_out.rows]
    return replace(sample, weight=sample.weight * (held_out.folds + 1)) if held_out.method == SEQUENTIAL else sample
