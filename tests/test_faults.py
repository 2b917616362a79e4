"""After any failure, earlier outputs and inputs are intact; and input over a size limit is rejected cheaply."""

import gc
import gzip
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from common import ROLES

import chainlift
from chainlift.cli import main
from chainlift.io.reading import read_table

resource = pytest.importorskip("resource")

OPTIONS = "--treatment offer --control none --funnel click,order --value spend --id customer_id --model s-learner"


def read_contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(size):
    gc.collect()  # a file that an earlier test left open must not be flushed under the limit
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def result():
    return chainlift.run(chainlift.simulate(3000).table, model="s-learner", **ROLES, features=["past_spend", "member"])


@pytest.fixture
def working_directory(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result.model.save("model")
    log = chainlift.simulate(1000, seed=1).table.to_pandas()
    log.to_csv("plan.csv", index=False)
    log.to_parquet(
        "log.parquet"
    )  # reading it needs no disk space, whereas CSV dialect detection writes a temporary file
    return tmp_path


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_write_leaves_the_earlier_output(tmp_path, signal_number):
    (out := tmp_path / "log.csv").write_text("earlier")
    command = [sys.executable, "-m", "chainlift", "simulate", "--rows", "100000000", "--out", out]

    def reset_handler():  # a process may inherit an ignored signal
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_handler) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".partial-*")):
            time.sleep(0.01)
        process.send_signal(signal_number)
        stderr = process.communicate()[1]
    assert out.read_text() == "earlier" and "Traceback" not in stderr
    temporary_files = [path.name for path in tmp_path.iterdir() if path != out]
    assert (process.returncode, len(temporary_files)) == (
        (-9, 1) if signal_number == signal.SIGKILL else (128 + signal_number, 0)
    )
    assert all(name.startswith(".partial-") for name in temporary_files)


def test_an_interrupt_between_two_outputs_does_not_mix_new_and_old(result, tmp_path, monkeypatch):
    replace = Path.replace

    def replace_and_interrupt(temporary_path, target):
        replace(temporary_path, target)
        if target == tmp_path / "plan.csv":
            raise KeyboardInterrupt

    (tmp_path / "plan.json").write_text("earlier")
    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        result.plan.save(tmp_path / "plan.csv", tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["arms"][0] == "none"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "line",
    [
        *(f"score model log.parquet --out out.{extension}" for extension in ("csv", "csv.gz", "parquet", "xlsx")),
        "allocate model log.parquet --prices out.json --out out.csv",
        "evaluate model log.parquet --report out.html",
        f"fit log.parquet {OPTIONS} --out out.chainlift",
    ],
)
def test_a_full_disk_leaves_the_earlier_output(working_directory, capsys, line):
    Path(line.split()[-1]).write_text("earlier")
    before = read_contents(working_directory)
    with limit_file_size(2000):
        status = main(line.split())
    assert status == 2 and "was changed. Free disk space" in capsys.readouterr().err
    assert read_contents(working_directory) == before


def test_a_run_that_fills_the_disk_replaces_none_of_its_outputs(result, tmp_path):
    result.save(tmp_path)
    largest = max(map(len, read_contents(tmp_path).values()))
    for path in tmp_path.iterdir():
        path.write_text("earlier")
    with limit_file_size(largest - 1), pytest.raises(OSError, match="Free disk space"):
        result.save(tmp_path)
    assert list(read_contents(tmp_path).values()) == [b"earlier"] * 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"run plan.csv {OPTIONS} --out .", "overwrite"),
        (f"run other.csv --customers plan.csv {OPTIONS} --out .", "overwrite"),
        (f"fit plan.csv {OPTIONS} --out plan.csv", "overwrite"),
        (f"compare plan.csv {OPTIONS.removesuffix(' --model s-learner')} --report plan.csv", "overwrite"),
        ("score model *.csv --out plan.csv", "overwrite"),
        ("evaluate model plan.csv --report model", "overwrite"),
        ("allocate model . --out plan.csv", "overwrite"),
        ("allocate model plan.csv --out sent.csv --prices model", "overwrite"),
        ("allocate model plan.csv --out sent.csv --prices sent.csv", "Two outputs"),
        (f"run plan.csv {OPTIONS} --out model/results", "not a writable directory"),
    ],
)
def test_a_destructive_output_path_is_rejected_before_any_work(working_directory, capsys, line, message):
    before = read_contents(working_directory)
    assert main(line.split()) == 2
    (stderr,) = capsys.readouterr().err.splitlines()
    assert message in stderr and read_contents(working_directory) == before


