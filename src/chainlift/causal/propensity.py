"""Propensities: as given, from the arm fractions in each stratum, or from a cross-fitted model."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from chainlift.causal.balance import build_basis
from chainlift.causal.design_record import Design
from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import Finding
from chainlift.data.dataset import Dataset, cross_tabulate
from chainlift.errors import DataError
from chainlift.parallel.threads import get_thread_count, map_in_threads
from chainlift.predictors.boosting import MAX_BOOSTING_ROWS, fit_booster
from chainlift.stats.potential_outcomes import select_arm

_FOLDS = 5
_SHRINKAGE = 0.01  # the weight of the stratum's arm fraction in a modelled propensity
_CHUNK_ROWS = 100_000
_L2_PENALTY = 1 / 0.3  # applied through the weights, because scikit-learn 1.10 renamed the parameter


def compute_stratum_fractions(dataset: Dataset) -> np.ndarray:
    """Return the fraction of each row's stratum that received each arm, (rows, arms)."""
    arms, stratum = dataset.arm_count, dataset.stratum
    totals = cross_tabulate(stratum, dataset.arm, dataset.weight, arms)
    totals[~totals.any(axis=1)] = totals.sum(axis=0)  # a stratum that is left out restricts nothing
    fractions = totals / totals.sum(axis=1, keepdims=True)
    return fractions[stratum] if len(fractions) > 1 else np.broadcast_to(fractions, (len(stratum), arms))


def apply_design_propensity(experiment: Experiment) -> Experiment:
    """Return a copy with the given propensities, or else the arm fractions of its strata, and their lower bounds."""
    dataset, arm, given = experiment.dataset, experiment.dataset.arm, experiment.design.given_propensity
    bound = given if given is not None and given.ndim == 2 else compute_stratum_fractions(dataset)
    received = select_arm(bound, arm) if bound.strides[0] else bound[0][arm]
    received[received == 0] = 1  # only in a row of weight 0
    if given is not None and given.ndim == 1:
        # With only each row's own propensity known, any row's may be as low as the lowest seen for that arm.
        received, bound = given, np.minimum(bound, [given[arm == code].min() for code in range(dataset.arm_count)])
    is_designed = given is not None or bool(dataset.stratum.any())
    experiment = experiment.replace_dataset(propensity=received, has_design_propensity=is_designed)
    return replace(experiment, design=Design(given, min_propensity=bound))


def check_given_propensity(experiment: Experiment) -> list[Finding]:
    """Check that the inverse propensity weights of each arm sum to the total, if one column of them is given."""
    if (propensity := experiment.design.given_propensity) is None or propensity.ndim > 1:
        return []
    columns, arm, weight = experiment.roles.propensity, experiment.dataset.arm, experiment.dataset.weight

    def compute_coverage(probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inverse_weight = weight / probability / len(arm)
        coverage = np.bincount(arm, inverse_weight)
        return coverage, abs(coverage - 1) > np.maximum(5 * np.sqrt(np.bincount(arm, inverse_weight**2)), 0.05)

    coverage, is_wrong = compute_coverage(propensity)
    if not is_wrong.any():
        return []
    may_be_inverted = len(experiment.arms) == 2 and propensity.max() < 1
    if may_be_inverted and not compute_coverage(np.where(arm == 0, 1 - propensity, propensity))[1].any():
        raise DataError(
            f"Column {columns[0]!r} must hold each row's probability of the arm that it got, but it looks like the "
            f"probability of {experiment.arms[1]!r}. In the {(arm == 0).sum():,} control rows, use one minus it."
        )
    largest = int(np.argmax(abs(coverage - 1) * is_wrong))
    message = (
        f"Weighted by {columns[0]!r}, the rows of {experiment.arms[largest]!r} represent {coverage[largest]:.0%} of "
        "all rows, not 100%. Either the propensities are wrong, or some rows could not get that arm; for those, its "
        "effect rests on a model alone. A plan made with --explore lets every row receive every arm."
    )
    return [Finding("overlap", message, columns)]


def cross_fit_propensity(
    dataset: Dataset, fractions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[Finding]]:
    """Cross-fit the propensity of each row's arm: a logistic regression, then boosted trees from its log odds."""
    from sklearn.linear_model import LogisticRegression  # slow to load, and seldom needed

    propensity, folds = np.empty(len(dataset)), dataset.assign_folds(_FOLDS, rng)
    fold_rngs, arm_count = rng.spawn(_FOLDS), dataset.arm_count
    missing_row = np.full((1, dataset.store.shape[1]), np.nan, dtype=np.float32)

    def build_inputs(rows: np.ndarray) -> np.ndarray:
        # A row of missing values gives any rows the same basis columns.
        basis = build_basis(np.vstack([missing_row, dataset[rows].load_features()]), dataset.cardinalities)[0][1:]
        return np.hstack([basis, np.log(fractions[rows].clip(1e-3), dtype=np.float32)])

    def predict_fold(fold: int) -> None:
        rng, held_out = fold_rngs[fold], np.flatnonzero(folds == fold)
        is_sampled = rng.random(len(dataset)) * len(dataset) < MAX_BOOSTING_ROWS
        rows = np.flatnonzero((folds != fold) & (dataset.weight > 0) & is_sampled)
        training, inputs = dataset[rows], build_inputs(rows)
        if len(np.unique(training.arm)) < 2:
            propensity[held_out] = fractions[held_out, dataset.arm[held_out]]
            return
        linear = LogisticRegression(max_iter=300, tol=1e-3)
        linear.fit(inputs, training.arm, sample_weight=training.weight / _L2_PENALTY)

        def predict_logits(inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            probability = np.zeros((len(rows), arm_count))
            probability[:, linear.classes_] = linear.predict_proba(inputs)
            return np.log((probability * (fractions[rows] > 0)).clip(1e-9))

        offset = predict_logits(inputs, rows)
        trees = fit_booster(training, None, training.arm, rng, offset, objective="multiclass", num_class=arm_count)
        for chunk in np.array_split(held_out, len(held_out) // _CHUNK_ROWS + 1):
            logits = predict_logits(build_inputs(chunk), chunk)
            if trees:
                logits += trees.predict(dataset[chunk].load_features(), raw_score=True, num_threads=get_thread_count())
            probability = (1 - _SHRINKAGE) * softmax(logits, axis=1) + _SHRINKAGE * fractions[chunk]
            propensity[chunk] = select_arm(probability, dataset.arm[chunk])

    map_in_threads(predict_fold, np.unique(folds).tolist())

    floor = min(0.01, np.bincount(dataset.arm).min() / len(dataset) / 5)
    trimmed = int((propensity < floor).sum())
    message = (
        f"Modelled propensities are held above {floor:.2g}, which trims {trimmed:,} rows. "
        "Where rows like those almost never got an arm, its effect on them is an extrapolation."
    )
    return propensity.clip(floor), [Finding("overlap", message)] if trimmed else []
