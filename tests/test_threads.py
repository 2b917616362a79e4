import os
import subprocess
import sys
import threading
import time

import pytest
from joblib import cpu_count
from threadpoolctl import threadpool_info, threadpool_limits

from chainlift.parallel.threads import map_in_threads


def get_thread_id_and_limit(_):
    time.sleep(0.02)
    limits = [runtime["num_threads"] for runtime in threadpool_info() if runtime["user_api"] == "openmp"]
    return threading.get_ident(), min(limits)


@pytest.mark.parametrize("task_count", [1, 4])
def test_an_openmp_limit_is_respected(task_count):
    with threadpool_limits(1, "openmp"):
        thread_ids, limits = zip(*map_in_threads(get_thread_id_and_limit, range(task_count)), strict=True)
    assert (len(set(thread_ids)), set(limits)) == (1, {1})


@pytest.mark.skipif(cpu_count() < 2, reason="needs two cores")
def test_without_a_limit_tasks_run_concurrently_and_keep_their_order():
    barrier = threading.Barrier(2, timeout=10)
    with threadpool_limits(cpu_count(), "openmp"):
        assert map_in_threads(lambda item: (barrier.wait(), item)[1], "ab") == ["a", "b"]


def test_every_pool_respects_a_cpu_quota():
    """LOKY_MAX_CPU_COUNT enters joblib's count exactly as a cgroup quota does."""
    code = """
import chainlift, lightgbm, pyarrow, threadpoolctl
requested, train, predict = [], lightgbm.train, lightgbm.Booster.predict
lightgbm.train = lambda *args, **kwargs: requested.append(args[0]["num_threads"]) or train(*args, **kwargs)
lightgbm.Booster.predict = lambda *args, **kwargs: requested.append(kwargs["num_threads"]) or predict(*args, **kwargs)
log = chainlift.simulate(12_000, noise=10).table
features = log.drop(["offer", "click", "order", "spend"])
chainlift.TLearner(control="none").fit(features, log["order"], treatment=log["offer"])
chainlift.audit(log, treatment="offer", control="none", funnel="click,order", value="spend")
chainlift.ECUP
from chainlift.models.neural.threads import open_thread_pool
with open_thread_pool() as (_, torch_count):
    pass
native = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(set(requested), native, pyarrow.cpu_count(), torch_count)
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"})
    assert output.split() == [b"{1}", b"{1}", b"1", b"1"]
