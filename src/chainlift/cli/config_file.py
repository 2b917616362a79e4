"""Options from a TOML file. One file can serve every command: each takes the options that it knows."""

import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

from cyclopts import App

from chainlift.config.values import parse_strings
from chainlift.errors import DataError
from chainlift.files import check_output_paths

_OUTPUT_FLAGS = ("--out", "--prices", "--report", "--log", "--ledger")


def apply_config_file(app: App, arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Replace `--config FILE` by the file's options that the command accepts and `arguments` does not set.

    Return the new arguments, and the file's tables, such as `[cost]`, as keywords for the command's function.
    """
    words = _split_flags(arguments, "--config")
    if "--config" not in words:
        return arguments, {}
    index = words.index("--config")
    if words[-1] == "--config" or words.count("--config") > 1:
        raise DataError("--config takes one TOML file, as in --config job.toml.")
    path, given = Path(words[index + 1]).expanduser(), words[:index] + words[index + 2 :]
    flags_by_command = {
        command: {flag: argument for argument in app[command].assemble_argument_collection() for flag in argument.names}
        for command in app
        if not command.startswith("-")
    }
    if not given or given[0] not in flags_by_command:
        return given, {}
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise DataError(f"{path} is not TOML in UTF-8: {error}.") from None
    added, tables = [], {}
    for key, value in entries.items():
        flag = f"--{key.replace('_', '-')}"
        if not any(flag in flags for flags in flags_by_command.values()):
            raise DataError(f"{path} sets {key!r}, which is not an option. See `chainlift {given[0]} --help`.")
        if (argument := flags_by_command[given[0]].get(flag)) is None or flag in _split_flags(given, flag):
            continue
        if isinstance(value, dict) and argument.hint == tuple[str, ...]:
            tables[argument.field_info.name] = value
        else:
            added += [f"{flag}={text}" for text in parse_strings(value)]
    outputs = [name for flag, name in pairwise(_split_flags(added + given, *_OUTPUT_FLAGS)) if flag in _OUTPUT_FLAGS]
    check_output_paths([output for output in outputs if Path(output).expanduser().is_file()], [path])
    return [given[0], *added, *given[1:]], tables


def _split_flags(words: list[str], *flags: str) -> list[str]:
    """Split `--flag=value` into two words, for each of `flags`."""
    return [token for word in words for token in (word.split("=", 1) if word.partition("=")[0] in flags else [word])]
