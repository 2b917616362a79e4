"""The public functions' keywords are visible to `inspect`, `help` and type checkers."""

import ast
import inspect
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import chainlift
from chainlift import keywords
from chainlift.config.options import OPTION_GROUPS

PACKAGE = Path(chainlift.__file__).parent
FUNCTIONS = "audit calibrate compare evaluate fit plan rank readout run score simulate tune"
USER_PROGRAM = """
import chainlift
data = chainlift.simulate(100, arms=2).table
model = chainlift.fit(data, treatment="offer", control=0, funnel=["order"], cost={"a": 0.5, "b": "@price"})
chainlift.plan(chainlift.load("model.chainlift"), data, budget=10, cap=["a=5"]).save("plan.csv")
chainlift.TLearner(control="none"), chainlift.metrics, chainlift.__version__
chainlift.run(data, budgte=10)  # call-arg
chainlift.run(data, design="random")  # arg-type
chainlift.simulate(arms="2")  # arg-type
chainlift.fitt(data)  # attr-defined
count: int = chainlift.load("model.chainlift").stages_  # assignment
"""


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_every_parameter_is_named_typed_and_documented(name):
    function = getattr(chainlift, name)
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD and parameter.annotation is not parameter.empty
        assert f"    {parameter.name}: " in function.__doc__
    assert ">>> chainlift." in function.__doc__ and " --" not in function.__doc__


def test_a_signature_has_the_defaults_of_its_own_options():
    parameters = inspect.signature(chainlift.run).parameters
    assert (parameters["holdout"].default, parameters["cost"].default) == (0.0, ()) and "trials" not in parameters


def test_keywords_and_parsed_options_have_the_same_names():
    declarations = (keywords.EvaluateKeywords, keywords.TuneKeywords, keywords.SimulationKeywords)
    names = {name for declaration in declarations for name in declaration.__annotations__}
    assert sorted(field.name for group in OPTION_GROUPS for field in fields(group)) == sorted(names)


def test_the_stub_exports_every_public_name():
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text())
    (exports,) = [ast.literal_eval(node.value) for node in stub.body if isinstance(node, ast.Assign)]
    assert set(exports) == set(chainlift.__all__)


def test_mypy_checks_a_user_program(tmp_path):
    (tmp_path / "program.py").write_text(USER_PROGRAM)
    # Third-party packages are skipped, which saves most of the time.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n[mypy-chainlift.*]\nfollow_imports = silent")
    environment = os.environ | {"MYPYPATH": str(PACKAGE.parent)}
    command = [sys.executable, "-m", "mypy", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    errors = [(int(line.split(":")[1]), line.split("[")[-1][:-1]) for line in output.splitlines() if ": error:" in line]
    lines = enumerate(USER_PROGRAM.splitlines(), 1)
    assert errors == [(number, line.split("# ")[1]) for number, line in lines if "# " in line], output
