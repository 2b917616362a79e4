"""The findings and statements that describe a final design, and the arms that have too little evidence."""

from collections.abc import Sequence

import numpy as np

from chainlift.causal.assignment import Assignment
from chainlift.causal.balance import Balance
from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.causal.feature_regions import list_region_columns
from chainlift.causal.findings import Finding
from chainlift.data.arms import describe_label_merges
from chainlift.data.checks import format_list

_MAX_DETECTABLE_LIFT = 0.5  # the relative lift that an experiment must be able to detect
_POWER_Z_SUM = 2.8  # the minimum detectable effect in standard errors, for 80% power at the 5% level
_MIN_CLUSTERS = 40
_MIN_ARM_ROWS = 10
_SMALL_ARM_ROWS, _SMALL_ARM_EVENTS, _SMALL_ARM_RATIO = 100, 5, 0.1


def describe_imbalance(balance: Balance, columns: Sequence[str]) -> Finding:
    p_value = min(balance.p_value, balance.prognostic_p_value)
    message = (
        f"Arms do not look randomly assigned (p {'below 0.0001' if p_value < 1e-4 else f'{p_value:.4f}'}): they differ "
        f"in {format_list(columns, 6)}. Results are adjusted by a model of who got which arm. If arms were randomised "
        "within groups, pass --strata instead; if such a column was recorded after the offer went out, --drop it."
    )
    return Finding("imbalance", message, tuple(columns))


def find_offerable_arms(experiment: Experiment, allowed: np.ndarray | None, record: DesignRecord) -> np.ndarray:
    """Return whether each arm has enough evidence to be given out, and name those that have not.

    An arm fails with under 10 comparable rows; or if it is under a tenth of the largest arm, and has under 100 rows or
    would have under 5 events at the overall rate. If control fails, no other arm can be compared with it.
    """
    arms, arm = experiment.arms, experiment.dataset.arm
    if len(arms) == 1:
        return np.array([True])
    record.checks.append("arms with too few rows or events")
    is_included = experiment.dataset.weight > 0
    if allowed is not None:
        is_included = is_included & allowed[:, 0] & allowed[np.arange(len(arm)), arm]
    row_counts = np.bincount(arm, is_included, len(arms))
    expected_events = row_counts * np.average(experiment.dataset.reached[:, -1], weights=experiment.dataset.weight)
    is_small = (row_counts < _SMALL_ARM_ROWS) | (expected_events < _SMALL_ARM_EVENTS)
    is_insufficient = (row_counts < _MIN_ARM_ROWS) | (is_small & (row_counts < _SMALL_ARM_RATIO * row_counts.max()))
    for index in np.flatnonzero(is_insufficient):
        consequence = "plans do not give it out" if index else "no arm can be compared with it, and plans give none"
        message = (
            f"{arms[index]!r} has only {row_counts[index]:,.0f} comparable row{'s' * int(row_counts[index] != 1)}. "
            f"That is too little evidence, so {consequence}. Collect more rows, or pass --any-arm."
        )
        record.add_finding("small-arm", message)
    return np.r_[True, ~is_insufficient[1:] & ~is_insufficient[0]]


def report_unadjusted(names: Sequence[str], assignment: Assignment, record: DesignRecord) -> None:
    """State the assumption behind leaving out `names`, which are not features and differ clearly between arms."""
    if names := [name for name in names if name not in list_region_columns(assignment.regions)]:
        record.assumptions.append(
            f"Arms differ clearly in {format_list(names, 6)}, which the features leave out. These figures assume that "
            "the offer caused that. If it was known beforehand and determined the arm, make it a feature or pass it "
            "to --strata."
        )


