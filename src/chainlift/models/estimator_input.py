"""Building an experiment from an estimator's `X`, `y` and keyword arguments."""

from typing import Any

import numpy as np

from chainlift.causal.experiment import Experiment, read_experiment
from chainlift.config.options import Roles, parse_options
from chainlift.data.checks import format_list, read_finite_numbers
from chainlift.errors import DataError, warn_about_data
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table

_ROLE_AND_DEFAULT_NAME = {
    "y": ("funnel", "stage"),
    "continuous_y": ("value", "outcome"),
    "treatment": ("treatment", "treatment"),
    "value": ("value", "value"),
    "propensity": ("propensity", "propensity"),
    "strata": ("strata", "stratum"),
    "groups": ("cluster", "group"),
    "sample_weight": ("weight", "sample_weight"),
}
_OUTCOMES = ("y", "continuous_y", "treatment", "value")


def is_continuous_outcome(y: Any) -> bool:
    """Return whether `y` is one numeric column with a value other than 0 and 1. Warn if it looks binary."""
    table = Table.from_data(y)
    if len(table.names) != 1 or table.get_type(table.names[0]) != "number":
        return False
    numbers = table.get_numbers(table.names[0])
    values = np.unique(numbers[~np.isnan(numbers)])
    others = np.setdiff1d(values, (0, 1))
    if len(others) and len(values) > 1 and (len(values) == 2 or len(others) == 1):
        warn_about_data(
            f"y holds only {format_list([f'{value:g}' for value in values])}, and is read as a continuous outcome. "
            "If it is binary, code it as 0 and 1, and remove the rows where it is unknown."
        )
    return bool(len(others))


def build_experiment(features: Table, control: object, arms: tuple[str, ...] = (), **arguments: Any) -> Experiment:
    """Join `arguments` to the features, by position. A feature that is one of them stops being a feature."""
    columns = {name: features.get_values(name) for name in features.names}
    roles: dict[str, Any] = {"control": control, "features": features.names}
    for argument, data in arguments.items():
        if data is None:
            continue
        role, default_name = _ROLE_AND_DEFAULT_NAME[argument]
        table = Table.from_data(data)
        if argument == "continuous_y":
            read_finite_numbers(table, table.names[0])  # a blank is unknown here, whereas a blank value is no sale
        if len(table) != len(features):
            label = argument.removeprefix("continuous_")
            raise DataError(f"{label} has {len(table):,} rows and X has {len(features):,}. Pass one for each row.")
        names = []
        for index, original_name in enumerate(table.names):
            name = original_name if table.has_names else f"{default_name}{index + 1 if len(table.names) > 1 else ''}"
            column, matches_by_name = table.get_array(original_name), table.has_names and argument in _OUTCOMES
            is_feature = name in features.names and (matches_by_name or column.equals(features.get_array(name)))
            while not is_feature and normalize_label(name) in map(normalize_label, columns):
                name += "_"
            columns[name] = column
            names.append(name)
        if getattr(Roles, role) is None and len(names) != 1:
            raise DataError(f"{argument} must be one column, but has {len(names)}.")
        roles[role] = names[0] if len(names) == 1 else names
    return read_experiment(Table.from_data(columns), parse_options(roles, Roles)[0], arms)
