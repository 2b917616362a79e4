"""Exported files are run here as their users would run them: by ONNX Runtime alone."""

import json
from dataclasses import replace
from functools import cache

import lightgbm as lgb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import chainlift
from chainlift import MODELS
from chainlift.cli import main
from chainlift.export import model as model_export
from chainlift.predictors.booster_text import BoosterText
from chainlift.predictors.composites import StageProduct
from chainlift.predictors.trees import TreePredictor

CITIES = ["Graz", "New York", "São Paulo", "Straße 1", "北京", "Newyork"]
STAGES = ["click", "order"]


def sample_customers(row_count, seed=0):
    rng = np.random.default_rng(seed)

    def mask_values(values):
        return pd.Series(values).mask(rng.random(row_count) < 0.15)

    return pd.DataFrame(
        {
            "value": rng.lognormal(3, 2, row_count),  # also the name of an output
            "age": mask_values(rng.integers(18, 80, row_count)),
            "city": mask_values(rng.choice(CITIES, row_count)),
            "store_id": rng.integers(1, 60, row_count),
            "member": rng.random(row_count) < 0.3,
            "joined": mask_values(np.datetime64("2023-11-01") + rng.integers(0, 900, row_count)),
        }
    )


def sample_outcomes(rows, seed=0):
    """Every column matters, so that an error in encoding any one is detected."""
    rng, arm = np.random.default_rng(seed), np.arange(len(rows)) % 3
    logit = (
        np.log(rows.value) / 2 - 1.5
        + rows.age.isna()
        + rows.city.map(dict(zip(CITIES, np.linspace(-2, 2, 6), strict=True))).fillna(1) * (arm - 0.7)
        + rows.store_id % 2
        + (rows.joined > "2025-01-01") * (arm == 1)
        - rows.member
    )  # fmt: skip
    click = logit + rng.logistic(size=len(rows)) > 0
    order = click & (logit + rng.logistic(size=len(rows)) > 1)
    return {
        "offer": np.array(["none", "a", "b"])[arm],
        "click": click,
        "order": order,
        "spend": order * (20 + 30 * logit),
    }


TRAIN, TEST = sample_customers(1_500), sample_customers(400, 1)
EXPERIMENT = TRAIN.assign(**sample_outcomes(TRAIN))
TEST.loc[:20, "city"], TEST.loc[10:30, "store_id"] = "Porto", 999
TEST.loc[25:40, "value"] = [np.nan, 1e30, -5, np.inf] * 4


@cache
def fit_model(model_spec):
    name, *base = model_spec.split()
    model = MODELS[name](control="none", random_state=0)
    settings = {"max_epochs": 2, "min_leaf_rows": 30, "trees": 6, **({"base": base[0]} if base else {})}
    model.set_params(**{key: value for key, value in settings.items() if key in model.get_params()})
    return model.fit(TRAIN, EXPERIMENT[STAGES], treatment=EXPERIMENT.offer, value=EXPERIMENT.spend)


def run_onnx(path, rows):
    session = onnxruntime.InferenceSession(path)
    inputs = {}
    for graph_input in session.get_inputs():
        values = rows[graph_input.name]
        is_text = graph_input.type == "tensor(string)"
        inputs[graph_input.name] = (
            values.astype("string").fillna("").to_numpy(object) if is_text else values.to_numpy(float)
        )
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


