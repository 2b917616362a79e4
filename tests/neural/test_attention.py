import pytest
import torch

from chainlift.models.neural.layers.attention import compute_attention


def sample_normal(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shared_queries", [False, True])
@pytest.mark.parametrize("query_count", [2, 9])
@pytest.mark.parametrize("shift", [0, 20, -20], ids=["ordinary", "overflowing", "underflowing"])
def test_attention_matches_softmax_in_values_and_gradients(shared_queries, query_count, shift):
    queries, keys = sample_normal(1 if shared_queries else 6, query_count, 4), sample_normal(6, 5, 4, seed=1)
    queries[..., 0], keys[..., 0] = shift, 10
    inputs = (queries.requires_grad_(), keys.requires_grad_())
    expected = ((queries.double() @ keys.double().mT).softmax(-1) @ keys.double()).float()
    pooled, grad_output = compute_attention(*inputs), sample_normal(6, query_count, 4, seed=2)
    torch.testing.assert_close(pooled, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(result, inputs, grad_output) for result in (pooled, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
