"""Evaluating a fitted model, external scores or a policy column on a new experiment; or calibrating the model on it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from chainlift.causal.experiment import Experiment, read_experiment
from chainlift.config.options import Roles, override_roles
from chainlift.data.arms import match_arms, read_arm_labels
from chainlift.data.checks import format_list
from chainlift.data.dataset import encode_table
from chainlift.data.label_matching import index_by_label
from chainlift.data.stages import Condition
from chainlift.errors import DataError, warn_about_data
from chainlift.io.storage import copy_rows
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table
from chainlift.models.base import FunnelModel
from chainlift.policy.baselines import BaselineComparison, Baselines
from chainlift.policy.constraints import build_constraints
from chainlift.policy.costs import update_money
from chainlift.policy.evaluator import PolicyEvaluator
from chainlift.policy.fitted_model import FittedModel
from chainlift.policy.repeated_ids import detect_repeats
from chainlift.policy.row_fingerprint import Fingerprint
from chainlift.policy.spend_matching import Frontier, MatchedPolicy
from chainlift.predictors.base import predict_rows
from chainlift.results.evaluation import Evaluation, Violation
from chainlift.results.funnel_evaluation import FunnelEvaluation
from chainlift.stats.estimates import Estimate
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.cross_validation import OutOfFoldPredictions
from chainlift.workflows.fit import calibrate_predictors
from chainlift.workflows.funnel_evaluation import evaluate_fitted_funnel
from chainlift.workflows.plan import compute_list_payoffs, read_scores
from chainlift.workflows.plan_evaluation import build_evaluation, build_evaluator, evaluate_selection
from chainlift.workflows.plan_selection import add_unbudgeted_outlay, match_plan
from chainlift.workflows.preparation import Config, prepare_analysis
from chainlift.workflows.segments import estimate_segments, read_segments


def evaluate_model(
    model: FunnelModel | None, data: Any, policy_column: str | None, segment: tuple[str, ...], config: Config
) -> Evaluation | FunnelEvaluation:
    if model is None:
        return _evaluate_plans(
            read_experiment(config.read_table(data), config.roles), None, policy_column, segment, config
        )
    fitted = model.fitted
    experiment = _read_new_experiment(config.read_table(data), fitted, config.roles)
    if len(experiment.arms) == 1:
        analysis = prepare_analysis(experiment, config)
        analysis.validate_options(policy=policy_column, segment=segment or None)
        return evaluate_fitted_funnel(analysis, model)
    money = update_money(fitted.money, config.money, fitted.arms, fitted.stages)
    return _evaluate_plans(experiment, fitted, policy_column, segment, replace(config, money=money))


def calibrate_model(model: FunnelModel, data: Any, config: Config) -> FunnelModel:
    """Return a copy of `model` whose uplift is calibrated on the experiment `data`."""
    fitted, model = model.fitted, copy(model)
    experiment = _read_new_experiment(config.read_table(data), fitted, config.roles)
    analysis, store = prepare_analysis(experiment, config), encode_table(fitted.encoder, experiment.table)
    evaluated = store if isinstance(analysis.rows, slice) else copy_rows(store, analysis.rows)
    dataset = replace(analysis.dataset, store=evaluated, cardinalities=fitted.encoder.cardinalities)
    raw, amount = predict_rows(fitted.funnel, evaluated, dataset.rows), None
    if analysis.scores.value is not None and fitted.value:
        amount = predict_rows(fitted.value, evaluated, dataset.rows)
    fitted = calibrate_predictors(analysis, fitted, dataset, OutOfFoldPredictions.from_outcomes(Outcomes(raw), amount))
    fingerprint = Fingerprint.from_rows(store, experiment.dataset.arm, experiment.dataset.reached)
    model.fitted_ = replace(fitted, fingerprints=(*fitted.fingerprints, fingerprint))
    return model


def _read_new_experiment(table: Table, fitted: FittedModel, given: Roles) -> Experiment:
    """Read `table` with the model's roles, overridden by `given`. Raise DataError if it contains training rows."""
    stored = fitted.roles
    for role in ("cluster", "strata", "propensity", "weight", "time", "id", "guardrail"):
        names = getattr(stored, role) or ()
        if all(_is_valid_condition(table, name) for name in ([names] if isinstance(names, str) else names)):
            continue
        if role in ("cluster", "strata", "propensity", "weight") and not getattr(given, role):
            message = f"The model's experiment had --{role}, and this one lacks that column, so the role is ignored."
            warn_about_data(message)
        stored = replace(stored, **{role: getattr(Roles, role)})
    features = table.select(filter(table.has_column, (feature.name for feature in fitted.encoder.features))).names
    stored = replace(
        stored,
        # Unless the features were named, a column that is new here may be a confounder, and must be checked.
        features=tuple(features) if stored.features else (),
        drop=tuple(filter(table.has_column, stored.drop)),
        categorical=tuple(filter(table.has_column, stored.categorical)),
        bands=() if given.treatment and table.get_type(given.treatment) == "category" else stored.bands,
        window=stored.window if given.time or stored.time else None,
        split=(),
    )
    experiment = read_experiment(table, roles := override_roles(stored, given), fitted.arms)
    if len(experiment.stages) != len(fitted.stages) or (roles.value and not fitted.value):
        raise DataError(
            f"The model predicts {format_list(fitted.stages)} {'and' if fitted.value else 'but no'} value, and these "
            "roles name other outcomes. Name one column for each, or fit another model."
        )
    store, dataset = encode_table(fitted.encoder, table), experiment.dataset
    if any(fingerprint.matches_rows(store, dataset.arm, dataset.reached) for fingerprint in fitted.fingerprints):
        raise DataError(
            "The data contains rows that the model was fitted on, which would overstate its gain. Use a later "
            "experiment, or `chainlift run`, which evaluates each row out of fold."
        )
    return replace(experiment, pre_treatment=experiment.pre_treatment | set(features))


