import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from common import ROLES

import chainlift
from chainlift import DataError
from chainlift.cli import main
from chainlift.predictors.base import Predictor
from chainlift.workflows import hyperparameter_search, tune
from chainlift.workflows.hyperparameter_search import STEP_COUNT, Search

SPACE = {"size": tuple(range(40))}
OPTIONS = {**ROLES, "value": None, "id": None}


def open_search(path=None, **identity):
    return Search.open(path, SPACE, False, 0, identity)


def list_outcomes(search):
    return [trial.user_attrs["outcome"] for trial in search.finished_trials]


class ConvexObjective:
    """Has its minimum at size 30, and records the settings of each step."""

    def __init__(self):
        self.calls = []

    def __call__(self, settings):
        for _ in range(STEP_COUNT):
            self.calls.append(settings)
            yield abs(settings.get("size", 20) - 30)


def test_poor_trials_are_pruned_after_their_first_step():
    search, objective = open_search(), ConvexObjective()
    search.run(objective, 20, np.inf)
    outcomes = list_outcomes(search)
    assert len(outcomes) == 20 and "pruned" in outcomes
    assert len(objective.calls) == STEP_COUNT * outcomes.count("finished") + outcomes.count("pruned")
    assert objective.calls[0] == {} and search.study.best_value <= 2


def test_the_timeout_applies_between_steps_but_not_to_the_defaults(monkeypatch):
    objective = ConvexObjective()
    monkeypatch.setattr(hyperparameter_search, "monotonic", lambda: len(objective.calls))  # one second per step
    for timeout, step_count in ((0.5, STEP_COUNT), (STEP_COUNT + 0.5, STEP_COUNT + 1)):
        objective.calls.clear()
        (search := open_search()).run(objective, 20, timeout)
        assert (len(objective.calls), list_outcomes(search)) == (step_count, ["finished"])


def test_an_interrupted_search_resumes_without_repeating_finished_trials(tmp_path):
    uninterrupted, objective = open_search(), ConvexObjective()
    uninterrupted.run(ConvexObjective(), 6, np.inf)

    def interrupt_fourth_trial(settings):
        if len(objective.calls) == 3 * STEP_COUNT:
            raise KeyboardInterrupt
        return objective(settings)

    with pytest.raises(KeyboardInterrupt):
        open_search(tmp_path / "log").run(interrupt_fourth_trial, 6, np.inf)
    objective.calls.clear()
    (resumed := open_search(tmp_path / "log")).run(objective, 6, np.inf)
    assert [trial.params for trial in resumed.finished_trials] == [
        trial.params for trial in uninterrupted.finished_trials
    ]
    assert objective.calls and all(
        settings in [trial.params for trial in uninterrupted.finished_trials[3:]] for settings in objective.calls
    )


def test_a_failing_trial_does_not_end_the_search():
    def objective(settings):
        yield from [1 / (settings.get("size", 1) % 2)] * STEP_COUNT

    (search := open_search()).run(objective, 10, np.inf)
    assert len(search.finished_trials) == 10 and "failed" in list_outcomes(search)


def test_a_different_or_damaged_search_log_raises(tmp_path):
    open_search(tmp_path / "log", data="a")
    with pytest.raises(DataError, match="differs from this one in its data"):
        open_search(tmp_path / "log", data="b")
    (tmp_path / "bad").write_text("some\nnotes\n")
    with pytest.raises(DataError, match="damaged"):
        open_search(tmp_path / "bad")
    assert (tmp_path / "bad").read_text() == "some\nnotes\n"


def create_campaign(rows=4_000):
    """The offer adds 0.3 to the probability of an order where `side` is 1, and nothing where it is 0."""
    rng = np.random.default_rng(0)
    table = chainlift.simulate(rows, arms=2).table.to_pandas()[["offer"]].assign(side=rng.integers(2, size=rows))
    table["click"] = rng.random(rows) < 0.3 + 0.6 * table.side * (table.offer != "none")
    return table.assign(order=table.click & (rng.random(rows) < 0.5))


