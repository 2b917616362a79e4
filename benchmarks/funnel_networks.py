"""Time shared-bottom, MMoE, PLE and ESMM against torch-rechub's, and compare their held-out loss.

    python benchmarks/funnel_networks.py [MODEL ...] [--seeds N]

Both start from the same table and get the same layers, loss, batch size, learning rate and epochs. chainlift's times
are of `fit` and `predict_funnel`, validation and encoding included. torch-rechub's trainer gets batches sliced from
tensors, which is much faster than its own row-by-row loader. It does not validate the table's integer codes, while
chainlift maps each label to those seen in training; so scoring is also timed from precomputed codes on both sides.
Intervals are 95%, over the seeds.
"""

import argparse
import contextlib
import io
import time
import timeit

import numpy as np
import pandas as pd
import torch
from harness import format_mean, print_row
from scipy.special import expit
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models import multi_task
from torch_rechub.trainers import MTLTrainer

from chainlift import MODELS

TRAINING_ROWS, SCORING_ROWS, FEATURE_COUNT, LEVEL_COUNT = 100_000, 200_000, 20, 30
EMBEDDING_DIM, WIDTHS, BATCH_SIZE, EPOCH_COUNT, LEARNING_RATE = 8, [128, 64, 32], 2048, 4, 4e-3
TASKS = ["classification"] * 2


def simulate_dataset(rows, seed):
    """Categories only, since torch-rechub's ESMM takes nothing else."""
    rng = np.random.default_rng(seed)
    level_effects = rng.normal(size=(FEATURE_COUNT, LEVEL_COUNT))
    codes = rng.integers(LEVEL_COUNT, size=(rows, FEATURE_COUNT))
    effects = level_effects[np.arange(FEATURE_COUNT), codes]
    log_odds = 0.4 * (effects[:, :2] + effects[:, 2:4] * effects[:, 4:6] + effects[:, 6:10].sum(1, keepdims=True)) - 1
    labels = [f"k{code}" for code in range(LEVEL_COUNT)]
    table = pd.DataFrame(
        {f"x{feature}": pd.Categorical.from_codes(codes[:, feature], labels) for feature in range(FEATURE_COUNT)}
    )
    return table, (rng.random((rows, 1)) < expit(log_odds).cumprod(axis=1)).astype(np.int8)


class RechubModel:
    def __init__(self, name, seed):
        self.name, self.seed = name, seed

    def build_network(self, features):
        expert, towers = {"dims": WIDTHS[:2]}, [{"dims": WIDTHS[2:]}] * 2
        match self.name:
            case "shared-bottom":
                return multi_task.SharedBottom(features, TASKS, expert, towers)
            case "mmoe":
                return multi_task.MMOE(features, TASKS, 4, expert, towers)
            case "ple":
                return multi_task.PLE(features, TASKS, 2, 1, 1, expert, towers)
        return multi_task.ESMM(features[:1], features[1:], {"dims": WIDTHS}, {"dims": WIDTHS})

    def encode(self, table):
        return {name: torch.tensor(table[name].cat.codes.to_numpy(), dtype=torch.long) for name in table}

    def iterate_batches(self, columns, batch_indices):
        return ({name: codes[rows] for name, codes in columns.items()} for rows in batch_indices)

    def fit(self, table, reached):
        torch.manual_seed(self.seed)
        self.network = self.build_network([SparseFeature(name, LEVEL_COUNT, EMBEDDING_DIM) for name in table])
        # Its ESMM has a first output, the second stage's pass rate, that takes no loss.
        reached = torch.tensor(reached[:, [1, 0, 1]] if self.name == "esmm" else reached)
        settings = {"lr": LEARNING_RATE, "weight_decay": 1e-5}
        trainer = MTLTrainer(self.network, TASKS[:1] * reached.shape[1], optimizer_params=settings)
        columns = self.encode(table)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            for _ in range(EPOCH_COUNT):
                batch_indices = torch.randperm(len(table)).split(BATCH_SIZE)
                labels = (reached[rows] for rows in batch_indices)
                trainer.train_one_epoch(zip(self.iterate_batches(columns, batch_indices), labels, strict=True))

    @torch.inference_mode()
    def predict(self, columns):
        self.network.eval()
        batch_indices = (slice(start, start + BATCH_SIZE) for start in range(0, len(columns["x0"]), BATCH_SIZE))
        outputs = [self.network(batch) for batch in self.iterate_batches(columns, batch_indices)]
        return torch.cat(outputs).numpy()[:, None, -2:]

    def predict_funnel(self, table):
        return self.predict(self.encode(table))


def create_network(name, seed):
    loss = {} if name == "esmm" else {"head": "independent", "ordering_penalty": 0.0}
    sizes = {"embedding_dim": EMBEDDING_DIM, "hidden": WIDTHS[0]}
    schedule = {"batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE, "max_epochs": EPOCH_COUNT}
    return MODELS[name](device="cpu", random_state=seed, validation_fraction=0, **sizes, **loss, **schedule)


def measure_model(model, table, reached, train_count):
    """Return the seconds to fit, to score the table and to score its codes, and the held-out loss."""
    start = time.perf_counter()
    model.fit(table[:train_count], reached[:train_count])
    seconds, test = time.perf_counter() - start, table[train_count:]
    probability = model.predict_funnel(test)[:, 0]
    if isinstance(model, RechubModel):
        network, codes = model, model.encode(test)
    else:
        network, codes = model.fitted.funnel, model.fitted.encoder.encode(model.fitted.to_table(test))
    scorers = lambda: model.predict_funnel(test), lambda: network.predict(codes)
    scoring = [np.median(timeit.repeat(scorer, number=1, repeat=3)) for scorer in scorers]
    return seconds, *scoring, -np.log(np.where(reached[train_count:], probability, 1 - probability)).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["shared-bottom", "mmoe", "ple", "esmm"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    cases = [simulate_dataset(TRAINING_ROWS + SCORING_ROWS, seed) for seed in range(options.seeds)]
    columns = "Training, times as fast", "Scoring the table", "Scoring codes", "Held-out loss, minus torch-rechub's"
    print_row("Model", *columns, "Seconds to fit", "To score the table", header=True)
    for name in options.models:
        for create in (RechubModel, create_network):  # warm-up
            measure_model(create(name, 0), *simulate_dataset(2 * BATCH_SIZE, 0), BATCH_SIZE)
        runs = [
            [measure_model(create(name, seed), *case, TRAINING_ROWS) for create in (RechubModel, create_network)]
            for seed, case in enumerate(cases)
        ]
        baseline, optimized = np.transpose(runs, (1, 2, 0))
        ratios = [format_mean(times, 1) for times in baseline[:3] / optimized[:3]]
        print_row(
            name,
            *ratios,
            format_mean(optimized[3] - baseline[3], 3),
            format_mean(optimized[0], 2),
            format_mean(optimized[1], 2),
        )


if __name__ == "__main__":
    main()
