"""Validation of estimator settings, which constructors store unchecked, against the bounds in their annotations."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from msgspec import Meta

from chainlift.config.validation import validate_type
from chainlift.errors import DataError

_BOUND_NAMES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}

Count = Annotated[int, Meta(ge=1)]
LeafCount = Annotated[int, Meta(ge=2)]
RowLimit = Annotated[int, Meta(ge=100)]
Positive = Annotated[float, Meta(gt=0)]
PriorMultiplier = Annotated[float, Meta(gt=0, le=100)]
Shrinkage = Annotated[float, Meta(gt=0, le=1)]
HoldoutFraction = Annotated[float, Meta(ge=0, lt=1)]
Penalty = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="a finite, non-negative number")]
LossWeights = Sequence[Annotated[float, Meta(gt=0, le=sys.float_info.max, description="finite numbers above 0")]]


def check_settings(model: Any) -> None:
    """Raise DataError unless each setting that is annotated with bounds or with literal choices satisfies them."""
    annotations = get_type_hints(type(model), include_extras=True)
    for field in fields(model):
        if rule := _describe_constraints(annotations[field.name]):
            value = getattr(model, field.name)
            try:
                validate_type(np.array(value).tolist(), annotations[field.name], field.name)  # admits NumPy's types
            except ValueError:
                raise DataError(f"{field.name} must be {rule}, got {value!r}.") from None


def _describe_constraints(annotation: Any) -> str:
    """Return the values that `annotation` allows, in words, or "" if it has no bounds and no choices."""
    if get_origin(annotation) is Annotated:
        number_type, meta = get_args(annotation)
        bounds = (f"{name} {limit}" for key, name in _BOUND_NAMES.items() if (limit := getattr(meta, key)) is not None)
        return (
            meta.description or f"{'an integer' if number_type is int else 'a number'} that is {' and '.join(bounds)}"
        )
    describe = repr if get_origin(annotation) is Literal else _describe_constraints
    return " or ".join(filter(None, map(describe, get_args(annotation))))
