"""Encoding the treatment column as arms: control first, then the others in sorted order."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from chainlift.config.options import Roles
from chainlift.data.bins import format_bin_labels
from chainlift.data.checks import format_list, read_finite_numbers, validate_rows
from chainlift.errors import DataError
from chainlift.io.strings import find_matching_labels, normalize_label
from chainlift.io.table import Table

MAX_ARMS = 100
SINGLE_ARM = "all"  # the arm of every row where there is no treatment

_DECIMAL = re.compile(r"(-?[0-9]+)\.([0-9]+)")
# A spelling with fewer rows than both of these, the second among the rows of its number, is a typo.
_MIN_SPELLING_ROWS, _MIN_SPELLING_FRACTION = 10, 0.05


def read_arms(table: Table, roles: Roles, known_arms: Sequence[str] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's arm index, and the arm labels. The table must have exactly any `known_arms`."""
    if roles.treatment is None:
        if roles.control is not None:
            raise DataError(f"--control is {roles.control!r}, but no treatment column is named. Pass --treatment.")
        return np.zeros(len(table), dtype=np.int64), (SINGLE_ARM,)
    column = roles.treatment
    codes, labels = (
        _read_bands(table, column, roles.band_edges) if roles.bands else _read_sorted_labels(table, column, known_arms)
    )
    arms = tuple(known_arms) or _move_control_first(labels, roles)
    arm = match_arms(table, column, codes, labels, arms)
    counts = np.bincount(arm, minlength=len(arms))
    if not counts.all():
        raise DataError(
            f"Every arm needs rows, but column {column!r} has 0 rows of {arms[counts.argmin()]!r}. "
            f"Use an experiment that holds all of {format_list(arms)}."
        )
    return arm, arms


def match_arms(table: Table, column: str, codes: np.ndarray, labels: Sequence[str], arms: Sequence[str]) -> np.ndarray:
    """Convert a column's label codes to indexes into `arms`."""
    matches = [find_matching_labels(label, arms) for label in labels]
    indexes = [match[0] if len(match) == 1 else -1 for match in matches]
    # Where 1.1 and 1.10 are two labels and only one is an arm, the other must not join it.
    exact = {index: label for index, label in zip(indexes, labels, strict=True) if index >= 0 and arms[index] == label}
    indexes = [index if exact.get(index, label) == label else -1 for index, label in zip(indexes, labels, strict=True)]
    arm = np.array([*indexes, -1])[codes]
    rule = f"must hold one of the arms {format_list(arms)}"
    validate_rows(table, column, arm < 0, rule, "Relabel or remove those rows.")
    return arm


