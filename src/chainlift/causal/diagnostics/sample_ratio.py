"""Whether the arms have the sizes that were intended."""

from typing import Literal

import numpy as np
from scipy.special import chdtrc

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.data.checks import format_list
from chainlift.data.dataset import Dataset
from chainlift.data.label_matching import index_by_label
from chainlift.errors import DataError

_ALPHA = 0.001
_MAX_DEVIATION = 0.16  # relative to an even split; 60/40 is further off, and counts as deliberate


def read_intended_fractions(experiment: Experiment) -> np.ndarray:
    """Return the fractions given by `--split`, or else an even split. One arm may be left to take the remainder."""
    arms, split = experiment.arms, experiment.roles.split
    if not split:
        return np.full(len(arms), 1 / len(arms))
    fractions = np.full(len(arms), np.nan)
    for arm, fraction in index_by_label(split, arms, "--split").items():
        fractions[arm] = fraction.number
    if np.isnan(fractions).sum() == 1:
        fractions[np.isnan(fractions)] = 1 - np.nansum(fractions)
    if not ((fractions > 0).all() and abs(fractions.sum() - 1) < 0.02):
        raise DataError(
            f"--split must give each of {format_list(arms)} a positive fraction, adding up to 1, but is "
            f"{format_list(split)}. For example: --split '{arms[0]}={1 / len(arms):.3g}'."
        )
    return fractions / fractions.sum()


def count_units(dataset: Dataset, mask: np.ndarray | bool = True) -> np.ndarray:
    """Return each arm's number of independent units among the rows in `mask`."""
    return np.bincount(dataset.arm, dataset.compute_unit_fractions() * mask, dataset.arm_count)


def matches_split(counts: np.ndarray, fractions: np.ndarray) -> bool:
    expected = max(counts.sum(), 1e-9) * fractions
    return bool(chdtrc(len(counts) - 1, ((counts - expected) ** 2 / expected).sum()) >= _ALPHA)


def infer_origin(
    experiment: Experiment, dataset: Dataset, is_other: np.ndarray
) -> Literal["response", "rule", "unknown"]:
    """Return whether a state that control never has is a response to the offer, or a rule that forced it.

    Randomisation leaves a planned split: among all rows for a response, and among the `is_other` rows for a rule.
    """
    intended = read_intended_fractions(experiment)
    overall, others = count_units(dataset), count_units(dataset, is_other)
    if matches_split(overall, intended):
        return "response"
    if matches_split(others, intended) and others[1:].any():
        return "rule"
    planned = _find_round_fraction(overall)
    is_planned = planned is not None and others[1:].any() and _find_round_fraction(others) in (None, planned)
    return "response" if is_planned and not experiment.roles.split else "unknown"


def _find_round_fraction(counts: np.ndarray) -> float | None:
    """Return control's fraction if, within sampling error, it is a multiple of 5%."""
    fraction = float(np.clip(np.round(20 * counts[0] / max(counts.sum(), 1e-9)) / 20, 0.05, 0.95))
    two_way = np.array([counts[0], counts[1:].sum()])
    return fraction if matches_split(two_way, np.array([fraction, 1 - fraction])) else None


def check_sample_ratio(experiment: Experiment, has_constant_fractions: bool, record: DesignRecord) -> None:
    """Test against `--split`. Without it, test only a small deviation from an even split, in a simple trial."""
    roles, counts, intended = experiment.roles, count_units(experiment.dataset), read_intended_fractions(experiment)
    if not (roles.split or (has_constant_fractions and not roles.weight)):
        return
    record.checks.append("the sample ratio, against " + ("--split" if roles.split else "an even split"))
    observed = counts / counts.sum()
    if matches_split(counts, intended) or not (roles.split or np.abs(observed / intended - 1).max() < _MAX_DEVIATION):
        return
    largest = np.argsort(-np.abs(observed - intended), kind="stable")[:4]
    sizes = ", ".join(
        f"{experiment.arms[arm]!r} has {observed[arm]:.1%} against {intended[arm]:.1%}" for arm in np.sort(largest)
    )
    message = (
        f"Sample ratio mismatch: the arms' sizes miss {'--split' if roles.split else 'an even split'} by more than "
        f"sampling error ({sizes}). If rows were lost from one arm, its effect may be biased: check the logging and "
        "any filters."
    )
    remedy = "" if roles.split else " If that split was intended, state it with --split."
    record.add_finding("sample-ratio", message + remedy)
