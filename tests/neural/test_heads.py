import pytest
import torch

from chainlift.models.neural.layers.heads import ChainHead, IndependentHead, MaskedHead


@pytest.mark.parametrize("head", [ChainHead, MaskedHead, IndependentHead])
def test_zero_logits_predict_the_base_rates(head):
    head, rates = head(3), torch.tensor([0.3, 0.02, 0.0001])
    head.set_base_rates(rates)
    torch.testing.assert_close(head(torch.zeros(3)), rates, rtol=1e-5, atol=0)


@pytest.mark.parametrize("head", [ChainHead, MaskedHead, IndependentHead])
def test_extreme_logits_give_finite_losses_and_gradients(head):
    extremes = torch.tensor([-200.0, -20, 20, 200])
    logits = torch.cartesian_prod(extremes, extremes).repeat(3, 1).requires_grad_()
    labels = torch.tensor([[0.0, 0], [1, 0], [1, 1]]).repeat_interleave(16, dim=0)
    loss = head(2).compute_loss(logits, labels)
    assert loss.isfinite().all()
    assert torch.autograd.grad(loss.sum(), logits)[0].isfinite().all()


PROBABILITIES, LABELS = torch.tensor([[0.5, 0.8], [0.5, 0.8]]), torch.tensor([[0.0, 0], [1, 0]])


@pytest.mark.parametrize(
    ("head", "second_stage", "penalty"),
    [(ChainHead, [0.6, 0.6], 0), (MaskedHead, [1, 0.2], 0), (IndependentHead, [0.2, 0.2], 0.3)],
)
def test_weighted_losses_match_closed_forms(head, second_stage, penalty):
    expected = -2 * torch.tensor(0.5).log() - 3 * torch.tensor(second_stage).log() + penalty
    torch.testing.assert_close(head(2, [2, 3]).compute_loss(PROBABILITIES.logit(), LABELS), expected)


def test_independent_outputs_are_capped_at_the_previous_stage():
    probabilities = IndependentHead(3)(torch.tensor([0.5, 0.8, 0.1]).logit())
    torch.testing.assert_close(probabilities, torch.tensor([0.5, 0.5, 0.1]))


def test_learned_weights_are_stationary_at_the_reciprocal_loss_and_validation_ignores_them():
    head = ChainHead(2, "learned")
    head.log_weights.data = -(-torch.tensor([0.5, 0.6]).log()).log()
    (gradient,) = torch.autograd.grad(head.compute_loss(PROBABILITIES.logit(), LABELS).mean(), head.log_weights)
    torch.testing.assert_close(gradient, torch.zeros(2))
    torch.testing.assert_close(
        head.eval().compute_loss(PROBABILITIES.logit(), LABELS),
        ChainHead(2).compute_loss(PROBABILITIES.logit(), LABELS),
    )
