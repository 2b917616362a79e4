"""Finding the regions in which an arm was never given, and designs in which the features fix the arm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from chainlift.causal.experiment import Experiment
from chainlift.causal.feature_regions import Predicate, Region
from chainlift.causal.findings import MIN_SURPRISAL
from chainlift.causal.propensity import cross_fit_propensity
from chainlift.causal.support import Support, read_stratum_labels
from chainlift.data.dataset import compute_stratum_codes, sum_by_code
from chainlift.data.encoder import CategoricalFeature, Encoder, Feature, NumericFeature
from chainlift.data.privacy import Customers, find_shared_labels
from chainlift.io.table import Table

_TREE_ROWS, _MODEL_ROWS = 100_000, 20_000
_MAX_LEAVES, _MAX_LEVELS = 96, 100
_MAX_RATIO = 0.02  # of an arm's observed to expected rows, up to which it counts as absent

type _Splitter = tuple[Predicate, np.ndarray | None]  # with a number's sorted values, to turn ranks into thresholds


def find_regions(experiment: Experiment, features: Sequence[Feature]) -> tuple[Region, ...]:
    """Return the nodes of a decision tree on `features` that lack an arm, against the arm fractions of the strata."""
    if not features:
        return ()
    from sklearn.tree import DecisionTreeClassifier  # slow to load, and seldom needed

    rows = experiment.sample_rows(_TREE_ROWS)
    table, dataset = experiment.table.take(rows), experiment.dataset[rows]
    propensity = experiment.design.min_propensity[rows]
    splitters, columns = zip(*(pair for feature in features for pair in _expand_feature(table, feature)), strict=True)
    matrix = np.column_stack(columns).astype(np.float32)
    model = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=_MAX_LEAVES, min_samples_leaf=5, random_state=0)
    tree, membership = model.fit(matrix, dataset.arm).tree_, model.decision_path(matrix).T

    unit_fraction = dataset.compute_unit_fractions()[:, None]
    observed = membership @ (unit_fraction * (dataset.arm[:, None] == np.arange(propensity.shape[1])))
    expected = membership @ (unit_fraction * propensity)
    surprisal = membership @ (-unit_fraction * np.log1p(-propensity.clip(max=0.999))) - observed * np.log1p(expected)
    is_absent = (observed <= _MAX_RATIO * expected) & (surprisal > MIN_SURPRISAL)

    regions = []
    pending: list[tuple[int, tuple[Predicate, ...], np.ndarray]] = [(0, (), np.zeros(propensity.shape[1], dtype=bool))]
    while pending:
        node, path, denied = pending.pop()
        if (is_absent[node] & ~denied).any():
            denied = denied | is_absent[node]
            regions.append(Region(_simplify_path(path), tuple((~denied).tolist())))
        if tree.children_left[node] >= 0 and (~denied).sum() > 1:
            left = _build_predicate(splitters[tree.feature[node]], tree.threshold[node])
            pending.append((tree.children_right[node], (*path, replace(left, negated=not left.negated)), denied))
            pending.append((tree.children_left[node], (*path, left), denied))
    return tuple(regions)


def _expand_feature(table: Table, feature: Feature) -> Iterator[tuple[_Splitter, np.ndarray]]:
    """Yield a feature's tree inputs: an indicator for each level; or a number's ranks and a missingness indicator."""
    levels: Sequence[str | None] = [None]
    if isinstance(feature, CategoricalFeature):
        levels = [level or None for level in feature.levels[:_MAX_LEVELS]] or levels
    for level in levels:
        predicate = Predicate(feature.name, feature.kind, "equals", level)
        yield (predicate, None), predicate.evaluate(table)
    if isinstance(feature, NumericFeature):
        numbers = np.nan_to_num(table.get_numbers(feature.name, feature.kind).astype(np.float64), nan=-np.inf)
        values, ranks = np.unique(numbers, return_inverse=True)
        yield (Predicate(feature.name, feature.kind, "at_most", None), values), ranks


def _build_predicate(splitter: _Splitter, threshold: float) -> Predicate:
    """Return the predicate that sends a row to the left child."""
    predicate, values = splitter
    if values is None:
        return replace(predicate, negated=True)
    value = float(values[int(threshold)])
    return replace(predicate, value=value) if np.isfinite(value) else replace(predicate, operator="equals")


def _simplify_path(path: Sequence[Predicate]) -> tuple[Predicate, ...]:
    """Keep only the last, and so the tightest, bound on each side of a number."""
    keyed = {(test.column, test.negated) if test.operator == "at_most" else test: test for test in path}
    return tuple(keyed.values())


def estimate_overlap(experiment: Experiment, encoder: Encoder, rng: np.random.Generator) -> float:
    """Return the cross-fitted error rate of classifying control, relative to that of a constant classifier.

    It is about the fraction of rows that were randomised, and near 0 if `encoder`'s columns fix the arm in any way.
    """
    dataset = experiment.encode_rows(encoder, experiment.sample_rows(_MODEL_ROWS))
    treated = (dataset.arm > 0).astype(dataset.arm.dtype)
    fractions = np.bincount(treated, minlength=2) / len(treated)
    dataset = replace(dataset, arm=treated, arm_count=2, weight=np.ones(len(treated)))
    received = cross_fit_propensity(dataset, np.broadcast_to(fractions, (len(treated), 2)), rng)[0]
    return float(np.mean(received < 0.5) / max(fractions.min(), 1e-9))


def build_support(experiment: Experiment, possible: np.ndarray, regions: tuple[Region, ...]) -> Support | None:
    """Summarise `possible`, (rows, arms), by declared stratum. Returns None if any row may get any arm."""
    if not regions and possible.all():
        return None
    table, columns = experiment.table, experiment.roles.strata
    _, first, stratum = np.unique(compute_stratum_codes(table, columns), return_index=True, return_inverse=True)
    seen = sum_by_code(stratum, possible) > 0
    if (seen != seen[0]).any() and (is_stored := _find_shared_rows(experiment)[first]).any():
        return Support(columns, read_stratum_labels(table.take(first[is_stored]), columns), seen[is_stored], regions)
    overall = seen.any(axis=0, keepdims=True)
    return Support((), ((),), overall, regions) if regions or not overall.all() else None


def _find_shared_rows(experiment: Experiment) -> np.ndarray:
    """Return the rows whose stratum labels can be stored, because none of them identifies one person."""
    table, is_shared = experiment.table, np.ones(len(experiment), dtype=bool)
    customers = Customers(table, experiment.features, experiment.find_customers())
    for column in experiment.roles.strata:
        codes, labels = table.get_labels(column)
        is_shared &= np.append(find_shared_labels(column, codes, labels, customers), True)[codes]
    return is_shared
