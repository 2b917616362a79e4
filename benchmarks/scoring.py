"""Metrics that compare predicted with true uplift. Both arrays have shape (rows, treated arms)."""

from itertools import combinations

import numpy as np

BUDGET_FRACTIONS = np.linspace(0.1, 0.5, 5)  # of the cost of giving every row the last arm
SHADOW_PRICE_COUNT = 200


def compute_rmse(predicted, true):
    return np.sqrt(np.mean((predicted - true) ** 2))


def compute_normalized_mse(predicted, true):
    """Divide the MSE by the variance of true uplift, so that each arm's true average effect scores 1."""
    return compute_rmse(predicted, true) ** 2 / true.var(axis=0).mean()


def compute_calibration_slope(predicted, true):
    """Regress true on predicted uplift within arms. 1 is calibrated; NaN means that either is constant."""
    if min(predicted.std(axis=0).max(), true.std(axis=0).max()) < 1e-9:
        return np.nan
    centered = predicted - predicted.mean(axis=0)
    return (centered * true).sum() / (centered**2).sum()


def compute_policy_gains(predicted, true):
    """Return the true gain per row, at each of BUDGET_FRACTIONS, of the policy that maximises predicted gain.

    Arm k costs k. Each shadow price gives one point of the gain curve, and interpolating between two points randomises
    between their policies, which also resolves ties. chainlift's allocator is not used, since it is under test.
    """
    predicted, true = (np.pad(uplift.astype(float), ((0, 0), (1, 0))) for uplift in (predicted, true))
    costs = np.arange(predicted.shape[1])
    slopes = np.concatenate([(predicted[:, j] - predicted[:, i]) / (j - i) for i, j in combinations(costs, 2)])
    breakpoints = np.quantile(np.append(slopes[slopes > 0], 0), np.linspace(1, 0, SHADOW_PRICE_COUNT), method="lower")
    curve = []
    for shadow_price in breakpoints * (1 + 1e-9):  # just above each breakpoint, so rounding cannot decide a tie
        arm = (predicted - shadow_price * costs).argmax(axis=1)
        curve.append((arm.mean() / costs[-1], true[np.arange(len(arm)), arm].mean()))
    return np.interp(BUDGET_FRACTIONS, *np.transpose(curve))


def compute_policy_regret(predicted, true):
    """Return the fraction of the oracle policy's gain that is lost by allocating on `predicted`."""
    return 1 - compute_policy_gains(predicted, true).sum() / compute_policy_gains(true, true).sum()


def compute_coverage(low, high, true):
    return np.mean((low <= true) & (true <= high))
