"""Time `allocate` against `numpy.argsort` of the same gains, and report each plan's optimality gap.

Run as `python benchmarks/allocate_speed.py [large | wide | small]`; all three by default.
"""

import sys
import time
from functools import partial

import numpy as np

from chainlift import allocate
from chainlift.decide.frontier import sweep


def print_timing(label, function, repeats=3):
    milliseconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        milliseconds.append(1000 * (time.perf_counter() - start))
    optimality_gap = f"gap {1 - result.gain / result.bound:.0e}" if hasattr(result, "bound") else ""
    low, median, high = np.percentile(milliseconds, [0, 50, 100])
    print(f"  {label:44}{median:8.1f} ms ({low:.1f} to {high:.1f})  {optimality_gap}", flush=True)


def simulate_problem(row_count, arm_count):
    """Costlier arms gain more on average. The budget is a fifth of the mean arm's cost for every row."""
    print(f"{row_count:,} rows, {arm_count} offers")
    rng = np.random.default_rng(0)
    arm_cost = np.linspace(1, 4, arm_count)
    gain = rng.normal(0.5, 1, (row_count, arm_count)) * np.sqrt(arm_cost)
    return gain, arm_cost, arm_cost * rng.lognormal(0, 0.5, (row_count, arm_count)), 0.2 * row_count * arm_cost.mean()


def time_large_problem():
    gain, arm_cost, row_cost, budget = simulate_problem(10_000_000, 4)
    print_timing("argsort, all gains as one list", partial(np.argsort, gain, axis=None), 1)
    print_timing("argsort, one offer's gains alone", partial(np.argsort, gain[:, 0].copy()))
    print_timing("argsort, within each row (its default)", partial(np.argsort, gain))
    print_timing("allocate, a cost per offer", partial(allocate, gain, arm_cost, budget))
    print_timing("allocate, a cost per row", partial(allocate, gain, row_cost, budget))
    gain[:] = np.sqrt(arm_cost)
    print_timing("allocate, every row tied", partial(allocate, gain, arm_cost, budget), 1)


def time_wide_problem():
    gain, arm_cost, row_cost, budget = simulate_problem(1_000_000, 20)
    caps = np.linspace(0.002, 0.03, 20) * len(gain)
    min_roi = 1.1 * allocate(gain, row_cost, budget, caps=caps).gain / budget
    print_timing("allocate, a cost per row", partial(allocate, gain, row_cost, budget))
    print_timing("and a cap on each offer", partial(allocate, gain, row_cost, budget, caps=caps))
    print_timing("and a floor on ROI", partial(allocate, gain, row_cost, budget, caps=caps, min_roi=min_roi))
    gain[:] = np.sqrt(arm_cost)
    print_timing("budget and caps, every row tied", partial(allocate, gain, arm_cost, budget, caps=caps), 1)


def time_small_problem():
    gain, _, row_cost, budget = simulate_problem(1000, 2)
    budgets = np.linspace(0, 2 * budget, 25)
    print_timing("allocate", partial(allocate, gain, row_cost, budget), 9)
    print_timing("allocate, exact=False", partial(allocate, gain, row_cost, budget, exact=False), 99)
    print_timing("sweep of 25 budgets", lambda: list(sweep(gain, row_cost, budgets)), 99)
    print_timing("sweep of 25 budgets, with caps", lambda: list(sweep(gain, row_cost, budgets, caps=[100, 100])))


if __name__ == "__main__":
    benchmarks = {"large": time_large_problem, "wide": time_wide_problem, "small": time_small_problem}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
