"""A funnel without a treatment, through every workflow."""

import json

import numpy as np
import pandas as pd
import pytest
from common import is_near
from sklearn.metrics import log_loss, roc_auc_score

import chainlift
from chainlift import DataError
from chainlift.cli import main
from chainlift.predictors.composites import ConstantPredictor

STAGES = ["click", "order"]
ROLES = ["--funnel", "click,order", "--id", "ad"]


def draw_impressions(rows, seed):
    """Loud ads get more clicks, 0.6 against 0.2, and fewer orders, 0.06 against 0.14."""
    rng = np.random.default_rng(seed)
    click_feature = rng.integers(2, size=rows)
    click = rng.random(rows) < 0.2 + 0.4 * click_feature
    order = click & (rng.random(rows) < 0.7 - 0.6 * click_feature)
    return pd.DataFrame(
        {"ad": np.arange(rows), "loud": click_feature, "noise": rng.random(rows), "click": click, "order": order}
    )


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("funnel")
    draw_impressions(5_000, 0).to_csv(directory / "first.csv", index=False)
    draw_impressions(3_000, 1).to_csv(directory / "later.csv", index=False)
    settings = ["--model", "esmm:hidden=16:max_epochs=5:learning_rate=0.03"]
    assert run_command("run", directory / "first.csv", *ROLES, *settings, "--out", directory / "out") == 0
    return directory


def test_run_reports_each_stage_against_independent_models_and_writes_no_plan(directory):
    out = directory / "out"
    assert {path.name for path in out.iterdir()} == {"report.html", "summary.json", "model.chainlift"}
    summary = json.loads((out / "summary.json").read_text())
    for accuracies in (summary["models"]["esmm"], summary["independent"]):
        assert list(accuracies) == STAGES
        assert accuracies["click"]["log_loss"]["value"] == pytest.approx(0.587, abs=0.025)  # the entropy of the truth
    assert (out / "report.html").read_text().count("<figure") == 4


def test_evaluate_agrees_with_scikit_learn_on_the_scores(directory):
    model, later = directory / "out/model.chainlift", pd.read_csv(directory / "later.csv")
    assert run_command("score", model, directory / "later.csv", "--out", directory / "scores.csv") == 0
    scores, accuracies = pd.read_csv(directory / "scores.csv"), chainlift.evaluate(model, later).models["esmm"]
    assert list(scores) == ["ad", "p_click", "p_order"]
    for stage in STAGES:
        observed, probability = later[stage], scores[f"p_{stage}"]
        assert accuracies[stage].log_loss.value == pytest.approx(log_loss(observed, probability), abs=1e-5)
        assert accuracies[stage].auc.value == pytest.approx(roc_auc_score(observed, probability), abs=1e-4)
        assert accuracies[stage].observed_over_predicted.value == pytest.approx(
            observed.sum() / probability.sum(), abs=1e-4
        )
    assert is_near(accuracies["click"].slope, 1)


def test_evaluate_rejects_the_training_rows(directory):
    assert run_command("evaluate", directory / "out/model.chainlift", directory / "first.csv") == 2


class SingleStageLearner(chainlift.SLearner):
    """Fits one stage well, and predicts a constant for several."""

    def learn(self, dataset, seed, context):
        return (
            super().learn(dataset, seed, context)
            if dataset.stage_count == 1
            else ConstantPredictor(dataset.reached.mean(axis=0)[None])
        )


def test_negative_transfer_between_stages_is_reported():
    evaluation = chainlift.run(
        draw_impressions(5_000, 0), model=SingleStageLearner(), funnel=STAGES, id="ad"
    ).evaluation
    assert is_near(evaluation.models["s-learner"]["click"].loss_reduction, 0.587 - 0.673)
    assert str(evaluation).startswith("s-learner predicts click and order worse than one independent model per stage.")


def test_a_stage_with_few_events_gets_no_verdict():
    evaluation = chainlift.run(
        draw_impressions(5_000, 0).assign(order=False), model=SingleStageLearner(), funnel=STAGES, id="ad"
    ).evaluation
    assert [accuracy.verdict for accuracy in evaluation.models["s-learner"].values()] == ["worse", "not shown"]
    assert "None of the test rows reached order" in str(evaluation)


def test_compare_orders_models_by_loss_and_continues_after_a_failure():
    models = {"flat": SingleStageLearner(), "bad": "s-learner:leaves=1", "trees": "s-learner"}
    evaluation = chainlift.compare(draw_impressions(5_000, 0), models=models, funnel=STAGES, id="ad")
    assert [(name, difference.is_significant) for name, difference in evaluation.loss_gaps.items()] == [
        ("trees", False),
        ("flat", True),
    ]
    assert list(evaluation.failures) == ["bad"]


@pytest.mark.parametrize("option", [["--budget", 5], ["--cost", "a=1"], ["--holdout", 0.1]])
def test_options_that_need_arms_are_rejected(directory, option, capsys):
    assert run_command("run", directory / "first.csv", *ROLES, *option, "--out", directory / "other") == 2
    assert f"{option[0]} is for choosing among arms" in capsys.readouterr().err


@pytest.fixture(scope="module")
def model_path(directory):
    options = [
        "--model",
        "s-learner",
        "--features",
        "loud",
        "--worth",
        "order=10",
        "--out",
        directory / "trees.chainlift",
    ]
    assert run_command("fit", directory / "first.csv", *ROLES, *options) == 0
    return directory / "trees.chainlift"


CANDIDATES = pd.DataFrame({"ad": range(4), "slot": ["b", "a", "a", "b"], "loud": [1, 1, 0, 0], "bid": [0, 5, 5, 0]})


def test_rank_weights_each_stage_by_its_worth(model_path, tmp_path):
    assert chainlift.rank(model_path, CANDIDATES, request="slot")["chosen"].to_pylist() == [0, 0, 1, 1]
    CANDIDATES.to_csv(tmp_path / "ads.csv", index=False)
    options = ["--request", "slot", "--worth", "click=@bid", "--out", tmp_path / "ranked.csv"]
    assert run_command("rank", model_path, tmp_path / "ads.csv", *options) == 0
    ranked, probabilities = (
        pd.read_csv(tmp_path / "ranked.csv"),
        chainlift.load(model_path).predict_funnel(CANDIDATES)[:, 0],
    )
    assert list(ranked) == ["slot", "ad", "expected_value", "rank", "chosen", "propensity"]
    np.testing.assert_allclose(
        ranked.expected_value, CANDIDATES.bid * probabilities[:, 0] + 10 * probabilities[:, 1], rtol=1e-5
    )
    assert (ranked["rank"].tolist(), ranked.chosen.tolist()) == ([2, 1, 2, 1], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (CANDIDATES.assign(slot=["a", None, "b", "b"]), {}, "must name a request"),
        (CANDIDATES[:0], {}, "0 rows"),
        (CANDIDATES.assign(rank=1), {"keep": ["rank"]}, "of its own"),
        (CANDIDATES, {"temperature": -1}, "`temperature`"),
        (CANDIDATES, {"worth": {"visit": 1}}, "visit"),
    ],
)
def test_rank_rejects_invalid_input(model_path, rows, options, message):
    with pytest.raises(DataError, match=message):
        chainlift.rank(model_path, rows, request="slot", **options)


def test_rank_rejects_a_model_with_arms():
    log = draw_impressions(300, 0)
    model = chainlift.SLearner().fit(log[["loud"]], log[STAGES], treatment=log.ad % 2)
    with pytest.raises(DataError, match="chainlift allocate"):
        chainlift.rank(model, CANDIDATES, request="slot")
