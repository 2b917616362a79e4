"""AUUC and Qini as CausalML 0.19 and scikit-uplift 0.5 compute them by default, for comparison with published results.

Each metric takes the outcome, the score and the treatment indicator, all (rows,), of an experiment with both arms.
"""

from collections.abc import Callable

import numpy as np

from chainlift.errors import DataError, warn_about_data

# (2, 2, points): the cumulative row count and outcome sum, each for treated and control, by decreasing score.
Totals = np.ndarray


def compute_causalml_auuc(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> float:
    """Return the gain curve's mean over the absolute value of its last point. Random targeting scores 0.5 or -0.5."""
    totals = _interpolate_totals(y, score, treated)
    uplift = _fill_from_origin(np.subtract(*_compute_means(totals)), (totals[0] > 0).all(axis=0))
    gain = uplift * np.arange(len(uplift))
    return _normalize(gain.mean(), abs(gain[-1]))


def compute_causalml_qini(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> float:
    """Return the Qini curve's mean height above the diagonal, over the absolute value of its last point."""
    totals = _interpolate_totals(y, score, treated)
    curve = _fill_from_origin(_compute_qini_curve(totals), totals[0, 1] > 0)
    return _normalize(curve.mean() - curve[-1] / 2, abs(curve[-1]))


def compute_sklift_auuc(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> float:
    """Return the gain curve's area above the diagonal, as a fraction of that of an oracle that knows each outcome."""
    responders_first = y[~treated].sum() > (1 - y[treated]).sum()
    oracle_score = 2 * (y == treated) + (y if responders_first else treated)
    return _compute_area_ratio(_compute_gain_curve, y, score, oracle_score, treated)


def compute_sklift_qini(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> float:
    return _compute_area_ratio(_compute_qini_curve, y, score, np.where(treated, y, -y), treated)


def _accumulate_totals(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, Totals]:
    """Return the row count and the totals at the origin and at the end of each run of tied scores."""
    order = np.argsort(score)[::-1]
    y, score, is_in_arm = y[order], score[order], np.array([treated[order], ~treated[order]])
    row_counts = np.flatnonzero(np.r_[True, score[1:] != score[:-1], True])
    totals = np.cumulative_sum(np.array([is_in_arm, is_in_arm * y]), axis=2, include_initial=True)
    return row_counts, totals.take(row_counts, axis=2)


def _interpolate_totals(y: np.ndarray, score: np.ndarray, treated: np.ndarray) -> Totals:
    """Return the totals after each row, interpolated linearly within each run of tied scores."""
    row_counts, totals = _accumulate_totals(y, score, treated)
    return np.array([[np.interp(np.arange(1, len(y) + 1), row_counts, total) for total in pair] for pair in totals])


def _compute_means(totals: Totals) -> np.ndarray:
    """Return the treated and control means. That of an arm with no rows yet is 0."""
    return totals[1] / np.where(totals[0] > 0, totals[0], 1)


def _compute_gain_curve(totals: Totals) -> np.ndarray:
    return np.subtract(*_compute_means(totals)) * totals[0].sum(axis=0)


def _compute_qini_curve(totals: Totals) -> np.ndarray:
    (treated_count, _), (treated_sum, _) = totals
    return treated_sum - _compute_means(totals)[1] * treated_count


def _fill_from_origin(curve: np.ndarray, is_defined: np.ndarray) -> np.ndarray:
    """Prepend the origin, and interpolate linearly from it to the first defined point."""
    return np.interp(np.arange(len(curve) + 1), np.r_[0, np.flatnonzero(is_defined) + 1], np.r_[0, curve[is_defined]])


def _compute_area_ratio(
    curve: Callable[[Totals], np.ndarray], y: np.ndarray, score: np.ndarray, oracle: np.ndarray, treated: np.ndarray
) -> float:
    if len(invalid := y[(y != 0) & (y != 1)]):
        raise DataError(
            f"y must be 0 or 1 under the 'sklift' convention, but {len(invalid):,} rows are not, such as "
            f"{invalid[0]:g}. For a continuous outcome, omit convention."
        )

    def compute_area(ranking_score: np.ndarray) -> float:
        row_counts, totals = _accumulate_totals(y, ranking_score, treated)
        heights = curve(totals)
        return float(np.trapezoid(heights, row_counts) - heights[-1] * len(y) / 2)

    return _normalize(compute_area(score), compute_area(oracle))


def _normalize(area: float, scale: float) -> float:
    if scale == 0:
        message = "This convention divides by a value that is 0 on these rows. Omit convention for a finite result."
        warn_about_data(message)
        return np.nan
    return float(area / scale)


AUUC = {"causalml": compute_causalml_auuc, "sklift": compute_sklift_auuc}
QINI = {"causalml": compute_causalml_qini, "sklift": compute_sklift_qini}
