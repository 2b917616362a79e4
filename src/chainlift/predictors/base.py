"""The interface of the predictors that every fitted model is composed of.

A predictor maps encoded features to an array whose first two axes are rows and arms. Its fields are other predictors,
arrays, boosters and plain values, so one traversal saves or loads any composition. All but trees and networks are
exported by tracing `predict`, which may slice, join and assign arrays and use the arithmetic in `export/tracing.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import singledispatch
from typing import Any, Self

import numpy as np

from chainlift.data.encoder import Encoder
from chainlift.io.storage import FeatureMatrix, take_rows
from chainlift.parallel.threads import map_in_threads

MAX_BATCH_VALUES = 2**21  # in the input of one call to a predictor or a booster
_CHUNK_VALUES = 2**19  # fits in the processor's cache; on smaller chunks the interpreter's overhead dominates


@dataclass(frozen=True)
class Predictor(ABC):
    @abstractmethod
    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return a new array, (rows, arms) or (rows, arms, stages)."""

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        """Raise ValueError unless a predictor that was read from a file is safe to run on `encoder`'s features."""
        return

    def map(self, transform: Callable[["Predictor"], Any]) -> Self:
        """Return a copy with `transform` applied to each direct child predictor."""

        def map_value(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(map_value, value))
            return transform(value) if isinstance(value, Predictor) else value

        return replace(self, **{field.name: map_value(getattr(self, field.name)) for field in fields(self)})


def predict_rows(predictor: Predictor, store: FeatureMatrix, rows: np.ndarray) -> np.ndarray:
    """Predict the given `rows` of `store` in batches, so that their features are never all in memory."""
    batches = np.array_split(rows, len(rows) * store.shape[1] // MAX_BATCH_VALUES + 1)
    return np.concatenate([predictor.predict(take_rows(store, batch)) for batch in batches])


@singledispatch
def gather_from_table(codes: np.ndarray, offsets: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `table[offsets + codes]` for float `codes`. The tracer overloads it, as it cannot intercept indexing."""
    return table.take(np.add(codes, offsets, dtype=np.intp, casting="unsafe"))


def predict_in_chunks(predict: Callable[[np.ndarray], np.ndarray], features: np.ndarray, width: int) -> np.ndarray:
    """Apply `predict`, which allocates `width` values per row, to cache-sized chunks of `features` in threads."""
    chunks = np.array_split(features, len(features) // max(_CHUNK_VALUES // width, 8) + 1)
    return np.concatenate(map_in_threads(predict, chunks)) if len(chunks) > 1 else predict(features)
