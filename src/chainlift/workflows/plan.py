"""Assigning an arm to each customer, from a model or external scores, and building the send list."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.causal.findings import Finding
from chainlift.causal.support import Support
from chainlift.config.options import Roles, Scores, override_roles
from chainlift.data.checks import find_columns, format_list, read_finite_numbers, validate_rows
from chainlift.data.label_matching import index_by_label
from chainlift.decide.allocation import Plan
from chainlift.decide.hashed_random import GROUPS, PREDICTION_JITTER
from chainlift.errors import DataError
from chainlift.io.table import Table
from chainlift.policy.constraint_text import describe_constraints
from chainlift.policy.constraints import Constraints, build_constraints
from chainlift.policy.costs import CostModel, Payoffs, update_money
from chainlift.policy.fitted_model import FittedModel
from chainlift.policy.plan_file import build_plan_file
from chainlift.policy.reasons import ReasonFormatter, check_reason_count, name_reason_columns
from chainlift.policy.repeated_ids import Repeats
from chainlift.progress import track_progress
from chainlift.results.send_list import SendList
from chainlift.stats.potential_outcomes import Outcomes, compute_uplift, select_arm
from chainlift.workflows.model_selection import Model, load_model
from chainlift.workflows.preparation import Config

_OUTPUT_COLUMNS = ("arm", "expected_gain", "expected_cost", "propensity", "group")


@dataclass(frozen=True)
class ListPredictions:
    """The predictions for a list of customers, reduced to what its plan needs."""

    expected: Payoffs
    fitted: FittedModel | None
    probability: np.ndarray  # (rows, arms), of the last stage; empty unless a model prices redemptions
    amount: np.ndarray  # like `probability`: the cost of a redemption
    findings: list[Finding] = field(default_factory=list)

    def make_plan(self, constraints: Constraints) -> Plan:
        return constraints.make_plan(self.expected, jitter=PREDICTION_JITTER if self.fitted else 0.0)


def plan_customers(
    model: Model | None, data: Any, id_column: str | None, control: object, reason_count: int, config: Config
) -> SendList:
    external = config.external_scores
    if (model is None) != bool(external.scores):
        raise DataError("A plan needs either a model file or --scores ARM=COL, and not both.")
    check_reason_count(reason_count)
    if reason_count and model is None:
        raise DataError("--reasons needs a model to explain, which --scores lacks. Omit it, or name a model file.")
    table = config.read_table(data)
    if model is None:
        in_value = external.scores_in == "value"
        roles = Roles(funnel=("outcomes",), value="value" if in_value else None, id=id_column)
        constraints = build_list_constraints(table, _list_score_arms(external, control), replace(config, roles=roles))
        uplift = read_scores(table, external, constraints, 1.0 if in_value else None)
        predictions = compute_list_payoffs([(slice(None), uplift)], constraints)
    else:
        fitted = load_model(model).fitted
        table, roles = fitted.to_table(table), override_roles(fitted.roles, Roles(id=id_column))
        money = update_money(fitted.money, config.money, fitted.arms, fitted.stages)
        config = replace(config, roles=roles, money=money)
        constraints = build_list_constraints(table, fitted.arms, config, fitted.support, fitted.get_repeats())
        predictions = predict_customers(table, fitted, constraints)
    return build_send_list(table, constraints, predictions, predictions.make_plan(constraints), reason_count)


def _list_score_arms(external: Scores, control: object) -> tuple[str, ...]:
    """Return the arms that the scores name, where no model or experiment lists them."""
    treated = [str(next(iter(item.candidates))).strip() for item in external.scores]
    if not all(treated):
        given = format_list(external.scores)
        raise DataError(f"--scores must name an arm and a column, as in 'coupon=uplift', but is {given}.")
    return ("control" if control in (None, "") else str(control), *sorted(treated))


def read_scores(table: Table, external: Scores, constraints: Constraints, order_value: float | None) -> Outcomes:
    """Return external uplift as outcomes in which control is 0. `order_value` prices uplift in the last stage."""
    arms, cost_model = constraints.arms, constraints.cost_model
    columns = index_by_label(external.scores, arms, "--scores")
    if invalid := format_list([arm for index, arm in enumerate(arms) if (index in columns) == (index == 0)]):
        raise DataError(f"--scores needs a column for each arm but the control, {arms[0]!r}. Check {invalid}.")
    if cost_model.has_redemption_costs:
        raise DataError("--redemption-cost needs redemption probabilities, which scores lack. Use a model or --cost.")
    if external.scores_in == "value" and order_value is None:
        raise DataError("--scores-in is value, but there is no value column. Pass --value.")
    uplift = np.zeros((len(table), len(arms)))
    for arm, reference in columns.items():
        column = table.find_column(reference.name, "--scores")
        uplift[:, arm] = read_finite_numbers(table, column)
        if external.scores_in == "outcome" and cost_model.in_money and cost_model.has_costs:
            rule = "must hold uplift in the probability of the last stage, from -1 to 1, to be compared with costs"
            validate_rows(table, column, abs(uplift[:, arm]) > 1.5, rule, "If it is in money, pass --scores-in value.")
    funnel = np.zeros((*uplift.shape, len(constraints.roles.funnel)))
    if external.scores_in == "value":
        return Outcomes(funnel, uplift)
    funnel[:, :, -1] = uplift
    return Outcomes(funnel, None if order_value is None else uplift * order_value)


def build_list_constraints(
    table: Table, arms: Sequence[str], config: Config, support: Support | None = None, repeats: Repeats = "mean"
) -> Constraints:
    """Validate a list of customers before any prediction, and return its constraints."""
    if support and not config.limits.any_arm:
        support.check_customers(table)
    roles, allowed = config.roles, support.compute_allowed(table) if support else None
    constraints = build_constraints(table, roles, arms, config.money, config.limits, allowed, config.seed, repeats)
    select_id_columns(table.take(slice(1)), constraints)
    return constraints


def select_id_columns(table: Table, constraints: Constraints) -> dict[str, Any]:
    """Return the send list's leading columns: the id or else the row number, the assignment unit, and `--keep`."""
    roles, limits = constraints.roles, constraints.limits
    if not len(table):
        raise DataError("The list of customers has 0 rows. Check that the file holds them under its header.")
    if roles.id and not table.has_column(roles.id):
        raise DataError(f"The customers lack the id column {roles.id!r}. Add it, or name another with --id.")
    names = [*filter(None, (roles.id, limits.assign_by)), *find_columns(table, limits.keep, "--keep")]
    _check_conflicts(names, _OUTPUT_COLUMNS)
    row_numbers = {} if roles.id else {"row": np.arange(1, len(table) + 1)}
    return row_numbers | {table.find_column(name): table.get_array(name) for name in names}


