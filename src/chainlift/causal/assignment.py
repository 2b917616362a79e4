"""How arms were assigned, given the strata: at random, by a rule in some regions, or by the features throughout."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chainlift.causal.balance import Balance, check_balance
from chainlift.causal.diagnostics.leakage import find_leaks
from chainlift.causal.diagnostics.overlap import estimate_overlap, find_regions
from chainlift.causal.diagnostics.post_treatment import infer_constant_origin
from chainlift.causal.diagnostics.sample_ratio import infer_origin
from chainlift.causal.experiment import Experiment
from chainlift.causal.feature_regions import Region, compute_allowed_arms, list_region_columns
from chainlift.causal.propensity import check_given_propensity
from chainlift.data.dataset import cross_codes
from chainlift.data.encoder import Encoder

_SAMPLE_ROWS, _BALANCE_ROWS = 60_000, 1_000_000
_MAX_RULE_COLUMNS = 12
_MIN_WIDE_FRACTION = 0.3  # of the rows, from which regions are no longer just the tails of a post-treatment column
_NEGLIGIBLE_FRACTION = 0.03  # too few rows to move the split, which is then uninformative about them
_MIN_OVERLAP = 0.05
_MIN_MODELLED_OVERLAP = 0.12
_MIN_RANDOMIZED_ROWS = 500


@dataclass(frozen=True)
class Assignment:
    balance: Balance | None = None  # of the features, within `stratum`; None where there is nothing to test
    imbalanced: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    allowed: np.ndarray | None = None  # (rows, arms); None without regions
    stratum: np.ndarray | None = None  # the experiment's strata, crossed with the sets of arms that the regions allow
    post_treatment: tuple[str, ...] = ()  # columns that the arms' sizes show to result from the offer
    ambiguous: tuple[str, ...] = ()  # columns that either determined the arm or result from it
    has_overlap: bool = True


def find_imbalanced_unused(experiment: Experiment, unused: Encoder, rng: np.random.Generator) -> list[str]:
    """Return the columns of `unused` that differ clearly between arms, except those known to be post-treatment."""
    if not unused.features or experiment.roles.bands:
        return []
    rows = experiment.sample_rows(_SAMPLE_ROWS)
    dataset = experiment.encode_rows(unused, rows)
    if not (balance := check_balance(dataset, rng)).is_clearly_imbalanced:
        return []
    leaks = find_leaks(dataset, experiment.design.min_propensity[rows], rng)
    conclusive_leaks = [leak for leak in leaks if not (leak.is_inconclusive or leak.is_structural_zero)]
    post_treatment = {leak.feature for leak in conclusive_leaks if leak.target >= dataset.arm_count}
    post_treatment |= {leak.feature for leak in leaks if leak.is_copy}
    names = {index: unused.features[index].name for index in balance.features if index not in post_treatment}
    infer = partial(infer_constant_origin, experiment, experiment.table.take(rows), dataset)
    return [name for index, name in names.items() if infer(index, name) in (None, "rule")]


def infer_assignment(
    experiment: Experiment, rule_columns: set[str], unused: Encoder, stratified: set[str], rng: np.random.Generator
) -> Assignment:
    """Test the balance of the features, except those in `stratified`, and explain any clear imbalance.

    `rule_columns` are features that rule out an arm, and `unused` encodes imbalanced columns that are not features.
    """
    dataset = experiment.dataset
    balance, imbalanced = _test_balance(experiment, stratified, rng)
    assignment = Assignment(balance, imbalanced)
    candidates = rule_columns | set(imbalanced[:_MAX_RULE_COLUMNS] * balance.is_clearly_imbalanced)
    features = experiment.encoder.select_features(candidates)
    for columns in [features + unused, features] if unused.features else [features]:
        if not (regions := find_regions(experiment, columns.features)):
            continue
        allowed = compute_allowed_arms(regions, experiment.table, dataset.arm_count)
        packed = np.packbits(allowed, axis=1)
        pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
        overlaps = allowed[:, 0] & allowed[:, 1:].any(axis=1) & (dataset.weight > 0)
        fraction = overlaps.sum() / np.count_nonzero(dataset.weight)
        stratum = cross_codes(dataset.stratum, pattern)
        restricted = experiment.replace_dataset(stratum=stratum, weight=dataset.weight * (allowed.sum(axis=1) > 1))
        rows = restricted.sample_rows(_SAMPLE_ROWS)
        inside = check_balance(restricted.encode_rows(columns, rows), rng) if len(rows) else None
        is_random_inside = inside is not None and not inside.is_clearly_imbalanced
        is_wide = fraction < 1 - _MIN_WIDE_FRACTION
        has_overlap = fraction >= _MIN_OVERLAP and (
            not is_wide
            or (is_random_inside and overlaps.sum() >= _MIN_RANDOMIZED_ROWS)
            or estimate_overlap(experiment, columns, rng) >= _MIN_MODELLED_OVERLAP
        )
        if columns is not features and not is_random_inside and (has_overlap or not is_wide):
            continue  # the tails of a dropped column that the offer shifts are no rule
        if has_overlap:
            balance, imbalanced = _test_balance(restricted, stratified, rng)
        assignment = Assignment(balance, imbalanced, regions, allowed, stratum, has_overlap=has_overlap)
        assignment = _classify_regions(experiment, assignment, overlaps, is_random_inside)
        break
    declared = {*experiment.pre_treatment, *experiment.roles.strata}
    undeclared = [name for name in imbalanced if balance.is_clearly_imbalanced and name not in declared]
    return replace(assignment, ambiguous=tuple(dict.fromkeys([*assignment.ambiguous, *undeclared])))


def verify_propensities(experiment: Experiment, rng: np.random.Generator) -> Assignment:
    """Mark as ambiguous the features that remain clearly imbalanced after weighting by the given propensities."""
    dataset = experiment.dataset
    has_full_support = (experiment.design.min_propensity > 0).all(axis=1) & (dataset.propensity < 1)
    if not has_full_support.any() or check_given_propensity(experiment):
        return Assignment()  # without overlap, weighting cannot balance anything
    weight = dataset.weight / dataset.propensity * has_full_support
    balance, imbalanced = _test_balance(experiment, set(), rng, weight / weight.mean())
    names = imbalanced if balance.is_clearly_imbalanced else ()
    return Assignment(ambiguous=tuple(name for name in names if name not in experiment.pre_treatment))


def _classify_regions(
    experiment: Experiment, assignment: Assignment, overlaps: np.ndarray, is_random_inside: bool
) -> Assignment:
    """A region without control may be a rule, such as "VIPs always get it", or a state that only the offer leads to."""
    roles, regions = experiment.roles, assignment.regions
    without_control = list_region_columns(region for region in regions if not region.arms[0])
    columns = tuple(name for name in without_control if name not in experiment.pre_treatment)
    has_eligibility_rule = any(region.arms[0] for region in regions)  # which no response to an offer resembles
    if roles.design == "randomized" and not (has_eligibility_rule and assignment.has_overlap):
        return replace(assignment, ambiguous=columns)
    if roles.design or has_eligibility_rule:
        return assignment
    origin = infer_origin(experiment, experiment.dataset, overlaps) if is_random_inside else "unknown"
    if origin == "response" and overlaps.mean() < 1 - _NEGLIGIBLE_FRACTION:
        return replace(assignment, post_treatment=columns)
    return assignment if origin == "rule" else replace(assignment, ambiguous=columns)


def _test_balance(
    experiment: Experiment, skipped: set[str], rng: np.random.Generator, weight: np.ndarray | None = None
) -> tuple[Balance, tuple[str, ...]]:
    """Return the result of the test, under any other `weight`, and the names of the imbalanced features."""
    dataset = experiment.dataset if weight is None else replace(experiment.dataset, weight=weight)
    if len(dataset) > _BALANCE_ROWS and dataset.unit is None:  # the test samples too, but slowly for millions of rows
        dataset = dataset[experiment.sample_rows(_BALANCE_ROWS)]
    names = experiment.encoder.names
    balance = check_balance(dataset, rng, [index for index, name in enumerate(names) if name in skipped])
    return balance, tuple(names[index] for index in balance.features if not balance.is_balanced)
