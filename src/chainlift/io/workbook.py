"""Reading Excel workbooks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum
from xlsxwriter.utility import xl_rowcol_to_cell

from chainlift.config.options import ParseOptions
from chainlift.errors import DataError, warn_about_data
from chainlift.io.frames import convert_column, format_scalar
from chainlift.io.table_detection import HEAD_ROWS, clean_batches, find_header, is_totals_label
from chainlift.io.xlsx_metadata import SheetScan, scan_sheet

MAX_CELLS = 25_000_000  # of a sheet, which is loaded whole


def read_workbook(path: Path, options: ParseOptions) -> pa.Table:
    """Read the largest visible sheet."""
    is_xls = path.suffix.lower() == ".xls"
    with CalamineWorkbook.from_path(path) as workbook, ThreadPoolExecutor(1) as pool:
        visible_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        scans = {} if is_xls else {name: pool.submit(scan_sheet, path, name) for name in visible_names}
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=is_xls) for name in visible_names]
        if not (sheets := [sheet for sheet in sheets if sheet.height]):
            raise DataError("It is empty.")
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
        if len(sheets) > 1:
            warn_about_data(f"{path.name} has {len(sheets)} sheets; only the largest, {sheet.name!r}, was read.")
        if sheet.height * sheet.width > MAX_CELLS:
            raise DataError(
                f"Sheet {sheet.name!r} spans {sheet.height:,} rows and {sheet.width:,} columns, and the limit is "
                f"{MAX_CELLS:,} cells. Clear any stray cells far from the table, or save it as CSV."
            )
        rows = sheet.to_python(empty_as_none=True)
        scan = SheetScan(sheet.merged_cell_ranges, []) if is_xls else scans[sheet.name].result()
    header_index = find_header([[format_scalar(value) or "" for value in row] for row in rows[:HEAD_ROWS]])
    _check_formulas(scan, sheet, rows, header_index)
    grid = np.array(rows, dtype=object)
    grid[grid == ""] = None
    _fill_merged_cells(grid, scan, sheet, header_index)
    header = [format_scalar(value) or "" for value in grid[header_index]]
    return next(clean_batches(header, [list(map(_convert_column, grid[header_index + 1 :].T))], path, options))


def _fill_merged_cells(grid: np.ndarray, scan: SheetScan, sheet: CalamineSheet, header_index: int) -> None:
    """Copy the value of each merged range, which is stored in its first cell, to the header or data cells it covers."""
    ranges = np.array(scan.merged_ranges, dtype=np.int64).reshape(-1, 2, 2) - (sheet.start or (0, 0))
    for (top, left), (bottom, right) in sorted(ranges.tolist()):
        if not (0 <= top < grid.shape[0] and 0 <= left < grid.shape[1]):
            continue
        if top <= header_index <= bottom:
            grid[header_index, left] = grid[top, left]
        elif top > header_index:
            # A range may also cover unnamed columns, which only make its first column wider.
            covered = range(left + 1, min(right + 1, grid.shape[1]))
            columns = [left, *(index for index in covered if grid[header_index, index] is not None)]
            grid[top : bottom + 1, columns] = grid[top, left]


def _check_formulas(scan: SheetScan, sheet: CalamineSheet, rows: list[list[Any]], header_index: int) -> None:
    """Raise DataError if the header or the data has formulas without values. Titles and a totals row may."""
    top, left = sheet.start or (0, 0)
    last_label = next((cell for cell in rows[-1] if cell), "")
    totals_index = top + len(rows) - 1 if is_totals_label(last_label) else None
    if cells := [cell for cell in scan.uncalculated_formulas if top + header_index <= cell[0] != totals_index]:
        names = dict(enumerate(rows[header_index], left))
        columns = [repr(name) for index in sorted({column for _, column in cells}) if (name := names.get(index))]
        raise DataError(
            f"Sheet {sheet.name!r} has formulas without a stored value in {len(cells):,} of its cells, from "
            f"{xl_rowcol_to_cell(*cells[0])} on{' (' + ', '.join(columns[:12]) + ')' if columns else ''}. "
            "Open and save the file in Excel or LibreOffice to calculate them, or replace them by values."
        )


def _convert_column(values: np.ndarray) -> pa.Array:
    # Arrow would cut a time off a timestamp that follows a date, and count True as 1 among numbers.
    if len(set(map(type, values)) - {type(None)}) > 1:
        return pa.array(map(format_scalar, values), pa.string())
    return convert_column(values)
