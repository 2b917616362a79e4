"""The application, and the steps that its commands share."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import chainlift
from chainlift.cli.output import print_message
from chainlift.config.options import Limits, ParseOptions, SearchOptions, SimulationOptions
from chainlift.config.signatures import Option, list_options, replace_options
from chainlift.errors import DataError
from chainlift.files import check_output_paths, replace_atomically

app = App(
    name="chainlift",
    help="Who should get which offer, within a budget, what that will earn and how sure that is.",
    help_epilogue="Any option may also come from a TOML file: --config FILE.",
    default_parameter=Parameter(negative=(), json_list=False, show_default=lambda value: str(value) if value else None),
    result_action="return_value",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)

_HELP_TITLES = {Limits: "Plan", ParseOptions: "Parsing", SearchOptions: "Search", SimulationOptions: "Campaign"}


def command[Function: Callable](sort_key: int) -> Callable[[Function], Function]:
    """Register a command, with a flag for each keyword of its `**options`. The public function parses their values."""

    def annotate(option: Option) -> Option:
        field, title = option.field, _HELP_TITLES.get(option.group, option.group.__name__)
        flag_type = tuple[str, ...] if field.default == () else str | None if "parser" in field.metadata else field.type
        return option._replace(annotation=Annotated[flag_type, Parameter(group=title, help=option.description)])

    def register(function: Function) -> Function:
        replace_options(function, [annotate(option) for option in list_options(function)])
        return app.command(function, sort_key=sort_key)

    return register


def write_batches(batches: Callable[[], Iterable[Any]], out: Path, *inputs: str | Path) -> None:
    from chainlift.io.writing import get_output_extension, write_table

    get_output_extension(out)
    check_output_paths([out], inputs)
    with replace_atomically(out) as (temporary_path,):
        write_table(batches(), temporary_path)
    print_message(f"Wrote {out}")


def use_ray(ray: str | None) -> AbstractContextManager:
    """In a TOML file, `ray` may also be true or false."""
    if ray is None or ray.lower() == "false":
        return nullcontext()
    return chainlift.on_ray() if ray.lower() == "true" else chainlift.on_ray(ray)


def normalize_ray_flag(arguments: list[str]) -> list[str]:
    """The argument of `--ray` is optional, so it takes the next word only if that has the form of an address."""
    return [
        "--ray=true" if word == "--ray" and not re.fullmatch(r"auto|local|\w+://.*|.+:\d+", following) else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def expand_split(arguments: list[str]) -> list[str]:
    """Rewrite `--split a=0.9 b=0.1` as one `--split` for each word."""
    expanded: list[str] = []
    in_split = False
    for word in arguments:
        if (in_split or word.startswith("--split=")) and re.fullmatch(r"(--split=|(?!--)).+=[\d.]+%?", word):
            if expanded[-1:] == ["--split"]:
                expanded.pop()
            expanded.append(f"--split={word.removeprefix('--split=')}")
            in_split = True
        else:
            expanded.append(word)
            in_split = word == "--split"
    return expanded


def check_output_directory(out: Path, names: Iterable[str], inputs: Iterable[str | None]) -> None:
    if out.is_file():
        raise DataError(f"--out must be a directory, but {out} is a file. Choose another name.")
    check_output_paths([out / name for name in names], inputs)
