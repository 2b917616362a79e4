"""Time and peak memory of every command, of its Python call, and of the closest baseline.

    python benchmarks/everything.py DIRECTORY [--rows N ...] [--shapes NAME ...] [--jobs NAME ...] [--modes NAME ...]
    python benchmarks/everything.py DIRECTORY --latency

DIRECTORY keeps the simulated files and fitted models between calls. A command is timed as a whole process that reads
CSV. A call is timed alone, on a pandas frame, after its imports; its peak is still that of its whole process. Baselines
need the `peers` dependency group. --latency also audits hillstrom.csv, if CHAINLIFT_DATA names a directory with it.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

ROW_COUNTS = (5_000, 100_000, 1_000_000)
SHAPES = {"narrow": 8, "wide": 100, "text": 14}  # features; the last has 6 columns of text
ROLES = {"treatment": "offer", "control": "none", "funnel": "click,order", "value": "spend", "id": "customer_id"}
FUNNEL_ROLES = {"funnel": "click,order", "value": "spend", "id": "customer_id", "drop": "offer"}
COSTS = {"cost": {"coupon_a": 0.4, "coupon_b": 0.8}, "margin": 0.3}
SCORES = {"scores": {"coupon_a": "share_on_sale", "coupon_b": "days_since_order"}}
BASELINE_JOBS = ("simulate", "audit", "fit", "fit-trees", "score", "scores", "compare")
MAX_FOREST_VALUES = 2_000_000  # rows x features, above which the baseline of `fit` takes many minutes and is skipped
MODEL_ROWS = 20_000  # training rows of the fitted models that jobs take as input


def get_jobs(rows, model_option):
    """Return each job's command, Python function, input model, options and output name."""
    budget_options = COSTS | {"budget": rows / 5}
    return {
        "simulate": ("simulate", "simulate", None, {"rows": rows}, "out.csv"),
        "audit": ("audit", "audit", None, ROLES, None),
        "fit": ("fit", "fit", None, ROLES | model_option, "out.chainlift"),
        "fit-trees": ("fit", "fit", None, ROLES | {"model": "t-learner"}, "out.chainlift"),
        "run": ("run", "run", None, ROLES | budget_options | model_option, "out"),
        "score": ("score", "score", "model", {}, "out.csv"),
        "evaluate": ("evaluate", "evaluate", "model", budget_options, None),
        "scores": ("evaluate", "evaluate", None, ROLES | SCORES, None),
        "allocate": ("allocate", "plan", "model", budget_options, "out.csv"),
        "readout": ("readout", "readout", None, ROLES | COSTS, None),
        "rank": ("rank", "rank", "funnel", {"request": "days_since_order"}, "out.csv"),
        "export": ("export", "to_onnx", "model", {}, "out.onnx"),
        "compare": ("compare", "compare", None, ROLES | {"models": "s-learner,t-learner"}, None),
        "tune": ("tune", "tune", None, ROLES | {"model": "s-learner", "trials": 3}, "tuned"),
    }


def simulate_log(shape, rows, seed):
    import numpy as np

    import chainlift

    log = chainlift.simulate(rows, noise=92 * (shape == "wide"), seed=seed).table.to_pandas()
    if shape == "text":
        rng, words = np.random.default_rng(seed), np.array([f"word{index}" for index in range(500)], dtype=object)
        log["email"] = "user" + log.customer_id.astype(str) + "@example.com"
        log["note"] = rng.choice(words, rows) + ", " + rng.choice(words, rows) + ' "' + rng.choice(words, rows) + '"'
        log["street"] = rng.choice([f"Rue de l'Été {index}" for index in range(20_000)], rows)
        log["balance"] = [f"€{amount:,.2f}" for amount in rng.lognormal(7, 1, rows)]
        log["last_seen"] = rng.choice([f"{day}/{month}/2026" for day in range(1, 29) for month in range(1, 13)], rows)
        log["opted_in"] = rng.choice(["Yes", "No", "n/a"], rows)
    return log


def prepare_files(directory, shape, rows, model_option):
    import pyarrow as pa

    import chainlift
    from chainlift.io.writing import write_table

    if not (directory / f"{shape}-{rows}.csv").exists():
        table = pa.Table.from_pandas(simulate_log(shape, rows, 1))
        for suffix in ("parquet", "csv"):
            write_table(table, directory / f"{shape}-{rows}.{suffix}")
    for name, options in {"model": ROLES | model_option, "funnel": FUNNEL_ROLES | {"model": "s-learner"}}.items():
        if not (path := directory / f"{shape}-{name}.chainlift").exists():
            chainlift.fit(simulate_log(shape, MODEL_ROWS, 0), **options).save(path)


def build_command(directory, shape, rows, job, model_option):
    name, _, model, options, output_name = get_jobs(rows, model_option)[job]
    arguments = [name, *[directory / f"{shape}-{model}.chainlift"] * bool(model)]
    arguments += [directory / f"{shape}-{rows}.csv"] * (job not in ("simulate", "export"))
    for option, value in options.items():
        values = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else [value]
        arguments += [f"--{option}={item}" for item in values]
    (directory / "tuned/search.log").unlink(missing_ok=True)  # or `tune` would resume its trials
    arguments += [f"--out={directory / output_name}"] if output_name else []
    return [sys.executable, "-m", "chainlift", *arguments]


