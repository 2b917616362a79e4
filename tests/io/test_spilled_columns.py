"""Tables and feature matrices that are spilled to disk equal those in memory."""

import gzip
import os
import tempfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal
from small_memory import shrink_memory

import chainlift
from chainlift.causal.design import determine_design
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Roles
from chainlift.data import dataset
from chainlift.data.encoder import fit_encoder
from chainlift.errors import DataError
from chainlift.io import storage
from chainlift.io.reading import read_table
from chainlift.io.spilled_columns import DiskColumns
from chainlift.io.table import Table
from chainlift.io.writing import write_table

ROLES = Roles(treatment="offer", control="none", funnel=("click", "order"), value="spend", id="customer_id")


@pytest.fixture
def read_both(monkeypatch):
    """A function that reads a path into memory, and then in small batches onto disk."""

    def read_both(path, **options):
        in_memory = read_table(path, **options)
        shrink_memory(monkeypatch)
        on_disk = read_table(path, **options)
        assert all(isinstance(column, DiskColumns) for column in on_disk._columns.values())
        return in_memory, on_disk

    return read_both


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_views_equal_those_in_memory(read_both, tmp_path, name):
    write_table(chainlift.simulate(3000).table, tmp_path / name)
    in_memory, on_disk = read_both(tmp_path / name)
    assert (on_disk.names, len(on_disk)) == (in_memory.names, len(in_memory))
    for rows in (slice(None), slice(700, 2100), slice(5, 5), np.array([2999, 3, 1500, 3]), np.arange(0, 3000, 7)):
        actual, expected = on_disk.take(rows), in_memory.take(rows)
        for column in in_memory.names:
            assert actual.get_array(column).to_pylist() == expected.get_array(column).to_pylist()
            column_type = expected.get_type(column)
            assert actual.get_type(column) == column_type
            if column_type == "category":
                assert_array_equal(
                    *(
                        np.array(labels)[codes]
                        for codes, labels in (actual.get_labels(column), expected.get_labels(column))
                    )
                )
            else:
                assert_array_equal(actual.get_numbers(column, column_type), expected.get_numbers(column, column_type))


def test_numbers_that_fitting_parsed_are_not_parsed_again_for_encoding(read_both, tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=3000)
    write_table(pa.table({"x": np.where(values > 2, np.nan, values), "y": -values}), tmp_path / "a.csv")
    in_memory, on_disk = read_both(tmp_path / "a.csv")
    encoder = fit_encoder(on_disk, on_disk.names, ())[0]
    monkeypatch.delattr(DiskColumns, "load_values")
    for rows in (slice(700, 2100), np.array([2999, 3, 1500, 3])):
        assert_array_equal(encoder.encode(on_disk.take(rows)), encoder.encode(in_memory.take(rows)))


def test_ambiguous_rows_use_the_format_of_the_whole_column(read_both, tmp_path):
    (tmp_path / "a.csv").write_text("day|n\n" + "01/02/1970|1.234\n" * 2000 + "13/02/1970|1.234,5\n")
    early = read_both(tmp_path / "a.csv")[1].take(slice(100))
    assert (early.get_numbers("day", "date")[0], early.get_numbers("n", "number")[0]) == (31, 1234)


def test_an_invalid_value_is_reported_with_its_file_row(read_both, tmp_path):
    (tmp_path / "a.csv").write_text("n,m\n" + "1,2\n" * 5000 + "oops,2\n")
    with pytest.raises(DataError, match="'oops' in row 5,001"):
        read_both(tmp_path / "a.csv")[1].take(slice(4900, None)).get_numbers("n", "number")


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
def test_files_of_different_types_and_encodings_are_concatenated(read_both, tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(
        gzip.compress(("n,city\n" + '1,"a\nb"\n' * 3000 + "2,Besançon\n").encode("cp1252"))
    )
    pyarrow.parquet.write_table(
        pa.table({"City": pa.array(["Graz"]).dictionary_encode(), "n": [2.5]}), tmp_path / "b.parquet"
    )
    on_disk = read_both(tmp_path)[1]
    assert on_disk.get_array("city").to_pylist() == ["a\nb"] * 3000 + ["Besançon", "Graz"]
    assert on_disk.take(slice(2999, None)).get_numbers("n", "number").tolist() == [1, 2, 2.5]


@pytest.mark.parametrize(
    ("last", "message"), [("7,\n", "must have 3 cells"), ("Total,9,\n", "totals"), ("1,2,x\n", "no name")]
)
def test_the_last_batch_is_validated(monkeypatch, tmp_path, last, message):
    shrink_memory(monkeypatch)
    (tmp_path / "a.csv").write_text("n,m,\n" + "1,2,\n" * 9000 + last)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / "a.csv")


def test_an_experiment_on_disk_equals_one_in_memory_and_leaves_no_file(monkeypatch, tmp_path):
    write_table(chainlift.simulate(3000).table, path := tmp_path / "a.csv")
    in_memory = determine_design(read_experiment(read_table(path), ROLES), 0)
    shrink_memory(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    on_disk = determine_design(read_experiment(read_table(path), ROLES), 0)
    assert isinstance(on_disk.dataset.store, storage.DiskMatrix)
    assert (on_disk.encoder, on_disk.design.record.findings) == (in_memory.encoder, in_memory.design.record.findings)
    rows = np.random.default_rng(0).integers(3000, size=5000)
    assert_array_equal(on_disk.dataset.store[rows], in_memory.dataset.store[rows])
    assert list(tmp_path.iterdir()) == [path]


def test_a_duplicate_id_is_detected_across_batches(read_both, tmp_path):
    table = chainlift.simulate(12_000).table
    write_table(pa.concat_tables([table, table[:2]]), tmp_path / "a.parquet")
    assert read_experiment(read_both(tmp_path / "a.parquet")[1], ROLES).repeated_id_count == 2


def test_batches_are_shuffled_when_the_file_is_sorted_by_arm(monkeypatch):
    table = chainlift.simulate(20_000, arms=2).table.sort_by("offer")
    rows = determine_design(read_experiment(Table.from_data(table), ROLES), 0).dataset
    row_indexes = np.arange(len(rows), dtype=np.float32)[:, None]
    shrink_memory(monkeypatch)
    monkeypatch.setattr(dataset, "_BUFFER_BYTES", 2**17)
    monkeypatch.setattr(dataset, "_BLOCK_BYTES", 2**8)
    rows = replace(rows, store=storage.stack_blocks(np.array_split(row_indexes, 9), len(rows), 1), cardinalities=())
    batches = list(rows.iterate_batches(500, np.random.default_rng(0)))
    order = np.concatenate([features[:, 0] for features, *_ in batches]).astype(int)
    assert sorted(order) == list(range(len(rows)))
    assert_array_equal(np.concatenate([arm for _, arm, *_ in batches]), rows.arm[order])
    assert all(len(arm) == 500 and 0.35 < arm.mean() < 0.65 for _, arm, *_ in batches)


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
def test_a_full_disk_raises_with_a_remedy(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", buffering=0))  # noqa: PTH123, SIM115
    with pytest.raises(DataError, match=r"No space left.*TMPDIR"):
        storage.SpillFile().write(b"rows")
