"""Without PyTorch the package works and names the extra; and no call loads a library that it does not use."""

import subprocess
import sys
from pathlib import Path

import pytest

SAVED = Path(__file__).parent / "models" / "saved"
SETUP = """
import chainlift, pytest
log = chainlift.simulate(1500).table
roles = dict(treatment="offer", control="none", funnel="click,order", value="spend")
arguments = dict(X=log.select(["age"]), y=log["order"], treatment=log["offer"])
"""
# An absent package, as both `import` and `find_spec` see it. SciPy fails on a None entry in sys.modules.
HIDE_TORCH = """
import importlib.machinery
find_spec = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *args: None if name == "torch" else find_spec(name, *args)
"""


def run_python(code):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_without_torch_networks_name_the_extra_and_other_models_run():
    code = f"""
from chainlift import *
for call in (
    lambda: chainlift.ECUP,
    lambda: chainlift.run(log, model="tarnet", **roles),
    lambda: chainlift.fit(log, model="s-learner:base=network", **roles),
    lambda: chainlift.load({str(SAVED / "ecup.chainlift")!r}),
    lambda: chainlift.load({str(SAVED / "s-learner+network.chainlift")!r}),
):
    with pytest.raises(chainlift.DataError, match=r"pip install '.\\[torch\\]'") as raised:
        call()
    assert "damaged" not in str(raised.value)
comparison = chainlift.compare(log, models="ecup,t-learner", **roles)
assert list(comparison.models) == ["t-learner"] and list(comparison.failures) == ["ecup"]
print(comparison)
"""
    assert "'.[torch]'" in " ".join(run_python(HIDE_TORCH + SETUP + code).split())


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("chainlift.run(log, settings={'sweeps': 5}, **roles)", ["lightgbm"]),
        (
            "chainlift.ECUP(control='none', max_epochs=1).fit(**arguments)",
            ["torch"],
        ),
        ("chainlift.Auto(control='none', sweeps=5).fit(**arguments)", []),
    ],
)
def test_a_call_loads_only_the_libraries_that_it_uses(call, expected):
    loaded = run_python(f"{SETUP}{call}\nimport sys; print(*sorted({{'lightgbm', 'torch'}} & set(sys.modules)))")
    assert loaded.split() == expected
