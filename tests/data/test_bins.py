import numpy as np
import pytest

from chainlift.data.bins import bin_feature
from chainlift.io.table import Table

RNG = np.random.default_rng(0)
COLUMNS = {
    "skewed": RNG.lognormal(5, 2, 4000),
    "years": RNG.integers(2001, 2026, 4000),
    "narrow": 1e6 + RNG.random(4000),
    "negative": -RNG.gamma(2, 0.001, 4000),
    "spiked": np.where(RNG.random(4000) < 0.4, 13.1900559347, RNG.normal(14, 3, 4000)).astype(np.float32),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_each_condition_selects_the_rows_that_satisfy_it(name):
    bins = bin_feature(Table.from_data(COLUMNS), name, "number", 4)
    assert np.bincount(bins.codes).min() > 400
    for text, bin_mask in bins.list_conditions().items():
        is_over = COLUMNS[name].astype(np.float64) > float(text.split()[-1])
        assert (bin_mask[bins.codes] == (is_over if "is over" in text else ~is_over)).all()


def test_an_edge_with_many_ties_is_rounded_up():
    assert all(len(edge) <= 4 for edge in bin_feature(Table.from_data(COLUMNS), "spiked", "number", 4).edges)
