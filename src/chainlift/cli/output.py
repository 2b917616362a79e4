"""Progress, warnings and errors, all on standard error."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from chainlift.errors import DataWarning
from chainlift.progress import logger
from chainlift.quoting import escape_controls

_CLEAR_LINE = "\r\x1b[K"
_LOG_INTERVAL = 5  # seconds


def print_message(text: str) -> None:
    print(_CLEAR_LINE * sys.stderr.isatty() + escape_controls(text), file=sys.stderr)


def print_result(result: object) -> None:
    """Print a result, replacing any progress line."""
    print(_CLEAR_LINE * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)
    encoding = sys.stdout.encoding or "utf-8"
    print(str(result).rstrip("\n").encode(encoding, "backslashreplace").decode(encoding))


class _ProgressHandler(logging.Handler):
    """INFO records get a line each. DEBUG records are overwritten on a terminal, and rate-limited in a log."""

    def __init__(self) -> None:
        super().__init__()
        self.last_printed = time.time()

    def emit(self, record: logging.LogRecord) -> None:
        is_debug = record.levelno < logging.INFO
        if is_debug and sys.stderr.isatty():
            print(f"{_CLEAR_LINE}  {escape_controls(record.getMessage())}", end="", file=sys.stderr, flush=True)
        elif not is_debug or record.created - self.last_printed >= _LOG_INTERVAL:
            print_message("  " * is_debug + record.getMessage())
            self.last_printed = record.created


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """Only a `DataWarning` is a note about the user's data; any other is shown under its own category."""
    print_message(f"{'Note' if issubclass(category, DataWarning) else category.__name__}: {message}")


@contextmanager
def report_progress() -> Iterator[None]:
    handler, level = _ProgressHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