def _check_conflicts(kept: Iterable[str], outputs: Iterable[str]) -> None:
    if conflicts := set(kept) & set(outputs):
        raise DataError(f"The send list has a column {conflicts.pop()!r} of its own. Rename yours, or do not keep it.")


def predict_customers(
    table: Table, fitted: FittedModel, constraints: Constraints, check_drift: bool = True
) -> ListPredictions:
    drift = fitted.create_drift_monitor()
    chunks = fitted.predict_chunks(table, drift=drift if check_drift else None)
    predictions = compute_list_payoffs(chunks, constraints, fitted)
    drift.warn()
    return replace(predictions, findings=drift.list_findings())


def compute_list_payoffs(
    chunks: Iterable[tuple[slice, Outcomes]], constraints: Constraints, fitted: FittedModel | None = None
) -> ListPredictions:
    """Convert each chunk of rows to payoffs, so that the whole list's outcomes are never in memory at once."""
    (row_count, arm_count), cost_model = constraints.allowed.shape, constraints.cost_model
    has_redemptions = fitted is not None and cost_model.has_redemption_costs
    gain, cost = np.empty((2, row_count, arm_count))
    probability, amount = np.empty((2, row_count * has_redemptions, arm_count), np.float32)
    for rows, outcomes in track_progress("Predicting", chunks, row_count, lambda chunk: len(chunk[1])):
        expected = constraints[rows].compute_payoffs(outcomes)
        gain[rows], cost[rows] = expected.gain, expected.cost
        if has_redemptions:
            probability[rows] = outcomes.funnel[:, :, -1]
            amount[rows] = _compute_redemption_costs(outcomes, cost_model[rows])
    return ListPredictions(Payoffs(gain, cost, gain), fitted, probability, amount)


