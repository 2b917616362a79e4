import doctest
import inspect
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from chainlift import metrics
from chainlift.decide import allocation, frontier
from chainlift.errors import DataError, DataWarning
from chainlift.metrics import Trial

pytestmark = pytest.mark.filterwarnings("error::chainlift.errors.DataWarning")

Y, SCORE, TREATED = [1, 0, 1, 0, 0, 0, 0, 1], [8, 7, 6, 5, 4, 3, 2, 1], [1, 0, 1, 0, 1, 0, 1, 0]
ARMS = np.array(["none", "10off", "5off"])


def covers_truth(estimate, truth):
    return estimate.low <= truth <= estimate.high


def is_near(estimate, truth):
    return abs(estimate.value - truth) < 3 * estimate.error


def draw_two_segments(first, second, treated_fraction=0.5, rows=20_000):
    """Return the outcome, the true effect and the treatment."""
    rng = np.random.default_rng(0)
    effect = np.tile([first, second], rows // 2)
    treated = rng.random(rows) < treated_fraction
    return rng.random(rows) < 0.3 + treated * effect, effect, treated


@pytest.fixture(scope="module")
def three_arms():
    """One offer adds 0.2 for the top third of x, the other 0.1 for the bottom third; elsewhere each subtracts 0.05."""
    rng = np.random.default_rng(0)
    x = rng.random(40_000)
    effects = np.column_stack([0 * x, np.where(x > 2 / 3, 0.2, -0.05), np.where(x < 1 / 3, 0.1, -0.05)])
    assigned = rng.choice(3, len(x), p=[0.7, 0.2, 0.1])
    return rng.random(len(x)) < 0.2 + effects[np.arange(len(x)), assigned], effects, ARMS[assigned]


def test_importing_needs_only_numpy_and_scipy():
    heavy = {"duckdb", "lightgbm", "matplotlib", "narwhals", "pandas", "pyarrow", "sklearn", "torch"}
    program = "import sys, chainlift.metrics; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "numpy" in loaded
    assert not loaded & heavy


@pytest.mark.parametrize("module", [metrics, allocation, frontier])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", ["auuc", "gain_curve", "policy_value", "qini", "rate", "uplift_at_k"])
def test_help_shows_every_keyword(name):
    function = getattr(metrics, name)
    assert inspect.signature(Trial).parameters.keys() == {"y", "treatment", *metrics.Design.__annotations__}
    for keyword in metrics.Design.__annotations__:
        assert keyword in inspect.signature(function).parameters
        assert f"{keyword}: " in function.__doc__


def test_eight_rows_match_the_closed_form():
    # Arm means are 0.5 and 0.25, so a treated row scores 0.25 + 2 (y - 0.5), and a control 0.25 - 2 (y - 0.25).
    curve = np.cumsum([0, 1.25, 0.75, 1.25, 0.75, -0.75, 0.75, -0.75, -1.25]) / 8
    assert metrics.gain_curve(Y, SCORE, TREATED, [0, 0.25, 0.5, 1]) == pytest.approx(curve[[0, 2, 4, 8]])
    assert metrics.qini(Y, SCORE, TREATED) == pytest.approx(np.trapezoid(curve, dx=1 / 8) - 0.25 / 2)
    assert metrics.auuc(Y, SCORE, TREATED) == metrics.qini(Y, SCORE, TREATED)
    assert metrics.uplift_at_k(Y, SCORE, TREATED, 0.5) == pytest.approx(1)
    assert metrics.policy_value(Y, [1] * 4 + [0] * 4, TREATED) == pytest.approx(0.5)


def test_effects_that_cancel_have_a_gain_but_no_ratio():
    y, effect, treated = draw_two_segments(0.1, -0.1)
    trial = Trial(y, treated)
    assert is_near(trial.qini(effect), 0.025)
    assert metrics.rate(y, effect, treated) == pytest.approx(0.1 * np.log(2), abs=0.01)
    for trial, score in [(Trial(y, treated), effect), (Trial(Y, TREATED), SCORE)]:
        with pytest.warns(DataWarning, match="may be 0"):
            assert np.isnan(trial.relative_qini(score).value)


def test_a_harmful_offer_can_have_a_positive_qini_and_no_positive_gain():
    y, effect, treated = draw_two_segments(-0.1, -0.02, rows=100_000)
    trial = Trial(y, treated)
    assert trial.qini(effect).low > 0
    assert is_near(trial.relative_qini(effect), 0.01 / 0.06)
    assert metrics.gain_curve(y, effect, treated).argmax() == 0


def test_metrics_are_deterministic_and_preserve_the_global_random_state():
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    assert Trial(Y, TREATED).qini(SCORE) == Trial(Y, TREATED).qini(SCORE)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_unequal_arms_share_one_ranking_that_ends_at_the_average_effect():
    y, effect, treated = draw_two_segments(0.2, 0.0, treated_fraction=0.9)
    half, everyone = Trial(y, treated).gain_curve(effect, [0.5, 1])
    assert is_near(half, 0.1)
    assert everyone.value == pytest.approx(y[treated].mean() - y[~treated].mean())


def test_a_reversed_score_has_the_negative_area_of_its_curve():
    y, effect, treated = draw_two_segments(0.2, 0.0)
    curve = metrics.gain_curve(y, -effect, treated)
    area = metrics.qini(y, -effect, treated)
    assert area < 0
    assert area == pytest.approx(np.trapezoid(curve, dx=0.05) - curve[-1] / 2)


def test_metrics_are_in_the_units_of_the_outcome():
    y, effect, treated = draw_two_segments(0.2, 0.0)
    spend = y * np.random.default_rng(1).choice([12.5, 300], len(y))
    assert is_near(Trial(spend, treated).qini(effect), 0.025 * 156.25)
    assert metrics.qini(100 * spend + 7, effect, treated) == pytest.approx(100 * metrics.qini(spend, effect, treated))


@pytest.mark.parametrize("metric", [metrics.qini, metrics.auuc, metrics.rate, metrics.uplift_at_k, metrics.gain_curve])
def test_tied_scores_give_one_answer_in_any_row_order(metric):
    y, _, treated = draw_two_segments(0.2, 0.0, rows=1000)
    rng = np.random.default_rng(1)
    score, order = rng.integers(0, 3, 1000), rng.permutation(1000)
    assert metric(y[order], score[order], treated[order]) == pytest.approx(metric(y, score, treated), abs=1e-12)


def test_a_constant_score_is_random_targeting():
    assert metrics.auuc(Y, [3] * 8, TREATED) == metrics.rate(Y, [3] * 8, TREATED) == 0


@pytest.mark.parametrize(("k", "score", "missing"), [(0.3, SCORE[:6], 0), (0.5, SCORE[:6], 0), (0.3, range(6), 1)])
def test_a_top_fraction_that_lacks_an_arm_warns(k, score, missing):
    with pytest.warns(DataWarning, match=f"top {k:.0%}.* arm {missing} .*unreliable"):
        assert np.isfinite(metrics.uplift_at_k([1, 0, 1, 0, 0, 1], score, [1, 1, 1, 0, 0, 0], k))


def test_a_policy_without_overlap_warns():
    with pytest.warns(DataWarning, match="arm 1 .*unreliable"):
        metrics.policy_value(Y, 1 - np.array(TREATED), TREATED)


def test_policy_value_is_accurate_with_unequal_arms_and_exceeds_the_best_single_arm(three_arms):
    y, effects, treatment = three_arms
    trial, policy = Trial(y, treatment, control="none"), ARMS[effects.argmax(axis=1)]
    assert is_near(trial.policy_value(policy), 0.1)
    difference = trial.policy_value(policy, versus="10off")
    assert difference.low > 0
    assert is_near(difference, 0.1 - 0.1 / 3)


def test_giving_everyone_one_arm_is_that_arms_effect(three_arms):
    y, _, treatment = three_arms
    offered, control = y[treatment == "5off"], y[treatment == "none"]
    value = Trial(y, treatment, control="none").policy_value("5off")
    assert value.value == pytest.approx(offered.mean() - control.mean())
    assert value.error == pytest.approx(np.sqrt(offered.var() / len(offered) + control.var() / len(control)), rel=1e-3)


def test_each_arm_is_evaluated_on_its_own_effect(three_arms):
    y, effects, treatment = three_arms
    trial = Trial(y, treatment, control="none")
    assert trial.arms == list(ARMS)
    assert is_near(trial.uplift_at_k(effects[:, 1:], arm="10off"), 0.2)
    assert is_near(trial.uplift_at_k(effects[:, 1:], arm="5off"), 0.1)
    assert is_near(trial.uplift_at_k(effects[:, 1], arm="5off"), -0.05)


def test_with_several_arms_each_row_gets_its_best(three_arms):
    y, effects, treatment = three_arms
    gains = Trial(y, treatment, control="none").gain_curve(effects[:, 1:], [1 / 3, 2 / 3, 1])
    assert all(is_near(gain, truth) for gain, truth in zip(gains, [0.2 / 3, 0.1, 0.1 - 0.05 / 3], strict=True))


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_only_columns_named_for_an_arm_are_scores(three_arms, table):
    y, effects, treatment = three_arms
    trial = Trial(y, treatment, control="none")
    named = table({"tau": y, "5off": effects[:, 2], "10off": effects[:, 1]})
    assert trial.qini(named) == trial.qini(effects[:, 1:])
    assert trial.qini(named, arm="5off") == trial.qini(effects[:, 2], arm="5off")
    with pytest.raises(DataError, match="no column named for arm '10off'"):
        trial.qini(table({"5off": effects[:, 2]}), arm="10off")
    with pytest.raises(DataError, match="name it with arm="):
        trial.qini(table({"score": effects[:, 2]}))


@pytest.mark.parametrize(
    "column",
    [list, np.array, pl.Series, pa.array, pd.DataFrame, lambda values: pd.Series(values, SCORE).convert_dtypes()],
)
def test_every_column_type_gives_the_same_estimate(column):
    labels = ["mail" if treated else "none" for treated in TREATED]
    trial = Trial(column(Y), column(labels), control="none", groups=column(list("aabbccdd")))
    assert trial.qini(column(SCORE)) == Trial(Y, TREATED, groups=np.arange(8) // 2).qini(SCORE)


@pytest.mark.parametrize("column", [list, pd.Series, pl.Series, pa.array, pd.array])
@pytest.mark.parametrize("name", ["y", "score", "treatment", "groups", "sample_weight", "predictions", "propensity"])
def test_missing_values_raise_with_their_column_and_count(name, column):
    arguments = {"y": Y, "score": SCORE, "treatment": TREATED, name: column([None, None, *TREATED[2:]])}
    with pytest.raises(DataError, match=f"^{name} must .* 2 of 8"):
        metrics.qini(**arguments)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"treatment": ["a", "b"] * 4}, "control must name one of the 2 arms"),
        ({"treatment": ["a", "b"] * 4, "control": "none"}, "but is 'none'"),
        ({"treatment": [1, 2] * 4}, "control must name"),
        ({"treatment": ["a", "b", "a", np.nan] * 2, "control": "a"}, "label on every row, but 2 of 8"),
        ({"treatment": [1] * 8}, r"only \[1\]"),
        ({"treatment": TREATED[1:]}, "7 rows, but y has 8"),
        ({"y": np.ones((8, 2))}, "y must be one column"),
        ({"y": ["yes", "no"] * 4}, "such as yes"),
        ({"y": []}, "no rows"),
        ({"score": [np.inf, *SCORE[1:]]}, "such as inf"),
        ({"score": SCORE[1:]}, "must have 8 rows"),
        ({"score": {"score": SCORE, "age": SCORE, "tau": Y}}, "Pick one column"),
        ({"arm": 0}, r"arm must be one of \[1\]"),
        ({"k": 30}, "pass 0.3"),
        ({"k": 0}, "above 0"),
        ({"sample_weight": [-1] + [1] * 7}, "such as -1"),
        ({"sample_weight": TREATED}, "0 on every row of arm 0"),
        ({"propensity": [0] + [0.5] * 7}, "above 0 and below 1"),
    ],
)
def test_invalid_input_raises(overrides, message):
    with pytest.raises(DataError, match=message):
        metrics.uplift_at_k(**{"y": Y, "score": SCORE, "treatment": TREATED} | overrides)


