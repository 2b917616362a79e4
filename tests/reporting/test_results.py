"""Every result prints, shows in a notebook, becomes a data frame and plots."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import NUMERIC_FEATURES, ROLES, get_effect
from interval_coverage import QuickLearner

import chainlift
from chainlift.causal.findings import Finding
from chainlift.stats.estimates import Estimate


@pytest.fixture(scope="module")
def command_results():
    table, roles = chainlift.simulate(2000).table, {**ROLES, "features": NUMERIC_FEATURES}
    funnel = {"funnel": ["click", "order"], "features": NUMERIC_FEATURES}
    run = chainlift.run(table, model=QuickLearner(), **roles, cost={"coupon_a": 0.4, "coupon_b": 0.8})
    return {
        "run": run,
        "plan": run.plan,
        "audit": chainlift.audit(table, **roles),
        "readout": chainlift.readout(table, **ROLES),
        "compare": chainlift.compare(table, models=["s-learner", "t-learner"], **roles),
        "tune": chainlift.tune(table, model="s-learner", trials=2, **roles),
        "funnel": chainlift.run(table, model="s-learner", **funnel),
    }


@pytest.mark.parametrize("command", ["run", "plan", "audit", "readout", "compare", "tune", "funnel"])
def test_a_result_prints_tabulates_and_plots(command_results, command):
    result = command_results[command]
    assert repr(result) == str(result)
    assert str(result).partition("\n")[0][:20] in result._repr_html_()
    frame = result.to_frame()
    assert isinstance(frame, pd.DataFrame) and len(frame.select_dtypes("number").dropna(how="all")) >= 2
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_frame_holds_the_results_own_estimates(command_results):
    row = command_results["audit"].to_frame().set_index(["arm", "outcome"]).loc["coupon_b", "order"]
    effect = get_effect(command_results["audit"], "coupon_b", "order")
    assert list(row[["effect", "effect_error", "effect_low", "effect_high"]]) == list(vars(effect).values())
    assert list(command_results["audit"].to_frame("arms")) == ["arm", "rows", "rates_click", "rates_order", "value"]
    assert command_results["run"].to_frame("plans").gain[0] == command_results["run"].evaluation.plan.gain.value
    send_list = command_results["run"].to_frame("send_list", "polars")
    assert (
        isinstance(send_list, pl.DataFrame)
        and send_list["arm"].to_list() == command_results["plan"].table["arm"].to_pylist()
    )


def test_a_table_with_no_rows_keeps_its_columns(command_results, evaluations):
    assert list(command_results["run"].to_frame("drift")) == ["kind", "message", "columns"]
    empty = evaluations["policy_only"].to_frame("stage_parts")
    assert empty.empty and list(empty) == list(command_results["run"].to_frame("stage_parts"))


def test_a_missing_frame_library_is_named(command_results, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(chainlift.DataError, match=r"'polars'.*or else 'pyarrow'"):
        command_results["audit"].to_frame(library="polars")


def test_a_narrow_terminal_does_not_split_intervals(command_results, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    assert all(line.count("(") == line.count(")") for line in str(command_results["readout"]).splitlines())


def test_a_large_estimate_prints_without_an_exponent():
    assert str(Estimate(11684.0, 4582.0, 2702.4, 20665.5e3)) == "11,684 (95% interval 2,702 to 20,665,500)"


def test_many_leaks_take_one_line_of_a_runs_answer(command_results):
    run, leaks = command_results["run"], [Finding("leak", f"Left out {name}.", (name,)) for name in "abcdef"]
    evaluation = replace(run.evaluation, audit=replace(run.evaluation.audit, findings=leaks))
    (note,) = (line for line in str(replace(run, evaluation=evaluation)).splitlines() if line.startswith("Note"))
    assert "6 columns" in note and "'f'" in note


def test_every_table_and_chart_that_the_error_lists_is_available(evaluations, case):
    evaluation = evaluations[case]
    with pytest.raises(chainlift.DataError, match="no table 'other'") as error:
        evaluation.to_frame("other")
    for name in str(error.value).partition("one of: ")[2].rstrip(".").split(", "):
        assert isinstance(evaluation.to_frame(name), pd.DataFrame)
    for name in evaluation._get_chart_builders():
        assert evaluation.plot(name).axes[0].lines


def test_a_chart_takes_the_arm_and_outcome_to_show(evaluations):
    evaluation = evaluations["full_run"]
    (quality,) = (item for item in evaluation.quality if (item.arm, item.outcome) == ("coupon_b", "click"))
    plotted_gains = evaluation.plot("qini", arm="Coupon_B", outcome="click").axes[0].lines[-1].get_ydata()
    assert list(plotted_gains) == [0, *(1000 * gain.value for gain in quality.curve)]
    with pytest.raises(chainlift.DataError, match="'coupon_a', 'coupon_b'"):
        evaluation.plot("qini", arm="none")


def test_a_trial_plots_its_gain_curves():
    rng = np.random.default_rng(0)
    (score, baseline), treated = rng.random((2, 2000)), rng.integers(0, 2, 2000)
    trial = chainlift.metrics.Trial(rng.random(2000) < score * treated, treated)
    for line, scores in zip(trial.plot(score, versus=baseline).axes[0].lines[-2:], (score, baseline), strict=True):
        assert list(line.get_ydata()) == [1000 * gain.value for gain in trial.gain_curve(scores)]


def test_in_a_notebook_markup_in_names_stays_text(evaluations):
    fragment = evaluations["markup_in_names"]._repr_html_()
    assert set(re.findall(r"</?(\w+)", fragment)) == {"div", "p", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in fragment and "<b>none" not in fragment


def test_importing_the_results_loads_neither_matplotlib_nor_jinja():
    code = "import sys, chainlift.api; print({'matplotlib', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
