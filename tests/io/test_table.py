import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chainlift.errors import DataError
from chainlift.io.strings import normalize_label, normalize_labels
from chainlift.io.table import Table

NAN = np.nan


def create_table(values):
    return Table.from_data({"x": values})


def get_row_labels(table, name="x"):
    codes, labels = table.get_labels(name)
    return [str(labels[code]) if code >= 0 else None for code in codes]


@pytest.mark.parametrize(
    ("values", "column_type", "expected"),
    [
        (["1", "NA", " n/a ", "-", "", None, "2.5"], "number", [1, NAN, NAN, NAN, NAN, NAN, 2.5]),
        (["1,5", "1,234"], "number", [1.5, 1.234]),
        (["1.234,5", "1.000"], "number", [1234.5, 1000]),
        (["1,234,567", "1,000", "12,34,567"], "number", [1234567, 1000, 1234567]),
        (["1.234", "2.500"], "number", [1.234, 2.5]),
        (["1\u00a0234,5", "1'000"], "number", [1234.5, 1000]),
        (["$1,200.50", "-$3", "($4)", "5-", "\u22126"], "number", [1200.5, -3, -4, -5, -6]),
        (["12,5 €", "3 €"], "number", [12.5, 3]),
        (["12%", "0.5 %", "0"], "number", [0.12, 0.005, 0]),
        (["\uff11\uff12\uff0e\uff15", "\uff0d\uff13"], "number", [12.5, -3]),
        (["\uff11\uff19\uff17\uff10年\uff11月\uff12日"], "date", [1]),
        (["1e3", "-inf", "+2"], "number", [1000, -np.inf, 2]),
        (["Yes", "no", "TRUE", "NA"], "boolean", [1, 0, 1, NAN]),
        ([True, None], "boolean", [1, NAN]),
        ([1, "2", None, 2.5, NAN], "number", [1, 2, NAN, 2.5, NAN]),
        ([Decimal("1.25"), None], "number", [1.25, NAN]),
        (pd.array([1, None], dtype="Int64"), "number", [1, NAN]),
        (pd.array([True, None], dtype="boolean"), "boolean", [1, NAN]),
        (np.ma.array([1.0, 2.0], mask=[False, True]), "number", [1, NAN]),
        (np.array([1, 2], dtype=">f8"), "number", [1, 2]),
        (pa.array(["1", None], pa.string_view()), "number", [1, NAN]),
        (pd.to_timedelta(["36h", None]), "number", [1.5, NAN]),
        ([dt.date(1970, 1, 3), None], "date", [2, NAN]),
        (pd.to_datetime(["1970-01-02 21:00", None]).tz_localize("Asia/Tokyo"), "date", [1.5, NAN]),
        (["1970-01-02T14:00:00+02:00", "1970-01-02T12:00Z", "1970/1/2 12:00 AM"], "date", [1.5, 1.5, 1]),
        (["Jan 2nd, 1970", "2 January 1970", "02-Jan-70", "1970年1月2日"], "date", [1, 1, 1, 1]),
        ([None, None], "empty", [NAN, NAN]),
        (["NA", ""], "empty", [NAN, NAN]),
        ([NAN, NAN], "empty", [NAN, NAN]),
    ],
)
def test_inferred_types_and_numbers(values, column_type, expected):
    table = create_table(values)
    assert table.get_type("x") == column_type
    assert_allclose(table.get_numbers("x"), expected)
    assert_array_equal(table.is_present("x"), ~np.isnan(expected))


@pytest.mark.parametrize(
    "values",
    [
        ["007", "12"],
        ["007", "NA", " 12"],
        [" 007", "12"],
        ["F", "M"],
        ["$5", "10%"],
        ["1.2.3", "4.10.12"],
        ["1", "2", "3+"],
        pd.Categorical([1, 2]),
        pd.Categorical([1, "a"]),
        pd.cut([1, 5], [0, 2, 9]),
        pl.Series(["1", "2"], dtype=pl.Categorical),
    ],
)
def test_categories(values):
    assert create_table(values).get_type("x") == "category"
    assert get_row_labels(create_table(values)) == [str(value).strip() for value in values]


