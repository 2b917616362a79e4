"""Compare the default model with the baselines on real experiments, whose true effects are unknown.

    python benchmarks/real_accuracy.py [FILE ...] [--data-directory PATH] [--exclude TEXT ...]

The files are read from --data-directory, or else from the directory that CHAINLIFT_DATA names. All models are fitted on
the same half of the units, and evaluated on the other half against one array of AIPW scores of the last stage:

- loss: the MSE between predicted uplift and the scores, minus that of the average effect, times a million;
- value: extra outcomes per thousand rows, when the 30% of rows with the largest predicted uplift get their best arm.

Differences from Auto are paired, with 95% intervals. Needs the `peers` dependency group.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import predict_baselines
from campaigns import Campaign, get_arm_names
from harness import print_row

import chainlift
from chainlift.config.options import Roles
from chainlift.parallel.context import LOCAL_CONTEXT
from chainlift.workflows.preparation import parse_config, prepare_analysis

TREATED_FRACTION = 0.3
EXPERIMENTS = {
    "hillstrom.csv": {"treatment": "segment", "control": "No E-Mail", "funnel": "visit,conversion", "drop": "spend"},
    "social_pressure.csv.gz": {
        "treatment": "treatment",
        "control": "Control",
        "funnel": "voted",
        "cluster": "hh_id",
        "strata": "cluster",
    },
    "loan_offers.csv.gz": {
        "treatment": "offer4",
        "bands": [6, 8],
        "control": "6 to 8",
        "funnel": "applied,tookup",
        "strata": "risk,wave",
        "features": "risk,wave,grossincome,dependants,dormancy,itcscore,appscore,lastterm,lastamount,trcount,"
        "married,female,edhi,age,province,rural",
    },
}


def convert_to_frame(dataset):
    """Return the encoded features, with category codes as strings, and the arm and last stage."""
    table = pd.DataFrame(dataset.load_features()).add_prefix("x")
    table = table.astype(dict.fromkeys(table.columns[dataset.numeric_count :], str))
    return table.assign(arm=np.array(get_arm_names(dataset.arm_count))[dataset.arm], conversion=dataset.reached[:, -1])


def predict_all_models(train, test, exclude):
    """Return last-stage uplift on `test` by model name."""
    frames = convert_to_frame(train), convert_to_frame(test)
    arm_fractions = tuple(np.bincount(train.arm) / len(train))
    is_confounded = np.ptp(train.propensity[train.arm == 0]) > 0.2
    campaign = Campaign(*frames, list(frames[0].filter(regex="^x")), ["conversion"], arm_fractions, is_confounded)
    funnel = chainlift.Auto().learn(train, 0, LOCAL_CONTEXT).predict(test.load_features())[:, :, -1]
    return {"auto": funnel[:, 1:] - funnel[:, :1]} | predict_baselines(campaign, exclude)


def compute_loss_and_value(uplift, effect_scores, support):
    """Return two arrays with one entry for each row. Only arms in a row's `support` count."""
    loss = ((uplift - effect_scores) ** 2 * support).mean(axis=1)
    uplift = np.where(support, uplift + np.random.default_rng(0).normal(scale=1e-12, size=uplift.shape), -np.inf)
    gain = uplift.max(axis=1)
    is_treated = (gain > np.quantile(gain, 1 - TREATED_FRACTION)) & (gain > 0)
    return 1e6 * loss, 1e3 * is_treated * effect_scores[np.arange(len(uplift)), uplift.argmax(axis=1)]


def compare_models(path, exclude):
    analysis = prepare_analysis(path, parse_config(EXPERIMENTS[path.name], Roles))
    train, test = analysis.dataset.split(0.5, np.random.default_rng(0))
    scores = analysis.scores.funnel[test.rows, :, -1]
    support, sample = analysis.support[test.rows, 1:], analysis.sample[test.rows]
    losses, values = {}, {}
    for name, uplift in predict_all_models(train, test, exclude).items():
        losses[name], values[name] = compute_loss_and_value(uplift, scores[:, 1:] - scores[:, :1], support)

    def format_estimate(row_values, digits):
        estimate = sample.mean(row_values)
        return f"{estimate.value:+.{digits}f} ± {estimate.high - estimate.value:.{digits}f}"

    print(f"\n{path.name}: {len(train):,} training rows, {len(test):,} test rows\n")
    print_row("Model", "Loss", "Minus Auto's", "Value", "Minus Auto's", header=True)
    for name in sorted(losses, key=lambda name: sample.mean(losses[name]).value):
        cells = (format_estimate(losses[name] - losses[reference], 1) for reference in ("average effect", "auto"))
        print_row(name, *cells, format_estimate(values[name], 2), format_estimate(values[name] - values["auto"], 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", choices=EXPERIMENTS)
    parser.add_argument("--data-directory", type=Path, default=os.environ.get("CHAINLIFT_DATA") or None)
    parser.add_argument("--exclude", nargs="+", default=[], metavar="TEXT", help="omit baselines with TEXT in the name")
    options = parser.parse_args()
    if options.data_directory is None:
        parser.error("Pass --data-directory, or set CHAINLIFT_DATA, to the directory that holds the experiments.")
    warnings.simplefilter("ignore")
    for file_name in options.files or EXPERIMENTS:
        compare_models(options.data_directory / file_name, options.exclude)


if __name__ == "__main__":
    main()
