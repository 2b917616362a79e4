"""Validating the contents of a model file, before any size that it states is used."""

import math

import numpy as np

from chainlift.data.arms import MAX_ARMS
from chainlift.data.dataset import MAX_STAGES
from chainlift.errors import require_valid
from chainlift.io.table import MAX_COLUMNS
from chainlift.policy.fitted_model import FittedModel
from chainlift.predictors.base import Predictor
from chainlift.predictors.composites import ConstantPredictor


def validate_fitted_model(fitted: FittedModel) -> None:
    """Raise ValueError unless the shapes in `fitted` are consistent, and it predicts probabilities."""
    encoder, profile, support = fitted.encoder, fitted.profile, fitted.support
    arms, stages, features = len(fitted.arms), len(fitted.stages), len(encoder.features)
    is_within_limits = 0 < arms <= MAX_ARMS and 0 < stages <= MAX_STAGES and features <= MAX_COLUMNS
    require_valid(is_within_limits, "the number of arms or stages")
    arm_shapes = {fitted.arm_fractions.shape, fitted.event_counts.shape, (len(fitted.labels),)}
    require_valid(arm_shapes == {(arms,)}, "the list of arms")
    if support:
        require_valid(support.seen.shape == (len(support.strata), arms), "the list of strata")
        require_valid(all(region.predicates and len(region.arms) == arms for region in support.regions), "a region")
    require_valid(profile.fractions.shape == (features, profile.edges.shape[1] + 2), "the profile")
    require_valid(len(profile.edges) == features and profile.effective_rows > 0, "the profile")
    require_valid(all(feature.kind == "category" for feature in encoder.categories), "a categorical feature")
    for feature in encoder.numbers:
        is_valid = all(map(math.isfinite, feature.constants)) and feature.width > 0 and feature.scale > 0
        require_valid(is_valid and feature.kind in ("number", "date", "boolean"), f"the column {feature.name!r}")
    row = np.zeros((1, max(features, 1)), np.float32)

    def predict_checked(predictor: Predictor) -> ConstantPredictor:
        """Predict one row. Children are checked first, so that no predictor is given an oversized array."""
        predictor.validate(encoder, arms, stages)
        children: list[Predictor] = []
        predictor.map(children.append)
        (prediction,) = (predictor.map(predict_checked) if children else predictor).predict(row)
        subject = f"the prediction of a {type(predictor).__name__}"
        require_valid(prediction.ndim in (1, 2) and np.isfinite(prediction).all(), subject)
        require_valid(np.less_equal(prediction.shape, (arms, stages)[: prediction.ndim]).all(), subject)
        return ConstantPredictor(prediction)

    with np.errstate(all="ignore"):
        funnel = predict_checked(fitted.funnel).values
        require_valid(funnel.shape == (arms, stages) and np.abs(funnel - 0.5).max() <= 0.5 + 1e-6, "the funnel")
        require_valid(not fitted.value or predict_checked(fitted.value).values.shape == (arms,), "the value")
        require_valid(fitted.value or not fitted.is_continuous, "the value")
        if fitted.posterior:
            fitted.posterior.validate(encoder, arms, stages)
