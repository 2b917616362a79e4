"""The times of funnel events, and the window after assignment within which they count."""

from collections.abc import Sequence

import numpy as np

from chainlift.config.values import Duration
from chainlift.data.stages import Condition
from chainlift.errors import DataError
from chainlift.io.table import Table


def read_event_times(table: Table, funnel: Sequence[str], time: str | None) -> dict[int, np.ndarray]:
    """Return, by stage index, the times of the stages that are given as `COLUMN:present`.

    Those are dates or, beside a `time` that counts days, numbers that follow it.
    """
    event_times = {}
    for index, stage in enumerate(Condition.parse(text, table, "--funnel") for text in funnel):
        column_type = table.get_type(stage.column) if stage.comparison == ":present" else None
        if column_type == "date" or (column_type == "number" and time and _is_after(table, stage.column, time)):
            event_times[index] = table.get_numbers(stage.column)
    return event_times


def _is_after(table: Table, event_column: str, start_column: str) -> bool:
    is_event = table.is_present(event_column)
    event_time, start = table.get_numbers(event_column)[is_event], table.get_numbers(start_column)[is_event]
    if len(start) < 10 or not (np.ptp(start) and np.ptp(event_time)):
        return False
    return bool(np.mean(event_time >= start) > 0.99 and np.corrcoef(event_time, start)[0, 1] > 0.4)


def truncate_funnel(table: Table, funnel: Sequence[str], time: str | None, window: Duration) -> np.ndarray:
    """Return whether each stage can count, (rows, stages): not if it or an earlier one came after the window."""
    if time is None:
        raise DataError(f"--window is {window}, but there is no time to count from. Pass --time with that column.")
    in_window = np.ones((len(table), len(funnel)), dtype=bool)
    for stage, event_time in read_event_times(table, funnel, time).items():
        if table.get_type(time) != table.get_type(Condition.parse(funnel[stage], table, "--funnel").column):
            raise DataError(f"--window needs dates in {time!r}, since {funnel[stage]!r} is a date. Give it as a date.")
        in_window[:, stage:] &= ~(event_time - table.get_numbers(time) > window.days)[:, None]
    return in_window
