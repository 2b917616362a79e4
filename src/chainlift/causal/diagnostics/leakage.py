"""Target leakage: features that reveal the arm or an outcome, because they were recorded after the offer.

Predictive power is no evidence of that. The evidence is a value, or missingness, at which a target never varies.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import chdtrc

from chainlift.causal.findings import MIN_SURPRISAL
from chainlift.data.dataset import Dataset

_MAX_ROWS = 200_000
_CERTAIN_SURPRISAL = 100.0
_MIN_MODE_FRACTION = 0.05
_BALANCE_ALPHA = 0.005
_CERTAIN_RATE = 0.8  # of an outcome, beyond which it no longer counts as uncertain
_MIN_VALUE_ROWS = 6  # rows with one value
_SEPARATION_ROWS = 1_000  # rows of each class in the search for a separating threshold

Purity = Literal["never", "always"]


@dataclass(frozen=True)
class Leak:
    feature: int
    target: int  # an arm, or the number of arms plus a stage
    kind: Purity | Literal["threshold", "nearly"]
    row: int  # one that has the revealing value
    count: int  # of the rows that have it
    is_copy: bool = False  # the feature is the target under another name
    is_inconclusive: bool = False  # a strong but genuine feature could look the same
    negated: bool = False  # the revealing rows are those without the value, such as all that are not 0
    fixes_both: bool = False  # rules out control and fixes an outcome, as only a realised discount does
    is_structural_zero: bool = False  # it only rules out a stage, alike in every arm, so it may well precede the offer


def find_leaks(dataset: Dataset, min_propensity: np.ndarray, rng: np.random.Generator) -> list[Leak]:
    """Return the strongest leak of each feature that has one. `min_propensity` is (rows, arms)."""
    if len(dataset) > _MAX_ROWS:
        rows = np.flatnonzero(dataset.compute_positions(rng, by_time=False) < _MAX_ROWS / len(dataset))
        dataset, min_propensity = dataset[rows], min_propensity[rows]
    features = dataset.load_features()
    scanner = _Scanner(dataset, min_propensity)
    separated, leaks = scanner.find_separations(features[:, : dataset.numeric_count]), []
    blocks = (np.ascontiguousarray(features[:, start : start + 16].T) for start in range(0, features.shape[1], 16))
    for feature, column in enumerate(itertools.chain.from_iterable(blocks)):
        leak = scanner.find_leak(feature, column)
        if feature in separated and (leak is None or leak.is_inconclusive or leak.is_structural_zero):
            leak = Leak(feature, separated[feature], "threshold", 0, len(dataset))
        if leak:
            leaks.append(replace(leak, row=int(dataset.rows[leak.row])))
    return leaks


class _Scanner:
    """Tests features against the targets of a dataset: each arm, and then each stage."""

    def __init__(self, dataset: Dataset, min_propensity: np.ndarray) -> None:
        self.dataset, self.min_propensity = dataset, min_propensity
        self.unit_fraction = np.array(dataset.compute_unit_fractions())
        self.targets = [*(dataset.arm == arm for arm in range(dataset.arm_count)), *dataset.reached.T]
        self.target_rows = list(map(np.flatnonzero, self.targets))
        self.rates = [*np.ascontiguousarray(min_propensity.T, np.float64), *dataset.reached.mean(axis=0)]

    def find_leak(self, feature: int, column: np.ndarray) -> Leak | None:
        """Return the strongest pattern in the values of `column`."""
        is_numeric, arms = feature < self.dataset.numeric_count, self.dataset.arm_count
        if (codes := _encode_values(column) if is_numeric else column.astype(np.int64)) is None:
            return None
        scored = list(self._find_patterns(feature, column, codes, is_numeric))
        if (collapsed := _collapse_to_mode(codes)) is not None:
            mode_row = int((collapsed == 1).argmax())
            for surprisal, pattern in self._find_patterns(feature, column, collapsed, False):
                is_copy = pattern.is_copy and pattern.target >= arms  # for an arm, it may be a rule such as > 0
                if collapsed[pattern.row] == 2 and pattern.kind != "nearly":
                    scored.append((surprisal, replace(pattern, row=mode_row, negated=True, is_copy=is_copy)))
        if not scored:
            return None
        # An outcome that is fixed says more about a column's timing than an arm that is ruled out.
        scored.sort(key=lambda pair: (pair[1].is_copy, not pair[1].is_inconclusive, pair[1].target >= arms, pair[0]))
        leak, certain = scored[-1][1], [pattern for _, pattern in scored if not pattern.is_inconclusive]
        kinds = {(pattern.kind, min(pattern.target, arms)) for pattern in certain}
        fixes_both = {("never", 0), ("always", arms)} <= kinds and leak.kind == "always"
        only_rules_out_stages = kinds == {("never", arms)} and not (leak.is_inconclusive or leak.is_copy)
        is_zero = only_rules_out_stages and self._is_structural_zero((codes == codes[leak.row]) != leak.negated)
        return replace(leak, fixes_both=fixes_both, is_structural_zero=is_zero)

    def _is_structural_zero(self, ruled_out: np.ndarray) -> bool:
        """Return whether the `ruled_out` rows are balanced across arms, and the others may miss that stage too."""
        arm, arms, reached = self.dataset.arm, self.dataset.arm_count, self.dataset.reached
        first_stage = int((~reached[ruled_out].any(axis=0)).argmax())
        at_risk = ~ruled_out & (reached[:, first_stage - 1] if first_stage else True)
        if reached[at_risk, first_stage].mean() > _CERTAIN_RATE:
            return False
        weight = self.unit_fraction * (ruled_out - np.average(ruled_out, weights=self.unit_fraction))
        scores = np.bincount(arm, weight, arms) - weight @ self.min_propensity / self.min_propensity.sum(axis=1).mean()
        variances = np.bincount(arm, weight**2 / self.unit_fraction, arms).clip(1e-9)
        return arms == 1 or bool(chdtrc(arms - 1, (scores**2 / variances).sum()) > _BALANCE_ALPHA)

    def _find_patterns(
        self, feature: int, column: np.ndarray, codes: np.ndarray, is_numeric: bool
    ) -> Iterator[tuple[float, Leak]]:
        """Yield each significant pattern, with its surprisal."""
        counts, arms, weight = np.bincount(codes), self.dataset.arm_count, self.unit_fraction
        is_common = (counts > 0) & (np.arange(len(counts)) > 0)
        is_missing = np.bincount(codes[np.isnan(column)], minlength=len(counts)) > 0
        for target, (rows, rate) in enumerate(zip(self.target_rows, self.rates, strict=True)):
            positives, is_stage = np.bincount(codes[rows], minlength=len(counts)), target >= arms
            never, always = is_common & (positives == 0), is_common & (positives == counts)
            is_copy = bool(counts[never | always].sum() == len(codes) and is_common.sum() <= (2 if is_stage else arms))
            patterns: list[tuple[Purity, np.ndarray]] = [("never", never), ("always", always & is_stage)]
            for (kind, pure), lowest in zip(patterns, (1 - rate.max(), rate.min()), strict=True):
                if -counts[pure].max(initial=0) * np.log(max(lowest, 1e-9)) < MIN_SURPRISAL:  # an upper bound
                    continue
                probability, agreeing = (1 - rate, counts - positives) if kind == "never" else (rate, positives)
                adjusted = surprisal = pure * np.bincount(codes, -weight * np.log(probability.clip(min=1e-9)))
                if kind == "never" and is_stage:
                    # A genuine feature can mark a region where a rare outcome happens not to occur. To count as a leak,
                    # the value must be missing or cover most negative rows, or the evidence must be overwhelming.
                    is_wide = counts > 0.8 * (len(codes) - len(rows))
                    adjusted = surprisal = surprisal * (is_missing | is_wide | (surprisal > _CERTAIN_SURPRISAL))
                if is_numeric and is_stage:
                    # A rate can also rise smoothly to near certainty, so a value is tested against its neighbours too.
                    is_mixed = is_common & ~is_missing & ~never & ~always
                    bound = -np.bincount(codes, weight) * np.log(_compute_neighbor_rate(agreeing, counts, is_mixed))
                    adjusted = np.where(is_missing, surprisal, np.minimum(surprisal, bound))
                is_inconclusive = bool(adjusted.max() < MIN_SURPRISAL)
                if surprisal[code := (surprisal if is_inconclusive else adjusted).argmax()] >= MIN_SURPRISAL:
                    row, count = int((codes == code).argmax()), int(counts[code])
                    yield float(surprisal[code]), Leak(feature, target, kind, row, count, is_copy, is_inconclusive)
            errors = int(np.minimum(positives, counts - positives).sum())
            minority_count = min(len(rows), len(codes) - len(rows))
            if is_stage and minority_count >= 50 and errors < 0.25 * minority_count:
                yield MIN_SURPRISAL, Leak(feature, target, "nearly", 0, len(codes) - errors, is_inconclusive=True)

    def find_separations(self, numbers: np.ndarray) -> dict[int, int]:
        """Return the index of each feature on which one threshold separates a target perfectly, with that target."""
        separated: dict[int, int] = {}
        for target, is_positive in enumerate(self.targets):
            classes = [np.flatnonzero(rows) for rows in (is_positive, ~is_positive)]
            if min(self.unit_fraction[rows].sum() for rows in classes) >= MIN_SURPRISAL:
                first, second = (numbers[rows[:: len(rows) // _SEPARATION_ROWS + 1]] for rows in classes)
                is_separated = (first.min(axis=0) > second.max(axis=0)) | (first.max(axis=0) < second.min(axis=0))
                separated |= dict.fromkeys(np.flatnonzero(is_separated).tolist(), target)
        return separated


def _encode_values(column: np.ndarray) -> np.ndarray | None:
    """Return a code for each row's value, with missing as a value and 0 for rare ones. None if all are rare."""
    column = np.where(np.isnan(column), np.inf, column)
    order = np.argsort(column)
    ordered = column[order]
    sizes = np.diff(np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1], True]))
    if not (common := sizes >= _MIN_VALUE_ROWS).any():
        return None
    codes = np.empty_like(order)
    codes[order] = np.repeat(common.cumsum() * common, sizes)
    return codes


def _collapse_to_mode(codes: np.ndarray) -> np.ndarray | None:
    """Return 1 for the mode, such as 0 or missing, and 2 for all other values. None if that adds no pattern."""
    sizes = np.bincount(codes)
    if len(sizes) < 2 or np.count_nonzero(sizes) + (sizes[0] > 0) <= 2:
        return None
    mode = 1 + int(sizes[1:].argmax())
    return np.where(codes == mode, 1, 2) if sizes[mode] >= _MIN_MODE_FRACTION * len(codes) else None


def _compute_neighbor_rate(agreeing: np.ndarray, counts: np.ndarray, is_mixed: np.ndarray) -> np.ndarray:
    """Return for each value the higher `agreeing` fraction of the nearest `is_mixed` values below and above it."""
    padded, after = np.pad(agreeing[is_mixed] / counts[is_mixed], 1, constant_values=1e-9), is_mixed.cumsum()
    return np.maximum(padded[after], padded[after + 1])
