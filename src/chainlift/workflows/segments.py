"""Each arm's effects, and the plan's gain, in the groups of rows that `--segment` names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from chainlift.causal.diagnostics.post_treatment import check_pre_treatment_columns
from chainlift.causal.effects import estimate_effects, list_outcome_names
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.data.bins import Bins, group_rows
from chainlift.data.checks import find_columns
from chainlift.data.stages import Condition
from chainlift.errors import DataError
from chainlift.policy.evaluator import PolicyEvaluator
from chainlift.results.segments import SegmentResult
from chainlift.stats.estimates import UNKNOWN
from chainlift.workflows.preparation import Analysis

_MAX_IMBALANCE = 5.0  # standard errors, of a group's weighted size in an arm minus that in control
_REMEDY = "Effects within its groups would be biased, so pass --segment a column from before the offer."


def read_segments(analysis: Analysis, names: tuple[str, ...]) -> list[Bins]:
    """Return the groups of the evaluated rows. Raise DataError for a column that the arm may have changed."""
    experiment = analysis.experiment
    table, roles, segments = experiment.table, experiment.roles, []
    forbidden = {roles.treatment, *(Condition.parse(text, table, "").column for text in list_outcome_names(experiment))}
    forbidden |= {name for finding in experiment.design.record.list_findings("leak") for name in finding.columns}
    for name in dict.fromkeys(find_columns(table, names, "--segment")):
        if name in forbidden and name not in experiment.encoder.names:
            raise DataError(f"Column {name!r} is the arm, an outcome, or recorded after the offer. {_REMEDY}")
        segments.append(group_rows(table.take(analysis.rows), name))
        if name not in experiment.encoder.names:  # the design step has checked the features
            check_pre_treatment_columns(experiment, [name], analysis.config.seed, _REMEDY)
            _check_balance(analysis, segments[-1])
    return segments


def _check_balance(analysis: Analysis, groups: Bins) -> None:
    dataset, arms = analysis.dataset, analysis.experiment.arms
    for arm in range(1, dataset.arm_count):
        contrast = (1.0 * (dataset.arm == arm) - (dataset.arm == 0)) / dataset.propensity
        for label, rows in _list_groups(groups, np.flatnonzero(analysis.support[:, arm] & (dataset.weight > 0))):
            imbalance = analysis.sample[rows].mean(contrast[rows])
            if abs(imbalance.value) > _MAX_IMBALANCE * imbalance.error and len(rows) >= _MAX_IMBALANCE**2:
                raise DataError(
                    f"The rows where {groups.feature!r} is {label!r} are split unevenly between {arms[0]!r} and "
                    f"{arms[arm]!r}, so the arm changed that column, or depends on it. {_REMEDY} If it is from "
                    "before, make it a feature or one of --strata."
                )


def estimate_segments(
    analysis: Analysis,
    segments: Sequence[Bins],
    held_out_rows: np.ndarray,
    evaluator: PolicyEvaluator,
    policy: np.ndarray,
) -> list[SegmentResult]:
    """The arms' effects need no model, and use all rows. The plan's gain uses the `held_out_rows` of `evaluator`."""
    if not segments:
        return []
    results, dataset, gains = [], analysis.dataset, evaluator.compute_gains(policy)
    featureless = analysis.experiment.replace_dataset(store=np.empty((len(analysis.experiment), 0), np.float32))
    indexes = np.arange(len(analysis.experiment))[analysis.rows]
    sampling_weight = np.broadcast_to(analysis.sampling_weight, len(dataset))
    for groups in segments:
        for label, rows in _list_groups(groups, np.flatnonzero(dataset.weight > 0)):
            effects = estimate_effects(
                EvaluationSet(featureless, indexes[rows], sampling_weight[rows]), analysis.scores[rows]
            )
            has_rows = np.bincount(dataset.arm[rows], minlength=dataset.arm_count) > 1
            is_known = dict(zip(analysis.experiment.arms, has_rows & has_rows[0], strict=True))
            is_member = groups.codes[held_out_rows] == groups.codes[rows[0]]
            results.append(
                SegmentResult(
                    column=groups.feature,
                    label=label,
                    rows=round(sampling_weight[rows].sum()),
                    effects=[effect if is_known[effect.arm] else replace(effect, effect=UNKNOWN) for effect in effects],
                    plan_gain=evaluator.estimate_total(gains * is_member) if has_rows[0] else UNKNOWN,
                )
            )
    return results


def _list_groups(groups: Bins, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    codes = groups.codes[rows]
    return ((groups.labels[code], rows[codes == code]) for code in np.unique(codes))
