"""Files are scored in batches, with the same result as the whole table."""

import re

import pyarrow as pa
import pytest
from common import ROLES
from small_memory import shrink_memory

import chainlift
from chainlift.io.reading import read_table
from chainlift.io.writing import write_table
from chainlift.workflows import preparation

CAMPAIGN = chainlift.simulate(3000).table


@pytest.fixture(scope="module")
def model():
    return chainlift.fit(CAMPAIGN, model="s-learner", **ROLES)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    shrink_memory(monkeypatch, 2**15)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_directory_is_scored_in_order_and_never_read_whole(model, tmp_path, monkeypatch, suffix):
    write_table([CAMPAIGN[:1000], CAMPAIGN[1000:2000]], tmp_path / f"a{suffix}")
    write_table(CAMPAIGN[2000:].select(CAMPAIGN.column_names[::-1]), tmp_path / f"b{suffix}")
    monkeypatch.setattr(preparation, "read_table", None)
    batches = list(chainlift.api.score_in_batches(model, tmp_path))
    assert len(batches) > 5
    assert pa.concat_tables(batches).equals(chainlift.score(model, read_table(tmp_path)))


def test_a_kept_feature_is_copied_as_it_was_written(model, tmp_path):
    spend = [f"{amount:.3f}" for amount in CAMPAIGN["past_spend"].to_pylist()]
    write_table(CAMPAIGN.drop_columns("past_spend").append_column("past_spend", [spend]), tmp_path / "a.csv")
    assert chainlift.score(model, tmp_path / "a.csv", keep="age,Past Spend")["past_spend"].to_pylist() == spend


@pytest.mark.filterwarnings("ignore::chainlift.DataWarning")
def test_dates_that_are_ambiguous_in_one_batch_follow_the_other_batches(model, tmp_path):
    days = ["13/02/2025"] * 1000 + ["01/02/2025"] * 2000
    write_table(CAMPAIGN.drop_columns("joined").append_column("joined", [days]), path := tmp_path / "a.csv")
    assert chainlift.score(model, path).equals(chainlift.score(model, path, dates="day-first"))


def test_files_of_different_types_keep_their_ids_as_text(model, tmp_path):
    write_table(CAMPAIGN[:1000], tmp_path / "a.parquet")
    write_table(CAMPAIGN[1000:], tmp_path / "b.csv")
    assert chainlift.score(model, tmp_path)["customer_id"].to_pylist() == [str(n) for n in range(1, 3001)]


def test_the_error_message_locates_an_invalid_value_in_a_late_batch(model, tmp_path):
    write_table(CAMPAIGN.drop_columns("age").append_column("age", [["30"] * 2999 + ["old"]]), tmp_path / "a.csv")
    with pytest.raises(chainlift.DataError) as raised:
        chainlift.score(model, tmp_path / "a.csv")
    row_in_batch, first_row = (int(text.replace(",", "")) for text in re.findall(r"row ([\d,]+\d)", str(raised.value)))
    assert first_row > 1
    assert first_row + row_in_batch - 1 == 3000
    write_table(CAMPAIGN.drop_columns("age"), tmp_path / "b.csv")
    write_table(CAMPAIGN, tmp_path / "a.csv")
    with pytest.raises(chainlift.DataError, match="different columns: 'age'"):
        chainlift.score(model, tmp_path)
