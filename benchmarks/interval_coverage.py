"""How often the 95% intervals cover the truth, over many simulated campaigns.

    OMP_NUM_THREADS=1 python benchmarks/interval_coverage.py [--repeats 2000] [DESIGN ...]

Each replicate has the steps of `run` (the design step, doubly robust scores, held-out folds, calibration, a send list
within a budget and the held-out policy at its spend) with a quick linear learner. The truth of an arm's effect is the
population's, and that of spend is the send list's. That of a gain is what the held-out policy would bring, in
expectation, from the evaluated rows; in the irregular designs, whose effects are constant, it is the send list's own.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
from irregular_designs import SCENARIOS

import chainlift
from chainlift.causal.design import determine_design
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Money, Roles, parse_options
from chainlift.errors import DataError
from chainlift.io.table import Table
from chainlift.models.base import FunnelModel
from chainlift.parallel.context import LOCAL_CONTEXT
from chainlift.policy.policy_value import evaluate_policy
from chainlift.policy.spend_matching import Frontier
from chainlift.predictors.base import Predictor
from chainlift.predictors.boosting import fit_arm_means
from chainlift.stats.potential_outcomes import Outcomes, project_funnel, select_arm
from chainlift.workflows.cross_validation import cross_predict, split_rows
from chainlift.workflows.fit import refit_model
from chainlift.workflows.plan import predict_customers
from chainlift.workflows.plan_evaluation import build_evaluation, build_evaluator, estimate_arm_gains
from chainlift.workflows.plan_selection import select_plan
from chainlift.workflows.preparation import Analysis, Config

ROW_COUNT = 6_000
OFFER_COST = 0.25
FEATURES = ("days_since_order", "past_spend", "share_on_sale", "member")
DESIGNS = {
    "plain": {"arms": 3},
    "85/15": {"arms": 2, "control_share": 0.15},
    "clusters": {"arms": 2, "household": 4},
    "targeted": {"arms": 2, "targeting": 1.2},
    "no-difference": {"arms": 3, "variety": 0},
}


@dataclass(frozen=True)
class LinearPredictor(Predictor):
    coefficients: np.ndarray  # (features + 1, arms, stages)

    def predict(self, features):
        return project_funnel(np.tensordot(_add_intercept(features), self.coefficients, 1))


class QuickLearner(FunnelModel):
    """A weighted ridge regression for each arm, on numeric features, and each arm's mean amount."""

    def learn(self, dataset, seed, context):
        basis, weight = _add_intercept(dataset.load_features()), dataset.compute_balanced_weight()
        ridge = np.diag([1e-6] + [10] * (basis.shape[1] - 1))
        weighted = [basis.T * (weight * (dataset.arm == arm)) for arm in range(dataset.arm_count)]
        return LinearPredictor(
            np.stack([np.linalg.solve(matrix @ basis + ridge, matrix @ dataset.reached) for matrix in weighted], 1)
        )

    def learn_value(self, dataset, seed, context, is_final):
        converted = dataset[dataset.reached[:, -1]]
        return fit_arm_means(converted, converted.value)


def _add_intercept(features):
    return np.column_stack([np.ones(len(features)), np.nan_to_num(features)])


@cache
def compute_population_effects(design):
    """Return the true effects on each stage, and the true split of the last one between the two stages."""
    means = chainlift.simulate(1_000_000, seed=2**31, **DESIGNS[design]).funnel.mean(axis=0)
    clicks, order_rates = means[:, 0], means[:, 1] / means[:, 0]
    contributions = np.column_stack(
        [(clicks[1:] - clicks[0]) * order_rates[0], clicks[1:] * (order_rates[1:] - order_rates[0])]
    )
    return (means[1:] - means[0]).T.ravel(), contributions.ravel()


def evaluate_plan(table, roles, money, seed):
    """Run the steps of `run` up to its headline. Return the evaluation, selection, constraints and rows."""
    experiment = determine_design(read_experiment(table, roles), seed)
    analysis = Analysis(experiment, config=Config(seed, LOCAL_CONTEXT, roles, money))
    constraints = analysis.build_constraints()
    out_of_fold = cross_predict(analysis, QuickLearner(), split_rows(analysis, constraints.unit))
    model = refit_model(analysis, QuickLearner(), out_of_fold)
    predictions = predict_customers(table, model.fitted, constraints, check_drift=False)
    frontier = Frontier(build_evaluator(analysis, out_of_fold, constraints, constraints.count_customers()))
    with patch("chainlift.decide.allocation.MAX_UNSAMPLED_UNITS", 0):  # skips branch and bound, which is slow
        selection = select_plan(predictions, constraints, frontier, estimate_arm_gains(analysis, constraints))
    match = selection.match
    evaluation = build_evaluation(analysis, constraints, match.evaluator, match.policy, out_of_fold.method)
    return evaluation, selection, constraints, out_of_fold.rows