def test_in_python_no_output_overwrites_its_input_files(working_directory, monkeypatch):
    run = chainlift.run("log.parquet", customers="plan.csv", model="model", **ROLES, features=["past_spend"])
    saves = [
        (run, "."),
        (run.plan, "plan.csv"),
        (run.evaluation, "log.parquet"),
        (run.model, "model"),
        (chainlift.plan("model", data="*.csv"), "plan.csv"),
        (chainlift.compare("log.parquet", models=["model"], **ROLES, features=["past_spend"]), "model"),
        (chainlift.compare("log.parquet", models={"a": "model"}, **ROLES, features=["past_spend"]), "model"),
        (chainlift.fit("log.parquet", model="model", **ROLES, features=["past_spend"]), "log.parquet"),
        (chainlift.tune("log.parquet", model="model", trials=1, **ROLES, features=["past_spend"]).model, "model"),
        (chainlift.evaluate("model", "plan.csv"), "plan.csv"),
        (chainlift.calibrate("model", "plan.csv"), "model"),
    ]
    before = read_contents(working_directory)
    monkeypatch.chdir(working_directory.parent)
    for output, name in saves:
        with pytest.raises(chainlift.DataError, match="would overwrite the input"):
            output.save(working_directory / name)
    assert read_contents(working_directory) == before and "log.parquet" not in run.to_json()


def test_users_text_stays_text_from_the_input_to_the_send_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = chainlift.simulate(1000, arms=2).table.to_pandas()
    ids = [
        "007",
        "12345678901234567890123",
        "=1+1",
        "'=2",
        "@SUM(A1)",
        "-10%",
        "a'); DROP TABLE t; --",
        "1e5",
        'a,"b\n',
    ]
    ids = [*(text.strip() for text in ids), *map(str, range(100, 1100 - len(ids)))]
    key, arm = 'id"; --', '=HYPERLINK("x")'
    log = log.assign(customer_id=ids, offer=log.offer.replace({"coupon_a": arm})).rename(columns={"customer_id": key})
    log.to_parquet("it's.parquet")
    plan = chainlift.run("it's.parquet", model="s-learner", **{**ROLES, "id": key}).plan
    for name in ("sent.csv", "sent.xlsx", "sent.parquet"):
        plan.save(name)
        send_list = read_table(name)
        assert send_list.get_array(key).to_pylist() == ids and arm in send_list.get_array("arm").to_pylist()
    values = pd.read_csv("sent.csv", dtype=str, keep_default_na=False).to_numpy().ravel()
    assert not any(value.startswith(("=", "@")) for value in values)


RUN_WITH_LIMITS = """
import resource, sys
from chainlift.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for line in sys.argv[1:]:
    print(main(["audit", *line.split(), "--treatment", "arm", "--control", "0"]), file=sys.stderr)
"""


def test_each_size_limit_raises_within_bounded_memory_and_time(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"arm": np.arange(200) % 2, "y": rng.integers(0, 2, 200)})
    log.assign(arm=np.arange(200)).to_csv(tmp_path / "arms.csv", index=False)
    log.assign(**dict.fromkeys("abcdefghijklmnopqrstu", log.y)).to_csv(tmp_path / "stages.csv", index=False)
    log.join(pd.DataFrame(rng.integers(0, 9, (200, 2500)))).to_csv(tmp_path / "wide.csv", index=False)
    (tmp_path / "columns.csv").write_text(("1," * 300_000 + "\n") * 3)
    (tmp_path / "header.csv").write_text("a," * 2_000_000)
    (tmp_path / "row.csv.gz").write_bytes(gzip.compress(b"arm,y\n0,") + gzip.compress(b"a" * 2**20) * 50)
    with xlsxwriter.Workbook(tmp_path / "stray.xlsx") as book:
        (sheet := book.add_worksheet()).write_row(0, 0, ["arm", "y"])
        sheet.write(1_000_000, 25, "a note")
    expected = {
        "arms.csv --funnel y": "the limit is 100. If it is an amount, cut it into arms with --bands.\n2",
        f"stages.csv --funnel {','.join('abcdefghijklmnopqrstu')}": "the limit is 20. Keep the main ones.\n2",
        "columns.csv --funnel y": "the limit is 20,000",
        "header.csv --funnel y": "header.csv. A row is longer than the limit",
        "row.csv.gz --funnel y": "row.csv.gz. A row is longer than the limit",
        "stray.xlsx --funnel y": "the limit is 25,000,000 cells",
        "wide.csv --funnel y": "effect\n0",  # within the limits
    }
    process = subprocess.run(
        [sys.executable, "-c", RUN_WITH_LIMITS, *expected], cwd=tmp_path, capture_output=True, text=True
    )
    assert [message for message in expected.values() if message not in process.stderr] == []
