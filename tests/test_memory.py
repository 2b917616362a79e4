"""Memory must stay near the size of the input, whatever the number of cores."""

import os
import subprocess
import sys

import pytest

FIT = """
import re, numpy as np, chainlift

def read_memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

rng = np.random.default_rng(0)
X, arm, y = rng.random((120_000, 220), np.float32), *rng.integers(0, 2, (2, 120_000))
model = chainlift.MODELS["t-learner"](max_trees=2).fit(X[:500, :2], y[:500], treatment=arm[:500])
before = read_memory("VmRSS")
model.fit(X, y, treatment=arm)
fitting = read_memory("VmHWM")
open("/proc/self/clear_refs", "w").write("5")  # which resets the peak
fitted = read_memory("VmRSS")
model.predict(X)
print((fitting - before) / X.nbytes, (read_memory("VmHWM") - fitted) / X.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_fitting_adds_under_three_times_the_input_and_predicting_under_once_on_one_thread_or_two():
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", FIT], env=os.environ | {"OMP_NUM_THREADS": count}, stdout=subprocess.PIPE
        )
        for count in "12"
    ]
    (one_thread, two_threads), predicting = zip(
        *(map(float, process.communicate()[0].split()) for process in processes), strict=True
    )
    assert max(one_thread, two_threads) < 3 and two_threads < one_thread + 0.3
    assert max(predicting) < 1
