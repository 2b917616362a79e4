import numpy as np
import pytest

from chainlift.decide.candidate_sampling import choose_candidates

REQUEST_COUNT = 20_000


@pytest.mark.parametrize(
    ("values", "temperature", "expected"),
    [
        ([1, 3, 2], 0, [0, 1, 0]),
        ([3, 1, 3], 0, [0.5, 0, 0.5]),
        ([1, 3, 4], 1, [1 / 8, 3 / 8, 4 / 8]),
        ([1, -3, 2], 0.5, [0.2, 0, 0.8]),
        ([-2, -1, -3], 1, [0, 1, 0]),
        ([1, 1e6, 2], 1e-4, [0, 1, 0]),
    ],
)
def test_selection_frequency_equals_the_logged_propensity(values, temperature, expected):
    requests = np.tile(np.arange(REQUEST_COUNT, dtype=np.uint64), 3)
    choice = choose_candidates(np.repeat(values, REQUEST_COUNT).astype(float), requests, temperature, seed=0)
    chosen = choice.chosen.reshape(3, -1)
    assert (chosen.sum(axis=0) == 1).all()
    np.testing.assert_allclose(choice.propensity, np.repeat(expected, REQUEST_COUNT))
    np.testing.assert_allclose(chosen.mean(axis=1), expected, atol=0.012)  # 3.4 standard errors


def test_a_requests_choice_depends_on_the_seed_and_on_no_other_request():
    rng = np.random.default_rng(0)
    value, request = rng.random(1_000), rng.integers(200, size=1_000).astype(np.uint64)
    full_choice, subset = choose_candidates(value, request, 1, seed=0), rng.permutation(np.flatnonzero(request % 2))
    np.testing.assert_array_equal(
        choose_candidates(value[subset], request[subset], 1, seed=0).chosen, full_choice.chosen[subset]
    )
    assert (choose_candidates(value, request, 1, seed=1).chosen != full_choice.chosen).any()
    is_outranked = (request[:, None] == request) & (value[:, None] < value)
    np.testing.assert_array_equal(full_choice.rank, is_outranked.sum(axis=1) + 1)
