import numpy as np
import pytest
import torch
from neural.networks import build_perturbed_network, compute_gradient, sample_batch

import chainlift
from chainlift import MODELS, DataError
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.experts import mix_experts
from chainlift.models.neural.network import predict_funnel

NAMES = ["shared-bottom", "moe", "mmoe", "ple", "esmm"]
SHAPE = Shape(2, (4,), 3, 3)


def sample_funnel(row_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, 2))
    true_funnel = np.where(features > 0, 0.8, 0.3).cumprod(axis=1)
    return features, rng.random((row_count, 1)) < true_funnel, true_funnel


@pytest.mark.parametrize("head", ["chain", "masked", "independent"])
@pytest.mark.parametrize("name", NAMES)
def test_every_body_and_head_trains_on_the_factual_prediction(name, head):
    net, (features, arm, labels, weight) = build_perturbed_network(name, SHAPE, head=head), sample_batch(SHAPE)
    funnel = predict_funnel(net, features.numpy())
    assert ((funnel >= 0) & (funnel <= 1)).all()
    assert (np.diff(funnel, axis=2) <= 0).all()
    assert np.abs(funnel[:, 1] - funnel[:, 0]).mean() > 1e-3
    factual = net.head(net.compute_logits(features, arm))[0].detach()
    np.testing.assert_allclose(factual, funnel[np.arange(len(arm)), arm], atol=1e-5)
    assert compute_gradient(net.compute_loss(features, arm, labels, weight), net).isfinite().all()


@pytest.mark.parametrize(("head", "weights"), [("chain", [1, 3]), ("masked", "learned"), ("independent", None)])
def test_every_head_recovers_a_known_funnel_and_round_trips(head, weights, tmp_path):
    features, labels, true_funnel = sample_funnel(4000)
    model = chainlift.MMoE(head=head, stage_weights=weights, hidden=32, max_epochs=8, learning_rate=0.02)
    funnel = model.fit(features[:3000], labels[:3000]).predict_funnel(features[3000:])
    assert (((funnel[:, 0] - true_funnel[3000:]) ** 2).mean(0) < 0.3 * true_funnel.var(0)).all()
    model.save(tmp_path / "m.chainlift")
    np.testing.assert_array_equal(chainlift.load(tmp_path / "m.chainlift").predict_funnel(features[3000:]), funnel)


def apply_expert(experts, index, inputs, arm):
    """Return the output of the expert at `index`, without batching."""
    first, remaining = experts.first_layer, experts.remaining_layers
    units = slice(index * remaining.weights[0].shape[1], (index + 1) * remaining.weights[0].shape[1])
    hidden = (inputs @ first.dense.weight[units].T + first.dense.bias[units] + first.arm_bias[arm, units]).relu()
    return (hidden @ remaining.weights[0][index] + remaining.biases[0][index]).relu()


@pytest.mark.parametrize("name", ["moe", "mmoe"])
def test_batched_experts_equal_a_loop_over_them(name):
    net, (features, arm, *_) = build_perturbed_network(name, SHAPE, temperature=0.5), sample_batch(SHAPE)
    body, inputs = net.body, net.embed_features(features).flatten(1)
    gate_logits = body.gates(inputs, arm).split(4, 1)
    assert len(gate_logits) == (1 if name == "moe" else 3)
    for stage in range(3):
        gate_weights = (gate_logits[stage % len(gate_logits)] / 0.5).softmax(1)
        mixture = sum(gate_weights[:, [index]] * apply_expert(body.experts, index, inputs, arm) for index in range(4))
        (hidden, output), (hidden_bias, output_bias) = body.towers.weights, body.towers.biases
        logit = (mixture @ hidden[stage] + hidden_bias[stage]).relu() @ output[stage] + output_bias[stage]
        torch.testing.assert_close(net.compute_logits(features, arm)[0, :, [stage]], logit, atol=1e-4, rtol=1e-4)


def test_a_high_temperature_averages_experts_and_a_low_one_selects():
    gate_logits, experts = torch.tensor([[[1.0, 2, 0]]]), torch.tensor([3.0, 6, 18]).view(3, 1, 1)
    assert mix_experts(gate_logits / 1e6, experts).item() == pytest.approx(9, abs=1e-3)
    assert mix_experts(gate_logits / 1e-6, experts).item() == 6


@pytest.mark.parametrize(("levels", "expected_mask"), [(1, [1, 1, 0, 0, 0, 0, 1, 1]), (2, [1] * 8)])
def test_a_ple_stage_depends_on_other_stages_experts_only_through_the_shared_gate(levels, expected_mask):
    net, (features, arm, *_) = build_perturbed_network("ple", SHAPE, levels=levels, experts=2), sample_batch(SHAPE)
    first_stage = net.compute_logits(features, arm)[..., 0].sum()
    (gradient,) = torch.autograd.grad(first_stage, net.body.first_experts.remaining_layers.weights[0])
    assert gradient.flatten(1).any(1).tolist() == expected_mask


@pytest.mark.parametrize("name", NAMES)
def test_exported_graph_has_a_dynamic_batch_size(name):
    net, features = build_perturbed_network(name, SHAPE, head="independent").eval(), sample_batch(SHAPE)[0]
    with torch.no_grad():
        program = torch.export.export(net, (features[:7],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        np.testing.assert_allclose(program.module()(features), predict_funnel(net, features.numpy()), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "product"},
        *({"stage_weights": weights} for weights in ([1], [1, -1], [1, np.nan], ["a", "b"], "equal", 2)),
        {"ordering_penalty": -1},
        {"temperature": 0},
        {"experts": 0},
        {"hidden": 1.5},
        {"device": "abacus"},
        *({"learning_rate": rate} for rate in (0, np.nan, "0.1")),
        {"batch_size": 0},
        {"max_epochs": -1},
        {"validation_fraction": 1},
    ],
    ids=str,
)
def test_invalid_settings_raise(settings):
    with pytest.raises(DataError, match=next(iter(settings))):
        MODELS["mmoe"](**settings).fit(*sample_funnel(100)[:2])


def test_settings_may_have_numpy_types():
    model = chainlift.MMoE(hidden=np.int64(8), temperature=np.float64(2), stage_weights=np.array([1, 3]), max_epochs=1)
    assert np.isfinite(model.fit(*sample_funnel(100)[:2]).predict_funnel(np.zeros((1, 2)))).all()


@pytest.mark.parametrize("shape", [SHAPE, Shape(0, (4, 3), 1, 2), Shape(3, (), 2, 1)])
@pytest.mark.parametrize("name", NAMES)
def test_folded_embeddings_match_the_unfolded_network(name, shape):
    net, features = build_perturbed_network(name, shape), sample_batch(shape, 300)[0]
    features[::7, : shape.numeric_count] = torch.nan
    np.testing.assert_allclose(predict_funnel(net, features.numpy()), net(features).detach(), atol=1e-5)
