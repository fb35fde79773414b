"""Reads and writes Excel workbooks."""

import datetime
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import openpyxl
from defusedxml.ElementTree import iterparse
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHARED_STRINGS

from ...schemas.errors import FatalError, first_line
from ...store.text_files import mend_text
from ..table import EMPTY, Cell, NumberedRow, Table
from .headers import Header, HeaderSearch
from .number_formats import shown

MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL_CHARS = 32_767

# What XML cannot hold, and an underscore that Excel would read as the start of an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

# The built-in formats that openpyxl does not have right. Excel shows 14, 22 and East Asia's as the
# computer's region writes dates. That is unknown here, and ISO 8601 cannot be misread.
_BUILT_IN = {
    **dict.fromkeys((14, *range(27, 32), 36, *range(50, 55), 57, 58), "yyyy-mm-dd"),
    **dict.fromkeys((32, 33), "h:mm:ss"),
    22: "yyyy-mm-dd hh:mm",
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}


class _Reader(ExcelReader):
    """Reads a workbook's values as they are stored. It relies on openpyxl's internals."""

    def read_strings(self) -> None:
        # openpyxl undoes one kind of escape here, after which the others cannot be told from text.
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, element in iterparse(source):
                    if element.tag.endswith("}si"):
                        text: Any = Text.from_tree(element)
                        self.shared_strings.append(text.content)
                        element.clear()

    def read(self) -> None:
        super().read()
        # Otherwise a number that is too large for a date would be replaced by #VALUE!.
        book: Any = self.wb
        book._date_formats = set()


def read_workbook(file: IO[bytes], search: HeaderSearch, sheet: str | None) -> Table:
    """Reads the sheet that is named, or else the one that has the prompt's columns."""
    reader, formulas = _open(file)
    values = reader.wb
    if not values.worksheets:
        raise FatalError("it has no sheet that can be read; save it as plain .xlsx, not as Strict")
    names = [each.title for each in values.worksheets if sheet in (None, each.title)]
    if not names:
        raise FatalError(f"--sheet {sheet}: the sheets are {', '.join(values.sheetnames)}")
    headers = {name: search.best(_rows(values[name], None)) for name in names}
    template = search.template
    fitting = [name for name in names if template and not template.missing(headers[name].names)]
    if len(fitting) > 1:
        raise FatalError(f"the sheets {' and '.join(fitting)} have those columns; give --sheet")
    name = max(names, key=lambda each: (headers[each].matches, len(headers[each].names)))
    rows, header = _rows(values[name], formulas[name]), headers[name]
    table = search.table(_unmerged(rows, _merged_ranges(reader, name), header), header)
    return replace(table, sheet=name)


def sheet_names(file: IO[bytes]) -> list[str]:
    """The names of a workbook's worksheets, in order."""
    return [each.title for each in _open(file)[1].worksheets]


def _open(file: IO[bytes]) -> tuple[_Reader, Any]:
    """A reader of the workbook's values, and the workbook with its formulas."""
    # It warns of each feature that it skips, none of which is a cell's value.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        reader = _Reader(file, read_only=True, data_only=True)
        reader.read()
        return reader, openpyxl.load_workbook(file, read_only=True)
    except Exception as error:  # a damaged archive fails in many ways
        raise FatalError(f"it is not a workbook that can be read ({first_line(error)})") from None


def _unmerged(
    rows: Iterator[NumberedRow], starting: dict[int, list[CellRange]], header: Header
) -> Iterator[NumberedRow]:
    """Gives a merged cell's value to all that it spans. A workbook keeps it only in the first."""
    width, open_ranges = len(header.names), list[tuple[CellRange, Cell]]()
    for line, cells in rows:
        cells += [EMPTY] * (width - len(cells))
        # What is merged in the header, or above it, is no value.
        if line > header.line:
            inside = (each for each in starting.pop(line, ()) if each.min_col <= width)
            open_ranges += ((each, cells[each.min_col - 1]) for each in inside)
        open_ranges = [each for each in open_ranges if each[0].max_row >= line]
        for merged, cell in open_ranges:
            for at in range(merged.min_col - 1, min(merged.max_col, width)):
                cells[at] = cell
        yield line, cells


