"""Predictors that combine or transform the predictions of others."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from chainlift.data.encoder import Encoder
from chainlift.errors import require_valid
from chainlift.predictors.base import Predictor
from chainlift.stats.calibration import Calibration
from chainlift.stats.potential_outcomes import MIN_PROBABILITY, project_funnel


@dataclass(frozen=True)
class ConstantPredictor(Predictor):
    """Predicts `values` for every row."""

    values: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.repeat(self.values[None], len(features), axis=0)


@dataclass(frozen=True)
class StageProduct(Predictor):
    """The cumulative product of each stage's probability given the previous stage."""

    stages: tuple[Predictor, ...]

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.dstack([stage.predict(features) for stage in self.stages]).cumprod(axis=2)


@dataclass(frozen=True)
class Concatenation(Predictor):
    """The children's predictions, concatenated along the arms (`axis` 1) or the stages (`axis` 2)."""

    children: tuple[Predictor, ...]
    axis: int

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.concatenate(_predict_children(self.children, features), axis=self.axis)


@dataclass(frozen=True)
class WeightedSum(Predictor):
    """The weighted sum of the children's predictions. A convex combination of funnels is a funnel."""

    children: tuple[Predictor, ...]
    weights: tuple[float, ...]

    def predict(self, features: np.ndarray) -> np.ndarray:
        pairs = zip(self.weights, _predict_children(self.children, features), strict=True)
        return reduce(np.add, (weight * prediction for weight, prediction in pairs))


@dataclass(frozen=True)
class OddsProduct(Predictor):
    """The probability whose log-odds are the sum of the children's, as for trees boosted from an initial score."""

    children: tuple[Predictor, ...]

    def predict(self, features: np.ndarray) -> np.ndarray:
        clipped = (p.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY) for p in _predict_children(self.children, features))
        odds = reduce(np.multiply, (p / (1 - p) for p in clipped))
        return odds / (1 + odds)


@dataclass(frozen=True)
class ShiftedFunnel(Predictor):
    """Control's probabilities in `baseline`, plus `uplift`, (rows, arms - 1, stages), projected onto valid funnels."""

    baseline: Predictor
    uplift: Predictor

    def predict(self, features: np.ndarray) -> np.ndarray:
        control = self.baseline.predict(features)[:, :1]
        return project_funnel(np.concatenate([control, control + self.uplift.predict(features)], axis=1))


@dataclass(frozen=True)
class CalibratedFunnel(Predictor):
    """A funnel whose control probabilities and uplift are linearly recalibrated."""

    funnel: Predictor
    calibration: Calibration

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.calibration.apply(self.funnel.predict(features))

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        shapes = [array.shape for array in vars(self.calibration).values()]
        require_valid(shapes == [(stage_count,), *[(arm_count - 1, stage_count)] * 2], "the calibration")


@dataclass(frozen=True)
class SingleStage(Predictor):
    """The prediction of `child`, (rows, arms, 1), as (rows, arms)."""

    child: Predictor

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.atleast_3d(self.child.predict(features))[:, :, 0]


@dataclass(frozen=True)
class ValueEffects(Predictor):
    """A value, (rows, arms), with the mean over arms of `value`, and `effects` as the differences from control."""

    value: Predictor
    effects: tuple[Predictor, ...]  # one for each treated arm, each (rows, 1)

    def predict(self, features: np.ndarray) -> np.ndarray:
        values = self.value.predict(features)
        effects = [effect[:, :, 0] for effect in _predict_children(self.effects, features)]
        total = reduce(np.add, (values[:, arm : arm + 1] for arm in range(values.shape[1])))
        control = (total - reduce(np.add, effects)) / values.shape[1]
        return np.concatenate([control, *(control + effect for effect in effects)], axis=1)


@dataclass(frozen=True)
class CalibratedValue(Predictor):
    """A value, (rows, arms), whose differences from control become `offset` plus `slope` times those of `value`."""

    value: Predictor
    offset: np.ndarray  # (arms - 1,)
    slope: np.ndarray  # (arms - 1,), positive

    def __post_init__(self) -> None:
        if not (self.offset.ndim == 1 and self.offset.shape == self.slope.shape):
            raise ValueError(f"offset {self.offset.shape} and slope {self.slope.shape} must be vectors of one length")

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.apply(self.value.predict(features))

    def apply(self, values: np.ndarray) -> np.ndarray:
        control = values[:, :1]
        return np.concatenate([control, control + self.offset + self.slope * (values[:, 1:] - control)], axis=1)


def _predict_children(children: tuple[Predictor, ...], features: np.ndarray) -> list[np.ndarray]:
    """Return arrays of (rows, arms, stages). In a sum or a product, a child with one arm broadcasts to every arm."""
    return [np.atleast_3d(child.predict(features)) for child in children]
