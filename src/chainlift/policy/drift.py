"""Covariate drift between a model's training rows and new rows, for each feature.

Each feature is binned, and its two histograms are compared by total variation distance.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import bdtr

from chainlift.causal.findings import Finding
from chainlift.data.dataset import Dataset
from chainlift.data.encoder import CategoricalFeature, Encoder, NumericFeature, transform_numbers
from chainlift.errors import DataError, warn_about_data

_MIN_DISTANCE = 0.15  # the distance at which a normal column has moved by 0.4 standard deviations
_ALPHA = 0.001  # family-wise, over all columns
_PROFILED_ROWS, _COUNTED_ROWS = 20_000, 4_000  # of the training rows, and of each batch of new ones
_MAX_COMMON_LEVELS, _MIN_COMMON_LEVEL_ROWS = 12, 30
# Which rare levels got a code varies by sample, so new rows put up to this fraction of the rare ones in code 0.
_RARE_LEVEL_TOLERANCE = 0.2
_TAIL_WIDTH = 0.95  # twice the distance from a normal column's outer decile to its mean beyond it
_MAX_REPORTED = 8  # columns
_MIN_FILLED_FRACTION = 0.1  # of the training rows, for a column to count as filled there
_EMPTY_RATIO = 0.01  # of the training rows' filled fraction, at or under which a column counts as empty
# A few rows are seldom a random sample, so the test for empty columns assumes at most this filled fraction.
_MAX_ASSUMED_FILLED_FRACTION = 0.6


@dataclass(frozen=True)
class FeatureProfile:
    """Histograms of the training rows. Each bin ends at an edge, except the highest and one for missing values."""

    edges: np.ndarray  # (features, bins - 2), encoded; inf where a feature needs fewer
    fractions: np.ndarray  # (features, bins)
    effective_rows: float  # the effective sample size

    @classmethod
    def from_features(cls, dataset: Dataset, encoder: Encoder, rng: np.random.Generator) -> Self:
        sample = dataset[_sample_indices(len(dataset), _PROFILED_ROWS, rng)]
        features, weight = sample.load_features(), sample.weight / (sample.weight.sum() or 1)
        edge_lists = [
            (_find_category_edges if isinstance(feature, CategoricalFeature) else _find_numeric_edges)(values)
            for feature, values in zip(encoder.features, features.T, strict=False)
        ]
        edges = np.full((len(edge_lists), max(map(len, edge_lists), default=0)), np.inf, np.float32)
        for row, feature_edges in zip(edges, edge_lists, strict=True):
            row[: len(feature_edges)] = feature_edges
        units = len(sample) if sample.unit is None else len(np.unique(sample.unit))
        return cls(edges, _build_histograms(edges, features, weight), float(min(units, 1 / (weight @ weight or 1))))

    def synthesize_rows(self, encoder: Encoder, row_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return encoded rows whose columns are independent, and evenly spaced quantiles of these histograms."""
        rows = np.zeros((row_count, len(encoder.features) or 1), np.float32)
        for index, feature in enumerate(encoder.features):
            edges, quantiles = self.edges[index], rng.permutation((np.arange(row_count) + 0.5) / row_count)
            bins = np.searchsorted(self.fractions[index].cumsum()[:-1], quantiles)
            edges = edges[np.isfinite(edges)]
            if isinstance(feature, CategoricalFeature):  # the last bin pools the rarer levels, in falling frequency
                pooled = len(edges) * ((len(feature.levels) + 1) / len(edges)) ** rng.random(row_count)
                rows[:, index] = np.where(bins < len(edges), bins, pooled // 1).clip(0, len(feature.levels))
                continue
            low, high = transform_numbers(np.array([feature.low, feature.high]), *feature.constants)
            bounds = np.r_[edges[:1] - _TAIL_WIDTH, edges, edges[-1:] + _TAIL_WIDTH] if len(edges) else np.zeros(2)
            centers = ((bounds[:-1] + bounds[1:]) / 2).clip(low, high)
            centers[:-1] = np.where(np.diff(bounds)[:-1] < 1e-5, edges, centers[:-1])  # a bin of one tied value
            rows[:, index] = np.where(bins > self.edges.shape[1], np.nan, centers.take(bins, mode="clip"))
        return rows


class Shift(NamedTuple):
    column: str
    distance: float
    description: str


class DriftMonitor:
    """Accumulates histograms of new rows in batches, and reports the columns that have shifted."""

    def __init__(self, encoder: Encoder, profile: FeatureProfile) -> None:
        self.encoder, self.profile = encoder, profile
        self.counts, self.rows, self._squared_weights = np.zeros(profile.fractions.shape), 0, 0.0
        self._missing_counts = np.zeros(len(encoder.features), np.int64)

    def add(self, features: np.ndarray) -> None:
        """Count a batch of encoded rows, or a sample of a large one."""
        if len(features):
            sample = features[_sample_indices(len(features), _COUNTED_ROWS, np.random.default_rng(self.rows))]
            weight = len(features) / len(sample)
            self.counts += weight * _build_histograms(self.profile.edges, sample)
            self._missing_counts += _count_missing(self.encoder, features)
            self.rows += len(features)
            self._squared_weights += weight * len(features)

    def merge(self, other: "DriftMonitor") -> None:
        """Add the rows that another process counted."""
        self.counts += other.counts
        self._missing_counts += other._missing_counts
        self.rows += other.rows
        self._squared_weights += other._squared_weights

    def find_shifts(self) -> list[Shift]:
        """Return the columns whose distance exceeds `_MIN_DISTANCE` plus sampling error, in descending order."""
        if not self.rows:
            return []
        features, shifts = self.encoder.features, []
        variance_factor = 1 / self.profile.effective_rows + self._squared_weights / self.rows**2
        for index, (feature, old) in enumerate(zip(features, self.profile.fractions, strict=True)):
            new, pooled_bin = self.counts[index] / self.rows, int(np.isfinite(self.profile.edges[index]).sum())
            distance = float(np.abs(new - old).sum() / 2)
            # Hoeffding's bound, over every set of bins.
            bound = np.sqrt(variance_factor / 2 * np.log(2.0 ** np.count_nonzero(old + new) * len(features) / _ALPHA))
            rare_fraction = old[0] + old[pooled_bin] if isinstance(feature, CategoricalFeature) else 0.0
            if distance > np.hypot(_MIN_DISTANCE, bound) + _RARE_LEVEL_TOLERANCE * rare_fraction:
                shifts.append(Shift(feature.name, distance, _describe_shift(feature, old, new, pooled_bin)))
        return sorted(shifts, key=lambda shift: -shift.distance)

    def list_findings(self) -> list[Finding]:
        if not (shifts := self.find_shifts()):
            return []
        descriptions = [f"{shift.column!r} ({shift.description})" for shift in shifts[:_MAX_REPORTED]]
        descriptions += [f"and {len(shifts) - _MAX_REPORTED:,} more"] * (len(shifts) > _MAX_REPORTED)
        message = (
            f"The new rows differ markedly from the model's training rows in {'; '.join(descriptions)}. Check that "
            "those columns mean what they did. If they do, predictions may be off: hold some rows out, or refit."
        )
        return [Finding("drift", message, tuple(shift.column for shift in shifts))]

    def check_filled(self) -> None:
        """Raise DataError if a column that was filled in training is now almost empty, beyond sampling error."""
        features, descriptions = self.encoder.features, []
        for index, feature in enumerate(features if self.rows else ()):
            expected = 1 - _estimate_missing_fraction(feature, self.profile.edges[index], self.profile.fractions[index])
            missing_count = int(self._missing_counts[index])
            filled_count = self.rows - missing_count
            if expected < _MIN_FILLED_FRACTION or filled_count > _EMPTY_RATIO * expected * self.rows:
                continue
            p_value = bdtr(filled_count, self.rows, min(expected, _MAX_ASSUMED_FILLED_FRACTION))
            if p_value < _ALPHA / len(features):
                descriptions.append(
                    f"Column {feature.name!r} is empty in {missing_count:,} of {self.rows:,} rows, but was filled in "
                    f"{expected:.0%} of the model's training rows."
                )
        if descriptions:
            extra_count = len(descriptions) - _MAX_REPORTED
            remainder = [f"So are {extra_count:,} more columns."] * (extra_count > 0)
            remedy = "Predictions would be wrong. Fill in the values, or fit the model again with --drop."
            raise DataError(" ".join([*descriptions[:_MAX_REPORTED], *remainder, remedy]))

    def warn(self) -> None:
        """Warn about shifted columns. Raise DataError for a column that has become empty."""
        self.check_filled()
        for finding in self.list_findings():
            warn_about_data(f"Drift: {finding.message}")


def _count_missing(encoder: Encoder, features: np.ndarray) -> np.ndarray:
    number_count = len(encoder.numbers)
    counts = np.isnan(features[:, :number_count]).sum(axis=0).tolist()
    for category, codes in zip(encoder.categories, features.T[number_count:], strict=False):
        counts.append(np.count_nonzero(np.signbit(codes) | np.isin(codes, category.missing_codes)))  # see MISSING_CODE
    return np.array(counts, np.int64)


def _estimate_missing_fraction(
    feature: NumericFeature | CategoricalFeature, edges: np.ndarray, fractions: np.ndarray
) -> float:
    """Return the fraction of training rows in which `feature` was missing, or an upper bound on it."""
    if isinstance(feature, NumericFeature):
        return float(fractions[-1])
    # Levels from this code on share one bin, in order of falling frequency.
    pooled_code = int(np.isfinite(edges).sum())
    return sum(fractions[min(code, pooled_code)] / max(code - pooled_code + 1, 1) for code in feature.missing_codes)


def _sample_indices(count: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    return np.arange(count) if count <= max_count else np.sort(rng.choice(count, max_count, replace=False))


def _find_numeric_edges(values: np.ndarray) -> np.ndarray:
    """Deciles. A value that a twentieth of the rows share gets a bin to itself."""
    values = np.sort(values[~np.isnan(values)])
    deciles = np.unique(values[np.arange(1, 10) * len(values) // 10]) if len(values) else values
    counts = np.searchsorted(values, deciles, "right") - np.searchsorted(values, deciles)
    return np.union1d(deciles, np.nextafter(deciles[counts > max(len(values) / 20, 1)], np.float32(-np.inf)))


def _find_category_edges(codes: np.ndarray) -> np.ndarray:
    """A bin for rare and unseen levels, and one for each common level. The other levels lie above."""
    common = np.count_nonzero(np.bincount(codes.astype(np.intp))[1:] >= _MIN_COMMON_LEVEL_ROWS)
    return np.arange(min(int(common), _MAX_COMMON_LEVELS) + 1)


def _build_histograms(edges: np.ndarray, features: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
    feature_count, bins = len(edges), edges.shape[1] + 2
    values = np.ascontiguousarray(features.T[:feature_count])
    bin_index = np.isnan(values) * np.uint8(bins - 1)
    for edge in edges.T:
        bin_index += values > edge[:, None]
    return np.array([np.bincount(row, weight, bins) for row in bin_index], np.float64).reshape(feature_count, bins)


def _describe_shift(
    feature: NumericFeature | CategoricalFeature, old: np.ndarray, new: np.ndarray, pooled_bin: int
) -> str:
    if isinstance(feature, CategoricalFeature):
        code = int((new - old).argmax())
        pooled_name = "new or rare values" if code == 0 else "less common values" if code == pooled_bin else None
        name = pooled_name or (repr(level[:40]) if (level := feature.levels[code - 1]) else "empty")
        return f"{name} in {new[code]:.0%} of rows, against {old[code]:.0%}"
    if abs(new[-1] - old[-1]) >= np.abs(new - old).sum() / 4:
        return f"empty in {new[-1]:.0%} of rows, against {old[-1]:.0%}"
    cdf_difference = (old[:-1] / old[:-1].sum() - new[:-1] / new[:-1].sum()).cumsum()
    up, down = cdf_difference.max(), -cdf_difference.min()
    if min(up, down) > max(up, down) / 2:
        return "spread differently"
    words = {"date": ("earlier", "later"), "boolean": ("true less often", "true more often")}
    return words.get(feature.kind, ("lower", "higher"))[int(up > down)]
