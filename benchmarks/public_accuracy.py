"""Compare the default model with BCF, BART and a causal forest on public benchmarks whose true effects are known.

    python benchmarks/public_accuracy.py --data-directory DIRECTORY [--models NAME ...] [--replicates N]

DIRECTORY holds a directory for each benchmark, with a Parquet file for each replicate: features, `treatment`, `outcome`
and `true_effect`. A model is fitted on 80% of a file. The table gives, on the other 20%, the RMSE of its effects (root
PEHE), and the coverage and mean width of its 90% intervals; and the CPU seconds of fitting and predicting. Each is a
mean over the replicates, with a 95% interval. The other models need the `peers` and `bayesian-peers` dependency groups.
"""

import argparse
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from harness import create_model, format_mean, measure_cpu_time, print_row
from scoring import compute_coverage, compute_rmse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

LEVEL, DRAW_COUNT = 0.9, 500


@dataclass(frozen=True)
class Replicate:
    features: pd.DataFrame  # of all rows
    treatment: np.ndarray  # these two are of the training rows, which come first
    outcome: np.ndarray
    true_effect: np.ndarray  # of the test rows

    @classmethod
    def read(cls, path):
        table = pd.read_parquet(path).sample(frac=1, random_state=0)
        treatment, outcome, effect = (table.pop(name).to_numpy() for name in ("treatment", "outcome", "true_effect"))
        train_count = len(table) * 4 // 5
        return cls(table, treatment[:train_count], outcome[:train_count], effect[train_count:])

    def split(self, rows):
        return rows[: len(self.outcome)], rows[len(self.outcome) :]

    @property
    def is_binary(self):
        return np.isin(self.outcome, (0, 1)).all()

    @cached_property
    def matrix(self):
        return pd.get_dummies(self.features, dtype=float).to_numpy(float)

    @cached_property
    def propensity(self):
        standardized = scale(self.matrix)
        regression = LogisticRegression(C=0.1, max_iter=500).fit(self.split(standardized)[0], self.treatment)
        return regression.predict_proba(standardized)[:, 1]


def summarize_draws(effects):
    """Return the mean and the interval's bounds, from draws of shape (draws, rows)."""
    return effects.mean(axis=0), *np.quantile(effects, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)


def predict_auto(data):
    train, test = data.split(data.features)
    model = create_model("auto", 0, control=0).fit(train, data.outcome, treatment=data.treatment)
    return tuple(array[:, 0] for array in (model.predict(test), *model.predict_interval(test, LEVEL)))


def predict_bcf(data):
    from stochtree import BCFModel, OutcomeModel

    (train, test), (propensity, test_propensity) = data.split(data.matrix), data.split(data.propensity)
    probit = {"outcome_model": OutcomeModel(outcome="binary", link="probit"), "sample_sigma2_global": False}
    settings = {"random_seed": 0, "num_threads": 1} | (probit if data.is_binary else {})
    model, outcome = BCFModel(), data.outcome.astype(float)
    model.sample(train, 1.0 * data.treatment, outcome, propensity, num_mcmc=DRAW_COUNT, general_params=settings)
    options = {"terms": "y_hat", "scale": "probability" if data.is_binary else "linear"}
    by_arm = [model.predict(test, np.full(len(test), arm), test_propensity, **options) for arm in (0.0, 1.0)]
    return summarize_draws((by_arm[1] - by_arm[0]).T)


def predict_bart(data):
    """One forest on the features, the propensity and the treatment."""
    from bartz import Bart

    train, test = data.split(np.column_stack([data.matrix, data.propensity]).astype(np.float32))
    settings = {"n_burn": DRAW_COUNT, "n_save": DRAW_COUNT, "num_chains": None, "printevery": None, "pbar": False}
    inputs = np.vstack([train.T, data.treatment], dtype=np.float32)
    outcome_type = "binary" if data.is_binary else "continuous"
    model = Bart(inputs, data.outcome.astype(np.float32), outcome_type=outcome_type, seed=0, **settings)
    arms = np.repeat(np.float32([[[0]], [[1]]]), len(test), axis=2)
    by_arm = [np.asarray(model.predict(np.vstack([test.T, arm]), kind="mean_samples")) for arm in arms]
    return summarize_draws(by_arm[1] - by_arm[0])


def predict_causal_forest(data):
    from baselines import create_classifier, create_regressor
    from econml.dml import CausalForestDML

    (train, test), boosting = data.split(data.matrix), {"learning_rate": 0.05, "num_leaves": 8, "n_jobs": 1}
    nuisances = {"model_y": create_regressor(n_estimators=250, **boosting), "model_t": create_classifier(**boosting)}
    forest = CausalForestDML(**nuisances, discrete_treatment=True, min_samples_leaf=10, n_jobs=1, random_state=0)
    forest.fit(data.outcome, data.treatment, X=train)
    return forest.effect(test), *forest.effect_interval(test, alpha=1 - LEVEL)


MODELS = {"Auto": predict_auto, "BCF": predict_bcf, "BART": predict_bart, "forest": predict_causal_forest}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-directory", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--replicates", type=int, help="the number of files to use of each benchmark; by default all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_row("Benchmark", "Model", "Root PEHE", "Coverage", "Width", "Seconds", header=True)
    for directory in sorted(filter(Path.is_dir, options.data_directory.iterdir())):
        replicates = list(map(Replicate.read, sorted(directory.glob("*.parquet"))[: options.replicates]))
        for name in options.models:
            records = []
            for data in replicates:
                (effect, low, high), seconds = measure_cpu_time(MODELS[name], data)
                coverage = compute_coverage(low, high, data.true_effect)
                records.append([compute_rmse(effect, data.true_effect), coverage, np.mean(high - low), seconds])
            digits = 0 if records[0][0] > 100 else 3 if data.is_binary else 2
            print_row(directory.name, name, *map(format_mean, np.transpose(records), (digits, 2, digits, 0)))


if __name__ == "__main__":
    main()