def _merged_ranges(reader: ExcelReader, name: str) -> dict[int, list[CellRange]]:
    """A sheet's merged cells by their first row, which openpyxl skips when it streams a sheet."""
    ranges: dict[int, list[CellRange]] = {}
    try:
        paths = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        with reader.archive.open(paths[name]) as source:
            for _, element in iterparse(source):
                if element.tag.endswith("}mergeCell"):
                    merged = CellRange(element.get("ref"))
                    ranges.setdefault(merged.min_row, []).append(merged)
                element.clear()
    except Exception as error:  # as above
        raise FatalError(f"the workbook is damaged ({first_line(error)})") from None
    return ranges


def _rows(sheet: Any, formulas: Any) -> Iterator[NumberedRow]:
    # Some programs state a wrong size, which would cut rows off.
    for each in filter(None, (sheet, formulas)):
        each.reset_dimensions()
    written = formulas.iter_rows() if formulas else iter(())
    try:
        for line, cells in enumerate(sheet.iter_rows(), 1):
            for stored, source in zip(cells, next(written, ()), strict=False):
                if source.data_type == "f" and stored.value is None and stored.data_type == "n":
                    raise FatalError(
                        f"the formula in {source.coordinate} has no stored result; "
                        "open the workbook in a spreadsheet program and save it"
                    )
            yield line, [_cell(each, sheet.parent.epoch) for each in cells]
    except FatalError:
        raise
    except Exception as error:  # as above
        raise FatalError(f"the workbook is damaged ({first_line(error)})") from None


def _cell(cell: Any, epoch: datetime.datetime) -> Cell:
    value = cell.value
    if value is None:
        return EMPTY
    stored: str = cell.number_format
    code = _BUILT_IN.get(cell.style_array.numFmtId, stored)
    if isinstance(value, str):
        value = mend_text(unescape(value))
        text = value if cell.data_type == "e" else shown(value, code, epoch)
        return Cell(text) if text == value else Cell(text, value, stored)
    text = shown(value, code, epoch)
    if type(value) in (int, float) and is_date_format(code):
        # A number that no calendar reaches, such as an id in a column of dates, stays a number.
        with suppress(OverflowError, ValueError):
            value = from_excel(value, epoch, is_timedelta_format(code))
    return Cell(text, value, code if stored == "General" else stored)


def fits_a_cell(cell: Cell) -> bool:
    return _fits(cell.text)


def _fits(text: str) -> bool:
    """Excel counts an emoji twice, and openpyxl each letter of an escape."""
    if len(text) * len("_x0000_") <= MAX_CELL_CHARS:
        return True
    return len(_escaped(text[: MAX_CELL_CHARS + 1]).encode("utf-16-le")) <= 2 * MAX_CELL_CHARS


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _shortened(text: str) -> str:
    """As much of a text as a cell holds, and a mark that says how long it was."""
    mark, size = f" [cut from {len(text):,} characters]", MAX_CELL_CHARS - 100
    while not _fits(text[:size] + mark):
        size -= size // 16
    return text[:size] + mark


def write_workbook(path: Path, header: list[str], rows: Iterable[list[Cell]]) -> None:
    """Writes one sheet. A text that is too long for its cell is cut, and says so."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def written(cell: Cell) -> Any:
        value = cell.value
        # A workbook keeps 15 digits of a number.
        is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)
        if value is None or not (cell.number_format or is_exact):
            value = cell.text
        if value == "":
            return None
        if isinstance(value, str):
            typed = WriteOnlyCell(sheet, _escaped(value if _fits(value) else _shortened(value)))
            # Otherwise text that begins with = would be a formula.
            typed.data_type = "s"
        else:
            typed = WriteOnlyCell(sheet, value)
        typed.number_format = cell.number_format or "General"
        return typed

    sheet.append([written(Cell(name)) for name in header])
    for cells in rows:
        sheet.append(list(map(written, cells)))
    book.save(path)