def run_irregular_replicate(design, seed, rows=ROW_COUNT):
    """Return whether each interval covered its truth, and whether a false claim was made. A stop covers nothing."""
    scenario = SCENARIOS[design](np.random.default_rng(seed), rows)
    table = replace(Table.from_data(scenario.table), file_row_counts=scenario.file_row_counts)
    (roles,) = parse_options({"treatment": "offer", "control": "none", "funnel": "order", **scenario.roles}, Roles)
    offers = sorted(set(scenario.table.offer) - {"none"})
    money = Money(cost=tuple(f"{arm}={OFFER_COST}" for arm in offers), budget=0.4 * OFFER_COST * rows)
    try:
        evaluation, selection, constraints, _ = evaluate_plan(table, roles, money, seed)
    except DataError:
        return {"arm effects": False, "plan's gain": False, "false claims": False, "stopped": True}
    gains = np.array([0, *scenario.effects]) - OFFER_COST * evaluation.in_money * (np.arange(len(offers) + 1) > 0)
    true_gain = (gains[constraints.resolve(selection.plan.arm)] - gains[constraints.fallback]).sum()
    effects = list(zip(evaluation.audit.effects[-len(offers) :], scenario.effects, strict=True))
    claims = zip(evaluation.widen_arm_gains().values(), gains[1:], strict=True)
    return {
        "arm effects": np.mean(
            [_covers(estimate.effect, truth) for estimate, truth in effects[scenario.first_scored_arm :]]
        ),
        "plan's gain": _covers(evaluation.plan.gain, true_gain),
        "false claims": evaluation.plan.beats_baselines or any(gain.low > 0 >= truth for gain, truth in claims),
        "stopped": False,
    }


def run_replicate(design, seed, rows=ROW_COUNT):
    """Return whether each interval covered its truth, and whether targeting was said to win."""
    if design in SCENARIOS:
        return run_irregular_replicate(design, seed, rows)
    simulation = chainlift.simulate(rows, seed=seed, **DESIGNS[design])
    offers, has_value = (
        simulation.arms[1:],
        design != "no-difference",
    )  # in money, customers always differ: by their baskets
    cluster = "household" if design == "clusters" else None
    value = "spend" if has_value else None
    roles = Roles(
        treatment="offer", control="none", funnel=simulation.stages, value=value, features=FEATURES, cluster=cluster
    )
    money = Money(
        cost=tuple(f"{arm}={0.1 * size}" for size, arm in enumerate(offers, 1)),
        redemption_cost=tuple(f"{arm}={5 * size}%" for size, arm in enumerate(offers, 1) if has_value),
        budget=(0.15 if has_value else 0.05) * rows,
    )
    evaluation, selection, constraints, evaluated_rows = evaluate_plan(
        Table.from_data(simulation.table), roles, money, seed
    )
    evaluator, policy = selection.match.evaluator, selection.match.policy

    truth = Outcomes(simulation.funnel, simulation.value if has_value else None)[evaluated_rows]
    true_evaluator = replace(evaluator, scores=truth, prediction_scale=None)
    plan, true = evaluation.plan, evaluate_policy(true_evaluator, policy, list(evaluation.plan.outcomes))
    effects, contributions = compute_population_effects(design)
    covered = {
        "arm effects": np.mean(
            [
                _covers(estimate.effect, expected)
                for estimate, expected in zip(evaluation.audit.effects, effects, strict=False)
            ]
        ),
        "stage parts": np.mean(
            [
                _covers(estimate.estimate, expected)
                for estimate, expected in zip(evaluation.stage_parts, contributions, strict=True)
            ]
        ),
        "gain over random": _covers(plan.random.lead, true.random.lead.value),
        "gain over an arm": _covers(plan.single_arms[0].lead, true.single_arms[0].lead.value),
        "plan's gain": _covers(plan.gain, true.gain.value),
    }
    if has_value:
        rng, arm = np.random.default_rng([seed, 9]), selection.plan.arm
        probability = select_arm(simulation.funnel[:, :, -1], arm)
        orders = (
            (rng.random(rows) < probability)
            * select_arm(simulation.value, arm)
            / probability
            * rng.gamma(6, 1 / 6, rows)
        )
        spent = select_arm(constraints.compute_payoffs(Outcomes(simulation.funnel, orders[:, None])).cost, arm).sum()
        expected_spend = select_arm(
            constraints.compute_payoffs(Outcomes(simulation.funnel, simulation.value)).cost, arm
        ).sum()
        covered["expected spend"] = _covers(plan.spend, expected_spend)
        covered["realised spend"] = plan.realised_spend[0] <= spent <= plan.realised_spend[1]
    return {
        **covered,
        "says targeting wins": plan.beats_baselines,
        "says imbalanced": evaluation.audit.assignment == "model",
    }


def _covers(estimate, truth):
    return estimate.low - 1e-9 <= truth <= estimate.high + 1e-9


def average_results(results):
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", default=[*DESIGNS, *SCENARIOS])
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    options = parser.parse_args()
    for name in options.designs:
        with ProcessPoolExecutor(options.jobs) as pool:
            coverage = average_results(
                list(pool.map(partial(run_replicate, name), range(options.repeats), chunksize=20))
            )
        print(f"{name}:", ", ".join(f"{label} {rate:.1%}" for label, rate in coverage.items()), flush=True)
    print(f"Each rate has a 95% margin of about {1.96 * np.sqrt(0.05 * 0.95 / options.repeats):.1%}.")
