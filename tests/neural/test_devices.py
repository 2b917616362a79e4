"""Device placement, checked without a GPU, and parity with the CPU where there is one."""

import numpy as np
import pytest
import torch
from neural.synthetic_data import sample_noise_dataset
from neural.test_training import SHAPE, simulate_chain_bias
from torch._subclasses.fake_tensor import FakeTensorMode

import chainlift
from chainlift.models.neural.base import NetworkModel, StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.ecup import ECUP
from chainlift.models.neural.network import predict_funnel
from chainlift.models.neural.training import train_network

# CEVAE seeds a generator on its inputs' device from their values, and meta tensors have neither.
NETWORKS = [name for name, model in chainlift.MODELS.items() if issubclass(model, NetworkModel) and name != "cevae"]


@pytest.mark.parametrize("name", NETWORKS)
def test_training_loss_creates_no_cpu_tensor(name):
    """Fake tensors hold no values, and raise on mixed devices as CUDA tensors do."""
    model = chainlift.MODELS[name]()
    shape = Shape(2, (4,), 3, 1 if isinstance(model, StagewiseNetwork) else 2)
    net, arrays = model.build_network(shape).train(), sample_noise_dataset(shape, 64).arrays
    net.body.bfloat16()
    net.to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = net.compute_loss(*(torch.from_numpy(array).to("meta") for array in arrays))
        with pytest.raises(RuntimeError, match="device"):
            loss * torch.ones(2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_training_matches_cpu_training():
    training, validation = simulate_chain_bias(20_000, 0)[0], simulate_chain_bias(3000, 1)[0]
    features = simulate_chain_bias(2000, 2)[0].arrays[0]
    nets = (
        train_network(lambda: ECUP().build_network(SHAPE), training, validation, max_epochs=7, device=name)
        for name in ("cpu", "cuda")
    )
    cpu_funnel, gpu_funnel = (predict_funnel(net, features) for net in nets)
    assert np.abs(cpu_funnel - gpu_funnel).mean() < 0.02