def test_unknown_labels_and_invalid_fractions_raise():
    with pytest.raises(DataError, match="1 of 8 do not, such as 2"):
        metrics.policy_value(Y, [2, *TREATED[1:]], TREATED)
    with pytest.raises(DataError, match="one is 50"):
        metrics.gain_curve(Y, SCORE, TREATED, [0.5, 50])


@pytest.mark.parametrize("convention", ["chainlift", "causalml"])
def test_an_unknown_keyword_raises(convention):
    with pytest.raises((TypeError, DataError), match="sample_weights"):
        metrics.qini(Y, SCORE, TREATED, convention, sample_weights=np.ones(8))


@pytest.fixture(scope="module")
def targeted():
    """Better customers were treated more often. The effect is 1 for all."""
    rng = np.random.default_rng(0)
    x = rng.random(10_000)
    probability = 0.1 + 0.6 * x
    treated = rng.random(len(x)) < probability
    return x, probability, treated, 5 * x + treated + rng.normal(0, 0.3, len(x))


def test_either_propensities_or_predictions_remove_confounding(targeted):
    x, probability, treated, y = targeted
    assert not is_near(Trial(y, treated).policy_value(True), 1)
    weighted = Trial(y, treated, propensity=np.where(treated, probability, 1 - probability)).policy_value(True)
    assert is_near(weighted, 1)
    assert Trial(y, treated, propensity=np.column_stack([1 - probability, probability])).policy_value(True) == weighted
    assert is_near(Trial(y, treated, predictions=np.column_stack([5 * x, 5 * x + 1])).policy_value(True), 1)


