"""The merged ranges of an xlsx sheet, and its formulas that no spreadsheet program has calculated.

calamine reads such formulas as blanks or zeros, and parses the sheet a second time to find the ranges.
"""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol

_CHUNK_BYTES = 2**22
_FORMULA_TAG = re.compile(rb"f[ >/](?<=[<:]f.)")
_MERGED_RANGE = re.compile(rb'mergeCell [^>]*?ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
_FORMULA_CELL = re.compile(
    rb'<(?:\w+:)?c ([^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*)>\s*<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</[\w:]+>)\s*'
    rb"(?:<(?:\w+:)?v(?: [^>/]*)?>([^<]*))?"
)


type CellPosition = tuple[int, int]  # the indexes of a row and a column


class SheetScan(NamedTuple):
    merged_ranges: Sequence[tuple[CellPosition, ...]]  # the first and last position of each
    uncalculated_formulas: Sequence[CellPosition]  # sorted


def scan_sheet(path: Path, sheet_name: str) -> SheetScan:
    """Search the sheet's XML as bytes: a parser would visit every cell in Python, and take longer than reading it."""
    with zipfile.ZipFile(path) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        formulas, references, remainder = [], [], b""
        with archive.open(_find_member(archive, workbook, sheet_name)) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                rows, _, remainder = (remainder + chunk).rpartition(b"row>")
                formulas += _FORMULA_CELL.findall(rows) if _FORMULA_TAG.search(rows) else []
                references += _MERGED_RANGE.findall(rows)
    references += _MERGED_RANGE.findall(remainder)
    ranges = [tuple(map(xl_cell_to_rowcol, reference.decode().split(":"))) for reference in references]
    # XlsxWriter stores 0 for each formula, and sets this flag to have the spreadsheet program replace it.
    recalculates = any(node.get("fullCalcOnLoad") in ("1", "true") for node in workbook.iterfind("{*}calcPr"))
    return SheetScan(ranges, _find_uncalculated(formulas, placeholder=b"0" if recalculates else None))


def _find_uncalculated(formulas: list[tuple[bytes, ...]], placeholder: bytes | None) -> list[CellPosition]:
    """Return the formulas without a cached value, and those of columns in which every value is `placeholder`."""
    calculated_columns = {column for _, column, _, value in formulas if value and value != placeholder}
    return sorted(
        xl_cell_to_rowcol((column + row).decode())
        for attributes, column, row, value in formulas
        # An empty string, as from =IF(A1, "", 1), is a value.
        if (not value and b't="str"' not in attributes and b't="inlineStr"' not in attributes)
        or (value == placeholder and column not in calculated_columns)
    )


def _find_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheet = next(node for node in workbook.iterfind(".//{*}sheet") if node.get("name") == sheet_name)
    relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(node.attrib["Target"] for node in relationships if node.get("Id") == relationship_id)
    member = "xl/" + target.removeprefix("/").removeprefix("xl/")
    return next(name for name in archive.namelist() if name.replace("\\", "/").lower() == member.lower())
