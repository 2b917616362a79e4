"""An experiment: a table, the roles of its columns, its design, and its rows as a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from chainlift.causal.design_record import Design
from chainlift.config.options import Roles
from chainlift.data.arms import read_arms
from chainlift.data.checks import find_columns, read_finite_numbers, read_unit_codes, split_column_names, validate_rows
from chainlift.data.dataset import MAX_STAGES, Dataset, compute_stratum_codes, encode_table
from chainlift.data.encoder import Encoder
from chainlift.data.keys import are_ids_unique
from chainlift.data.stages import Condition, read_reached_stages
from chainlift.data.window import truncate_funnel
from chainlift.errors import DataError
from chainlift.io.strings import find_matching_labels
from chainlift.io.table import Table


@dataclass(frozen=True)
class Experiment:
    """`read_experiment` reads one, and `determine_design` completes its design, features and propensities."""

    table: Table
    roles: Roles  # with each column spelled as in the table
    features: tuple[str, ...]  # the columns that a model may learn from, before the design step
    pre_treatment: frozenset[str]  # those that the user declared to be known before the offer
    arms: tuple[str, ...]  # control first
    repeated_id_count: int  # the number of rows whose id an earlier row has
    dataset: Dataset  # one row for each row of the table; its weights have mean 1
    design: Design
    encoder: Encoder = field(default_factory=lambda: Encoder((), (), ()))

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def stages(self) -> tuple[str, ...]:
        return self.roles.funnel

    @property
    def has_constant_propensity(self) -> bool:
        """Whether no propensity is given, or only one value for each arm."""
        if (propensity := self.design.given_propensity) is None:
            return True
        by_arm = np.empty((len(self.arms), *propensity.shape[1:]))
        by_arm[self.dataset.arm] = propensity
        return bool((by_arm[self.dataset.arm] == propensity).all())

    @cached_property
    def offerable(self) -> np.ndarray:
        """Whether a plan may give each row each arm, (rows, arms). Its period or file need not have had that arm."""
        design, shape = self.design, self.design.min_propensity.shape
        offerable = design.min_propensity > 0 if design.propensity_method == "given" else np.broadcast_to(True, shape)
        return offerable & design.support.compute_allowed(self.table) if design.support else offerable

    def find_customers(self) -> np.ndarray | None:
        """Return each row's customer as a code from 0: by the id, or else by the declared cluster."""
        if self.roles.id is None:
            return self.dataset.unit if self.roles.cluster else None
        return read_unit_codes(self.table, self.roles.id) if self.repeated_id_count else np.arange(len(self))

    def sample_rows(self, max_rows: int) -> np.ndarray:
        """Return the sorted indices of up to `max_rows` random rows, less those of weight 0."""
        if len(self) <= max_rows:
            return np.flatnonzero(self.dataset.weight > 0)
        rows = np.sort(np.random.default_rng(0).choice(len(self), max_rows, replace=False, shuffle=False))
        return rows[self.dataset.weight[rows] > 0]

    def replace_dataset(self, **changes: Any) -> "Experiment":
        return replace(self, dataset=replace(self.dataset, **changes))

    def encode(self, encoder: Encoder) -> "Experiment":
        """Return a copy whose dataset has the features of `encoder`."""
        store = encode_table(encoder, self.table)
        return replace(self.replace_dataset(store=store, cardinalities=encoder.cardinalities), encoder=encoder)

    def encode_rows(self, encoder: Encoder, rows: np.ndarray) -> Dataset:
        """Return a dataset of only `rows`, with the features of `encoder`, for checks without propensity or value."""
        dataset = self.dataset.extract(rows, encode_table(encoder, self.table.take(rows)))
        has_strata = bool(dataset.stratum.any())
        return replace(dataset, cardinalities=encoder.cardinalities, value=None, has_design_propensity=has_strata)

    def reweight(self, factor: np.ndarray) -> "Experiment":
        """Return a copy with each row's weight multiplied by `factor`. An excluded row stays, with weight 0."""
        weight = self.dataset.weight * factor
        totals = np.bincount(self.dataset.arm, weight)
        if not (totals[0] and totals[len(totals) > 1 :].any()):
            raise DataError(
                f"No usable rows of {self.arms[int(totals.argmin())]!r} remain once those with an immature or missing "
                "outcome, or with several arms, are left out. Extract the data later, or check --window, "
                "--missing-value and --id."
            )
        return self.replace_dataset(weight=weight / weight.mean())


