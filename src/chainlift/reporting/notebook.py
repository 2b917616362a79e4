"""Rendering blocks as an HTML fragment for a notebook, which supplies the styles."""

from collections.abc import Iterable
from html import escape

from chainlift.quoting import escape_controls
from chainlift.reporting.formatting import Block, TextTable

_DISABLE_MATHJAX = "tex2jax_ignore mathjax_ignore"  # or "$5 off $20" would be typeset as a formula


def render_fragment(blocks: Iterable[Block]) -> str:
    tags = [f"<p>{_escape(block)}</p>" if isinstance(block, str) else _render_table(block) for block in blocks if block]
    return f'<div class="{_DISABLE_MATHJAX}">{"".join(tags)}</div>'


def _render_table(table: TextTable) -> str:
    def render_row(values: list[str], tag: str) -> str:
        cells = (
            f'<{tag} style="text-align: {"left" if index < table.label_count else "right"}">{_escape(value)}</{tag}>'
            for index, value in enumerate(values)
        )
        return f"<tr>{''.join(cells)}</tr>"

    head, body = render_row(table.header, "th"), "".join(render_row(row, "td") for row in table.rows)
    return f"<p><b>{_escape(table.title)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>" * bool(body)


def _escape(text: str) -> str:
    return escape(escape_controls(text))
