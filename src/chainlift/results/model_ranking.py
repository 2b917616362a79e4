"""Sentences and table cells for models that are ranked by their paired differences from the best."""

from collections.abc import Mapping

from chainlift.reporting.formatting import format_estimate, join_words
from chainlift.stats.multiple_testing import PairedDifference

SQUARED_POINTS = 1e4  # converts a squared probability to squared percentage points
SIGNIFICANCE_NOTE = (
    "Intervals are 95%, each on its own. A star marks a difference that holds after allowing for the number of models."
)


def describe_ranking(differences: Mapping[str, PairedDifference], claim: str) -> list[str]:
    best, *others = differences
    worse = [name for name in others if differences[name].is_significant]
    tied = [name for name in others if name not in worse]
    clauses = [f"is shown to be ahead of {join_words(worse)}"] * bool(worse)
    clauses += [f"cannot be told from {join_words(tied)}"] * bool(tied)
    return [f"{best} {claim}. It {', but '.join(clauses)}."] if others else []


def describe_failures(failures: Mapping[str, str]) -> list[str]:
    return [f"{name} failed, and is left out. {message}" for name, message in failures.items()]


def format_differences(differences: Mapping[str, PairedDifference], factor: float = 1.0) -> dict[str, str]:
    """Return each model's table cell, which is empty for the best."""
    best, *others = differences
    cells = {name: format_estimate(differences[name].estimate, factor) for name in others}
    return {best: ""} | {name: mark_significant(cell, differences[name].is_significant) for name, cell in cells.items()}


def mark_significant(text: str, is_significant: bool) -> str:
    return f"* {text}" if is_significant else text
