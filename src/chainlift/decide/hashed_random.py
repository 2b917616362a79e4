"""Random numbers hashed from a seed and a unit's key, so that they are the same in any order, batch or process."""

from functools import lru_cache

import numpy as np

TIE_TOLERANCE = 1e-8  # gains whose relative difference is smaller are tied
# The same for a model's predictions. A network's differ between runtimes by far more than TIE_TOLERANCE, and a shadow
# price would then select all or none of a large tie.
PREDICTION_JITTER = 1e-3
ZERO_GAIN_PENALTY = 1e-100  # the maximum subtracted from a gain of zero, so that control always wins that tie

PLAN, HOLDOUT, EXPLORE = range(3)
GROUPS = ("plan", "holdout", "explore")

_FIRST_GROUP_STREAM, _FIRST_TIE_STREAM, _FIRST_JITTER_STREAM = 1, 3, 2**32
_CHUNK_ROWS = 2**16
_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer in place."""
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


@lru_cache
def _compute_salts(seed: int, first_stream: int, stream_count: int) -> np.ndarray:
    streams = np.arange(first_stream, first_stream + stream_count, dtype=np.uint64)
    return _mix_bits((streams + _mix_bits(np.array([seed % 2**64], np.uint64))) * _SPLITMIX_INCREMENT)[:, None]


def hash_uniform(keys: np.ndarray, seed: int, first_stream: int, stream_count: int) -> np.ndarray:
    """Return independent uniform draws from (0, 1], of shape (stream_count, keys)."""
    bits = _mix_bits(keys * _SPLITMIX_INCREMENT + _compute_salts(seed, first_stream, stream_count))
    return ((bits >> np.uint64(11)).view(np.int64) + 1) * 2.0**-53


def break_ties(gain: np.ndarray, keys: np.ndarray, seed: int, tolerance: float = TIE_TOLERANCE) -> np.ndarray:
    """Return `gain` (treated arms, units) plus a hashed fraction up to `tolerance`, so that prices resolve all ties."""
    uniform = hash_uniform(keys, seed, _FIRST_TIE_STREAM, len(gain))
    return gain + uniform * (tolerance * np.abs(gain) - ZERO_GAIN_PENALTY)


def jitter_gains(gain: np.ndarray, keys: np.ndarray, seed: int, jitter: float) -> np.ndarray:
    """Reduce `gain` (rows, treated arms) in place by a hashed fraction up to `jitter`."""
    for start in range(0, len(gain) if jitter else 0, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        gain[rows] -= (
            jitter * np.abs(gain[rows]) * hash_uniform(keys[rows], seed, _FIRST_JITTER_STREAM, gain.shape[1]).T
        )
    return gain


def draw_groups(
    keys: np.ndarray, eligible: np.ndarray, seed: int, holdout: float, explore: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's group, and its arm: uniform over control and `eligible` in EXPLORE, and otherwise control."""
    group_draw, arm_draw = hash_uniform(keys, seed, _FIRST_GROUP_STREAM, 2)
    group = np.where(group_draw <= holdout, HOLDOUT, np.where(group_draw > 1 - explore, EXPLORE, PLAN)).astype(np.int8)
    exploring = np.flatnonzero(group == EXPLORE)
    cumulative_count = eligible[exploring].cumsum(axis=1)
    rank = np.ceil(arm_draw[exploring] * (cumulative_count[:, -1] + 1)) - 1
    arm = np.zeros(len(keys), np.intp)
    arm[exploring] = (cumulative_count < rank[:, None]).sum(axis=1) + (rank > 0)
    return group, arm


def compute_propensity(
    arm: np.ndarray, policy_arm: np.ndarray, eligible: np.ndarray, holdout: float, explore: float
) -> np.ndarray:
    """Return each unit's probability of `arm`, marginal over its group. `policy_arm` is its arm in the PLAN group."""
    return holdout * (arm == 0) + explore / (eligible.sum(axis=1) + 1) + (1 - holdout - explore) * (arm == policy_arm)
