from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.special import expit, logit

import chainlift
from chainlift.bayesian import fitting, jit
from chainlift.bayesian.basis import compute_codes
from chainlift.bayesian.compression import Compressor
from chainlift.bayesian.draws import PosteriorDraw, predict_draws
from chainlift.bayesian.fitting import SamplerSettings, fit_posterior
from chainlift.bayesian.propensity_index import PropensityIndex
from chainlift.bayesian.sampler import Chain
from chainlift.bayesian.training_data import ColumnLayout, TrainingData
from chainlift.causal.design import determine_design
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Roles
from chainlift.io.table import Table
from chainlift.parallel.threads import get_cpu_count


@pytest.fixture(scope="module")
def dataset():
    """With missing values, categorical features, three arms and three stages."""
    simulation = chainlift.simulate(8_000, stages=3, seed=4)
    roles = Roles(treatment="offer", control="none", funnel=simulation.stages, features=simulation.features)
    return determine_design(read_experiment(Table.from_data(simulation.table), roles), 0).dataset


def build_data(dataset):
    return TrainingData.from_dataset(dataset, ColumnLayout.from_dataset(dataset))


def run_chain(dataset, sweeps):
    data = build_data(dataset)
    chain = Chain(lambda _: data, 1.0, np.random.default_rng(0), annealed_sweeps=5)
    chain.run_sweeps(sweeps)
    return chain


def record_chains(monkeypatch):
    """Return a list that gets the arguments and the output of each run of the chains."""
    calls, run_chains = [], fitting.run_chains
    monkeypatch.setattr(fitting, "run_chains", lambda *args: calls.append((args, run_chains(*args))) or calls[-1][1])
    return calls


def test_cached_outputs_match_the_basis_functions(dataset):
    state = run_chain(dataset, 25).state
    data, draw = state.data, PosteriorDraw.from_state(state)
    assert len(draw.functions) > 10
    log_odds = draw.combine_basis(draw.evaluate_basis(data.bins.copy(), data.embedded_columns))
    probabilities = expit(log_odds[np.arange(len(data.arm)), data.arm]).T
    np.testing.assert_allclose(state.derivatives.gradient, data.weights * (data.outcomes - probabilities), atol=1e-4)


def test_compression_preserves_the_mean_and_the_variance_of_the_draws(dataset):
    draws, features = run_chain(dataset, 50).draws[20:], dataset.load_features()
    compressor, linear = Compressor(draws, features[:6_000]), predict_draws(draws, features[6_000:])
    expected = expit(linear.mean(axis=1)).cumprod(axis=2)
    assert (
        np.std(compressor.compress_mean(slice(3), 400).predict(features[6_000:]) - expected)
        < 0.07 * expected.std(axis=0).mean()
    )
    mean, deviations = compressor.project_draws(draws)
    projected = deviations @ mean.evaluate_basis(features[6_000:])
    actual_spread, expected_spread = (
        (projected[2] - projected[0]).std(axis=1).T,
        (linear[:, :, 2] - linear[:, :, 0]).std(axis=1),
    )
    assert np.median(np.abs(actual_spread / expected_spread - 1)) < 0.1


def test_compression_preserves_the_posterior_mean_for_unseen_missing_values_and_levels(dataset, monkeypatch):
    calls = record_chains(monkeypatch)
    predictor = fit_posterior(dataset, SamplerSettings(sweeps=20), 0).funnel.funnel
    features = dataset[:500].load_features()
    features[::2, 0], features[1::2, dataset.numeric_count] = np.nan, 0
    expected = expit(predict_draws([draw for draws in calls[0][1].draws for draw in draws], features).mean(axis=1))
    assert np.abs(predictor.predict(features) - expected.cumprod(axis=2)).mean() < 0.005


def test_each_fold_starts_from_the_fit_to_the_earlier_rows(monkeypatch):
    calls, table = record_chains(monkeypatch), chainlift.simulate(3_000).table
    chainlift.fit(table, settings={"sweeps": 20}, treatment="offer", control="none", funnel="click,order", drop="spend")
    row_counts = [len(arguments[0](None).arm) for arguments, _ in calls]
    assert row_counts == pytest.approx([600, 1_200, 1_800, 2_400, 3_000], abs=5) and not calls[0][0][-1]
    for (_, output), (arguments, _) in pairwise(calls):
        for snapshot, start in zip(output.snapshots, arguments[-1], strict=True):
            np.testing.assert_array_equal(snapshot["functions"], start["functions"])