@pytest.mark.parametrize("missing", [None, "NA"])
@pytest.mark.parametrize("separators", [(".", ""), (".", ","), (",", ""), (",", "."), (",", " "), (".", "'")])
def test_number_formats_round_trip(separators, missing):
    rng = np.random.default_rng(0)
    expected = (rng.normal(size=3000) * 10.0 ** rng.integers(0, 8, 3000)).round(2)
    values = [f"{value:,.2f}".translate({ord("."): separators[0], ord(","): separators[1]}) for value in expected]
    assert_array_equal(create_table([*values, missing]).get_numbers("x"), [*expected, NAN])


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%a, %d %b %Y", "%B %d, %Y"],
)
def test_date_formats_round_trip(date_format):
    epoch = dt.datetime(1970, 1, 1)
    values = [
        (epoch + dt.timedelta(days)).strftime(date_format) for days in np.random.default_rng(0).uniform(0, 25e3, 300)
    ]
    expected = [(dt.datetime.strptime(value, date_format) - epoch) / dt.timedelta(1) for value in values]
    assert_allclose(create_table(values).get_numbers("x"), expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(5000)), "ten"], r"'x' must hold numbers: 1 of 5,001 .*'ten' in row 5,001"),
        ([*map(str, range(100)), *["refused"] * 100], "100 of 200 .*'refused' in row 101"),
        (["2026-01-31"] * 20 + ["2026-02-30"], "must hold dates.*'2026-02-30' in row 21"),
        (["1,234", "12"], '\'1,234\' in row 1.*`decimal="point"` or `decimal="comma"`'),
        (["03/04/2026"], '`dates="day-first"` or `dates="month-first"`'),
        (["1.5", "2.5", "2,5"], "must hold numbers"),
        ([*(f"${i}" for i in range(30)), "€5"], "one unit.*'€5' in row 31"),
        ([*(f"{i}€" for i in range(30)), "1€50"], "must hold numbers.*'1€50' in row 31"),
        (["12%", "15"], "one unit.*'15' in row 2"),
        ([[1], [2]], "holds list"),
    ],
)
def test_invalid_or_ambiguous_columns_raise(values, message):
    with pytest.raises(DataError, match=message):
        create_table(values).get_type("x")


def test_other_columns_resolve_an_ambiguous_format():
    table = Table.from_data({"a": ["1.234"], "b": ["1,234"], "c": ["0,5"], "d": ["02/01/1970"], "e": ["31/01/1970"]})
    assert [table.get_numbers(name)[0] for name in "abd"] == [1234, 1.234, 1]


def test_a_stored_type_overrides_the_inferred_type():
    assert create_table(["007"]).get_numbers("x", "number") == [7]
    assert np.isnan(create_table([NAN]).get_numbers("x", "date")).all()
    for values, column_type in [(["45000"], "date"), (["2026-01-01"], "number"), ([dt.date(2026, 1, 1)], "number")]:
        with pytest.raises(DataError, match="must hold"):
            create_table(values).get_numbers("x", column_type)


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (["1", "0", None], [[1, 0, None], [1.0, 0.0, NAN], ["1.0", " 0", ""], ["1,0", "0,0", None]]),
        (["1", "0"], [["1.00e+00", "0.00e+00"], [Decimal("1.00"), Decimal("0.00")]]),
        (["0.1", "2.5"], [np.float32([0.1, 2.5]), ["0.10", "2.50"], ["0,1", "2,5"]]),
        (["True", "False"], [[True, False], ["TRUE", "false"]]),
        (["12345678901234567890", "1"], [["12345678901234567890", "1"], [12345678901234567890, 1]]),
        (["1000000000000000"], [[1e15]]),
        (["No mail"] * 3 + ["None", "NA"], [["no  MAIL", "No mail", " No mail", "None", "NA"]]),
    ],
)
def test_labels_do_not_depend_on_the_dtype(expected, spellings):
    for values in spellings:
        assert get_row_labels(create_table(values)) == expected


def test_normalize_label():
    assert normalize_label(" Cafe\u0301  \u2013 X") == normalize_label("café - x")
    assert normalize_label(1.0) == normalize_label("1") != normalize_label("01")


