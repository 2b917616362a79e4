import numpy as np
import pytest
import safetensors.torch
import torch
from neural.synthetic_data import InMemoryDataset, sample_experiment, sample_noise_dataset

from chainlift.errors import DataError
from chainlift.models.neural import optimizer, training
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.ecup import ECUP
from chainlift.models.neural.network import predict_funnel
from chainlift.models.neural.training import Schedule, choose_schedule, train_network

SHAPE = Shape(2, (4,), 2, 2)


def get_small_builder(shape=SHAPE):
    return lambda: ECUP(embedding_dim=8, hidden=32, gate_hidden=8).build_network(shape)


def simulate_chain_bias(row_count, seed):
    """Treatment raises clicks, most in category 1, and lowers post-click conversion where feature 0 is missing."""
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.normal(size=(row_count, 2)), rng.integers(1, 4, row_count)])
    is_missing = rng.random(row_count) < 0.4
    features[is_missing, 0] = np.nan
    rates = np.empty((row_count, 2, 2))
    rates[:, :, 0] = 0.3 + 0.15 * np.tanh(features[:, [1]])
    rates[:, 1, 0] += np.where(features[:, 2] == 1, 0.4, 0.1)
    rates[:, :, 1] = 0.6
    rates[is_missing, 1, 1] = 0.15
    return InMemoryDataset(*sample_experiment(features, rates, rng)), rates.cumprod(axis=2)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_training_recovers_the_true_uplift(bfloat16, monkeypatch):
    if bfloat16 and not optimizer.has_bfloat16():
        pytest.skip("this CPU has no bfloat16 instructions")
    monkeypatch.setattr(optimizer, "has_bfloat16", lambda: bfloat16)
    net = train_network(
        lambda: ECUP().build_network(SHAPE),
        simulate_chain_bias(20_000, 0)[0],
        simulate_chain_bias(3000, 1)[0],
        max_epochs=7,
    )
    test_set, true_funnel = simulate_chain_bias(2000, 2)
    features = test_set.arrays[0]
    funnel = predict_funnel(net, features)
    uplift, true_uplift = np.diff(funnel, axis=1)[:, 0], np.diff(true_funnel, axis=1)[:, 0]
    assert (((uplift - true_uplift) ** 2).mean(0) < 0.15 * true_uplift.var(0)).all()

    features[:, 2] = 0
    unseen_category_rate = predict_funnel(net, features)[:, 1, 0].mean()
    assert true_funnel[:, 0, 0].mean() + 0.1 < unseen_category_rate < true_funnel[:, 0, 0].mean() + 0.4


def test_early_stopping_on_noise_returns_the_best_network():
    messages, validation = [], sample_noise_dataset(SHAPE, 500, seed=1)
    net = train_network(
        get_small_builder(),
        sample_noise_dataset(SHAPE, 300),
        validation,
        learning_rate=0.02,
        max_epochs=200,
        report_progress=lambda _, message: messages.append(message),
    )
    losses = [float(message.split()[-1]) for message in messages]
    assert len(losses) < 100
    assert net.compute_loss(*map(torch.from_numpy, validation.arrays)).item() == pytest.approx(min(losses), abs=1e-4)
    assert losses[-1] > min(losses) + 1e-3


@pytest.mark.parametrize("interval", [300, 1000], ids=["mid-epoch", "epoch end"])
def test_training_resumes_exactly_from_any_saved_state(interval, monkeypatch):
    monkeypatch.setattr(training, "choose_schedule", lambda *_: Schedule(128, 4e-3, 0.1, 3, interval))
    monkeypatch.setattr(training, "EARLY_STOPPING_ROUNDS", 99)
    dataset, validation, states = simulate_chain_bias(1000, 0)[0], simulate_chain_bias(300, 1)[0], []
    uninterrupted = train_network(
        get_small_builder(), dataset, validation, save_state=lambda get_state: states.append(get_state())
    )
    assert len(states) >= 3
    for count, state in list(enumerate(states, 1))[:: len(states) // 3]:
        later_states = []
        resumed = train_network(
            get_small_builder(),
            dataset,
            validation,
            saved_state=state,
            save_state=lambda get_state, later_states=later_states: later_states.append(get_state()),
        )
        assert len(later_states) == len(states) - count
        assert np.array_equal([state, *later_states][-1]["optimizer"]["weights"], states[-1]["optimizer"]["weights"])
        assert np.array_equal(
            predict_funnel(resumed, dataset.arrays[0]), predict_funnel(uninterrupted, dataset.arrays[0])
        )


def test_sample_weights_change_the_fit():
    dataset = sample_noise_dataset(SHAPE, 4000)
    features, arm, labels, _ = dataset.arrays
    weight = np.where(arm == labels[:, 0], 1.6, 0.4)
    net = train_network(get_small_builder(), InMemoryDataset(features, arm, labels, weight), None, max_epochs=10)
    np.testing.assert_allclose(predict_funnel(net, features)[:, :, 0].mean(0), [0.2, 0.8], atol=0.05)


def test_seed_determines_the_result_and_global_state_is_unchanged():
    dataset = sample_noise_dataset(SHAPE, 1000)
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    first, repeated, reseeded = (
        predict_funnel(train_network(get_small_builder(), dataset, None, seed=seed), dataset.arrays[0])
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == thread_count
    assert torch.tensor(1e-40) * 1 > 0


def test_chunk_size_does_not_change_the_fit(monkeypatch):
    monkeypatch.setattr(optimizer, "has_bfloat16", lambda: False)
    dataset, funnels = sample_noise_dataset(SHAPE, 101), []
    for chunk_size in (1000, 17):
        monkeypatch.setattr(
            optimizer.FunnelNet, "get_chunk_size", lambda net, arm_count, chunk_size=chunk_size: chunk_size
        )
        funnels.append(
            predict_funnel(train_network(get_small_builder(), dataset, None, max_epochs=5), dataset.arrays[0])
        )
    np.testing.assert_allclose(*funnels, atol=1e-5)


@pytest.mark.parametrize("shape", [SHAPE, Shape(1, (), 1, 1), Shape(0, (2,), 3, 3)])
def test_fifty_rows_without_a_last_stage_event_fit_and_round_trip(shape):
    dataset = sample_noise_dataset(shape, 50)
    dataset.arrays[2][:, -1] = 0
    net = train_network(get_small_builder(shape), dataset, sample_noise_dataset(shape, 1), max_epochs=3)
    funnel = predict_funnel(net, dataset.arrays[0])
    assert not net.training
    assert funnel.shape == (50, shape.arm_count, shape.stage_count)
    assert funnel[:, :, -1].max() < 0.05
    loaded = get_small_builder(shape)()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(net.state_dict())))
    assert np.array_equal(predict_funnel(loaded, dataset.arrays[0]), funnel)
    assert predict_funnel(net, dataset.arrays[0][:0]).shape == (0, shape.arm_count, shape.stage_count)


def test_large_datasets_are_evaluated_within_an_epoch():
    assert choose_schedule(10_000_000, 100_000, None, None, None).evaluation_interval < 1_000_000


@pytest.mark.parametrize("validation", [None, sample_noise_dataset(SHAPE, 20)], ids=["no validation", "validation"])
def test_divergence_raises_and_restores_the_thread_count(validation):
    thread_count = torch.get_num_threads()
    with pytest.raises(DataError, match="learning_rate"):
        train_network(get_small_builder(), sample_noise_dataset(SHAPE, 600), validation, learning_rate=1e30)
    assert torch.get_num_threads() == thread_count