def test_a_fit_of_other_stages_is_no_warm_start(dataset, monkeypatch):
    previous = fit_posterior(replace(dataset, reached=dataset.reached[:, :2]), SamplerSettings(sweeps=3), 0)
    calls = record_chains(monkeypatch)
    fit_posterior(dataset, SamplerSettings(sweeps=3), 0, previous)
    assert not calls[0][0][-1]


def test_chains_stop_early_once_they_have_converged():
    rng = np.random.default_rng(0)
    model = chainlift.Auto().fit(np.zeros((500, 1)), rng.random(500) < 0.5, treatment=rng.integers(2, size=500))
    assert model.diagnostics_["sweeps"] < 200 and model.diagnostics_["r_hat"] < 1.05


@pytest.mark.skipif(get_cpu_count() < 2, reason="needs two cores")
def test_a_chain_does_not_depend_on_its_threads(dataset, monkeypatch):
    snapshots, repeated = [], dataset[np.arange(60_000) % len(dataset)]
    for thread_count in (1, 2):
        monkeypatch.setattr(jit, "get_thread_count", lambda count=thread_count: count)
        snapshots.append(run_chain(repeated, 3).state.take_snapshot())
    np.testing.assert_equal(*snapshots)


def test_propensity_index_recovers_the_log_odds_of_a_targeted_arm(dataset):
    rng, features = np.random.default_rng(0), dataset.load_features()
    log_odds = np.nan_to_num(features[:, :3]) @ [1, -0.5, 0.5] + (features[:, -1] == 1)
    arm = 1 * (rng.logistic(size=len(dataset)) < log_odds)
    targeted = replace(dataset, arm_count=2, arm=arm, propensity=expit(log_odds * (2 * arm - 1)))
    scores = PropensityIndex.fit(targeted, rng).compute_scores(compute_codes(features, dataset.numeric_count))
    assert np.corrcoef(scores[0], log_odds)[0, 1] > 0.98 and scores.std() == pytest.approx(1, abs=0.02)
    assert PropensityIndex.fit(dataset, rng) is None


def test_weights_sum_to_the_effective_sample_size_and_offsets_restore_the_odds(dataset):
    subsample = dataset.sample(4_000, np.random.default_rng(0))
    data = build_data(subsample)
    assert 0.9 * len(subsample) < data.weights[0].sum() <= len(subsample) + 1e-3
    for arm in range(3):
        is_in_arm, subset = data.arm == arm, subsample[subsample.arm == arm]
        rate = np.average(data.outcomes[0, is_in_arm], weights=data.weights[0, is_in_arm])
        expected = np.average(subset.reached[:, 0], weights=subset.weight)
        assert expit(logit(rate) - data.sampling_offsets[arm, 0]) == pytest.approx(expected, abs=1e-5)


def test_duplicate_rows_in_a_cluster_count_once(dataset):
    indexes = np.arange(len(dataset)).repeat(2)
    data = build_data(replace(dataset[indexes], unit=indexes))
    assert data.weights[0].sum() == pytest.approx(len(dataset), rel=1e-4)


def test_restoring_a_snapshot_rolls_back_sweeps(dataset):
    chain, features = run_chain(dataset, 3), dataset[:200].load_features()
    state, expected = chain.state, predict_draws(chain.draws[-1:], features)
    bins, loss, snapshot = state.bins.copy(), state.compute_loss(), state.take_snapshot()
    chain.run_sweeps(2)
    assert abs(state.compute_loss() - loss) > 0.5
    state.restore_snapshot(snapshot)
    assert state.compute_loss() == pytest.approx(loss, abs=0.01)
    np.testing.assert_array_equal(state.bins, bins)
    np.testing.assert_array_equal(predict_draws([PosteriorDraw.from_state(state)], features), expected)
