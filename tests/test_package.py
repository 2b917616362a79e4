"""Guarantees of the installed package, for any versions of its dependencies."""

import ast
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import chainlift

SOURCE = Path(chainlift.__file__).parent


def test_no_private_name_is_imported_from_another_library():
    imported = [
        f"{getattr(node, 'module', '') or ''}.{alias.name}".lstrip(".")
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    assert "sklearn.base.clone" in imported
    assert [name for name in imported if "._" in name and not name.startswith("chainlift")] == []


def test_every_module_imports():
    names = [
        module.name for module in pkgutil.walk_packages([str(SOURCE)], "chainlift.") if "__main__" not in module.name
    ]
    assert len(list(map(import_module, names))) > 100


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(chainlift.DataError, match=r"needs optuna.*pip install .\.\[tune\]"):
        chainlift.tune("log.csv", model="s-learner", treatment="offer", funnel="order")


def test_one_seed_gives_one_result_in_any_process():
    code = """
import chainlift, hashlib
log = chainlift.simulate(1500, household=2).table
roles = dict(treatment="offer", control="none", funnel="click,order", value="spend", cluster="household")
options = dict(cost={"coupon_a": 1}, budget=99, explore=0.1, seed=0)
run = chainlift.run(log, model="t-learner", **roles, id="customer_id", **options)
print(run.to_json(), hashlib.md5(run.model.predict_funnel(log).tobytes()).hexdigest())
print(run.plan.table["arm"].to_pylist())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert first == second
