import numpy as np
import pytest

import chainlift
from chainlift.causal.design import determine_design
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Roles
from chainlift.io.table import Table


def create_dataset(**roles):
    table = Table.from_data(chainlift.simulate(6000, household=3 if "cluster" in roles else 1, control_share=0.1).table)
    roles = Roles(treatment="offer", control="none", funnel=("click", "order"), features=("past_spend",), **roles)
    return determine_design(read_experiment(table, roles), 0).dataset


def test_batches_hold_every_row_once_and_can_be_read_again():
    dataset = create_dataset()[np.arange(0, 6000, 2)]
    for seed in range(2):
        features, arm, reached, _ = map(
            np.concatenate, zip(*dataset.iterate_batches(700, np.random.default_rng(seed)), strict=True)
        )
        actual = sorted(zip(features[:, 0], arm, reached.sum(axis=1), strict=True))
        assert actual == sorted(
            zip(dataset.load_features()[:, 0], dataset.arm, dataset.reached.sum(axis=1), strict=True)
        )


def test_folds_keep_units_whole_and_are_stratified_by_stratum_and_arm():
    dataset = create_dataset(cluster="household")
    assert np.ptp(dataset.assign_folds(5, np.random.default_rng(0)).reshape(-1, 3), axis=1).max() == 0
    dataset = create_dataset(strata=("channel",))
    cells = np.bincount(
        (dataset.stratum * 3 + dataset.arm) * 5 + dataset.assign_folds(5, np.random.default_rng(0))
    ).reshape(-1, 5)
    assert np.ptp(cells, axis=1).max() <= 6


def test_with_a_time_the_validation_rows_are_the_latest():
    early, late = create_dataset(time="joined").split(0.2, np.random.default_rng(0))
    assert len(late) == pytest.approx(1200, abs=1)
    assert early.time.max() <= late.time.min()


def test_a_sample_keeps_rare_outcomes_and_its_weights_restore_the_rates():
    dataset = create_dataset()
    subset = dataset.sample(2400, np.random.default_rng(0))
    assert len(subset) == pytest.approx(2400, rel=0.05)
    assert subset.reached[:, 1].sum() == dataset.reached[:, 1].sum()
    assert np.average(subset.reached, 0, subset.weight) == pytest.approx(dataset.reached.mean(axis=0), rel=0.08)
