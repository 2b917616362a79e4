"""Time Qini with a 95% interval in chainlift and in CausalML, on the same rows. Needs the `peers` dependency group."""

import argparse
import time

import numpy as np
import pandas as pd
from causalml.metrics import qini_score

from chainlift import metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    row_count = parser.parse_args().rows

    rng = np.random.default_rng(0)
    score, treated = rng.random(row_count), rng.integers(0, 2, row_count)
    y = (rng.random(row_count) < 0.1 + 0.1 * score * treated).astype(int)
    table = pd.DataFrame({"y": y, "w": treated, "score": score})

    # One cold call each, from the table, so that input validation is timed too.
    start = time.perf_counter()
    estimate = metrics.Trial(table["y"], table["w"]).qini(table["score"])
    seconds = time.perf_counter() - start
    print(f"{row_count:,} rows\nchainlift {seconds:8.3f} s   {estimate}", flush=True)

    start = time.perf_counter()
    baseline_estimate = qini_score(table, return_ci=True, random_state=0)
    baseline_seconds = time.perf_counter() - start
    print(f"CausalML  {baseline_seconds:8.3f} s   in its own units:\n{baseline_estimate}")
    print(f"chainlift is {baseline_seconds / seconds:.0f}x as fast")


if __name__ == "__main__":
    main()
