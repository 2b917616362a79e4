"""Evaluations of several shapes, each computed once, and their report pages."""

import warnings
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pyarrow as pa
import pytest

import chainlift
from chainlift.results.run import Run
from chainlift.stats.estimates import UNKNOWN, Estimate

ROLES = {"treatment": "offer", "control": "none"}


def relabel_arms(table, labels):
    arms = pa.array([labels.get(arm, arm) for arm in table["offer"].to_pylist()])
    return table.set_column(table.column_names.index("offer"), "offer", arms)


def add_true_scores(campaign, labels):
    """Return the campaign's table with each arm's true uplift, and the options that name those columns."""
    table, scores = relabel_arms(campaign.table, labels), {}
    for index, arm in enumerate(campaign.arms[1:], 1):
        uplift = campaign.funnel[:, index, -1] - campaign.funnel[:, 0, -1]
        table = table.append_column(f"score{index}", pa.array(uplift))
        scores[labels.get(arm, arm)] = f"score{index}"
    return table, {"scores": scores, "features": list(campaign.features)}


def create_full_run():
    money = {"value": "spend", "cost": {"coupon_a": 0.4, "coupon_b": 0.8}, "margin": 0.3, "budget": 1200}
    table = chainlift.simulate(6000).table.drop_columns("customer_id")
    return chainlift.run(table, model="s-learner", **ROLES, funnel=["click", "order"], **money)


def evaluate_markup_in_names():
    """Confounded assignment, a guardrail and a baseline policy, with names that contain HTML, TeX and Jinja."""
    labels = {"none": "<b>none</b>", "coupon_a": "_$5 off $20", "coupon_b": "优惠券 café <script>alert(1)</script>"}
    table, options = add_true_scores(chainlift.simulate(5000, targeting=1.5), labels)
    names = {"click": '"><img src=x onerror=alert(1)', "days_since_order": "</svg>{{ 7 * 7 }}\x07距上次"}
    table = table.append_column("<i>left</i>", pa.array(np.random.default_rng(0).random(5000) < 0.05))
    table = table.append_column("rule", pa.array([labels["coupon_a"], labels["none"]] * 2500)).rename_columns(names)
    options["features"] = [names.get(name, name) for name in options["features"]]
    roles = {**ROLES, "control": labels["none"], "funnel": [names["click"], "order"], "guardrail": ["<i>left</i>"]}
    cost = dict.fromkeys(options["scores"], 0.5)
    return chainlift.evaluate(None, table, **roles, **options, policy="rule", worth=20, cost=cost)


def evaluate_many_arms():
    campaign = chainlift.simulate(4000, arms=20, stages=5)
    labels = {arm: f"Spring WIN-BACK offer with free delivery, {arm}" for arm in campaign.arms[1:]}
    stages = [f"customer_reached_the_{stage}_step_within_fourteen_days" for stage in campaign.stages]
    table, options = add_true_scores(campaign, labels)
    table = table.rename_columns(dict(zip(campaign.stages, stages, strict=True)))
    money = {"worth": 5_000_000, "cost": {arm: 20_000 * (index + 1) for index, arm in enumerate(options["scores"])}}
    return chainlift.evaluate(None, table, **ROLES, funnel=stages, **options, **money)


def evaluate_policy_only():
    table = chainlift.simulate(2000, arms=2, stages=1).table.select(["offer", "order", "member"])
    return chainlift.evaluate(None, table, **ROLES, funnel=["order"], policy="member")


def create_run_without_features():
    table = chainlift.simulate(300, effect=0).table.select(["offer", "click", "order"])
    return chainlift.run(table, model="s-learner", **ROLES, funnel=["click", "order"])


def clear_estimates(record):
    """Return a copy of `record` with every estimate unknown."""
    if isinstance(record, Estimate):
        return UNKNOWN
    if is_dataclass(record):
        return replace(record, **{field.name: clear_estimates(getattr(record, field.name)) for field in fields(record)})
    if isinstance(record, dict):
        return {key: clear_estimates(item) for key, item in record.items()}
    return [clear_estimates(item) for item in record] if isinstance(record, list) else record


CASES = {
    "full_run": create_full_run,
    "markup_in_names": evaluate_markup_in_names,
    "many_arms": evaluate_many_arms,
    "policy_only": evaluate_policy_only,
    "no_features": create_run_without_features,
}


@pytest.fixture(scope="session")
def results():
    """A run or an evaluation, by the name of the case."""
    results = {name: create_result() for name, create_result in CASES.items()}
    return results | {"all_unknown": clear_estimates(results["full_run"].evaluation)}


@pytest.fixture(scope="session")
def evaluations(results):
    return {name: getattr(result, "evaluation", result) for name, result in results.items()}


@pytest.fixture(scope="session")
def render_report(tmp_path_factory):
    def render(result):
        directory = tmp_path_factory.mktemp("report")
        result.save(directory if isinstance(result, Run) else directory / "report.html")
        return (directory / "report.html").read_text(encoding="utf-8")

    return render


@pytest.fixture(scope="session")
def pages(results, render_report):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return {name: render_report(result) for name, result in results.items()}


@pytest.fixture(params=[*CASES, "all_unknown"])
def case(request):
    return request.param
