import json
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import chainlift
from chainlift.cli import main

ROLES = ["--treatment=offer", "--control=none", "--funnel=click,order", "--value=spend", "--id=customer_id"]
MONEY = ["--cost", "coupon_a=0.5", "--cost", "coupon_b=1", "--budget", "300"]


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    for seed, name in enumerate(["first.csv", "later.parquet"]):
        assert run_command("simulate", "--rows", 3000, "--seed", seed, "--out", directory / name) == 0
    log = pd.read_csv(directory / "first.csv")
    log.assign(customer_id=log.customer_id.map("{:06}".format)).to_csv(directory / "first.csv", index=False)
    assert (
        run_command("run", directory / "first.csv", *ROLES, *MONEY, "--model", "ecup", "--out", directory / "out") == 0
    )
    return directory


def test_run_writes_a_plan_within_budget_and_a_summary_that_agrees(directory):
    out = directory / "out"
    assert {path.name for path in out.iterdir()} == {
        "report.html",
        "summary.json",
        "model.chainlift",
        "plan.csv",
        "plan.json",
    }
    plan, summary = (
        pd.read_csv(out / "plan.csv", dtype={"customer_id": str}),
        json.loads((out / "summary.json").read_text()),
    )
    assert list(plan) == ["customer_id", "arm", "expected_gain", "expected_cost", "propensity"]
    assert plan.customer_id.tolist() == [f"{row:06}" for row in range(1, 3001)]
    assert (
        plan.arm.map({"none": 0, "coupon_a": 0.5, "coupon_b": 1}).sum() == summary["send_list"]["expected_spend"] <= 300
    )
    assert summary["plan"]["gain"]["low"] < summary["plan"]["gain"]["value"] < summary["plan"]["gain"]["high"]


def test_allocate_repeats_the_runs_plan_from_the_model_alone(directory, capsys):
    assert (
        run_command(
            "allocate", directory / "out/model.chainlift", directory / "first.csv", "--out", directory / "again.csv"
        )
        == 0
    )
    again, planned = (
        pd.read_csv(directory / name).drop(columns="expected_gain") for name in ("again.csv", "out/plan.csv")
    )
    assert again.equals(planned)
    assert "“coupon_b” costs 1 to send" in capsys.readouterr().out


def test_score_in_a_new_process_matches_python(directory):
    model, data, out = directory / "out/model.chainlift", directory / "later.parquet", directory / "scores.csv"
    subprocess.run([sys.executable, "-m", "chainlift", "score", model, data, "--out", out], check=True)
    scores, loaded = pd.read_csv(out), chainlift.load(model)
    assert scores.customer_id.tolist() == list(range(1, 3001))
    np.testing.assert_allclose(scores.p_click_none, loaded.predict_funnel(pd.read_parquet(data))[:, 0, 0], atol=1e-6)
    np.testing.assert_allclose(scores.uplift_order_coupon_b, loaded.predict(pd.read_parquet(data))[:, 1], atol=1e-6)


def test_evaluate_takes_a_later_experiment_and_rejects_the_training_data(directory, capsys):
    assert run_command("evaluate", directory / "out/model.chainlift", directory / "later.parquet", "--json") == 0
    assert json.loads(capsys.readouterr().out)["judged_rows"] == 3000
    assert run_command("evaluate", directory / "out/model.chainlift", directory / "first.csv") == 2


def test_a_config_file_serves_every_command_and_flags_override_it(directory, capsys):
    config = directory / "job.toml"
    config.write_text(
        'treatment = "offer"\ncontrol = "coupon_a"\nfunnel = ["click", "order"]\n'
        "fill_earlier = true\n[cost]\ncoupon_a = 1"
    )
    assert run_command("audit", directory / "first.csv", "--config", config, "--control", "none", "--json") == 0
    audit = json.loads(capsys.readouterr().out)
    assert (audit["rows"], next(iter(audit["arms"])), audit["roles"]["fill_earlier"]) == (3000, "none", True)
    config.write_text("fnunel = 'click'")
    assert run_command("audit", directory / "first.csv", "--config", config) == 2


def test_a_config_table_is_passed_as_a_mapping_unless_its_flag_is_given(directory, capsys):
    (directory / "costs.toml").write_text("[cost]\ncoupon_a = 0.25\ncoupon_b = '0.50'")
    files = [directory / "out/model.chainlift", directory / "first.csv"]
    arguments = ["allocate", *files, "--out", directory / "costs.csv", "--config", directory / "costs.toml"]
    assert run_command(*arguments) == 0
    assert "“coupon_b” costs 0.50 to send" in " ".join(capsys.readouterr().out.split())
    assert run_command(*arguments, "--cost", "coupon_a=2") == 0
    assert "“coupon_b” costs 1 to send" in " ".join(capsys.readouterr().out.split())
    assert run_command(*arguments, "--help") == 0


