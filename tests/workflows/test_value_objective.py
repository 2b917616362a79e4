"""With a value column, uplift is learned and evaluated in value."""

import numpy as np
import pandas as pd
import pytest
from common import is_near
from learners import SharedValueLearner

import chainlift

ROLES = {"treatment": "offer", "control": "none", "value": "revenue"}


def create_log(row_count, effect=lambda tenure: np.where(tenure > 6, 12, -4), seed=0):
    """Every customer has revenue, so the only stage is constant."""
    rng = np.random.default_rng(seed)
    tenure, size, treated = rng.uniform(0, 10, row_count), rng.random(row_count), rng.random(row_count) < 0.4
    revenue = rng.normal(100 + 60 * size + treated * effect(tenure), 12)
    offer = np.where(treated, "gift", "none")
    return pd.DataFrame({"tenure": tenure, "size": size, "offer": offer, "revenue": revenue})


@pytest.fixture(scope="module")
def log():
    return create_log(8_000)


@pytest.fixture(scope="module")
def result(log):
    return chainlift.run(log, model="s-learner", **ROLES, cost={"gift": 10})


def test_the_plan_finds_the_segment_whose_effect_just_exceeds_the_cost(log, result):
    treated = result.plan.table.to_pandas().arm == "gift"
    assert (treated == (log.tenure > 6)).mean() > 0.95
    assert is_near(result.evaluation.plan.gain, 2 * treated.sum())


def test_segments_and_ranking_metrics_are_in_value_before_costs(result):
    first, *_, last = (segment for segment in result.evaluation.responders.segments if segment.feature == "tenure")
    assert is_near(first.effect, -4) and is_near(last.effect, 12)
    (quality,) = result.evaluation.quality
    assert quality.outcome == "revenue" and is_near(quality.top_uplift, 12) and is_near(quality.slope, 1)


def test_the_saved_and_exported_models_predict_the_same_value(log, result, tmp_path):
    result.model.save(tmp_path / "model.chainlift")
    loaded = chainlift.load(tmp_path / "model.chainlift")
    np.testing.assert_allclose(loaded.predict_value(log), result.model.predict_value(log), rtol=1e-6)
    chainlift.to_onnx(loaded, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    (value,) = session.run(["value"], {name: log[name].to_numpy() for name in ("tenure", "size")})
    np.testing.assert_allclose(value, loaded.predict_value(log), rtol=1e-5)


def test_the_loss_in_compare_and_tune_is_that_of_uplift_in_value(log):
    variance = 16**2 * 0.4 * 0.6
    loss = chainlift.compare(log[:4_000], models={"quick": SharedValueLearner()}, **ROLES).models["quick"].loss
    assert loss.value == pytest.approx(-variance, rel=0.3)
    pytest.importorskip("optuna")
    assert chainlift.tune(log[:4_000], model="s-learner", trials=1, **ROLES).tuned.value == pytest.approx(
        -variance, rel=0.4
    )


def test_a_later_experiment_calibrates_uplift_in_value(result):
    later = create_log(8_000, lambda tenure: np.where(tenure > 6, 7, 3), seed=1)
    uplift = np.diff(chainlift.calibrate(result.model, later).predict_value(later))[:, 0]
    assert [uplift[later.tenure > 6].mean(), uplift[later.tenure < 6].mean()] == pytest.approx([7, 3], abs=1)
