"""Reads and writes CSV and TSV.

CSV always has quoting. TSV has it when a spreadsheet program saved it, and has none when a person
or a database wrote it. Read the wrong way, two stray quotes merge all the rows between them.
"""

import csv
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from ...schemas.errors import FatalError
from ...store.text_files import open_text
from ..table import MAX_LINE_CHARS, Cell, NumberedRow, Table
from .headers import Header, HeaderSearch

_SEPARATORS = ",;\t|"
# For a file of one column, whose cells may hold any of the others unquoted.
_NO_SEPARATOR = "\x1f"

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")
# A format can put any text around its number. Without these signs, that cannot call or link.
_FORMATTED_NUMBER = re.compile(r"[+-][^=@(|!]*")
_LINE_END = re.compile(r"\r\n?|\n")


class _Dialect(NamedTuple):
    separator: str
    has_quoting: bool = True
    # A space follows each separator, and is no part of the next cell.
    is_spaced: bool = False


class _MisplacedQuote(FatalError):
    def __init__(self, line: int, reason: object) -> None:
        super().__init__(f"the row at line {line} has a misplaced quote ({reason})")


class _Text:
    """A file that can be read again and again, in any dialect."""

    def __init__(self, file: IO[bytes]) -> None:
        csv.field_size_limit(MAX_LINE_CHARS)
        self._text = open_text(file, keep_line_ends=True)
        # Excel's way of stating it.
        stated = re.fullmatch(r'"?sep=(.)"?[\r\n]+', self._text.readline(), re.IGNORECASE)
        self.stated_separator = stated[1] if stated else None

    def records(self, dialect: _Dialect, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
        self._text.seek(0)
        line = first_line = max(first_line, 2 if self.stated_separator else 1)
        for _ in range(first_line - 1):
            self._text.readline()
        quoting = csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE
        reader = csv.reader(
            self._text,
            delimiter=dialect.separator,
            quoting=quoting,
            skipinitialspace=dialect.is_spaced,
            strict=True,
        )
        try:
            for texts in reader:
                yield line, texts
                line = first_line + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                reason = f"a cell on line {line} is above {MAX_LINE_CHARS} characters"
                raise FatalError(f"{reason}, or its quote is never closed") from None
            raise _MisplacedQuote(line, error) from None

    def rows(self, dialect: _Dialect, first_line: int = 1) -> Iterator[NumberedRow]:
        return ((line, list(map(Cell, each))) for line, each in self.records(dialect, first_line))

    def top(self, dialect: _Dialect) -> Iterator[NumberedRow]:
        """The rows up to the first that cannot be read."""
        with suppress(FatalError):
            yield from self.rows(dialect)


def read_delimited(file: IO[bytes], search: HeaderSearch, is_named_tsv: bool) -> Table:
    """Reads CSV or TSV, with the separator under which the prompt's columns appear."""
    text = _Text(file)
    dialects = list(map(_Dialect, text.stated_separator or _SEPARATORS))
    headers = {each: search.best(text.top(each)) for each in dialects}
    if _Dialect("\t") in headers:
        # A stray quote in or above the header hides it from a reader that expects quoting.
        header = search.best(text.top(plain := _Dialect("\t", has_quoting=False)))
        if header.matches > headers[_Dialect("\t")].matches:
            headers[plain] = header
    dialect = max(headers, key=lambda each: headers[each].rank)
    header = headers[dialect]
    if len(header.cells) == 1:
        dialect = dialect._replace(separator=_NO_SEPARATOR)
    elif all(cell.text.startswith(" ") for cell in header.cells[1:]):
        dialect = dialect._replace(is_spaced=True)
    note = None
    if header.cells and dialect.has_quoting:
        may_lack_quoting = dialect.separator == "\t" or (is_named_tsv and len(header.cells) == 1)
        dialect, note = _settle_quoting(text, dialect, header, may_lack_quoting)
    table = search.table(text.rows(dialect, header.line), header, is_delimited=True)
    table.notes.extend(filter(None, [note]))
    return table


def _settle_quoting(
    text: _Text, quoted: _Dialect, header: Header, may_lack_quoting: bool
) -> tuple[_Dialect, str | None]:
    """The dialect to read with, and a note if the file could be read another way."""
    size, plain = len(header.names), quoted._replace(has_quoting=False)

    def lines() -> Iterator[list[str]]:
        return (texts for _, texts in text.records(plain, header.line) if "".join(texts).strip())

    def could_be_plain() -> bool:
        fits = (len(texts) >= size and not "".join(texts[size:]).strip() for texts in lines())
        return may_lack_quoting and all(fits)

    doubt, has_quotes, needs_quoting = None, False, False
    try:
        for line, texts in text.records(quoted, header.line):
            joined = quoted.separator.join(texts)
            has_quotes |= '"' in joined
            if _could_be_whole_lines(joined, len(texts), quoted.separator, size):
                doubt = doubt or line
            else:
                needs_quoting |= "\n" in joined
    except _MisplacedQuote:
        if could_be_plain():
            return plain, None
        raise
    if doubt is None:
        # A program that quotes cells leaves no quote bare, as in 12".
        is_bare = ('"' in each and each[0] != '"' for texts in lines() for each in texts)
        is_plain = has_quotes and not needs_quoting and could_be_plain() and any(is_bare)
        return plain if is_plain else quoted, None
    if quoted.separator != "\t" or needs_quoting:
        return quoted, f"a quote on line {doubt} joins several lines into one row"
    if not could_be_plain():
        raise _MisplacedQuote(doubt, "it takes in tabs; if that is meant, save the file as CSV")
    return plain, f"quotes are read as text, because the one on line {doubt} would join cells"


def _could_be_whole_lines(row: str, cells: int, separator: str, size: int) -> bool:
    """Whether a row's quotes may be text, which has swallowed the separators of other cells."""
    first, *others = _LINE_END.split(row)
    if separator == "\t":
        # People hardly ever put a tab in a cell.
        return row.count("\t") >= max(cells, 1) and (bool(others) or cells < size)
    return bool(others) and all(each.count(separator) + 1 == size for each in (first, *others))


def write_delimited(
    path: Path,
    separator: str,
    header: list[str],
    rows: Iterable[list[Cell]],
    as_typed: Container[int],
) -> None:
    """Writes CSV or TSV. What looks like a formula gets an apostrophe, unless `as_typed`."""

    def guarded(cells: Iterable[Cell]) -> Iterator[str]:
        for at, cell in enumerate(cells):
            is_live = (
                at not in as_typed and _FORMULA_START.match(cell.text) and not _is_figure(cell)
            )
            yield f"'{cell.text}" if is_live else cell.text

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(guarded(map(Cell, header)))
        writer.writerows(map(guarded, rows))


def _is_figure(cell: Cell) -> bool:
    """Whether a cell is a number, such as -5, or a workbook's -1,250.50 €, which calls nothing."""
    if cell.number_format and not isinstance(cell.value, str):
        return bool(_FORMATTED_NUMBER.fullmatch(cell.text))
    return bool(_NUMBER.fullmatch(cell.text))
