"""A job that is killed must resume to an identical model, and never from another job's checkpoints."""

import subprocess
import sys
import time

import numpy as np
import pyarrow.compute as pc
import pytest
from common import ROLES

import chainlift
from chainlift.cli import main
from chainlift.io.writing import write_table
from chainlift.models.neural.optimizer import AveragedAdamW
from chainlift.persistence import checkpoints

CAMPAIGN = chainlift.simulate(1500, arms=2).table
MODEL = "shared-bottom:max_epochs=4:validation_fraction=0"
OPTIONS = ["--treatment=offer", "--control=none", "--funnel=click,order", "--drop=spend,customer_id"]


class StepCounter:
    """Counts the optimiser's steps, and interrupts at one."""

    def __init__(self, monkeypatch):
        self.step_count, self.interrupt_at, step = 0, None, AveragedAdamW.step

        def count_step(optimizer, batch):
            if self.step_count == self.interrupt_at:
                raise KeyboardInterrupt
            self.step_count += 1
            step(optimizer, batch)

        monkeypatch.setattr(AveragedAdamW, "step", count_step)
        monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL", 0)

    def fit(self, directory, interrupt_at=None, data=CAMPAIGN, model=MODEL, seed=0):
        self.step_count, self.interrupt_at = 0, interrupt_at
        with chainlift.checkpoints(directory):
            return chainlift.fit(data, model=model, seed=seed, **ROLES).predict_funnel(CAMPAIGN)


@pytest.fixture
def counter(monkeypatch):
    return StepCounter(monkeypatch)


def test_an_interrupted_fit_runs_only_the_remaining_steps(counter, tmp_path):
    expected, total = counter.fit(directory := tmp_path / "checkpoints"), counter.step_count
    with pytest.raises(KeyboardInterrupt):
        counter.fit(directory, total - 1)
    (directory / "notes.txt").touch()
    assert (counter.fit(directory) == expected).all()
    assert counter.step_count == 6  # the last epoch of the last fit
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_checkpoints_of_other_data_or_settings_or_damaged_ones_are_not_used(counter, tmp_path):
    counter.fit(tmp_path)
    total = counter.step_count
    changed_data = CAMPAIGN.set_column(1, "days_since_order", pc.max_element_wise(CAMPAIGN["days_since_order"], 2))
    for change in ({"data": changed_data}, {"model": f"{MODEL}:hidden=16"}, {"seed": 1}, {}):
        with pytest.raises(KeyboardInterrupt):
            counter.fit(tmp_path, total - 1)
        for path in () if change else tmp_path.iterdir():
            path.write_bytes(path.read_bytes()[:-30])
        counter.fit(tmp_path, **change)
        assert counter.step_count == total


def test_the_command_resumes_after_a_kill(tmp_path, capsys):
    write_table(CAMPAIGN, data := tmp_path / "a.csv")
    command = ["fit", str(data), *OPTIONS, "--model=t-learner", "--out"]
    code = """import sys, time, chainlift.cli, chainlift.persistence.checkpoints as c, chainlift.workflows.fit as f
c.MIN_SAVE_INTERVAL, f.refit_model = 0, lambda *_: time.sleep(60)
chainlift.cli.main(sys.argv[1:])"""
    with subprocess.Popen([sys.executable, "-c", code, *command, str(tmp_path / "killed")]) as process:
        while process.poll() is None and len(list(tmp_path.glob("killed.checkpoints/[!.]*"))) < 2:
            time.sleep(0.05)
        process.kill()
    assert main([*command, str(tmp_path / "killed")]) == 0
    assert capsys.readouterr().err.count("Resuming") >= 2
    assert main([*command, str(tmp_path / "uninterrupted")]) == 0
    assert (tmp_path / "killed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert not (tmp_path / "killed.checkpoints").exists()


def test_the_default_model_resumes_its_chains_from_a_finished_fold(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL", 0)
    options, row_counts, learn = {"settings": {"sweeps": 10}, **ROLES}, [], chainlift.Auto.learn_outcomes
    expected = chainlift.fit(CAMPAIGN, **options).predict_value(CAMPAIGN)

    def interrupt_third_fit(model, dataset, *arguments):
        row_counts.append(len(dataset))
        if len(row_counts) == 3:
            raise KeyboardInterrupt
        return learn(model, dataset, *arguments)

    monkeypatch.setattr(chainlift.Auto, "learn_outcomes", interrupt_third_fit)
    with pytest.raises(KeyboardInterrupt), chainlift.checkpoints(tmp_path):
        chainlift.fit(CAMPAIGN, **options)
    with chainlift.checkpoints(tmp_path):
        np.testing.assert_array_equal(chainlift.fit(CAMPAIGN, **options).predict_value(CAMPAIGN), expected)
    assert len(row_counts) == 6 and row_counts[2] == row_counts[3]
