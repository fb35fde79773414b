"""A table as it is read, whatever its format."""

import base64
import datetime
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from .template import normalized

# Of a cell in CSV or TSV, and of a line in JSON Lines.
MAX_LINE_CHARS = 16 * 1024 * 1024

_NOT_TEXT = re.compile(r"[\0-\x08\x0e-\x1f\ufffd]")


class Cell(NamedTuple):
    text: str
    # Where the text only shows a value: that value, and in a workbook the format that shows it.
    value: Any = None
    number_format: str | None = None


# No value at all, as opposed to empty text.
EMPTY = Cell("", None, "General")


def cell_of(value: Any) -> Cell:
    """The cell for a JSON value. Python writes a missing number as NaN, which is an empty cell."""
    if isinstance(value, float) and math.isinf(value):
        return Cell(str(value))
    value = _finite(value)
    if value is None or isinstance(value, str):
        return EMPTY if value is None else Cell(value)
    return Cell(json.dumps(value, ensure_ascii=False, default=str), value)


def cell_of_typed(value: Any) -> Cell:
    """The cell for a value of Parquet or of a frame, which have more types than JSON."""
    match value:
        case None | str() | int() | float() | list() | dict():
            return cell_of(value)
        case bytes():
            # Hive and Impala store text without marking it as such.
            text = value.decode(errors="replace")
            return Cell(base64.b64encode(value).decode() if _NOT_TEXT.search(text) else text)
        case datetime.datetime():
            # A workbook has no time zones.
            return (
                Cell(str(value)) if value.tzinfo else Cell(str(value), value, "yyyy-mm-dd hh:mm:ss")
            )
        case datetime.date():
            return Cell(str(value), value, "yyyy-mm-dd")
        case Decimal() if len(value.as_tuple().digits) <= 15:
            text = f"{value:f}"
            return Cell(text, value, f"0.{'0' * len(text.partition('.')[2])}".rstrip("."))
        case _:
            return Cell(str(value))


def _finite(value: Any) -> Any:
    """The value with null for each number that JSON does not have."""
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Column(NamedTuple):
    name: str
    # A JSON schema's type, or "vector". None leaves it to the cells.
    kind: str | None = None


class ColumnNames:
    """Gives out names for columns, with a number after any that is taken, as in `answer_2`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(normalized, taken))
        self._last_number = Counter[str]()

    def add(self, name: str) -> str:
        free, key = name, normalized(name)
        while normalized(free) in self._taken:
            self._last_number[key] = max(1, self._last_number[key]) + 1
            free = f"{name}_{self._last_number[key]}"
        self._taken.add(normalized(free))
        return free


def distinct(header: Sequence[str]) -> list[str]:
    """The header for a format that cannot have two columns of one name."""
    names, first = ColumnNames(header), dict[str, int]()
    return [
        name if first.setdefault(name, at) == at else names.add(name)
        for at, name in enumerate(header)
    ]


# A row, and its line in the file.
NumberedRow = tuple[int, list[Cell]]
# The rows to write, which can be read many times.
Rows = Callable[[], Iterable[list[Cell]]]


class Row(NamedTuple):
    """A row on its way from the input to the output."""

    # Its line in the file, or its document's path.
    place: int | str
    cells: list[Cell]
    # From 1, in a run that splits long rows.
    piece: int = 0
    # The column whose cell is only a piece of the input's.
    split_column: int | None = None
    is_truncated: bool = False


@dataclass(frozen=True, slots=True)
class Table:
    header: list[str]
    rows: Iterator[NumberedRow]
    # Its cells already are what a spreadsheet program would make of a CSV file.
    is_delimited: bool = False
    # The line ends in its cells are whatever the program that saved it uses.
    has_platform_line_ends: bool = False
    # What the user should know of how the file was read.
    notes: list[str] = field(default_factory=list)
    # The worksheet that it was read from.
    sheet: str | None = None
    # Its rows are documents, each with its path in the first cell.
    is_folder: bool = False
    # By line, the `code` and `message` of each row so far that could not be read.
    problems: dict[int, dict[str, str]] = field(default_factory=dict)
