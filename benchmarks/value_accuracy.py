"""The error of uplift in an amount, and the coverage of the default model's 90% interval for each customer.

    python benchmarks/value_accuracy.py [SCENARIO ...] [--models NAME ...] [--seeds N]

The error is the MSE over the variance of true uplift, so that the true average effect scores 1; where there is no
effect, it is the RMSE. Intervals are 95%, over the seeds.
"""

import argparse
import warnings

import numpy as np
from harness import create_model, format_mean, print_row
from scoring import compute_coverage, compute_normalized_mse, compute_rmse
from value_scenarios import VALUE_SCENARIOS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=VALUE_SCENARIOS)
    parser.add_argument("--models", nargs="+", default=["auto", "t-learner", "x-learner"])
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_row("Scenario", "Rows", *options.models, "Coverage", header=True)
    for name in options.scenarios or VALUE_SCENARIOS:
        errors, coverages = {model: [] for model in options.models}, []
        for seed in range(options.seeds):
            experiment = VALUE_SCENARIOS[name].simulate(seed)
            test, truth = experiment.test_features, experiment.true_uplift
            for specification, values in errors.items():
                model = experiment.fit_model(create_model(specification, seed, control=0))
                uplift = np.diff(model.predict_value(test))
                values.append((compute_normalized_mse if np.ptp(truth) else compute_rmse)(uplift, truth))
                if getattr(model, "diagnostics_", None):
                    coverages.append(compute_coverage(*model.predict_interval(test, stage="value"), truth))
        cells = [format_mean(values, 2) for values in (*errors.values(), coverages) if values]
        print_row(name, f"{len(experiment.value):,}", *cells)


if __name__ == "__main__":
    main()
