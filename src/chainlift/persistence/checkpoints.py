"""Saving a long fit periodically, so that the same job resumes it after being killed.

A checkpoint is named by a hash of all the inputs of its fit, so that one of other data or settings is never loaded.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.errors import DataError
from chainlift.files import StrPath
from chainlift.io.storage import DiskMatrix
from chainlift.parallel.context import override_execution_context
from chainlift.parallel.threads import split_range
from chainlift.persistence.archive import load_entry, write_archive
from chainlift.progress import logger
from chainlift.version import __version__

MIN_SAVE_INTERVAL = 2.0  # seconds
_FILE_PATTERN = f"*{'[0-9a-f]' * 32}.checkpoint"  # also matches the temporary files that a kill leaves


@contextmanager
def checkpoints(folder: StrPath) -> Iterator[None]:
    """Save the progress of fits within the block in the directory `folder`, and resume from it. Success clears it.

    >>> with chainlift.checkpoints("progress"):
    ...     model = chainlift.fit("experiment.csv", treatment="offer", control="none", funnel="order")
    """
    directory = Path(folder).expanduser().absolute()
    with override_execution_context(checkpoint_directory=directory):
        yield
    for path in directory.glob(_FILE_PATTERN):
        path.unlink()
    with suppress(OSError):  # it was never created, or holds other files
        directory.rmdir()


class Checkpoint:
    """The saved state of one fit to `dataset`; disabled without a `directory`. `settings` are its other inputs."""

    def __init__(self, directory: Path | None, dataset: Dataset, *settings: object) -> None:
        self._directory, self._dataset, self._settings = directory, dataset, settings
        self._last_save_time = time.time()

    def load(self) -> Any:
        """Return the record that was last saved, or None."""
        if not (self._directory and any(self._directory.glob(_FILE_PATTERN)) and self._path.exists()):
            return None
        try:
            record = load_entry(self._path, "record")
        except DataError:
            logger.warning("The checkpoint %s is damaged, so its fit starts again", self._path)
            return None
        logger.info("Resuming from a checkpoint in %s", self._directory)
        return record

    def save_if_due(self, build_record: Callable[[], Any]) -> None:
        if self._directory and time.time() - self._last_save_time >= MIN_SAVE_INTERVAL:
            write_archive(self._path, record=build_record())
            self._last_save_time = time.time()

    @cached_property
    def _path(self) -> Path:
        digest = hashlib.sha256(repr((__version__, self._settings)).encode())
        for value in vars(self._dataset).values():
            if isinstance(value, np.ndarray):
                digest.update(f"{value.dtype}{value.shape}".encode())
                for rows in split_range(len(value)):
                    digest.update(np.ascontiguousarray(value[rows]).data)
            else:
                digest.update(value.digest if isinstance(value, DiskMatrix) else repr(value).encode())
        return Path(self._directory or "", f"{digest.hexdigest()[:32]}.checkpoint")