def test_vectorized_normalization_equals_the_scalar_form():
    labels = [f"A{chr(code)}b" for code in range(32, 0xD800)]
    assert normalize_labels(pa.array(labels)).to_pylist() == list(map(normalize_label, labels))


def test_ids_keep_case():
    assert create_table(["aB", " ab", "ab", "", "7.0"]).get_ids("x").to_pylist() == ["aB", "ab", "ab", None, "7"]
    assert create_table(np.array([NAN, 7.0])).get_ids("x").to_pylist() == [None, "7"]


@pytest.mark.parametrize("rows", [slice(1, 3), np.array([1, 2]), [1, 2], np.array([False, True, True, False])])
def test_views_agree_with_the_full_table(rows):
    view = Table.from_data({"x": ["0,5", "1,234", None, "2"], "y": list("abcb")}).take(rows)
    assert_array_equal(view.get_numbers("x"), [1.234, NAN])
    assert view.get_labels("y")[1] == ["b", "c"]
    last = view.select([" Y"]).take(slice(1, None))
    assert (last.names, len(last), get_row_labels(last, "y"), last.get_array("y").to_pylist()) == (
        ["y"],
        1,
        ["c"],
        ["c"],
    )
    assert len(view.take([]).get_numbers("x")) == 0


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames(create_frame):
    table = Table.from_data(create_frame({"x": ["a", None], "n": [1.5, None]}))
    assert (table.has_names, table.names, get_row_labels(table)) == (True, ["x", "n"], ["a", None])
    assert_array_equal(table.get_numbers("n"), [1.5, NAN])


def test_arrays_and_series():
    table = Table.from_data([[1, "a"], [2, "b"]])
    assert (table.has_names, table.get_type("x0"), table.get_type("x1")) == (False, "number", "category")
    assert Table.from_data(pd.DataFrame(np.eye(2), index=["a", "b"])).names == ["0", "1"]
    assert Table.from_data(pd.Series([1], name="y")).names == ["y"]
    assert not Table.from_data(pl.Series([1])).has_names
    with pytest.raises(DataError, match="3 dimensions"):
        Table.from_data(np.zeros((2, 2, 2)))


def test_floats_are_not_copied():
    frame = pd.DataFrame({"x": np.float32([1, NAN])})
    values = Table.from_data(frame).get_numbers("x")
    assert values.dtype == np.float32
    assert np.shares_memory(values, frame["x"].to_numpy())
    assert np.shares_memory(Table.from_data(rows := np.eye(3)).get_numbers("x1"), rows)


def test_sampling_does_not_change_the_type_of_a_long_column():
    notes = [f"note {n}" for n in range(30_000)]
    assert create_table(notes).get_type("x") == "category"
    with pytest.raises(DataError, match="'note 0' in row 30,001"):
        create_table([*(f"${n}" for n in range(30_000)), notes[0]]).get_type("x")


def test_names():
    table = Table.from_data({"Segment": [1], "id": [1], "ID": [1]})
    assert table.find_column(" segment") == "Segment"
    assert not table.has_column("segmnet")
    with pytest.raises(DataError, match=r"'segmnet' \(`treatment`\).*'Segment'"):
        table.find_column("segmnet", role="--treatment")
    with pytest.raises(DataError, match="'id' or 'ID'"):
        table.find_column("Id")
    with pytest.raises(DataError, match="2 columns are named 'a'"):
        Table.from_data(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_categorical_column_in_chunks_reads_as_its_text_does():
    chunks = [pa.array(["b", None, " A"]), pa.array(["unused", "a", "", "b"])]
    dictionary = pa.chunked_array([chunks[0].dictionary_encode(), chunks[1].dictionary_encode()[1:]])
    table = Table.from_data(pa.table({"dictionary": dictionary, "text": dictionary.cast(pa.string())}))
    (codes, labels), (text_codes, text_labels) = table.get_labels("dictionary"), table.get_labels("text")
    assert (codes.tolist(), labels) == (text_codes.tolist(), text_labels) == ([0, -1, 1, 1, -1, 0], ["b", "A"])
