"""Regression tests on stored model files, which must load and give unchanged predictions. They do not show correctness.

To add a new model's file, or to replace one before the first release:

    REGENERATE=1 pytest tests/models/test_saved.py -k NAME
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import chainlift

SAVED_DIRECTORY = Path(__file__).parent / "saved"
SMALL_SETTINGS = {"embedding_dim": 2, "hidden": 16, "gate_hidden": 4, "latent": 2, "max_epochs": 3, "batch_size": 32}
SMALL_SETTINGS |= {"max_trees": 2, "leaves": 4, "trees": 6, "min_leaf_rows": 30, "sweeps": 10, "chains": 1}
ROWS = {
    "days_since_order": [3, 70, 200, 10**6, None],
    "share_on_sale": [0.1, 0.9, 0.55, -1.0, None],
    "age": [20, None, 45, 70, None],
    "channel": ["app", " WEB", "store", "unseen", None],
    "member": [True, False, True, False, None],
    "joined": ["2022-05-01", "2025-01-31", "2023-09-09", "1990-01-01", None],
}


def regenerate_fixture(model_spec):
    name, *base = model_spec.split("+")
    model = chainlift.MODELS[name]()
    settings = {"base": base[0]} if base else SMALL_SETTINGS
    model.set_params(**{key: value for key, value in settings.items() if key in model.get_params()})
    experiment = chainlift.simulate(1_500, effect=2, arms=2 if base else 3).table
    roles = {"treatment": "offer", "control": "none", "funnel": "click,order", "value": "spend", "features": list(ROWS)}
    model = chainlift.fit(experiment, model=model, **roles, cost={"coupon_a": 0.5}, margin=0.3)
    model.save(SAVED_DIRECTORY / f"{model_spec}.chainlift")
    predictions = {"funnel": model.predict_funnel(ROWS), "value": model.predict_value(ROWS)}
    (SAVED_DIRECTORY / f"{model_spec}.json").write_text(
        json.dumps({key: array.round(8).tolist() for key, array in predictions.items()}) + "\n"
    )


@pytest.mark.parametrize("model_spec", [*chainlift.MODELS, "s-learner+network"])
def test_a_saved_model_gives_unchanged_predictions(model_spec):
    if os.environ.get("REGENERATE"):
        regenerate_fixture(model_spec)
    model, expected = (
        chainlift.load(SAVED_DIRECTORY / f"{model_spec}.chainlift"),
        json.loads((SAVED_DIRECTORY / f"{model_spec}.json").read_text()),
    )
    assert np.ptp(expected["funnel"], axis=0).max() > 1e-4, "the expected predictions must vary across rows"
    np.testing.assert_allclose(model.predict_funnel(ROWS), expected["funnel"], atol=2e-6, rtol=0)
    np.testing.assert_allclose(model.predict_value(ROWS), expected["value"], atol=2e-4, rtol=0)
    assert (model.fitted.money.cost, model.fitted.roles.treatment) == (("coupon_a=0.5",), "offer")


def test_a_model_of_format_2_keeps_its_regions_and_its_predictions():
    """Customers with a tenure up to 15 never got `promo`, and those without a wallet never bought."""
    model = chainlift.load(SAVED_DIRECTORY.with_name("saved_format_2") / "t-learner.chainlift")
    expected = json.loads((SAVED_DIRECTORY.with_name("saved_format_2") / "t-learner.json").read_text())
    np.testing.assert_allclose(model.predict_value(expected["rows"]), expected["value"], atol=2e-4, rtol=0)
    assert chainlift.plan(model, expected["rows"]).table["arm"].to_pylist() == ["none", "promo", "none"]
