import pytest

from chainlift.errors import DataError
from chainlift.files import check_output_paths, replace_atomically


def test_outputs_appear_together_with_normal_permissions(tmp_path):
    targets = tmp_path / "new" / "plan.csv.gz", tmp_path / "report.html"
    with replace_atomically(*targets) as temporary_paths:
        for temporary_path, target in zip(temporary_paths, targets, strict=True):
            assert temporary_path.name.startswith(".") and temporary_path.name.endswith(target.name)
            temporary_path.write_text("new")
            assert not target.exists()
    (tmp_path / "usual").touch()
    assert [target.read_text() for target in targets] == ["new", "new"]
    assert targets[0].stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_an_error_leaves_every_file_unchanged(tmp_path, error_type):
    old = tmp_path / "plan.csv"
    old.write_text("old")
    with pytest.raises(error_type), replace_atomically(old, tmp_path / "a" / "b" / "report.html") as temporary_paths:
        for temporary_path in temporary_paths:
            temporary_path.write_text("new")
        raise error_type
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_text() == "old"


def test_nothing_is_replaced_unless_every_output_was_written(tmp_path):
    with pytest.raises(FileNotFoundError), replace_atomically(tmp_path / "a", tmp_path / "b") as (first, _):
        first.write_text("new")
    assert not list(tmp_path.iterdir())


def test_a_private_output_stays_private(tmp_path):
    target = tmp_path / "plan.csv"
    target.touch(mode=0o600)
    with replace_atomically(target) as (temporary_path,):
        temporary_path.write_text("new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_directory_is_rejected_as_an_output(tmp_path):
    with pytest.raises(DataError, match="directory"), replace_atomically(tmp_path):
        pass


@pytest.mark.parametrize("source", ["data/a.csv", "data", "data/*.csv", "soft.csv", "hard.csv"])
def test_an_input_is_recognised_under_any_name(tmp_path, source):
    file = tmp_path / "data" / "a.csv"
    file.parent.mkdir()
    file.touch()
    (tmp_path / "soft.csv").symlink_to(file)
    (tmp_path / "hard.csv").hardlink_to(file)
    check_output_paths([tmp_path / "other.csv"], [tmp_path / source, None])
    with pytest.raises(DataError, match="overwrite"):
        check_output_paths([file], [tmp_path / source])