def _is_valid_condition(table: Table, text: str) -> bool:
    try:
        return bool(Condition.parse(text, table, ""))
    except DataError:
        return False


def _evaluate_plans(
    experiment: Experiment,
    fitted: FittedModel | None,
    policy_column: str | None,
    segment: tuple[str, ...],
    config: Config,
) -> Evaluation:
    """Evaluate the first that is given of the model, the external scores and the policy, with the rest as baselines."""
    table, arms, external = experiment.table, experiment.arms, config.external_scores
    if not (fitted or external.scores or policy_column):
        raise DataError("There is nothing to evaluate. Name a model file, --scores ARM=COL or --policy COL.")
    references = index_by_label(external.scores, arms, "--scores").values()
    score_columns = {table.find_column(reference.name, "--scores") for reference in references}
    # A policy or a score precedes the offer and stays a feature, since it may be a confounder.
    declared = score_columns | ({table.find_column(policy_column, "--policy")} if policy_column else set())
    analysis = prepare_analysis(replace(experiment, pre_treatment=experiment.pre_treatment | declared), config)
    encoder = analysis.experiment.encoder.drop_features(score_columns)  # or a score is reported as its own driver
    segments = read_segments(analysis, segment)
    analysis = replace(analysis, experiment=replace(analysis.experiment, encoder=encoder))
    experiment, dataset, rows = analysis.experiment, analysis.experiment.dataset, analysis.rows

    allowed = fitted.support.compute_allowed(table) if fitted and fitted.support else None
    repeats = "mean" if fitted and fitted.get_repeats() == "mean" else detect_repeats(experiment)
    list_constraints = analysis.build_constraints(allowed, repeats)
    constraints = list_constraints[rows]
    policy = _read_policy(table, policy_column, arms)[rows] if policy_column else None
    sources = [fitted.predict(table.take(rows))] if fitted else []
    if external.scores:
        buyers = dataset.weight * dataset.reached[:, -1]
        order_value = None if dataset.value is None else float(buyers @ dataset.value / (buyers.sum() or 1))
        uplift = read_scores(table, external, constraints, order_value)
        sources.append(uplift[rows])
    outcome_predictions = analysis.fit_outcome_model()
    held_out = OutOfFoldPredictions.from_outcomes(sources[0] if sources else outcome_predictions)
    evaluator = build_evaluator(analysis, held_out, constraints, list_constraints.count_customers())
    if policy is not None and not sources:
        evaluation = build_evaluation(analysis, constraints, evaluator, policy, held_out.method)
        violations = evaluation.violations + _find_cap_violations(evaluator, policy)
        by_segment = estimate_segments(analysis, segments, held_out.rows, evaluator, policy)
        return replace(evaluation, subject="policy", violations=violations, segments=by_segment)

    # The list that `allocate` would send: for every row, and not limited to the arms that this experiment supports.
    if not experiment.offerable.all():
        money, limits, seed = config.money, config.limits, config.seed
        list_constraints = build_constraints(table, experiment.roles, arms, money, limits, allowed, seed, repeats)
    whole = [(slice(None), sources[0] if fitted else uplift)]
    chunks = fitted.predict_chunks(table) if fitted and analysis.is_subsample else whole
    predictions = compute_list_payoffs(chunks, list_constraints, fitted)
    selection = match_plan(predictions, list_constraints, Frontier(evaluator))
    selection, match = add_unbudgeted_outlay(selection, predictions, list_constraints), selection.match
    baselines = {} if policy is None else {f"the policy in {policy_column}": policy}
    if len(sources) > 1:
        held_out = replace(held_out, baseline=sources[1])
        expected = match.evaluator.constraints.compute_payoffs(sources[1])
        baselines["the other scores"] = replace(match.evaluator, expected=expected).choose_arms()
    evaluation = evaluate_selection(analysis, held_out, constraints, selection, segments)
    others = [_compare_at_equal_spend(match, name, baseline) for name, baseline in baselines.items()]
    return replace(evaluation, subject="plan" if fitted else "scores", others=others)


