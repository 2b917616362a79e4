"""The parity check of an exported model against its original, on rows synthesised from the encoder's statistics."""

from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.data.encoder import CategoricalFeature, NumericFeature
from chainlift.export.runtime import OnnxModel
from chainlift.io.table import Table
from chainlift.policy.fitted_model import FittedModel

_ROW_COUNT = 2_000
_DAY_RANGE = -700_000, 2_900_000  # since 1970, within four-digit years


def compute_max_difference(fitted: FittedModel, exported: OnnxModel) -> float:
    """Return the maximum error in a probability, an uplift, or a value relative to the largest. NaN propagates."""
    rng = np.random.default_rng(0)
    columns = {feature.name: _sample_values(feature, rng) for feature in fitted.encoder.features}
    table = Table.from_columns(list(columns), [pa.array(values) for values in columns.values()], length=_ROW_COUNT)
    expected, actual = fitted.predict(table), exported.predict(columns, _ROW_COUNT)
    funnel_error = actual.funnel - expected.funnel
    errors = [funnel_error, funnel_error - funnel_error[:, :1]]
    if expected.value is not None:
        errors.append((actual.value - expected.value) / (np.abs(expected.value).max() or 1))
    # A single row takes other code paths than a batch, in the exporter's shapes and in the runtime.
    first_row = {name: values[:1] for name, values in columns.items()}
    errors.append(exported.predict(first_row, 1).funnel - expected.funnel[:1])
    return float(np.max([np.abs(error).max() for error in errors]))


def get_example_value(feature: NumericFeature | CategoricalFeature) -> Any:
    if isinstance(feature, CategoricalFeature):
        return next(filter(None, feature.levels), "")
    (value,) = _inverse_transform(feature, np.zeros(1)).clip(feature.low, feature.high)
    number = round(value) if feature.low % 1 == feature.high % 1 == 0 else float(f"{value:.3g}")
    return {"date": str(_format_dates(np.array([value]))[0])[:10], "boolean": True}.get(feature.kind, number)


def _sample_values(feature: NumericFeature | CategoricalFeature, rng: np.random.Generator) -> np.ndarray:
    """Return typical, boundary, out-of-range, unseen and missing values."""
    if isinstance(feature, CategoricalFeature):
        labels = np.array(["", "never seen", *feature.levels], dtype=object)
        labels = labels[(len(labels) * rng.random(_ROW_COUNT) ** 2).astype(int)]
        return np.where(rng.random(_ROW_COUNT) < 0.1, " " + labels + " ", labels)
    margin = abs(feature.high - feature.low) + 1
    extremes = rng.choice([np.nan, feature.low, feature.high, feature.low - margin, feature.high + margin], _ROW_COUNT)
    is_extreme = rng.random(_ROW_COUNT) < 0.25
    values = np.where(is_extreme, extremes, _inverse_transform(feature, 1.5 * rng.normal(size=_ROW_COUNT)))
    return _format_dates(values) if feature.kind == "date" else values


def _inverse_transform(feature: NumericFeature, encoded: np.ndarray) -> np.ndarray:
    return feature.centre + feature.width * np.sinh(((encoded - feature.shift) / feature.scale).clip(-40, 40))


def _format_dates(days: np.ndarray) -> np.ndarray:
    seconds = (np.nan_to_num(days).clip(*_DAY_RANGE) * 86_400).astype(np.int64)
    return np.where(np.isnan(days), "", np.datetime_as_string(seconds.astype("datetime64[s]"))).astype(object)