def report_overlap(experiment: Experiment, possible: np.ndarray, assignment: Assignment, record: DesignRecord) -> None:
    """Report the rows that could not have got an arm: by their stratum, from `possible`, or by a region."""
    if not assignment.has_overlap:
        return
    for index, arm in enumerate(experiment.arms):
        is_unsupported = ~possible[:, index]
        if regions := tuple(region for region in assignment.regions if not region.arms[index]):
            in_region = ~np.asarray(assignment.allowed)[:, index]
            is_unsupported, columns = is_unsupported & ~in_region, list_region_columns(regions)
            where = str(regions[0]) if len(regions) == 1 else f"{format_list(columns)} take certain values"
            message = (
                f"{in_region.sum():,} rows could not receive {arm!r}: those where {where}. They are left out of "
                "comparisons with that arm, and plans give such rows only the arms that they did get."
            )
            statement = f"Comparisons with {arm!r} leave out the {in_region.sum():,} rows where {where}."
            record.add_finding("overlap", message, *columns, correction=statement)
        if count := np.count_nonzero(is_unsupported):
            message = (
                f"{count:,} rows could not have got {arm!r}: no row of their stratum did, or its propensity is 0. "
                "They are left out of comparisons with that arm."
            )
            record.add_finding("overlap", message, *experiment.roles.strata)


def report_design(experiment: Experiment, method: str, record: DesignRecord) -> None:
    """State the propensities' `method` and the unit, and report repeated ids, few units and few events."""
    roles, cluster = experiment.roles, experiment.dataset.unit
    if experiment.repeated_id_count and roles.id:
        message = f"{experiment.repeated_id_count:,} rows repeat an earlier row's {roles.id!r}."
        message += f" Rows that share {roles.cluster!r} count as one unit."
        record.add_finding("repeated-ids", message, roles.id)
    if cluster is not None and (unit_count := int(cluster.max()) + 1) < _MIN_CLUSTERS:
        message = f"There are only {unit_count} independent units, so intervals are wide and approximate."
        record.add_finding("few-clusters", message, *filter(None, [roles.cluster]))
    if roles.treatment is None:
        return
    for message in [] if roles.bands else describe_label_merges(experiment.table, roles.treatment):
        record.add_finding("labels", message, roles.treatment)
    within = f" within {format_list(roles.strata)}" if roles.strata else " within strata"
    assignment = {
        "given": f"Propensities are read from {format_list(roles.propensity)}.",
        "shares": "Arms are taken as randomised, with the same probabilities for every row.",
        "strata": f"Arms are taken as randomised{within}.",
        "model": "Arms are taken as observational, with propensities from a model of the features.",
    }[method]
    unit = f"Rows that share {roles.cluster!r} are one unit." if roles.cluster else "Rows are independent units."
    record.statements[:0] = [assignment] if record.list_findings("clusters") else [assignment, unit]
    if method == "model":
        record.assumptions.append(
            "Arms were not assigned at random, so these figures are adjusted, and hold only if the features record all "
            "that determined the arm."
        )
    _report_few_events(experiment, record)


def _report_few_events(experiment: Experiment, record: DesignRecord) -> None:
    is_included = experiment.dataset.weight > 0
    rows = np.bincount(experiment.dataset.arm, is_included).clip(1)
    # An arm that is tiny beside the others has its own finding, and is uninformative about their precision.
    arms = np.r_[0, 1 + np.flatnonzero(rows[1:] >= min(_SMALL_ARM_ROWS, _SMALL_ARM_RATIO * rows[1:].max()))]
    for stage, reached in zip(experiment.stages, experiment.dataset.reached.T, strict=True):
        events = np.bincount(experiment.dataset.arm, reached & is_included)
        rate = events.sum() / rows.sum()
        detectable = _POWER_Z_SUM * np.sqrt(rate * (1 - rate) * (1 / rows[0] + 1 / rows[arms[1:]].min()))
        if not rate or detectable > _MAX_DETECTABLE_LIFT * rate:
            change = f"only a change of {detectable / rate:.0%} or more in its rate" if rate else "no change"
            message = (
                f"Only {events.sum():,.0f} rows reach {stage!r}, {events[arms].min():,.0f} of them in "
                f"{experiment.arms[arms[events[arms].argmin()]]!r}: {change} would be detected. Collect more rows, "
                "or end the funnel at an earlier stage."
            )
            record.add_finding("few-events", message, stage)
