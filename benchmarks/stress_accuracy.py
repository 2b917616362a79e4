"""Compare the default model's RMSE of last-stage uplift, in points, with the best baseline's on the stress scenarios.

    python benchmarks/stress_accuracy.py [SCENARIO ...] [--seeds N] [--rows N] [--exclude TEXT ...]

The best baseline is selected for each scenario on the test set. Intervals are 95%, over the seeds.
"""

import warnings

import numpy as np
from accuracy import evaluate_scenario, parse_options, select_best_baseline
from harness import format_mean, print_row
from scoring import compute_rmse
from stress_scenarios import STRESS_SCENARIOS

# These take minutes on 3,000 one-hot columns, which leaves four baselines.
SLOW_BASELINES = {"high-cardinality": ["default", "regularised S", "regularised T", "regularised R", "forest"]}


def main():
    options = parse_options(__doc__, STRESS_SCENARIOS, seed_count=3)
    warnings.simplefilter("ignore")
    print_row("Scenario", "Rows", "RMSE", "Best baseline's", "Difference", "Best baseline", "Slope", header=True)
    for name in options.scenarios:
        scenario, exclude = STRESS_SCENARIOS[name], options.exclude + SLOW_BASELINES.get(name, [])
        (rmse,), slopes = evaluate_scenario(scenario, [compute_rmse], options, exclude)
        baseline = select_best_baseline(rmse, options.model)
        model_rmse, baseline_rmse = 100 * rmse[options.model], 100 * rmse[baseline]
        digits = 3 if model_rmse.mean() < 0.1 else 2
        cells = (format_mean(values, digits) for values in (model_rmse, baseline_rmse, model_rmse - baseline_rmse))
        slope = "" if np.isnan(slopes).any() else format_mean(slopes, 2)
        print_row(name, f"{options.rows or scenario.row_count:,}", *cells, baseline, slope)


if __name__ == "__main__":
    main()
