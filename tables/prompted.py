"""A table with a prompt: makes each row's prompt, and writes the rows back with their answers."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import IO, NamedTuple

from ..schemas.errors import FatalError
from . import Long
from .answers import TextAnswers, UnusableReply, VectorAnswers
from .fitting import Fitter, NoRoom, Values
from .formats import workbooks
from .reading import is_parquet, read_table, require_pyarrow
from .results import TOO_LONG, Json, Outcomes, Summary, finish_reason_of, problem_of, reply_of
from .table import EMPTY, Cell, Column, ColumnNames, Row, Table, cell_of
from .template import PromptTemplate, find_columns
from .writing import write_table

# A row's prompt, or why it fails without being sent. A row of empty cells has neither.
Prompt = str | Json | None

# These are added only if some row needs them.
_NOTE_COLUMNS = (
    Column("truncated", "boolean"),
    Column("error", "string"),
    Column("finish_reason", "string"),
)
_PIECE_COLUMN = Column("piece", "integer")
_NO_ROOM_FOR_PIECES = (
    "Its other cells leave no room for pieces of the longest. Use --long truncate."
)
# A report from the routes has the same words, and no such choice of its own.
_USE_LONG = "Shorten the row, or use fairlane run --long split or --long truncate."


class Answered(NamedTuple):
    """What a run adds to a table."""

    summary: Summary
    columns: list[Column]
    # Each row, with its cells for those columns. It can be read many times.
    rows: Callable[[], Iterator[tuple[Row, list[Cell]]]]
    # The input's columns in which some cell has become a piece of itself.
    split_columns: list[int]


@dataclass(slots=True)
class PromptedTable:
    """One table on its way through a model. Call `prompts`, then perhaps `fit`, then `write`."""

    template: PromptTemplate
    source_suffix: str
    target_suffix: str
    sheet: str | None
    answers: TextAnswers | VectorAnswers
    # The rest of each request's body, as far as the user has given it.
    settings: Json
    header_line: int | None = None
    long: Long = "fail"
    # The names that `column` will be asked for.
    keep: Sequence[str] = ()
    # The limit that the requests were sent with.
    max_tokens: int = 0
    # Rewords a row's error for a caller whose options are not the command's flags.
    reword: Callable[[str], str] = str
    _table: Table = field(default_factory=lambda: Table([], iter(())))
    # The place in the header of each column that the prompt names.
    _columns: dict[str, int] = field(default_factory=dict)
    # Of a Parquet file, whose columns go to a Parquet output as they are. It may change meanwhile.
    _copy: IO[bytes] | None = None
    _has_cut_cells: bool = False

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the input was read."""
        limit = f"a workbook's cell holds {workbooks.MAX_CELL_CHARS:,} characters"
        cut = f"{limit}, so the output will show only the start of a longer one"
        return self._table.notes + [cut] * self._has_cut_cells

    def prompts(self, source: IO[bytes] | Table) -> Iterator[tuple[Row, Prompt]]:
        """Each row as the other methods need it back, and its prompt."""
        if self.target_suffix == ".parquet":
            require_pyarrow()
        table = self._table = source if isinstance(source, Table) else self._read(source)
        self._columns = self.template.columns(table.header)
        width = len(table.header) + len(self.answers.columns) + len(_NOTE_COLUMNS)
        if self.target_suffix == ".xlsx" and width > workbooks.MAX_COLUMNS:
            limit = f"a workbook holds {workbooks.MAX_COLUMNS} columns"
            raise FatalError(f"{limit}, the new ones included; write .csv or .jsonl")
        needs_cells = not self._copy or self.long != "fail" or self.keep
        for count, (line, cells) in enumerate(table.rows, 1):
            if self.target_suffix == ".xlsx":
                self._check_for_workbook(count, line, cells)
            row = Row(cells[0].text if table.is_folder else line, cells if needs_cells else [])
            if self.long == "split":
                row = row._replace(piece=1)
            yield row, table.problems.get(line) or self._prompt(self._values(cells))

    def fitter(self, count: Callable[[str], int], context: int) -> Fitter:
        """What `fit` needs, once `max_tokens` is known. `count` is as `Fitter` takes it."""
        return Fitter(self.template, count, context - self.answer_room(context))

    def answer_room(self, context: int) -> int:
        """The tokens to leave for an answer. The default limit gets at most half of the context."""
        return self.settings.get("max_tokens") or min(self.max_tokens, context // 2)

    def fit(self, row: Row, fitter: Fitter) -> list[tuple[Row, Prompt]]:
        """What takes the place of a row that is too long. Nothing, if it fits."""
        values = self._values(row.cells)
        if fitter.fits(values):
            return []
        if self.long == "truncate":
            cut = fitter.truncate(values)
            return [(row._replace(is_truncated=cut != values), self.template.fill(cut))]
        try:
            name, pieces = fitter.split(values)
        except NoRoom:
            return [(row, {"code": TOO_LONG, "message": _NO_ROOM_FOR_PIECES})]
        at, rows = self._columns[name], []
        for number, piece in enumerate(pieces, 1):
            cells = [*row.cells[:at], Cell(piece), *row.cells[at + 1 :]]
            made = row._replace(cells=cells, piece=number, split_column=at)
            rows.append((made, self._prompt(values | {name: piece})))
        return rows

    def is_failure(self, result: Json) -> bool:
        return bool(self.answer(result)[1])

    def answer(self, result: Json | None) -> tuple[list[Cell], Json | None]:
        """The cells that a result adds to its row, and its problem if it has failed."""
        blank = [EMPTY] * len(self.answers.columns)
        if result is None:
            return blank, None
        if problem := problem_of(result) or self._stub_problem(result):
            return blank, self._with_advice(problem, result)
        try:
            cells = self.answers.cells(reply_of(result))
        except UnusableReply as error:
            return blank, self._with_advice(error.problem, result)
        if self.target_suffix == ".xlsx" and not all(map(workbooks.fits_a_cell, cells)):
            return blank, {"code": "too_long", "message": "The answer is too long for a workbook."}
        return cells, None

    def column(self, name: str) -> Callable[[Row, Json | None], str]:
        """How to get a row's text in a column of the input or of the answers, by one of `keep`.

        Raises `FatalError` if there is no such column.
        """
        given = self._table.header
        header = given + [column.name for column in self._new_columns(())]
        (at,) = find_columns([name], header).values()
        if at < len(given):
            return lambda row, _: row.cells[at].text
        return lambda row, result: self._new_cells(row, result, ())[at - len(given)].text

    def answered(self, outcomes: Outcomes) -> Answered:
        summary, is_sampled = Summary(), bool(self.settings.get("temperature"))
        any_cut, split_columns = False, set[int]()
        for row, result in outcomes():
            summary.add(row.place, result, self.answer(result)[1], is_sampled)
            summary.truncated += row.is_truncated
            if row.split_column is not None:
                split_columns.add(row.split_column)
                summary.split += row.piece == 1
                summary.pieces += 1
            any_cut = any_cut or bool(result and finish_reason_of(result) == "length")
        notes = list(compress(_NOTE_COLUMNS, (summary.truncated, summary.failures, any_cut)))

        def rows() -> Iterator[tuple[Row, list[Cell]]]:
            return ((row, self._new_cells(row, result, notes)) for row, result in outcomes())

        return Answered(summary, self._new_columns(notes), rows, sorted(split_columns))

    def write(self, path: Path, outcomes: Outcomes) -> Summary:
        """Writes the rows with their new columns, and counts how they fared."""
        summary, added, rows, split_columns = self.answered(outcomes)
        if self._copy:
            from .formats.parquet import extend_parquet

            extend_parquet(path, self._copy, added, rows, split_columns)
            return summary
        if self.target_suffix == ".xlsx":
            _require_rows_fit(summary.answered + summary.skipped + summary.failures.total())
        given = list(map(Column, self._table.header))

        def whole_rows() -> Iterator[list[Cell]]:
            return ([*row.cells, *new] for row, new in rows())

        # A piece may start like a formula where the whole cell did not.
        as_typed = set(range(len(given))) - set(split_columns) if self._table.is_delimited else ()
        write_table(path, self.target_suffix, given + added, whole_rows, as_typed)
        return summary

    def _read(self, file: IO[bytes]) -> Table:
        if self.target_suffix == ".parquet" and is_parquet(file, self.source_suffix):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(file, self._copy)
        how = (self.source_suffix, self.template, self.sheet, self.header_line)
        return read_table(self._copy or file, *how)

    def _check_for_workbook(self, count: int, line: int, cells: list[Cell]) -> None:
        _require_rows_fit(count)
        if all(map(workbooks.fits_a_cell, cells)):
            return
        # Whoever gives documents, or --long, expects long texts, and has them whole in the input.
        if self.long == "fail" and not self._table.is_folder:
            limit = f"the {workbooks.MAX_CELL_CHARS} characters of a workbook's"
            raise FatalError(f"a cell on line {line} is above {limit}; write .csv or .jsonl")
        self._has_cut_cells = True

    def _values(self, cells: list[Cell]) -> Values:
        values = {name: cells[at].text for name, at in self._columns.items()}
        if self._table.has_platform_line_ends:
            return {name: re.sub(r"\r\n?", "\n", text) for name, text in values.items()}
        return values

    def _prompt(self, values: Values) -> str | None:
        return self.template.fill(values) if any(map(str.strip, values.values())) else None

    def _new_columns(self, notes: Sequence[Column]) -> list[Column]:
        """Where names clash, the input's columns keep theirs, and then the schema's fields."""
        names = ColumnNames(self._table.header)

        def named(columns: Sequence[Column]) -> list[Column]:
            return [column._replace(name=names.add(column.name)) for column in columns]

        answers = named(self.answers.columns)
        return [*named([_PIECE_COLUMN] * (self.long == "split")), *answers, *named(notes)]

    def _new_cells(self, row: Row, result: Json | None, notes: Sequence[Column]) -> list[Cell]:
        answer, problem = self.answer(result)
        about = {
            "truncated": row.is_truncated,
            "error": problem and problem["message"],
            "finish_reason": result and finish_reason_of(result),
        }
        piece = [cell_of(row.piece)] if row.piece else []
        return [*piece, *answer, *(cell_of(about[column.name]) for column in notes)]

    def _stub_problem(self, result: Json) -> Json | None:
        """The problem of a text that the context cut off before it had the room that is its due.

        JSON that is cut off does not parse, and so fails anyway.
        """
        is_text = isinstance(self.answers, TextAnswers) and self.answers.schema is None
        if not is_text or finish_reason_of(result) != "length":
            return None
        usage = reply_of(result).get("usage") or {}
        used = usage.get("completion_tokens", self.max_tokens)
        if "prompt_tokens" not in usage or used >= self.answer_room(usage["prompt_tokens"] + used):
            return None
        return {"code": TOO_LONG, "message": f"The answer was cut off after {used:,} tokens."}

    def _with_advice(self, problem: Json, result: Json) -> Json:
        use_long = f" {_USE_LONG}" * (self.long == "fail")
        if finish_reason_of(result) == "length":
            used = (reply_of(result).get("usage") or {}).get("completion_tokens", self.max_tokens)
            is_full = used < self.max_tokens
            advice = f" The context is full.{use_long}" if is_full else " Raise --max-tokens."
        else:
            advice = use_long * (problem["code"] in (TOO_LONG, "body_too_large"))
        return problem | {"message": self.reword(problem["message"] + advice)}


def _require_rows_fit(count: int) -> None:
    if count > workbooks.MAX_ROWS:
        raise FatalError(f"a workbook holds {workbooks.MAX_ROWS} rows; write .csv or .jsonl")
