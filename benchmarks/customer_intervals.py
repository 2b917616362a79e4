"""The coverage and width of each customer's 90% interval for last-stage uplift, against EconML's causal forest.

    python benchmarks/customer_intervals.py [SCENARIO ...] [--seeds N] [--leaf-rows N]

Coverage is the fraction of test rows and arms whose interval holds the true uplift, and widths are means, in points.
The last two columns are the default model's diagnostics. Needs the `peers` dependency group.
"""

import argparse
import warnings

import numpy as np
from baselines import BaselineInput, fit_causal_forest
from harness import fit_model, format_mean, print_row
from scenarios import SCENARIOS
from scoring import compute_coverage

DIGITS = (2, 1, 2, 1, 2, 0)


def measure_intervals(campaign, seed, leaf_rows):
    model, data, truth = fit_model("auto", campaign, seed), BaselineInput(campaign), campaign.true_uplift
    forest_bounds = fit_causal_forest(data, leaf_rows).const_marginal_effect_interval(data.X_test, alpha=0.1)
    record = []
    for low, high in (model.predict_interval(campaign.test), np.reshape(forest_bounds, (2, *truth.shape))):
        record += compute_coverage(low, high, truth), 100 * np.mean(high - low)
    return [*record, model.diagnostics_["high_r_hat_fraction"], model.diagnostics_["effective_sample_size"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS)
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds")
    parser.add_argument("--leaf-rows", type=int, default=200, help="the forest's minimum; EconML's default is 5")
    options, means = parser.parse_args(), []
    warnings.simplefilter("ignore")
    headers = "Coverage", "Width", "Forest's coverage", "Forest's width", "R-hat above 1.1", "Effective draws"
    print_row("Scenario", *headers, header=True)
    for name in options.scenarios or SCENARIOS:
        seeds = range(options.seeds)
        records = [measure_intervals(SCENARIOS[name].simulate(seed), seed, options.leaf_rows) for seed in seeds]
        means.append(np.mean(records, axis=0))
        print_row(name, *map(format_mean, np.transpose(records), DIGITS))
    print_row("Mean, with its 95% interval over scenarios", *map(format_mean, np.transpose(means), DIGITS))


if __name__ == "__main__":
    main()
