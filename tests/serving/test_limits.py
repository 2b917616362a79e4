"""The budget, the caps and the ledger, through /decide. Totals are recomputed from the answers."""

import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import chainlift
from chainlift.errors import DataError
from chainlift.export.runtime import OnnxModel
from chainlift.policy.online import OnlinePlan, Usage
from chainlift.serving import endpoints
from chainlift.serving.app import build_app
from chainlift.serving.ledger import SpendLedger, get_default_path
from chainlift.stats.potential_outcomes import Outcomes

FORMAT_1 = Path(__file__).parent / "format_1"
COSTS = {"coupon_a": "0.4", "coupon_b": "0.8"}


@pytest.fixture(scope="module")
def exported(model_directory):
    return OnnxModel.load(model_directory / "m.onnx")


@pytest.fixture(scope="module")
def rows(customers):
    return json.loads(customers.to_json(orient="records"))


@pytest.fixture
def write_plan(model_directory, tmp_path):
    """Return a function that writes a plan.json. By default, prices are 0, so only the ledger limits the spend."""

    def write(prices=None, **entries):
        plan = json.loads((model_directory / "plan.json").read_text())
        plan |= {"cost": COSTS, "budget": None, "campaign": None, "support": None, "columns": ["customer_id"]} | entries
        plan["prices"] |= {"spend": 0.0, "explore": 0.0, "seed": 0, "offered": [True, True]} | (prices or {})
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return tmp_path / "plan.json"

    return write


def load_plan(exported, plan_path):
    return OnlinePlan.load(plan_path, exported.metadata.arms, exported.metadata.signature)


@contextmanager
def open_client(exported, plan_path, ledger_path=None):
    plan = load_plan(exported, plan_path)
    with (
        closing(SpendLedger(ledger_path or get_default_path(plan_path, plan), plan)) as ledger,
        TestClient(build_app(exported, ledger), base_url="http://localhost") as client,
    ):
        yield client


def post_rows(client, rows):
    return pd.DataFrame(client.post("/decide", json=rows).raise_for_status().json())


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"chainlift_{name}"]
    assert samples, name
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_each_customer_gets_the_best_arm_that_fits(exported, write_plan, model, customers, rows):
    plan_path = write_plan(budget=150, caps={"coupon_b": 20}, redemption_cost={"coupon_b": "2"}, prices={"blur": 0})
    with open_client(exported, plan_path) as client:
        decided = pd.concat([post_rows(client, batch) for batch in (rows[:5], rows[5:100], rows[100:])])
        assert read_metric(client, "budget_spent") == pytest.approx(decided.expected_cost.sum())
        assert read_metric(client, "budget_remaining") == pytest.approx(150 - decided.expected_cost.sum(), abs=1e-6)
        assert read_metric(client, "cap_remaining", arm="coupon_b") == 0
        assert read_metric(client, "arm_keys", arm="coupon_b") == 20

    costs = np.array([0, 0.4, 0.8]) + np.array([0, 0, 2]) * model.predict_funnel(customers)[:, :, -1]
    expected_arms, spend = [], 0
    for cost, profit in zip(costs, model.predict_value(customers) - costs, strict=True):
        fits = (spend + cost <= 150) & [True, True, expected_arms.count("coupon_b") < 20]
        arm = np.where(fits, profit, -np.inf).argmax()
        expected_arms.append(model.arms_[arm])
        spend += cost[arm]
    assert decided.arm.tolist() == expected_arms
    assert 149.6 < decided.expected_cost.sum() <= 150


def test_rounding_error_does_not_exclude_the_last_offer(exported, write_plan, rows):
    with open_client(exported, write_plan(budget=0.3, cost=dict.fromkeys(COSTS, "0.1"))) as client:
        assert (post_rows(client, rows[:50]).arm != "none").sum() == 3


