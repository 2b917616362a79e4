"""Where a job runs its independent tasks, and where it saves checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from chainlift.parallel.threads import map_in_threads


class Executor(Protocol):
    """A cluster. Functions are copied to other processes, so their only effect must be their return value."""

    cpu_count: int

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run one task for each item."""

    def stream[T, B, R](
        self, items: Sequence[T], read: Callable[[T], Iterable[B]], function: Callable[[B], R]
    ) -> Iterator[R]:
        """Apply `function` to each batch that `read` yields for each item: once, in order and in bounded memory."""

    def run_distributed[R](self, function: Callable[[], R], use_gpus: bool) -> R:
        """Call `function` in every process of one `torch.distributed` group, and return the result of rank 0."""


class DiskBuffer(ABC):
    """Bytes in a file that only this process can open, which an executor must therefore copy to its workers."""

    @abstractmethod
    def __call__(self) -> Any: ...


@dataclass(frozen=True)
class ExecutionContext:
    executor: Executor | None = None  # None runs tasks in this process
    checkpoint_directory: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop the executor from a worker's copy, so that nested tasks run in that worker."""
        return ExecutionContext, (None, self.checkpoint_directory)

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Map `function`, which must have no side effects, on the executor or else in local threads."""
        return self.executor.map(function, items) if self.executor else map_in_threads(function, items)


LOCAL_CONTEXT = ExecutionContext()
_current_context = ContextVar("execution_context", default=LOCAL_CONTEXT)


def get_execution_context() -> ExecutionContext:
    """Return the context set by `on_ray` and `checkpoints`. Only entry points call this; other code is passed it."""
    return _current_context.get()


@contextmanager
def override_execution_context(**changes: Any) -> Iterator[None]:
    token = _current_context.set(replace(_current_context.get(), **changes))
    try:
        yield
    finally:
        _current_context.reset(token)
