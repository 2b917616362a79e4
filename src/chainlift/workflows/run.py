"""The full workflow: audit, evaluate a model out of fold, refit it on all rows, and plan."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.models.base import FunnelModel
from chainlift.policy.constraints import Constraints
from chainlift.policy.policy_value import PolicyValue
from chainlift.policy.reasons import check_reason_count
from chainlift.policy.repeated_ids import detect_repeats
from chainlift.policy.spend_matching import Frontier
from chainlift.progress import logger
from chainlift.results.run import FunnelRun, Run
from chainlift.results.send_list import SendList
from chainlift.stats.potential_outcomes import select_arm
from chainlift.workflows.cross_validation import cross_predict, split_rows
from chainlift.workflows.fit import refit_model
from chainlift.workflows.funnel_evaluation import cross_validate_funnel
from chainlift.workflows.plan import build_list_constraints, build_send_list, predict_customers, select_id_columns
from chainlift.workflows.plan_evaluation import build_evaluator, estimate_arm_gains, evaluate_selection
from chainlift.workflows.plan_selection import select_plan
from chainlift.workflows.preparation import Config, prepare_analysis
from chainlift.workflows.segments import read_segments


def run_workflow(
    data: Any, model: FunnelModel, customers: Any, segment: tuple[str, ...], reason_count: int, config: Config
) -> Run | FunnelRun:
    check_reason_count(reason_count)
    analysis = prepare_analysis(data, config)
    if config.roles.treatment is None:
        analysis.validate_options(customers=customers, segment=segment or None, reasons=reason_count or None)
        return FunnelRun(cross_validate_funnel(analysis, model), refit_model(analysis, model))
    experiment, in_sample = analysis.experiment, customers is None
    # The options and the customers are validated before the long fits.
    table, repeats = experiment.table if in_sample else config.read_table(customers), detect_repeats(experiment)
    list_constraints = analysis.build_constraints(repeats=repeats)
    constraints, segments = list_constraints[analysis.rows], read_segments(analysis, segment)
    if in_sample:
        select_id_columns(table.take(slice(1)), list_constraints)
    else:
        experiment.encoder.encode(table.take(slice(1000)))
        config = replace(config, roles=experiment.roles)
        list_constraints = build_list_constraints(table, experiment.arms, config, experiment.design.support, repeats)

    held_out = cross_predict(analysis, model, split_rows(analysis, constraints.unit))
    model = refit_model(analysis, model, held_out)
    logger.info("Planning for %s customers", f"{len(table):,}")
    predictions = predict_customers(table, model.fitted, list_constraints, check_drift=not in_sample)
    frontier = Frontier(build_evaluator(analysis, held_out, constraints, list_constraints.count_customers()))
    selection = select_plan(predictions, list_constraints, frontier, estimate_arm_gains(analysis, constraints))
    evaluation, plan = evaluate_selection(analysis, held_out, constraints, selection, segments), selection.plan
    del analysis, held_out, frontier, selection  # on millions of rows, the send list would otherwise raise peak memory

    send_list = build_send_list(table, list_constraints, predictions, plan, reason_count)
    if evaluation.predicted_spend is not None:
        send_list = _rescale_spend(send_list, list_constraints, list_constraints.resolve(plan.arm), evaluation.plan)
    if evaluation.matched_fraction:
        send_list = replace(send_list, realised_spend=evaluation.plan.realised_spend)
    if in_sample:
        without_gains = _replace_column(send_list.table, "expected_gain", pa.nulls(len(table), pa.float64()))
        send_list = replace(send_list, table=without_gains, expected_gain=np.nan, in_sample=True)
    return Run(evaluation, model, send_list)


def _rescale_spend(send_list: SendList, constraints: Constraints, arm: np.ndarray, measured: PolicyValue) -> SendList:
    """Scale each row's expected redemption cost, so that the list sums to the `measured` spend."""
    sending = select_arm(np.broadcast_to(constraints.cost_model.sending, constraints.allowed.shape), arm)
    redemption = send_list.table["expected_cost"].to_numpy() - sending
    cost = sending + redemption * (max(measured.spend.value - sending.sum(), 0) / (redemption.sum() or 1))
    table = _replace_column(send_list.table, "expected_cost", pa.array(cost))
    return replace(send_list, table=table, expected_spend=float(cost.sum()))


def _replace_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)
