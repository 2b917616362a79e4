"""Time `run` with the default model against the T-learner, and intervals and reasons for many customers.

    python benchmarks/auto_speed.py [--rows N] [--repeats N] [--customers N]

The campaign has three arms, two stages and a value. Times are wall-clock seconds of the Python call, after a warm-up
that compiles the sampler, with 95% intervals over the repeats. Scoring is of a Parquet file, by the command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import format_mean, measure_wall_time, print_row

import chainlift

ROLES = {"treatment": "offer", "control": "none", "funnel": "click,order", "value": "spend", "id": "customer_id"}


def run_command(*arguments):
    """Return the peak memory of the command, in gigabytes."""
    process = subprocess.Popen([sys.executable, "-m", "chainlift", *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=64_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--customers", type=int, default=1_000_000)
    options, seconds = parser.parse_args(), {"t-learner": [], "auto": []}
    for name in seconds:
        chainlift.run(chainlift.simulate(1_000).table, model=name, **ROLES)
    for seed in range(options.repeats):
        table = chainlift.simulate(options.rows, seed=seed).table
        for name, times in seconds.items():
            result, elapsed = measure_wall_time(partial(chainlift.run, table, model=name, **ROLES))
            times.append(elapsed)
    print_row("Job", "Seconds", "Gigabytes", header=True)
    for name, times in seconds.items():
        print_row(f"run, {name}", format_mean(times, 1), "")
    print_row("auto over t-learner", format_mean(np.divide(seconds["auto"], seconds["t-learner"]), 1), "")
    with tempfile.TemporaryDirectory() as directory:
        model, customers, scores = (Path(directory, name) for name in ("m.chainlift", "in.parquet", "out.parquet"))
        result.model.save(model)
        pq.write_table(chainlift.simulate(options.customers, seed=options.repeats).table, customers)
        for flags in ([], ["--intervals"], ["--intervals", "--reasons", "3"]):
            gigabytes, elapsed = measure_wall_time(run_command, "score", model, customers, "--out", scores, *flags)
            print_row(" ".join(["score", *flags]), f"{elapsed:.1f}", f"{gigabytes:.1f}")


if __name__ == "__main__":
    main()
