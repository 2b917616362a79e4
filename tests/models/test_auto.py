"""The default model against known uplift, with chains a third as long as its own."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from stress_scenarios import STRESS_SCENARIOS

import chainlift


@cache
def fit_scenario(name, row_count, model_name="auto"):
    """Return the fitted model, the test rows and their true uplift."""
    campaign = replace(STRESS_SCENARIOS[name], row_count=row_count).simulate(seed=7)
    model = chainlift.MODELS[model_name](control="control", **({"sweeps": 50} if model_name == "auto" else {}))
    train = campaign.train
    model.fit(train[campaign.features], train[campaign.stages], treatment=train.arm, sample_weight=train.weight)
    return model, campaign.test, campaign.true_uplift


def compute_mse(*case):
    model, test, true_uplift = fit_scenario(*case)
    return np.mean((model.predict(test) - true_uplift) ** 2)


@pytest.mark.parametrize("name", ["small-subgroups", "unrelated-arms"])
def test_mse_is_lower_than_the_s_learners(name):
    assert compute_mse(name, 25_000) < 0.8 * compute_mse(name, 25_000, "s-learner")


@pytest.mark.parametrize(("name", "row_count"), [("strong-confounding", 30_000), ("negative-sampling", 60_000)])
def test_uplift_has_calibrated_mean_and_slope(name, row_count):
    model, test, true_uplift = fit_scenario(name, row_count)
    uplift = model.predict(test)[:, 0]
    assert uplift.mean() == pytest.approx(true_uplift.mean(), abs=0.01)
    assert np.polyfit(uplift, true_uplift[:, 0], 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("name", ["null-effect", "constant-effect"])
def test_homogeneous_effect_gives_no_spurious_heterogeneity(name):
    model, test, true_uplift = fit_scenario(name, 40_000)
    uplift = model.predict(test)
    assert uplift.mean() == pytest.approx(true_uplift.mean(), abs=0.007)
    assert uplift.std() < 0.004


def test_model_can_be_pickled_after_predicting():
    model, test, _ = fit_scenario("null-effect", 40_000)
    np.testing.assert_array_equal(model.predict(test[:50]), pickle.loads(pickle.dumps(model)).predict(test[:50]))


@pytest.mark.parametrize("settings", [{"sweeps": 0}, {"chains": 1.5}, {"flexibility": -1}, {"max_rows": 3}])
def test_error_names_the_invalid_setting(settings):
    with pytest.raises(chainlift.DataError, match=next(iter(settings))):
        chainlift.Auto(**settings).fit(np.arange(20.0)[:, None], np.arange(20) % 2)


@pytest.mark.parametrize("design", ["strata", "propensity"])
def test_reweighting_removes_confounding_by_a_design_variable(design):
    """`wave` is no feature, and raises both treatment and outcome. The effect is 0, and the naive estimate 0.18."""
    rng = np.random.default_rng(0)
    features, wave = rng.normal(size=(6_000, 2)), rng.integers(2, size=6_000)
    is_treated = rng.random(6_000) < 0.2 + 0.6 * wave
    design_values = wave if design == "strata" else np.where(is_treated == wave, 0.8, 0.2)
    outcome = rng.random(6_000) < 0.1 + 0.3 * wave
    model = chainlift.Auto(sweeps=10).fit(features, outcome, treatment=is_treated, **{design: design_values})
    assert model.predict(features).mean() == pytest.approx(0, abs=0.035)


def test_chains_do_not_diverge_under_separation():
    rng = np.random.default_rng(0)
    features, is_treated = rng.normal(size=(12_000, 3)), rng.integers(2, size=12_000)
    reached = np.column_stack([is_treated & (features[:, 0] > 0), features[:, 1] > 0]).cumprod(axis=1)
    model = chainlift.Auto(sweeps=30, random_state=0)  # a chain without rollback diverges on this seed
    model.fit(features[:10_000], reached[:10_000], treatment=is_treated[:10_000])
    assert np.abs(model.predict(features[10_000:])[:, 0] - (features[10_000:, :2] > 0).all(axis=1)).mean() < 0.02
