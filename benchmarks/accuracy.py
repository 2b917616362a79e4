"""Compare the default model with the best of 13 baselines, by RMSE of last-stage uplift and by policy regret.

    python benchmarks/accuracy.py [SCENARIO ...] [--seeds N] [--rows N] [--exclude TEXT ...] [--cache-directory PATH]

The best baseline is selected for each scenario and metric on the test set, which favours it. A ratio is the baseline's
metric over the model's, so above 1 the model is better. Intervals are 95%: over the seeds within a scenario, and over
the scenarios for the geometric mean. Baselines need the `peers` dependency group, unless their predictions are cached.
"""

import argparse
import hashlib
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from harness import compute_margin, format_mean, predict_uplift, print_row
from scenarios import SCENARIOS
from scoring import compute_calibration_slope, compute_policy_regret, compute_rmse

BASELINES_PATH = Path(__file__).with_name("baselines.py")


def load_baseline_predictions(campaign, cache_directory, exclude):
    """Return predicted uplift by baseline. The cache key covers the data, `exclude` and baselines.py, not libraries."""
    digest = hashlib.sha256(BASELINES_PATH.read_bytes() + repr(sorted(exclude)).encode())
    for table in (campaign.train, campaign.test):
        digest.update(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    path = cache_directory / f"{digest.hexdigest()[:16]}.npz"
    if not path.exists():
        from baselines import predict_baselines

        cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".tmp.npz")
        np.savez(temporary_path, **predict_baselines(campaign, exclude))
        temporary_path.replace(path)
    with np.load(path) as archive:
        return dict(archive)


def evaluate_scenario(scenario, metrics, options, exclude):
    """Return a frame of (seeds, models) for each of `metrics`, and the calibration slopes of `options.model`."""
    scenario = replace(scenario, row_count=options.rows or scenario.row_count)
    records, slopes = [[] for _ in metrics], []
    for seed in range(options.seeds):
        campaign = scenario.simulate(seed)
        predictions = load_baseline_predictions(campaign, options.cache_directory, exclude)
        predictions[options.model] = predict_uplift(options.model, campaign, seed)
        slopes.append(compute_calibration_slope(predictions[options.model], campaign.true_uplift))
        for rows, metric in zip(records, metrics, strict=True):
            rows.append({name: metric(uplift, campaign.true_uplift) for name, uplift in predictions.items()})
    return [pd.DataFrame(rows) for rows in records], slopes


def select_best_baseline(scores, model):
    return scores.drop(columns=model).mean().idxmin()


def format_ratio(ratios):
    """Format the geometric mean and, given several ratios, its 95% interval."""
    center = np.exp(np.mean(np.log(ratios)))
    if len(ratios) == 1:
        return f"{center:.2f}"
    factor = np.exp(compute_margin(np.log(ratios)))
    return f"{center:.2f} ({center / factor:.2f} to {center * factor:.2f})"


def parse_options(description, scenarios, seed_count):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=scenarios, metavar="SCENARIO", help=", ".join(scenarios))
    parser.add_argument("--model", default="auto", help="NAME[:SETTING=VALUE ...]")
    parser.add_argument("--seeds", type=int, default=seed_count, help="the number of seeds")
    parser.add_argument("--rows", type=int, help="training rows, in place of each scenario's own number")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="TEXT", help="omit baselines with TEXT in the name")
    parser.add_argument("--cache-directory", type=Path, default=Path(__file__).parents[1] / "out" / "baselines")
    options = parser.parse_args()
    options.scenarios = options.scenarios or list(scenarios)
    return options


def main():
    options = parse_options(__doc__, SCENARIOS, seed_count=1)
    warnings.simplefilter("ignore")
    comparison_headers = "Ratio", "Best baseline"
    print_row("Scenario", "Rows", "RMSE", *comparison_headers, "Regret", *comparison_headers, "Slope", header=True)
    rmse_ratios, regret_ratios = [], []
    for name in options.scenarios:
        scenario = SCENARIOS[name]
        (rmse, regret), slopes = evaluate_scenario(
            scenario, (compute_rmse, compute_policy_regret), options, options.exclude
        )
        cells = []
        for scores, scenario_ratios, digits in ((100 * rmse, rmse_ratios, 2), (regret, regret_ratios, 3)):
            baseline = select_best_baseline(scores, options.model)
            ratios = scores[baseline] / scores[options.model]
            scenario_ratios.append(np.exp(np.log(ratios).mean()))
            cells += format_mean(scores[options.model], digits), format_ratio(ratios), baseline
        print_row(name, f"{options.rows or scenario.row_count:,}", *cells, format_mean(slopes, 2))
    print_row("Geometric mean", "", "", format_ratio(rmse_ratios), "", "", format_ratio(regret_ratios), "", "")


if __name__ == "__main__":
    main()
