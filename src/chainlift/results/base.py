"""The interface that all results share: printing, data frames, charts and JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import narwhals.stable.v2 as nw
import pyarrow as pa

from chainlift.causal.findings import Finding
from chainlift.data.checks import find_label
from chainlift.errors import DataError
from chainlift.files import DerivedOutput, StrPath, check_output_paths, replace_atomically
from chainlift.reporting.charts import Chart
from chainlift.reporting.formatting import Block
from chainlift.reporting.notebook import render_fragment
from chainlift.reporting.terminal import render_text
from chainlift.results.schema import format_json, to_builtins

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUN_FILES = ("report.html", "summary.json", "model.chainlift", "plan.csv", "plan.json")
TUNE_FILES = ("summary.json", "model.chainlift")

type Frames = dict[str, pa.Table]
type ChartBuilders = dict[str, Callable[..., Chart]]


class Result(DerivedOutput, ABC):
    """Methods with a leading underscore are shared among this package and its templates, and hidden from users."""

    @abstractmethod
    def _build_blocks(self) -> list[Block]:
        """Return the sentences and tables to print."""

    @abstractmethod
    def _build_frames(self) -> Frames:
        """Return the tables of `to_frame` by name, the default first."""

    @abstractmethod
    def _get_chart_builders(self) -> ChartBuilders:
        """Return the charts of `plot` by name, the default first. Each builder takes that chart's options."""

    def __str__(self) -> str:
        return render_text(self._build_blocks())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render_fragment(self._build_blocks())

    def to_frame(self, name: str | None = None, library: Literal["pandas", "polars", "pyarrow"] = "pandas") -> Any:
        """Return a table as a data frame, as in `result.to_frame("effects", library="polars")`.

        Args:
            name: The table, by default the main one. An unknown name raises a DataError that lists the valid ones.
            library: The data frame library, which must be installed.
        """
        if library not in ("pandas", "polars", "pyarrow") or not find_spec(library):
            raise DataError(f"library is {library!r}, but must be an installed pandas or polars, or else 'pyarrow'.")
        return nw.from_arrow(_get_by_name("table", name, self._build_frames()), backend=library).to_native()

    def plot(self, name: str | None = None, **options: object) -> "Figure":
        """Return a chart as a matplotlib figure, as in `result.plot("qini", arm="coupon_b").savefig("qini.png")`.

        Args:
            name: The chart, by default the main one. An unknown name raises a DataError that lists the valid ones.
            **options: The `arm`, `outcome` or `feature`, for a chart that shows only one.
        """
        from chainlift.reporting.static_charts import render_figure  # matplotlib takes a second to import

        return render_figure(_get_by_name("chart", name, self._get_chart_builders())(**options))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values, as in `audit.to_dict()["effects"]`. What cannot be estimated is None."""
        return to_builtins(self)

    def to_json(self) -> str:
        """Return `to_dict()` as indented JSON, as in `Path("summary.json").write_text(result.to_json())`."""
        return format_json(self.to_dict())

    def _replace_files(self, *paths: StrPath) -> AbstractContextManager[list[Path]]:
        check_output_paths(paths, self.input_paths)
        return replace_atomically(*paths)


def check_no_stale_plan(directory: StrPath) -> None:
    """Raise DataError if `directory` holds plan files, which a run without a treatment would not replace."""
    for name in RUN_FILES[3:]:
        if (path := Path(directory, name)).exists():
            raise DataError(f"{path} is from another run, and would not be replaced. Remove it, or write elsewhere.")


def describe_findings(findings: Iterable[Finding]) -> list[str]:
    lines = [f"Note ({finding.kind}): {finding.message}" for finding in findings]
    return ["", *lines] if lines else []


def select_label(option: str, labels: Iterable[str], requested: object) -> str:
    """Return the label that a chart's `option` names, or the first if `requested` is None."""
    if not (unique := list(dict.fromkeys(labels))):
        raise DataError(f"This result has no {option} to draw that chart for.")
    return unique[0 if requested is None else find_label(requested, unique, f"{option}=", f"{option}s")]


def _get_by_name[T](noun: str, name: str | None, items: Mapping[str, T]) -> T:
    if name is not None and name not in items:
        raise DataError(f"This result has no {noun} {name!r}. Use one of: {', '.join(items)}.")
    return items[name or next(iter(items))]
