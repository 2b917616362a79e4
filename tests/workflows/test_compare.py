import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from common import ROLES, is_near

import chainlift
from chainlift import DataError
from chainlift.cli import main
from chainlift.predictors.base import Predictor
from chainlift.workflows.model_selection import create_model, create_models

ROW_COUNT, BUDGET = 20_000, 4_000
CAMPAIGN = chainlift.simulate(ROW_COUNT, arms=2, effect=2)
TABLE = CAMPAIGN.table.select(["customer_id", "offer", "click", "order", "past_spend", "member"]).append_column(
    "row", [np.random.default_rng(0).permutation(ROW_COUNT) + 0.5]
)
UPLIFT = CAMPAIGN.funnel[:, 1, -1] - CAMPAIGN.funnel[:, 0, -1]
OPTIONS = {**ROLES, "value": None, "cost": {"coupon_a": 1}, "budget": BUDGET}


@dataclass(frozen=True)
class LookupPredictor(Predictor):
    """Looks up each row's funnel by its first feature, which is unique."""

    keys: np.ndarray
    funnel: np.ndarray

    def predict(self, features):
        order = np.argsort(self.keys)
        return self.funnel[order[np.searchsorted(self.keys[order], features[:, 0])]]


class Oracle(chainlift.SLearner):
    """Predicts the true funnel, and records its training rows."""

    training_rows = ()

    def learn(self, dataset, seed, context):
        type(self).training_rows += (dataset.rows.tolist(),)
        return LookupPredictor(dataset.store[np.arange(ROW_COUNT)][:, 0], self.get_funnel())

    def get_funnel(self):
        return CAMPAIGN.funnel


class DuplicateOracle(Oracle):
    training_rows = ()


class ShuffledOracle(Oracle):
    training_rows = ()

    def get_funnel(self):
        return CAMPAIGN.funnel[np.random.default_rng(1).permutation(ROW_COUNT)]


class FailingLearner(chainlift.SLearner):
    def learn(self, dataset, seed, context):
        raise MemoryError("out of memory\nand more")


@pytest.fixture(scope="module")
def comparison():
    models = {
        "<i>shuffled</i>": ShuffledOracle(),
        "broken": FailingLearner(),
        "oracle": Oracle(),
        "twin": DuplicateOracle(),
    }
    return chainlift.compare(TABLE, models=models, features=["row"], **OPTIONS)


def test_every_model_is_fitted_on_the_same_rows(comparison):
    assert Oracle.training_rows == ShuffledOracle.training_rows and len(Oracle.training_rows) == 4


def test_gains_and_losses_match_the_truth(comparison):
    oracle, shuffled = comparison.models["oracle"], comparison.models["<i>shuffled</i>"]
    assert oracle.plan.spend.value == pytest.approx(BUDGET, rel=0.01)
    assert is_near(oracle.plan.gain, np.sort(UPLIFT)[-BUDGET:].sum())
    for random_gain in (
        shuffled.plan.gain,
        oracle.plan.random.gain,
        oracle.plan.best_single_arm.gain,
        oracle.response.gain,
    ):
        assert is_near(random_gain, BUDGET * UPLIFT.mean())
    assert is_near(oracle.loss, -UPLIFT.var())


def test_only_significant_differences_are_marked(comparison):
    assert list(comparison.models) == ["oracle", "twin", "<i>shuffled</i>"]
    for differences in (comparison.gain_gaps, comparison.loss_gaps):
        assert [difference.is_significant for difference in differences.values()] == [False, False, True]
    assert [candidate.beats_baselines for candidate in comparison.models.values()] == [True, True, False]
    assert str(comparison).startswith("oracle and twin are shown to beat both")
    assert "It is shown to be ahead of <i>shuffled</i>, but cannot be told from twin." in str(comparison)


def test_one_models_failure_is_reported_with_the_other_results(comparison):
    assert json.loads(comparison.to_json())["failures"] == {"broken": "MemoryError: out of memory"}
    assert "broken failed, and is left out." in str(comparison)


def test_the_page_has_both_charts_and_escapes_names(comparison, tmp_path):
    comparison.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<figure") == 2
    assert "&lt;i&gt;shuffled" in page and "<i>shuffled" not in page


def test_ranking_by_response_wins_where_response_and_uplift_coincide():
    rng = np.random.default_rng(0)
    is_responsive, treated = rng.random(8_000) < 0.25, rng.integers(2, size=8_000)
    bought = rng.random(8_000) < 0.05 + is_responsive * (0.2 + 0.4 * treated)
    table = {"responsive": is_responsive, "treated": treated, "bought": bought}
    options = {"treatment": "treated", "funnel": ["bought"], "cost": {1: 1}, "budget": 1_000}
    candidates = chainlift.compare(pa.table(table), models="t-learner", **options).models
    assert is_near(candidates["t-learner"].response.gain, 400) and is_near(
        candidates["t-learner"].plan.random.gain, 100
    )
    assert candidates["t-learner"].beats_baselines and not candidates["t-learner"].beats_response


def test_the_error_lists_the_causes_if_every_model_fails():
    with pytest.raises(DataError, match=r"Every model failed.*leaves must be"):
        chainlift.compare(TABLE[:500], models="s-learner:leaves=1", **OPTIONS)


def test_the_command_takes_variants_and_model_files(tmp_path, capsys):
    data, model, page = (str(tmp_path / name) for name in ("log.csv", "m.chainlift", "page.html"))
    TABLE[:1_000].to_pandas().to_csv(data, index=False)
    roles = ["--treatment", "offer", "--control", "none", "--funnel", "click,order"]
    assert main(["fit", data, *roles, "--model", "t-learner", "--set", "leaves=4", "--out", model]) == 0
    capsys.readouterr()
    assert main(["compare", data, *roles, "--models", f"t-learner:leaves=4,{model}", "--json", "--report", page]) == 0
    first, second = json.loads(capsys.readouterr().out)["models"].values()
    assert first["plan"] == second["plan"]
    assert main(["compare", data, *roles, "--models", f"s-learner,{model}", "--report", model]) == 2
    assert chainlift.load(model).leaves == 4


def test_settings_are_parsed_as_their_declared_types():
    candidates = create_models("mmoe:stage_weights=[2,1]:temperature=2, ECUP:task-gate=false:enhancer=none", 7)
    mmoe, ecup = candidates.values()
    assert (mmoe.stage_weights, mmoe.temperature, mmoe.random_state) == ((2, 1), 2, 7)
    assert (ecup.task_gate, ecup.enhancer) == (False, "none")
    assert create_model("mmoe:hidden=8", 0, {"hidden": 16, "stage_weights": "learned"}).hidden == 16


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("ecup,forest", "no model 'forest'"),
        ("ecup,ecup", "Two models"),
        (",", "0 models"),
        ("ecup:depth=3", "one of: 'batch_size'"),
        ("ecup:hidden=big", "hidden must be an integer"),
    ],
)
def test_an_invalid_model_list_raises_before_the_data_is_read(models, message):
    with pytest.raises(DataError, match=message):
        chainlift.compare("no such file.csv", models=models, **OPTIONS)
