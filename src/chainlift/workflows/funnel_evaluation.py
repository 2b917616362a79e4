"""Evaluating a funnel without a treatment: each stage's accuracy, against one independent model for each stage."""

from dataclasses import replace

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.base import FunnelModel
from chainlift.models.stagewise import fit_stagewise
from chainlift.parallel.context import ExecutionContext
from chainlift.predictors.base import Predictor
from chainlift.progress import logger
from chainlift.registry import MODELS
from chainlift.results.funnel_evaluation import MIN_EVENT_COUNT, FunnelEvaluation, StageMetrics
from chainlift.stats.calibration import estimate_slope
from chainlift.stats.classification import compute_auc, compute_log_losses
from chainlift.stats.multiple_testing import is_significant, rank_candidates
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.stats.ranking import Ranking
from chainlift.workflows.audit import build_audit
from chainlift.workflows.cross_validation import OutOfFoldPredictions, cross_predict_raw, split_rows
from chainlift.workflows.preparation import Analysis
from chainlift.workflows.uplift_quality import compute_quintiles

TREE_BASELINE = "boosted trees, fitted for each stage alone"
_SAME_MODEL_BASELINE = "the same kind of model, fitted for each stage alone"


def cross_validate_funnel(analysis: Analysis, model: FunnelModel) -> FunnelEvaluation:
    """The baseline is `model` fitted for each stage alone, so that the two differ only in parameter sharing."""

    def learn_stagewise(dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        def learn_stage(subset: Dataset, stage_seed: int) -> Predictor:
            return model.learn_outcomes(subset, stage_seed, context, is_final=False).funnel

        return fit_stagewise(dataset, seed, learn_stage)

    dataset, split, config = analysis.dataset, split_rows(analysis), analysis.config
    held_out = independent = cross_predict_raw(dataset, model, split, config)
    if dataset.stage_count > 1:
        logger.info("Fitting each stage alone")
        independent = cross_predict_raw(dataset, learn_stagewise, split, config)
    return build_funnel_evaluation(analysis, {MODELS.get_name(model): held_out}, independent, _SAME_MODEL_BASELINE)


def evaluate_fitted_funnel(analysis: Analysis, model: FunnelModel) -> FunnelEvaluation:
    """The baseline is the cross-fitted outcome model."""
    outcomes = model.fitted.predict(analysis.experiment.table.take(analysis.rows), with_value=False)
    models = {MODELS.get_name(model): OutOfFoldPredictions.from_outcomes(outcomes)}
    trees = OutOfFoldPredictions.from_outcomes(analysis.fit_outcome_model())
    evaluation = build_funnel_evaluation(analysis, models, trees, f"{TREE_BASELINE} on other rows of this data")
    return replace(evaluation, seconds={})


def build_funnel_evaluation(
    analysis: Analysis, models: dict[str, OutOfFoldPredictions], independent: OutOfFoldPredictions, baseline: str
) -> FunnelEvaluation:
    """`baseline` describes the model that made the `independent` predictions."""
    dataset, stages, folds = analysis.dataset, analysis.experiment.stages, independent.folds
    reached, sample = dataset.reached[independent.rows], analysis.sample[independent.rows]

    def measure_accuracy(held_out: OutOfFoldPredictions, stage: int) -> StageMetrics:
        events, observed = reached[:, stage], reached[:, stage].astype(np.float64)
        predicted, reference = (model.raw[:, 0, stage].astype(np.float64) for model in (held_out, independent))
        losses = compute_log_losses(predicted, events)
        reduction = sample.mean(compute_log_losses(reference, events) - losses)
        auc, influence = compute_auc(predicted, events, sample, folds)
        reference_auc, reference_influence = compute_auc(reference, events, sample, folds)
        is_better, is_worse = (is_significant(reduction * sign, len(stages) * len(models), 1e-7) for sign in (1, -1))
        if events.sum() < MIN_EVENT_COUNT:
            is_better = is_worse = False
        return StageMetrics(
            log_loss=sample.mean(losses),
            auc=sample.estimate(auc, influence),
            observed_over_predicted=sample.ratio(observed, predicted),
            slope=estimate_slope(predicted, observed, sample, folds),
            quintiles=compute_quintiles(Ranking(predicted, observed, sample, folds), predicted),
            loss_reduction=reduction,
            auc_lead=sample.estimate(auc - reference_auc, influence - reference_influence),
            verdict="better" if is_better else "worse" if is_worse else "not shown",
        )

    def measure_stages(held_out: OutOfFoldPredictions) -> dict[str, StageMetrics]:
        return {name: measure_accuracy(held_out, stage) for stage, name in enumerate(stages)}

    differences = rank_candidates(
        {name: -compute_log_losses(model.raw[:, 0], reached).sum(axis=1) for name, model in models.items()}, sample
    )
    return FunnelEvaluation(
        evaluation_row_count=len(reached),
        method=independent.method,
        audit=build_audit(analysis, _get_observed_outcomes(dataset)),
        event_counts=dict(zip(stages, reached.sum(axis=0).tolist(), strict=True)),
        baseline=baseline,
        independent=measure_stages(independent),
        models={name: measure_stages(models[name]) for name in differences},
        loss_gaps=differences,
        seconds={name: models[name].seconds for name in differences},
        failures={},
    )


def _get_observed_outcomes(dataset: Dataset) -> Outcomes:
    """With one arm, these equal the doubly robust scores."""
    value = None if dataset.value is None else dataset.value[:, None]
    return Outcomes(dataset.reached[:, None], value, np.reshape(dataset.guardrails, (-1, len(dataset))).T[:, None])
