import json
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import chainlift
from chainlift.export.runtime import OnnxModel
from chainlift.policy.online import OnlinePlan, Usage
from chainlift.serving.app import MAX_BYTES, build_app
from chainlift.serving.ledger import SpendLedger
from chainlift.serving.request_schema import MAX_ROWS

TOKEN = "0123456789abcdef"
COSTS = {"cost": {"coupon_a": 0.4, "coupon_b": 0.8}, "margin": 0.3, "budget": 200}


def to_records(table):
    return json.loads(table.to_json(orient="records"))


def decide_without_usage(plan, columns, predictions):
    return [plan.decide_unit(unit, Usage(0, {})) for unit in plan.build_units(columns, predictions)]


@contextmanager
def open_client(model_directory, plan=None, token=None):
    exported = OnnxModel.load(model_directory / "m.onnx")
    metadata = exported.metadata
    online = OnlinePlan.load(plan or model_directory / "plan.json", metadata.arms, metadata.signature)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(SpendLedger(Path(directory, "ledger.sqlite"), online)) as ledger,
        TestClient(build_app(exported, ledger, token), base_url="http://127.0.0.1:8000") as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(model_directory):
    with open_client(model_directory) as client:
        yield client


@pytest.fixture
def row(customers):
    return to_records(customers[:1])[0]


def test_batch_and_single_row_scores_match_the_python_model(client, model, customers):
    unnormalized = customers.assign(city=np.resize([" CITY_00\t", "\uff43ity_01", "nowhere", None], len(customers)))
    results = client.post("/score", json=to_records(unnormalized)).json()
    funnel = [[[item["funnel"][arm][stage] for stage in model.stages_] for arm in model.arms_] for item in results]
    np.testing.assert_allclose(funnel, model.predict_funnel(unnormalized), atol=1e-12)
    np.testing.assert_allclose(
        [item["uplift"]["coupon_b"]["order"] for item in results], model.predict(unnormalized)[:, 1]
    )
    np.testing.assert_allclose(
        [list(item["value"].values()) for item in results], model.predict_value(unnormalized), rtol=1e-5
    )
    assert client.post("/score", json=to_records(unnormalized)[5]).json()["value"] == pytest.approx(results[5]["value"])
    assert client.post("/score", json=[]).json() == []


