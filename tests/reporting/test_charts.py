"""Marks are drawn at the values that the records hold."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainlift
from chainlift.reporting.charts import PALETTE
from chainlift.reporting.figure_layout import measure_text, wrap_text


@pytest.fixture
def evaluation(evaluations):
    return evaluations["full_run"]


def get_positions(figure, color):
    """Return the x coordinates of each line and marker of `color`, from the top."""
    return [list(line.get_xdata()) for line in figure.axes[0].lines if line.get_color() == color]


def approximate_dot(estimate):
    return [pytest.approx([estimate.low, estimate.high]), pytest.approx([estimate.value])]


def test_an_arm_has_one_color_and_its_own_estimates_in_every_chart(evaluation):
    arm, color = "coupon_b", evaluation._create_charts().colors["coupon_b"]
    baseline = next(single for single in evaluation.plan.single_arms if single.name == arm)
    effects = {item.outcome: item.effect for item in evaluation.audit.effects if item.arm == arm}
    assert get_positions(evaluation.plot("plans"), color) == approximate_dot(baseline.gain)
    assert get_positions(evaluation.plot("leads"), color) == approximate_dot(baseline.lead)
    assert get_positions(evaluation.plot("effects", outcome="click"), color) == approximate_dot(effects["click"] * 100)
    assert get_positions(evaluation.plot("effects", outcome="spend"), color) == approximate_dot(effects["spend"])
    assert get_positions(evaluation.plot("curve"), color) == [[0, evaluation.curve.single_arms[arm].spend]]


def test_stage_bars_are_contiguous_and_end_at_the_total_effect(evaluations):
    evaluation = evaluations["many_arms"]
    arm = evaluation.plan.best_single_arm.name
    *steps, total = get_positions(evaluation.plot("stage_parts", arm=arm), evaluation._create_charts().colors[arm])
    starts, ends = np.transpose(steps)
    assert len(steps) == 5
    assert starts == pytest.approx([0, *ends[:-1]])
    assert total == pytest.approx([0, ends[-1]], abs=1e-4)


def test_the_chain_bias_chart_fills_the_causal_effect_and_leaves_the_other_hollow(evaluation):
    segment = evaluation.responders.segments[0]
    dots = [
        line
        for line in evaluation.plot("chain_bias", arm=segment.arm, feature=segment.feature).axes[0].lines
        if line.get_marker() == "o"
    ]
    assert [dot.get_xdata()[0] for dot in dots[:2]] == [
        100 * segment.stage_effect.value,
        100 * segment.conditional_effect.value,
    ]
    assert [dot.get_markerfacecolor() == "white" for dot in dots[:2]] == [False, True]


def test_the_curve_marks_the_plan(evaluation):
    coordinates = [line.get_xydata().tolist() for line in evaluation.plot("curve").axes[0].lines]
    assert [pytest.approx([evaluation.plan.spend.value, evaluation.plan.gain.value])] in coordinates
    assert [[point.spend, point.gain.value] for point in evaluation.curve.points] in coordinates


def test_of_many_arms_the_best_and_the_most_assigned_get_the_colors(evaluations):
    evaluation = evaluations["many_arms"]
    plan, colors = evaluation.plan, evaluation._create_charts().colors
    assert colors[plan.best_single_arm.name] in PALETTE
    assert colors[max(list(plan.rows)[1:], key=plan.rows.get)] in PALETTE
    assert sorted(color for color in colors.values() if color in PALETTE) == sorted(PALETTE)


def test_a_chart_can_be_saved_outside_the_page(evaluation):
    buffer = io.BytesIO()
    evaluation.plot("curve").savefig(buffer, format="png")
    assert buffer.getvalue().startswith(b"\x89PNG")


def test_a_policy_has_no_curve(evaluations):
    with pytest.raises(chainlift.DataError, match="no chart 'curve'"):
        evaluations["policy_only"].plot("curve")


@settings(derandomize=True, deadline=None)
@given(st.text("aiW_ 券", max_size=150), st.integers(60, 360))
def test_wrapped_labels_fit_and_keep_their_text_unless_elided(text, width):
    wrapped = wrap_text(text, width)
    assert all(measure_text(line) <= width for line in wrapped)
    assert "…" in "".join(wrapped) or "".join(wrapped).replace(" ", "") == text.replace(" ", "")
