"""The ECUP paper's Tables 3 and 4: its baselines and ablations, by AUUC and Qini in CausalML's convention.

    python benchmarks/paper_protocol.py hillstrom|criteo|mt-lift [--path FILE_OR_DIRECTORY] [--rows N] [--seeds N]
    python benchmarks/paper_protocol.py SCENARIO ... [--rows N] [--seeds N]

Each arm is evaluated against control on test rows, and the arms are averaged: over all rows by uplift in the last
stage, and among clickers by uplift in its rate given a click. A seed draws a new 70/30 split (MT-LIFT has its own), or
a new campaign from scenarios.py, whose true effects also give each model's error. Intervals are 95%, over all the runs.
Every model has its default settings, where the paper tuned its own.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from campaigns import Campaign
from harness import create_model, format_mean, measure_cpu_time, print_row
from scenarios import SCENARIOS
from scoring import compute_normalized_mse, compute_policy_regret

import chainlift
from chainlift.metrics import auuc, qini

LOADERS = {"hillstrom": chainlift.load_hillstrom, "criteo": chainlift.load_criteo, "mt-lift": chainlift.load_mt_lift}
BASELINES = ("causal-forest", "cevae", "cfrnet", "tarnet", "dragonnet", "descn", "anu", "efin")
# By label: the model's specification, and whether it is fitted on clickers only.
CANDIDATES = {
    "ecup": ("ecup", False),
    "ecup without TENet": ("ecup:enhancer=none", False),
    "ecup with attention": ("ecup:enhancer=attention", False),
    "ecup without TAEGate": ("ecup:task_gate=false", False),
    "ecup without ECENet": ("ecup:task_gate=false:entire_chain=false", False),
    "the same, on clickers alone": ("ecup:task_gate=false", True),
    "T-learner network on clickers": ("t-learner:base=network", True),
    **{name: (name, False) for name in BASELINES},
}
TEST_FRACTION = 0.3


@dataclass(frozen=True)
class Split:
    train: pd.DataFrame
    test: pd.DataFrame
    roles: dict
    seed: int
    simulation: Campaign | None = None


def generate_splits(name, options):
    if name in LOADERS:
        data = LOADERS[name](options.path, rows=options.rows)
        table = data.table.to_pandas()
        for seed in range(options.seeds):
            is_test = np.random.default_rng(seed).random(len(table)) < TEST_FRACTION
            frames = (table[~is_test], table[is_test]) if data.test is None else (table, data.test.to_pandas())
            yield Split(*frames, data.roles, seed)
        return
    for seed in range(options.seeds):
        campaign = replace(SCENARIOS[name], row_count=options.rows or SCENARIOS[name].row_count).simulate(seed)
        roles = {"treatment": "arm", "control": "control", "funnel": campaign.stages, "features": campaign.features}
        yield Split(campaign.train, campaign.test, roles, seed, campaign)


def fit_candidate(specification, clickers_only, split):
    train, stages = split.train, split.roles["funnel"]
    if clickers_only:
        train, stages = train[train[stages[0]] == 1], stages[1:]
    model = create_model(specification, split.seed, split.roles["control"])
    return model.fit(train[split.roles["features"]], train[stages], treatment=train[split.roles["treatment"]])


def compute_ranking_metrics(split, arms, overall, given_click):
    """Return AUUC and Qini over all rows and among clickers, from two last-stage predictions (test rows, arms)."""
    test, (first_stage, *_, last_stage) = split.test, split.roles["funnel"]
    treatment, outcome = test[split.roles["treatment"]].to_numpy(), test[last_stage].to_numpy()
    arm_metrics, is_clicker = defaultdict(list), test[first_stage].to_numpy() == 1
    for suffix, subset, probability in (("", True, overall), (", clickers", is_clicker, given_click)):
        for index, arm in enumerate(arms[1:], 1):
            rows = subset & ((treatment == arm) | (treatment == arms[0]))
            uplift, is_treated = probability[rows, index] - probability[rows, 0], treatment[rows] == arm
            for name, metric in (("AUUC", auuc), ("Qini", qini)):
                arm_metrics[name + suffix].append(metric(outcome[rows], uplift, is_treated, convention="causalml"))
    return {name: np.mean(values) for name, values in arm_metrics.items()}


def evaluate_candidates(split, candidates):
    """Yield each candidate's label and metrics. One fitted on clickers only has the same scores for both tasks."""
    for label, (specification, clickers_only) in candidates.items():
        model, seconds = measure_cpu_time(fit_candidate, specification, clickers_only, split)
        funnel = model.predict_funnel(split.test)
        conversion = funnel[:, :, -1]
        given_click = conversion if clickers_only else conversion / funnel[:, :, 0]
        metrics = compute_ranking_metrics(split, model.arms_, conversion, given_click)
        if split.simulation:
            uplifts = conversion[:, 1:] - conversion[:, :1], split.simulation.true_uplift
            metrics["Regret"] = compute_policy_regret(*uplifts)
            if not clickers_only:  # uplift given a click is on another scale, so only its ranking is comparable
                metrics["Error"] = compute_normalized_mse(*uplifts)
        yield label, metrics | {"CPU seconds": seconds}
    if split.simulation:
        click, *_, conversion = np.moveaxis(split.simulation.true_funnel, 2, 0)
        yield "oracle", compute_ranking_metrics(split, model.arms_, conversion, conversion / click)


def print_table(results):
    """Differences from ECUP are paired by run."""
    ecup = results["ecup"]
    for metrics in list(results.values())[1:]:
        for name in {"AUUC", "Error"} & set(metrics):
            metrics[f"{name} minus ECUP's"] = np.subtract(metrics[name], ecup[name])
    columns = ["AUUC", "AUUC minus ECUP's", "Qini", "AUUC, clickers", "Qini, clickers"]
    columns += ["Error", "Error minus ECUP's", "Regret"] * ("Error" in ecup) + ["CPU seconds"]
    print_row("Model", *columns, header=True)
    for label, metrics in results.items():
        cells = (format_mean(metrics[name], 1 if "CPU" in name else 2) if name in metrics else "" for name in columns)
        print_row(label, *cells)


def main():
    # CausalML's curves take no propensities, so they need a randomised scenario.
    randomized = [name for name, scenario in SCENARIOS.items() if not scenario.confounding]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", choices=[*LOADERS, *randomized])
    parser.add_argument("--path", help="a copy of the public data, in place of a download")
    parser.add_argument("--rows", type=int, help="the sample size of public data, or a scenario's training rows")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds")
    parser.add_argument("--also", nargs="+", default=[], metavar="MODEL", help="models that the paper does not have")
    options = parser.parse_args()
    if "mt-lift" in options.datasets and not options.path:
        parser.error("MT-LIFT cannot be downloaded. Pass its directory as --path.")
    warnings.simplefilter("ignore", chainlift.DataWarning)
    candidates = CANDIDATES | {specification: (specification, False) for specification in options.also}
    results = defaultdict(lambda: defaultdict(list))
    for dataset in options.datasets:
        for split in generate_splits(dataset, options):
            for label, metrics in evaluate_candidates(split, candidates):
                values = (f"{value:.3f}" for value in metrics.values())
                print(dataset, split.seed, label, *values, sep="\t", file=sys.stderr)
                for name, value in metrics.items():
                    results[label][name].append(value)
    print_table(results)


if __name__ == "__main__":
    main()
