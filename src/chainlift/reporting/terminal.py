"""Rendering blocks as plain text. User-supplied text is never interpreted as markup or as control codes."""

import io
import re
import shutil
from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from chainlift.quoting import escape_controls
from chainlift.reporting.formatting import Block, TextTable


def render_text(blocks: Iterable[Block]) -> str:
    """Render each sentence as one unwrapped line, so that it can be searched and pasted. Omit empty tables."""
    blocks = [block for block in blocks if isinstance(block, str) or block.rows]
    texts = [escape_controls(block) if isinstance(block, str) else _render_table(block) for block in blocks]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(texts)).strip("\n")


def _render_table(table: TextTable) -> str:
    label_count, width = table.label_count, shutil.get_terminal_size((120, 24)).columns
    columns = [
        Column(escape_controls(name), justify="left" if index < label_count else "right", overflow="fold")
        for index, name in enumerate(table.header)
    ]
    rich_table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, safe_box=True)
    rows = [list(map(escape_controls, row)) for row in table.rows]
    if sum(max(map(cell_len, cells)) + 3 for cells in zip(table.header, *rows, strict=True)) - 3 > width:
        # Break the line before each interval, or wrapping would split it.
        rows = [[*row[:label_count], *(cell.replace(" (", "\n(") for cell in row[label_count:])] for row in rows]
    for row in rows:
        rich_table.add_row(*row)
    buffer = io.StringIO()
    Console(
        file=buffer, width=width, markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False
    ).print(rich_table)
    return "\n".join(["", escape_controls(table.title), *map(str.rstrip, buffer.getvalue().splitlines()), ""])
