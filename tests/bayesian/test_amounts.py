"""The value given the last stage, and continuous outcomes, against known means."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from learners import SharedValueLearner
from scoring import compute_coverage, compute_normalized_mse
from value_scenarios import VALUE_SCENARIOS

import chainlift
from chainlift.bayesian.amount_likelihood import compute_amount_derivatives
from chainlift.bayesian.links import AmountLink


@cache
def fit_scenario(name, model_name="auto"):
    experiment = VALUE_SCENARIOS[name].simulate(seed=11)
    model = chainlift.MODELS[model_name](
        **({"sweeps": 150 if name == "heteroskedastic" else 60} if model_name == "auto" else {})
    )
    return experiment.fit_model(model), experiment.test_features, experiment.true_uplift


def compute_error(*case):
    model, test, true_uplift = fit_scenario(*case)
    return compute_normalized_mse(model.predict(test, stage="value"), true_uplift)


def fit_order_value(mean_order_value):
    rng = np.random.default_rng(0)
    x, arm, bought = rng.normal(size=(20_000, 2)), rng.integers(2, size=20_000), rng.random(20_000) < 0.2
    value = bought * mean_order_value(x, arm) * rng.gamma(3, 1 / 3, 20_000)
    model = SharedValueLearner().fit(x, bought, treatment=arm, value=value)
    return x, model.predict_value(x) / model.predict_funnel(x)[:, :, 0]


def test_shared_value_model_stays_near_the_pooled_mean_when_nothing_predicts_it():
    order_value = fit_order_value(lambda x, arm: 50)[1]
    assert order_value.std() < 2 and order_value.mean() == pytest.approx(50, rel=0.03)


def test_shared_value_model_follows_the_arm():
    assert fit_order_value(lambda x, arm: 50 - 15 * arm)[1].mean(axis=0) == pytest.approx([50, 35], rel=0.05)


def test_shared_value_model_follows_the_row_and_may_be_negative():
    x, order_value = fit_order_value(lambda x, arm: 20 * x[:, 0])
    assert np.corrcoef(order_value[:, 0], x[:, 0])[0, 1] > 0.9 and order_value.min() < -10


@pytest.mark.parametrize("name", ["basket-lift", "longer-tail", "counts", "signed", "heteroskedastic", "targeted"])
def test_default_model_recovers_uplift_in_the_mean_amount(name):
    assert compute_error(name) < 0.35


def test_a_tree_model_finds_a_lift_in_basket_size():
    assert compute_error("basket-lift", "s-learner") < 0.6


@pytest.mark.parametrize(
    "model_name", ["s-learner", "t-learner", "x-learner", "dr-learner", "r-learner", "causal-forest"]
)
def test_tree_models_fit_a_continuous_outcome(model_name, tmp_path):
    model, test, _ = fit_scenario("signed", model_name)
    assert compute_error("signed", model_name) < 0.7
    model.save(tmp_path / "model.chainlift")
    np.testing.assert_allclose(
        chainlift.load(tmp_path / "model.chainlift").predict(test), model.predict(test), atol=1e-6
    )


def test_value_intervals_cover_the_true_uplift():
    cases = [fit_scenario(name) for name in ("basket-lift", "counts", "signed", "heteroskedastic", "targeted")]
    bounds = [(model.predict_interval(test, 0.5, stage="value"), truth) for model, test, truth in cases]
    assert 0.45 < np.mean([compute_coverage(*interval, truth) for interval, truth in bounds]) < 0.85


def test_noisy_rows_get_little_weight():
    """The noise's standard deviation is exp(noise0), so an unweighted fit has about 50 times the variance."""
    assert compute_error("heteroskedastic") < 0.03


def test_a_continuous_outcome_is_the_default_of_predict_and_score():
    model, test, _ = fit_scenario("signed")
    np.testing.assert_array_equal(model.predict(test), np.diff(model.predict_value(test)))
    other = replace(VALUE_SCENARIOS["signed"], row_count=2_000).simulate(seed=12)
    assert model.score(other.features, other.value, treatment=other.treatment) == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e9, 0), (1, 1e7)])
def test_uplift_follows_the_units_of_the_outcome(scale, shift):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(1_000, 2)), rng.integers(2, size=1_000)
    outcome = (x[:, 0] + arm + 0.3 * rng.normal(size=1_000)) * scale + shift
    assert chainlift.Auto(sweeps=20).fit(x, outcome, treatment=arm).predict(x).mean() == pytest.approx(scale, rel=0.1)


def test_fixed_prices_are_recovered():
    rng = np.random.default_rng(0)
    x, arm, bought = rng.normal(size=(2_000, 2)), rng.integers(2, size=2_000), rng.random(2_000) < 0.3
    model = chainlift.Auto(sweeps=30).fit(x, bought, treatment=arm, value=bought * (50 - 10 * arm))
    np.testing.assert_allclose(model.predict_value(x) / model.predict_funnel(x)[:, :, 0] - [50, 40], 0, atol=0.1)


def test_a_blank_in_a_continuous_outcome_is_an_error():
    with pytest.raises(chainlift.DataError, match=r"'revenue'.* row 3"):
        chainlift.Auto().fit(np.eye(4), pd.Series([1.5, 2, None, 4], name="revenue"), treatment=[0, 1, 0, 1])


@pytest.mark.parametrize("curvature", [0.0, 0.7])
def test_gradient_is_that_of_the_gaussian_log_likelihood(curvature):
    rng, link = np.random.default_rng(0), AmountLink(0.0, 1.0, curvature, -9.0, 9.0)
    (linear, log_variance, amounts), weights = rng.normal(scale=0.5, size=(3, 50)), rng.random(50)

    def compute_log_likelihood(predictor):
        return -weights * (amounts - link.compute_mean(predictor)) ** 2 / (2 * np.exp(log_variance))

    expected = (compute_log_likelihood(linear + 1e-6) - compute_log_likelihood(linear - 1e-6)) / 2e-6
    gradient = compute_amount_derivatives(linear, log_variance, amounts, weights, link).gradient[0]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_an_effect_in_a_rare_tail_is_not_lost_to_the_root_transform(monkeypatch):
    """The offer multiplies one amount in twenty by five. The test for such a change is disabled, as if it missed."""
    monkeypatch.setattr("chainlift.bayesian.root_transform._has_varying_shape", lambda *_: False)
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(6_000, 2)), rng.integers(2, size=6_000)
    amount = rng.lognormal(3, 1, 6_000) * np.where(arm * (rng.random(6_000) < 0.05), 5, 1)
    model = chainlift.Auto(sweeps=40).fit(x, amount, treatment=arm)
    assert model.predict(x).mean() == pytest.approx(amount[arm == 1].mean() - amount[arm == 0].mean(), abs=1.5)


@pytest.mark.parametrize("values", [[1, 2], [-1, 1], [0, 1, 0, 1, -9]])
def test_a_miscoded_binary_outcome_raises_a_warning(values):
    with pytest.warns(chainlift.DataWarning, match="read as a continuous outcome"):
        chainlift.Auto(sweeps=2).fit(np.zeros((60, 1)), np.resize(values, 60), treatment=np.arange(60) // 30)