def test_a_repeated_key_gets_its_first_decision_and_is_charged_once(exported, write_plan, rows):
    plan_path = write_plan(budget=20, prices={"explore": 0.3, "holdout": 0.1})
    changed = [other | {"customer_id": row["customer_id"]} for row, other in zip(rows[:20], rows[500:], strict=False)]
    with open_client(exported, plan_path) as client:
        decided = post_rows(client, rows[:20] + changed)
        first = decided[:20]
        pd.testing.assert_frame_equal(decided[20:].reset_index(drop=True), first)
        assert read_metric(client, "budget_spent") == pytest.approx(first.expected_cost.sum())
        assert read_metric(client, "decisions_total") == 20
        post_rows(client, rows[20:200])
    with open_client(exported, plan_path) as client:
        assert read_metric(client, "budget_spent") == pytest.approx(20, abs=0.39)
        pd.testing.assert_frame_equal(post_rows(client, changed), first, check_exact=True)
        assert read_metric(client, "expected_spend_total") == 0
    assert first.arm.nunique() == 3


@pytest.mark.parametrize(
    ("keys", "key_count"),
    [
        ([7, 7.0, "7", "7.0", " 7 "], 1),
        ([10**17, 1e17, str(10**17)], 1),
        ([7, "07", 7.5, "a", "A", 2**60, 2**60 + 1], 7),
        ([None, ""], 4),
    ],
)
def test_keys_are_those_of_the_send_list(exported, write_plan, rows, keys, key_count):
    batch = [rows[0] | {"customer_id": key} for key in keys]
    with open_client(exported, write_plan()) as client:
        assert [answer["customer_id"] for answer in client.post("/decide", json=batch).json()] == keys
        for row in batch:
            post_rows(client, [row])
        assert read_metric(client, "arm_keys") == key_count


def test_a_household_is_one_key_with_one_sending_cost(exported, write_plan, rows):
    plan_path = write_plan(key="home", assign_by="home", columns=["home"], caps={"coupon_a": 5, "coupon_b": 5})
    members = [row | {"home": index % 30} for index, row in enumerate(rows[:150])]
    with open_client(exported, plan_path) as client:
        first = post_rows(client, members[:60])
        decided = pd.concat([first, post_rows(client, members[60:])])
        assert read_metric(client, "budget_spent") == pytest.approx(5 * 0.4 + 5 * 0.8)
    assert first.expected_cost.sum() == pytest.approx(5 * 0.4 + 5 * 0.8)
    assert (decided.groupby("home").arm.nunique() == 1).all()
    assert decided.groupby("arm").home.nunique().to_dict() == {"coupon_a": 5, "coupon_b": 5, "none": 20}


@pytest.mark.parametrize(
    ("region", "usage", "expected"),
    [
        ("south", Usage(0, {}), {"none": 0.3, "coupon_a": 0.1, "coupon_b": 0.6}),
        ("south", Usage(0, {"coupon_b": 9}), {"none": 0.4, "coupon_a": 0.6}),
        ("south", Usage(9.5, {}), {"none": 0.4, "coupon_a": 0.6}),
        ("south", Usage(0, {"coupon_a": 9}), {"none": 0.4, "coupon_b": 0.6}),
        ("south", Usage(10, {}), {"none": 1}),
        ("islands", Usage(0, {}), {"coupon_a": 0.35, "coupon_b": 0.65}),
        ("islands", Usage(0, {"coupon_b": 9}), {"coupon_a": 1}),
        ("islands", Usage(0, {"coupon_a": 9}), {"none": 0.35, "coupon_b": 0.65}),
        ("islands", Usage(10, {}), {"none": 1}),
    ],
)
def test_the_propensity_at_a_limit_is_the_arms_frequency(exported, write_plan, model, region, usage, expected):
    """The islands never saw control, so they fall back on coupon_a, which counts toward the limits."""
    entries = {"support": model.fitted.support.to_dict(), "columns": ["customer_id", "region"]}
    plan_path = write_plan({"holdout": 0.2, "explore": 0.3}, budget=10, caps=dict.fromkeys(COSTS, 9), **entries)
    plan, row_count = load_plan(exported, plan_path), 4_000
    predictions = Outcomes(np.full((row_count, 3, 2), 0.5), np.tile([0.0, 5, 9], (row_count, 1)))
    units = plan.build_units({"customer_id": range(row_count), "region": [region] * row_count}, predictions)
    decided = pd.DataFrame([plan.decide_unit(unit, usage) for unit in units])
    assert dict(decided.arm.value_counts(normalize=True)) == pytest.approx(expected, abs=0.025)
    assert set(zip(decided.arm, decided.propensity, strict=True)) == set(expected.items())
    fractions = {"plan": 0.5, "holdout": 0.2, "explore": 0.3}
    assert dict(decided.group.value_counts(normalize=True)) == pytest.approx(fractions, abs=0.025)


