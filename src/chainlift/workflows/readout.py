"""Comparing the policies of a finished A/B test on orders, merchandise value and return on spend."""

from dataclasses import replace
from typing import Any

import numpy as np

from chainlift.causal.design import determine_design
from chainlift.causal.effects import adjust_for_few_events, list_observed_outcomes, list_outcome_names
from chainlift.causal.experiment import Experiment, read_experiment
from chainlift.causal.outcome_model import center_predictions, estimate_scores
from chainlift.config.options import Limits, Money, Roles
from chainlift.data.arms import read_arms
from chainlift.data.dataset import sum_by_code
from chainlift.errors import DataError
from chainlift.policy.constraints import build_constraints
from chainlift.results.readout import PolicyEstimate, Readout
from chainlift.stats.estimates import UNKNOWN
from chainlift.stats.potential_outcomes import Outcomes, compute_aipw_scores, select_arm
from chainlift.workflows.preparation import Analysis, Config

SPEND, PROFIT, ROI, GROSS_RETURN = "spend on offers", "profit", "ROI", "gross return"


def compare_policies(data: Any, arm_column: str | None, config: Config) -> Readout:
    """The experiment's arms are the policies. Costs are those of the arms in `arm_column`, or else of the policies."""
    if config.roles.treatment is None:
        raise DataError("A readout compares policies. Pass --treatment with the column that names each row's policy.")
    experiment = read_experiment(config.read_table(data), config.roles)
    table, policies = experiment.table, experiment.arms
    experiment = determine_design(_drop_offer_column(experiment, arm_column), config.seed, config.context)
    experiment = replace(experiment, table=table)
    analysis, record = Analysis(experiment, config=config), experiment.design.record
    measures = dict(zip(list_outcome_names(experiment), list_observed_outcomes(experiment.dataset), strict=True))
    measures |= _compute_money_measures(experiment, arm_column, config.money)
    scores = dict(zip(measures, _score_measures(analysis, list(measures.values())).T, strict=True))

    arms, extra_roi = range(len(policies)), {}
    readings = [_compare_policy(analysis, arm, name, scores[name], measures[name]) for name in measures for arm in arms]
    if SPEND in scores and PROFIT in scores:
        spend, profit = scores[SPEND], scores[PROFIT]
        for arm in arms[1:]:
            sample = analysis.sample.restrict(analysis.support[:, arm])
            if sample.mean(spend[arm] - spend[0]).low > 1e-12:
                extra_roi[policies[arm]] = sample.ratio(profit[arm] - profit[0], spend[arm] - spend[0])
        readings += [PolicyEstimate(policy, ROI, roi, None, None) for policy, roi in extra_roi.items()]
        gross = np.array(list(map(analysis.sample.ratio_scores, profit + spend, spend)))
        readings += [_compare_policy(analysis, arm, GROSS_RETURN, gross, None) for arm in arms]
    return Readout(
        rows=dict(zip(policies, np.bincount(experiment.dataset.arm).tolist(), strict=True)),
        readings=readings,
        extra_roi=extra_roi,
        findings=list(record.findings),
        design=[*record.statements, *record.assumptions, record.describe_checks()],
    )


def _drop_offer_column(experiment: Experiment, arm_column: str | None) -> Experiment:
    """The offer follows from the policy, so the design step must not treat it as a confounder."""
    table = experiment.table
    if arm_column is None or (column := table.find_column(arm_column, "--arm")) == experiment.roles.treatment:
        return experiment
    features = tuple(name for name in experiment.features if name != column)
    return replace(experiment, features=features, table=table.select(name for name in table.names if name != column))


def _score_measures(analysis: Analysis, measures: list[np.ndarray]) -> np.ndarray:
    """Return scores, (rows, policies, measures). Only modelled propensities need an outcome model."""
    dataset, observed = analysis.dataset, np.column_stack(measures).astype(np.float64)
    weight = dataset.weight / dataset.propensity
    totals = np.bincount(dataset.arm, weight).clip(1e-300)
    means = sum_by_code(dataset.arm, weight[:, None] * observed) / totals[:, None]
    predicted = np.broadcast_to(means, (len(dataset), *means.shape))
    if (method := analysis.experiment.design.propensity_method) == "model":
        outcomes = np.dstack(estimate_scores(analysis, analysis.config.seed, analysis.config.context)[1].list_columns())
        predicted = np.empty(predicted.shape)
        for arm in range(dataset.arm_count):  # money is close to linear in the outcomes, within one policy
            rows = dataset.arm == arm
            regressors = np.column_stack([observed[rows, : outcomes.shape[2]], np.ones(rows.sum())])
            coefficients = np.linalg.lstsq(regressors, observed[rows])[0]
            predicted[:, arm] = outcomes[:, arm] @ coefficients[:-1] + coefficients[-1]
    elif method == "strata":
        predicted = center_predictions(dataset, observed, predicted)
    return compute_aipw_scores(observed, dataset.arm, dataset.propensity, predicted)


def _compute_money_measures(experiment: Experiment, arm_column: str | None, money: Money) -> dict[str, np.ndarray]:
    """Return each row's spend and profit, where `money` defines them."""
    table, arm, arms = experiment.table, experiment.dataset.arm, experiment.arms
    if arm_column:
        column = table.find_column(arm_column, "--arm")
        arm, arms = read_arms(table, Roles(treatment=column, control=next(iter(table.get_labels(column)[1]), None)))
    roles = experiment.roles if experiment.roles.cluster else replace(experiment.roles, id=None)  # no ids to hash
    # With an infinite budget, costs are valid even without a worth or a value.
    cost_model = build_constraints(table, roles, arms, replace(money, budget=np.inf), Limits(), None, 0).cost_model
    value = None if experiment.dataset.value is None else experiment.dataset.value[:, None]
    payoffs = cost_model.compute_payoffs(Outcomes(experiment.dataset.reached[:, None], value))
    if not cost_model.has_costs:
        return {PROFIT: payoffs.gain[:, 0]} if money.worth or money.margin else {}
    profit = {PROFIT: select_arm(payoffs.gain, arm)} if cost_model.in_money else {}
    return {SPEND: select_arm(payoffs.cost, arm), **profit}


def _compare_policy(
    analysis: Analysis, arm: int, name: str, scores: np.ndarray, observed: np.ndarray | None
) -> PolicyEstimate:
    """`scores` is (policies, rows). Estimates are over the rows that could have received both policy and baseline."""
    sample = analysis.sample.restrict(analysis.support[:, arm])
    policy, level, baseline = analysis.experiment.arms[arm], sample.mean(scores[arm]), scores[0]
    if arm == 0:
        return PolicyEstimate(policy, name, level, None, None)
    change = adjusted = sample.mean(scores[arm] - baseline)
    if observed is not None and name != SPEND:
        adjusted = adjust_for_few_events(change, analysis, observed, arm)
    base = sample.mean(baseline)
    relative = sample.ratio(scores[arm] - baseline, baseline) if base.low > 0 else UNKNOWN
    if adjusted is not change:  # the normal approximation fails for the level and the ratio too
        level, relative = replace(level, low=base.value + adjusted.low, high=base.value + adjusted.high), UNKNOWN
    return PolicyEstimate(policy, name, level, adjusted, relative)
