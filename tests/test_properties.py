"""Seeded property-based tests of the reader, the metrics and the allocator."""

import csv
import itertools
import warnings

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import chainlift
from chainlift.io.reading import read_table
from chainlift.io.strings import clean_label, clean_labels, normalize_label, normalize_labels
from chainlift.io.writing import write_table
from chainlift.metrics import Trial

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
text_values = st.text("ab1 ,;|\t\"'=+-@\\é券\n", min_size=1, max_size=6).map(lambda text: f"{text.strip()}x")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@seeded
@given(
    st.lists(st.tuples(text_values, st.floats(allow_nan=False)), min_size=1, max_size=8),
    st.sampled_from(["csv", "tsv"]),
)
def test_written_tables_round_trip(directory, rows, extension):
    ids, amounts = map(list, zip(*rows, strict=True))
    write_table(
        pa.table({"n": range(len(ids)), "id": ids, "amount": amounts}), path := directory / f"table.{extension}"
    )
    table = read_table(path)
    assert table.get_array("id").to_pylist() == ids and table.get_numbers("amount").tolist() == amounts


@seeded
@given(
    st.lists(st.tuples(text_values, text_values), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_any_dialect_gives_the_same_values(directory, rows, separator, encoding):
    rows = [(str(number), *row) for number, row in enumerate(rows)]
    with (path := directory / "saved.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "a", "b"), *rows])
    table = read_table(path)
    actual = zip(*(table.get_array(name).to_pylist() for name in "nab"), strict=True)
    # An apostrophe before a formula is a spreadsheet's text marker, and is stripped.
    assert [[value.lstrip("'") for value in row] for row in actual] == [
        [value.lstrip("'") for value in row] for row in rows
    ]


@seeded
@given(st.binary(max_size=40) | st.text('a1,;"\n\r\t .-\0é', max_size=40).map(str.encode))
def test_any_bytes_are_read_or_raise_a_data_error(directory, content):
    (path := directory / "any.csv").write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore", category=chainlift.DataWarning):
            table = read_table(path)
            dtypes = [table.get_type(name) for name in table.names]
    except chainlift.DataError as error:
        assert str(error).endswith(".")
    else:
        assert dtypes and len(table) <= len(content.splitlines())


@seeded
@given(
    st.lists(st.text("aB0.-1 \t\x1fé\u00a0ß", max_size=5) | st.sampled_from(["TRUE", "false", "1.50", "-2.0", "01.0"]))
)
def test_vectorized_label_normalization_matches_the_scalar_version(labels):
    labels = [*labels, *["Some Label"] * 200]
    assert normalize_labels(pa.array(labels)).to_pylist() == list(map(normalize_label, labels))
    assert clean_labels(pa.array(labels)).to_pylist() == list(map(clean_label, labels))


@st.composite
def draw_trials(draw):
    rows = draw(st.integers(4, 25))
    y, score = (draw(arrays(np.int64, rows, elements=st.integers(-3, 3))) for _ in range(2))
    return y, np.arange(rows) % draw(st.integers(2, 4)) == 0, score, np.array(draw(st.permutations(range(rows))))


@seeded
@given(draw_trials())
def test_metrics_depend_only_on_the_ranks_of_a_score(example):
    y, treated, score, shuffle = example
    trial, other = Trial(y, treated), Trial(5 * y[shuffle] + 100, treated[shuffle])
    for metric in ("qini", "rate"):
        actual, transformed = getattr(trial, metric)(score), getattr(other, metric)(np.exp(score[shuffle]))
        assert (transformed.value, transformed.error) == pytest.approx((5 * actual.value, 5 * actual.error), abs=1e-9)
    assert trial.qini(-score).value == pytest.approx(-trial.qini(score).value, abs=1e-9)
    assert trial.gain_curve(score, [1])[0].value == pytest.approx(y[treated].mean() - y[~treated].mean(), abs=1e-9)


@seeded
@given(st.data(), st.integers(1, 5), st.integers(1, 3), st.integers(0, 12))
def test_a_plan_is_optimal_among_all_feasible_assignments(data, rows, arms, budget):
    gain, cost = (data.draw(arrays(np.int64, (rows, arms), elements=st.integers(-3, 9))) for _ in range(2))

    def sum_amounts(amounts, assignment):
        return sum(amounts[row, arm - 1] for row, arm in enumerate(assignment) if arm)

    plan, assignments = chainlift.allocate(gain, cost, budget), itertools.product(range(arms + 1), repeat=rows)
    assert sum_amounts(cost, plan.arm) <= budget
    assert (
        sum_amounts(gain, plan.arm)
        == max(sum_amounts(gain, assignment) for assignment in assignments if sum_amounts(cost, assignment) <= budget)
        <= plan.bound + 1e-9
    )
