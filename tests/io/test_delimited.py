"""A CSV file that is parsed in several blocks gives the same table as one that is parsed in a single block."""

import csv
import io
import pickle
import random

import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from chainlift.errors import DataError, DataWarning
from chainlift.io import storage
from chainlift.io.reading import read_table

FRACTIONS = [f"{n}.{n % 7}0" for n in range(600)]


def set_block_size(monkeypatch, size):
    monkeypatch.setattr(storage, "BATCH_BYTES", 2 * size)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_block_boundaries_do_not_split_quoted_values(monkeypatch, tmp_path, end):
    rng = random.Random(0)
    values = [
        "a",
        '5" nail',
        'b""',
        '""',
        '"x,"',
        '"a""b"',
        '""""',
        f'"a{end}b"',
        f'"{end}"',
        f'"""{end}""{end}a"',
        '"a"b"',
    ]
    text = "n,a,b" + "".join(f"{end}{n},x,y" for n in range(200))
    text += "".join(f"{end}{n},{rng.choice(values)},{rng.choice(values)}" for n in range(1000))
    (tmp_path / "a.csv").write_bytes(text.encode())
    set_block_size(monkeypatch, 61)
    table = read_table(tmp_path / "a.csv")
    columns = [[value or "" for value in table.get_array(name).to_pylist()] for name in "nab"]
    assert columns == [list(column[1:]) for column in zip(*csv.reader(io.StringIO(text, newline="")), strict=True)]


def describe_column(table):
    try:
        column_type = table.get_type("x")
    except DataError as error:
        return str(error)
    numbers = table.get_numbers("x").tobytes() if column_type == "number" else None
    return (
        column_type,
        numbers,
        table.get_array("x").to_pylist(),
        table.get_ids("x").to_pylist(),
        table.get_labels("x")[1],
    )


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("first", ["0.5", "NA"])
@pytest.mark.parametrize("late", ["1.10", "", " ", "n/a", "007", " 007", '"007"', "ten", '"1,234.5"', "0x1F", "é"])
def test_a_value_in_a_later_block_is_parsed_as_in_a_single_block(monkeypatch, tmp_path, first, late):
    rows = (f"{value},{n}\n" for n, value in enumerate([first, *FRACTIONS, late, *FRACTIONS]))
    (path := tmp_path / "a.csv").write_bytes(("x,n\n" + "".join(rows)).encode("cp1252"))
    expected = describe_column(read_table(path))
    set_block_size(monkeypatch, 2000)
    assert describe_column(read_table(path)) == expected


def test_dropping_a_units_row_keeps_columns_aligned(monkeypatch, tmp_path):
    (tmp_path / "a.csv").write_text("id,x,y\n-,-,-\n" + "".join(f"{value},{value},0.5\n" for value in FRACTIONS))
    set_block_size(monkeypatch, 2000)
    with pytest.warns(DataWarning, match="holds units"):
        table = read_table(tmp_path / "a.csv")
        assert_array_equal(table.get_numbers("x"), table.get_array("id").cast(pa.float64()))


def test_one_column_determines_the_decimal_mark_of_another(monkeypatch, tmp_path):
    (tmp_path / "a.csv").write_text("x;n\n" + "".join(f"{value};1,234\n" for value in FRACTIONS))
    set_block_size(monkeypatch, 2000)
    assert_array_equal(read_table(tmp_path / "a.csv").get_numbers("n"), 1234)


def test_the_file_is_not_read_again(monkeypatch, tmp_path):
    (path := tmp_path / "a.csv").write_text("\n".join(["x", *FRACTIONS]))
    set_block_size(monkeypatch, 2000)
    table = read_table(path)
    path.unlink()
    assert_array_equal(table.get_numbers("x"), list(map(float, FRACTIONS)))
    assert pickle.loads(pickle.dumps(table)).get_array("x").to_pylist() == FRACTIONS  # as a cluster's worker gets it


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("escapechar", [None, "\\"])
def test_a_quoted_value_may_span_several_blocks(monkeypatch, tmp_path, encoding, escapechar):
    notes = ['say "é" now', 'a "b" c\r\n' * 40, "x"] * 5
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, doublequote=not escapechar, escapechar=escapechar, quoting=csv.QUOTE_ALL)
        writer.writerows([("n", "note"), *enumerate(notes)])
    set_block_size(monkeypatch, 61)
    assert read_table(tmp_path / "a.csv").get_array("note").to_pylist() == notes


@pytest.mark.parametrize(("row_count", "message"), [(0, "starts '2,\"b.* never closes"), (600_000, "limit, 2 MB")])
def test_an_unclosed_quote_raises(tmp_path, row_count, message):
    (tmp_path / "a.csv").write_text("n,note\n" + "1,a\n" * 300 + '2,"b\n' + "3,c\n" * row_count)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "a.csv")
