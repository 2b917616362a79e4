"""Matching the labels in options to an experiment's arms or stages."""

from collections.abc import Iterable, Sequence

from chainlift.config.values import LabeledValue
from chainlift.data.checks import find_label
from chainlift.errors import DataError


def index_by_label[T](
    items: Iterable[LabeledValue[T]], labels: Sequence[str], option: str, plural: str = "arms"
) -> dict[int, T]:
    """Return each item's value by the index of its label among `labels`."""
    values: dict[int, T] = {}
    for item in items:
        index, value = _match_item(item, labels, option, plural)
        if values.setdefault(index, value) != value:
            raise DataError(f"{option} gives {labels[index]!r} both {values[index]} and {value}. Keep one.")
    return values


def _match_item[T](item: LabeledValue[T], labels: Sequence[str], option: str, plural: str) -> tuple[int, T]:
    for label, value in item.candidates.items():
        try:
            return len(labels) - 1 if label is None else find_label(label, labels, option, plural), value
        except DataError as error:
            message = error.args[0] + f" Repeat {option} for each amount." * ("=" in str(label))
    raise DataError(message)
