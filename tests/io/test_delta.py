"""Directories whose Parquet files are not all data."""

import datetime as dt
import json
import struct
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chainlift import DataError, DataWarning
from chainlift.io.reading import read_table

deltalake = pytest.importorskip("deltalake")


def write_rows(path, ids, **options):
    regions = [["north", "10% south"][value % 2] for value in ids]
    deltalake.write_deltalake(path, pa.table({"id": ids, "region": regions}), **options)


def read_ids(path):
    return sorted(read_table(path).get_array("id").to_pylist())


def read_log(path):
    lines = (path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(action["add"] for action in map(json.loads, lines) if "add" in action)


def commit_actions(path, *actions):
    (path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    """The live ids are 12 to 17. The log before the checkpoint has been cleaned up."""
    path = tmp_path_factory.mktemp("lake") / "customers"
    write_rows(path, [0, 1, 2], partition_by=["region"])
    write_rows(path, [10, 11, 12, 13], mode="overwrite")
    deltalake.DeltaTable(path).create_checkpoint()
    (path / "_delta_log" / f"{0:020}.json").unlink()
    write_rows(path, [14, 15, 16, 17], mode="append")
    deltalake.DeltaTable(path).delete("id < 12")
    return path


@pytest.mark.parametrize("pattern", [".", "..", "**/*.parquet", "*/*", "../*/**"])
def test_only_live_rows_are_read(table_path, pattern):
    table = read_table(table_path / pattern)
    rows = sorted(zip(table.get_array("id").to_pylist(), table.get_array("region").to_pylist(), strict=True))
    assert rows == [(value, "10% south" if value % 2 else "north") for value in range(12, 18)]
    assert table.get_type("region") == "category"
    assert table.file_row_counts == (6,)


@pytest.mark.parametrize(("pattern", "expected"), [("region=north", [12, 14, 16]), ("*south/*.parquet", [13, 15, 17])])
def test_a_partition_has_only_live_rows(table_path, pattern, expected):
    assert read_ids(table_path / pattern) == expected


def test_a_removed_file_raises(tmp_path):
    write_rows(tmp_path, [1])
    write_rows(tmp_path, [2], mode="overwrite")
    with pytest.raises(DataError, match="no live file"):
        read_table(tmp_path / read_log(tmp_path)["path"])


def test_a_missing_live_file_is_an_error(tmp_path):
    write_rows(tmp_path, [1])
    write_rows(tmp_path, [2], mode="append")
    (tmp_path / read_log(tmp_path)["path"]).unlink()
    with pytest.raises(DataError, match="damaged"):
        read_table(tmp_path)


def test_deletion_vectors_are_applied(tmp_path):
    write_rows(tmp_path, list(range(6)), configuration={"delta.enableDeletionVectors": "true"})
    # The Delta magic number, then a 64-bit roaring bitmap with one array container, of the row indexes 1 and 4.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 4)
    vector_path = tmp_path / "deletion_vector.bin"
    vector_path.write_bytes(b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
    vector = {"storageType": "p", "pathOrInlineDv": vector_path.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    add = read_log(tmp_path)
    remove = {"path": add["path"], "dataChange": True}
    commit_actions(tmp_path, {"remove": remove}, {"add": add | {"deletionVector": vector | {"cardinality": 2}}})
    assert read_ids(tmp_path) == read_ids(tmp_path / "*.parquet") == [0, 2, 3, 5]
    write_rows(tmp_path, [9], mode="append")
    with pytest.raises(DataError, match="deletion vectors"):
        read_table(tmp_path / add["path"])


def test_column_mapping_is_applied(tmp_path):
    write_rows(tmp_path, [4, 5], configuration={"delta.columnMapping.mode": "name"})
    assert read_ids(tmp_path) == [4, 5]


def test_int96_timestamps_keep_their_date(tmp_path):
    times = [dt.datetime(9999, 12, 31, tzinfo=dt.UTC), dt.datetime(1970, 1, 2, tzinfo=dt.UTC)]
    deltalake.write_deltalake(tmp_path, rows := pa.table({"expires": times}))
    pq.write_table(rows, path := tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    add = read_log(tmp_path)
    commit_actions(tmp_path, {"add": add | {"path": path.name, "size": path.stat().st_size}})
    assert read_table(tmp_path).get_numbers("expires").tolist() == [2_932_896, 1] * 2


def test_the_missing_extra_is_named(table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DataError, match=r"is a Delta Lake table.*\[delta\]"):
        read_table(table_path / "*/*.parquet")


@pytest.mark.parametrize("pattern", [".", "data", "data/*.parquet"])
@pytest.mark.parametrize(("marker", "name"), [("metadata/v2.metadata.json", "Iceberg"), (".hoodie/x.commit", "Hudi")])
def test_other_table_formats_raise(tmp_path, marker, name, pattern):
    for path in (tmp_path / marker, tmp_path / "data" / "a.parquet"):
        path.parent.mkdir()
        pq.write_table(pa.table({"id": [1]}), path)
    with pytest.raises(DataError, match=name):
        read_table(tmp_path / pattern)


def test_backups_are_not_data(tmp_path):
    for index, name in enumerate(["a.csv", "b.old.csv", "a.csv.bak", "a.csv~", "a.csv.gz.orig", "a.csv.bak.gz"]):
        (tmp_path / name).write_text(f"id\n{index}\n")
    assert read_ids(tmp_path) == read_ids(tmp_path / "*") == ["0", "1"]
    assert read_ids(tmp_path / "*.bak") == read_ids(tmp_path / "a.csv.bak") == ["2"]
    (tmp_path / "c.csv.2").write_text("id\n7\n")
    with pytest.warns(DataWarning, match=r"c\.csv\.2"):
        assert read_ids(tmp_path) == ["0", "1"]
