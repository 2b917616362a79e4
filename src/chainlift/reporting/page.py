"""Rendering a template as one HTML page that embeds its styles and charts, runs no script and fetches nothing."""

import itertools
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from chainlift.quoting import escape_controls
from chainlift.reporting.charts import Chart
from chainlift.reporting.formatting import format_estimate, format_number, join_words
from chainlift.reporting.static_charts import render_svg


def render_page(package: str, template: str, **context: object) -> str:
    """Render a file in the templates directory of `package`. It may use layout.html, macros.html and `embed_svg`."""
    chart_numbers = itertools.count()

    def embed_svg(chart: Chart) -> Markup:
        return Markup(render_svg(chart, f"chart {next(chart_numbers)}"))

    formatters = {"format_estimate": format_estimate, "format_number": format_number, "join_words": join_words}
    return _create_environment(package).get_template(template).render(embed_svg=embed_svg, **formatters, **context)


@cache
def _create_environment(package: str) -> Environment:
    return Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("chainlift.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_output,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _escape_output(value: object) -> object:
    return escape_controls(value) if isinstance(value, str) and not isinstance(value, Markup) else value