def read_experiment(table: Table, roles: Roles, arms: Sequence[str] = ()) -> Experiment:
    """Read and validate the columns that `roles` names. Given `arms`, the table must hold exactly those."""
    if not len(table):
        raise DataError("The data has 0 rows. Check that the file holds the experiment under its header.")
    roles = _resolve_columns(table, roles)
    stages = _parse_stages(table, roles)
    guardrails = [Condition.parse(text, table, "--guardrail") for text in split_column_names(table, roles.guardrail)]
    arm, labels = read_arms(table, roles, arms)
    arm = arm.astype(np.int16)
    reached = read_reached_stages(table, stages, roles.fill_earlier)

    repeat_count = 0
    if roles.id and not are_ids_unique(table, roles.id):
        repeat_count = len(table) - 1 - int(read_unit_codes(table, roles.id).max())
    roles = replace(
        roles,
        control=labels[0] if roles.treatment else None,
        funnel=tuple(map(str, stages)),
        guardrail=tuple(map(str, guardrails)),
        cluster=roles.cluster or (roles.id if repeat_count else None),
    )
    value, is_value_missing = _read_value(table, roles, reached[:, -1], stages[-1]) if roles.value else (None, None)
    if roles.window:
        reached &= truncate_funnel(table, roles.funnel, roles.time, roles.window)
        value = None if value is None else value * reached[:, -1]
    guardrail_columns = [
        guardrail.evaluate(table) if guardrail.comparison else read_finite_numbers(table, guardrail.column)
        for guardrail in guardrails
    ]
    dataset = Dataset(
        store=np.empty((len(table), 0), np.float32),
        cardinalities=(),
        arm_count=len(labels),
        rows=np.arange(len(table), dtype=np.int32 if len(table) < 2**31 else np.int64),
        arm=arm,
        reached=reached,
        weight=_read_weight(table, roles.weight, arm, labels) if roles.weight else np.broadcast_to(1.0, len(table)),
        propensity=np.broadcast_to(1.0, len(table)),
        unit=read_unit_codes(table, roles.cluster) if roles.cluster else None,
        stratum=compute_stratum_codes(table, roles.strata),
        time=read_finite_numbers(table, roles.time) if roles.time else None,
        value=value,
        is_value_missing=is_value_missing,
        guardrails=tuple(np.asarray(column, np.float64) for column in guardrail_columns),
    )
    reserved = {*list_role_columns(roles), *roles.drop, *(outcome.column for outcome in (*stages, *guardrails))}
    features = tuple(name for name in dict.fromkeys(roles.features or table.names) if name not in reserved)
    design = Design(_read_propensity(table, roles.propensity, arm, labels) if roles.propensity else None)
    return Experiment(table, roles, features, frozenset(roles.features), labels, repeat_count, dataset, design)


def _resolve_columns(table: Table, roles: Roles) -> Roles:
    resolved: dict = {}
    for role in ("treatment", "value", "id", "cluster", "time", "weight"):
        if (name := getattr(roles, role)) is not None:
            resolved[role] = table.find_column(name, f"--{role}")
    for role in ("features", "drop", "strata", "propensity", "categorical"):
        resolved[role] = find_columns(table, getattr(roles, role), f"--{role}")
    return replace(roles, **resolved)


def _parse_stages(table: Table, roles: Roles) -> list[Condition]:
    stages = [Condition.parse(text, table, "--funnel") for text in split_column_names(table, roles.funnel)]
    if len(stages) > MAX_STAGES:
        raise DataError(f"--funnel has {len(stages):,} stages, and the limit is {MAX_STAGES}. Keep the main ones.")
    if stages:
        return stages
    if roles.value is None:
        raise DataError("No outcome is named. Pass --funnel with the stages in order, such as click,order, or --value.")
    has_refunds = (table.get_numbers(roles.value) < 0).any()
    return [Condition(roles.value, "!=" if has_refunds else ">", "0")]


def list_role_columns(roles: Roles) -> list[str | None]:
    """Return the columns whose role keeps them from being features, except the stages and guardrails."""
    return [roles.treatment, roles.value, roles.id, roles.cluster, roles.time, roles.weight, *roles.propensity]


def _read_value(
    table: Table, roles: Roles, converted: np.ndarray, last_stage: Condition
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the value with 0 where it is empty, and a mask of the empty values that no other column shows to be 0."""
    column, stage = str(roles.value), str(last_stage)
    value = table.get_numbers(column).astype(np.float64)
    is_empty = np.isnan(value)
    missing = is_empty & (converted | (last_stage.column == column and last_stage.comparison != ":present"))
    value[is_empty if roles.missing_value else is_empty & ~converted] = 0
    rule = f"must hold a number wherever {stage!r} is reached"
    validate_rows(table, column, ~np.isfinite(value), rule, "Fill those in, or pass --missing-value zero.")
    rule = f"must be 0 or empty where {stage!r} is not reached"
    remedy = f"To count that money too, leave out --funnel, so that the one stage is {column!r} not being 0."
    validate_rows(table, column, (value != 0) & ~converted, rule, remedy)
    return value, missing if missing.any() else None


def _read_weight(table: Table, column: str, arm: np.ndarray, arms: Sequence[str]) -> np.ndarray:
    weight = read_finite_numbers(table, column)
    validate_rows(table, column, weight < 0, "must hold weights of 0 or more", "Correct or remove those rows.")
    validate_rows(table, column, weight > 1e100, "must hold weights up to 1e100", "Scale them down; only ratios count.")
    totals = np.bincount(arm, weight)
    if not totals.all():
        empty_arm = arms[int(totals.argmin())]
        raise DataError(f"Column {column!r} gives every row of {empty_arm!r} weight 0. Make one of them positive.")
    return weight / weight.mean()


def _read_propensity(table: Table, columns: Sequence[str], arm: np.ndarray, arms: Sequence[str]) -> np.ndarray:
    if len(columns) not in (1, len(arms)):
        raise DataError(f"--propensity takes one column, or one for each of the {len(arms)} arms, not {len(columns)}.")
    matches = [find_matching_labels(label, columns) for label in arms]
    if sorted(matches) == [[index] for index in range(len(columns))]:
        columns = [columns[index] for (index,) in matches]
    propensity = np.column_stack([read_finite_numbers(table, column) for column in columns])
    for index, (column, probability) in enumerate(zip(columns, propensity.T, strict=True)):
        impossible = (probability == 0) & ((arm == index) | (len(columns) == 1))
        rule = "must hold probabilities up to 1, and above 0 for the arm that a row received"
        validate_rows(table, column, (probability < 0) | (probability > 1) | impossible, rule, "Write 25% as 0.25.")
    if len(columns) == 1:
        return propensity[:, 0]
    rule = "must add up to 1 with the other propensity columns"
    validate_rows(table, columns[0], abs(propensity.sum(axis=1) - 1) > 0.02, rule, "Give one column for each arm.")
    return propensity