def test_a_control_cost_is_charged_and_reported_beyond_the_budget(exported, write_plan, rows):
    plan_path = write_plan(budget=10, cost=COSTS | {"none": "0.25"})
    with open_client(exported, plan_path) as client:
        decided = post_rows(client, rows[:100])
        assert read_metric(client, "budget_remaining") == pytest.approx(10 - decided.expected_cost.sum())
    assert set(decided.arm[decided.expected_cost.cumsum() > 10 + 1e-9]) == {"none"}
    assert "'none', has a cost" in load_plan(exported, plan_path).list_unenforced_limits()[0]


def test_an_arm_cheaper_than_control_keeps_the_budget(exported, write_plan, rows):
    with open_client(exported, write_plan(budget=10, cost={"none": "0.25", "coupon_b": "0.8"})) as client:
        assert post_rows(client, rows[:300]).expected_cost.sum() <= 10 + 1e-9


def test_a_negative_cost_is_not_a_refund(exported, write_plan):
    plan = load_plan(exported, write_plan(budget=1, cost={}, redemption_cost={"coupon_a": "50%"}))
    (unit,) = plan.build_units({"customer_id": [1]}, Outcomes(np.full((1, 3, 2), 0.5), np.array([[-9.0, -2, -9]])))
    decision = plan.decide_unit(unit, Usage(1, {}))
    assert (decision.arm, decision.charge, decision.members) == ("coupon_a", 0, [[8, -1]])


@pytest.mark.parametrize(
    ("before", "after", "is_same_campaign"),
    [
        ({}, {"budget": 99, "caps": {"coupon_a": 5}}, True),
        ({"prices": {"spend": 0.3}}, {"prices": {"spend": 0.1 + 0.2}}, True),
        ({"format": 1}, {}, True),
        ({"campaign": "may"}, {"campaign": "may", "prices": {"spend": 0.3}}, True),
        ({"campaign": "may"}, {"campaign": "june"}, False),
        ({}, {"prices": {"spend": 0.3}}, False),
        ({}, {"prices": {"seed": 1}}, False),
    ],
)
def test_a_rewritten_plan_keeps_the_spend_of_its_own_campaign(
    exported, write_plan, rows, before, after, is_same_campaign
):
    with open_client(exported, write_plan(**before)) as client:
        spend = post_rows(client, rows[:20]).expected_cost.sum()
    assert spend > 0
    for entries, expected_spend in ((after, spend * is_same_campaign), (before, spend)):
        with open_client(exported, write_plan(**entries)) as client:
            assert read_metric(client, "budget_spent") == pytest.approx(expected_spend)


def test_a_file_that_is_not_this_campaigns_ledger_is_rejected_unchanged(exported, write_plan, tmp_path):
    SpendLedger(tmp_path / "may.sqlite", load_plan(exported, write_plan(campaign="may"))).close()
    with closing(sqlite3.connect(tmp_path / "orders.sqlite")) as connection:
        connection.execute("CREATE TABLE orders (amount)")
    for name, entries, message in [
        ("may.sqlite", {"campaign": "june"}, "belongs to 'may'"),
        ("may.sqlite", {"campaign": "may", "key": "home"}, "one key column"),
        ("orders.sqlite", {}, "not a chainlift ledger"),
    ]:
        content = (tmp_path / name).read_bytes()
        with pytest.raises(DataError, match=message):
            SpendLedger(tmp_path / name, load_plan(exported, write_plan(**entries)))
        assert (tmp_path / name).read_bytes() == content


