"""The commands that lead from an experiment to a plan. Each imports its workflow only when it runs."""

from functools import partial
from pathlib import Path
from typing import Unpack

import chainlift
from chainlift import keywords
from chainlift.cli.app import check_output_directory, command, use_ray, write_batches
from chainlift.cli.output import print_result
from chainlift.cli.parameters import Data, Files, Json, ModelName, Ray, Reasons, Segment, Settings
from chainlift.errors import DataError
from chainlift.files import check_output_paths, replace_atomically
from chainlift.quoting import escape_controls
from chainlift.registry import DEFAULT_MODEL, load_module


@command(sort_key=0)
def demo(*, out: Path = Path("demo")) -> None:
    """Run the whole workflow on a simulated coupon campaign.

    Args:
        out: The directory to write the campaign and the results to.
    """
    data = out / "simulated_campaign.csv"  # a name that no real experiment in that directory will have
    simulate(out=data, rows=60_000)
    roles = keywords.RoleKeywords(
        treatment="offer", control="none", funnel="click,order", value="spend", id="customer_id"
    )
    run(str(data), out=out, **roles, cost={"coupon_a": 0.4, "coupon_b": 0.8}, margin=0.3, budget=12_000)


@command(sort_key=1)
def run(
    data: Data,
    /,
    *,
    out: Path,
    model: ModelName = DEFAULT_MODEL,
    settings: Settings = (),
    customers: str | None = None,
    segment: Segment = (),
    reasons: Reasons = 0,
    ray: Ray = None,
    **options: Unpack[keywords.RunKeywords],
) -> None:
    """Audit an experiment, fit a model, make a plan and report what it earns.

    Without --treatment there is no plan, and the report evaluates the predictions of each stage.

    Args:
        out: The directory for report.html, summary.json, model.chainlift, plan.csv and plan.json.
        customers: The file of customers to plan for. By default the experiment's own rows, without expected_gain.
    """
    from chainlift.results.base import RUN_FILES, check_no_stale_plan

    check_output_directory(out, RUN_FILES, [data, customers, model])
    if options.get("treatment") is None:
        check_no_stale_plan(out)
    with chainlift.checkpoints(out / "checkpoints"), use_ray(ray):
        result = chainlift.run(
            data, model=model, settings=settings, customers=customers, segment=segment, reasons=reasons, **options
        )
        result.save(out)
    print_result(f"{result}\n\n{escape_controls(f'The report is {out / RUN_FILES[0]}.')}")


@command(sort_key=2)
def audit(data: Data, /, *, json: Json = False, **options: Unpack[keywords.AuditKeywords]) -> None:
    """Show what was read, each arm's effect, and any problems with the design."""
    result = chainlift.audit(data, **options)
    print_result(result.to_json() if json else result)


@command(sort_key=3)
def fit(
    data: Data,
    /,
    *,
    out: Path,
    model: ModelName = DEFAULT_MODEL,
    settings: Settings = (),
    ray: Ray = None,
    **options: Unpack[keywords.FitKeywords],
) -> None:
    """Fit and calibrate a model, which remembers its roles and money.

    Args:
        out: The model file to write.
    """
    check_output_paths([out], [data, model])
    with chainlift.checkpoints(f"{out}.checkpoints"), replace_atomically(out) as (temporary_path,), use_ray(ray):
        fitted = chainlift.fit(data, model=model, settings=settings, **options)
        fitted.save(temporary_path)
    arms = f"arms {', '.join(map(str, fitted.arms_))}" if options.get("treatment") else "no treatment"
    print_result(escape_controls(f"Saved {out}: stages {', '.join(fitted.stages_)}; {arms}."))


