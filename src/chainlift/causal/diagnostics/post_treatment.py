"""Deciding which features were recorded after the offer, from the values at which an arm or outcome never varies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.diagnostics.leakage import Leak, find_leaks
from chainlift.causal.diagnostics.sample_ratio import infer_origin
from chainlift.causal.experiment import Experiment
from chainlift.causal.feature_regions import Predicate, Region
from chainlift.causal.findings import MIN_SURPRISAL
from chainlift.data.checks import format_list
from chainlift.data.dataset import Dataset
from chainlift.data.encoder import Encoder, fit_encoder
from chainlift.errors import DataError
from chainlift.io.table import Table

_REMEDY = "If it was recorded after the offer went out, drop it."
_CONSTANT_FRACTION = 0.95
_SAMPLE_ROWS, _MAX_SCREENED_ROWS = 100_000, 1_000_000


@dataclass
class FeatureTiming:
    post_treatment: set[str] = field(default_factory=set)  # to leave out
    rule_columns: set[str] = field(default_factory=set)  # kept, although some of their values rule out an arm
    structural_zeros: list[Region] = field(default_factory=list)


def classify_features(experiment: Experiment, rng: np.random.Generator, record: DesignRecord) -> FeatureTiming:
    """Classify the features that fix an arm or an outcome."""
    rows = experiment.sample_rows(_MAX_SCREENED_ROWS if experiment.dataset.unit is None else len(experiment))
    dataset, min_propensity = experiment.dataset[rows], experiment.design.min_propensity[rows]
    record.checks.append("features that reveal the arm or an outcome")
    roles, timing, arm_descriptors = experiment.roles, FeatureTiming(), []
    for name in find_running_totals(experiment, experiment.encoder):
        if name not in experiment.pre_treatment:
            timing.post_treatment.add(name)
            message = f"Left out {name!r}, which includes {roles.value!r}: it is never lower, and rises with slope 1."
            record.add_finding("leak", message, name)
    for leak in find_leaks(dataset, min_propensity, rng):
        name, reveals_arm = experiment.encoder.features[leak.feature].name, leak.target < len(experiment.arms)
        if name in roles.strata or name in timing.post_treatment:
            continue
        target, evidence = "the arm" if reveals_arm else "an outcome", describe_leak(experiment, name, leak)
        is_copy = leak.is_copy or leak.fixes_both or _is_value(experiment, name)
        if leak.is_structural_zero and not is_copy:
            timing.structural_zeros.append(_keep_structural_zero(experiment, leak, evidence, record))
        elif reveals_arm and not is_copy and _may_be_rule(experiment, dataset, leak.feature, name):
            timing.rule_columns.add(name)
        elif not is_copy and (leak.is_inconclusive or name in experiment.pre_treatment):
            record.add_finding("leak", f"Kept {name!r}, but it may reveal {target}: {evidence}. {_REMEDY}", name)
        else:
            timing.post_treatment.add(name)
            arm_descriptors += [name] * (reveals_arm and not is_copy)
            record.add_finding("leak", f"Left out {name!r}, which reveals {target}: {evidence}.", name)
    if arm_descriptors:
        message = (
            f"Some values of {format_list(arm_descriptors)} rule out an arm, and are taken to result from the offer. "
            "If such a column was known beforehand and decided who got which arm, pass it to --strata."
        )
        record.add_finding("overlap", message, *arm_descriptors)
    return timing


def find_running_totals(experiment: Experiment, encoder: Encoder) -> Iterator[str]:
    """Yield the numbers that include the row's own value, as a lifetime total extracted after the campaign does."""
    if experiment.dataset.value is None:
        return
    rows = experiment.sample_rows(_SAMPLE_ROWS // 5)
    table, value = experiment.table.take(rows), experiment.dataset.value[rows]
    is_positive, centered = value > 0, value - value.mean()
    if is_positive.sum() < MIN_SURPRISAL or not centered.any():
        return
    for number in encoder.numbers:
        if number.kind != "number" or not number.high >= value.max() * 0.999:
            continue
        column = np.nan_to_num(table.get_numbers(number.name, number.kind))
        if (column < 0.999 * value)[is_positive].any() or np.array_equal(column, value):
            continue
        # How unlikely it is that no value exceeds its own row's number, if the two were unrelated.
        above = 1 - np.searchsorted(np.sort(column), 0.999 * value[is_positive]) / len(column)
        slope = centered @ column / (centered @ centered)
        slope_error = (column - slope * value).std() / np.sqrt(centered @ centered)
        has_unit_slope = 1 - 3 * slope_error - 0.02 < slope < 1.25 + 3 * slope_error < 2
        if has_unit_slope and -np.log(above.clip(1e-9)).sum() > MIN_SURPRISAL:
            yield number.name


def infer_constant_origin(experiment: Experiment, table: Table, dataset: Dataset, index: int, name: str) -> str | None:
    """Return `infer_origin` for a column that has one value in nearly all of control; None for any other column.

    Such a column usually describes the offer or a response to it, as a discount or an open does. `dataset.rows`
    indexes `table`.
    """
    dataset = dataset[:: len(dataset) // _SAMPLE_ROWS + 1]
    column = np.nan_to_num(dataset.load_features()[:, index], nan=np.inf)
    values, counts = np.unique(column[dataset.arm == 0], return_counts=True)
    if not len(counts) or counts.max() < _CONSTANT_FRACTION * counts.sum():
        return None
    is_constant = column == values[counts.argmax()]
    if not table.take([dataset.rows[is_constant.argmax()]]).is_present(name)[0]:
        return "response"
    if experiment.roles.design == "observational":
        return "unknown"
    if dataset.has_design_propensity:  # strata leave no single split to test
        return "response"
    return infer_origin(experiment, dataset, is_constant)


def _may_be_rule(experiment: Experiment, dataset: Dataset, index: int, name: str) -> bool:
    """Return whether a column that rules out an arm may have been used to assign it."""
    if name in experiment.pre_treatment:
        return True
    if experiment.roles.bands or experiment.design.given_propensity is not None:
        return False  # it is another form of the dose, or there is no mechanism to infer
    return infer_constant_origin(experiment, experiment.table, dataset, index, name) != "response"


def _keep_structural_zero(experiment: Experiment, leak: Leak, evidence: str, record: DesignRecord) -> Region:
    feature, row = experiment.encoder.features[leak.feature], experiment.table.take([leak.row])
    value: float | str | None = None
    if feature.kind == "category":
        value = next(iter(row.get_labels(feature.name)[1]), None)
    elif not np.isnan(number := float(row.get_numbers(feature.name, feature.kind)[0])):
        value = number
    predicate = Predicate(feature.name, feature.kind, "equals", value, leak.negated)
    message = f"Kept {feature.name!r}, which is balanced across arms: {evidence}. {_REMEDY}"
    record.add_finding("structural-zero", message, feature.name)
    record.assumptions.append(
        f"These figures assume that {feature.name!r} is known before the offer: no row converts where {predicate}. "
        "If it is recorded later, pass it to --drop."
    )
    # Rows that still reach an earlier stage may be worth an offer for that, so the model decides about them.
    has_no_events = not experiment.dataset.reached[predicate.evaluate(experiment.table), 0].any()
    arms = tuple(arm == 0 or not has_no_events for arm in range(len(experiment.arms)))
    return Region((predicate,), arms, is_structural_zero=True)


def describe_leak(experiment: Experiment, column: str, leak: Leak) -> str:
    name = (*experiment.arms, *experiment.stages)[leak.target]
    action = f"got {name!r}" if leak.target < len(experiment.arms) else f"reached {name!r}"
    is_present = experiment.table.take([leak.row]).is_present(column)[0]
    text = repr(str(experiment.table.get_value(column, leak.row))) if is_present else "empty"
    condition = f"is {'not ' * leak.negated}{text}"
    return {
        "never": f"of the {leak.count:,} rows where it {condition}, none {action}",
        "always": f"of the {leak.count:,} rows where it {condition}, all {action}",
        "threshold": f"one threshold on it shows exactly which rows {action}",
        "nearly": f"it shows for {leak.count:,} rows, nearly all, whether they {action}",
    }[leak.kind]


def _is_value(experiment: Experiment, name: str) -> bool:
    table, value = experiment.table, experiment.dataset.value
    if value is None or name in experiment.roles.categorical or table.get_type(name) != "number":
        return False
    return np.array_equal(np.nan_to_num(table.get_numbers(name)), value)


def check_pre_treatment_columns(experiment: Experiment, columns: Sequence[str], seed: int, remedy: str) -> None:
    """Raise DataError if one of `columns` reveals the arm or an outcome."""
    encoder = fit_encoder(experiment.table, columns, ())[0]
    for column in find_running_totals(experiment, encoder):
        raise DataError(
            f"Column {column!r} must be known before an arm is chosen, but it includes {experiment.roles.value!r}. "
            "Subtract that, or use its value from before the offer."
        )
    if not encoder.features:
        return
    dataset, rng = experiment.encode(encoder).dataset, np.random.default_rng(seed)
    for leak in find_leaks(dataset, experiment.design.min_propensity, rng):
        if not leak.is_structural_zero:
            column = encoder.features[leak.feature].name
            evidence = describe_leak(experiment, column, leak)
            raise DataError(f"Column {column!r} must be known before an arm is chosen, but {evidence}. {remedy}")