def test_simultaneous_starts_create_one_ledger(exported, write_plan, tmp_path):
    plan = load_plan(exported, write_plan())
    with ThreadPoolExecutor(8) as pool:
        for ledger in list(pool.map(SpendLedger, [tmp_path / "new" / "ledger.sqlite"] * 8, [plan] * 8)):
            ledger.close()
    with closing(sqlite3.connect(tmp_path / "new" / "ledger.sqlite")) as connection:
        assert connection.execute("SELECT count(*) FROM campaign").fetchone() == (1,)


def test_the_ledger_holds_no_ids_or_features(exported, write_plan, rows, tmp_path):
    with open_client(exported, write_plan()) as client:
        post_rows(client, [rows[0] | {"customer_id": key, "city": "private"} for key in ("private@x", 987654321)])
    (ledger_path,) = tmp_path.glob("ledger-*.sqlite")
    with closing(sqlite3.connect(ledger_path)) as connection:
        dump = "\n".join(connection.iterdump())
    assert dump.count('INSERT INTO "decisions"') == 2
    assert not any(text in dump for text in ("private", "987654321"))


def test_another_writers_lock_delays_only_decide(exported, write_plan, rows, tmp_path, monkeypatch):
    with (
        open_client(exported, write_plan(), tmp_path / "ledger.sqlite") as client,
        closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        writer.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch:
            patch.setattr(endpoints, "LOCK_TIMEOUT", 0.01)
            assert client.post("/decide", json=rows[0]).status_code == 503
        monkeypatch.setattr(endpoints, "LOCK_TIMEOUT", 60)
        pending = pool.submit(client.post, "/decide", json=rows[1])
        time.sleep(0.1)  # lets the request reach the lock
        assert client.post("/score", json=rows[0]).status_code == 200
        assert read_metric(client, "arm_keys") == 0
        assert not pending.done()
        writer.rollback()
        assert pending.result().status_code == 200
        assert read_metric(client, "arm_keys") == 1


def test_a_format_1_plan_keeps_its_draws_and_its_budget(tmp_path):
    """Never regenerate format_1/. The last version to write format 1 made plan.json and plan.csv with:

    chainlift allocate ../../models/saved/t-learner.chainlift customers.csv --id customer_id --cost coupon_a=0.5
        --cost coupon_b=0.7 --budget 20 --cap coupon_b=6 --holdout 0.2 --explore 0.2 --seed 7 --out plan.csv
        --prices plan.json
    """
    chainlift.to_onnx(Path(__file__).parents[1] / "models/saved/t-learner.chainlift", tmp_path / "m.onnx")
    exported, send_list = OnnxModel.load(tmp_path / "m.onnx"), pd.read_csv(FORMAT_1 / "plan.csv")
    rows = json.loads(pd.read_csv(FORMAT_1 / "customers.csv").to_json(orient="records"))
    with open_client(exported, FORMAT_1 / "plan.json", tmp_path / "ledger.sqlite") as client:
        decided = post_rows(client, rows)
        later = post_rows(client, [row | {"customer_id": -row["customer_id"]} for row in rows])
    assert decided.group.tolist() == send_list.group.tolist()
    is_same_arm = decided.arm == send_list.arm
    assert (~is_same_arm).sum() <= 3  # the rows at the margins of the budget and the cap
    assert is_same_arm[send_list.group != "plan"].all()
    assert 19.5 < decided.expected_cost.sum() + later.expected_cost.sum() <= 20 + 1e-9
    (warning,) = load_plan(exported, FORMAT_1 / "plan.json").list_unenforced_limits()
    assert "cap on 'coupon_b' is not enforced" in warning
