"""The networks that are fitted per stage, and regression tests for defects in their authors' code."""

import numpy as np
import pytest
import torch
from neural.networks import build_perturbed_network, compute_gradient, sample_batch
from scipy.optimize import linear_sum_assignment

import chainlift
from chainlift import DataError
from chainlift.data.dataset import Dataset
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import normalize_within_arms
from chainlift.models.neural.layers.representation_distances import compute_linear_mmd, compute_wasserstein
from chainlift.models.neural.network import predict_funnel
from chainlift.models.neural.tarnet import equalize_arm_weights

NAMES = ["tarnet", "cfrnet", "dragonnet", "descn", "efin", "anu", "cevae"]
VARIANTS = [*((name, {}) for name in NAMES), ("cfrnet", {"distance": "wasserstein"})]
SHAPE = Shape(2, (4,), 3, 1)


@pytest.mark.parametrize("name", NAMES)
def test_uplift_varies_by_arm_and_validation_loss_is_the_factual_log_loss(name):
    net, (features, arm, labels, weight) = build_perturbed_network(name, SHAPE).eval(), sample_batch(SHAPE)
    probabilities = predict_funnel(net, features.numpy())[:, :, 0]
    assert np.std(probabilities[:, 2] - probabilities[:, 1]) > 1e-3
    factual = probabilities[np.arange(len(arm)), arm]
    expected = -np.log(np.where(labels[:, 0], factual, 1 - factual)) @ weight.numpy() / len(arm)
    assert net.compute_loss(features, arm, labels, weight).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_chunks_with_absent_arms_or_one_row_have_finite_gradients(name, settings):
    net, batch = build_perturbed_network(name, SHAPE, **settings), sample_batch(SHAPE)
    for selection in (batch[1] == 0, batch[1] != 0, [0], [0] * 3):
        assert compute_gradient(net.compute_loss(*(tensor[selection] for tensor in batch)), net).isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_exported_graph_has_a_dynamic_batch_size(name):
    net, features = build_perturbed_network(name, SHAPE).eval(), sample_batch(SHAPE)[0]
    with torch.no_grad():
        program = torch.export.export(net, (features[:7],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        np.testing.assert_allclose(program.module()(features), predict_funnel(net, features.numpy()), atol=1e-5)


@pytest.mark.parametrize("name", ["descn", "dragonnet"])
def test_unequal_arms_do_not_bias_the_heads(name):
    """With its authors' row weights, DESCN would tend to 0.2 and 0.66 here."""
    rng = np.random.default_rng(0)
    features, treated, outcome = rng.normal(size=(6000, 1)), rng.random(6000) < 0.85, rng.random(6000) < 0.3
    model = chainlift.MODELS[name](hidden=8, max_epochs=6, validation_fraction=0, learning_rate=0.02)
    funnel = model.fit(features, outcome, treatment=treated).predict_funnel(rng.normal(size=(500, 1)))
    np.testing.assert_allclose(funnel.mean(0)[:, 0], [outcome[~treated].mean(), outcome[treated].mean()], atol=0.02)


def test_tarnet_equalizes_arm_weights_and_preserves_balance_within_arms():
    arm, propensity = np.array([0, 0, 1, 1, 1, 1, 1, 1]), np.array([0.2, 0.4, *[0.75] * 6])
    ones, indices = np.ones(8), np.arange(8)
    dataset = Dataset(np.zeros((8, 1)), (), 3, indices, arm, ones[:, None], ones, propensity, None, 0 * indices, None)
    ratios = equalize_arm_weights(dataset).compute_balanced_weight() / dataset.compute_balanced_weight()
    np.testing.assert_allclose(ratios / ratios[-1], [3, 3, *[1] * 6])


def test_cfrnet_without_its_penalty_is_tarnet_and_with_it_is_not():
    batch = sample_batch(SHAPE)
    tarnet_loss = build_perturbed_network("tarnet", SHAPE).compute_loss(*batch).item()
    assert build_perturbed_network("cfrnet", SHAPE, imbalance_penalty=0).compute_loss(*batch).item() == pytest.approx(
        tarnet_loss
    )
    mmd_loss, wasserstein_loss = (
        build_perturbed_network("cfrnet", SHAPE, imbalance_penalty=1, distance=distance).compute_loss(*batch).item()
        for distance in ("mmd", "wasserstein")
    )
    assert tarnet_loss + 1e-4 < mmd_loss < wasserstein_loss


def test_the_distances_match_exact_ones():
    representation = torch.tensor(np.random.default_rng(0).normal(size=(90, 2)), dtype=torch.float32)
    arm = torch.arange(90) // 30
    representation[:, 0] += 3 * arm
    arm_weights, (control, *others) = normalize_within_arms(arm, torch.ones(90), 4), representation.split(30)
    costs = [torch.cdist(control, other).numpy() for other in others]
    exact = [cost[linear_sum_assignment(cost)].mean() for cost in costs]
    np.testing.assert_allclose(compute_wasserstein(representation, arm_weights), [*exact, 0], rtol=0.08)
    means = [(other.mean(0) - control.mean(0)).square().sum() for other in others]
    np.testing.assert_allclose(compute_linear_mmd(representation, arm_weights)[:2], means, rtol=1e-4)


def test_dragonnet_epsilon_is_trained_but_does_not_affect_predictions():
    net, batch = build_perturbed_network("dragonnet", SHAPE), sample_batch(SHAPE)
    before = predict_funnel(net, batch[0].numpy())
    assert torch.autograd.grad(net.compute_loss(*batch), net.epsilon)[0].all()
    net.epsilon.data += 1
    np.testing.assert_array_equal(predict_funnel(net, batch[0].numpy()), before)


def test_descn_trains_the_control_head_on_treated_rows_but_predicts_without_the_pseudo_effect():
    net, batch = build_perturbed_network("descn", SHAPE), sample_batch(SHAPE)
    treated = [tensor[batch[1] > 0] for tensor in batch]
    assert (
        torch.autograd.grad(net.compute_loss(*treated), net.body.heads.remaining_layers.biases[-1])[0][0].abs() > 1e-3
    )
    assert not compute_gradient(net(batch[0]).sum(), net.body.auxiliary_heads).any()


def test_efin_attention_depends_on_the_arm_and_treated_rows_do_not_train_the_control_branch():
    net, batch = build_perturbed_network("efin", SHAPE), sample_batch(SHAPE)
    treated, control = (
        net.compute_loss(*(tensor[selection] for tensor in batch)) for selection in (batch[1] > 0, batch[1] == 0)
    )
    assert compute_gradient(treated, net.body.arm_score).abs().max() > 1e-5
    assert not compute_gradient(treated, net.body.control).any()
    assert not compute_gradient(control, net.body.uplift).any()
    assert net.body(torch.zeros(2, 3, 4), None).isfinite().all()


def test_cevae_sampling_is_deterministic_and_does_not_use_the_global_generator():
    net, batch, state = build_perturbed_network("cevae", SHAPE), sample_batch(SHAPE), torch.get_rng_state()
    assert net.compute_loss(*batch) == net.compute_loss(*batch)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("settings", [{"distance": "rbf"}, {"imbalance_penalty": -1}, {"hidden": 0}], ids=str)
def test_invalid_settings_raise(settings):
    indices = np.arange(100)
    with pytest.raises(DataError, match=next(iter(settings))):
        chainlift.CFRNet(**settings).fit(np.sin(indices)[:, None], indices % 3 == 0, treatment=indices % 2)
