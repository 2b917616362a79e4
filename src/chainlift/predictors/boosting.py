"""Fast, regularised LightGBM fits, for nuisance models and base learners."""

from typing import TYPE_CHECKING, Any

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.parallel.threads import get_thread_count
from chainlift.predictors.base import Predictor
from chainlift.predictors.composites import ConstantPredictor
from chainlift.predictors.trees import TreePredictor

if TYPE_CHECKING:
    import lightgbm as lgb

MAX_BOOSTING_ROWS = 150_000  # nuisance models only reduce variance, and more rows would reduce it little further
_MIN_LEAVES = 5  # that the rows must be able to fill
_DEFAULT_PARAMETERS: dict[str, Any] = {
    "learning_rate": 0.15,
    "num_leaves": 12,
    "min_data_in_leaf": 40,
    "min_sum_hessian_in_leaf": 5,
    "lambda_l2": 20,
    "cat_smooth": 50,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def fit_booster(
    dataset: Dataset,
    arm: np.ndarray | None,
    target: np.ndarray,
    rng: np.random.Generator,
    init_score: np.ndarray | None = None,
    *,
    max_trees: int = 120,
    is_arm_categorical: bool = False,
    **parameters: Any,
) -> "lgb.Booster | None":
    """Boost from `init_score`, stopping early on a fifth of the units. Return None if the data is insufficient.

    `arm`, if given, is the last feature, and is treated as numeric by default.
    """
    import lightgbm as lgb  # loaded only by commands that fit trees

    is_validation = dataset.assign_folds(5, rng) == 0
    has_both_splits = is_validation.any() and not is_validation.all()
    min_rows = _MIN_LEAVES * (_DEFAULT_PARAMETERS | parameters)["min_data_in_leaf"]
    if len(dataset) < min_rows or not has_both_splits or np.ptp(target[~is_validation]) == 0:
        return None
    categorical = list(range(dataset.numeric_count, dataset.store.shape[1] + is_arm_categorical))
    weight = dataset.weight / dataset.weight.mean()

    def build_subset(mask: np.ndarray) -> lgb.Dataset:
        features, label = dataset[mask].load_features(None if arm is None else arm[mask]), target[mask]
        scores = None if init_score is None else init_score[mask]
        return lgb.Dataset(features, label, weight=weight[mask], init_score=scores, categorical_feature=categorical)

    parameters, callback = _resolve_parameters(dataset, rng, parameters), lgb.early_stopping(5, verbose=False)
    training, validation = build_subset(~is_validation), build_subset(is_validation)
    return lgb.train(parameters, training, max_trees, valid_sets=[validation], callbacks=[callback])


def fit_forest(
    dataset: Dataset, target: np.ndarray, tree_count: int, rng: np.random.Generator, **parameters: Any
) -> "lgb.Booster":
    """Regress `target` on the features of every row, ignoring the arm, without early stopping."""
    import lightgbm as lgb

    weight = dataset.weight / dataset.weight.mean()
    categorical = list(range(dataset.numeric_count, dataset.store.shape[1]))
    training = lgb.Dataset(dataset.load_features(arm=0), target, weight=weight, categorical_feature=categorical)
    return lgb.train(_resolve_parameters(dataset, rng, parameters), training, tree_count)


def _resolve_parameters(dataset: Dataset, rng: np.random.Generator, overrides: dict[str, Any]) -> dict[str, Any]:
    is_small = len(dataset) * (dataset.store.shape[1] + 1) < 100_000  # so threads cost more than they save
    parameters = {"seed": int(rng.integers(2**31)), "num_threads": 1 if is_small else get_thread_count()}
    # LightGBM copies and sorts this sample to choose its bins. A tenth still includes any level that could fill a leaf.
    parameters["bin_construct_sample_cnt"] = int(np.clip(len(dataset) // 10, 4_000, 20_000))
    return _DEFAULT_PARAMETERS | parameters | overrides


def fit_by_arm(
    dataset: Dataset, target: np.ndarray, objective: str, rng: np.random.Generator, **parameters: Any
) -> Predictor:
    """Regress `target` on the features and the arm, or return its pooled mean if the data is insufficient."""
    dataset, target = dataset[dataset.weight > 0], target[dataset.weight > 0]
    booster = fit_booster(dataset, dataset.arm, target, rng, objective=objective, **parameters)
    return TreePredictor(booster, dataset.arm_count) if booster else fit_pooled_mean(dataset, target)


def fit_pooled_mean(dataset: Dataset, target: np.ndarray) -> ConstantPredictor:
    return ConstantPredictor(np.full(dataset.arm_count, dataset.weight @ target / (dataset.weight.sum() or 1)))


def fit_arm_means(dataset: Dataset, target: np.ndarray) -> ConstantPredictor:
    """Each arm gets one pseudo-observation at the pooled mean, so that an arm without rows has a mean."""
    pooled_mean = fit_pooled_mean(dataset, target).values
    totals = np.bincount(dataset.arm, dataset.weight * target, dataset.arm_count) + pooled_mean
    return ConstantPredictor(totals / (np.bincount(dataset.arm, dataset.weight, dataset.arm_count) + 1))
