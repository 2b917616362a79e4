import numpy as np
import pytest

from chainlift.errors import DataError
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.ranking import Ranking


def draw_rows(seed, rows=60, levels=20):
    rng = np.random.default_rng(seed)
    return rng.integers(0, levels, rows), rng.normal(size=rows), rng.uniform(0.2, 3, rows)


def compute_metrics(ranking):
    return [ranking.qini, ranking.autoc, ranking.uplift_at(0.3), *ranking.curve([0.5, 1])]


def compute_values(ranking):
    return [metric.value for metric in compute_metrics(ranking)]


def compute_reference_curve(score, effect, weight, fractions):
    """Fill each fraction with the score's levels, in decreasing order."""
    gains, remaining = np.zeros(len(fractions)), np.array(fractions, dtype=float)
    for level in sorted(set(score), reverse=True):
        tied = score == level
        taken = np.minimum(remaining, weight[tied].sum() / weight.sum())
        gains += taken * np.average(effect[tied], weights=weight[tied])
        remaining -= taken
    return gains


@pytest.mark.parametrize("levels", [1, 3, 20, 10**9])
def test_metrics_match_the_reference_curve(levels):
    score, effect, weight = draw_rows(0, levels=levels)
    ranking = Ranking(score, effect, WeightedSample(weight))
    fractions = (np.arange(20_000) + 0.5) / 20_000
    curve, average = compute_reference_curve(score, effect, weight, fractions), np.average(effect, weights=weight)
    assert [gain.value for gain in ranking.curve(fractions[::999])] == pytest.approx(curve[::999])
    assert ranking.qini.value == pytest.approx(np.mean(curve - fractions * average), abs=1e-7)
    assert ranking.autoc.value == pytest.approx(np.mean(curve / fractions - average), abs=1e-6)
    assert ranking.uplift_at(0.3).value == pytest.approx(compute_reference_curve(score, effect, weight, [0.3])[0] / 0.3)
    assert ranking.sample.normalized_weight @ (ranking.top(0.3) * effect) == pytest.approx(
        ranking.curve([0.3])[0].value
    )


def test_autoc_is_the_limit_of_the_mean_over_rows():
    rng = np.random.default_rng(1)
    score = np.sort(rng.normal(size=20_000))[::-1]
    effect = score + rng.normal(size=len(score))
    over_rows = np.mean(np.cumsum(effect) / np.arange(1, len(score) + 1) - effect.mean())
    assert Ranking(score, effect, WeightedSample(np.ones(len(score)))).autoc.value == pytest.approx(over_rows, abs=5e-4)


def test_curve_runs_from_zero_to_the_average_effect_and_its_interval():
    score, effect, weight = draw_rows(2)
    sample = WeightedSample(weight, np.arange(60) // 3)
    start, end = Ranking(score, effect, sample, np.arange(60) % 2).curve([0, 1])
    assert (start.value, start.error) == (0, 0)
    assert vars(end) == pytest.approx(vars(sample.mean(effect)))


@pytest.mark.parametrize("metric", ["qini", "relative_qini"])
@pytest.mark.parametrize("folds", [None, np.arange(60) % 3])
def test_errors_match_numerical_derivatives(metric, folds):
    score, effect, weight = draw_rows(3)

    def estimate_metric(weight):
        return getattr(Ranking(score, effect - 2, WeightedSample(weight), folds), metric)

    slopes = [
        (estimate_metric(weight * (1 + 1e-6 * row)).value - estimate_metric(weight).value) / 1e-6 for row in np.eye(60)
    ]
    assert estimate_metric(weight).error == pytest.approx(np.linalg.norm(slopes) * np.sqrt(60 / 59), rel=1e-4)


@pytest.mark.parametrize("size", [1, 3])
def test_autoc_errors_match_the_jackknife_over_units(size):
    unit, ratios = np.arange(100 * size) // size, []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        score, effect = rng.random(100)[unit], rng.normal(size=100 * size)
        jackknife = [
            Ranking(score, effect, WeightedSample(1.0 * (unit != omitted))).autoc.value for omitted in range(100)
        ]
        error = Ranking(score, effect, WeightedSample(np.ones(len(unit)), unit if size > 1 else None)).autoc.error
        ratios.append(error / np.sqrt(99 * np.var(jackknife)))
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_row_order_and_the_scales_of_scores_and_weights_do_not_matter(seed):
    score, effect, weight = draw_rows(seed, levels=3)
    order = np.random.default_rng(seed).permutation(60)
    transformed = Ranking(np.exp(score[order]), effect[order], WeightedSample(7 * weight[order]))
    for one, other in zip(
        compute_metrics(Ranking(score, effect, WeightedSample(weight))), compute_metrics(transformed), strict=True
    ):
        assert vars(one) == pytest.approx(vars(other), abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_an_integer_weight_equals_repeated_rows(seed):
    score, effect, _ = draw_rows(seed)
    copies = np.random.default_rng(seed).integers(0, 4, 60)
    copied = Ranking(score.repeat(copies), effect.repeat(copies), WeightedSample(np.ones(copies.sum())))
    assert compute_values(Ranking(score, effect, WeightedSample(copies * 1.0))) == pytest.approx(compute_values(copied))


def test_rows_are_ranked_only_within_their_fold():
    score, effect, weight = draw_rows(4)
    folds = np.where(np.arange(60) < 15, 7, 2)
    fold_values = [
        compute_values(Ranking(score[rows], effect[rows], WeightedSample(weight[rows])))
        for rows in (folds == 7, folds == 2)
    ]
    expected = np.average(fold_values, axis=0, weights=[weight[:15].sum(), weight[15:].sum()])
    assert compute_values(Ranking(score + 100 * folds, effect, WeightedSample(weight), folds)) == pytest.approx(
        expected
    )


def test_the_difference_of_equal_rankings_is_exactly_zero():
    score, effect, weight = draw_rows(5)
    difference = Ranking(score, effect, WeightedSample(weight)) - Ranking(2 * score, effect, WeightedSample(weight))
    assert {(metric.low, metric.high) for metric in compute_metrics(difference)} == {(0, 0)}


@pytest.mark.parametrize("other", [WeightedSample(np.ones(59)), WeightedSample(np.ones(60), np.arange(60) // 2)])
def test_rankings_of_other_rows_cannot_be_subtracted(other):
    score, effect, _ = draw_rows(6)
    rows = len(other.weight)
    with pytest.raises(DataError, match="same rows"):
        Ranking(score, effect, WeightedSample(np.ones(60))) - Ranking(score[:rows], effect[:rows], other)
