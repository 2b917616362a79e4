import numpy as np
import pandas as pd
import pytest

import chainlift


class Trial:
    """A table of customers under construction, with a prognostic feature `activity`."""

    def __init__(self, seed, row_count=6_000):
        self.rng, self.row_count = np.random.default_rng(seed), row_count
        self.table = pd.DataFrame(
            {
                "user": np.arange(row_count) * 3 + 17,
                "activity": self.rng.normal(size=row_count).round(2),
                "tenure": self.rng.integers(1, 60, row_count),
                "plan": self.rng.choice(["basic", "plus", "max"], row_count),
            }
        )
        self.roles = {"treatment": "group", "control": "holdback", "funnel": "bought", "id": "user"}

    def draw_mask(self, probability):
        return self.rng.random(self.row_count) < probability

    def add_outcomes(self, treated, probability, **columns):
        arm = np.where(treated, "promo", "holdback")
        self.table = self.table.assign(group=arm, bought=self.draw_mask(probability).astype(int), **columns)
        return self.table

    def audit(self, data=None, **options):
        return chainlift.audit(self.table if data is None else data, **self.roles | options)

    def fit(self, **options):
        return chainlift.fit(self.table, model="t-learner", **self.roles | options)


@pytest.fixture
def create_trial():
    return Trial