def build_send_list(
    table: Table, constraints: Constraints, predictions: ListPredictions, plan: Plan, reason_count: int
) -> SendList:
    arms, limits, fitted, arm = constraints.arms, constraints.limits, predictions.fitted, constraints.resolve(plan.arm)
    gain, cost = compute_uplift(predictions.expected.gain, plan.arm), select_arm(predictions.expected.cost, plan.arm)
    margin = 1.96 * _estimate_spend_error(predictions, arm, constraints.cost_model)
    columns = [pa.array(arms).take(arm), gain, cost, np.array(plan.propensity)]
    if limits.holdout or limits.explore:
        columns.append(pa.array(GROUPS).take(plan.group))

    def count_by_arm(weight: np.ndarray | None) -> dict[str, int]:
        return dict(zip(arms, map(round, np.bincount(arm, weight, len(arms)).tolist()), strict=True))

    support, signature = (fitted.support, fitted.compute_signature()) if fitted else (None, None)
    exposure = constraints.cost_model.exposure[:, 0]
    reasons = _explain_offers(table, fitted, arm, reason_count) if fitted and reason_count else {}
    id_columns = select_id_columns(table, constraints)
    _check_conflicts(id_columns, reasons)
    return SendList(
        table=pa.table(id_columns | dict(zip(_OUTPUT_COLUMNS, columns, strict=False)) | reasons),
        objective=constraints.objective,
        constraints=describe_constraints(constraints),
        rows=count_by_arm(None),
        customers=count_by_arm(exposure if len(exposure) > 1 else None),
        expected_gain=float(gain.sum()),
        expected_spend=plan.spend,
        realised_spend=(max(plan.spend - margin, 0.0), plan.spend + margin),
        prices=build_plan_file(plan.prices, table, constraints, support, signature),
        findings=predictions.findings,
    )


def _explain_offers(table: Table, fitted: FittedModel, arm: np.ndarray, count: int) -> dict[str, pa.Array]:
    """Return the reasons for the uplift of each row's `arm`. A row on control has none."""
    formatter, is_treated = ReasonFormatter(fitted, count), arm > 0
    treated, treated_arm = table.take(np.flatnonzero(is_treated)), arm[is_treated]
    chunks = track_progress(
        "Explaining", fitted.encode_chunks(treated, formatter.width), len(treated), lambda chunk: len(chunk[1])
    )
    batches = [formatter.format_reasons(treated.take(rows), features, [treated_arm[rows]]) for rows, features in chunks]
    indexes = pa.array(is_treated.cumsum() - 1, mask=~is_treated)
    columns = (pa.chunked_array([batch[rank] for batch in batches], pa.string()).take(indexes) for rank in range(count))
    return dict(zip(name_reason_columns(count), columns, strict=True))


def _compute_redemption_costs(outcomes: Outcomes, cost_model: CostModel) -> np.ndarray:
    """Return each row's cost under each arm if it reached the last stage, excluding the sending cost."""
    value = None if outcomes.value is None else outcomes.value / outcomes.funnel[:, :, -1].clip(1e-12)
    return cost_model.compute_payoffs(Outcomes(np.ones_like(outcomes.funnel), value)).cost - cost_model.sending


def _estimate_spend_error(predictions: ListPredictions, arm: np.ndarray, cost_model: CostModel) -> float:
    """Combine the sampling variance of redemptions, the estimation variance of their rates, and calibration error."""
    if not ((fitted := predictions.fitted) and cost_model.has_redemption_costs):
        return 0.0
    probability = select_arm(predictions.probability, arm).astype(np.float64)
    amount = select_arm(predictions.amount, arm)
    second_moment = probability * (amount**2 + cost_model.percent[arm] ** 2 * fitted.value_variance)
    sampling_variance = float((second_moment - (probability * amount) ** 2).sum())
    # An arm's rate among the rows assigned to it is estimated from the experiment's events among similar rows.
    redemptions = np.bincount(arm, probability, len(fitted.arms))
    events = np.maximum(fitted.event_counts * redemptions / predictions.probability.sum(axis=0, dtype=np.float64), 1)
    rate_variance = np.bincount(arm, second_moment, len(fitted.arms)) @ (redemptions / events)
    return float(np.sqrt(sampling_variance + rate_variance + (fitted.calibration_error * probability @ amount) ** 2))