def read_arm_labels(table: Table, column: str, known_arms: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Return `table.get_labels(column)`, except that version numbers such as 1.1 and 1.10 keep their trailing zeros.

    A spelling among `known_arms` stays apart however few rows have it.
    """
    codes, labels = table.get_labels(column)
    if len(labels) > MAX_ARMS or not any(map(_DECIMAL.fullmatch, labels)):
        return codes, labels
    spelling_codes, spellings = table.get_raw_labels(column)
    label_codes, row_counts = _tabulate_spellings(spelling_codes, codes, len(spellings))
    raw_labels, counts_by_label = {}, defaultdict[int, Counter[str]](Counter)
    for index in np.flatnonzero(label_codes >= 0).tolist():
        code, text = int(label_codes[index]), spellings[index].strip().replace(",", ".")
        is_same_decimal = _DECIMAL.fullmatch(text) and normalize_label(text) == normalize_label(labels[code])
        raw_labels[index] = text if is_same_decimal else labels[code]
        counts_by_label[code][raw_labels[index]] += int(row_counts[index])

    def select_spelling(index: int) -> str:
        counts, text = counts_by_label[label_codes[index]], raw_labels[index]
        is_common = counts[text] >= min(_MIN_SPELLING_ROWS, _MIN_SPELLING_FRACTION * counts.total())
        is_whole_number = "." not in labels[label_codes[index]]
        return text if (is_common or text in known_arms) and not is_whole_number else counts.most_common(1)[0][0]

    arm_labels = {index: select_spelling(index) for index in raw_labels}
    if not _are_version_numbers([*arm_labels.values(), *known_arms], list(raw_labels.values())):
        return codes, labels
    labels = list(dict.fromkeys(arm_labels.values()))
    label_codes[list(arm_labels)] = [labels.index(text) for text in arm_labels.values()]
    return np.append(label_codes, -1)[spelling_codes], labels


def describe_label_merges(table: Table, column: str) -> list[str]:
    """Return one sentence for each arm that `column` spells in several ways. Not for a column cut by --bands."""
    codes, labels = read_arm_labels(table, column)
    spelling_codes, spellings = table.get_raw_labels(column)
    label_codes, row_counts = _tabulate_spellings(spelling_codes, codes, len(spellings))
    messages = []
    for code in np.flatnonzero(np.bincount(label_codes + 1)[1:] > 1):
        indexes = sorted(np.flatnonzero(label_codes == code), key=lambda index: -row_counts[index])
        phrases = [f"{spellings[i]!r} ({row_counts[i]:,} row{'s' * int(row_counts[i] != 1)})" for i in indexes[:8]]
        phrases += [f"{len(indexes) - 8:,} more spellings"] * (len(indexes) > 8)
        messages.append(
            f"In column {column!r}, {', '.join(phrases[:-1])} and {phrases[-1]} were read as one arm, "
            f"{labels[code]!r}. If they are different arms, rename them."
        )
    return messages


def _tabulate_spellings(codes: np.ndarray, label_codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the label code, or -1 if no row has it, and the row count of each of `count` spelling `codes`."""
    mapping = np.full(count + 1, -1)
    mapping[codes] = label_codes
    return mapping[:-1], np.bincount(codes + 1, minlength=count + 1)[1:]


def _are_version_numbers(labels: Sequence[str], spellings: Sequence[str]) -> bool:
    """Return whether any of `labels` has a trailing zero that a fixed number of decimals does not explain."""
    if any(re.search(r"\.00+$", text) for text in spellings):
        return False
    decimals = [match.groups() for match in map(_DECIMAL.fullmatch, labels) if match]
    padded = [int(whole) for whole, fraction in decimals if fraction.endswith("0") and int(fraction)]
    return bool(padded) and (any(padded) or len({len(fraction) for _, fraction in decimals}) > 1)


def _read_sorted_labels(table: Table, column: str, known_arms: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    codes, labels = read_arm_labels(table, column, known_arms)
    validate_rows(table, column, codes < 0, "must name an arm in every row", "Label control too, or remove those rows.")
    if len(labels) > MAX_ARMS:
        raise DataError(
            f"Column {column!r} holds {len(labels):,} arms, such as {format_list(labels[:3])}, and the limit is "
            f"{MAX_ARMS}. If it is an amount, cut it into arms with --bands."
        )
    order = np.argsort(np.array(labels, object))
    with suppress(ValueError):
        order = order[np.argsort([float(labels[code]) for code in order], kind="stable")]
    return np.argsort(order)[codes], [labels[code] for code in order]


def _read_bands(table: Table, column: str, edges: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    if len(edges) >= MAX_ARMS:
        raise DataError(f"--bands has {len(edges):,} edges, and the limit is {MAX_ARMS - 1}. Use wider bands.")
    labels = format_bin_labels([f"{edge:.15g}" for edge in edges])
    codes = np.searchsorted(edges, read_finite_numbers(table, column))
    min_code = codes.min()  # the edges may include the outer bounds, so that the first and last bands are empty
    return codes - min_code, labels[min_code : codes.max() + 1]


def _move_control_first(labels: list[str], roles: Roles) -> tuple[str, ...]:
    column, control, choices = roles.treatment, roles.control, format_list(labels)
    if len(labels) < 2:
        raise DataError(
            f"An experiment needs two arms or more, but column {column!r} holds only {labels[0]!r}, and 0 rows of "
            "any other. Use data that has both control and an offer."
        )
    keys = [normalize_label(label) for label in labels]
    # Python's 0 and False are one label, and files spell it either way.
    zero_index = keys.index(min(keys)) if set(keys) in ({"0", "1"}, {"false", "true"}) else None
    if zero_index is not None and (control is None or normalize_label(control) in ("0", "false")):
        index = zero_index
    elif control is None:
        raise DataError(f"--control is required, and must be one of the arms in column {column!r}: {choices}.")
    elif len(matches := find_matching_labels(control, labels)) == 1:
        index = matches[0]
    else:
        raise DataError(f"--control is {control!r}, but column {column!r} has 0 rows of that. Use one of: {choices}.")
    return (labels[index], *labels[:index], *labels[index + 1 :])
