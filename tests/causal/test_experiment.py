import numpy as np
import pytest

from chainlift import DataError
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Roles, parse_options
from chainlift.io.table import Table

COLUMNS = {
    "id": ["001", "002", "003", "004", "005", "006"],
    "arm": [" B", "none", "a", "NONE", "b", "a"],
    "age": [31, 45, None, 22, 60, 38],
    "click": ["yes", "no", "yes", "yes", "no", "no"],
    "order": [1, None, 0, 1, 0, 0],
    "revenue": [12.5, None, 0, 30.0, 0, 0],
    "status": ["paid", "open", "open", "Paid", "open", "open"],
    "paid_at": ["2026-03-14", None, None, "2026-03-15", None, None],
    "rate": [5.0, 6.0, 6.5, 8.0, 9.0, 11.0],
}


def create_experiment(changes=None, **roles):
    roles = {"treatment": "arm", "control": "none", "funnel": "click,order"} | roles
    return read_experiment(Table.from_data(COLUMNS | (changes or {})), *parse_options(roles, Roles))


def test_control_comes_first_and_labels_are_normalized():
    experiment = create_experiment(treatment="ARM ", control="None")
    assert [arm.lower() for arm in experiment.arms] in (["none", "a", "b"], ["none", "b", "a"])
    assert experiment.dataset.arm[[1, 3]].tolist() == [0, 0]
    assert experiment.dataset.arm[0] == experiment.dataset.arm[4] != experiment.dataset.arm[2]


def test_columns_with_a_role_are_never_features_even_if_requested():
    assert create_experiment(value="revenue", id="id", drop="status,paid_at").features == ("age", "rate")
    assert create_experiment(value="revenue", id="id", features="age,click,revenue,arm,id").features == ("age",)


@pytest.mark.parametrize(
    "stage", ["order", "revenue>0", "revenue >= 10", "status=paid", "status!=open", "paid_at:present"]
)
def test_equivalent_stage_conditions_agree(stage):
    assert create_experiment(funnel=["click", stage]).dataset.reached[:, 1].tolist() == [1, 0, 0, 1, 0, 0]


def test_value_alone_implies_a_stage_and_keeps_refunds():
    assert create_experiment(funnel=None, value="revenue").stages == ("revenue>0",)
    refunded = create_experiment({"revenue": [12.5, 0, -4, 30, 0, 0]}, funnel=None, value="revenue")
    assert refunded.dataset.reached[:, 0].tolist() == [1, 0, 1, 1, 0, 0]
    assert refunded.dataset.value[2] == -4


def test_fill_earlier_credits_an_untracked_click():
    assert create_experiment({"order": [1, 1, 0, 1, 0, 0]}, fill_earlier=True).dataset.reached[:, 0].tolist() == [
        1,
        1,
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize("edges", ["6,8", "0,6,8,20"])
def test_bands_close_on_the_right(edges):
    experiment = create_experiment(treatment="rate", bands=edges, control="6 to 8")
    assert experiment.dataset.arm.tolist() == [1, 1, 0, 0, 2, 2]


def test_numeric_arms_sort_as_numbers_and_only_zero_one_needs_no_control():
    assert create_experiment({"arm": [10, 0, 5, 0, 10, 5]}, control=0).arms == ("0", "5", "10")
    assert create_experiment({"arm": [True, False] * 3}, control=None).dataset.arm.tolist() == [1, 0] * 3
    with pytest.raises(DataError, match="`control`"):
        create_experiment({"arm": [1, 2] * 3}, control=None)


def test_repeated_ids_become_clusters():
    experiment = create_experiment({"id": list("aabcdd")}, id="id")
    assert experiment.repeated_id_count == 2
    assert len(np.unique(experiment.dataset.unit)) == 4


@pytest.mark.parametrize(
    ("changes", "roles", "message"),
    [
        ({}, {"funnel": "clik,order"}, "'clik'.*Did you mean 'click'"),
        ({}, {"control": "nothing"}, "'nothing'.*'arm' has 0 rows.*Use one of"),
        ({"order": [1, 0, 2, 3, 0, 0]}, {}, "'order'.*2 rows.*row 3 holds 2.*'order>0'"),
        ({}, {"funnel": "status"}, "'status'.*6 rows.*Give a condition"),
        ({"order": [1, 1, 0, 1, 1, 0]}, {}, "2 rows reach 'order' without 'click'.*row 2.*`fill_earlier=True`"),
        ({"order": [None, 0, 0, 1, 0, 0]}, {}, "'order'.*not be empty.*1 row.*row 1"),
        ({"arm": ["a", None, "a", "none", "", "a"]}, {}, "'arm'.*2 rows.*row 2"),
        ({"arm": ["none"] * 6}, {}, "two arms.*'none'"),
        ({}, {"treatment": "rate", "bands": "6,7,7.5", "control": "up to 6"}, "0 rows of '7 to 7.5'"),
        ({"revenue": [None, 0, 0, 1, 0, 0]}, {"value": "revenue"}, "'revenue'.*wherever 'order'"),
        ({"revenue": [1, 7, 0, 1, 0, 0]}, {"value": "revenue"}, "'revenue'.*row 2 holds 7"),
        ({}, {"funnel": "status=lost"}, "never holds"),
        ({}, {"propensity": "rate"}, "'rate'.*probabilities"),
        ({"rate": [1, 1, -1, 1, 1, 1]}, {"weight": "rate"}, "'rate'.*row 3 holds -1"),
        ({}, {"funnel": None}, "No outcome"),
    ],
)
def test_invalid_input_names_the_column_count_example_and_remedy(changes, roles, message):
    with pytest.raises(DataError, match=message):
        create_experiment(changes, **roles)
