"""The number of threads that the process may use, and ordered maps over thread pools."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import pyarrow as pa
from threadpoolctl import ThreadpoolController

MIN_VALUES_PER_THREAD = 50_000  # the minimum number of values in a task that pays for its thread
_MAX_STREAM_THREADS = 8
_worker = threading.local()


def split_range(row_count: int, size: int = 2**20) -> list[slice]:
    """Return consecutive slices of at most `size` that cover `row_count` rows."""
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


@cache
def get_cpu_count() -> int:
    """Return the number of usable CPUs, given the affinity mask and a container's CPU quota."""
    import joblib  # slow to load

    return joblib.cpu_count()


def get_thread_count() -> int:
    """Return the number of threads that the calling thread may use.

    This is at most the CPU count and any OpenMP limit (`OMP_NUM_THREADS`, threadpoolctl). Inside `map_in_threads` it
    is the task's fraction of those.
    """
    if assigned_count := getattr(_worker, "thread_count", 0):
        return assigned_count
    openmp_limits = [pool["num_threads"] for pool in _get_pools("openmp").info()]
    return min([get_cpu_count(), *openmp_limits])


def limit_native_pools() -> None:
    """Lower the thread pools of Arrow, BLAS and OpenMP to a container's CPU quota, which they do not detect."""
    _get_pools.cache_clear()
    if (cpu_count := get_cpu_count()) < (os.cpu_count() or 1):
        pa.set_cpu_count(min(pa.cpu_count(), cpu_count))
        for pool in ThreadpoolController().lib_controllers:
            pool.set_num_threads(min(pool.num_threads, cpu_count))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `function` to each of `items`, dividing the available threads among the calls.

    LightGBM's threads synchronise after every split of every tree. On small tables, or on a busy machine, that takes
    most of their time, whereas independent fits never wait for each other.
    """
    thread_count = get_thread_count()
    # One extra worker lets three equal tasks keep two cores busy to the end.
    worker_count = max(min(len(items), thread_count + (1 < thread_count == get_cpu_count())), 1)

    def initialize_worker() -> None:
        _worker.thread_count = max(thread_count // worker_count, 1)
        _get_pools("openmp").limit(limits=_worker.thread_count)

    with _get_pools("blas").limit(limits=1 if worker_count > 1 else None):  # BLAS has one limit for the whole process
        return list(_map_in_pool(function, items, worker_count, len(items), initialize_worker))


def stream_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], max_threads: int = _MAX_STREAM_THREADS
) -> Iterator[R]:
    """Map lazily, for Arrow's single-threaded kernels, reading ahead one item per thread. Nested calls are serial."""
    worker_count = min(max_threads, _MAX_STREAM_THREADS, pa.cpu_count())
    if worker_count < 2 or hasattr(_worker, "is_streaming"):
        return map(function, items)
    return _map_in_pool(function, items, worker_count, worker_count, lambda: setattr(_worker, "is_streaming", True))


def _map_in_pool[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, max_pending: int, initializer: Callable[[], None]
) -> Iterator[R]:
    pool, pending = ThreadPoolExecutor(worker_count, initializer=initializer), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _get_pools(user_api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=user_api)
