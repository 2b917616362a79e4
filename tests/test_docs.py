"""The documentation's examples run, and its links resolve. The recipes have tests of their own."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import chainlift
from chainlift.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").partition("## Recipes")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def execute_page(page):
    namespace = {}
    code = "\n".join(find_code_blocks(page, "python")).replace("8_000", "2_000")
    exec(code.replace("run(past,", "run(past, settings={'sweeps': 10},"), namespace)
    return namespace


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tutorial(capsys):
    Path("job.toml").write_text(find_code_blocks("tutorial.md", "toml")[0].replace("12000", "600"))
    for line in "".join(find_code_blocks("tutorial.md", "sh")).replace("60000", "3000").splitlines():
        assert main(shlex.split(line)[1:] + ["--set", "sweeps=10"] * line.startswith("chainlift run")) == 0
    assert "Raw rates" in capsys.readouterr().out
    send_list = pd.read_csv("send.csv")
    assert len(send_list) == 3000 and 0 < send_list.expected_cost.sum() <= 600.001
    assert (send_list.group == "holdout").mean() == pytest.approx(0.1, abs=0.02)
    for heading in ("How much to spend", "Where in the funnel", "Who responds", "Do the predictions hold?"):
        assert heading in Path("later.html").read_text(encoding="utf-8")


def test_the_python_page():
    namespace = execute_page("python.md")
    assert namespace["model"].predict_funnel(namespace["later"]).shape == (2000, 3, 2)
    assert 1999 < namespace["plan"].spend <= 2000
    assert namespace["trial"].arms == ["none", "10off", "5off"]


def test_the_customers_page():
    namespace = execute_page("customers.md")
    assert (namespace["low"] < namespace["high"]).all() and namespace["contributions"].shape == (2000, 2, 9)
    assert set(namespace["by_channel"].label) == {"app", "store", "web"}
    assert "reason_2" in namespace["result"].plan.table.column_names
    assert {"uplift_value_coupon_a_low", "reason_3_coupon_b"} <= set(namespace["scores"].column_names)


def test_the_migration_page():
    namespace = execute_page("migrating.md")
    assert namespace["uplift"].mean() > 0 and namespace["plan"].spend == 500 and Path("gain.png").exists()
    text = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    assert set(re.findall(r'`"([a-z-]+)"`', text)) <= {*chainlift.MODELS, "causalml", "sklift"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