@command(sort_key=4)
def score(
    model: Path,
    data: Data,
    /,
    *,
    out: Path,
    keep: tuple[str, ...] = (),
    intervals: bool = False,
    level: float | None = None,
    reasons: int = 0,
    ray: Ray = None,
    **options: Unpack[keywords.ParseKeywords],
) -> None:
    """Write each row's probability of each stage under each arm, and its uplift.

    Args:
        model: A model file.
        out: The file to write; its extension gives the format.
        keep: Columns to copy beside the id.
        intervals: Add the uplift in value, and the low and high bound of each uplift. The model must be `auto`.
        level: The probability that such an interval holds the true uplift. 0.9 by default.
        reasons: How many features to name for each row and arm, of those that move its uplift most.
    """
    score_in_batches = partial(load_module("api").score_in_batches, intervals=intervals, level=level, reasons=reasons)
    with use_ray(ray):
        write_batches(lambda: score_in_batches(model, data, keep=keep, **options), out, model, data)


@command(sort_key=5)
def evaluate(
    *files: Files,
    policy: str | None = None,
    segment: Segment = (),
    report: Path | None = None,
    json: Json = False,
    **options: Unpack[keywords.EvaluateKeywords],
) -> None:
    """Measure what a model, scores or a rule would have earned on another experiment.

    Args:
        policy: The column that holds the arm which a rule gives each row. It replaces MODEL, or is compared with it.
        report: An HTML file to write the report to.
    """
    check_output_paths(filter(None, [report]), files)
    result = chainlift.evaluate(*_split_model_and_data(files), policy=policy, segment=segment, **options)
    if report:
        result.save(report)
    print_result(result.to_json() if json else result)


@command(sort_key=6)
def allocate(
    *files: Files,
    out: Path,
    prices: Path | None = None,
    id: str | None = None,
    control: str | None = None,
    reasons: Reasons = 0,
    **options: Unpack[keywords.PlanKeywords],
) -> None:
    """Give each customer an arm, with the model's costs and worth unless others are given.

    Args:
        out: The send list to write; its extension gives the format.
        prices: A JSON file for the prices that decide one customer at a time.
        id: The column that names each customer. By default, the model's.
        control: With --scores, what to call the arm that they are measured from.
    """
    from chainlift.io.writing import get_output_extension

    get_output_extension(out)
    check_output_paths(filter(None, [out, prices]), files)
    result = chainlift.plan(*_split_model_and_data(files), id=id, control=control, reasons=reasons, **options)
    result.save(out, prices)
    print_result(result)


@command(sort_key=7)
def readout(
    data: Data, /, *, arm: str | None = None, json: Json = False, **options: Unpack[keywords.FitKeywords]
) -> None:
    """Compare the policies of a finished A/B test on orders, value and ROI.

    Here --treatment names each row's policy, and --control the baseline policy.

    Args:
        arm: The column of the offer that each row got. With it, costs are per offer; without, per policy.
    """
    result = chainlift.readout(data, arm=arm, **options)
    print_result(result.to_json() if json else result)


@command(sort_key=20)
def simulate(
    *, out: Path, rows: int = 50_000, truth: bool = False, **options: Unpack[keywords.SeededSimulationKeywords]
) -> None:
    """Write a simulated coupon campaign whose true effects are known.

    Args:
        out: The file to write; its extension gives the format.
        rows: How many customers.
        truth: Add each row's true probability of each stage under each arm. Never fit on those columns.
    """
    from chainlift.datasets.simulation import simulate_in_batches

    simulations = partial(simulate_in_batches, rows, **options)
    write_batches(lambda: (batch.with_truth() if truth else batch.table for batch in simulations()), out)


def _split_model_and_data(files: tuple[str, ...]) -> tuple[str | None, str]:
    if files and files[-1].endswith(".chainlift"):
        raise DataError(f"The last file must be the data, but is the model {files[-1]}. Name the data after it.")
    if len(files) not in (1, 2):
        raise DataError(
            f"Name a model file and the data, or the data alone, not {len(files)} files. Put a glob in quotes."
        )
    return (files[0] if len(files) == 2 else None), files[-1]
