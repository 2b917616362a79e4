import csv
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from chainlift.errors import DataError
from chainlift.io.reading import read_table
from chainlift.io.writing import get_output_extension, write_table

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=A1", "=A1\nB", "'=A1"]
NON_FORMULAS = ["007", "-10%", "+5", "-10% off", "-Xy_9-z", "@sam", "+44 20 7946", "it's", 'a,"b"', "{=A1}"]


@pytest.mark.parametrize("extension", ["csv", "tsv", "csv.gz", "TSV.GZ", "parquet", "xlsx"])
def test_batches_round_trip(tmp_path, extension):
    ids = FORMULAS + NON_FORMULAS
    gain = np.append(np.random.default_rng(0).normal(size=len(ids) - 1), np.nan)
    long = np.arange(len(ids)) + 2**60
    table = pa.table({"=id": ids, "arm": pa.array(ids).dictionary_encode(), "gain": gain, "long": long})
    write_table(iter([table[:5], table[5:5], table[5:]]), tmp_path / f"plan.{extension}")
    restored = read_table(tmp_path / f"plan.{extension}")
    assert restored.names == table.column_names
    assert restored.get_array("=id").to_pylist() == restored.get_array("arm").to_pylist() == ids
    assert restored.get_labels("long")[1] == list(map(str, long))
    assert_allclose(restored.get_numbers("gain"), gain, rtol=1e-15)


def test_only_formulas_are_changed_in_csv(tmp_path):
    write_table(pa.table({"=id": FORMULAS + NON_FORMULAS}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["'" + text for text in ["=id", *FORMULAS]] + NON_FORMULAS


def test_a_workbook_holds_no_formula_or_link(tmp_path):
    write_table(pa.table({"=id": [*FORMULAS, *NON_FORMULAS, "https://example.com"]}), tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as book:
        sheet = book.read("xl/worksheets/sheet1.xml")
    assert b"=1+1" in sheet
    assert b"<f" not in sheet and b"<hyperlink" not in sheet


@pytest.mark.parametrize("cells", [np.zeros(2**20), ["x" * 40_000]])
def test_exceeding_a_workbook_limit_raises(tmp_path, cells):
    with pytest.raises(DataError, match=r"\.parquet"):
        write_table(pa.table({"x": cells}), tmp_path / "a.xlsx")


def test_unknown_extension():
    with pytest.raises(DataError, match=r"'plan\.txt'.*\.csv"):
        get_output_extension("out/plan.txt")


def test_threaded_writing_keeps_the_row_order(tmp_path, monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)
    rows = 80_001
    write_table(pa.table({"n": range(rows), "zip": [*["10"] * (rows - 1), "01"]}), tmp_path / "a.csv")
    restored = read_table(tmp_path / "a.csv")
    assert restored.get_numbers("n").tolist() == list(range(rows))
    assert restored.get_type("zip") == "category"
