"""Fitting the final model on all rows, and calibrating it on out-of-fold predictions."""

from dataclasses import replace
from typing import Any

from sklearn.base import clone

from chainlift.data.dataset import Dataset
from chainlift.models.base import FunnelModel, read_typed_labels
from chainlift.policy.fitted_model import FittedModel
from chainlift.predictors.composites import CalibratedFunnel
from chainlift.progress import logger
from chainlift.stats.calibration import compute_calibration_error
from chainlift.workflows import cross_validation
from chainlift.workflows.cross_validation import OutOfFoldPredictions, cross_predict, learn_with_checkpoint, split_rows
from chainlift.workflows.preparation import Analysis, Config, prepare_analysis


def fit_model(data: Any, model: FunnelModel, config: Config) -> FunnelModel:
    analysis = prepare_analysis(data, config)
    analysis.validate_options()
    held_out = cross_predict(analysis, model, split_rows(analysis)) if analysis.dataset.arm_count > 1 else None
    return refit_model(analysis, model, held_out)


def refit_model(analysis: Analysis, model: FunnelModel, held_out: OutOfFoldPredictions | None = None) -> FunnelModel:
    """Fit a clone of `model` on all rows. If there is a treatment, calibrate its uplift on `held_out`."""
    experiment, config, arms = analysis.experiment, analysis.config, analysis.experiment.arms
    logger.info("Fitting on all %s rows", f"{len(experiment):,}")
    previous = held_out.last_fold.result if held_out and held_out.last_fold else None
    result = learn_with_checkpoint(model, experiment.dataset, config, previous)
    fitted, error = FittedModel.from_experiment(experiment, result, config.seed), 0.0
    if held_out and len(arms) > 1:
        fitted, rows = calibrate_predictors(analysis, fitted, analysis.dataset, held_out), held_out.rows
        predicted, scores = held_out.outcomes.funnel[:, :, -1], analysis.scores.funnel[rows, :, -1]
        error = compute_calibration_error(predicted, scores, analysis.support[rows], analysis.sample[rows])
    # Numeric labels keep their type; text labels are stripped, as in every result.
    typed_labels = read_typed_labels(experiment)
    labels = tuple(arm if isinstance(label, str) else label for arm, label in zip(arms, typed_labels, strict=True))
    model = clone(model).set_params(control=labels[0] if len(arms) > 1 else None)
    model.fitted_ = replace(fitted, labels=labels, calibration_error=error, money=config.money)
    return model


def calibrate_predictors(
    analysis: Analysis, fitted: FittedModel, dataset: Dataset, held_out: OutOfFoldPredictions
) -> FittedModel:
    """Return `fitted` with its funnel calibrated, and its value too if `held_out` predicts one."""
    calibration = cross_validation.fit_funnel_calibration(analysis, fitted.funnel, dataset, held_out)
    if fitted.value and held_out.amount is not None:
        fitted = replace(fitted, value=cross_validation.calibrate_value(analysis, fitted.value, dataset, held_out))
    return replace(fitted, funnel=CalibratedFunnel(fitted.funnel, calibration))
