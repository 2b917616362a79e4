import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from chainlift import MODELS, DataError, load, simulate
from chainlift.models.trees import base_learner
from chainlift.models.trees import pseudo_outcomes as effect_learning
from chainlift.models.trees.pseudo_outcomes import Contrast

PSEUDO_OUTCOME_LEARNERS = ["x-learner", "dr-learner", "r-learner"]
META_LEARNERS = ["s-learner", "t-learner", *PSEUDO_OUTCOME_LEARNERS]
TREE_MODELS = [*META_LEARNERS, "causal-forest"]

simulate_cached = cache(simulate)


def predict_uplift(name, row_count, scenario, **settings):
    """Return the predicted and the true uplift at the last stage, on a test set."""
    training, test = simulate_cached(row_count, seed=1, **scenario), simulate_cached(3_000, seed=2, **scenario)
    model = MODELS[name](control="none", **settings).fit(
        training.table.select(training.features),
        training.table.select(training.stages),
        treatment=training.table["offer"],
        propensity=training.propensity,
    )
    return model.predict(test.table), test.funnel[:, 1:, -1] - test.funnel[:, :1, -1]


def compute_relative_mse(predicted, expected):
    """Predicting each arm's average effect gives 1."""
    return np.mean((predicted - expected) ** 2) / expected.var(axis=0).mean()


@pytest.mark.parametrize("name", TREE_MODELS)
def test_trees_recover_heterogeneous_effects(name):
    assert compute_relative_mse(*predict_uplift(name, 30_000, {"effect": 1.5})) < 0.6


@pytest.mark.parametrize("name", ["s-learner", "t-learner", "r-learner"])
def test_networks_recover_heterogeneous_effects(name):
    assert (
        compute_relative_mse(*predict_uplift(name, 12_000, {"effect": 2, "arms": 2, "stages": 1}, base="network")) < 0.7
    )


@pytest.mark.parametrize("name", TREE_MODELS)
def test_the_best_arm_is_identified_among_noise_features(name):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(15_000, 12)), rng.integers(3, size=15_000)
    y = rng.random(15_000) < 0.3 + 0.2 * (arm == np.where(x[:, 0] > 0, 1, 2))
    test = rng.normal(size=(1_000, 12))
    uplift = MODELS[name](control=0).fit(x, y, treatment=arm).predict(test)
    assert np.mean(uplift.argmax(axis=1) == (test[:, 0] < 0)) > 0.9


@pytest.mark.parametrize("name", TREE_MODELS)
def test_a_small_control_arm_gives_no_spurious_uplift(name):
    predicted, _ = predict_uplift(name, 30_000, {"effect": 0, "arms": 2, "control_share": 0.15})
    assert abs(predicted).mean() < 0.02


@pytest.mark.parametrize("name", TREE_MODELS)
def test_confounded_assignment_gives_no_spurious_uplift(name):
    scenario = {"effect": 0, "targeting": 2.0}
    order_rates = simulate_cached(30_000, seed=1, **scenario).table.to_pandas().groupby("offer")["order"].mean()
    assert order_rates["coupon_b"] - order_rates["none"] > 0.02
    assert abs(predict_uplift(name, 30_000, scenario)[0].mean(axis=0)).max() < 0.01


@pytest.mark.parametrize("name", ["s-learner", "dr-learner"])
def test_subsampling_a_large_dataset_is_unbiased(name, monkeypatch):
    for module in (effect_learning, base_learner):
        monkeypatch.setattr(module, "MAX_TRAINING_ROWS", 9_000)
    predicted, expected = predict_uplift(name, 30_000, {"effect": 1.5})
    np.testing.assert_allclose(predicted.mean(axis=0), expected.mean(axis=0), atol=0.015)


def test_a_pseudo_outcome_learner_on_networks_round_trips(tmp_path):
    training = simulate_cached(600, arms=2, stages=1)
    model = MODELS["dr-learner"](control="none", base="network")
    model.fit(
        training.table.select(training.features), training.table["order"], treatment=training.table["offer"]
    ).save(tmp_path / "m")
    np.testing.assert_array_equal(
        load(tmp_path / "m").predict_funnel(training.table), model.predict_funnel(training.table)
    )


def compute_mean_pseudo_outcome(name, control_mean, treated_mean):
    """Over ten rows in exact proportion: a fifth are treated, and the true means are 0.25 and 0.5."""
    is_treated, outcome = np.arange(10) < 2, np.isin(np.arange(10), [0, 2, 3])
    target, weight = MODELS[name].compute_pseudo_outcomes(
        Contrast(outcome, is_treated, 0.2, np.full(10, control_mean), np.full(10, treated_mean))
    )
    return np.average(target, weights=weight)


@pytest.mark.parametrize("name", PSEUDO_OUTCOME_LEARNERS)
def test_pseudo_outcomes_average_to_the_effect(name):
    assert compute_mean_pseudo_outcome(name, 0.25, 0.5) == pytest.approx(0.25)


@pytest.mark.parametrize("name", ["dr-learner", "r-learner"])
def test_dr_and_r_learners_are_robust_to_a_misspecified_outcome_model(name):
    assert compute_mean_pseudo_outcome(name, 0.9, 0.1) == pytest.approx(0.25)


def test_x_learner_weights_the_larger_arms_outcome_model_more():
    assert compute_mean_pseudo_outcome("x-learner", 0.25, 0.6) == pytest.approx(0.25 + 0.2 * 0.1)
    assert compute_mean_pseudo_outcome("x-learner", 0.15, 0.5) == pytest.approx(0.25 + 0.8 * 0.1)


@pytest.mark.parametrize("name", TREE_MODELS)
def test_few_clusters_or_four_rows_can_be_fitted(name):
    rng = np.random.default_rng(0)
    x, y, arm = rng.normal(size=(2_000, 2)), rng.integers(2, size=2_000), np.arange(2_000) % 3
    for row_count, groups in ((2_000, np.zeros(2_000)), (2_000, arm), (4, None)):
        model = MODELS[name](control=0).fit(x[:row_count], y[:row_count], treatment=arm[:row_count], groups=groups)
        assert np.isfinite(model.predict(x)).all()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("s-learner", "base", "forest"),
        ("t-learner", "leaves", 1),
        ("x-learner", "learning_rate", 0),
        ("r-learner", "max_trees", 2.5),
        ("causal-forest", "trees", 0),
    ],
)
def test_the_error_names_an_invalid_setting(name, setting, value):
    with pytest.raises(DataError, match=f"{setting} .*{value}"):
        MODELS[name](**{setting: value}).fit(np.eye(4), [0, 1, 0, 1], treatment=[0, 0, 1, 1])


def test_tree_models_do_not_import_torch():
    code = f"import sys, chainlift; [chainlift.MODELS[name] for name in {TREE_MODELS}]; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
