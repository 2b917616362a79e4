import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from chainlift.models.neural.threads import open_thread_pool


def test_overlapping_pools_restore_the_thread_count():
    initial_count = torch.get_num_threads()
    opened, first_closed = threading.Event(), threading.Event()

    def hold_second_pool():
        with open_thread_pool() as (_, thread_count):
            opened.set()
            first_closed.wait(10)
        return thread_count

    with ThreadPoolExecutor(1) as executor:
        with open_thread_pool() as (pool, _):
            worker_count = pool.submit(torch.get_num_threads).result()
            future = executor.submit(hold_second_pool)
            opened.wait(10)
        first_closed.set()
    assert (worker_count, future.result()) == (1, initial_count)
    with ThreadPoolExecutor(1) as new_executor:
        assert new_executor.submit(torch.get_num_threads).result() == initial_count
