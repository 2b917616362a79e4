"""Compare the time and error of the tree models with CausalML's and EconML's. Needs the `peers` dependency group.

    python benchmarks/tree_speed.py SCENARIO [--rows N] [--seeds N] [--models NAME ...] [--oracle]

chainlift's time is its whole fit and predict from the raw table, validation and encoding included, for every stage. The
baseline gets a one-hot matrix, and fits the last stage alone. CausalML has chainlift's tree parameters and its other
defaults. It has no early stopping, so it grows chainlift's maximum number of trees. With --oracle it gets the true
propensities, and the number of trees that chainlift's early stopping kept. Times are CPU seconds with every library
limited to one thread. Intervals are 95%, over the seeds.
"""

import argparse
import os
import warnings
from collections import defaultdict
from dataclasses import replace

os.environ.update(OMP_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")

import numpy as np
from baselines import BaselineInput, create_classifier, create_regressor, predict_causal_forest
from causalml.inference import meta
from harness import fit_model, format_mean, measure_cpu_time, predict_uplift, print_row
from joblib import parallel_config
from scenarios import SCENARIOS
from scoring import compute_normalized_mse

from chainlift import MODELS

MODEL_NAMES = ["s-learner", "t-learner", "x-learner", "dr-learner", "r-learner", "causal-forest"]
COMMON_PARAMETERS = {"min_child_samples": 40, "min_child_weight": 5, "max_bin": 63, "subsample_for_bin": 20_000}
OUTCOME_PARAMETERS = COMMON_PARAMETERS | {"learning_rate": 0.25, "num_leaves": 16, "reg_lambda": 50}
EFFECT_PARAMETERS = COMMON_PARAMETERS | {
    "learning_rate": 0.2,
    "num_leaves": 8,
    "reg_lambda": 1500,
    "colsample_bytree": 0.7,
}


def predict_baseline(name, data, tree_count, has_true_propensity):
    """Without `has_true_propensity`, CausalML estimates propensities, as it does by default."""
    if name == "causal-forest":
        return predict_causal_forest(data)
    classifier = create_classifier(n_estimators=tree_count, **OUTCOME_PARAMETERS)
    regressor = create_regressor(n_estimators=tree_count, **OUTCOME_PARAMETERS)
    effect = create_regressor(n_estimators=MODELS["r-learner"].max_trees, **EFFECT_PARAMETERS)
    control = {"control_name": "control"}
    learner = {
        "s-learner": meta.BaseSClassifier(classifier, **control),
        "t-learner": meta.BaseTClassifier(classifier, **control),
        "x-learner": meta.BaseXClassifier(outcome_learner=classifier, effect_learner=effect, **control),
        "dr-learner": meta.BaseDRRegressor(regressor, treatment_effect_learner=effect, **control),
        "r-learner": meta.BaseRRegressor(outcome_learner=regressor, effect_learner=effect, random_state=0, **control),
    }[name]
    propensity, test_propensity = (
        data.predict_propensity(X) if has_true_propensity else None for X in (data.X, data.X_test)
    )
    seed = {"seed": 0} if name == "dr-learner" else {}
    with parallel_config(backend="sequential"):  # the CPU time of worker processes would not be counted
        learner.fit(X=data.X, treatment=data.treatment, y=data.y, p=propensity, **seed)
        return learner.predict(data.X_test, p=test_propensity)


def compare_models(campaign, seed, options):
    """Yield each model's name, and (normalised MSE, seconds) for chainlift and then for the baseline."""
    data, tree_count = BaselineInput(campaign), MODELS["s-learner"].max_trees
    s_learner = fit_model("s-learner", campaign, seed)  # also the warm-up
    if options.oracle:
        tree_count = round(np.mean([stage.children[1].booster.num_trees() for stage in s_learner.fitted.funnel.stages]))
    for name in options.models:
        runs = (
            measure_cpu_time(predict_uplift, name, campaign, seed),
            measure_cpu_time(predict_baseline, name, data, tree_count, options.oracle),
        )
        yield name, [(compute_normalized_mse(uplift, campaign.true_uplift), seconds) for uplift, seconds in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=[name for name, scenario in SCENARIOS.items() if not scenario.confounding])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES, default=MODEL_NAMES)
    parser.add_argument("--oracle", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    scenario, results = SCENARIOS[options.scenario], defaultdict(list)
    scenario = replace(scenario, row_count=options.rows or scenario.row_count)
    for seed in range(options.seeds):
        for name, measurements in compare_models(scenario.simulate(seed), seed, options):
            results[name].append(measurements)
    print_row("Model", "Speedup", "Normalised MSE", "Minus baseline's", "Seconds", "Baseline's seconds", header=True)
    for name, runs in results.items():
        (error, seconds), (baseline_error, baseline_seconds) = np.transpose(runs, (1, 2, 0))
        cells = (
            format_mean(baseline_seconds / seconds, 1),
            f"{error.mean():.2f}",
            format_mean(error - baseline_error, 2),
        )
        print_row(name, *cells, f"{seconds.mean():.2f}", f"{baseline_seconds.mean():.2f}")


if __name__ == "__main__":
    main()
