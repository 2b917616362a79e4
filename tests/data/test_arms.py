import numpy as np
import pandas as pd
import pytest

import chainlift
from chainlift.config.options import Roles
from chainlift.data.arms import describe_label_merges, read_arms
from chainlift.io.table import Table


def create_table(row_counts):
    return Table.from_data({"arm": [label for label, count in row_counts.items() for _ in range(count)]})


def count_arms(row_counts, control, known_arms=()):
    codes, arms = read_arms(create_table(row_counts), Roles(treatment="arm", control=control), known_arms)
    return list(zip(arms, np.bincount(codes).tolist(), strict=True))


@pytest.mark.parametrize(
    ("row_counts", "control", "expected"),
    [
        ({"2.20": 40, "2.0": 50, "2.2": 60}, "2", [("2.0", 50), ("2.2", 60), ("2.20", 40)]),
        ({"1": 30, "1.0": 20, "1.1": 60, "1.10": 40}, "1.10", [("1.10", 40), ("1", 50), ("1.1", 60)]),
        ({"none": 5, "3.1": 4, " 3.10": 3}, "None", [("none", 5), ("3.1", 4), ("3.10", 3)]),
        ({"1.9": 30, "1.10": 30}, "1.9", [("1.9", 30), ("1.10", 30)]),
        ({"none": 90, "1.5": 90, "1.50": 2}, "none", [("none", 90), ("1.5", 92)]),
        ({"0": 20, "0.00": 20, "0.1": 20, "0.10": 20}, "0", [("0", 40), ("0.1", 40)]),
        ({"0": 20, "0.0": 20, "1": 20, "1.0": 20}, None, [("0", 40), ("1", 40)]),
        ({"none": 20, "0.10": 20, "0.25": 20}, "none", [("none", 20), ("0.1", 20), ("0.25", 20)]),
    ],
)
def test_trailing_zeros_separate_versions_but_not_spellings_of_a_number(row_counts, control, expected):
    assert count_arms(row_counts, control) == expected


def test_later_data_is_matched_to_the_known_arms():
    row_counts = {"1.0": 90, "1.1": 90, "1.10": 1}
    assert count_arms(row_counts, None, ("1.0", "1.1", "1.10")) == list(row_counts.items())
    assert count_arms({"1": 20, "1.50": 20}, None, ("1", "1.5")) == [("1", 20), ("1.5", 20)]
    with pytest.raises(chainlift.DataError, match=r"40 rows are invalid: row 181 holds '1\.10'"):
        count_arms(row_counts | {"1.10": 40}, None, ("1", "1.1"))


def test_every_merge_is_described():
    table = create_table({"Gift": 9, "gift ": 1, "5": 3, "5.0": 4, "1.1": 20, "1.10": 20, "none": 5})
    gift, five = describe_label_merges(table, "arm")
    assert "'Gift' (9 rows) and 'gift ' (1 row) were read as one arm, 'Gift'" in gift
    assert "'5.0' (4 rows) and '5' (3 rows)" in five
    assert describe_label_merges(table.take(slice(9)), "arm") == []


def test_versions_stay_apart_from_the_file_to_the_plan(tmp_path):
    rng = np.random.default_rng(3)
    version = rng.choice(["4.0", "4.2", "4.20"], 3_000)
    order = rng.random(3_000) < pd.Series(version).map({"4.0": 0.4, "4.2": 0.1, "4.20": 0.7})
    log = pd.DataFrame({"x": rng.normal(size=3_000), "version": version, "order": order})
    log.to_csv(tmp_path / "log.csv", index=False)
    model = chainlift.fit(tmp_path / "log.csv", treatment="version", control="4.0", funnel="order", model="t-learner")
    model.save(tmp_path / "m.chainlift")
    scores = chainlift.score(tmp_path / "m.chainlift", log).to_pandas().mean()
    assert scores[["uplift_order_4.2", "uplift_order_4.20"]].tolist() == pytest.approx([-0.3, 0.3], abs=0.07)
    plan = chainlift.plan(tmp_path / "m.chainlift", log[["x"]], worth=40, cost={"4.2": 3, "4.20": 2})
    assert set(plan.table["arm"].to_pylist()) == {"4.20"}
    assert plan.expected_spend == pytest.approx(2 * 3_000)
