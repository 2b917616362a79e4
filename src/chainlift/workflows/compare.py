"""Comparing models on the same folds and scores, with each other and with baselines."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from chainlift.causal.effects import list_outcome_names
from chainlift.causal.outcome_model import fit_stage_boosters
from chainlift.data.dataset import Dataset
from chainlift.errors import DataError, MissingExtraError, describe_failure
from chainlift.models.base import FunnelModel
from chainlift.models.trees.pseudo_outcomes import pool_arms
from chainlift.policy.baselines import Baselines
from chainlift.policy.constraint_text import describe_constraints
from chainlift.policy.evaluator import PolicyEvaluator
from chainlift.policy.policy_value import evaluate_policy
from chainlift.policy.spend_matching import Frontier, match_last_fold
from chainlift.predictors.base import Predictor
from chainlift.predictors.boosting import MAX_BOOSTING_ROWS
from chainlift.progress import logger
from chainlift.registry import DEFAULT_MODEL
from chainlift.results.comparison import Candidate, Comparison
from chainlift.results.funnel_evaluation import FunnelEvaluation
from chainlift.stats.effects import get_objective
from chainlift.stats.estimates import Estimate
from chainlift.stats.multiple_testing import is_significant, rank_candidates
from chainlift.stats.pooled_uplift import Contrasts
from chainlift.workflows.audit import build_audit
from chainlift.workflows.cross_validation import cross_predict, cross_predict_raw, split_rows
from chainlift.workflows.funnel_evaluation import TREE_BASELINE, build_funnel_evaluation
from chainlift.workflows.model_selection import Candidates, Models, create_models
from chainlift.workflows.plan_evaluation import build_evaluator
from chainlift.workflows.preparation import Analysis, Config, prepare_analysis

_DEFAULT_UPLIFT_MODELS = (DEFAULT_MODEL, "ecup", "t-learner", "dr-learner")
_DEFAULT_FUNNEL_MODELS = ("shared-bottom", "mmoe", "esmm")


def compare_models(data: Any, models: Models, config: Config) -> Comparison | FunnelEvaluation:
    defaults = _DEFAULT_UPLIFT_MODELS if config.roles.treatment else _DEFAULT_FUNNEL_MODELS
    candidates, analysis = create_models(models or defaults, config.seed), prepare_analysis(data, config)
    if config.roles.treatment is not None:
        return _compare_plans(analysis, candidates)
    analysis.validate_options()
    dataset, split = analysis.dataset, split_rows(analysis)
    held_out, failures = _map_models(candidates, lambda model: cross_predict_raw(dataset, model, split, config))
    logger.info("Fitting each stage alone")
    independent = cross_predict_raw(dataset, _learn_boosters, split, config)
    return replace(build_funnel_evaluation(analysis, held_out, independent, TREE_BASELINE), failures=failures)


def _compare_plans(analysis: Analysis, models: Candidates) -> Comparison:
    constraints = analysis.build_constraints()
    constraints, customer_count = constraints[analysis.rows], constraints.count_customers()
    split = split_rows(analysis, constraints.unit)
    sample = analysis.sample[rows := split.evaluated_rows]
    contrasts = Contrasts(get_objective(analysis.scores)[rows], analysis.support[rows], sample, split.fold[rows])
    logger.info("Fitting a response model on the pooled arms")
    response = cross_predict_raw(pool_arms(analysis.dataset), _learn_boosters, split, analysis.config).raw[:, 0, -1]

    def evaluate_model(model: FunnelModel) -> tuple[Candidate, np.ndarray, np.ndarray]:
        held_out = cross_predict(analysis, model, split)
        match = match_last_fold(build_evaluator(analysis, held_out, constraints, customer_count))
        evaluator, policy = match.evaluator, match.policy
        plan = evaluate_policy(evaluator, policy, list_outcome_names(analysis.experiment))
        losses = contrasts.compute_losses(get_objective(held_out.outcomes))
        best_arm = constraints.arms.index(plan.best_single_arm.name)
        by_response = _target_by_response(match.frontier.evaluator, response, best_arm, policy)
        baseline = Baselines(evaluator, policy).compare("ranking by response", evaluator.compute_gains(by_response))

        def are_significant(*differences: Estimate) -> bool:
            return all(is_significant(item, len(models), 1e-9 * abs(plan.gain.value)) for item in differences)

        candidate = Candidate(
            plan=plan,
            response=baseline,
            beats_random=are_significant(plan.random.lead),
            beats_single_arms=are_significant(plan.gain, *(single_arm.lead for single_arm in plan.single_arms)),
            beats_response=are_significant(baseline.lead),
            loss=contrasts.sample.mean(losses),
            seconds=held_out.seconds,
        )
        return candidate, evaluator.compute_gains(policy) * evaluator.customers, losses

    results, failures = _map_models(models, evaluate_model)
    gain_differences = rank_candidates({name: gains for name, (_, gains, _) in results.items()}, sample)
    return Comparison(
        objective=constraints.objective,
        constraints=describe_constraints(constraints),
        customers=customer_count,
        evaluation_row_count=len(rows),
        method=split.method,
        audit=build_audit(analysis),
        models={name: results[name][0] for name in gain_differences},
        gain_gaps=gain_differences,
        loss_gaps=rank_candidates({name: -losses for name, (_, _, losses) in results.items()}, contrasts.sample),
        failures=failures,
    )


def _map_models[R](models: Candidates, function: Callable[[FunnelModel], R]) -> tuple[dict[str, R], dict[str, str]]:
    """Return the result of `function` for each model that succeeds, and the error message for each that fails."""
    results, failures = {}, {}
    for number, (name, model) in enumerate(models.items(), 1):
        logger.info("Model %d of %d: %s", number, len(models), name)
        try:
            if isinstance(model, MissingExtraError):
                raise model
            results[name] = function(model)
        except Exception as error:  # one model's failure must not discard the others' results
            failures[name] = describe_failure(error)
            logger.warning("%s failed: %s", name, failures[name])
    if not results:
        raise DataError(f"Every model failed. {' '.join(f'{name}: {message}' for name, message in failures.items())}")
    return results, failures


def _learn_boosters(dataset: Dataset, seed: int, _context: object) -> Predictor:
    rng = np.random.default_rng(seed)
    return fit_stage_boosters(dataset.sample(MAX_BOOSTING_ROWS, rng), rng)


def _target_by_response(evaluator: PolicyEvaluator, response: np.ndarray, arm: int, policy: np.ndarray) -> np.ndarray:
    """Assign `arm` by descending `response`, at the spend of `policy` or, where arms are free, to as many rows."""
    constraints, outlay = evaluator.constraints, evaluator.constraints.get_outlays(evaluator.expected)
    # A plan orders rows by gain per unit of cost, which this makes equal to the response.
    gain = np.zeros(outlay.shape)
    gain[:, arm] = response * np.maximum(outlay[:, arm] - outlay[:, 0], 1e-9)
    allowed = constraints.allowed & np.isin(np.arange(len(constraints.arms)), (0, arm))
    constraints = replace(constraints, allowed=allowed, limits=replace(constraints.limits, explore=0.0))
    return Frontier(replace(evaluator, constraints=constraints), gain).match_policy(policy)
