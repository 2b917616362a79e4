"""The results in the groups that `--segment` names."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from chainlift.reporting.formatting import TextTable, format_estimate
from chainlift.results.schema import build_frame
from chainlift.stats.effects import Effect
from chainlift.stats.estimates import Estimate


@dataclass(frozen=True)
class SegmentResult:
    column: str
    label: str
    rows: int
    effects: list[Effect]  # per customer of the group
    plan_gain: Estimate  # the group's part of the plan's total gain


def tabulate_segments(segments: Sequence[SegmentResult], stages: Sequence[str], objective: str) -> list[TextTable]:
    """Return two tables for each column: the arms' effects, with a column for each outcome, and the plan's gain."""
    tables = []
    for column in dict.fromkeys(segment.column for segment in segments):
        groups, rows = [segment for segment in segments if segment.column == column], []
        outcomes = list(dict.fromkeys(effect.outcome for effect in groups[0].effects))
        for group in groups:
            for arm in dict.fromkeys(effect.arm for effect in group.effects):
                estimates = [(effect.effect, effect.outcome in stages) for effect in group.effects if effect.arm == arm]
                cells = [format_estimate(effect, 100 if is_stage else 1, sign=True) for effect, is_stage in estimates]
                rows.append([group.label, arm, *cells])
        headers = [f"{outcome} (points)" if outcome in stages else outcome for outcome in outcomes]
        title = f"Effects per customer by {column}, each with its own 95% interval"
        tables.append(TextTable(title, [column, "Arm", *headers], rows, 2))
        gains = [[group.label, f"{group.rows:,}", format_estimate(group.plan_gain)] for group in groups]
        tables.append(TextTable(f"The gain by {column}", [column, "Rows", objective], gains))
    return tables


def build_segment_frame(segments: Sequence[SegmentResult]) -> pa.Table:
    return build_frame(
        {"column": group.column, "label": group.label, "rows": group.rows, "arm": effect.arm}
        | {"outcome": effect.outcome, "control": effect.control, "effect": effect.effect, "plan_gain": group.plan_gain}
        for group in segments
        for effect in group.effects
    )
