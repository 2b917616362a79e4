"""Small synthetic datasets for the networks' tests."""

import numpy as np


class InMemoryDataset:
    """A `BatchLoader` on arrays."""

    def __init__(self, features, arm, labels, weight=None):
        weight = np.ones(len(arm)) if weight is None else weight
        self.arrays = (np.float32(features), np.int64(arm), np.float32(labels), np.float32(weight))

    def __len__(self):
        return len(self.arrays[0])

    def iterate_batches(self, batch_size, rng):
        order = np.arange(len(self)) if rng is None else rng.permutation(len(self))
        for start in range(0, len(self), batch_size):
            yield tuple(array.take(order[start : start + batch_size], axis=0) for array in self.arrays)


def sample_noise_dataset(shape, row_count, seed=0):
    """Return features with missing values and every category code, and labels that are independent of them."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(row_count, shape.numeric_count))
    numbers[rng.random(numbers.shape) < 0.1] = np.nan
    features = np.column_stack(
        [numbers, *(rng.integers(cardinality, size=row_count) for cardinality in shape.cardinalities)]
    )
    labels = (rng.random((row_count, shape.stage_count)) < 0.5).cumprod(axis=1)
    return InMemoryDataset(
        features, rng.integers(shape.arm_count, size=row_count), labels, rng.uniform(0.5, 1.5, row_count)
    )


def sample_experiment(features, conditional_rates, rng):
    """Randomise the arms and sample labels from `conditional_rates` (rows, arms, stages)."""
    row_count, arm_count, _ = conditional_rates.shape
    arm = rng.integers(arm_count, size=row_count)
    return features, arm, rng.random((row_count, 1)) < conditional_rates.cumprod(axis=2)[np.arange(row_count), arm]
