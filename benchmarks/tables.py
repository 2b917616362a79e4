"""Time reading CSV files with type inference, and writing them, beside pandas and DuckDB.

    python benchmarks/tables.py [REPEATS]

Each read is timed in a new process, after its imports, since memory that is used for the first time is slower.
"""

import multiprocessing
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from chainlift.io.reading import read_table
from chainlift.io.writing import write_table

CITIES = ["Leeds", "Lyon", "Porto", "Graz"]
FREE_TEXT = ("email", "note")  # which every reader leaves as it is


def generate_narrow(rng, rows=1_000_000):
    columns = {f"amount{i}": rng.lognormal(3, 1, rows).round(4) for i in range(10)}
    columns |= {f"count{i}": rng.poisson(3, rows) for i in range(5)}
    columns |= {f"city{i}": rng.choice(CITIES, rows) for i in range(3)}
    columns["sparse"] = pa.array(rng.normal(size=rows).round(2), mask=rng.random(rows) < 0.2)
    return columns | {"joined": rng.integers(19_000, 20_000, rows).astype("datetime64[D]")}


def generate_wide(rng, rows=200_000):
    return {f"amount{i}": rng.normal(size=rows).round(4) for i in range(100)}


def generate_text(rng, rows=500_000):
    words = np.array([f"word{index}" for index in range(500)], dtype=object)
    return {
        "email": [f"user{index}@example.com" for index in range(rows)],
        "note": rng.choice(words, rows) + ", " + rng.choice(words, rows) + ' "' + rng.choice(words, rows) + '"',
        "street": rng.choice([f"Rue de l'Été {index}" for index in range(20_000)], rows),
        "city": rng.choice(CITIES, rows),
        "balance": [f"€{amount:,.2f}" for amount in rng.lognormal(7, 1, rows)],
        "joined": rng.choice([f"{day}/{month}/2026" for day in range(1, 29) for month in range(1, 13)], rows),
        "opted_in": rng.choice(["Yes", "No", "n/a"], rows),
        "visits": rng.poisson(3, rows),
    }


def read_with_chainlift(path):
    def convert_column(table, name):
        if table.get_type(name) != "category":
            return table.get_numbers(name)
        return table.get_array(name) if name in FREE_TEXT else table.get_labels(name)

    table = read_table(path)
    return list(table.map_columns(convert_column, table.names))


def read_with_pandas_types(path):
    """Read with the types that chainlift has to infer."""
    if path.stem == "wide":
        return pd.read_csv(path)
    options = {
        "dtype": dict.fromkeys(["city0", "city1", "city2", "city", "street"], "category") | {"opted_in": "boolean"},
        "parse_dates": ["joined"],
        "date_format": "%d/%m/%Y" if path.stem == "text" else "ISO8601",
    }
    if path.stem == "narrow":
        return pd.read_csv(path, **options)
    frame = pd.read_csv(path, **options, true_values=["Yes"], false_values=["No"])
    return frame.assign(balance=frame.balance.str.lstrip("€").str.replace(",", "").astype(float))


GENERATORS = {"narrow": generate_narrow, "wide": generate_wide, "text": generate_text}
READERS = {
    "chainlift": read_with_chainlift,
    "pandas, to the same types": read_with_pandas_types,
    "pandas, defaults": pd.read_csv,
    "DuckDB, defaults": lambda path: duckdb.read_csv(str(path)).to_arrow_table(),
}


def format_timings(seconds):
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def time_reader(reader, path):
    return timeit.timeit(partial(READERS[reader], path), number=1)


def main(repeats):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["pandas", "chainlift.io.reading"])
    print(f"| Job | {' | '.join(READERS)} |\n{'|---' * (len(READERS) + 1)}|")
    with tempfile.TemporaryDirectory() as directory, processes.Pool(1, maxtasksperchild=1) as pool:
        for name, generate in GENERATORS.items():
            table, path = pa.table(generate(np.random.default_rng(0))), Path(directory, f"{name}.csv")
            writers = partial(duckdb.from_arrow(table).write_csv, str(path)), partial(write_table, table, path)
            duckdb_time, chainlift_time = (
                format_timings(timeit.repeat(writer, number=1, repeat=repeats)) for writer in writers
            )
            reads = [[pool.apply(time_reader, (reader, path)) for reader in READERS] for _ in range(repeats)]
            print(f"| Read {path.stem} | {' | '.join(map(format_timings, zip(*reads, strict=True)))} |")
            print(f"| Write {path.stem} | {chainlift_time} | | | {duckdb_time} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
