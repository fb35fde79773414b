"""Finds a table's header among its first rows, where a title and the like may stand above it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from ...schemas.errors import FatalError
from ..table import EMPTY, Cell, NumberedRow, Table
from ..template import PromptTemplate, listed

_WITHIN_ROWS = 50
# A longer cell is a text, and comparing it with the names would take seconds.
_LONGEST_NAME_CHARS = 10_000
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ -]*")


@dataclass(frozen=True, slots=True)
class Header:
    """A row that may be the header, with the rows around it."""

    line: int
    cells: list[Cell]
    # How many of the prompt's columns it names.
    matches: int
    above: Sequence[NumberedRow] = ()
    below: Sequence[NumberedRow] = ()
    # The user has named its line.
    is_given: bool = False

    @property
    def names(self) -> list[str]:
        return [cell.text.strip() for cell in self.cells[: width(self.cells)]]

    @property
    def rank(self) -> tuple[int, bool, int, int]:
        """A sort key for the ways to split a file into cells. The greatest is the best."""
        size = width(self.cells)
        as_long = [len(cells) >= size for _, cells in self.below if width(cells)]
        return self.matches, size > 1 and 2 * sum(as_long) >= len(as_long), -self.line, size

    def is_title_of(self, later: "Header") -> bool:
        """Whether a later row, and most rows under it, are too wide for this to be their header."""
        size = width(self.cells)
        wider = [
            width(cells) > size or len(cells) > len(self.cells)
            for _, cells in later.below
            if width(cells)
        ]
        return width(later.cells) > size and 2 * sum(wider) >= max(1, len(wider))


@dataclass(frozen=True, slots=True)
class HeaderSearch:
    # Without one, the header is the first row that is no title.
    template: PromptTemplate | None
    # From --header-line.
    line: int | None = None

    def best(self, rows: Iterator[NumberedRow]) -> Header:
        """The first row that names the most of the prompt's columns, unless it is a title."""
        top: list[NumberedRow] = []
        for row in rows:
            top.append(row)
            if len(top) >= _WITHIN_ROWS + (self.line or 0):
                break
        guesses = [
            Header(line, cells, self._matches(cells), top[:at], top[at + 1 :], bool(self.line))
            for at, (line, cells) in enumerate(top)
            if width(cells) and self.line in (None, line)
        ]
        most = max((each.matches for each in guesses), default=0)
        best = None
        for guess in guesses:
            if guess.matches == most and (best is None or best.is_title_of(guess)):
                best = guess
        return best or Header(0, [], -1, is_given=bool(self.line))

    def table(
        self, rows: Iterator[NumberedRow], header: Header, is_delimited: bool = False
    ) -> Table:
        """The table of those `rows` that are below the header."""
        if not (names := header.names):
            raise FatalError(
                f"no row starts on line {self.line}" if self.line else "the file is empty"
            )
        if self.template and header.matches == len(self.template.names) and not header.is_given:
            _require_no_table_above(header)

        def below() -> Iterator[NumberedRow]:
            for line, cells in dropwhile(lambda row: row[0] <= header.line, rows):
                if width(cells) > len(names):
                    raise FatalError(
                        f"line {line} has more cells than the header's {len(names)} names; name "
                        "every column, and put quotes around a cell that holds the separator"
                    )
                if any(cell.text.strip() or cell.value is not None for cell in cells):
                    yield line, (cells + [EMPTY] * len(names))[: len(names)]

        notes = []
        if not header.is_given and (left_out := sum(bool(width(c)) for _, c in header.above)):
            above = "1 row above it is" if left_out == 1 else f"{left_out} rows above it are"
            notes.append(f"line {header.line} is the header; {above} left out")
        return Table(names, below(), is_delimited, has_platform_line_ends=True, notes=notes)

    def _matches(self, cells: list[Cell]) -> int:
        if self.template is None:
            return 0
        names = [cell.text for cell in cells if len(cell.text) <= _LONGEST_NAME_CHARS]
        return len(self.template.names) - len(self.template.missing(names))


def width(cells: Sequence[Cell]) -> int:
    """The number of cells, up to the last that is not blank."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].text.strip()), 0)


def _require_no_table_above(header: Header) -> None:
    """Refuses a row of data that happens to hold the names which the real header lacks."""
    names = header.names
    full = list(takewhile(lambda row: width(row[1]) >= len(names), reversed(header.above)))
    if len(names) == 1 or not full:
        return
    others = {each for _, cells in (*full, *header.below) for each in enumerate(cells)}
    is_like_data = any(
        _NUMBER_OR_DATE.fullmatch(name) or (name and (at, header.cells[at]) in others)
        for at, name in enumerate(names)
    )
    if is_like_data or len(full) > 1:
        line, cells = full[-1]
        raise FatalError(
            f"the prompt's columns are on line {header.line}, but the table seems to start on line "
            f"{line}, with {listed([cell.text for cell in cells])}; use those names, or give "
            f"--header-line {header.line}"
        )
