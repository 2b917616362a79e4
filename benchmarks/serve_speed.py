"""Single-row throughput and latency of the service against a FastAPI wrapper of CausalML's X-learner; a soak test.

    python benchmarks/serve_speed.py fit DIRECTORY     fit both on one simulated campaign
    python benchmarks/serve_speed.py time DIRECTORY    time each, alternately
    python benchmarks/serve_speed.py soak DIRECTORY    five minutes of 64 clients, on Linux
    python benchmarks/serve_speed.py compare DIRECTORY --baseline REVISION
                                                       /decide on new ids against a Git revision, on Linux

Each server is one process on loopback, and the clients share another. The wrapper is given every advantage: one
outcome and no value, propensities that it need not predict, one thread a booster, and no dispatch to a thread pool.
"""

import argparse
import asyncio
import itertools
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import uvloop

ROLES = {"treatment": "offer", "control": "none", "funnel": "click,order", "value": "spend", "id": "customer_id"}
REPOSITORY = Path(__file__).resolve().parents[1]
CUSTOMER_IDS = itertools.count()


def encode_row(row, codes):
    """Encode `row` as numbers, the only input that the X-learner accepts."""
    numbers = [row[name] for name in ("days_since_order", "past_spend", "share_on_sale", "age", "member")]
    day = np.datetime64(row["joined"]).astype(int)
    categories = [level_codes.get(row[name], -1) for name, level_codes in codes.items()]
    return np.array([[*numbers, day, *categories]], dtype=float)


def export_model(directory, options):
    """Write model.onnx, plan.json and rows.json. Return the experiment, its rows and the treated arms."""
    import chainlift

    campaign = chainlift.simulate(options.rows, arms=options.arms)
    log = campaign.table.to_pandas().astype({"joined": str})
    costs = {arm: 0.4 * size for size, arm in enumerate(campaign.arms[1:], 1)}
    model = chainlift.fit(log, **ROLES, **({"model": options.model} if options.model else {}))
    plan = chainlift.plan(model, log, cost=costs, margin=0.3, budget=0.2 * options.rows, holdout=0.05, explore=0.05)
    plan.save(directory / "plan.csv", directory / "plan.json")
    print(f"{type(model).__name__} exported within {chainlift.to_onnx(model, directory / 'model.onnx'):.1g}")

    rows = json.loads(log[["customer_id", *campaign.features]].to_json(orient="records"))
    # The plan's shadow prices, with unreachable limits, so that every timed request does the work of a live campaign.
    limits = {"budget": 1e9, "caps": dict.fromkeys(costs, 10**9)}
    (directory / "plan.json").write_text(json.dumps(json.loads((directory / "plan.json").read_text()) | limits))
    (directory / "rows.json").write_text(json.dumps(rows[:2_000]))
    return log, rows, list(costs)


def fit_models(directory, options):
    from causalml.inference.meta import BaseXClassifier
    from lightgbm import LGBMClassifier, LGBMRegressor

    log, rows, treated_arms = export_model(directory, options)
    codes = {name: {level: code for code, level in enumerate(log[name].unique())} for name in ("channel", "city")}
    parameters = {"n_jobs": 1, "verbose": -1}
    baseline = BaseXClassifier(LGBMClassifier(**parameters), LGBMRegressor(**parameters), control_name="none")
    propensities = {arm: np.full(len(log), 0.5) for arm in treated_arms}
    features = np.concatenate([encode_row(row, codes) for row in rows])
    baseline.fit(X=features, treatment=log.offer.to_numpy(str), y=log.order.to_numpy(), p=propensities)
    (directory / "baseline.pickle").write_bytes(pickle.dumps((baseline, codes)))


def serve_baseline(directory, options):
    import warnings

    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    warnings.simplefilter("ignore")
    baseline, codes = pickle.loads((directory / "baseline.pickle").read_bytes())
    app, propensities = FastAPI(), {arm: np.array([0.5]) for arm in baseline.t_groups}

    class Row(BaseModel):
        days_since_order: float
        past_spend: float
        share_on_sale: float
        age: float | None
        member: bool
        joined: str
        channel: str
        city: str

    @app.post("/score")
    async def score(row: Row) -> dict[str, float]:
        uplift = baseline.predict(encode_row(vars(row), codes), p=propensities, verbose=False)
        return dict(zip(map(str, baseline.t_groups), uplift[0].tolist(), strict=True))

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])


@contextmanager
def start_server(*arguments, env=None):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            match = next(filter(None, (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)))
            yield process, int(match[1])
        finally:
            process.terminate()
            process.communicate()


@contextmanager
def start_chainlift(directory, source_directory=REPOSITORY / "src"):
    """Serve a temporary copy of the plan, so that each run starts with an empty ledger."""
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        plan_path = shutil.copy(directory / "plan.json", temporary_directory)
        arguments = "-m", "chainlift", "serve", directory / "model.onnx", "--plan", plan_path, "--port", "0"
        with start_server(*arguments, env=os.environ | {"PYTHONPATH": str(source_directory)}) as server:
            yield server


