"""Ranking each request's candidates by their expected value under a funnel model."""

from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.data.checks import validate_rows
from chainlift.data.keys import hash_ids
from chainlift.decide.candidate_sampling import choose_candidates
from chainlift.errors import DataError
from chainlift.policy.costs import build_cost_model, update_money
from chainlift.policy.fitted_model import FittedModel
from chainlift.workflows.preparation import Config
from chainlift.workflows.score import find_kept_columns

_OUTPUT_COLUMNS = ("expected_value", "rank", "chosen", "propensity")


def rank_requests(
    fitted: FittedModel, data: Any, request: str, keep: tuple[str, ...], temperature: float, config: Config
) -> pa.Table:
    table = fitted.to_table(config.read_table(data))
    keep = find_kept_columns(table, fitted, keep)
    if len(fitted.arms) > 1:
        raise DataError(
            f"Ranking candidates needs a model without a treatment, and this one has {len(fitted.arms)} arms. "
            "Use `chainlift allocate` to choose among arms."
        )
    config.reject_arm_options()
    money = update_money(fitted.money, config.money, fitted.arms, fitted.stages)
    if not len(table):
        raise DataError("The data has 0 rows. Check that the file holds the candidates under its header.")
    request = table.find_column(request, "--request")
    validate_rows(table, request, ~table.is_present(request), "must name a request in every row", "Remove those rows.")
    columns = {name: table.get_array(name) for name in (request, *keep)}
    if conflicts := set(columns) & set(_OUTPUT_COLUMNS):
        raise DataError(f"The ranking has a column {conflicts.pop()!r} of its own. Rename yours, or do not keep it.")
    cost_model = build_cost_model(money, table, fitted.arms, fitted.stages, fitted.value is not None)
    value = cost_model.compute_payoffs(fitted.predict(table)).benefit[:, 0]
    choice = choose_candidates(value, hash_ids(table, request), temperature, config.seed)
    outputs = (value, choice.rank, choice.chosen.astype(np.int8), choice.propensity)
    return pa.table(columns | dict(zip(_OUTPUT_COLUMNS, outputs, strict=True)))
