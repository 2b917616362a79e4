"""The columns that the design step inspects: features, and also those that were dropped or left unnamed."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment, list_role_columns
from chainlift.causal.findings import FindingKind
from chainlift.data.checks import format_list
from chainlift.data.encoder import Encoder, Feature, fit_encoder
from chainlift.data.stages import Condition
from chainlift.decide.hashed_random import GROUPS
from chainlift.errors import DataError
from chainlift.io.strings import normalize_label
from chainlift.io.table import Table

_TYPING_ROWS = 5_000
_TIME_NAME = re.compile(
    r"((experiment|test|campaign|send|sent|assignment|exposure|rollout|ramp) )?"
    r"(day|week|month|hour|time|period|wave|phase|batch)( (id|index|no|num|number))?"
    r"|(.* )?(date|dt|timestamp|ts|epoch|at|on)"
)
_EVENT_NAME = re.compile(
    r"\b(last|latest|recent|next|updated?|modified|visit(ed)?|login|seen|activat\w+|open(ed)?|click(ed)?|order(ed)?"
    r"|purchased?|paid|redeemed|convert\w+|closed?|cancel\w*|churn\w*|renew\w*|return\w*|end(ed)?|expir\w+)\b"
)
_OPTIONAL_OUTPUT_NAME = re.compile(r"uplift_.+_(low|high)|uplift_value_.+|reason_\d+(_.+)?")
_MAX_MISSING_TIMES = 0.05
_MAX_FEATURE_STRATA = 100  # a column with more strata names blocks, and is no feature
_EXCLUSION_REASONS: dict[str, tuple[FindingKind, str]] = {
    "id": (
        "id-like",
        "nearly every row has its own value, as in an id. Name an id with --id, or a randomised unit with --cluster",
    ),
    "personal": (
        "id-like",
        "a model stores only labels that several customers share, and these may identify single people. If they do "
        "not, pass --id or groups= so that customers can be counted",
    ),
    "constant": ("unused", "every row has the same value"),
    "output": ("unused", "chainlift wrote such columns itself"),
}


def _find_output_columns(experiment: Experiment) -> set[str]:
    """Return the columns that `score` or `allocate` wrote, and that were joined back onto the log."""
    table = experiment.table
    names = {normalize_label(name): name for name in table.names}
    outputs = {"expected_gain", "expected_cost"}
    for arm in experiment.arms:
        outputs |= {f"{prefix}_{stage}_{arm}" for prefix in ("p", "uplift") for stage in experiment.stages}
    outputs = set(map(normalize_label, outputs)) & set(names)
    if outputs:
        outputs |= {"arm", "propensity", *(normalize_label(f"value_{arm}") for arm in experiment.arms)}
        outputs |= {key for key, name in names.items() if _OPTIONAL_OUTPUT_NAME.fullmatch(name)}
    if "group" in names and set(table.take(slice(_TYPING_ROWS)).get_labels(names["group"])[1]) <= set(GROUPS):
        outputs |= {"group", "arm", "propensity"}
    return {names[key] for key in outputs if key in names}


def fit_encoders(
    experiment: Experiment, columns: tuple[str, ...], record: DesignRecord
) -> tuple[Encoder, Encoder, list[str]]:
    """Return encoders of the features and of the other columns without a role, and the names of both kinds."""
    table, roles, features = experiment.table, experiment.roles, experiment.features
    blocks = {name for name in roles.strata if len(table.get_labels(name)[1]) > _MAX_FEATURE_STRATA}
    outputs = _find_output_columns(experiment) - experiment.pre_treatment
    names = [name for name in features if name not in (blocks - experiment.pre_treatment) | outputs]
    customer = experiment.find_customers()
    encoder, reasons = fit_encoder(table, names, columns or features, customer=customer, categorical=roles.categorical)
    reasons |= {name: "output" for name in features if name in outputs}
    for reason, (kind, explanation) in _EXCLUSION_REASONS.items():
        if excluded := tuple(name for name in reasons if reasons[name] == reason):
            record.add_finding(kind, f"Left out {format_list(excluded)}: {explanation}.", *excluded)
    used = {*list_role_columns(roles), *roles.strata, *features, *outputs}
    used |= {Condition.parse(text, table, "").column for text in (*roles.funnel, *roles.guardrail)}
    unused = [name for name in table.names if name not in used]
    return encoder, _fit_unused_encoder(experiment, [*unused, *filter(None, [roles.time])]), [*names, *unused]


def _fit_unused_encoder(experiment: Experiment, names: Sequence[str]) -> Encoder:
    """Fit an encoder on a sample of the columns `names`, skipping any that cannot be read."""
    subset = experiment.table.take(experiment.sample_rows(_TYPING_ROWS))
    result = Encoder((), (), ())
    for name in names:
        with suppress(DataError):  # an unreadable column may be the reason that it was dropped
            column = Table.from_data({name: subset.get_values(name)})
            encoder = fit_encoder(column, [name], (), customer=np.arange(len(subset)))[0]
            for number in encoder.numbers:  # the other rows must be readable too
                experiment.table.get_numbers(name, number.kind)
            result += encoder
    return result


def read_time_columns(experiment: Experiment, encoder: Encoder) -> dict[str, np.ndarray]:
    """Return each column that may hold the time of assignment, `--time` first. Dates are in days since 1970.

    A date with missing values records an event, and one named like `last_login` or `closed_at` may follow the offer.
    """
    times = {} if experiment.dataset.time is None else {str(experiment.roles.time): experiment.dataset.time}
    for feature in filter(_may_be_time, encoder.numbers):
        values = experiment.table.get_numbers(feature.name, feature.kind)
        if np.isnan(values).mean() <= _MAX_MISSING_TIMES:
            times[feature.name] = values
    return times


def read_period_labels(experiment: Experiment, encoder: Encoder) -> dict[str, np.ndarray]:
    """Return the rank of each row's label, for the categories that name a period, such as `week` with 2026-W10."""
    periods = {}
    for feature in filter(_may_be_time, encoder.categories):
        codes, labels = experiment.table.get_labels(feature.name)
        if np.mean(codes < 0) <= _MAX_MISSING_TIMES:
            periods[feature.name] = np.append(np.argsort(np.argsort(labels)), np.nan)[codes]
    return periods


def _may_be_time(feature: Feature) -> bool:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", feature.name)).lower()
    is_time = feature.kind == "date" or (feature.kind != "boolean" and _TIME_NAME.fullmatch(words))
    return bool(is_time) and not _EVENT_NAME.search(words)
