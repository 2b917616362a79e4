"""The package's logger, and the progress of a long task with an estimate of the remaining time."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

logger = logging.getLogger("chainlift")

_LOG_INTERVAL = 1.0  # seconds before the first record, and between records


class ProgressReporter:
    """Call it with the completed fraction of a task. The rate is measured from the first call, as a task may resume."""

    def __init__(self, task: str, qualifier: str = "about") -> None:
        self._task, self._qualifier, self._last_log_time = task, qualifier, -math.inf
        self._start: tuple[float, float] | None = None

    def __call__(self, fraction: float, message: str = "") -> None:
        now = time.monotonic()
        start_time, start_fraction = self._start = self._start or (now, fraction)
        if now - max(start_time, self._last_log_time) >= _LOG_INTERVAL and start_fraction < fraction < 1:
            self._last_log_time = now
            remaining = _format_duration((now - start_time) * (1 - fraction) / (fraction - start_fraction))
            logger.debug("%s: %s, %s %s left", self._task, message or f"{fraction:.0%}", self._qualifier, remaining)


def track_progress[Item](
    task: str, items: Iterable[Item], total: int, size: Callable[[Any], int] = lambda _: 1
) -> Iterator[Item]:
    """Yield `items`, whose sizes sum to `total`, and report progress after each."""
    report_progress, completed = ProgressReporter(task), 0
    for item in items:
        yield item
        completed += size(item)
        report_progress(completed / max(total, 1))


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
