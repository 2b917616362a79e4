"""Time and peak memory at the sizes of the ECUP paper's data sets, on simulated campaigns.

    python benchmarks/scale.py DIRECTORY JOB ... [--shrink N]

The jobs are listed in JOBS. DIRECTORY keeps the simulated files between calls, and --shrink divides their rows. A
figure that comes with a peak is of a whole process, from its start to its exit.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

# rows, arms, noise features in addition to the simulator's eight features
SHAPES = {"tall": (14_000_000, 2, 4), "wide": (5_500_000, 5, 91)}
SHAPES |= {"20k": (20_000, 2, 4), "1m": (10**6, 2, 4), "10m": (10**7, 2, 4)}
ROLES = ["--treatment", "offer", "--control", "none", "--funnel", "click,order"]
CHAINLIFT = [sys.executable, "-m", "chainlift"]


def measure_process(name, *command):
    """This process imports nothing large before it calls this, since a child's peak starts at its parent's."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    assert status == 0, f"{name} failed"
    print(f"{name}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak:.2f} GB", flush=True)


def get_campaign_path(shape, suffix=".parquet"):
    rows, arms, noise = SHAPES[shape]
    path = DIRECTORY / f"{shape}-{SHRINK}{suffix}"
    if not path.exists():
        options = ["--rows", rows // SHRINK, "--arms", arms, "--noise", noise, "--out", path]
        subprocess.run([*CHAINLIFT, "simulate", *map(str, options)], check=True)
    return path


def build_child_command(function, *arguments):
    """Return the command that calls `function`, of this module, in a child process."""
    code = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import scale; scale.{function.__name__}"
    return [sys.executable, "-c", f"{code}(*sys.argv[1:])", *map(str, arguments)]


def time_run(shape, suffix):
    rows, arms, _ = SHAPES[shape]
    cost_options = [f"--cost=coupon_{letter}={0.4 * size:g}" for size, letter in enumerate("abcd"[: arms - 1], 1)]
    cost_options += ["--value", "spend", "--margin", "0.3", "--budget", 0.1 * rows / SHRINK, "--id", "customer_id"]
    arguments = get_campaign_path(shape, suffix), *ROLES, *cost_options, "--out", DIRECTORY / shape
    measure_process(f"run, {shape}", *CHAINLIFT, "run", *arguments)


def time_fit():
    """Fit on the same columns as the X-learner."""
    model = DIRECTORY / "model.chainlift"
    arguments = get_campaign_path("tall"), *ROLES, "--drop", "customer_id,spend", "--out", model
    measure_process("fit", *CHAINLIFT, "fit", *arguments)
    subprocess.run(build_child_command(print_model_error, model), check=True)


def simulate_test_set():
    import chainlift

    return chainlift.simulate(200_000, arms=2, noise=4, seed=1)


def print_error(test, uplift):
    import numpy as np

    true_uplift = test.funnel[:, 1, -1] - test.funnel[:, 0, -1]
    squared_errors = (uplift - true_uplift) ** 2
    mse, margin = squared_errors.mean(), 1.96 * squared_errors.std() / len(squared_errors) ** 0.5
    rmse, low, high = np.sqrt([mse, mse - margin, mse + margin])
    print(f"  RMSE of uplift {rmse:.5f} ({low:.5f} to {high:.5f}); its standard deviation is {true_uplift.std():.5f}")


def print_model_error(path):
    import chainlift

    test = simulate_test_set()
    print_error(test, chainlift.load(path).predict(test.table)[:, 0])


def time_x_learner():
    model = DIRECTORY / "x-learner.pickle"
    measure_process("CausalML X-learner", *build_child_command(fit_x_learner, get_campaign_path("tall"), model))
    subprocess.run(build_child_command(print_x_learner_error, model), check=True)


def build_feature_matrix(names, get_column, rows):
    """Minimise memory: float32, filled a column at a time, with a code for each label."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    names = [name for name in names if name not in ("customer_id", "offer", "click", "order", "spend")]
    features = np.empty((rows, len(names)), np.float32)
    for index, name in enumerate(names):
        values = get_column(name)
        if pa.types.is_string(values.type):
            values = pc.index_in(values, pc.unique(values).sort())
        features[:, index] = values.to_numpy().astype(np.float32)
    return features


def fit_x_learner(data_path, output_path):
    """Use LightGBM's defaults and the true propensity, since CausalML's own estimate would take far longer."""
    import pickle

    import numpy as np
    import pyarrow.compute as pc
    import pyarrow.parquet
    from causalml.inference.meta import BaseXClassifier
    from lightgbm import LGBMClassifier, LGBMRegressor

    file = pyarrow.parquet.ParquetFile(data_path)
    features = build_feature_matrix(file.schema.names, lambda name: file.read([name])[0], file.metadata.num_rows)
    treated = pc.not_equal(file.read(["offer"])[0], "none").to_numpy().astype(np.int8)
    learners = {"outcome_learner": LGBMClassifier(verbose=-1), "effect_learner": LGBMRegressor(verbose=-1)}
    model = BaseXClassifier(**learners, control_name=0)
    model.fit(X=features, treatment=treated, y=file.read(["order"])[0].to_numpy(), p=np.full(len(treated), 0.5))
    # Only the regressors of the effect predict, and the rest of the object holds arrays as long as the data.
    Path(output_path).write_bytes(pickle.dumps([model.models_tau_c[1], model.models_tau_t[1]]))


def print_x_learner_error(path):
    import pickle

    test = simulate_test_set()
    features = build_feature_matrix(test.table.column_names, test.table.column, len(test.table))
    print_error(test, sum(model.predict(features) for model in pickle.loads(Path(path).read_bytes())) / 2)


def get_small_model_path():
    """Fit the default model with a value, once. Its scoring speed hardly depends on the number of training rows."""
    if not (path := DIRECTORY / "small.chainlift").exists():
        options = [*ROLES, "--value", "spend", "--id", "customer_id", "--out", path]
        subprocess.run([*CHAINLIFT, "fit", get_campaign_path("20k"), *options], check=True)
    return path


def time_score():
    for suffix in (".parquet", ".csv"):
        for shape in ("1m", "10m"):
            data_path, output_path = get_campaign_path(shape, suffix), DIRECTORY / f"scores{suffix}"
            measure_process(
                f"score, {data_path.name}", *CHAINLIFT, "score", get_small_model_path(), data_path, "--out", output_path
            )
            subprocess.run(build_child_command(check_order, data_path, output_path), check=True)


def check_order(data_path, output_path):
    import duckdb

    expected, actual = (
        duckdb.sql(f"SELECT customer_id FROM '{path}'").fetchnumpy() for path in (data_path, output_path)
    )
    assert (expected["customer_id"] == actual["customer_id"]).all()


def time_score_phases():
    for suffix in (".parquet", ".csv"):
        paths = get_small_model_path(), get_campaign_path("10m", suffix), DIRECTORY / f"out{suffix}"
        subprocess.run(build_child_command(print_phase_times, *paths), check=True)


def print_phase_times(model, data_path, output_path):
    """Split the CPU time of `score`. Type conversion counts as reading, and the rest of encoding as the model."""
    import pyarrow as pa

    import chainlift
    from chainlift.api import score_in_batches
    from chainlift.io.table import Table
    from chainlift.io.writing import write_table
    from chainlift.policy.fitted_model import FittedModel

    seconds, model = Counter(), chainlift.load(model)
    pa.set_cpu_count(1)  # or the three phases would overlap

    def iterate_timed(name, items):
        items = iter(items)
        while True:
            start, item = time.process_time(), next(items, None)
            seconds[name] += time.process_time() - start
            if item is None:
                return
            yield item

    chunks, numbers, labels = FittedModel.predict_chunks, Table.get_numbers, Table.get_labels
    FittedModel.predict_chunks = lambda *arguments, **keywords: iterate_timed(
        "prediction", chunks(*arguments, **keywords)
    )
    Table.get_numbers = lambda *arguments: next(iterate_timed("conversion", itertools.starmap(numbers, [arguments])))
    Table.get_labels = lambda *arguments: next(iterate_timed("conversion", itertools.starmap(labels, [arguments])))
    start = time.process_time()
    write_table(iterate_timed("batches", score_in_batches(model, data_path)), output_path)
    writing = time.process_time() - start - seconds["batches"]
    predicting = seconds["prediction"] - seconds["conversion"]
    reading = seconds["batches"] - predicting
    print(f"{Path(data_path).name}: reading {reading:.1f} s, the model {predicting:.1f} s, writing {writing:.1f} s")


def time_ray_score():
    command = "score", get_small_model_path(), get_campaign_path("10m"), "--out", DIRECTORY / "ray.parquet", "--ray"
    measure_process("score --ray (the driver's CPU and memory)", *CHAINLIFT, *command)


def print_training_rates(data_path):
    """Time ECUP's epochs, in one process and then on a local cluster."""
    import contextlib

    import pyarrow.parquet

    import chainlift

    table = pyarrow.parquet.read_table(data_path)

    def time_epochs(epochs):
        start, model = time.perf_counter(), chainlift.ECUP(control="none", max_epochs=epochs, validation_fraction=0)
        model.fit(table.select(range(1, 13)), table.select(["click", "order"]), treatment=table["offer"])
        return time.perf_counter() - start

    for name, context in {"one process": contextlib.nullcontext, "Ray": chainlift.on_ray}.items():
        with context():
            one_epoch, three_epochs = time_epochs(1), time_epochs(3)
        epoch_seconds = (three_epochs - one_epoch) / 2
        rate, startup_seconds = len(table) / epoch_seconds, one_epoch - epoch_seconds
        print(f"ECUP, {name}: {rate:,.0f} rows a second, after {startup_seconds:.1f} s to start")


JOBS = {
    "run-tall": lambda: time_run("tall", ".csv"),
    "run-wide": lambda: time_run("wide", ".parquet"),
    "fit": time_fit,
    "x-learner": time_x_learner,
    "score": time_score,
    "rates": time_score_phases,
    "ray-score": time_ray_score,
    "ray-train": lambda: subprocess.run(build_child_command(print_training_rates, get_campaign_path("1m")), check=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--shrink", type=int, default=1)
    DIRECTORY, jobs, SHRINK = vars(parser.parse_args()).values()
    for job in jobs:
        JOBS[job]()