def test_predictions_narrow_the_interval(targeted):
    x, probability, treated, y = targeted
    table = np.column_stack([1 - probability, probability])
    adjusted = Trial(y, treated, propensity=table, predictions=5 * x + 0.5).qini(x)
    assert is_near(adjusted, 0)
    assert adjusted.error < Trial(y, treated, propensity=table).qini(x).error / 2


def test_passing_the_treatment_probability_as_propensity_warns(targeted):
    _, probability, treated, y = targeted
    with pytest.warns(DataWarning, match="arm False represents"):
        Trial(y, treated, propensity=probability)


def measure_coverage(design, repeats, rows=1200, **overrides):
    """Return the intervals' coverage: Qini, RATE and uplift at 30%, then the same for paired differences.

    x is uniform and the effect is 0.4 x. The baseline score is x's upper half, as two tied blocks.
    """
    best, baseline = np.array([0.4 / 12, 0.1, 0.34]), np.array([0.025, 0.1 * np.log(2), 0.3])
    is_covered = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        unit = np.arange(rows) // (6 if design == "clusters" else 1)
        x, risk, assignment_draw = rng.random((3, rows))[:, unit]
        options = {"groups": unit} if design == "clusters" else {}
        if design == "weights":
            # Draw high x three times as often as low x, and weight it back.
            x = np.sqrt(0.25 + 2 * x) - 0.5
            options = {"sample_weight": 1 / (0.5 + x)}
        treated = assignment_draw < (0.85 if design == "85/15" else 0.5)
        trial = Trial(rng.random(rows) < 0.6 * risk + 0.4 * x * treated, treated, **options | overrides)
        methods = trial.qini, trial.rate, trial.uplift_at_k
        estimates = [method(x, versus=versus) for versus in (None, x > 0.5) for method in methods]
        is_covered.append([covers_truth(*pair) for pair in zip(estimates, [*best, *(best - baseline)], strict=True)])
    return np.mean(is_covered, axis=0)


@pytest.mark.parametrize("design", ["plain", "85/15", "clusters", "weights"])
def test_intervals_cover_the_truth(design):
    # Over 300 repeats one standard error is 1.3 points.
    assert measure_coverage(design, 300) == pytest.approx(0.95, abs=0.04)


def test_intervals_that_ignore_clusters_undercover():
    assert measure_coverage("clusters", 100, groups=None).mean() < 0.88
