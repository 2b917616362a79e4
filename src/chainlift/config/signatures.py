"""Run-time signatures and docstrings for functions that take `**options: Unpack[SomeKeywords]`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, NamedTuple, get_args

from chainlift.config.options import OPTION_GROUPS, OptionGroup
from chainlift.errors import render_keywords

# For a function whose docstring omits them.
_SHARED_DESCRIPTIONS = {
    "data": "An experiment with one row for each customer: a path, or a pandas, polars or Arrow table.",
    "model": "A name in `MODELS`, or an estimator or model file whose settings to use.",
    "settings": "Overrides of the model's settings.",
    "segment": "Columns from before the offer. Each arm's effect and the gain are measured in each of their groups.",
    "reasons": "How many features to name in the send list, of those that move each offer's uplift most.",
}


class Option(NamedTuple):
    group: type[OptionGroup]
    field: Field
    annotation: Any  # what a Python caller may pass
    description: str


def list_options(function: Callable) -> list[Option]:
    """Return the options that the `**options` of `function` accepts."""
    if "options" not in function.__annotations__:
        return []
    annotations = get_args(function.__annotations__["options"])[0].__annotations__
    return [
        Option(group, field, annotations[field.name], _find_description(group.__doc__, field.name))
        for group in OPTION_GROUPS
        for field in fields(group)
        if field.name in annotations
    ]


def replace_options(function: Any, options: list[Option]) -> None:
    """Make the signature of `function` show one keyword-only parameter for each of `options`."""
    signature = inspect.signature(function)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "options"]
    parameters += [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
        for _, field, annotation, _ in options
    ]
    function.__signature__ = signature.replace(parameters=parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    function.__annotations__["return"] = signature.return_annotation


def expand_options[Function: Callable](function: Function) -> Function:
    """Show `help` and `inspect.signature` the keywords that type checkers see, and describe the shared parameters."""
    options, docstring = list_options(function), inspect.getdoc(function) or ""
    head, prompt, example = docstring.partition("\n\n>>>")
    if example:
        summary, _, arguments = head.partition("\n\nArgs:\n")
        names = [name for name in inspect.signature(function).parameters if name != "options"]
        entries = {name: _find_description(arguments, name) or _SHARED_DESCRIPTIONS[name] for name in names}
        docstring = summary + _format_section("Args", entries) + prompt + example
    replace_options(function, options)
    entries = {option.field.name: render_keywords(option.description) for option in options}
    function.__doc__ = docstring + _format_section("Keyword Args", entries)
    return function


def _format_section(title: str, descriptions: dict[str, str]) -> str:
    entries = (f"    {name}: {text}" for name, text in descriptions.items())
    return "\n".join([f"\n\n{title}:", *(textwrap.fill(entry, 116, subsequent_indent=" " * 8) for entry in entries)])


def _find_description(docstring: str | None, name: str) -> str:
    match = re.search(rf"^ +{name}: (.*?)(?=^ +\w+: |\Z)", docstring or "", re.MULTILINE | re.DOTALL)
    return " ".join(match[1].split()) if match else ""