@dataclass(frozen=True)
class FixedLiftPredictor(Predictor):
    lift: float
    threshold: float

    def predict(self, features):
        side = features[:, :1] > self.threshold
        return np.dstack([np.full((len(features), 2), 0.9), 0.3 + side * [0, self.lift]])


@dataclass(kw_only=True, repr=False, eq=False)
class FixedLiftLearner(chainlift.SLearner):
    search_space: ClassVar = {"lift": (-0.1, 0.05, 0.3, 0.6)}
    lift: float = -0.2

    def learn(self, dataset, seed, context):
        return FixedLiftPredictor(self.lift, dataset.load_features()[:, 0].mean())


def test_the_loss_finds_the_true_scale_and_auuc_the_true_order():
    by_loss = chainlift.tune(create_campaign(), model=FixedLiftLearner(), trials=16, **OPTIONS)
    assert by_loss.settings == {"lift": 0.3} and by_loss.model.lift == 0.3
    # The loss is the squared error less that of one effect for all: (0.5^2 - 0.3^2) / 4, and (0 - 0.3^2) / 4.
    assert (by_loss.default.value, by_loss.tuned.value) == pytest.approx((0.04, -0.0225), abs=0.02)
    assert str(by_loss).startswith("The tuned settings are shown to beat the defaults.")
    by_auuc = chainlift.tune(create_campaign(), model=FixedLiftLearner(), trials=5, objective="auuc", **OPTIONS)
    assert by_auuc.settings["lift"] > 0 and by_auuc.lead.low > 0


def test_no_trial_depends_on_the_test_fold(monkeypatch):
    splits, split_rows, table = [], tune.split_rows, create_campaign()
    monkeypatch.setattr(tune, "split_rows", lambda *a, **k: splits.append(split_rows(*a, **k)) or splits[-1])
    first = chainlift.tune(table, model="s-learner", trials=3, **OPTIONS)
    is_test = splits[0].fold == splits[0].fold.max()
    table.loc[is_test, ["click", "order"]] = table.loc[is_test, ["click", "order"]].to_numpy()[::-1]
    second = chainlift.tune(table, model="s-learner", trials=3, **OPTIONS)
    assert first.trials == second.trials and first.test_row_count == is_test.sum()
    assert first.tuned.high < 0 < second.tuned.value


def test_the_command_resumes_its_trials_and_its_model_file_supplies_settings(tmp_path, capsys):
    data, out = str(tmp_path / "log.csv"), tmp_path / "search"
    create_campaign(1_000).to_csv(data, index=False)
    command = ["tune", data, "--funnel", "click,order", "--model", "s-learner", "--set", "leaves=5", "--out", str(out)]
    assert main([*command, "--time-limit", "1e-9"]) == 0
    assert "No trial beat the default settings." in capsys.readouterr().out
    assert main([*command, "--trials", "3"]) == 0
    assert "Trial 1 " not in (progress := capsys.readouterr().err) and "Trial 3 of 3" in progress
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["objective"], len(summary["trials"])) == ("log loss", 3)
    assert all("leaves" not in trial["settings"] for trial in summary["trials"])
    refitted = chainlift.fit(data, model=out / "model.chainlift", funnel=["click", "order"])
    assert summary["settings"].items() <= refitted.get_params().items() and refitted.leaves == 5
    assert main([*command, "--seed", "1"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "`trials`"),
        ({"time_limit": -1}, "`time_limit`"),
        ({"objective": "qini"}, "`objective`"),
        ({"settings": {"leaves": 4, "learning_rate": 0.1}}, "no setting left"),
    ],
)
def test_invalid_search_options_raise_before_the_data_is_read(options, message):
    with pytest.raises(DataError, match=message):
        chainlift.tune("no such file.csv", model="s-learner", **options, **OPTIONS)
