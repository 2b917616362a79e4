"""Check that every model, with default settings, recovers strong effects and predicts none where there is none.

    python benchmarks/every_model.py [MODEL[:SETTING=VALUE] ...] [--seeds N] [--rows N]

Each seed draws new rows and new response surfaces. Intervals are 95%, over the seeds. The exit status is 1 if any fit
exceeds a limit.
"""

import argparse
import sys

import numpy as np
from harness import fit_model, format_mean, measure_cpu_time, predict_uplift, print_row
from scenarios import SMOOTH, build_scenario
from scoring import compute_normalized_mse

from chainlift import MODELS

MAX_NORMALIZED_MSE, MAX_FALSE_UPLIFT = 0.9, 0.03


def evaluate_model(name, seed, strong_effect, null_effect):
    """Return the normalised MSE with strong effects, the mean absolute uplift with none, and the first fit's time."""
    model, seconds = measure_cpu_time(fit_model, name, strong_effect, seed)
    error = compute_normalized_mse(model.predict(strong_effect.test), strong_effect.true_uplift)
    return error, np.abs(predict_uplift(name, null_effect, seed)).mean(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--rows", type=int, default=40_000)
    options = parser.parse_args()
    strong_effect = build_scenario(options.rows, (1 / 3,) * 3, SMOOTH, (0.35, 0.4), (0.6, -0.3), 1.0, -0.6)
    null_effect = build_scenario(options.rows, (0.15, 0.85), SMOOTH, (0.3,), (0.0,), 0.0, 0.0)
    cases = [(seed, strong_effect.simulate(seed), null_effect.simulate(seed)) for seed in range(options.seeds)]
    print_row("Model", "Normalised MSE", "Max", "False uplift", "Max", "CPU seconds to fit", "Passes", header=True)
    has_failure = False
    for name in options.models:
        errors, false_uplifts, seconds = np.transpose([evaluate_model(name, *case) for case in cases])
        passes = max(errors) < MAX_NORMALIZED_MSE and max(false_uplifts) < MAX_FALSE_UPLIFT
        has_failure |= not passes
        cells = format_mean(errors, 2), f"{max(errors):.2f}", format_mean(false_uplifts, 3), f"{max(false_uplifts):.3f}"
        print_row(name, *cells, format_mean(seconds, 1), "yes" if passes else "no")
    sys.exit(has_failure)


if __name__ == "__main__":
    main()
