"""Files as databases, Spark and spreadsheet libraries write them."""

import datetime as dt
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from chainlift import DataError, DataWarning
from chainlift.data.keys import hash_canonical_ids, hash_ids
from chainlift.io import storage
from chainlift.io.reading import read_table
from chainlift.io.table import Table
from chainlift.io.writing import write_table


def read_columns(path, **options):
    table = read_table(path, **options)
    return {name: table.get_array(name).to_pylist() for name in table.names}


@pytest.mark.parametrize("block_bytes", [500, storage.BATCH_BYTES])
@pytest.mark.parametrize("quote_index", [0, 290, None])
def test_mysql_nulls_are_missing(tmp_path, monkeypatch, quote_index, block_bytes):
    monkeypatch.setattr(storage, "BATCH_BYTES", block_bytes)
    notes = {quote_index: (r'"a \"b\", c\\N"', 'a "b", c\\N'), 7: (r"\N", None), 8: ('"N"', "N")}
    ids = [None if index % 5 == 1 else str(index) for index in range(300)]
    ages = [np.nan if index % 7 == 2 else index + 0.5 for index in range(300)]
    lines = [
        ",".join([ids[index] or r"\N", notes.get(index, ['"x"'])[0], str(ages[index]).replace("nan", r"\N")])
        for index in range(300)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["id,note,age", *lines]))
    table = read_table(tmp_path / "a.csv")
    assert table.get_array("id").to_pylist() == ids
    assert table.get_array("note").to_pylist() == [notes.get(index, "xx")[1] for index in range(300)]
    assert_array_equal(table.get_numbers("age"), ages)


def test_null_tokens_beside_literal_backslashes(tmp_path):
    (tmp_path / "a.csv").write_text("id,path\n1,C:\\New\n\\N,\\N\n3,x\n")
    assert read_columns(tmp_path / "a.csv") == {"id": ["1", "3"], "path": ["C:\\New", "x"]}


def test_null_ids_are_not_one_customer():
    ids = ["NULL", "a", "NULL", "\\N", "a"]
    assert Table.from_data({"id": ids}).get_ids("id").to_pylist() == [None, "a", None, None, "a"]
    assert hash_canonical_ids(["NULL"]) is hash_canonical_ids(["7.000"]) is hash_canonical_ids(["0E-9"]) is None


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_timestamps_outside_the_nanosecond_range(tmp_path, store_schema):
    times = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), dt.datetime(2026, 3, 1, 12), None]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    pq.write_table(pa.table({"expires": times}), tmp_path / "a.parquet", **options)
    assert read_columns(tmp_path / "a.parquet") == {"expires": times}


@pytest.mark.parametrize("dtype", [pa.decimal128(38, 9), pa.decimal256(50, 18), pa.decimal128(24, 0), pa.string()])
def test_decimal_ids_and_arms_equal_integers(tmp_path, dtype):
    integers = [7, 0, 100, -20, 12345678901234567, None]
    values = pa.array([None if value is None else Decimal(value) for value in integers], pa.decimal128(38, 9))
    table, expected = Table.from_data({"id": values.cast(dtype)}), Table.from_data({"id": integers})
    assert_array_equal(hash_ids(table, "id"), hash_ids(expected, "id"))
    assert table.get_labels("id")[1] == expected.get_labels("id")[1]


def test_decimals_are_written_without_padding_or_exponent(tmp_path):
    expected = ["70", "0", "0.00000001", "2.5"]
    write_table(pa.table({"id": pa.array(map(Decimal, expected), pa.decimal128(38, 9))}), tmp_path / "a.csv")
    assert read_columns(tmp_path / "a.csv") == {"id": expected}


@pytest.mark.parametrize("padding_rows", [0, 110_000])
@pytest.mark.parametrize(
    ("city", "encoding", "file_encoding"),
    [
        ("Gdańsk", "cp1250", "cp1250"),
        ("Eskişehir", "Windows-1254", "cp1254"),
        ("十日町", "shift_jis", "shift_jis"),
        ("Gdańsk", "utf-16-le", "utf-16-le"),
        ("Gdańsk", "cp1250", "utf-8"),
    ],
)
def test_a_declared_encoding_is_used_unless_the_file_is_utf8(tmp_path, city, encoding, file_encoding, padding_rows):
    (tmp_path / "a.csv").write_text(f"city,n\n{'Newcastle upon Tyne,1\n' * padding_rows}{city},2\n", file_encoding)
    with warnings.catch_warnings(action="error"):
        assert read_table(tmp_path / "a.csv", encoding=encoding).get_array("city")[-1].as_py() == city


@pytest.mark.parametrize("padding_rows", [0, 110_000])
def test_an_assumed_encoding_is_stated_with_a_sample(tmp_path, padding_rows):
    (tmp_path / "a.csv").write_text(f"city,n\n{'Newcastle upon Tyne,1\n' * padding_rows}Gdańsk,2\n", "cp1250")
    with pytest.warns(DataWarning, match=r"Windows-1252, which gives 'Gdañsk'\. .*`encoding`") as caught:
        read_table(tmp_path / "a.csv")
    assert len(caught) == 1


@pytest.mark.parametrize("encoding", ["polish", "base64", "utf-8", "ascii"])
def test_a_wrong_encoding_is_an_error(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("city,n\nGdańsk,2\n", "cp1250")
    with pytest.raises(DataError, match="`encoding`"):
        read_table(tmp_path / "a.csv", encoding=encoding)


def test_merged_cells_are_filled_but_a_merged_title_is_not_a_header(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B2:E2", "Spring campaign")
        sheet.write_row("B3", ["id", "arm", "click", "order"])
        sheet.write_column("B4", [1, 2, 3, 4])
        sheet.merge_range("C4:C5", "gift")
        sheet.merge_range("C6:C7", "none")
        sheet.merge_range("D4:E5", 0)
        sheet.write_row("D6", [1, 1])
    assert read_columns(tmp_path / "a.xlsx") == {
        "id": [1, 2, 3, 4],
        "arm": ["gift", "gift", "none", "none"],
        "click": [0, 0, 1, None],
        "order": [0, 0, 1, None],
    }


def write_formulas(path, cached_values):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet("Orders")
        sheet.write_row("B2", ["id", "spend"])
        sheet.write_column("B3", ["a", "b", "c", "Total"])
        for index, value in enumerate(cached_values):
            sheet.write_formula(2 + index, 2, f"={index}*2", None, value)
        sheet.write_formula("C6", "=SUM(C3:C5)", None, "")


@pytest.mark.parametrize(("cached_values", "location"), [([0, "", 4], "1 .* C4"), ([0, 0, 0], "3 .* C3")])
def test_formulas_without_values_are_named(tmp_path, cached_values, location):
    write_formulas(tmp_path / "a.xlsx", cached_values)
    with pytest.raises(DataError, match=rf"'Orders' has formulas without a stored value in {location} on \('spend'\)"):
        read_table(tmp_path / "a.xlsx", totals="skip")


def test_formulas_with_values_are_read(tmp_path):
    write_formulas(tmp_path / "a.xlsx", [0, 2, 4])
    assert read_columns(tmp_path / "a.xlsx", totals="skip")["spend"] == [0, 2, 4]
