"""A LightGBM booster as a predictor."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from chainlift.data.encoder import Encoder
from chainlift.errors import require_valid
from chainlift.parallel.threads import get_thread_count, split_range
from chainlift.predictors.base import MAX_BATCH_VALUES, Predictor, predict_in_chunks
from chainlift.predictors.booster_text import BoosterText
from chainlift.predictors.leaf_masks import LeafMasks

_MIN_VALUES_FOR_THREADS = 2**11  # on fewer, one thread finishes before the others have started
_MIN_PREDICTIONS_FOR_MASKS = 4_000  # rows times arms; LightGBM predicts this many in the time that building masks takes


@runtime_checkable
class Booster(Protocol):
    """The methods of `lightgbm.Booster` that a fitted model uses, so that one without trees does not load LightGBM."""

    def predict(self, data: np.ndarray, *, num_threads: int) -> Any: ...

    def model_to_string(self) -> str: ...

    def num_feature(self) -> int: ...


@dataclass(frozen=True)
class TreePredictor(Predictor):
    """A booster whose last feature is the arm, evaluated at every arm."""

    booster: Booster
    arm_count: int

    @cached_property
    def _leaf_masks(self) -> LeafMasks | None:
        return LeafMasks.from_booster(BoosterText.read(self.booster.model_to_string()), self.arm_count)

    def predict(self, features: np.ndarray) -> np.ndarray:
        if len(features) * self.arm_count >= _MIN_PREDICTIONS_FOR_MASKS and (masks := self._leaf_masks):
            width = max(len(masks.leaf_values), 32)
            return predict_in_chunks(masks.predict, features.astype(np.float32, copy=False), width)
        predictions = np.empty((self.arm_count, len(features)))
        for rows in split_range(len(features), max(MAX_BATCH_VALUES // (self.arm_count * features.shape[1]), 1)):
            batch = np.empty((self.arm_count, rows.stop - rows.start, features.shape[1] + 1), dtype=np.float32)
            batch[:, :, :-1], batch[:, :, -1] = features[rows], np.arange(self.arm_count)[:, None]
            thread_count = 1 if batch.size < _MIN_VALUES_FOR_THREADS else get_thread_count()
            output = self.booster.predict(batch.reshape(-1, batch.shape[2]), num_threads=thread_count)
            predictions[:, rows] = np.reshape(output, (self.arm_count, -1))
        return np.ascontiguousarray(predictions.T)

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        is_valid = 0 < self.arm_count <= arm_count and self.booster.num_feature() == max(len(encoder.features), 1) + 1
        require_valid(is_valid, "a booster's shape")
