"""The contract of every model. The tests are parametrized over the registry, so they also cover a new one."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

import chainlift
from chainlift import MODELS

ARMS = ["none", "a", "b"]
STAGES = ["click", "order"]
FEATURES = ["side", "age", "city", "member", "joined", "empty"]


def sample_experiment(row_count, seed=0):
    """Offer a adds 0.4 to the probability of a click where `side` is positive, and offer b where it is negative."""
    rng = np.random.default_rng(seed)
    side, arm = rng.normal(size=row_count), rng.integers(3, size=row_count)
    click = rng.random(row_count) < 0.3 + 0.4 * (arm == np.where(side > 0, 1, 2))
    order = click & (rng.random(row_count) < 0.7)
    table = {
        "side": side,
        "age": np.where(rng.random(row_count) < 0.2, np.nan, rng.integers(18, 80, row_count)),
        "city": np.where(rng.random(row_count) < 0.2, None, rng.choice(["Graz", "Leeds", "Lyon"], row_count)),
        "member": rng.random(row_count) < 0.3,
        "joined": np.datetime64("2024-01-01") + rng.integers(0, 900, row_count),
        "empty": np.nan,
    }
    return pd.DataFrame({**table, "offer": np.array(ARMS)[arm], "click": click, "order": order, "spend": 30.0 * order})


SMALL, LARGE, TEST = sample_experiment(600), sample_experiment(6_000, 1), sample_experiment(300, 2)[FEATURES]

pytestmark = pytest.mark.parametrize(
    "model_spec",
    [*MODELS, "t-learner network"],
)


def build_model(model_spec, epochs=1, **settings):
    name, *base = model_spec.split()
    model = MODELS[name](**{"control": "none", "random_state": 0, **settings})
    overrides = {"max_epochs": epochs, "sweeps": 3 * epochs, "min_leaf_rows": 30, **({"base": base[0]} if base else {})}
    return model.set_params(**{key: value for key, value in overrides.items() if key in model.get_params()})


def fit_model(model, rows, features=FEATURES, stages=STAGES, **arguments):
    return model.fit(rows[features], rows[stages], treatment=rows["offer"], **arguments)


@cache
def get_fitted_model(model_spec):
    return fit_model(build_model(model_spec), SMALL, value=SMALL["spend"])


def predict_valid_funnel(model, arm_count=3, stage_count=2, rows=TEST):
    funnel = model.predict_funnel(rows)
    assert funnel.shape == (len(rows), arm_count, stage_count)
    assert ((funnel >= 0) & (funnel <= 1)).all()
    assert (np.diff(funnel, axis=2) <= 0).all()
    return funnel


def assert_same_funnel(funnel, model_spec):
    np.testing.assert_allclose(funnel, get_fitted_model(model_spec).predict_funnel(TEST), atol=1e-5)


def test_probabilities_are_in_range_and_determine_uplift_and_value(model_spec):
    model = get_fitted_model(model_spec)
    funnel = predict_valid_funnel(model)
    assert (model.arms_, model.stages_) == (ARMS, STAGES)
    np.testing.assert_allclose(model.predict(TEST), funnel[:, 1:, 1] - funnel[:, :1, 1])
    np.testing.assert_allclose(model.predict(TEST, "click"), funnel[:, 1:, 0] - funnel[:, :1, 0])
    np.testing.assert_allclose(model.predict_value(TEST), 30 * funnel[:, :, 1], rtol=1e-5)


def test_a_clone_in_a_pipeline_with_the_same_seed_gives_the_same_model(model_spec):
    pipeline = Pipeline([("keep", FunctionTransformer()), ("model", clone(get_fitted_model(model_spec)))])
    assert not hasattr(pipeline["model"], "fitted_")
    pipeline.fit(SMALL[FEATURES], SMALL[STAGES], model__treatment=SMALL["offer"])
    np.testing.assert_array_equal(pipeline.predict(TEST), get_fitted_model(model_spec).predict(TEST))


def test_predictions_are_invariant_to_row_order_and_batching(model_spec):
    model, order = get_fitted_model(model_spec), np.random.default_rng(0).permutation(len(TEST))
    assert_same_funnel(model.predict_funnel(TEST.iloc[order])[np.argsort(order)], model_spec)
    assert_same_funnel(
        np.concatenate([model.predict_funnel(batch) for batch in (TEST[:1], TEST[1:8], TEST[8:])]), model_spec
    )


def test_predictions_are_invariant_to_column_order_and_arm_labels(model_spec):
    renamed = SMALL.assign(offer=SMALL["offer"].map({"none": 9, "a": 1, "b": 2}))
    model = fit_model(build_model(model_spec, control=9), renamed, FEATURES[::-1])
    assert model.arms_ == [9, 1, 2]
    assert_same_funnel(model.predict_funnel(TEST), model_spec)


def test_missing_values_unseen_categories_and_extreme_numbers_are_scored(model_spec):
    extreme = TEST.assign(side=np.resize([np.nan, 1e30, -1e30], len(TEST)), age=np.nan, empty=1.0)
    funnels = [
        predict_valid_funnel(get_fitted_model(model_spec), rows=extreme.assign(city=city))
        for city in ("Porto", "Turku")
    ]
    np.testing.assert_array_equal(*funnels)


def test_save_and_load_round_trip(model_spec, tmp_path):
    model = get_fitted_model(model_spec)
    model.save(tmp_path / "m.chainlift")
    loaded = chainlift.load(tmp_path / "m.chainlift")
    assert (type(loaded), loaded.get_params(), loaded.arms_) == (type(model), model.get_params(), ARMS)
    np.testing.assert_array_equal(loaded.predict_funnel(TEST), model.predict_funnel(TEST))
    np.testing.assert_array_equal(loaded.predict_value(TEST), model.predict_value(TEST))


def test_sample_weights_apply_and_sorted_training_rows_fit(model_spec):
    """Rows in which the offers' effects are swapped would cancel the rest, but for their tiny weight."""
    swapped = LARGE.assign(offer=LARGE["offer"].replace({"a": "b", "b": "a"}), weight=0.01)
    rows = pd.concat([LARGE.assign(weight=1.0), swapped]).sort_values(["order", "click", "offer"])
    model = fit_model(build_model(model_spec, epochs=6), rows, ["side", "age"], sample_weight=rows["weight"])
    uplift = model.predict(TEST)
    difference = uplift[:, 0] - uplift[:, 1]  # the true value is 0.28 or -0.28
    assert difference[TEST["side"] > 0].mean() > 0.1
    assert difference[TEST["side"] < 0].mean() < -0.1