def build_call(directory, shape, rows, job, model_option):
    """Load the inputs, and return the function to time."""
    import pandas as pd

    import chainlift

    _, name, model, options, _ = get_jobs(rows, model_option)[job]
    function = getattr(chainlift, name)
    if job == "simulate":
        return lambda: function(**options)
    models = [chainlift.load(directory / f"{shape}-{model}.chainlift")] if model else [None] * (job == "scores")
    if job == "export":
        return lambda: function(*models, directory / "out.onnx")
    frame = pd.read_parquet(directory / f"{shape}-{rows}.parquet")
    return lambda: function(*models, frame, **options)


def build_baseline_call(directory, shape, rows, job, model_option):
    import pandas as pd
    from baseline_jobs import BaselineJobs

    baseline = BaselineJobs(pd.read_parquet(directory / f"{shape}-{rows}.parquet"))
    if job == "score":
        return partial(baseline.predict, baseline.fit_learners(MODEL_ROWS))
    if job == "scores":
        scores = baseline.frame[list(SCORES["scores"].values())].to_numpy()
        return partial(baseline.compute_qini, scores, ["order", "spend"])
    return getattr(baseline, {"fit": "fit_forest", "fit-trees": "fit_trees"}.get(job, job))


def has_baseline(shape, rows, job):
    return job in BASELINE_JOBS and (job != "fit" or rows * SHAPES[shape] <= MAX_FOREST_VALUES)


def measure_process(arguments, is_self_timed):
    """Return seconds and peak gigabytes. This process stays small, since a child's peak starts at its parent's."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, output
    return float(output.split()[-1]) if is_self_timed else time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def build_child_command(task, directory, shape, rows, job, model_option):
    """Return the command that runs `task` in a child process."""
    case = [f"--child-task={task}", f"--shapes={shape}", f"--rows={rows}", f"--jobs={job}"]
    return [sys.executable, __file__, directory, *case, *(f"--model={name}" for name in model_option.values())]


def run_child(task, directory, shape, rows, job, model_option):
    if task == "prepare":
        prepare_files(directory, shape, rows, model_option)
    elif task == "row":
        import chainlift

        model, row = chainlift.load(directory / f"{shape}-model.chainlift"), simulate_log(shape, 1, 1)
        print(statistics.median(timeit.repeat(lambda: model.predict(row), number=1, repeat=200)))
    else:
        build = {"call": build_call, "baseline": build_baseline_call}[task]
        print(timeit.timeit(build(directory, shape, rows, job, model_option), number=1))


def format_timing(arguments, repeats, is_self_timed=False, factor=1, unit="s"):
    seconds, peaks = zip(*(measure_process(arguments, is_self_timed) for _ in range(repeats)), strict=True)
    median, minimum, maximum = (f"{factor * statistic(seconds):.2f}" for statistic in (statistics.median, min, max))
    return f"{median} {unit}{f' ({minimum} to {maximum})' * (repeats > 1)}, {max(peaks):.2f} GB"


def print_rows(directory, shape, rows, model_option, job_names, modes, repeats):
    if not all((directory / name).exists() for name in (f"{shape}-{rows}.csv", f"{shape}-funnel.chainlift")):
        measure_process(build_child_command("prepare", directory, shape, rows, "fit", model_option), False)
    for job in job_names:
        if (job == "simulate" and shape != "narrow") or (job == "export" and rows != ROW_COUNTS[0]):
            continue  # simulate does not depend on the shape, nor export on the rows
        case, cells = (directory, shape, rows, job, model_option), []
        for mode in modes:
            if mode == "command":
                cells.append(format_timing(build_command(*case), repeats))
            elif mode == "call" or has_baseline(shape, rows, job):
                cells.append(format_timing(build_child_command(mode, *case), repeats, True))
            else:
                cells.append("")
        print(f"| {shape} | {rows:,} | {job} | {' | '.join(cells)} |", flush=True)


def print_latencies(directory, model_option):
    """Time the operations that a user runs interactively."""
    chainlift = [sys.executable, "-m", "chainlift"]
    roles = ["--treatment=segment", "--control=No E-Mail", "--funnel=visit,conversion", "--value=spend"]
    print_rows(directory, "narrow", 5_000, model_option, [], [], 0)
    print("--help:", format_timing([*chainlift, "--help"], 7))
    print("run --help:", format_timing([*chainlift, "run", "--help"], 7))
    row_command = build_child_command("row", directory, "narrow", 1, "score", model_option)
    print("one row:", format_timing(row_command, 3, is_self_timed=True, factor=1000, unit="ms"))
    data_directory = os.environ.get("CHAINLIFT_DATA")
    if data_directory and (path := Path(data_directory, "hillstrom.csv")).exists():
        print("audit of Hillstrom:", format_timing([*chainlift, "audit", path, *roles], 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    job_names, modes = list(get_jobs(0, {})), ["command", "call", "baseline"]
    parser.add_argument("--jobs", nargs="*", choices=job_names, default=job_names, help="if empty, only prepare files")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--model", help="in place of the default one; use another DIRECTORY for it")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--latency", action="store_true", help="time --help, one row and a small audit instead")
    parser.add_argument("--child-task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    model_option = {"model": options.model} if options.model else {}
    options.directory.mkdir(parents=True, exist_ok=True)
    if options.child_task:
        run_child(options.child_task, options.directory, *options.shapes, *options.rows, *options.jobs, model_option)
    elif options.latency:
        print_latencies(options.directory, model_option)
    else:
        print(f"| Shape | Rows | Job | {' | '.join(options.modes)} |\n{'|---' * (3 + len(options.modes))}|")
        for shape, rows in itertools.product(options.shapes, options.rows):
            print_rows(options.directory, shape, rows, model_option, options.jobs, options.modes, options.repeats)
