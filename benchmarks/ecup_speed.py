"""Time ECUP against a reference implementation written one equation at a time, and compare their held-out loss.

    python benchmarks/ecup_speed.py [narrow] [wide]

Both get the same rows, sizes, batch size and epochs, and run alternately. Intervals are 95%, over the seeds.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from harness import compute_margin, measure_wall_time
from scipy.special import expit

from chainlift.models.neural.batch import Shape
from chainlift.models.neural.ecup import ECUP
from chainlift.models.neural.network import predict_funnel
from chainlift.models.neural.training import train_network

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from neural.reference_ecup import ReferenceECUP, get_reference_weights
from neural.synthetic_data import InMemoryDataset, sample_experiment

BATCH_SIZE, EPOCH_COUNT, SEED_COUNT = 2048, 2, 3
# The shapes of the ECUP paper's two data sets, with rows to train on and rows to score.
CASES = {"narrow": (Shape(12, (), 2, 2), 100_000, 50_000), "wide": (Shape(99, (), 5, 2), 20_000, 8192)}


def simulate_dataset(shape, rows, rng):
    features = rng.normal(size=(rows, shape.numeric_count))
    prognostic = np.tanh(features[:, :2] + features[:, 2:4] * features[:, 4:6]) - 1
    effect = np.linspace(0, 1, shape.arm_count)[:, None] * (0.3 + np.tanh(features[:, None, 6:8]))
    return InMemoryDataset(*sample_experiment(features, expit(prognostic[:, None] + effect), rng))


def train_reference(shape, dataset, seed):
    torch.manual_seed(seed)
    network, rng = ReferenceECUP(shape), np.random.default_rng(seed)
    optimiser = torch.optim.Adam(network.parameters())
    for _ in range(EPOCH_COUNT):
        for batch in dataset.iterate_batches(BATCH_SIZE, rng):
            optimiser.zero_grad()
            network.compute_loss(*map(torch.from_numpy, batch)).backward()
            optimiser.step()
    return network.eval()


def train_optimized(shape, dataset, seed):
    return train_network(
        lambda: ECUP().build_network(shape),
        dataset,
        None,
        batch_size=BATCH_SIZE,
        max_epochs=EPOCH_COUNT,
        device="cpu",
        seed=seed,
    )


@torch.inference_mode()
def predict_reference(network, features):
    return torch.cat([network.predict_funnel(batch) for batch in torch.from_numpy(features).split(BATCH_SIZE)]).numpy()


def compute_log_loss(funnel, dataset):
    _, arm, reached, _ = dataset.arrays
    probability = funnel[np.arange(len(arm)), arm]
    return -np.log(np.where(reached, probability, 1 - probability)).sum(axis=1).mean()


def compare_networks(shape, training_rows, scoring_rows, seed):
    rng = np.random.default_rng(seed)
    dataset, test = simulate_dataset(shape, training_rows, rng), simulate_dataset(shape, scoring_rows, rng)
    features = test.arrays[0]
    reference, reference_training = measure_wall_time(train_reference, shape, dataset, seed)
    optimized, optimized_training = measure_wall_time(train_optimized, shape, dataset, seed)
    reference_funnel, reference_scoring = measure_wall_time(predict_reference, reference, features)
    optimized_funnel, optimized_scoring = measure_wall_time(predict_funnel, optimized, features)
    reference.load_state_dict(get_reference_weights(optimized))
    float64_funnel = predict_reference(reference.double(), features[:200].astype(np.float64))
    loss_difference = compute_log_loss(optimized_funnel, test) - compute_log_loss(reference_funnel, test)
    return {
        "training, times as fast": reference_training / optimized_training,
        "scoring, times as fast": reference_scoring / optimized_scoring,
        "training, thousand rows a second": EPOCH_COUNT * training_rows / optimized_training / 1000,
        "scoring, thousand rows a second": scoring_rows / optimized_scoring / 1000,
        "held-out loss, minus the reference's": loss_difference,
        "largest scoring error against float64": np.abs(optimized_funnel[:200] - float64_funnel).max(),
    }


def main():
    for name in sys.argv[1:] or CASES:
        shape, training_rows, scoring_rows = CASES[name]
        compare_networks(shape, BATCH_SIZE, 256, seed=SEED_COUNT)  # warm-up
        results = [compare_networks(shape, training_rows, scoring_rows, seed) for seed in range(SEED_COUNT)]
        print(f"{name}: {shape.numeric_count} features, {shape.arm_count} arms, {torch.get_num_threads()} threads")
        for metric in results[0]:
            values = [result[metric] for result in results]
            print(f"  {metric:40} {np.mean(values):.3g} ± {compute_margin(values):.2g}")


if __name__ == "__main__":
    main()
