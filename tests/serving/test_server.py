"""The command, as its own process on this machine's loopback address."""

import hashlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx2
import pytest
from playwright.sync_api import sync_playwright

from chainlift.cli import main

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TOKEN = "0123456789abcdef"
WITHOUT_TRAINING = """
import sys
sys.modules.update(dict.fromkeys(["torch", "lightgbm", "sklearn", "onnx"]))  # so that importing one fails
from chainlift.cli import main
sys.exit(main())
"""


@contextmanager
def run_server(model_directory, *options):
    command = [
        sys.executable,
        "-c",
        WITHOUT_TRAINING,
        "serve",
        model_directory / "m.onnx",
        "--plan",
        model_directory / "plan.json",
    ]
    with subprocess.Popen(
        [*command, "--port", "0", *options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process, int(re.search(r"http://127\.0\.0\.1:(\d+)/docs", process.stdout.readline())[1])
        finally:
            process.kill()


def start_request(port, length):
    """Send a request's headers without its body. Return the connection and the first response."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=300)
    head = f"POST /decide HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection, connection.recv(4096)


def test_server_logs_decisions_without_features_and_shuts_down_gracefully(model_directory, customers, tmp_path):
    row = json.loads(customers[:1].to_json(orient="records"))[0] | {"city": "private", "past_spend": 98765.5}
    with run_server(model_directory, "--log", tmp_path / "log.jsonl") as (process, port):
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            first = client.post("/decide?city=private", json=row).json()
            assert client.post("/score", json=row | {"age": "private"}).status_code == 422
        connection, response = start_request(port, 10**12)
        connection.close()
        assert response.startswith(b"HTTP/1.1 413")

        connection, response = start_request(port, len(body := json.dumps(row).encode()))
        assert response.startswith(b"HTTP/1.1 100")
        process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        with connection:
            connection.sendall(body)
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert (process.stdout.read(), process.wait()) == ("Stopped\n", 0)
    logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [{**entry, "decided_at": None} for entry in logged] == [{**first, "decided_at": None}] * 2
    assert set(first) == {"customer_id", "arm", "expected_gain", "expected_cost", "propensity", "group"}


def post_until_disconnected(port, rows, on_answer):
    """Post each row in turn, and pass its answer to `on_answer`. Return False if the connection was lost."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        for row in rows:
            try:
                connection.request("POST", "/decide", json.dumps(row).encode())
                response = connection.getresponse()
                body = response.read()
            except (ConnectionError, http.client.HTTPException):
                return False
            assert response.status == 200, body
            on_answer(json.loads(body))
    return True


def test_limits_hold_with_64_clients_two_processes_and_a_kill(model_directory, customers, tmp_path):
    plan = json.loads((model_directory / "plan.json").read_text()) | {"budget": 150, "caps": {"coupon_b": 40}}
    plan["prices"]["spend"] = 0  # so that demand is several times the limits
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    shutil.copy(model_directory / "m.onnx", tmp_path)
    rows, received = json.loads(customers[:640].to_json(orient="records")), []

    def collect_answer(answer):
        received.append(answer)
        if len(received) >= 100:
            process.kill()  # from the clients' threads, so that none runs on before the kill

    with ThreadPoolExecutor(64) as pool, ExitStack() as servers:

        def start_clients(ports, rows):
            """Clients 2n and 2n + 1 send the same keys at the same time, to different processes."""
            return [
                pool.submit(post_until_disconnected, ports[index % 2], rows[index // 2 :: 32], collect_answer)
                for index in range(64)
            ]

        (process, killed_port), (_, port) = pool.map(
            servers.enter_context, [run_server(tmp_path), run_server(tmp_path)]
        )
        clients = start_clients([killed_port, port], rows[:192])
        is_complete = [client.result() for client in clients]
        assert all(is_complete[1::2])
        assert not all(is_complete[::2])
        assert sum({answer["customer_id"]: answer["expected_cost"] for answer in received}.values()) < 149

        _, restarted_port = servers.enter_context(run_server(tmp_path))
        assert all(client.result() for client in start_clients([restarted_port, port], rows[::-1]))

    # Both processes are now killed, with no checkpoint.
    answers = {answer["customer_id"]: answer for answer in received}
    assert all(answer == answers[answer["customer_id"]] for answer in received)
    assert 149 < sum(answer["expected_cost"] for answer in answers.values()) <= 150 + 1e-9
    assert Counter(answer["arm"] for answer in answers.values())["coupon_b"] == 40
    (ledger_path,) = tmp_path.glob("ledger-*.sqlite")
    with closing(sqlite3.connect(ledger_path)) as connection:
        stored = connection.execute('SELECT key_hash, arm, charge, propensity, "group" FROM decisions').fetchall()
    assert set(stored) == {
        (
            int.from_bytes(hashlib.md5(key.encode()).digest()[:8], "little", signed=True),
            *(answer[name] for name in ("arm", "expected_cost", "propensity", "group")),
        )
        for key, answer in answers.items()
    }


def test_start_up_reports_a_new_campaign_and_a_cap_that_is_not_enforced(model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    plan = json.loads((model_directory / "plan.json").read_text())
    messages = []
    for entries in ({}, {"format": 1, "prices": plan["prices"] | {"caps": [0, 0.5]}}):
        (tmp_path / "plan.json").write_text(json.dumps(plan | entries))
        assert (
            main(["serve", str(model_directory / "m.onnx"), "--plan", str(tmp_path / "plan.json"), "--port", "0"]) == 0
        )
        messages.append(capsys.readouterr().err)
    assert f"0.00 of 300 spent in {tmp_path.resolve()}" in messages[0]
    for note in ("starts a new campaign", "cap on 'coupon_b' is not enforced"):
        assert [note in message for message in messages] == [False, True]


def test_the_docs_page_lists_the_columns_and_sends_a_request_offline(model_directory):
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with run_server(model_directory, "--token", TOKEN) as (_, port), sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS, chromium_sandbox=not is_root)
        page = browser.new_page(http_credentials={"username": "", "password": TOKEN})
        base_url, external_urls = f"http://127.0.0.1:{port}/", []
        page.set_default_timeout(300_000)
        page.route(
            lambda url: not url.startswith(base_url),
            lambda route: (external_urls.append(route.request.url), route.abort()),
        )
        assert page.goto(base_url).ok
        score = page.locator(".opblock", has=page.locator("[data-path='/score']"))
        assert '"past_spend"' in score.locator(".body-param__example").inner_text()
        score.get_by_role("button", name="Try it out").click()
        score.get_by_role("button", name="Execute").click()
        assert '"uplift"' in score.locator(".live-responses-table .highlight-code").inner_text()
        assert external_urls == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx --host 0.0.0.0", "needs a token"),
        ("m.onnx --host=", "needs a token"),
        ("m.onnx --token short", "at least 16"),
        ("plan.json", "not an exported model"),
        ("cut.onnx", "not an exported model"),
        ("m.onnx --plan plan.csv", "not a plan.json"),
        ("m.onnx --plan other.json", "with another model"),
        ("m.onnx --plan plan.json --log plan.json", "would overwrite"),
        ("m.onnx --plan plan.json --ledger plan.json", "would overwrite"),
        ("m.onnx --config job.toml --ledger job.toml", "would overwrite"),
        ("m.onnx --plan plan.json --ledger both --log both", "Two outputs"),
        ("m.onnx --plan plan.json --ledger plan.csv", "not a database"),
        ("m.onnx --plan plan.json --ledger plan.csv/ledger.sqlite", "Cannot write"),
        ("m.onnx --plan negative.json", "budget needs a plain number of 0 or more"),
        ("m.onnx --ledger ledger.sqlite", "Pass --plan"),
    ],
)
def test_invalid_arguments_exit_before_listening(model_directory, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(model_directory)
    monkeypatch.delenv("CHAINLIFT_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("the server opened a socket"))
    (model_directory / "cut.onnx").write_bytes((model_directory / "m.onnx").read_bytes()[:5000])
    plan = json.loads((model_directory / "plan.json").read_text())
    (model_directory / "other.json").write_text(
        json.dumps(plan | {"stamp": [1.01 * probability for probability in plan["stamp"]]})
    )
    (model_directory / "negative.json").write_text(json.dumps(plan | {"budget": -1}))
    (model_directory / "job.toml").write_text('plan = "plan.json"')
    assert main(["serve", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
