"""The handlers of /score and /decide."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from itertools import cycle
from typing import Any, BinaryIO

from fastapi import HTTPException

from chainlift.decide.hashed_random import GROUPS
from chainlift.errors import DataError
from chainlift.export.runtime import OnnxModel
from chainlift.policy.online import Unit
from chainlift.progress import logger
from chainlift.serving.ledger import LOCK_TIMEOUT, RETRY_INTERVAL, SpendLedger, is_busy
from chainlift.serving.metrics import Metrics
from chainlift.serving.request_schema import MAX_ROWS, Row, RowParser, null_if_nan

# Awaits function(*arguments), called on the event loop for a small request and in a thread for a large one.
type Runner = Callable[..., Awaitable[Any]]

_MAX_PROBABILITIES = 200_000  # per response
_NUMBER_SCHEMA = {"type": "number"}


class ScoreEndpoint:
    """Each arm's probability of each stage, its uplift over control at each stage, and its expected value."""

    def __init__(self, model: OnnxModel) -> None:
        self.model, self.parser = model, RowParser(model.metadata.columns, (), _compute_max_rows(model))

    def describe_response(self) -> dict[str, Any]:
        arms, stages = self.model.metadata.arms, self.model.metadata.stages
        by_stage = _describe_object(dict.fromkeys(stages, _NUMBER_SCHEMA))
        properties = {"funnel": dict.fromkeys(arms, by_stage), "uplift": dict.fromkeys(arms[1:], by_stage)}
        if self.model.metadata.value:
            properties["value"] = dict.fromkeys(arms, _NUMBER_SCHEMA)
        return _describe_object({name: _describe_object(by_arm) for name, by_arm in properties.items()})

    async def handle_rows(self, rows: list[Row], run: Runner) -> list[Row]:
        return await run(self._score_rows, rows)

    def _score_rows(self, rows: list[Row]) -> list[Row]:
        arms, stages = self.model.metadata.arms, self.model.metadata.stages

        def label_values(arms: Iterable[str], table: list[list[float]]) -> dict[str, dict[str, float]]:
            return {arm: dict(zip(stages, values, strict=True)) for arm, values in zip(arms, table, strict=True)}

        predictions = self.model.predict(self.parser.to_columns(rows), len(rows))
        uplifts = predictions.funnel[:, 1:] - predictions.funnel[:, :1]
        results: list[Row] = [
            {"funnel": label_values(arms, funnel), "uplift": label_values(arms[1:], uplift)}
            for funnel, uplift in zip(predictions.funnel.tolist(), uplifts.tolist(), strict=True)
        ]
        if predictions.value is not None:
            for result, value in zip(results, predictions.value.tolist(), strict=True):
                result["value"] = dict(zip(arms, value, strict=True))
        return results


class DecideEndpoint:
    """Each customer's arm by the plan's shadow prices, within its budget and caps. Idempotent for each key."""

    def __init__(self, model: OnnxModel, ledger: SpendLedger, metrics: Metrics, log: BinaryIO | None) -> None:
        plan = ledger.plan
        self.model, self.plan, self.ledger, self.metrics, self.log = model, plan, ledger, metrics, log
        self._ledger_lock = asyncio.Lock()
        self.parser = RowParser(model.metadata.columns, plan.columns, _compute_max_rows(model))
        self._key_columns = [plan.roles.id] if plan.roles.id else []

    def describe_response(self) -> dict[str, Any]:
        key = {name: {"description": "as it was sent", "example": 1} for name in self._key_columns}
        numbers = dict.fromkeys(("expected_gain", "expected_cost", "propensity"), _NUMBER_SCHEMA)
        return _describe_object({**key, "arm": {"enum": self.plan.arms}, **numbers, "group": {"enum": GROUPS}})

    async def handle_rows(self, rows: list[Row], run: Runner) -> list[Row]:
        units = await run(self._build_units, rows)
        deadline = time.monotonic() + LOCK_TIMEOUT
        async with self._ledger_lock:
            while True:
                try:
                    return await run(self._decide_units, rows, units)
                except sqlite3.Error as error:
                    if not is_busy(error) or time.monotonic() > deadline:
                        logger.error("Cannot write the ledger %s: %s", self.ledger.path, error)
                        detail = f"Cannot write the ledger: {error}. Nothing was decided; retry."
                        raise HTTPException(503, detail) from None
                await asyncio.sleep(RETRY_INTERVAL)

    def _build_units(self, rows: list[Row]) -> list[Unit]:
        predictions, names = self.model.predict(self.parser.to_columns(rows), len(rows)), self.plan.columns
        columns = {name: [null_if_nan(row[name]) for row in rows] for name in names}
        try:
            return self.plan.build_units(columns, predictions)
        except DataError as error:
            location = ["body", *(name for name in names if str(error).startswith(f"Column {name!r}"))]
            raise HTTPException(422, [{"type": "value_error", "loc": location, "msg": str(error)}]) from None

    def _decide_units(self, rows: list[Row], units: list[Unit]) -> list[Row]:
        decisions, new_decisions = self.ledger.record_decisions(units)
        self.metrics.count_decisions(new_decisions)
        results = [{name: null_if_nan(row[name]) for name in self._key_columns} for row in rows]
        for unit, decision in zip(units, decisions, strict=True):
            # A later request can have more household members than the stored decision.
            for index, (gain, cost) in zip(unit.row_indices, cycle(decision.members)):
                results[index].update(arm=decision.arm, expected_gain=gain, expected_cost=cost)
                results[index].update(propensity=decision.propensity, group=decision.group)
        if self.log:
            now = datetime.now(UTC).isoformat()
            self.log.write("".join(json.dumps({"decided_at": now, **result}) + "\n" for result in results).encode())
            self.log.flush()
        return results


def _compute_max_rows(model: OnnxModel) -> int:
    return min(MAX_ROWS, _MAX_PROBABILITIES // (len(model.metadata.arms) * len(model.metadata.stages)))


def _describe_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties}
