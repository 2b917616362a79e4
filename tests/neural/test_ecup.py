import copy

import numpy as np
import pytest
import torch
from neural.reference_ecup import ReferenceECUP, get_reference_weights
from neural.synthetic_data import sample_noise_dataset
from torch.func import functional_call

from chainlift import ECUP, DataError
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.network import predict_funnel

MIXED_SHAPE = Shape(5, (3, 7), 3, 2)
SHAPES = [MIXED_SHAPE, Shape(1, (), 1, 1), Shape(0, (4,), 2, 4), Shape(99, (), 5, 2)]
VARIANTS = [{}, {"enhancer": "attention"}, {"enhancer": "none"}, {"task_gate": False}, {"entire_chain": False}]


def build_perturbed_ecup(shape, **options):
    """An untrained network's attention is nearly uniform and its gates nearly constant, which would hide errors."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net = ECUP(**options).build_network(shape)
        for name, parameter in net.named_parameters():
            is_large = name.endswith(".weight") and parameter.shape[1] > 16
            parameter += (0.02 if is_large or name == "body.output" else 0.3) * torch.randn_like(parameter)
    return net


def to_tensors(dataset, dtype=torch.float32):
    features, arm, labels, weight = map(torch.from_numpy, dataset.arrays)
    return features.to(dtype), arm, labels.to(dtype), weight.to(dtype)


def compute_gradients(loss, net):
    return torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_predictions_match_the_float64_reference(shape):
    net, dataset = build_perturbed_ecup(shape), sample_noise_dataset(shape, 150)
    reference = ReferenceECUP(shape).double()
    reference.load_state_dict(get_reference_weights(net))
    with torch.no_grad():
        expected = reference.predict_funnel(to_tensors(dataset, torch.float64)[0]).numpy()
    assert expected[:, 0, 0].std() > 1e-3
    np.testing.assert_allclose(predict_funnel(net, dataset.arrays[0]), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_gradients_match_the_reference(shape):
    net = build_perturbed_ecup(shape).double()
    features, arm, labels, weight = batch = to_tensors(sample_noise_dataset(shape, 40), torch.float64)
    funnel = functional_call(ReferenceECUP(shape), get_reference_weights(net), (features, arm), strict=True)
    expected = -(torch.where(labels == 1, funnel, 1 - funnel).log().sum(1) * weight).mean()
    loss = net.compute_loss(*batch)
    torch.testing.assert_close(loss, expected, rtol=1e-10, atol=0)
    torch.testing.assert_close(compute_gradients(loss, net), compute_gradients(expected, net), rtol=1e-7, atol=1e-12)


def test_bfloat16_gradients_align_with_float32_gradients():
    net, batch = build_perturbed_ecup(MIXED_SHAPE), to_tensors(sample_noise_dataset(MIXED_SHAPE, 256))
    bfloat16_net = copy.deepcopy(net)
    bfloat16_net.body.bfloat16()
    for exact, rounded in zip(
        compute_gradients(net.compute_loss(*batch), net),
        compute_gradients(bfloat16_net.compute_loss(*batch), bfloat16_net),
        strict=True,
    ):
        assert torch.cosine_similarity(exact.flatten(), rounded.flatten().float(), dim=0, eps=1e-20) > 0.98


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_loss_of_every_variant_uses_the_factual_prediction(options):
    net, dataset = build_perturbed_ecup(MIXED_SHAPE, **options), sample_noise_dataset(MIXED_SHAPE, 50)
    features, arm, labels, weight = dataset.arrays
    funnel = predict_funnel(net, features)
    assert np.abs(funnel[:, 1] - funnel[:, 0]).mean() > 1e-4
    assert (np.diff(funnel, axis=2) <= 0).all()
    factual = funnel[np.arange(len(arm)), arm]
    if options.get("entire_chain", True):
        losses = -np.log(np.where(labels, factual, 1 - factual)).sum(1)
    else:
        # The masked loss is the negative log-likelihood of each row's funnel depth.
        depth_probabilities = -np.diff(factual, prepend=1, append=0)
        losses = -np.log(depth_probabilities[np.arange(len(arm)), labels.sum(1).astype(int)])
    assert net.compute_loss(*to_tensors(dataset)).item() == pytest.approx((losses * weight).mean(), rel=1e-5)


def test_prediction_works_without_onednn_and_uses_updated_weights(monkeypatch):
    net, features = build_perturbed_ecup(MIXED_SHAPE), sample_noise_dataset(MIXED_SHAPE, 30).arrays[0]
    before = predict_funnel(net, features)
    with torch.no_grad():
        net.body.enhancer.query *= -1
    after = predict_funnel(net, features)
    assert np.abs(after - before).max() > 1e-4
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    np.testing.assert_allclose(predict_funnel(net, features), after, atol=2e-6)


def test_exported_graph_has_a_dynamic_batch_size():
    net, features = build_perturbed_ecup(MIXED_SHAPE).eval(), to_tensors(sample_noise_dataset(MIXED_SHAPE, 30))[0]
    with torch.no_grad():
        program = torch.export.export(net, (features[:7],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        np.testing.assert_allclose(program.module()(features), predict_funnel(net, features.numpy()), atol=2e-6)


@pytest.mark.parametrize("settings", [{"embedding_dim": 5}, {"enhancer": "other"}], ids=str)
def test_invalid_settings_raise(settings):
    with pytest.raises(DataError, match=next(iter(settings))):
        ECUP(**settings).fit(np.arange(20.0)[:, None], np.arange(20) % 2)
