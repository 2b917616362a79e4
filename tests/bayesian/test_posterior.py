"""Each customer's interval, and the convergence diagnostics."""

from pathlib import Path

import numpy as np
import pytest
from common import ROLES
from scipy.signal import lfilter
from scoring import compute_coverage

import chainlift
from chainlift.bayesian.diagnostics import compute_convergence

SAVED_DIRECTORY = Path(__file__).parents[1] / "models" / "saved"


@pytest.fixture(scope="module")
def model():
    return chainlift.fit(chainlift.simulate(15_000, seed=3).table, settings={"sweeps": 120}, **ROLES)


@pytest.fixture(scope="module")
def customers():
    return chainlift.simulate(2_000, seed=4)


@pytest.mark.parametrize("stage", [0, 1])
def test_intervals_cover_the_true_uplift_and_are_narrower_than_its_range(model, customers, stage):
    low, high = model.predict_interval(customers.table, stage=stage)
    truth = customers.funnel[:, 1:, stage] - customers.funnel[:, :1, stage]
    assert 0.8 < compute_coverage(low, high, truth) < 0.99
    assert np.mean(high - low) < np.diff(np.quantile(truth, [0.05, 0.95]))[0]


@pytest.mark.parametrize("stage", [None, "click", "value"])
def test_intervals_are_nested_around_the_prediction(model, customers, stage):
    (low, high), (inner_low, inner_high) = (
        model.predict_interval(customers.table, level, stage) for level in (0.9, 0.5)
    )
    assert (np.diff([low, inner_low, model.predict(customers.table, stage), inner_high, high], axis=0) > 0).all()


def test_a_saved_model_keeps_its_draws_and_diagnostics(model, customers, tmp_path):
    model.save(path := tmp_path / "model.chainlift")
    loaded = chainlift.load(path)
    np.testing.assert_array_equal(loaded.predict_interval(customers.table), model.predict_interval(customers.table))
    assert loaded.diagnostics_ == model.diagnostics_
    assert 0.95 < loaded.diagnostics_["r_hat"] < 1.5 and 4 < loaded.diagnostics_["effective_sample_size"] <= 80


def test_score_adds_the_bounds_of_each_uplift(model, customers):
    scores, plain = (
        chainlift.score(model, customers.table, **options) for options in ({"intervals": True, "level": 0.8}, {})
    )
    assert scores.select(plain.column_names) == plain
    for stage in ("click", "order", "value"):
        for side, expected in zip(("low", "high"), model.predict_interval(customers.table, 0.8, stage), strict=True):
            np.testing.assert_allclose(scores[f"uplift_{stage}_coupon_b_{side}"], expected[:, 1], atol=1e-5)


@pytest.mark.parametrize("name", ["auto", "t-learner"])
def test_a_model_without_draws_says_so(name, customers):
    model = chainlift.load(SAVED_DIRECTORY / f"{name}.chainlift")
    assert model.diagnostics_ is None
    for call in (model.predict_interval, lambda table: chainlift.score(model, table, intervals=True)):
        with pytest.raises(chainlift.DataError, match="holds no posterior draws"):
            call(customers.table)


@pytest.mark.parametrize("level", [0, 1, 90, float("nan")])
def test_a_level_must_be_a_probability(model, customers, level):
    with pytest.raises(chainlift.DataError, match="level must be a probability"):
        model.predict_interval(customers.table, level)


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.8])
def test_effective_sample_size_matches_an_autoregressive_process(correlation):
    draws = lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(100, 4, 500)))[:, :, 100:]
    r_hat, sample_size = compute_convergence(draws)
    assert np.median(sample_size) == pytest.approx(1_600 * (1 - correlation) / (1 + correlation), rel=0.12)
    assert np.median(r_hat) < 1.03


def test_r_hat_shows_chains_that_differ_and_a_chain_that_drifts():
    draws = np.random.default_rng(0).normal(size=(100, 2, 40))
    for shift in (np.array([[0], [2]]), np.linspace(0, 4, 40)):
        assert np.median(compute_convergence(draws + shift)[0]) > 1.25


def test_intervals_allow_for_large_randomized_clusters():
    """The effect's standard error is 0.6 * sqrt(4 / 40), or 0.19, and would be 0.06 with a design effect of 3."""
    rng, cluster = np.random.default_rng(0), np.arange(4_000) // 100
    x, outcome = rng.normal(size=(4_000, 2)), rng.normal(size=4_000) + 0.6 * rng.normal(size=40)[cluster]
    low, high = chainlift.Auto(sweeps=30).fit(x, outcome, treatment=cluster % 2, groups=cluster).predict_interval(x)
    assert np.mean(high - low) / (2 * 1.645) == pytest.approx(0.21, rel=0.3)


def test_a_large_offset_does_not_widen_intervals():
    rng = np.random.default_rng(0)
    x, arm, outcome = rng.normal(size=(2_000, 2)), rng.integers(2, size=2_000), rng.normal(1e8, size=2_000)
    assert np.diff(chainlift.Auto(sweeps=20).fit(x, outcome, treatment=arm).predict_interval(x), axis=0).mean() < 0.4
