"""ECUP one equation at a time, on standard layers. It is the oracle for the tests and the benchmark."""

import math

import torch
from torch import nn


class TreatmentAwareUnit(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.projections = nn.ModuleDict(
            {name: nn.Linear(dim, dim, bias=False) for name in ("query", "key", "value", "output_projection")}
        )
        self.extractor = nn.Linear(dim, dim)

    def forward(self, embeddings, treatment):
        query, key, value = (self.projections[name](embeddings) for name in ("query", "key", "value"))
        attention = torch.softmax(query @ key.transpose(1, 2) / math.sqrt(key.shape[2]), dim=2)
        return self.projections["output_projection"](attention @ value) * torch.relu(self.extractor(treatment))


class ReferenceECUP(nn.Module):
    def __init__(self, shape, dim=16, hidden=256, gate_hidden=128):
        super().__init__()
        self.shape = shape
        widths = (hidden, hidden // 2)
        self.numeric_weight = nn.Parameter(0.1 * torch.randn(shape.numeric_count, dim))
        self.missing_embedding = nn.Parameter(torch.zeros(shape.numeric_count, dim))
        self.bias = nn.Parameter(torch.zeros(shape.feature_count, dim))
        self.tables = nn.ModuleList(nn.Embedding(cardinality, dim) for cardinality in shape.cardinalities)
        self.treatments = nn.Embedding(shape.arm_count, dim)
        self.tasks = nn.Parameter(torch.randn(shape.stage_count, dim))
        self.units = nn.ModuleList([TreatmentAwareUnit(dim), TreatmentAwareUnit(dim)])
        self.task_attention = nn.MultiheadAttention(dim, num_heads=2, batch_first=True)
        self.gates = nn.ModuleList(
            nn.Sequential(
                nn.Linear(shape.stage_count * dim, gate_hidden),
                nn.ReLU(),
                nn.Linear(gate_hidden, shape.stage_count * width),
            )
            for width in widths
        )
        self.tower = nn.ModuleList([nn.Linear((shape.feature_count + 1) * dim, hidden), nn.Linear(*widths)])
        self.outputs = nn.ModuleList(nn.Linear(widths[1], 1) for _ in range(shape.stage_count))

    def embed_features(self, features):
        values = features[:, : self.shape.numeric_count, None]
        embeddings = values.nan_to_num() * self.numeric_weight
        if values.isnan().any():
            embeddings = torch.where(values.isnan(), self.missing_embedding, embeddings)
        if self.tables:
            codes = features[:, self.shape.numeric_count :].long()
            embeddings = torch.cat([embeddings, *(table(codes[:, [j]]) for j, table in enumerate(self.tables))], dim=1)
        return embeddings + self.bias

    def forward(self, features, arm):
        """Return the probability of reaching each stage under each row's `arm`, (rows, stages)."""
        embeddings, treatment = self.embed_features(features), self.treatments(arm).unsqueeze(1)
        aware, bit_weights = (unit(embeddings, treatment) for unit in self.units)
        te_gate = torch.sigmoid(bit_weights)
        enhanced = torch.cat([embeddings * te_gate + aware * (1 - te_gate), treatment], dim=1)

        detached = enhanced.detach()
        prior, _ = self.task_attention(self.tasks.expand(len(features), -1, -1), detached, detached)
        gates = [
            (2 * torch.sigmoid(gate(prior.flatten(1)))).chunk(self.shape.stage_count, dim=1) for gate in self.gates
        ]

        probability, funnel = 1, []
        for stage, output in enumerate(self.outputs):
            hidden = enhanced.flatten(1)
            for layer, gate in zip(self.tower, gates, strict=True):
                hidden = torch.relu(layer(hidden)) * gate[stage]
            probability = probability * torch.sigmoid(output(hidden))
            funnel.append(probability)
        return torch.cat(funnel, dim=1)

    def predict_funnel(self, features):
        """Return probabilities (rows, arms, stages)."""
        return torch.stack(
            [self(features, torch.full((len(features),), k)) for k in range(self.shape.arm_count)], dim=1
        )

    def compute_loss(self, features, arm, labels, weight):
        losses = nn.functional.binary_cross_entropy(self(features, arm), labels, reduction="none")
        return (losses.sum(1) * weight).mean()


def get_reference_weights(net):
    """Return the weights of `net` under `ReferenceECUP`'s names, still connected to `net` by autograd."""
    embedding, body, gate = net.embedding, net.body, net.body.gate
    weights = {
        "numeric_weight": embedding.numeric_weight,
        "missing_embedding": embedding.missing_embedding,
        "bias": embedding.bias,
        "treatments.weight": body.enhancer.arm_embedding,
        "tasks": gate.task_embedding,
        "task_attention.in_proj_weight": torch.cat([gate.query, gate.key, gate.value]),
        "task_attention.in_proj_bias": gate.query.new_zeros(3 * len(gate.query)),
        **dict(gate.output_projection.named_parameters("task_attention.out_proj")),
        **dict(body.first_layer.named_parameters("tower.0")),
        **dict(body.second_layer.named_parameters("tower.1")),
    }
    for j, table in enumerate(
        embedding.category_embedding.split(net.shape.cardinalities) if net.shape.cardinalities else ()
    ):
        weights[f"tables.{j}.weight"] = table
    for layer, (hidden, scale) in enumerate(gate.gates):
        weights.update(hidden.named_parameters(f"gates.{layer}.0"))
        weights.update(scale.named_parameters(f"gates.{layer}.2"))
    for unit in range(2):
        for name in ("query", "key", "value", "output_projection"):
            weights[f"units.{unit}.projections.{name}.weight"] = getattr(body.enhancer, name)[unit]
        weights[f"units.{unit}.extractor.weight"] = body.enhancer.extractor[unit]
        weights[f"units.{unit}.extractor.bias"] = body.enhancer.extractor_bias[unit, 0]
    for stage in range(net.shape.stage_count):
        weights[f"outputs.{stage}.weight"] = body.output[[stage]]
        weights[f"outputs.{stage}.bias"] = (net.head.bias + net.head.base_logit)[[stage]]
    return weights
