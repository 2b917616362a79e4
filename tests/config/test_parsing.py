"""Every accepted form of an option gives the same parsed value, which keeps the text that was typed."""

import json
import pickle
from dataclasses import asdict, replace
from fractions import Fraction

import numpy as np
import pytest

import chainlift
from chainlift import DataError
from chainlift.config.options import Limits, Money, Roles
from chainlift.data.label_matching import index_by_label


@pytest.mark.parametrize("cost", [{"a=b": "0.50", 1: 2.0}, ["a=b=0.50", "1=2"], np.array(["A=B = 0.50", "1=2"])])
def test_mappings_and_strings_give_the_same_amounts(cost):
    amounts = index_by_label(Money(cost=cost).cost, ["a", "a=b", "1"], "--cost")
    assert {index: (amount, amount.number) for index, amount in amounts.items()} == {1: ("0.50", 0.5), 2: ("2", 2)}


def test_the_longest_known_label_separates_a_label_from_a_condition():
    eligible = Limits(eligible="a=tier=gold").eligible
    assert index_by_label(eligible, ["a"], "--eligible") == {0: "tier=gold"}
    assert index_by_label(eligible, ["a", "a=tier"], "--eligible") == {1: "gold"}
    assert index_by_label(Limits(eligible={"a": "tier=gold"}).eligible, ["a", "a=tier"], "") == {0: "tier=gold"}


def test_parsed_values_serialize_as_typed_and_survive_copies():
    roles = Roles(split="a=90%,b=0.1", window="36h", value_cap="none", bands=["6,7", 8])
    stored = json.loads(json.dumps(asdict(roles)))
    assert [stored[name] for name in ("split", "window", "value_cap", "bands")] == [
        ["a=90%", "b=0.1"],
        "36h",
        "none",
        ["6,7", "8"],
    ]
    for copy in (Roles(**stored), replace(roles, id="id"), pickle.loads(pickle.dumps(roles))):
        assert (copy.window.days, copy.value_cap.number, copy.band_edges) == (1.5, np.inf, [6, 7, 8])
        assert [amount.number for amount in index_by_label(copy.split, ["a", "b"], "").values()] == [0.9, 0.1]


def test_numbers_may_be_text_or_numpy_scalars():
    assert Money(margin=".3", budget=np.int64(5)) == Money(margin=0.3, budget=5.0)
    assert Money(budget="inf").budget == np.inf and Roles(control="none", fill_earlier=np.True_).control == "none"


@pytest.mark.parametrize(
    ("group", "keywords", "message"),
    [
        (Money, {"cost": "0.5"}, "`cost` must start with one of the arms"),
        (Money, {"cost": {"a": -1}}, "`cost` needs a plain number of 0 or more.*'-1'"),
        (Money, {"redemption_cost": {"a": "150%"}}, "`redemption_cost` must be at most 100%"),
        (Money, {"margin": 30}, "`margin` is 30, but must be a fraction"),
        (Money, {"budget": float("nan")}, "`budget` needs a plain number"),
        (Limits, {"cap": {"a": 0.5}}, "`cap` is a whole number of customers"),
        (Roles, {"bands": "8,6"}, "`bands` must be rising numbers"),
        (Roles, {"value_cap": 0}, "`value_cap` must be a positive amount"),
    ],
)
def test_invalid_values_are_rejected_without_data(group, keywords, message):
    with pytest.raises(DataError, match=message):
        group(**keywords)


def test_a_boolean_or_a_fraction_is_accepted_as_a_number():
    assert Limits(holdout=False).holdout == 0.0
    assert Money(budget=Fraction(41, 2)).budget == 20.5


def test_simulating_without_a_seed_draws_new_rows():
    assert chainlift.simulate(50, seed=None).table != chainlift.simulate(50, seed=None).table


@pytest.mark.parametrize(("options", "keyword"), [({"arms": 2.5}, "arms"), ({"control_share": 2}, "control_share")])
def test_an_error_of_the_simulator_names_the_keyword(options, keyword):
    with pytest.raises(chainlift.DataError, match=f"^`{keyword}` must be"):
        chainlift.simulate(10, **options)