def generate_requests(directory, *paths):
    """Return an endless iterator of HTTP requests, each with a new id."""
    rows = json.loads((directory / "rows.json").read_text())
    bodies = [json.dumps(row | {"customer_id": "ID"}) for row in rows]
    header = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n"

    def format_request(template, path):
        body = template.replace('"ID"', str(next(CUSTOMER_IDS)))
        return (header.format(path, len(body)) + body).encode()

    return itertools.starmap(format_request, itertools.cycle(itertools.product(bodies, paths)))


async def generate_load(port, messages, clients, seconds, period=0.0):
    """Return latencies and status counts. A client resends on each response, or else on each tick of `period`."""
    latencies, statuses, end = [], Counter(), time.perf_counter() + seconds

    async def run_client():
        writer = None
        while (start := time.perf_counter()) < end:
            try:
                if writer is None:
                    reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(next(messages))
                header = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"content-length: (\d+)", header)[1]))
                statuses[int(header[9:12])] += 1
                latencies.append(time.perf_counter() - start)
            except (OSError, asyncio.IncompleteReadError):
                statuses["dropped"] += 1
                writer = None
            if period:
                await asyncio.sleep(-time.perf_counter() % period)
        if writer:
            writer.close()

    await asyncio.gather(*(run_client() for _ in range(clients)))
    return np.array(latencies), statuses


def compare_with_baseline(directory, options):
    with start_chainlift(directory) as (_, port), start_server(__file__, "wrapper", directory) as (_, baseline_port):
        endpoints = {"wrapper": (baseline_port, "/score"), "/score": (port, "/score"), "/decide": (port, "/decide")}
        for clients in (1, 16):
            measurements = {name: [] for name in endpoints}
            for repeat in range(options.repeats + 1):  # the first warms up
                for name, (endpoint_port, path) in endpoints.items():
                    messages, start = generate_requests(directory, path), time.perf_counter()
                    latencies, statuses = uvloop.run(
                        generate_load(endpoint_port, messages, clients, options.seconds or 2 if repeat else 0.5)
                    )
                    assert set(statuses) == {200}, statuses
                    measurements[name].append(
                        [len(latencies) / (time.perf_counter() - start), *1e3 * np.percentile(latencies, [50, 99])]
                    )
            for name, runs in measurements.items():
                rate, median, tail = (
                    f"{center:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"
                    for (low, center, high), digits in zip(
                        np.percentile(runs[1:], [0, 50, 100], axis=0).T, (0, 2, 2), strict=True
                    )
                )
                print(f"{clients:2} clients, {name:8} {rate} a second; median {median} ms; 99th percentile {tail} ms")


def read_cpu_seconds(process):
    user_ticks, system_ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def compare_with_revision(directory, options):
    """Alternate between the baseline revision and the working tree, and report the ratio within each pair of runs."""
    if not (directory / "rows.json").exists():
        export_model(directory, options)
    messages = generate_requests(directory, "/decide")

    def measure_run(process, port, client_count, seconds):
        start, cpu_start = time.perf_counter(), read_cpu_seconds(process)
        latencies, statuses = uvloop.run(generate_load(port, messages, client_count, seconds))
        assert set(statuses) == {200}, statuses
        count = len(latencies)
        return count / (time.perf_counter() - start), 1e6 * (read_cpu_seconds(process) - cpu_start) / count

    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", options.baseline, "src"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        with start_chainlift(directory, Path(checkout) / "src") as baseline, start_chainlift(directory) as current:
            for client_count in (1, 64):
                runs = np.array(
                    [
                        [measure_run(*server, client_count, seconds) for server in (baseline, current)]
                        for seconds in [0.5] + [options.seconds or 2] * options.repeats
                    ]
                )[1:]  # (repeats, servers, metrics), without the warm-up
                for index, metric in enumerate(("requests a second", "CPU microseconds a request")):
                    before, after = runs[:, :, index].T
                    low, median, high = np.percentile(after / before, [0, 50, 100])
                    print(
                        f"{client_count:2} clients, {metric}: {np.median(before):,.0f} at {options.baseline}, "
                        f"{np.median(after):,.0f} now; ratio {median:.2f} ({low:.2f} to {high:.2f})"
                    )


def run_soak_test(directory, options):
    seconds, memory = options.seconds or 300, []

    async def sample_memory(process):
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            status = Path(f"/proc/{process.pid}/status").read_text()
            memory.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024)

    async def load_and_monitor(process, port):
        messages = generate_requests(directory, "/score", "/decide")
        load = generate_load(port, messages, 64, seconds, options.period)
        return (await asyncio.gather(load, sample_memory(process)))[0]

    with start_chainlift(directory) as (process, port):
        latencies, statuses = uvloop.run(load_and_monitor(process, port))
    print(f"{len(latencies):,} responses in {seconds:g} s: {dict(statuses)}; exit status {process.returncode}")
    print("Resident MB at each tenth:", " ".join(f"{megabytes:.1f}" for megabytes in memory))


if __name__ == "__main__":
    jobs = {
        "fit": fit_models,
        "time": compare_with_baseline,
        "compare": compare_with_revision,
        "soak": run_soak_test,
        "wrapper": serve_baseline,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", help="the default model by default")
    parser.add_argument("--baseline", default="HEAD", help="the Git revision to compare the working tree with")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--arms", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, help="of each run of time or compare (2), or of a soak (300)")
    parser.add_argument("--period", type=float, default=0.0, help="seconds between a soak's bursts; 0 for no pause")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.directory, arguments)