@pytest.mark.parametrize("choice_index", [0, -1])
def test_both_ends_of_the_search_space_can_be_fitted(model_spec, choice_index):
    model = MODELS[model_spec.split()[0]]
    assert model.search_space and all(len(choices) > 1 for choices in model.search_space.values())
    settings = {name: choices[choice_index] for name, choices in model.search_space.items()}
    overrides = {name: 2 for name in ("max_epochs", "sweeps") if name in model().get_params()}
    predict_valid_funnel(
        fit_model(model(control="none", **settings | overrides), SMALL[:300], stages="click"), stage_count=1
    )


def test_groups_and_known_propensities_are_accepted(model_spec):
    groups, propensity = np.arange(len(SMALL)) // 3, np.full((len(SMALL), 3), 1 / 3)
    predict_valid_funnel(fit_model(build_model(model_spec), SMALL, groups=groups, propensity=propensity))


def test_without_a_treatment_there_is_one_arm(model_spec):
    model = build_model(model_spec).fit(SMALL[FEATURES], SMALL[STAGES])
    np.testing.assert_allclose(
        predict_valid_funnel(model, arm_count=1).mean(axis=(0, 1)), SMALL[STAGES].mean(), atol=0.1
    )
    assert model.predict(TEST).shape == (len(TEST), 0)


def test_one_column_is_one_stage(model_spec):
    predict_valid_funnel(fit_model(build_model(model_spec), SMALL, stages="order"), stage_count=1)


def test_predictions_are_constant_without_usable_features(model_spec):
    funnel = predict_valid_funnel(fit_model(build_model(model_spec), SMALL, ["empty"]))
    assert np.ptp(funnel, axis=0).max() < 1e-5
    np.testing.assert_allclose(funnel.mean(axis=(0, 1)), SMALL[STAGES].mean(), atol=0.1)


def test_a_hundred_rows_can_be_fitted(model_spec):
    predict_valid_funnel(fit_model(build_model(model_spec), SMALL[:100]))


def test_an_arm_without_clicks_and_a_stage_without_events_can_be_fitted(model_spec):
    rows = SMALL.assign(click=SMALL["click"] & (SMALL["offer"] != "b"), order=False)
    assert predict_valid_funnel(fit_model(build_model(model_spec), rows))[:, :, 1].mean() < 0.05


def test_grid_search_routes_the_treatment(model_spec):
    splits = [(np.arange(150), np.arange(150, 300))]
    with sklearn.config_context(enable_metadata_routing=True):
        search = fit_model(
            GridSearchCV(build_model(model_spec), {"random_state": [1]}, cv=splits, error_score="raise"), SMALL[:300]
        )
    assert -2 < search.best_score_ < 0
    assert (search.best_estimator_.arms_, search.best_estimator_.random_state) == (ARMS, 1)