@pytest.fixture
def export_model(tmp_path):
    def export(model):
        chainlift.to_onnx(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return export


@pytest.mark.parametrize("model_spec", [*MODELS, "x-learner network"])
def test_every_model_has_parity_from_raw_columns(model_spec, export_model):
    model = fit_model(model_spec)
    path = export_model(model)
    onnx.checker.check_model(path)
    outputs = run_onnx(path, TEST)
    assert np.ptp(model.predict_funnel(TEST), axis=0).max() > 1e-3
    np.testing.assert_allclose(outputs["funnel"], model.predict_funnel(TEST), atol=1e-5, rtol=0)
    np.testing.assert_allclose(outputs["uplift"], model.predict(TEST), atol=1e-5, rtol=0)
    np.testing.assert_allclose(outputs["value_"], model.predict_value(TEST), atol=1e-3, rtol=0)
    assert b"site-packages" not in path.read_bytes()


@cache
def fit_overfitted_model():
    """Deep trees on noise, whose predictions differ on the two sides of any threshold."""
    model = chainlift.SLearner(max_trees=1).fit(TRAIN, EXPERIMENT.click)
    features = np.pad(model.fitted.encoder.encode(model.fitted.to_table(TRAIN)), [(0, 0), (0, 1)])  # and arm 0
    rows = lgb.Dataset(features, np.random.default_rng(0).integers(2, size=len(TRAIN)), categorical_feature=[4, 5])
    params = {"min_data_in_leaf": 2, "min_data_per_group": 2, "cat_smooth": 0, "cat_l2": 0, "verbosity": -1}
    booster = lgb.train({"objective": "binary", "num_leaves": 100, **params}, rows, 8)
    model.fitted_ = replace(model.fitted, funnel=StageProduct((TreePredictor(booster, 1),)))
    return model


def assert_parity(model, path, rows, equivalent_rows=None):
    expected = model.predict_funnel(rows if equivalent_rows is None else equivalent_rows)
    np.testing.assert_allclose(run_onnx(path, rows)["funnel"], expected, atol=1e-12, rtol=0)
    return expected


def test_trees_take_the_same_branch_on_both_sides_of_every_threshold(export_model):
    model = fit_overfitted_model()
    trees = BoosterText.read(model.fitted.funnel.stages[0].booster.model_to_string()).trees
    feature = model.fitted.encoder.numbers[3]
    thresholds = np.unique(
        [
            threshold
            for tree in trees
            for feature_index, threshold in zip(tree.split_feature, tree.threshold, strict=True)
            if feature_index == 3
        ]
    )
    assert feature.name == "value"
    assert len(thresholds) > 100
    encoded = (
        thresholds[:, None] + np.spacing(thresholds.astype(np.float32))[:, None] * np.linspace(-2.1, 2.1, 20)
    ).ravel()
    raw = feature.centre + feature.width * np.sinh((encoded - feature.shift) / feature.scale)
    rows = TRAIN.iloc[np.arange(len(raw)) // 20].assign(value=raw)
    probabilities = assert_parity(model, export_model(model), rows).reshape(-1, 20)
    assert (np.ptp(probabilities, axis=1) > 0).sum() > 10


def test_labels_match_regardless_of_case_and_whitespace(export_model):
    canonical_labels = {
        "  new   YORK ": "New York",
        "NEWYORK": "Newyork",
        "SÃO PAULO": "São Paulo",
        "sa\u0303o paulo": "São Paulo",
        "STRASSE 1": "Straße 1",
        "北京 ": "北京",
        "  ": None,
        "New York City": "unseen",
        "New": "unseen",
        "new york " * 50: "unseen",
    }
    rows = TRAIN[:500].assign(city=np.resize(list(canonical_labels), 500), store_id=TRAIN.store_id[:500].astype(float))
    assert_parity(
        fit_overfitted_model(),
        export_model(fit_overfitted_model()),
        rows,
        rows.assign(city=rows.city.map(canonical_labels)),
    )


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.25Z", "%F %T+05:30", "%FT%T-11"]
)
def test_iso_dates_are_parsed_to_the_second(date_format, export_model):
    timestamps = TRAIN.joined + pd.to_timedelta(np.random.default_rng(0).integers(86_400, size=len(TRAIN)), "s")
    assert_parity(
        fit_overfitted_model(),
        export_model(fit_overfitted_model()),
        TRAIN.assign(joined=timestamps.dt.strftime(date_format)),
    )


@pytest.mark.parametrize("date", ["03/04/2026", "2026-13-01", "20260331", "2026-03-31T10:00+0200"])
def test_other_date_formats_fail_the_run(date, export_model):
    with pytest.raises(Exception, match="dates must be empty, or as in 2026-03-31"):
        run_onnx(export_model(fit_overfitted_model()), TEST.assign(joined=date))


@pytest.mark.parametrize("columns", [["city"], ["joined"], ["age"], ["same"]])
def test_a_model_with_one_feature_type_or_no_features_exports(columns, export_model):
    rows = TRAIN.assign(same=1)
    model = chainlift.XLearner(control="none").fit(rows[columns], EXPERIMENT[STAGES], treatment=EXPERIMENT.offer)
    assert_parity(model, export_model(model), rows.assign(rows=0))


@pytest.mark.parametrize("columns", [["city"], ["age"], ["same"]])
def test_the_default_model_exports_without_numeric_or_categorical_features(columns, export_model):
    rows = TRAIN.assign(same=1, rows=0)
    model = chainlift.Auto(sweeps=10, chains=1).fit(rows[columns], EXPERIMENT.click)
    np.testing.assert_allclose(
        run_onnx(export_model(model), rows)["funnel"], model.predict_funnel(rows), atol=1e-6, rtol=0
    )


def test_the_command_exports_a_calibrated_model_and_never_overwrites_its_input(tmp_path, capsys):
    model_path, onnx_path = tmp_path / "m.chainlift", tmp_path / "m.onnx"
    model = chainlift.fit(
        EXPERIMENT, model="t-learner", treatment="offer", control="none", funnel=STAGES, value="spend"
    )
    model.save(model_path)
    assert main(["export", str(model_path), "--out", str(onnx_path)]) == 0
    assert_parity(model, onnx_path, TEST)
    metadata = json.loads(onnx.load(onnx_path).metadata_props[0].value)
    assert (metadata["arms"], metadata["stages"], metadata["value"]) == (["none", "a", "b"], STAGES, "spend")
    assert list(metadata) == ["model", "arms", "stages", "value", "stamp", "columns", "format"]
    assert list(metadata["columns"][0]) == ["name", "kind", "example"]
    original_bytes = model_path.read_bytes()
    assert main(["export", str(model_path), "--out", str(model_path)]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    with pytest.raises(chainlift.DataError, match="would overwrite the input"):
        chainlift.to_onnx(model_path, model_path)
    assert model_path.read_bytes() == original_bytes


def test_a_file_that_fails_the_parity_check_is_not_written(tmp_path, monkeypatch):
    (onnx_path := tmp_path / "m.onnx").write_text("earlier")
    add_tree_ensemble = model_export.add_tree_ensemble
    monkeypatch.setattr(
        model_export,
        "add_tree_ensemble",
        lambda graph, *arguments: graph.add_node("Add", add_tree_ensemble(graph, *arguments), graph.add_constant(2e-5)),
    )
    with pytest.raises(chainlift.DataError, match="would differ from this one by 2e-05"):
        chainlift.to_onnx(fit_overfitted_model(), onnx_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.onnx", "earlier")]


@pytest.mark.parametrize("name", ["auto", "t-learner", "r-learner"])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_a_continuous_outcome_of_a_targeted_log_exports(name, is_skewed, tmp_path):
    rng, rows = np.random.default_rng(0), sample_customers(1_500)
    prognosis = np.log(rows.value) / 2 + rows.member - 2
    arm = 1 * (prognosis + rng.logistic(size=len(rows)) > 0)
    outcome = prognosis / 2 + arm * rows.member + rng.normal(size=len(rows))
    model = MODELS[name](**({"sweeps": 10} if name == "auto" else {}))
    model.fit(rows, np.exp(outcome) if is_skewed else outcome, treatment=arm)
    assert name != "auto" or model.fitted.value.propensity_index
    assert model_export.export_model(model, tmp_path / "model.onnx") < 1e-5
