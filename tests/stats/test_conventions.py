import numpy as np
import pandas as pd
import pytest

from chainlift import metrics
from chainlift.errors import DataError, DataWarning

EIGHT_ROWS = [1, 0, 1, 0, 0, 0, 0, 1], [8, 7, 6, 5, 4, 3, 2, 1], [1, 0, 1, 0, 1, 0, 1, 0]
SKIP_REASON = "the peers extra is not installed"


@pytest.mark.parametrize(
    ("metric", "convention", "expected"),
    [
        (metrics.auuc, "causalml", 1.240741),
        (metrics.qini, "causalml", 0.888889),
        (metrics.auuc, "sklift", 0.878307),
        (metrics.qini, "sklift", 0.894737),
    ],
)
def test_eight_rows_score_as_they_do_in_each_library(metric, convention, expected):
    assert metric(*EIGHT_ROWS, convention=convention) == pytest.approx(expected, abs=1e-6)


def draw_experiment(seed):
    """Return experiments of many sizes, splits, base rates and signs of effect, with and without ties."""
    rng = np.random.default_rng(seed)
    rows = rng.choice([41, 301, 3001])
    treated = (rng.random(rows) < rng.uniform(0.15, 0.85)).astype(int)
    y = (rng.random(rows) < rng.uniform(0.1, 0.9, 2)[treated]).astype(int)
    scores = [rng.normal(size=rows), rng.integers(0, 4, rows), rng.random(rows).round(1).astype(np.float32)]
    return y, scores[seed % 3], treated


@pytest.mark.parametrize("is_continuous", [False, True])
@pytest.mark.parametrize("seed", range(18))
def test_matches_causalml(seed, is_continuous):
    library = pytest.importorskip("causalml.metrics", reason=SKIP_REASON)
    y, score, treated = draw_experiment(seed)
    if is_continuous:
        y = y * np.random.default_rng(seed).lognormal(3, 1, len(y))
    table = pd.DataFrame({"y": y, "w": treated, "score": score})
    assert metrics.auuc(y, score, treated, "causalml") == pytest.approx(library.auuc_score(table)["score"], abs=1e-9)
    assert metrics.qini(y, score, treated, "causalml") == pytest.approx(library.qini_score(table)["score"], abs=1e-9)


@pytest.mark.filterwarnings("ignore:Function stable_cumsum is deprecated")
@pytest.mark.parametrize("seed", range(18))
def test_matches_sklift(seed):
    library = pytest.importorskip("sklift.metrics", reason=SKIP_REASON)
    trial = draw_experiment(seed)
    assert metrics.auuc(*trial, "sklift") == pytest.approx(library.uplift_auc_score(*trial), abs=1e-9)
    assert metrics.qini(*trial, "sklift") == pytest.approx(library.qini_auc_score(*trial), abs=1e-9)


@pytest.mark.parametrize("convention", ["causalml", "sklift"])
def test_a_zero_denominator_warns(convention):
    with pytest.warns(DataWarning, match="divides by"):
        assert np.isnan(metrics.qini([0] * 8, *EIGHT_ROWS[1:], convention))


def test_sklift_rejects_continuous_outcomes():
    with pytest.raises(DataError, match=r"2 rows are not, such as 12\.5"):
        metrics.qini([0, 0, 0, 12.5, 300, 0, 0, 0], *EIGHT_ROWS[1:], "sklift")


def test_unsupported_arguments_raise():
    with pytest.raises(DataError, match="takes no sample_weight"):
        metrics.auuc(*EIGHT_ROWS, "causalml", sample_weight=np.ones(8))
    with pytest.raises(DataError, match="two arms, not 3"):
        metrics.auuc(*EIGHT_ROWS[:2], np.arange(8) % 3, "causalml", control=0)
    with pytest.raises(DataError, match=r"one of .*'sklift'.* but is 'uplift'"):
        metrics.auuc(*EIGHT_ROWS, "uplift")
