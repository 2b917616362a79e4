"""The features that move a row's uplift most, as text: "days_since_order = 210: +2.1 points"."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chainlift.errors import DataError
from chainlift.io.strings import format_values
from chainlift.io.table import Table
from chainlift.policy.explanation import Explainer
from chainlift.policy.fitted_model import FittedModel

_MAX_REASONS = 100
_MIN_FRACTION = 1e-3  # of a row's uplift or of its largest contribution; a smaller contribution is no reason


def name_reason_columns(count: int, suffix: str = "") -> list[str]:
    return [f"reason_{rank}{suffix}" for rank in range(1, count + 1)]


def check_reason_count(count: int) -> None:
    if not 0 <= count <= _MAX_REASONS:
        raise DataError(f"--reasons must be an integer from 0 to {_MAX_REASONS}, but is {count}.")


class ReasonFormatter:
    """Ranks features by their contribution to the uplift in the value, or without one in the last stage."""

    def __init__(self, fitted: FittedModel, count: int) -> None:
        fitted.require_treatment("--reasons")
        last_stage = len(fitted.stages) - 1
        self._fitted, self.count = fitted, count
        self.width = len(fitted.arms) * len(fitted.encoder.features)  # in proportion to the memory that one row needs
        self._explainer = Explainer(fitted, [last_stage + 1, last_stage] if fitted.value else [last_stage])

    def format_reasons(self, table: Table, features: np.ndarray, arms: Sequence[np.ndarray | int]) -> list[pa.Array]:
        """Return `count` columns for each of `arms`, which is one treated arm or one for each row, largest first.

        `features` is `table`, encoded. An entry is null where no further feature matters.
        """
        explained, rows = self._explainer.explain(features), np.arange(len(table))
        conditions = [_format_condition(table, name) for name in self._fitted.encoder.names]
        if not conditions:
            return [pa.nulls(len(table), pa.string())] * (self.count * len(arms))
        all_conditions, columns = pa.concat_arrays(conditions), []
        for arm in arms:
            by_outcome = explained[rows, np.subtract(arm, 1)]
            sizes = np.abs(by_outcome[:, 0, :-1])
            min_size = _MIN_FRACTION * np.maximum(sizes.max(axis=1), np.abs(by_outcome[:, 0].sum(axis=1)))
            for feature in np.argsort(-sizes, axis=1, kind="stable").T[: self.count]:
                indexes = pa.array(feature * len(table) + rows, mask=sizes[rows, feature] <= min_size)
                effect = self._format_effect(by_outcome[rows, :, feature])
                columns.append(pc.binary_join_element_wise(all_conditions.take(indexes), effect, ": "))
            columns += [pa.nulls(len(table), pa.string())] * (self.count - len(conditions))
        return columns

    def _format_effect(self, contributions: np.ndarray) -> pa.Array:
        """`contributions` is (rows, outcomes). The last stage's is in percentage points."""
        points = _join(_format_signed(100 * contributions[:, -1]), " points")
        if not self._fitted.value:
            return points
        value = _join(_format_signed(contributions[:, 0]), f" {self._fitted.roles.value}")
        return pc.if_else(np.abs(contributions[:, -1]) < 5e-5, value, _join(value, " (", points, ")"))


def _format_condition(table: Table, name: str) -> pa.Array:
    values = table.get_array(name)
    if pa.types.is_floating(values.type):
        numbers = table.get_numbers(name).astype(np.float64)
        values = pa.array(np.where(np.abs(numbers) < 100, _round_significant(numbers, 4), numbers.round(2)))
    text = _join(f"{name} = ", pc.utf8_trim_whitespace(format_values(values).cast(pa.string())))
    return pc.if_else(table.is_present(name), text, f"{name} is empty")


def _format_signed(numbers: np.ndarray) -> pa.Array:
    return _join(pc.if_else(numbers < 0, "-", "+"), format_values(pa.array(_round_significant(np.abs(numbers), 2))))


def _round_significant(numbers: np.ndarray, digits: int) -> np.ndarray:
    """Round to `digits` significant digits, but to no more than six decimals, and no coarser than to an integer."""
    scale = 10 ** (digits - 1 - np.floor(np.log10(np.abs(numbers).clip(1e-9)))).clip(0, 6)
    return np.round(numbers * scale) / scale


def _join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
