"""Sampling one candidate for each request."""

from dataclasses import dataclass

import numpy as np

from chainlift.decide.hashed_random import hash_uniform
from chainlift.errors import DataError


@dataclass(frozen=True)
class Choice:
    rank: np.ndarray  # (candidates,) within the request, from 1
    chosen: np.ndarray  # (candidates,) boolean
    propensity: np.ndarray  # (candidates,) the probability of being chosen


def choose_candidates(value: np.ndarray, request_keys: np.ndarray, temperature: float, seed: int) -> Choice:
    """Rank by `value`, and sample one candidate per request in proportion to value ** (1 / temperature).

    At temperature 0, or where no value is positive, the sample is uniform over the candidates with the maximum value.
    A request's random number depends only on its key and `seed`.
    """
    if not 0 <= temperature < np.inf:
        raise DataError(f"--temperature must be 0, to take the best, or a positive number, but is {temperature}.")
    order = np.lexsort((-value, request_keys))
    keys, start, request = np.unique(request_keys[order], return_index=True, return_inverse=True)
    value = value[order]
    max_value = value[start][request]
    weight = (value == max_value).astype(np.float64)
    if temperature:
        weight[value > 0] = (value[value > 0] / max_value[value > 0]) ** (1 / temperature)
    probability = weight / np.bincount(request, weight)[request]

    cumulative = probability.cumsum() - probability
    is_below = (cumulative - cumulative[start][request] < hash_uniform(keys, seed, 0, 1)[0][request]) & (
        probability > 0
    )
    rank = np.arange(len(value)) - start[request] + 1
    inverse = np.argsort(order)
    return Choice(rank[inverse], (rank == np.bincount(request, is_below)[request])[inverse], probability[inverse])
