"""Every command in the tutorial's recipes runs, and does what the text says."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import chainlift
from chainlift.cli import main

DOCS = Path(__file__).parents[1] / "docs"
TEXT = (DOCS / "tutorial.md").read_text(encoding="utf-8")


def run_recipe(heading):
    section = TEXT.split(f"## {heading}")[1].split("\n#")[0]
    for line in re.findall(r"^chainlift (.*)", section.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line)
        if words[0] == "readout":
            write_results()
        assert main(words + ["--model", "s-learner"] * (words[0] in ("run", "fit"))) == 0


def simulate_log(column, arms, seed=0, **options):
    rows = chainlift.simulate(6000, seed=seed, **options).table.to_pandas()
    rows["offer"] = rows.offer.map(dict(zip(["none", "coupon_a", "coupon_b"], ["none", *arms], strict=True)))
    return rows.rename(columns={"offer": column, "customer_id": "customer", "spend": "revenue"})


def write_results():
    send_list = pd.read_csv("sent.csv")[["customer", "arm", "group", "propensity"]]
    send_list.merge(simulate_log("email", ["short", "long"], 1).drop(columns="email")).to_csv(
        "results.csv", index=False
    )


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_email_and_the_next_campaign(capsys):
    simulate_log("email", ["short", "long"]).assign(unsubscribed=np.arange(6000) % 40 == 0).to_csv(
        "email.csv", index=False
    )
    simulate_log("email", ["short", "long"], 1).drop(columns=["email", "click", "order", "revenue"]).to_csv(
        "next_month.csv"
    )
    run_recipe("A budgeted e-mail")
    assert (pd.read_csv("email/plan.csv").arm != "none").sum() == 2000
    run_recipe("From this campaign to the next")
    assert "Against “holdout”, “plan” changes" in capsys.readouterr().out
    assert chainlift.load("next.chainlift").arms_ == ["none", "long", "short"]


def test_coupon(capsys):
    simulate_log("coupon", ["10off", "20off"]).rename(columns={"revenue": "basket"}).to_csv("coupon.csv", index=False)
    run_recipe("A percent-off coupon")
    assert 0 < pd.read_csv("coupon/plan.csv").expected_cost.sum() <= 1000.001
    assert "by who redeems" in capsys.readouterr().out


def test_retention():
    rows = simulate_log("offer", ["gift", "call"])
    rows = rows.assign(churned=1 - rows.click, lifetime_value=rows.past_spend)
    rows.drop(columns=["click", "order", "revenue"]).to_csv("retention.csv", index=False)
    run_recipe("A retention offer")
    arm = pd.read_csv("retention/plan.csv").arm
    assert (arm == "call").sum() == 500
    assert rows.lifetime_value[arm == "call"].mean() > 2 * rows.lifetime_value.mean()


def test_revenue():
    simulate_log("offer", ["gift", "call"]).drop(columns=["click", "order"]).to_csv("revenue.csv", index=False)
    run_recipe("Revenue as the only outcome")
    assert chainlift.load("revenue/model.chainlift").stages_ == ["revenue>0"]


def test_households():
    simulate_log("letter", ["postcard", "catalogue"], household=3).drop(columns=["click", "revenue"]).to_csv(
        "mail.csv", index=False
    )
    run_recipe("Mail to households")
    households = pd.read_csv("mail/plan.csv").groupby("household").arm
    assert households.nunique().max() == 1
    assert 0 < households.first().map({"postcard": 0.5, "catalogue": 2}).sum() <= 600


def test_external_scores(capsys):
    rows = simulate_log("email", ["short", "long"])
    rows.assign(uplift_short=0.01, uplift_long=rows.share_on_sale - 0.3, current_rule="short").to_csv("scored.csv")
    run_recipe("Evaluate your current rule")
    assert "The policy in current_rule earns" in capsys.readouterr().out