@pytest.mark.parametrize(
    "options",
    [
        {**COSTS, "holdout": 0.1, "explore": 0.2, "seed": 3},
        {**COSTS, "cost": {"coupon_a": "@Postage", "none": 0.05}, "redemption_cost": {"coupon_b": "10%"}},
        {**COSTS, "eligible": {"coupon_a": "channel=app", "coupon_b": "past_spend>100"}, "explore": 0.3},
        {**COSTS, "cap": {"coupon_b": 40}, "worth": {"click": 0.2}, "any_arm": True},
        {**COSTS, "assign_by": "home", "explore": 0.2, "eligible": {"coupon_b": "member"}},
    ],
    ids=["draws", "amounts", "eligible", "cap", "units"],
)
def test_decisions_are_those_of_the_send_list(model_directory, model, customers, tmp_path, options):
    chainlift.plan(model, customers, **options).save(tmp_path / "plan.csv", tmp_path / "plan.json")
    send_list = pd.read_csv(tmp_path / "plan.csv")
    with open_client(model_directory, tmp_path / "plan.json") as client:
        decided = pd.DataFrame(client.post("/decide", json=to_records(customers)).json())
    with open_client(model_directory, tmp_path / "plan.json") as client:
        for _, unit in list(customers.groupby(options.get("assign_by", "customer_id")))[:25]:
            single_unit = pd.DataFrame(client.post("/decide", json=to_records(unit)).json(), unit.index)
            pd.testing.assert_frame_equal(single_unit, decided.loc[unit.index])
    # The send list reassigns a few marginal rows to use the budget's slack, which no shadow price can do.
    is_same_arm = decided.arm == send_list.arm
    assert is_same_arm.mean() > 0.99
    assert decided.expected_gain.sum() == pytest.approx(send_list.expected_gain.sum(), rel=0.02)
    assert decided.arm.nunique() == 3
    common_columns = [name for name in decided if name in send_list]
    assert "propensity" in common_columns
    is_same_arm &= decided.expected_cost.cumsum() < options["budget"] - 1  # after that, propensities reflect the limit
    pd.testing.assert_frame_equal(
        decided[is_same_arm][common_columns], send_list[is_same_arm][common_columns], check_dtype=False, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:Drift")
def test_rounding_error_between_runtimes_does_not_flip_tied_decisions(model, customers, tmp_path):
    """All customers are identical, so all are marginal at the budget's shadow price."""
    identical = customers.loc[[0] * len(customers)].assign(customer_id=customers.customer_id.to_numpy(), region="south")
    identical["age"] = 40
    plan = chainlift.plan(model, identical, cost={"coupon_a": 0.01, "coupon_b": 0.01}, budget=3)
    plan.save(tmp_path / "plan.csv", tmp_path / "plan.json")
    online = OnlinePlan.load(tmp_path / "plan.json", model.arms_, model.fitted.compute_signature())
    exact = model.fitted.predict(model.fitted.to_table(identical))
    assert plan.rows["none"] == len(identical) - 300
    for error in (-1e-6, 1e-6):
        predictions = replace(exact, value=exact.value * (1 + error))
        arms = [decision.arm for decision in decide_without_usage(online, identical.to_dict("list"), predictions)]
        assert (np.array(arms) != plan.table["arm"].to_numpy()).sum() <= 5


@pytest.mark.parametrize("key", ["C{}", "{}.0", " {} ", "é{}", "a b{}", "00{}", int, float, lambda n: 2**70 + n])
def test_a_decision_is_independent_of_the_other_rows_in_the_request(model, customers, tmp_path, key):
    """Where only keys differ, simple keys take a fast path. A null key forces the general path for every row."""
    chainlift.plan(model, customers, **COSTS, explore=0.3, any_arm=True).save(tmp_path / "p.csv", tmp_path / "p.json")
    online = OnlinePlan.load(tmp_path / "p.json", model.arms_, model.fitted.compute_signature())
    assert online.columns == ("customer_id",)
    predictions = model.fitted.predict(model.fitted.to_table(customers[:41]))
    keys = [key(n) if callable(key) else key.format(n) for n in range(40)]
    mixed = online.build_units({"customer_id": [*keys, None]}, predictions)
    assert online.build_units({"customer_id": keys}, predictions[:40]) == mixed[:40]


def test_rows_without_a_key_are_drawn_independently_with_the_logged_propensity(model_directory, row, tmp_path):
    (tmp_path / "plan.json").write_text(
        json.dumps(json.loads((model_directory / "plan.json").read_text()) | {"budget": None})
    )
    rows = [row | {"customer_id": None, "region": "south"}] * 5_000
    with open_client(model_directory, tmp_path / "plan.json") as client:
        first, second = (pd.DataFrame(client.post("/decide", json=rows).json()) for _ in range(2))
    logged_propensity = first.groupby("arm").propensity.mean()
    assert len(logged_propensity) == 3
    np.testing.assert_allclose(
        first.arm.value_counts(normalize=True)[logged_propensity.index], logged_propensity, atol=0.025
    )
    assert (first.group != second.group).any()


@pytest.mark.parametrize(
    ("path", "field", "field_value"),
    [
        ("/score", "past_spend", "lots"),
        ("/score", "past_spend", ...),
        ("/score", "member", 2),
        ("/score", "joined", "03/04/2026"),
        ("/score", "joined", "2026-02-30"),
        ("/score", "joined", 20260331),
        ("/score", "city", {"name": "Graz"}),
        ("/decide", "customer_id", ...),
        ("/decide", "postage", None),
        ("/decide", "postage", -1),
        ("/decide", "postage", "free"),
    ],
)
def test_an_invalid_row_gets_a_422_that_names_the_field(client, row, path, field, field_value):
    invalid_row = {name: value for name, value in (row | {field: field_value}).items() if value is not ...}
    for body in (invalid_row, [row, invalid_row]):
        response = client.post(path, json=body)
        assert (response.status_code, response.json()["detail"][0]["loc"][-1]) == (422, field)


@pytest.mark.parametrize("body", [b"", b"{", b"7", b"[7]", b"\xff", b'{"city": "\\ud800"}', b"[" * 100_000], ids=len)
def test_a_malformed_body_gets_a_422(client, body):
    assert client.post("/score", content=body).status_code == 422


def test_too_many_bytes_or_rows_get_a_413(client, row):
    assert client.post("/score", content=b" " * (MAX_BYTES + 1)).status_code == 413
    assert client.post("/score", content=iter([b" " * MAX_BYTES, b" "])).status_code == 413
    response = client.post("/score", json=[row] * (MAX_ROWS + 1))
    assert (response.status_code, "10,000 rows" in response.text) == (413, True)


def test_every_route_except_health_requires_the_token(model_directory, row):
    with open_client(model_directory, token=TOKEN) as client:
        for path in ("/docs", "/openapi.json", "/metrics", "/score", "/decide"):
            assert client.get(path).status_code == 401
        for invalid_header in (f"Bearer {TOKEN}0", "Bearer ", TOKEN, "Basic =é".encode("latin-1")):
            assert client.post("/score", json=row, headers={"Authorization": invalid_header}).status_code == 401
        assert client.get("/health").json() == {"status": "ok"}
        assert client.post("/score", json=row, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert client.get("/docs", auth=("anyone", TOKEN)).status_code == 200


def test_without_a_token_only_loopback_hosts_are_accepted(client):
    statuses = {"localhost:8000": 200, "[::1]:8000": 200, "127.0.0.1.example": 403, "shop.example:8000": 403}
    assert {host: client.get("/metrics", headers={"Host": host}).status_code for host in statuses} == statuses
    assert client.post("/decide", json=[], headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_metrics_count_requests_rows_arms_and_spend(model_directory, customers):
    with open_client(model_directory) as client:
        decided = pd.DataFrame(client.post("/decide", json=to_records(customers[:50])).json())
        client.post("/score", json={}), client.get("/secret-name")
        text = client.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def sum_samples(name, **labels):
        return sum(item.value for item in samples if item.name == name and labels.items() <= item.labels.items())

    assert sum_samples("chainlift_requests_total", path="/score", status="422") == 1
    assert sum_samples("chainlift_rows_total", path="/decide") == 50
    assert sum_samples("chainlift_decisions_total", arm="none") == (decided.arm == "none").sum() > 0
    assert sum_samples("chainlift_expected_spend_total") == pytest.approx(decided.expected_cost.sum())
    assert "secret-name" not in text


def test_an_exception_is_logged_without_its_message(client, row, monkeypatch, caplog):
    def fail(self, columns, rows):
        raise RuntimeError(str(columns))

    monkeypatch.setattr(OnnxModel, "predict", fail)
    assert client.post("/score", json=row | {"city": "private"}).status_code == 500
    assert "RuntimeError" in caplog.text
    assert "private" not in caplog.text


def test_the_openapi_example_is_a_row_of_the_models_columns(client, model):
    paths = client.get("/openapi.json").json()["paths"]
    columns = {field.name for field in model.fitted.encoder.features}
    for path, expected in {"/score": columns, "/decide": columns | {"customer_id", "postage"}}.items():
        body = paths[path]["post"]["requestBody"]["content"]["application/json"]
        assert set(body["schema"]["oneOf"][0]["required"]) == expected
        assert client.post(path, json=body["example"]).status_code == 200


def test_any_text_may_name_a_column(tmp_path):
    names = ["model_config", "_1", "a b/ü", "$ref", "<script>", "__class__", "funnel"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, len(names))), columns=names)
    model = chainlift.SLearner().fit(table, (table.sum(axis=1) > 0).rename("y"))
    model.fitted_ = replace(model.fitted, arms=("all",))
    chainlift.to_onnx(model, tmp_path / "m.onnx")
    with TestClient(build_app(OnnxModel.load(tmp_path / "m.onnx")), base_url="http://localhost") as client:
        results = client.post("/score", json=table.to_dict("records")).json()
        assert client.get("/openapi.json").status_code == 200
        assert "--plan" in client.post("/decide", json={}).text
    np.testing.assert_allclose([item["funnel"]["all"]["y"] for item in results], model.predict_funnel(table).ravel())
