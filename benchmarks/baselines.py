"""Thirteen baseline configurations from CausalML, EconML and LightGBM. Needs the `peers` dependency group.

All fit the last stage alone, since these libraries have no funnel model.
"""

from functools import partial

import numpy as np
import pandas as pd
from causalml.inference.meta import BaseRRegressor, BaseSClassifier, BaseTClassifier, BaseXClassifier
from econml.dml import CausalForestDML
from joblib import parallel_config
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

OUTCOME_PARAMETERS = {
    "learning_rate": 0.04,
    "min_child_samples": 200,
    "n_estimators": 200,
    "num_leaves": 15,
    "reg_lambda": 10,
}
EFFECT_PARAMETERS = {"learning_rate": 0.04, "min_child_samples": 1000, "n_estimators": 100, "num_leaves": 8}

create_classifier, create_regressor = partial(LGBMClassifier, verbose=-1), partial(LGBMRegressor, verbose=-1)


class BaselineInput:
    """A campaign as dense arrays. Rows are repeated by their weights, since not every baseline accepts weights."""

    def __init__(self, campaign):
        train = campaign.train
        if "weight" in train:
            train = train.loc[train.index.repeat(train.weight.round())]
        features = pd.concat([train, campaign.test])[campaign.features]
        numeric_encoder = make_pipeline(
            QuantileTransformer(output_distribution="normal", random_state=0),
            SimpleImputer(strategy="constant", fill_value=0, add_indicator=True),
        )
        encoder = make_column_transformer(
            (numeric_encoder, list(features.select_dtypes("number"))),
            remainder=OneHotEncoder(sparse_output=False, dtype=np.float32),
        )
        self.X, self.X_test = np.split(encoder.fit_transform(features).astype(np.float32), [len(train)])
        self.y, self.treatment = train[campaign.stages[-1]].to_numpy(int), train.arm.to_numpy(str)
        self.arms, self.arm_fractions = campaign.arms, campaign.arm_fractions
        self.arm_index = pd.Index(self.arms).get_indexer(self.treatment)
        self.propensity_model = LogisticRegression().fit(self.X, self.arm_index) if campaign.is_confounded else None

    def predict_propensity(self, X):
        """Return P(arm | arm or control) by treated arm, as CausalML takes it. Its own estimator is far slower."""
        if self.propensity_model is None:
            probability = np.broadcast_to(self.arm_fractions, (len(X), len(self.arms)))
        else:
            probability = self.propensity_model.predict_proba(X)
        pairwise = probability[:, 1:] / (probability[:, 1:] + probability[:, :1])
        return dict(zip(self.arms[1:], pairwise.T, strict=True))


def predict_average_effect(data):
    arm_means = np.bincount(data.arm_index, data.y) / np.bincount(data.arm_index)
    return np.broadcast_to(arm_means[1:] - arm_means[0], (len(data.X_test), len(arm_means) - 1))


def predict_pooled_s_learner(data, parameters):
    """Fit one classifier to all arms, where CausalML's S-learner fits one to each arm and control."""
    classifier = create_classifier(**parameters).fit(np.c_[data.X, data.arm_index], data.y)
    control, *treated = (
        classifier.predict_proba(np.pad(data.X_test, ((0, 0), (0, 1)), constant_values=arm))[:, 1]
        for arm in range(len(data.arms))
    )
    return np.transpose(treated - control)


def predict_meta_learner(data, learner_class, **base_learners):
    learner = learner_class(control_name=data.arms[0], **base_learners)
    with parallel_config(backend="sequential"):  # worker processes would escape thread limits and CPU timing
        learner.fit(X=data.X, treatment=data.treatment, y=data.y, p=data.predict_propensity(data.X))
        return learner.predict(data.X_test, p=data.predict_propensity(data.X_test))


def fit_causal_forest(data, leaf_rows=200):
    nuisances = {"model_y": create_regressor(**OUTCOME_PARAMETERS), "model_t": create_classifier(**EFFECT_PARAMETERS)}
    forest = CausalForestDML(**nuisances, discrete_treatment=True, min_samples_leaf=leaf_rows, random_state=0)
    return forest.fit(data.y, data.arm_index, X=data.X)


def predict_causal_forest(data):
    return fit_causal_forest(data).const_marginal_effect(data.X_test).reshape(len(data.X_test), -1)


def build_boosted_baselines(prefix, outcome_parameters, effect_parameters):
    classifier, regressor = create_classifier(**outcome_parameters), create_regressor(**outcome_parameters)
    effect = {"effect_learner": create_regressor(**effect_parameters)}
    learners = {
        "S": {"learner_class": BaseSClassifier, "learner": classifier},
        "T": {"learner_class": BaseTClassifier, "learner": classifier},
        "X": {"learner_class": BaseXClassifier, "outcome_learner": classifier, **effect},
        "R": {"learner_class": BaseRRegressor, "outcome_learner": regressor, **effect, "n_fold": 3, "random_state": 0},
    }
    return {f"{prefix} pooled S-learner": partial(predict_pooled_s_learner, parameters=outcome_parameters)} | {
        f"{prefix} {letter}-learner": partial(predict_meta_learner, **options) for letter, options in learners.items()
    }


# Each maps a BaselineInput to predicted uplift with shape (test rows, treated arms).
BASELINES = {
    "average effect": predict_average_effect,
    "logistic T-learner": partial(
        predict_meta_learner, learner_class=BaseTClassifier, learner=LogisticRegression(C=0.1)
    ),
    **build_boosted_baselines("default", {}, {}),
    **build_boosted_baselines("regularised", OUTCOME_PARAMETERS, EFFECT_PARAMETERS),
    "causal forest": predict_causal_forest,
}


def predict_baselines(campaign, exclude=()):
    """Return predicted uplift by name, for each baseline whose name contains none of the strings in `exclude`."""
    data = BaselineInput(campaign)
    return {name: predict(data) for name, predict in BASELINES.items() if not any(text in name for text in exclude)}
