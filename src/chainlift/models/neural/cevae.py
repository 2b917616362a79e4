"""CEVAE: the causal effect variational autoencoder, whose latent variables generate the features, arm and outcome."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chainlift.models.neural.base import StagewiseNetwork
from chainlift.models.neural.batch import Shape
from chainlift.models.neural.layers.arms import select_factual
from chainlift.models.neural.layers.embedding import FeatureEmbedding
from chainlift.models.neural.layers.mlp import SharedInputMLP, build_elu_mlp, halve_widths
from chainlift.models.neural.network import AuxiliaryLossNet, FunnelNet
from chainlift.models.settings import Count

_SAMPLE_COUNT = 4  # of the latent variables, in a prediction
_NUMERIC_STD = 0.3  # of a numeric feature, given the latent variables


class CEVAE(StagewiseNetwork):
    """A variational autoencoder for hidden confounders, of which a randomised trial has none.

    Attributes:
        latent: The dimension of the latent space.

    >>> CEVAE(control="none", latent=10).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    search_space: ClassVar = StagewiseNetwork.search_space | {"latent": (10, 20, 40)}

    latent: Count = 20

    def build_network(self, shape: Shape) -> FunnelNet:
        return CEVAENet(shape, self.embedding_dim, self.hidden, self.latent)


class CEVAEBody(nn.Module):
    """The encoders q(arm | x), q(y | x, arm), q(z | x, arm, y) and the decoders p(x | z), p(arm | z), p(y | z, arm)."""

    def __init__(self, shape: Shape, dim: int, hidden: int, latent_dim: int) -> None:
        super().__init__()
        in_features, arm_count, (wide, narrow) = shape.feature_count * dim, shape.arm_count, halve_widths(hidden, 2)
        self.arm_encoder = SharedInputMLP(1, (in_features, narrow), out_features=arm_count)
        trunk = build_elu_mlp((in_features, wide, wide))
        self.outcome_encoder = nn.Sequential(trunk, SharedInputMLP(arm_count, (wide, narrow)))
        trunk = build_elu_mlp((in_features + 1, wide, wide))
        self.latent_encoder = nn.Sequential(trunk, SharedInputMLP(arm_count, (wide, wide), out_features=2 * latent_dim))
        decoded_width = 2 * shape.numeric_count + sum(shape.cardinalities)
        self.feature_decoder = SharedInputMLP(1, (latent_dim, wide, wide), out_features=decoded_width)
        self.arm_decoder = SharedInputMLP(1, (latent_dim, narrow), out_features=arm_count)
        self.outcome_decoder = SharedInputMLP(arm_count, (latent_dim, narrow, narrow))
        # With both output layers at zero, neither the encoder nor the decoder would pass the other a gradient.
        nn.init.normal_(self.latent_encoder[1].get_parameter("remaining_layers.weights.0"), std=wide**-0.5)

    def encode_latent(self, embeddings: Tensor, outcome: Tensor, arm: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the mean and the scale of the approximate posterior, both (1 or arms, rows, latent_dim)."""
        inputs = torch.cat([embeddings, outcome.to(embeddings.dtype)], 1)
        mean, scale = select_factual(self.latent_encoder(inputs), arm).float().chunk(2, 2)
        return mean, F.softplus(scale - 1) + 1e-3


class CEVAENet(AuxiliaryLossNet):
    body: CEVAEBody
    noise: Tensor

    def __init__(self, shape: Shape, dim: int, hidden: int, latent_dim: int) -> None:
        super().__init__(shape, FeatureEmbedding(shape, dim), CEVAEBody(shape, dim, hidden, latent_dim))
        noise = torch.randn(_SAMPLE_COUNT // 2, 1, latent_dim)
        self.register_buffer("noise", torch.cat([noise, -noise]))

    def compute_logits(self, features: Tensor, arm: Tensor | None) -> Tensor:
        # Paper leaves open: sampling. Its code samples the arm, outcome and latent variables 100 times. Here the first
        # two are marginalised exactly, and fixed antithetic samples serve all rows, so no output depends on its batch.
        body, embeddings = self.body, self.embed_features(features).flatten(1)
        propensity = body.arm_encoder(embeddings)[0].softmax(1).T
        outcome_rate = self.head(body.outcome_encoder(embeddings))
        probability = torch.zeros_like(outcome_rate)
        for outcome, likelihood in enumerate((1 - outcome_rate, outcome_rate)):
            means, scales = body.encode_latent(embeddings, torch.full_like(outcome_rate[0], outcome), None)
            for mean, scale, mixture_weight in zip(means, scales, propensity[:, :, None] * likelihood, strict=True):
                samples = self.head(body.outcome_decoder((mean + scale * self.noise).flatten(0, 1)))
                probability = probability + mixture_weight * samples.unflatten(1, (_SAMPLE_COUNT, -1)).mean(1)
        return select_factual(probability, arm).logit(eps=1e-6) - self.head.add_bias(probability.new_zeros(1))

    def compute_training_loss(self, features: Tensor, arm: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        body, embeddings = self.body, self.embed_features(features).flatten(1)
        (mean,), (scale,) = body.encode_latent(embeddings, labels, arm)
        # Seeded by the chunk and the weights: new at every step, and independent of the thread that runs it.
        generator = torch.Generator(mean.device).manual_seed(int(mean.detach().sum().view(torch.int32)))
        latent = (mean + scale * torch.randn(mean.shape, generator=generator, device=mean.device)).to(embeddings.dtype)

        kl_divergence = (0.5 * (mean.square() + scale.square() - 1) - scale.log()).sum(1)
        loss = kl_divergence + self.compute_reconstruction_loss(body.feature_decoder(latent)[0].float(), features)
        # Paper leaves open: multiple arms and a binary outcome. They are categorical and Bernoulli in both p and q.
        for logits in (body.arm_encoder(embeddings), body.arm_decoder(latent)):
            loss = loss + F.cross_entropy(logits[0].float(), arm, reduction="none")
        for logits in (body.outcome_encoder(embeddings), body.outcome_decoder(latent)):
            loss = loss + self.head.compute_loss(select_factual(logits, arm)[0].float(), labels)
        return (loss * weight).mean()

    def compute_reconstruction_loss(self, decoded: Tensor, features: Tensor) -> Tensor:
        """Return each row's loss: Gaussian for a number, Bernoulli for its missingness, categorical for a code."""
        count = self.shape.numeric_count
        means, missing_logits, *category_logits = decoded.split([count, count, *self.shape.cardinalities], 1)
        missing = features[:, :count].isnan().float()
        loss = 0.5 * ((means - features[:, :count].nan_to_num()) / _NUMERIC_STD).square() * (1 - missing)
        loss = (loss + F.binary_cross_entropy_with_logits(missing_logits, missing, reduction="none")).sum(1)
        for logits, codes in zip(category_logits, features[:, count:].long().T, strict=True):
            loss = loss + F.cross_entropy(logits, codes, reduction="none")
        return loss