def _read_policy(table: Table, name: str, arms: Sequence[str]) -> np.ndarray:
    column = table.find_column(name, "--policy")
    codes, labels = read_arm_labels(table, column, arms)
    names_arms = set(map(normalize_label, labels)) <= set(map(normalize_label, arms))
    if len(arms) == 2 and not names_arms and table.get_type(column) != "category":
        return Condition(column).evaluate(table).astype(np.int64)  # with one offer, a boolean column suffices
    return match_arms(table, column, codes, labels, arms)


def _find_cap_violations(evaluator: PolicyEvaluator, policy: np.ndarray) -> list[Violation]:
    """Check the caps against a user's policy, which was made without them."""
    constraints, arms = evaluator.constraints, evaluator.constraints.arms
    counts = np.bincount(policy, evaluator.weight * constraints.get_unit_fractions(), len(arms))[1:].round().tolist()
    by_arm = zip(arms[1:], counts, constraints.caps.tolist(), strict=True)
    return [Violation("cap", cap, Estimate(count, 0.0, count, count), arm) for arm, count, cap in by_arm if count > cap]


def _compare_at_equal_spend(match: MatchedPolicy, name: str, baseline: np.ndarray) -> BaselineComparison:
    """Compare `baseline` with the matched policy or, where arms have costs, with a plan at the spend of `baseline`."""
    evaluator, policy, constraints = match.evaluator, match.policy, match.evaluator.constraints
    if constraints.cost_model.has_costs:
        constraints = replace(constraints, limits=replace(constraints.limits, holdout=0.0, explore=0.0))
        policy = Frontier(replace(evaluator, constraints=constraints)).match_policy(baseline)
    return Baselines(evaluator, policy).compare(name, evaluator.compute_gains(baseline))
