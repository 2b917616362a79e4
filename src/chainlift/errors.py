"""Exceptions and warnings. Messages name an option as `--flag`, which Python callers see as its keyword."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from chainlift.keywords import EvaluateKeywords, SimulationKeywords, TuneKeywords

_ANNOTATIONS = EvaluateKeywords.__annotations__ | TuneKeywords.__annotations__ | SimulationKeywords.__annotations__
_OTHER_KEYWORDS = ("arm", "customers", "model", "models", "policy", "request", "rows", "temperature")
_KEYWORDS = {name.replace("_", "-"): name for name in (*_ANNOTATIONS, *_OTHER_KEYWORDS)} | {"set": "settings"}
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|“[^”]*”|`[^`]*`)"""
# Quoted text is matched first, so that nothing within it is. The word after a flag may be its argument.
_QUOTED_OR_FLAG = re.compile(
    rf"{_QUOTED}|(?<![^\s(])--(?P<flag>[a-z-]+)(?![\w/=-]|\.\w)(?: (?P<word>\w[\w=-]*|{_QUOTED}))?"
)
_is_command_line = False  # not a context variable, since worker threads also format errors


def render_keywords(message: str) -> str:
    """Replace each known flag outside quotes by its keyword: `--design randomized` by `design="randomized"`."""

    def render(match: re.Match[str]) -> str:
        if (keyword := _KEYWORDS.get(match["flag"])) is None:
            return match[0]
        word, annotation = match["word"] or "", _ANNOTATIONS.get(keyword)
        if any(word == member or word in get_args(member) for member in get_args(annotation)):
            return f'`{keyword}="{word}"`'
        if re.fullmatch(r"[A-Z]+=[A-Z]+", word):
            return f"`{keyword}={{{word.replace('=', ': ')}}}`"
        if word in ("COL", "AMOUNT") or word.startswith("'"):
            return f"`{keyword}={word}`"
        is_switch = annotation is bool and word != "must"
        return f"`{keyword}{'=True' * is_switch}` {word}".rstrip()

    return _QUOTED_OR_FLAG.sub(render, message)


@contextmanager
def render_flags() -> Iterator[None]:
    """Within the block, errors and warnings name command-line flags."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous


class _OptionMessage(Exception):
    """`args[0]` is the message as written, with flags."""

    def __str__(self) -> str:
        return super().__str__() if _is_command_line else render_keywords(super().__str__())


class DataError(_OptionMessage, ValueError):
    """Invalid input. The message gives the column or option, the rule, the value and the remedy."""


class AmbiguousValueError(DataError):
    """Values that can be parsed in two ways, which more rows might resolve."""


class MissingExtraError(DataError, ImportError):
    """An optional dependency is not installed. The message gives the command that installs it."""


class DataWarning(_OptionMessage, UserWarning):
    """Input that was used, but not all of it or not as given."""


def warn_about_data(message: str) -> None:
    """Issue a DataWarning, attributed to the caller's line outside this package."""
    warnings.warn(message, DataWarning, stacklevel=2, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


def summarize_error(error: Exception) -> str:
    """Return another library's message, truncated to fit within a sentence."""
    return str(error).partition("\n")[0][:200].rstrip(". ")


def describe_failure(error: Exception) -> str:
    """Return why a task failed, for a report that goes on without it."""
    return str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {summarize_error(error)}"


def require_valid(is_valid: object, subject: str) -> None:
    """Raise ValueError if a check on the contents of a model file failed."""
    if not is_valid:
        raise ValueError(f"{subject} is invalid")


def require_extra(extra: str, *modules: str) -> None:
    """Raise MissingExtraError unless all of `modules` are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"This needs {', '.join(missing)}, from the `{extra}` extra. To install it, run this in your clone of "
            f"chainlift: pip install '.[{extra}]'"
        )
