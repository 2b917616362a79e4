from dataclasses import replace

import numpy as np
import pytest

from chainlift.causal.balance import check_balance
from chainlift.data.dataset import Dataset

ROW_COUNT = 1500


def simulate_dataset(rng, design):
    unit = np.arange(ROW_COUNT) // 3 if design in ("clusters", "returning") else None
    stratum = np.arange(ROW_COUNT) // 10 if design == "strata" else np.zeros(ROW_COUNT, dtype=int)
    store = np.column_stack([rng.normal(size=(ROW_COUNT, 3)), rng.integers(1, 5, ROW_COUNT)]).astype(np.float32)
    arm = rng.choice(3, ROW_COUNT, p=[0.6, 0.25, 0.15])
    if unit is not None:
        store = store[unit * 3]
    if design == "clusters":
        arm = arm[unit * 3]
    if design == "strata":  # odd strata differ in their features and their arm fractions
        store[:, 0] += stratum % 2
        arm = np.where((stratum % 2 == 1) & (rng.random(ROW_COUNT) < 0.4), 1, arm)
    weight = rng.choice([0.5, 3], ROW_COUNT) if design == "weights" else np.ones(ROW_COUNT)
    return Dataset(
        store, (5,), 3, np.arange(ROW_COUNT), arm, np.ones((ROW_COUNT, 1), bool), weight, weight, unit, stratum, None
    )


def simulate_p_values(design, repeats, **changes):
    rng = np.random.default_rng(0)
    return np.array(
        [check_balance(replace(simulate_dataset(rng, design), **changes), rng).p_value for _ in range(repeats)]
    )


@pytest.mark.parametrize("design", ["plain", "clusters", "returning", "strata", "weights"])
def test_p_values_are_uniform_under_randomisation(design):
    p_values = simulate_p_values(design, 200)
    assert 0.04 <= (p_values < 0.1).mean() <= 0.17
    assert p_values.mean() == pytest.approx(0.5, abs=0.07)


def test_ignoring_the_design_gives_false_positives():
    assert (simulate_p_values("clusters", 20, unit=None) < 0.01).mean() > 0.7
    assert (simulate_p_values("strata", 20, stratum=np.zeros(ROW_COUNT, dtype=int)) < 0.01).mean() > 0.7


@pytest.mark.parametrize("transform", [lambda x: x, abs])
def test_the_feature_that_determined_the_arm_is_reported(transform):
    rng = np.random.default_rng(1)
    dataset = simulate_dataset(rng, "plain")
    balance = check_balance(replace(dataset, arm=np.where(transform(dataset.store[:, 2]) > 1.2, 2, dataset.arm)), rng)
    assert not balance.is_balanced
    assert balance.features == (2,)


def test_a_wide_table_is_tested_in_blocks_that_keep_their_feature_indices():
    rng = np.random.default_rng(0)
    narrow = simulate_dataset(rng, "plain")
    dataset = replace(
        narrow, store=np.column_stack([rng.normal(size=(ROW_COUNT, 300)).astype(np.float32), narrow.store])
    )
    assert check_balance(dataset, rng).is_balanced
    balance = check_balance(replace(dataset, arm=np.where(dataset.store[:, -1] == 2, 2, dataset.arm)), rng)
    assert not balance.is_balanced and balance.features == (303,)
