"""The summary sentences claim only what the estimates support."""

import numpy as np
import pytest

import chainlift
from chainlift.reporting.formatting import format_number
from chainlift.results.plan_summary import describe_best_arm


def evaluate_policy(policy, effect=0.2, **options):
    rng = np.random.default_rng(0)
    arm, x = rng.integers(0, 2, 4000), rng.random(4000)
    table = {"arm": arm, "y": rng.random(4000) < 0.3 + effect * arm, "x": x, "rule": policy(x)}
    return chainlift.evaluate(None, table, treatment="arm", funnel="y", policy="rule", **options)


def test_a_policy_that_treats_everyone_is_called_the_same_as_that_arm():
    verdict, _, baselines, *_ = evaluate_policy(lambda x: x >= 0).answer
    assert (
        verdict == "This policy is not shown to beat the best single arm (“1” for everyone); “1” raises “y” on average."
    )
    assert baselines == "Among the evaluated rows it is the same as “1” alone."


def test_a_policy_that_treats_nobody_gets_no_credit_for_beating_a_harmful_arm():
    verdict, _, baselines, *_ = evaluate_policy(lambda x: x < 0, effect=-0.1).answer
    assert verdict.startswith("This policy is not shown to beat leaving everyone on “0”; every arm does worse")
    assert "the same as treating nobody" in baselines


@pytest.mark.parametrize("money", [{}, {"cost": {1: 0.5}, "worth": 10}])
def test_spend_is_mentioned_only_if_an_arm_has_a_cost(money):
    evaluation = evaluate_policy(lambda x: x > 0.5, **money)
    assert ("spend" in str(evaluation)) == bool(money)
    assert describe_best_arm(evaluation.plan) == ("“1” at random" if money else "“1” for everyone")


def test_a_baseline_with_its_own_spend_is_labeled(evaluations):
    evaluation = evaluations["markup_in_names"]
    assert evaluation._tabulate_plans().rows[-1][0] == "The policy in rule, at its own spend"


@pytest.mark.parametrize(
    ("value", "scale", "text"), [(0, None, "0"), (-3e-12, None, "0"), (0.3, 900, "0"), (3, 900, "+3")]
)
def test_a_value_that_rounds_to_zero_has_no_sign(value, scale, text):
    assert format_number(value, scale, sign=True) == text
