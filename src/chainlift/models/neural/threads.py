"""A thread pool that parallelises over rows, in place of PyTorch's intra-op parallelism."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from chainlift.parallel.threads import get_cpu_count

_lock = threading.Lock()
_saved_thread_counts: list[int] = []  # the user's setting, once for each open pool


@contextmanager
def open_thread_pool() -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """Yield a pool of as many threads as PyTorch may use, and that count. Intra-op parallelism is off meanwhile.

    These networks are chains of short operations. Intra-op parallelism synchronises the cores after every operation,
    and stalls whenever another process preempts one. A thread that runs the whole network on its own rows keeps them
    in its own cache and never blocks.
    """
    # glibc returns freed memory to the system, and faults it in again for the next chunk, unless it has seen a larger
    # block freed. This one is just under the maximum mmap threshold, and is never touched.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    with _lock:
        user_thread_count = _saved_thread_counts[0] if _saved_thread_counts else torch.get_num_threads()
        _saved_thread_counts.append(user_thread_count)
        torch.set_num_threads(1)
    try:
        thread_count = min(user_thread_count, get_cpu_count())
        with ThreadPoolExecutor(thread_count, initializer=_initialize_thread) as pool:
            yield pool, thread_count
    finally:
        with _lock:
            torch.set_num_threads(_saved_thread_counts.pop())


def _initialize_thread() -> None:
    # Both settings are thread-local. Saturated gates produce denormal numbers, on which a CPU can be very slow.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
