import csv
import datetime as dt
import gzip
import io
import random

import pandas as pd
import pytest
import xlsxwriter
from numpy.testing import assert_allclose

from chainlift.errors import DataError, DataWarning
from chainlift.io.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore:.*read as Windows-1252")

ROWS = [["id", "city", "spend", "visits"]] + [
    [f"{i:03}", city, f"{i}.5", str(i)] for i, city in enumerate(["Zürich", 'Leeds, "UK"', "São Paulo €"] * 4)
]


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def get_rows(table):
    return [table.names, *map(list, zip(*(table.get_array(name).to_pylist() for name in table.names), strict=True))]


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="it's [1].csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read_content


CLEAN = format_csv(ROWS)
VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": format_csv(ROWS, delimiter="\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "cr": format_csv(ROWS, lineterminator="\r"),
    "title": "Campaign, March\n\n" + format_csv(ROWS, delimiter=";"),
    "padded title": format_csv([["Campaign", "", "", ""], ["From", "Ann", "today", ""], *ROWS]),
    "sep line": "sep=|\n" + format_csv(ROWS, delimiter="|"),
    "blank rows": format_csv(ROWS[:3]) + ",,,\n\n   \n" + format_csv(ROWS[3:]) + ",,,\n",
    "empty columns": format_csv([["", *row, "", ""] for row in ROWS]),
    "delimiter ends rows": format_csv([ROWS[0]] + [[*row, ""] for row in ROWS[1:]]),
    "delimiter ends header": format_csv([[*ROWS[0], ""], *ROWS[1:]]),
    "backslashes": format_csv(ROWS, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_the_clean_file(read_content, name):
    assert get_rows(read_content(VARIANTS[name])) == ROWS


@pytest.mark.parametrize("first", [190, 191])
def test_a_literal_quote_before_multiline_values(read_content, first):
    notes = ['5" nail', *["a"] * first, *['"x\ny"'] * 9]
    table = read_content("id,note,n\n" + "".join(f"{n},{note},1\n" for n, note in enumerate(notes)))
    assert table.get_array("note").to_pylist() == [note.strip('"') for note in notes]


@pytest.mark.parametrize(("city", "encoding"), [("北京", "gbk"), ("서울", "euc-kr"), ("Москва", "cp1251")])
def test_a_non_latin_legacy_encoding_raises(read_content, city, encoding):
    with pytest.raises(DataError, match="in UTF-8"):
        read_content(f"city,spend\n{city},1\nLeeds,2\n".encode(encoding))


def test_consecutive_western_accents_and_symbols_are_decoded(read_content):
    words = ["«Été»", "Größe", "ação", "££££", "créée"]
    assert (
        read_content("\n".join(["word,n", *(f"{value},1" for value in words)]).encode("cp1252"))
        .get_array("word")
        .to_pylist()
        == words
    )


def test_dates_as_sas_and_stata_save_them(read_content):
    assert_allclose(read_content(format_csv([["day"], ["02JAN1970"], ["1feb1970"]])).get_numbers("day"), [1, 31])


def test_a_truncated_utf8_character_raises(read_content):
    with pytest.raises(DataError, match=r"broken characters, as in .*012,Z"):
        read_content(CLEAN.encode() + "012,Zü".encode()[:-1] + b",1.5,1\n")


@pytest.mark.parametrize(("zero", "amount"), [(" $-   ", " $(1,200.50)"), (" -   € ", "-1.200,50 €")])
def test_the_accounting_format(read_content, zero, amount):
    assert_allclose(
        read_content(format_csv([["spend"], [amount], [zero], ["-"]])).get_numbers("spend"), [-1200.5, 0, float("nan")]
    )


def test_compressed(read_content):
    assert get_rows(read_content(gzip.compress(CLEAN.encode("cp1252")), "a.csv.gz")) == ROWS


def test_rare_accents_many_symbols_and_chinese(read_content):
    assert get_rows(read_content(("a,b\n" + "£5,£6\n" * 100).encode("cp1252")))[-1] == ["£5", "£6"]
    assert get_rows(read_content(("a,b\n" + "1,x\n" * 100_000 + "2,Besançon\n").encode("cp1252")))[-1] == [
        "2",
        "Besançon",
    ]
    rows = [["编号", "城市"], *[["1", "北京市"], ["2", "上海市"]] * 10]
    assert get_rows(read_content(format_csv(rows))) == rows


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_round_trip(read_content, seed):
    rng = random.Random(seed)
    words = ["a", "b c", "1,5", "2.5", "x;y", "p|q", 'say "hi"', "two\nlines", "it's", "#1", "C:\\d", "é", None]
    width = rng.randint(2, 6)
    rows = [["id", *"abcde"[: width - 1]]]
    rows += [[str(i), *rng.choices(words, k=width - 1)] for i in range(rng.choice([1, 3, 30, 300]))]
    text = format_csv(rows, delimiter=rng.choice(",;\t|"), lineterminator=rng.choice(["\n", "\r\n"]))
    assert get_rows(read_content(rng.choice(["", "Export\n\n"]) + text)) == rows


def test_small_shapes(read_content):
    assert get_rows(read_content("id\n007\n8")) == [["id"], ["007"], ["8"]]
    assert get_rows(read_content("a;b\n1,5;2,5\n3,5;4,5\n"))[1] == ["1,5", "2,5"]
    assert get_rows(read_content(",a\n0,x\n1,y\n"))[:2] == [["Unnamed: 0", "a"], ["0", "x"]]
    assert len(read_content("id,n,m\na,NA,NA\nb,1,2\nc,3,4\n")) == 3


@pytest.mark.parametrize("units", [["", "", "EUR", "(count)"], ["", "", "-", "-"]])
def test_a_units_row_is_skipped_with_a_warning(read_content, units):
    with pytest.warns(DataWarning, match="units"):
        assert get_rows(read_content(format_csv([ROWS[0], units, *ROWS[1:]]))) == ROWS


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "99,Rome\n", "a.csv", "must have 4 cells, but 1 did not, such as '99,Rome'"),
        (CLEAN + "99,Rome,1,5,2\n", "a.csv", "which has 5"),
        ("a,b\n1,2,3\n4,5,6\n", "a.csv", "header has 2 cells but its rows have 3"),
        ('a,b\n1,"x\n2,y\n3,z\n', "a.csv", "quote"),
        (CLEAN + "Total,,72,66\n", "a.csv", 'totals="skip"'),
        ("a,b, a\n1,2,3\n", "a.csv", "2 columns are named 'a'. Pass `duplicates"),
        ("a,b\n", "a.csv", "no rows"),
        ("", "a.csv", "empty"),
        (",".join(f"c{i}" for i in range(20_001)), "a.csv", "limit is 20,000"),
        (gzip.compress(CLEAN.encode())[:-20], "a.csv.gz", "is complete"),
        (random.Random(0).randbytes(5000), "a.csv", "not text"),
        (CLEAN, "a.parquet", "is complete"),
        (CLEAN, "a.xlsx", "is complete"),
        (CLEAN, "a.zip", "Unpack"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_invalid_files_raise(read_content, content, name, message):
    with pytest.raises(DataError, match=message):
        read_content(content, name)


def test_options_resolve_ambiguous_formats(read_content):
    text = "n;day\n1.234;01/02/1970\n"
    with pytest.raises(DataError, match="`decimal"):
        read_content(text).get_numbers("n")
    table = read_content(text, decimal="comma", dates="day-first")
    assert (table.get_numbers("n"), table.get_numbers("day")) == ([1234], [31])
    table = read_content(text, decimal="point", dates="month-first")
    assert (table.get_numbers("n"), table.get_numbers("day")) == ([1.234], [1])
    with pytest.raises(DataError, match="'comma' or 'point'"):
        read_content(text, decimal="dot")


def test_options_resolve_totals_and_duplicate_names(read_content):
    with_totals = CLEAN + "Total,,72,66\n"
    assert get_rows(read_content(with_totals, totals="skip")) == get_rows(read_content(CLEAN, totals="skip")) == ROWS
    assert get_rows(read_content(with_totals, totals="keep"))[-1] == ["Total", None, "72", "66"]
    assert get_rows(read_content("a,b,a\n1,2,3\n", duplicates="first")) == [["a", "b"], ["1", "2"]]
    assert get_rows(read_content("a,b,a\n1,2,3\n", duplicates="number")) == [["a", "b", "a (2)"], ["1", "2", "3"]]


def test_a_space_in_a_name_matches_an_underscore(read_content):
    assert read_content("Customer Id,n\n1,2\n").find_column("customer_id") == "Customer Id"


def test_directories_and_globs(tmp_path):
    pd.DataFrame({"id": [2], "N": [2.5]}, index=["x"]).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "a.csv").write_text("n,id\n1,01\n")
    (tmp_path / "_SUCCESS").touch()
    assert get_rows(read_table(tmp_path)) == [["n", "id"], ["1", "01"], ["2.5", "2"]]
    assert get_rows(read_table(tmp_path / "*.parquet")) == [["id", "N"], [2, 2.5]]
    (tmp_path / "c.csv").write_text("n,other\n1,1\n")
    with pytest.raises(DataError, match="different columns: 'id', 'other'"):
        read_table(tmp_path)
    with pytest.raises(DataError, match="no CSV"):
        read_table(tmp_path / "absent.csv")


def test_partitions_become_columns(tmp_path):
    pd.DataFrame({"n": [1, 2], "arm": ["10% off", "none"]}).to_parquet(tmp_path, partition_cols=["arm"])
    assert get_rows(read_table(tmp_path)) == [["n", "arm"], [1, "10% off"], [2, "none"]]


def test_workbook(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "yyyy-mm-dd"}) as book:
        book.add_worksheet("Notes").write(0, 0, "See the next sheet")
        sheet = book.add_worksheet("Data")
        rows = [["Title"], [], ["id", "n", "when"], ["007", 2, dt.date(1970, 1, 2)], []]
        for number, row in enumerate([*rows, [123456789012345, "1,5", dt.datetime(1970, 1, 2, 12)]]):
            sheet.write_row(number, 1, row)
    with pytest.warns(DataWarning, match="'Data'"):
        table = read_table(tmp_path / "a.xlsx")
    assert table.get_array("id").to_pylist() == ["007", "123456789012345"]
    assert_allclose([table.get_numbers("n"), table.get_numbers("when")], [[2, 1.5], [1, 1.5]])