@pytest.mark.parametrize(
    "change",
    [["--funnel", "visit"], ["--cost", "coupon_c=1"], ["--model", "magic"], ["--colour", "red"], ["--margin", "x"]],
)
def test_bad_input_exits_2_with_one_message_and_keeps_earlier_outputs(directory, capsys, change):
    before = {path: path.read_bytes() for path in (directory / "out").iterdir()}
    assert run_command("run", directory / "first.csv", *ROLES, *change, "--out", directory / "out") == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("chainlift:") == 1
    assert {path: path.read_bytes() for path in (directory / "out").iterdir()} == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("allocate m.chainlift first.csv --out o.csv --prices job.toml --config job.toml", "would overwrite"),
        ("--config=job.toml evaluate m.chainlift first.csv --report=./job.toml", "would overwrite"),
        ("audit first.csv --config", "--config takes one TOML file"),
        ("audit first.csv --config absent.toml", "chainlift: absent.toml: No such file"),
        ("evaluate m.chainlift", "Name the data after it"),
        ("run first.csv --config job.toml --holdout 10 --out o", "For 10%, pass 0.1"),
        ("run first.csv --config job.toml --cost coupon_a=1,coupon_b=2 --out o", "Repeat --cost"),
        ("run first.csv --config job.toml --window soon --out o", "--window must be a positive duration"),
    ],
)
def test_invalid_arguments_are_reported_before_fitting(directory, monkeypatch, capsys, line, message):
    monkeypatch.chdir(directory)
    (directory / "job.toml").write_text(settings := 'treatment = "offer"\ncontrol = "none"\nvalue = "spend"')
    assert main(line.split()) == 2
    stderr = capsys.readouterr().err
    assert message in stderr and "Fitting" not in stderr and (directory / "job.toml").read_text() == settings


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scores_in": "money"}, "`scores_in` must be 'outcome' or 'value', but is 'money'"),
        ({"fill_earlier": "no"}, "`fill_earlier` must be True or False"),
        ({"margin": "30%"}, "`margin` must be a number"),
        ({"model": chainlift.MODELS}, "not a Registry"),
    ],
)
def test_keywords_of_the_wrong_type_are_rejected(directory, keywords, message):
    with pytest.raises(chainlift.DataError, match=message):
        chainlift.evaluate(**{"model": None, "data": directory / "first.csv", **keywords})


def test_an_output_never_overwrites_an_input(directory, capsys):
    assert (
        run_command(
            "score", directory / "out/model.chainlift", directory / "first.csv", "--out", directory / "first.csv"
        )
        == 2
    )
    assert "overwrite" in capsys.readouterr().err


def rewrite_manifest(model, change):
    def write(path):
        with zipfile.ZipFile(model) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(*change) if name == "manifest.json" else old.read(name))

    return write


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: lambda path: path.write_bytes(model.read_bytes()[:5000]), "damaged"),
        (lambda model: lambda path: path.write_text("a,b\n1,2"), "not a chainlift model"),
        (lambda model: lambda path: None, "no model file"),
        (lambda model: rewrite_manifest(model, (b'"format": 2', b'"format": 99')), "Upgrade"),
        (lambda model: rewrite_manifest(model, (b'"hidden": 256', b'"hidden": 64')), "damaged"),
        (lambda model: rewrite_manifest(model, (b'"Encoder"', b'"os.system"')), "damaged"),
    ],
)
def test_a_damaged_model_is_rejected(directory, tmp_path, capsys, damage, message):
    damage(directory / "out/model.chainlift")(tmp_path / "model")
    assert run_command("score", tmp_path / "model", directory / "first.csv", "--out", tmp_path / "scores.csv") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "scores.csv").exists()


def test_markup_and_control_codes_in_labels_print_as_text(tmp_path, capsys):
    arms = ["none", "[bold]x[/]:smile:\x1b[2J\u202e"] * 50
    pd.DataFrame({"arm": arms, "y": [0, 1, 1, 0] * 25}).to_csv(tmp_path / "log.csv", index=False)
    assert run_command("audit", tmp_path / "log.csv", "--treatment", "arm", "--control", "none", "--funnel", "y") == 0
    assert "[bold]x[/]:smile:\\x1b[2J\\u202e" in capsys.readouterr().out


def test_help_loads_no_heavy_library():
    code = "import sys; from chainlift.cli import main; main(['--help']); main(['run', '--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--budget" in words and not {"torch", "numpy", "lightgbm", "msgspec"} & set(words)
