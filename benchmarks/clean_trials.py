"""How often the design step interferes with a clean randomised trial, and how wide its intervals are.

    OMP_NUM_THREADS=1 python benchmarks/clean_trials.py [--repeats 2000] [--save FILE] [--against FILE]

Trials vary in size, arms, split and rate, and have strongly prognostic numbers, categories and dates. `--save` writes
each interval's width, and `--against` compares with widths that another version saved.
"""

import argparse
import json
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import chainlift


def create_trial(seed):
    rng = np.random.default_rng([seed, 17])
    row_count, arm_count = int(rng.choice([1_000, 3_000, 8_000])), int(rng.choice([2, 2, 3, 4]))
    day, tenure, score = (
        rng.integers(28, size=row_count),
        rng.integers(1_500, size=row_count),
        rng.normal(size=row_count),
    )
    city, visits = (40 * rng.random(row_count) ** 2).astype(int), rng.poisson(np.exp(0.5 + 0.5 * score))
    fractions = np.r_[rng.choice([1, 1, 0.4]), np.ones(arm_count - 1)]
    arm = rng.choice(arm_count, row_count, p=fractions / fractions.sum())
    log_odds = rng.uniform(-2.5, -0.5) + 1.2 * score + day / 28 - tenure / 1_000 + 0.4 * np.sin(city) + 0.25 * (arm > 0)
    order = rng.random(row_count) < expit(log_odds)
    sent_on = pd.Timestamp("2026-05-04") + pd.to_timedelta(day, "D")
    return pd.DataFrame(
        {
            "sent_on": sent_on,
            "joined": pd.Timestamp("2026-05-01") - pd.to_timedelta(tenure, "D"),
            "score": score.round(3),
            "visits": visits,
            "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(18, 80, row_count)),
            "city": [f"city{index}" for index in city],
            "arm": arm,
            "order": order,
            "spend": order * rng.lognormal(3.5 + 0.2 * score, 0.7).round(2),
        }
    )


def audit_trial(seed):
    """Return the kinds of finding, and the width of each effect's interval."""
    roles = {"treatment": "arm", "control": 0, "funnel": "order", "value": "spend"}
    audit = chainlift.audit(create_trial(seed), **roles, time="sent_on" if seed % 2 else None)
    return {finding.kind for finding in audit.findings}, [row.effect.high - row.effect.low for row in audit.effects]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        kinds, widths = zip(*pool.map(audit_trial, range(options.repeats), chunksize=20), strict=True)
    counts = Counter(kind for trial_kinds in kinds for kind in trial_kinds)
    print(f"Stopped: {counts.pop('unresolved', 0)} of {options.repeats}. Trials with each finding: {dict(counts)}")
    if options.save:
        options.save.write_text(json.dumps(widths))
    if options.against:
        pairs = zip(widths, json.loads(options.against.read_text()), strict=False)
        ratios = np.array([np.mean(np.divide(new, old)) for new, old in pairs])
        print(f"Width ratio: {ratios.mean():.4f} ± {1.96 * ratios.std() / np.sqrt(len(ratios)):.4f}")
