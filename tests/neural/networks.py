"""Test networks, with every weight perturbed so that no zero-initialised layer hides an error."""

import torch
from neural.synthetic_data import sample_noise_dataset

from chainlift import MODELS


def build_perturbed_network(name, shape, **settings):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net = MODELS[name](hidden=16, embedding_dim=4, **settings).build_network(shape)
        for parameter in net.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return net


def sample_batch(shape, row_count=40):
    return [torch.from_numpy(array) for array in sample_noise_dataset(shape, row_count).arrays]


def compute_gradient(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True, retain_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
