import numpy as np
import pytest

import chainlift


def simulate_campaign(rows, seed):
    """Return a table in which the north never received coupon_b, and the islands never received control."""
    rng, table = np.random.default_rng(seed), chainlift.simulate(rows, seed=seed, effect=1.5).table.to_pandas()
    table = table.assign(
        customer_id=table.customer_id.map("C{:05}".format),
        region=rng.choice(["north", "south", "islands"], rows, p=[0.3, 0.6, 0.1]),
        postage=rng.uniform(0.2, 0.9, rows).round(2),
        home=rng.integers(rows // 2, size=rows),
        joined=table.joined.astype(str),
    )
    return table[~(table.region + table.offer).isin(["northcoupon_b", "islandsnone"])].reset_index(drop=True)


@pytest.fixture(scope="package")
def customers():
    return simulate_campaign(1_200, 1).drop(columns=["offer", "click", "order", "spend"])


@pytest.fixture(scope="package")
def model():
    roles = {"treatment": "offer", "control": "none", "funnel": "click,order", "value": "spend", "id": "customer_id"}
    return chainlift.fit(simulate_campaign(6_000, 0), model="t-learner", strata="region", drop="postage,home", **roles)


@pytest.fixture(scope="package")
def model_directory(model, customers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    chainlift.to_onnx(model, directory / "m.onnx")
    plan = chainlift.plan(model, customers, cost={"coupon_a": "@postage", "coupon_b": 1}, budget=300, explore=0.1)
    plan.save(directory / "plan.csv", directory / "plan.json")
    return directory
