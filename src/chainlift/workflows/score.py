"""A model's predictions as a table, in batches of rows."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from chainlift.data.checks import find_columns
from chainlift.errors import AmbiguousValueError, DataError
from chainlift.io.locale_formats import FormatResolver
from chainlift.io.reading import InputFile, align_columns, find_files
from chainlift.io.table import Table
from chainlift.policy.drift import DriftMonitor
from chainlift.policy.fitted_model import FittedModel, predict_outcomes
from chainlift.policy.reasons import ReasonFormatter, check_reason_count, name_reason_columns
from chainlift.progress import ProgressReporter, logger, track_progress
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.preparation import Config


class Scorer:
    """Builds the columns of `score`. `keep` are those to copy beside the id, and `level` asks for intervals."""

    def __init__(self, fitted: FittedModel, keep: tuple[str, ...], level: float | None, reason_count: int) -> None:
        check_reason_count(reason_count)
        if level is not None:
            fitted.get_posterior(level)
        self.fitted, self._keep, self._level = fitted, keep, level
        self._reasons = ReasonFormatter(fitted, reason_count) if reason_count else None

    def score_table(self, table: Table, drift: DriftMonitor) -> Iterator[pa.Table]:
        fitted, keep = self.fitted, find_kept_columns(table, self.fitted, self._keep)
        suffixes = [f"_{arm}" for arm in fitted.arms] if len(fitted.arms) > 1 else [""]  # no treatment, no arm to name
        for rows, features in fitted.encode_chunks(table, self._reasons.width if self._reasons else 0, drift):
            chunk, outcomes = table.take(rows), predict_outcomes(fitted.funnel, fitted.value, features)
            names, columns = list(keep), [chunk.get_array(name) for name in keep]
            for prefix, by_arm, suffix in self._list_blocks(features, outcomes):
                names += [f"{prefix}{arm}{suffix}" for arm in suffixes[len(suffixes) - len(by_arm) :]]
                columns += list(np.ascontiguousarray(by_arm, dtype=np.float32))
            if self._reasons:
                names += [name for arm in suffixes[1:] for name in name_reason_columns(self._reasons.count, arm)]
                columns += self._reasons.format_reasons(chunk, features, range(1, len(suffixes)))
            yield pa.table(columns, names=names)

    def _list_blocks(self, features: np.ndarray, outcomes: Outcomes) -> Iterator[tuple[str, np.ndarray, str]]:
        """Yield arrays of (arms or treated arms, rows), with the text before and after the arm in their names."""
        funnel, stages = np.ascontiguousarray(outcomes.funnel.T, dtype=np.float32), self.fitted.stages
        for prefix, values in (("p", funnel), ("uplift", funnel[:, 1:] - funnel[:, :1])):
            yield from ((f"{prefix}_{stage}", by_arm, "") for stage, by_arm in zip(stages, values, strict=True))
        if outcomes.value is not None:
            yield "value", outcomes.value.T, ""
        if self._level is None:
            return
        if outcomes.value is not None:
            yield "uplift_value", (outcomes.value[:, 1:] - outcomes.value[:, :1]).T, ""
        bounds = self.fitted.compute_intervals(features, outcomes, self._level).transpose(3, 0, 2, 1)
        for name, (low, high) in zip((*stages, "value"), bounds, strict=False):
            yield from ((f"uplift_{name}", low, "_low"), (f"uplift_{name}", high, "_high"))


@dataclass(frozen=True)
class _Batch:
    rows: pa.Table  # as read, and later as scored
    input_schema: pa.Schema
    shard_index: int
    shard_progress: float  # the fraction of its shard that precedes it
    warnings: list[Warning | str]  # from reading, since a worker's are not displayed
    result: DriftMonitor | DataError | None = None


def find_kept_columns(table: Table, fitted: FittedModel, keep: tuple[str, ...]) -> tuple[str, ...]:
    ids = [fitted.roles.id] if fitted.roles.id and table.has_column(fitted.roles.id) else []
    return tuple(dict.fromkeys(find_columns(table, [*ids, *keep], "--keep")))


def score_batches(scorer: Scorer, data: Any, config: Config) -> Iterator[pa.Table]:
    """Yield the kept columns, then p_<stage>_<arm>, uplift_<stage>_<arm> and value_<arm>; rows in input order.

    Files are streamed, on a cluster if one is in use. If a batch is ambiguous alone, the rest is read whole.
    """
    drift = scorer.fitted.create_drift_monitor()
    if isinstance(data, str | os.PathLike):
        files = find_files(data)
        if len({file.dtype_key for file in files}) == 1:
            with suppress(AmbiguousValueError):
                yield from _stream_files(scorer, files, drift, config)
                if drift.rows:
                    return drift.warn()
        if config.context.executor:
            logger.info("Scoring on this machine: the files differ in their types, or need --decimal or --dates")
        data = config.read_table(data).take(slice(drift.rows, None))
    if not len(table := scorer.fitted.to_table(data)):
        raise DataError("The data has 0 rows. Check that the file holds the customers under its header.")
    yield from track_progress("Scoring", scorer.score_table(table, drift), len(table), len)
    drift.warn()


def _stream_files(scorer: Scorer, files: list[InputFile], drift: DriftMonitor, config: Config) -> Iterator[pa.Table]:
    shards, executor = [shard for file in files for shard in file.split_row_groups()], config.context.executor
    # A worker has its own working directory.
    tasks = list(enumerate(replace(shard, path=shard.path.absolute()) if executor else shard for shard in shards))

    def read_shard(task: tuple[int, InputFile]) -> Iterator[_Batch]:
        (index, shard), fractions = task, [0.0]
        tables = filter(len, shard.read_batches(FormatResolver(config.parsing), fractions.append))
        while True:
            with warnings.catch_warnings(record=True, action="always") as caught:
                if (rows := next(tables, None)) is None:
                    return
            yield _Batch(rows, rows.schema, index, fractions[-1], [warning.message for warning in caught])

    def score_batch(batch: _Batch) -> _Batch:
        table, monitor = Table.from_batch(batch.rows, config.parsing), scorer.fitted.create_drift_monitor()
        try:
            return replace(batch, rows=pa.concat_tables(scorer.score_table(table, monitor)), result=monitor)
        except DataError as error:
            return replace(batch, result=error)

    report_progress, first = ProgressReporter("Scoring"), None
    local_batches = (score_batch(batch) for task in tasks for batch in read_shard(task))
    for batch in executor.stream(tasks, read_shard, score_batch) if executor else local_batches:
        first, path = first or batch, shards[batch.shard_index].path
        for warning in batch.warnings:
            warnings.warn(warning, stacklevel=2)
        align_columns(batch.input_schema.empty_table(), first.input_schema.names, files[0].path, path)
        if isinstance(batch.result, DriftMonitor):
            drift.merge(batch.result)
        elif batch.result:
            offset_note = f" Rows are counted here from row {drift.rows + 1:,} of the data." * (drift.rows > 0)
            raise type(batch.result)(f"{batch.result}{offset_note}")
        report_progress((batch.shard_index + batch.shard_progress) / len(shards))
        yield batch.rows.rename_columns(first.rows.column_names)
