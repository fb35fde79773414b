"""Reads CSV, TSV and JSON Lines as tables."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from pydantic_core import from_json

from ..batches.input import lines_of
from ..schemas.errors import FatalError
from ..store.text_files import open_text
from .table import EMPTY, HEADER_WITHIN, Cell, Numbered, Table, best_header, table_of
from .template import Template

_SEPARATORS = ",;\t|"

# For a file of one column, whose cells may hold any of the others unquoted.
_NO_SEPARATOR = "\x1f"
_MAX_CELL_CHARS = 16 * 1024 * 1024


def read_delimited(file: IO[bytes], template: Template) -> Table:
    """The separator is the one under which the prompt's columns appear."""
    csv.field_size_limit(_MAX_CELL_CHARS)
    text = open_text(file)
    # Excel's way of stating it.
    stated = re.fullmatch(r'"?sep=(.)"?\n', text.readline(), re.IGNORECASE)

    def rows(separator: str) -> Iterator[Numbered]:
        text.seek(0)
        line = 1 + bool(stated and text.readline())
        reader, before = csv.reader(text, delimiter=separator, strict=True), line
        try:
            for cells in reader:
                yield line, list(map(Cell, cells))
                line = before + reader.line_num
        except csv.Error as error:
            raise FatalError(f"the row at line {line} has a misplaced quote ({error})") from None

    def top(separator: str) -> list[Numbered]:
        found: list[Numbered] = []
        with suppress(FatalError):
            found.extend(islice(rows(separator), HEADER_WITHIN))
        return found

    headers = {s: best_header(top(s), template) for s in (stated[1] if stated else _SEPARATORS)}
    separator = max(headers, key=lambda each: headers[each][:3])
    header = headers[separator]
    if len(header.names) == 1:
        separator = _NO_SEPARATOR
    return table_of(rows(separator), header, is_delimited=True)


def read_json_lines(file: IO[bytes]) -> Table:
    """The columns are all the keys that occur, in the order in which they first do."""

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        file.seek(0)
        for number, line, _ in lines_of(file, _MAX_CELL_CHARS):
            try:
                value = from_json(line, allow_inf_nan=False)
            except (ValueError, TypeError):
                value = None
            if not isinstance(value, dict):
                raise FatalError(f"line {number} is not one whole JSON object")
            yield number, value

    names = list({name: None for _, each in objects() for name in each})
    if not names:
        raise FatalError("the file is empty")
    return Table(names, ((n, [cell_of(each.get(name)) for name in names]) for n, each in objects()))


def cell_of(value: Any) -> Cell:
    """Of a JSON value."""
    if value is None or isinstance(value, str):
        return EMPTY if value is None else Cell(value)
    return Cell(json.dumps(value, ensure_ascii=False), value)
