"""On a real cluster of two workers, on loopback, results must be those of one process."""

import os
import secrets
import signal
import subprocess
import sys
from copy import copy
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import ray
import torch
from common import ROLES
from numpy.testing import assert_allclose
from small_memory import shrink_memory

import chainlift
from chainlift.cli import main
from chainlift.io import reading, storage
from chainlift.io.writing import write_table
from chainlift.models.neural import base as network
from chainlift.parallel.context import ExecutionContext, get_execution_context, override_execution_context

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

CAMPAIGN = chainlift.simulate(6000, arms=2).table


@pytest.fixture(scope="module", autouse=True)
def executor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would save one in the home directory
        with chainlift.on_ray(cores=2):
            yield get_execution_context().executor


@pytest.fixture(scope="module")
def model():
    with override_execution_context(executor=None):
        return chainlift.fit(CAMPAIGN, model="x-learner", **ROLES)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BATCH_BYTES", 1)  # so that each row group is a separate task
    (directory := tmp_path / "customers").mkdir()
    pyarrow.parquet.write_table(CAMPAIGN[:4000], directory / "a.parquet", row_group_size=700)
    pyarrow.parquet.write_table(CAMPAIGN[4000:], directory / "b.parquet")
    return directory


def test_the_local_cluster_listens_only_on_loopback(executor):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    actual = executor.map(lambda _: (os.getpid(), os.environ["RAY_USAGE_STATS_ENABLED"]), range(2))
    assert all(pid != os.getpid() and statistics == "0" for pid, statistics in actual)


def test_folds_and_boosters_as_tasks_give_the_same_model(model, monkeypatch, tmp_path):
    write_table(CAMPAIGN, tmp_path / "a.parquet")
    shrink_memory(monkeypatch, 2**17)
    actual = chainlift.fit(tmp_path / "a.parquet", model="x-learner", **ROLES)
    assert_allclose(actual.predict_funnel(CAMPAIGN), model.predict_funnel(CAMPAIGN), atol=1e-9)


def test_a_data_error_in_a_task_is_raised_unwrapped():
    with pytest.raises(chainlift.DataError, match=r"^leaves must be"):
        chainlift.fit(CAMPAIGN, model="x-learner:leaves=1", **ROLES)


def test_a_worker_killed_while_scoring_loses_or_repeats_no_row(model, directory, tmp_path):
    funnel, marker, test_pid = model.fitted.funnel, tmp_path / "killed", os.getpid()

    class CrashOncePredictor:
        def predict(self, features):
            if len(features) == 500 and os.getpid() != test_pid and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return funnel.predict(features)

    crashing_model = copy(model)
    crashing_model.fitted_ = replace(model.fitted, funnel=CrashOncePredictor())
    assert chainlift.score(crashing_model, directory).equals(chainlift.score(model, CAMPAIGN))
    assert marker.exists()


def test_the_command_joins_the_cluster_and_reports_drift_and_errors(model, tmp_path, capsys):
    drifted = CAMPAIGN.drop_columns("age").append_column("age", [np.full(len(CAMPAIGN), 74)])
    write_table(drifted, data := tmp_path / "a.csv")
    model.save(path := tmp_path / "m.chainlift")
    command = ["score", str(path), str(data), "--out", str(out := tmp_path / "out.parquet"), "--ray"]
    address = ray.get_runtime_context().gcs_address
    joined = subprocess.run([sys.executable, "-m", "chainlift", *command, address], capture_output=True, text=True)
    assert joined.returncode == 0
    assert [line.split()[:2] for line in joined.stderr.splitlines() if "Scoring" not in line] == [
        ["Joining", "Ray"],
        ["Note:", "Drift:"],
        ["Wrote", str(out)],
    ]
    with pytest.warns(chainlift.DataWarning, match="Drift"):
        actual, expected = reading.read_table(out), chainlift.score(model, drifted)
    assert all(np.array_equal(actual.get_numbers(name), expected[name]) for name in expected.column_names)

    data.write_text(data.read_text().removesuffix("74\n") + "old\n")
    assert main(command) == 2
    assert "'old' in row 6,000" in capsys.readouterr().err


def test_a_task_keeps_the_checkpoint_directory_and_runs_nested_tasks_locally(executor, tmp_path):
    context = ExecutionContext(executor, tmp_path)
    assert context.map(lambda _: vars(context), [0]) == [{"executor": None, "checkpoint_directory": tmp_path}]


def test_trials_run_as_tasks():
    actual = chainlift.tune(CAMPAIGN, model="s-learner", trials=3, **ROLES)
    with override_execution_context(executor=None):
        expected = chainlift.tune(CAMPAIGN, model="s-learner", trials=3, **ROLES)
    assert [trial.settings for trial in actual.trials] == [trial.settings for trial in expected.trials]
    assert [trial.value for trial in actual.trials] == pytest.approx([trial.value for trial in expected.trials])


def test_two_workers_train_the_network_that_two_threads_do(executor, monkeypatch):
    monkeypatch.setattr(network, "MIN_DISTRIBUTED_ROWS", 0)
    calls, run_distributed = [], executor.run_distributed
    monkeypatch.setattr(executor, "run_distributed", lambda *arguments: calls.append(1) or run_distributed(*arguments))
    features = CAMPAIGN.select(range(1, 9))

    def fit_and_predict():
        model = chainlift.MODELS["shared-bottom"](control="none", max_epochs=3)
        return model.fit(features, CAMPAIGN.select(["click", "order"]), treatment=CAMPAIGN["offer"]).predict_funnel(
            features
        )

    actual, thread_count = fit_and_predict(), torch.get_num_threads()
    torch.set_num_threads(2)
    with override_execution_context(executor=None):
        expected = fit_and_predict()
    torch.set_num_threads(thread_count)
    assert calls == [1]
    assert_allclose(actual, expected, atol=1e-5)
