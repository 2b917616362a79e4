"""The commands that choose: among models, among a model's settings, and among a request's candidates."""

from functools import partial
from pathlib import Path
from typing import Unpack

import chainlift
from chainlift import keywords
from chainlift.cli.app import check_output_directory, command, use_ray, write_batches
from chainlift.cli.output import print_result
from chainlift.cli.parameters import Data, Json, ModelName, Ray, Settings
from chainlift.files import check_output_paths
from chainlift.quoting import escape_controls
from chainlift.registry import DEFAULT_MODEL


@command(sort_key=10)
def compare(
    data: Data,
    /,
    *,
    models: tuple[str, ...] = (),
    report: Path | None = None,
    ray: Ray = None,
    json: Json = False,
    **options: Unpack[keywords.RunKeywords],
) -> None:
    """Evaluate several models on the same held-out rows, and test their differences for significance.

    Args:
        models: Names or model files, separated by commas. A name may carry settings, as in ecup:hidden=64. By default
            auto, ecup, t-learner and dr-learner; without a treatment shared-bottom, mmoe and esmm.
        report: An HTML file to write the tables and charts to.
    """
    check_output_paths(filter(None, [report]), [data, *(name for item in models for name in item.split(",") if name)])
    with use_ray(ray):
        result = chainlift.compare(data, models=models, **options)
    print_result(result.to_json() if json else result)  # first, so that a full disk does not lose it
    if report:
        result.save(report)


@command(sort_key=11)
def tune(
    data: Data,
    /,
    *,
    out: Path,
    model: ModelName = DEFAULT_MODEL,
    settings: Settings = (),
    ray: Ray = None,
    json: Json = False,
    **options: Unpack[keywords.TuneKeywords],
) -> None:
    """Search a model's settings, and evaluate the best on rows that no trial used.

    A setting given with --set is not searched. Needs the `tune` extra.

    Args:
        out: The directory for the trials, summary.json and model.chainlift. The same command resumes its search.
    """
    from chainlift.results.base import TUNE_FILES

    check_output_directory(out, TUNE_FILES, [data, model])
    with use_ray(ray):
        result = chainlift.tune(data, model=model, settings=settings, folder=out, **options)
    result.save(out)
    saved = escape_controls(
        f"The model, fitted on all rows, is {out / TUNE_FILES[1]}. --model takes that file for its settings."
    )
    print_result(result.to_json() if json else f"{result}\n\n{saved}")


@command(sort_key=12)
def rank(
    model: Path,
    data: Data,
    /,
    *,
    request: str,
    out: Path,
    worth: tuple[str, ...] = (),
    seed: int = 0,
    temperature: float = 0.0,
    keep: tuple[str, ...] = (),
    **options: Unpack[keywords.ParseKeywords],
) -> None:
    """Rank each request's candidates by expected value and choose one, with a model that has no treatment.

    Args:
        model: A model file.
        request: The column that names the request for which each row is a candidate.
        out: The file to write; its extension gives the format.
        worth: [STAGE=]AMOUNT, what reaching a stage is worth: a number, or @COL. By default, the model's own.
        temperature: 0 takes the best. Above 0 one is drawn, with odds of its value to the power 1 / temperature.
        keep: Columns to copy beside the request and the id.
        seed: Fixes the draws.
    """
    rank_rows = partial(chainlift.rank, request=request, worth=worth, temperature=temperature, keep=keep, seed=seed)
    write_batches(lambda: [rank_rows(model, data, **options)], out, model, data)
