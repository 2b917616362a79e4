"""The step that determines an experiment's design, and applies it. Every workflow runs it after reading the rows."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial

import numpy as np

from chainlift.causal import design_findings, design_sensitivity
from chainlift.causal.assignment import Assignment, find_imbalanced_unused, infer_assignment, verify_propensities
from chainlift.causal.columns import fit_encoders, read_period_labels, read_time_columns
from chainlift.causal.design_record import Design, DesignRecord, PropensityMethod
from chainlift.causal.design_sensitivity import Ambiguity, EffectComparison
from chainlift.causal.diagnostics.maturity import correct_maturity
from chainlift.causal.diagnostics.missing import apply_missing_value, is_missing_value_ambiguous
from chainlift.causal.diagnostics.outliers import cap_value, check_weights
from chainlift.causal.diagnostics.overlap import build_support
from chainlift.causal.diagnostics.post_treatment import classify_features
from chainlift.causal.diagnostics.sample_ratio import check_sample_ratio
from chainlift.causal.diagnostics.strata import check_row_order, stratify_by_file, stratify_by_time
from chainlift.causal.diagnostics.units import detect_unit, exclude_mixed_ids
from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import Finding
from chainlift.causal.propensity import apply_design_propensity, check_given_propensity, cross_fit_propensity
from chainlift.data.checks import format_list
from chainlift.data.encoder import Encoder
from chainlift.errors import DataError
from chainlift.parallel.context import LOCAL_CONTEXT, ExecutionContext
from chainlift.progress import logger

_MIN_SENSITIVITY = 1.0  # standard errors by which a borderline feature must move an effect to be reported


def determine_design(
    experiment: Experiment,
    seed: int,
    context: ExecutionContext = LOCAL_CONTEXT,
    columns: tuple[str, ...] = (),
    allow_unresolved: bool = False,
) -> Experiment:
    """Determine the units, strata, outcome maturity, column timing, overlap and propensities, and encode the features.

    All rows stay in the experiment; those that the design excludes get weight 0. `columns` names the columns of an
    unnamed array at prediction time.

    Raises:
        DataError: If two interpretations of the data give materially different effects, or if arms do not overlap.
            With `allow_unresolved`, that becomes an `unresolved` finding.
    """
    logger.info("Checking the experiment")
    compare = partial(design_sensitivity.compare_effects, seed=seed, context=context)
    result, ambiguity = _infer_design(experiment, seed, columns, compare)
    if ambiguity is None and is_missing_value_ambiguous(experiment):
        without_missing, comparison = replace(experiment, roles=replace(experiment.roles, missing_value="drop")), None
        if len(experiment.arms) > 1:
            comparison = compare(result, _infer_design(without_missing, seed, columns, compare)[0])
        ambiguity = design_sensitivity.describe_missing_ambiguity(result, comparison)
    if ambiguity and not allow_unresolved:
        raise DataError(ambiguity.message)
    if ambiguity:
        message = f"Every other job will stop on this data. {ambiguity.message}"
        result.design.record.findings.insert(0, Finding("unresolved", message, ambiguity.columns))
        result.design.record.unresolved_effects = ambiguity.effects
    return result


def _infer_design(
    experiment: Experiment, seed: int, columns: tuple[str, ...], compare: Callable[..., EffectComparison]
) -> tuple[Experiment, Ambiguity | None]:
    record = DesignRecord()
    encoder, unused, unit_candidates = fit_encoders(experiment, columns, record)
    times = read_time_columns(experiment, encoder + unused)
    experiment = apply_missing_value(experiment, record)
    unit_columns: list[str] = []
    if has_arms := len(experiment.arms) > 1:
        experiment = exclude_mixed_ids(experiment, record)
        experiment, unit_columns = detect_unit(experiment, unit_candidates, times, record)
        encoder, unused = encoder.drop_features(unit_columns), unused.drop_features(unit_columns)
    experiment = correct_maturity(experiment, times, record)
    if has_arms and experiment.has_constant_propensity:
        periods = times | read_period_labels(experiment, encoder + unused)
        names = [name for name in periods if name not in unit_columns and experiment.roles.time in (None, name)]
        stratified = stratify_by_file(experiment, record)
        stratified = stratify_by_time(stratified, {name: periods[name] for name in names}, record)
        if stratified is not experiment:  # a nominal propensity is then wrong
            experiment = replace(stratified, design=Design())
    resolver = _AssignmentResolver(apply_design_propensity(experiment).encode(encoder), unused, seed, record)

    assignment = resolver.infer_assignment(drop_ambiguous=experiment.roles.design == "randomized")
    alternative = resolver.copy()
    result = resolver.apply_assignment(assignment)
    if not assignment.has_overlap:
        return result, design_sensitivity.describe_no_overlap(result, assignment)
    if experiment.roles.design:
        return result, None
    if assignment.ambiguous:
        alternative.experiment = replace(alternative.experiment, roles=replace(experiment.roles, design="randomized"))
        randomized = alternative.apply_assignment(alternative.infer_assignment(drop_ambiguous=True))
        return result, design_sensitivity.describe_timing_ambiguity(compare(result, randomized), assignment.ambiguous)
    index = assignment.balance.borderline_feature if assignment.balance else None
    if index is not None and (column := result.encoder.names[index]) not in experiment.pre_treatment:
        alternative.drop_columns({column})
        unadjusted = alternative.apply_assignment(alternative.infer_assignment(drop_ambiguous=False))
        if (comparison := compare(result, unadjusted, min_errors=_MIN_SENSITIVITY)).is_material:
            record.assumptions.append(design_sensitivity.describe_sensitivity(comparison, column))
    return result, None


class _AssignmentResolver:
    """Drops post-treatment features until the remaining ones can be read as an assignment mechanism."""

    def __init__(self, experiment: Experiment, unused: Encoder, seed: int, record: DesignRecord) -> None:
        self.experiment, self.unused, self.record = experiment, unused, record
        self.rng = np.random.default_rng([seed, 1])
        self.imbalanced_unused: list[str] = []
        self.timing = classify_features(experiment, self.rng, record)
        self.drop_columns(self.timing.post_treatment)

    def copy(self) -> "_AssignmentResolver":
        other = copy(self)
        other.record, other.rng = deepcopy(self.record), deepcopy(self.rng)
        return other

    def drop_columns(self, names: set[str]) -> None:
        self.unused, encoder = self.unused.drop_features(names), self.experiment.encoder
        if names.intersection(encoder.names):
            self.experiment = self.experiment.encode(encoder.drop_features(names))

    def infer_assignment(self, *, drop_ambiguous: bool) -> Assignment:
        record, rng, is_given = self.record, self.rng, self.experiment.design.given_propensity is not None
        if len(self.experiment.arms) == 1:
            return Assignment()
        record.checks.append("the balance of the features across arms")
        stratified = {name for finding in record.list_findings("strata") for name in finding.columns}
        if not is_given:
            record.checks.append("overlap, in dropped columns too")
            self.imbalanced_unused = find_imbalanced_unused(self.experiment, self.unused.drop_features(stratified), rng)
        while True:
            if is_given:
                assignment = verify_propensities(self.experiment, rng)
            else:
                unused = self.unused.select_features(self.imbalanced_unused)
                assignment = infer_assignment(self.experiment, self.timing.rule_columns, unused, stratified, rng)
            if not (dropped := {*assignment.post_treatment, *assignment.ambiguous * drop_ambiguous}):
                return assignment
            if names := [name for name in self.experiment.encoder.names if name in dropped]:
                reason = "--design is randomized" if drop_ambiguous else "the arms have their intended sizes"
                message = f"Left out {format_list(names)} as recorded after the offer: arms differ there, and {reason}."
                record.add_finding("leak", message, *names)
            self.drop_columns(dropped)

    def apply_assignment(self, assignment: Assignment) -> Experiment:
        """Return the experiment with its final strata, propensities and design."""
        experiment, record = self.experiment, self.record
        roles, balance, given = experiment.roles, assignment.balance, experiment.design.given_propensity
        is_observational = roles.design == "observational" and not assignment.regions
        if assignment.regions:
            experiment = apply_design_propensity(experiment.replace_dataset(stratum=assignment.stratum))
        min_propensity = experiment.design.min_propensity
        method: PropensityMethod = "given"
        if given is not None:
            record.findings += check_given_propensity(experiment)
        elif balance is None or not assignment.has_overlap or (balance.is_balanced and not is_observational):
            method = "strata" if roles.strata or experiment.dataset.stratum.any() else "shares"
        else:
            logger.info("Fitting the propensity model")
            method, (received, trimmed) = "model", cross_fit_propensity(experiment.dataset, min_propensity, self.rng)
            experiment = experiment.replace_dataset(propensity=received, has_design_propensity=bool(roles.strata))
            record.findings[:0] = trimmed
            if not balance.is_balanced:
                record.findings.insert(0, design_findings.describe_imbalance(balance, assignment.imbalanced))

        possible, has_arms = min_propensity > 0, len(experiment.arms) > 1
        offerable = possible & design_findings.find_offerable_arms(experiment, assignment.allowed, record)
        design_findings.report_unadjusted(self.imbalanced_unused, assignment, record)
        design_findings.report_overlap(experiment, possible, assignment, record)
        if assignment.allowed is not None:
            min_propensity = min_propensity * assignment.allowed
        if has_arms:
            check_sample_ratio(experiment, method == "shares", record)
            if method == "shares":
                check_row_order(experiment, record)
        check_weights(experiment, record)
        experiment = cap_value(experiment, record)
        design_findings.report_design(experiment, method, record)
        if record.list_findings("strata") and not possible.all():
            experiment = experiment.replace_dataset(time=None)  # the latest rows may lack an arm, so are no holdout
        regions = (*assignment.regions, *self.timing.structural_zeros)
        support = build_support(experiment, offerable, regions) if has_arms else None
        design = Design(given, method, min_propensity, balance.p_value if balance else None, support, record)
        return replace(experiment, design=design)
