"""Combines the rows' answers into one for each group, in rounds if they do not fit at once.

The first round runs the reduce prompt on chunks of the answers, and each later one on chunks of
what the last gave. An answer may take at most a third of the room, so later chunks hold two or
more, and the rounds come to an end.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ..schemas.errors import FatalError
from ..tables.answers import TextAnswers
from ..tables.fitting import Fitter
from ..tables.results import Json, finish_reason_of, problem_of, reply_of
from ..tables.table import Cell, Column, ColumnNames, cell_of
from ..tables.template import PromptTemplate, normalized
from ..tables.writing import write_table
from .chunks import Item, chunks
from .inputs import RowRequest, TableInput
from .spec import ANSWERS, TEXT_FORMATS, RunSpec, default_max_tokens
from .tokens import ContextWindow

# With less than this for an answer, nothing useful comes of a round.
_LEAST_ANSWER_TOKENS = 16
# A text with more characters for each token of room is taken not to fit, without a count.
_MOST_CHARS_PER_TOKEN = 8
_PLAIN = TextAnswers()
_NO_ANSWERS = {"code": "no_answers", "message": "None of its rows has an answer."}
_NAME_TOO_LONG = {"code": "too_long", "message": "Its name leaves no room for its answers."}


@dataclass(slots=True)
class Group:
    """The rows that share a value in the `group_by` column, and what has become of them."""

    name: str
    # How many rows have an answer, and how many have none.
    rows: int = 0
    left_out: int = 0
    # What is still to be combined.
    items: list[Item] = field(default_factory=list)
    answer: str | None = None
    problem: Json | None = None
    # Whether its answer, or one on the way to it, ran into the token limit.
    is_cut_short: bool = False


class Reduction:
    """The reduce of one run. Building it raises `FatalError` if the context is too short for it.

    Call `collect`, and then `plan` and `take` in turn until it `is_done`.
    """

    def __init__(self, spec: RunSpec, window: ContextWindow, thinks: bool | None) -> None:
        self.groups: list[Group] = []
        # The rows without an answer, in a group or not.
        self.left_out = 0
        self.rounds = 0
        self._spec, self._window, self._template = spec, window, spec.reduce_template()
        self._room = window.size - window.count(self._prompt("", []))
        self.max_tokens = spec.reduce_max_tokens or min(default_max_tokens(thinks), self._room // 4)
        if self._room // 4 < _LEAST_ANSWER_TOKENS:
            raise FatalError(f"--reduce leaves no room for answers in a context of {window.size}")
        if self.max_tokens > self._room // 3:
            raise FatalError(
                f"--reduce-max-tokens can be at most {self._room // 3} for this prompt and model, "
                "since the context must hold two such answers and the one that combines them"
            )
        # This round's chunks. One that is an item goes on to the next round as it is.
        self._plan: list[tuple[Group, Sequence[Item] | Item]] = []
        self.is_last_round = False

    @property
    def is_done(self) -> bool:
        return not any(each.items for each in self.groups)

    @property
    def failed(self) -> list[Group]:
        return [each for each in self.groups if each.problem]

    def collect(self, table: TableInput, outcomes: Iterable[tuple[Any, Json | None]]) -> None:
        """Sorts the rows' answers into groups, which keep the order of their first rows."""
        group_by = self._spec.group_by
        name_of = table.column(group_by) if group_by else lambda *_: ""
        groups = {} if group_by else {"": Group("")}
        for row, result in outcomes:
            name = name_of(row, result).strip()
            if result is None or table.is_failure(result):
                self.left_out += 1
                # A new column has no value without an answer.
                if name or not group_by:
                    groups.setdefault(name, Group(name)).left_out += 1
                continue
            group = groups.get(name) or groups.setdefault(name, Group(name))
            group.rows += 1
            group.items.append(Item(result["custom_id"], self._text_of(result, name)))
        self.groups = list(groups.values())
        needed = self.max_tokens + max(self.max_tokens, _LEAST_ANSWER_TOKENS)
        for group in self.groups:
            if not group.items:
                group.problem = _NO_ANSWERS
            elif not self._window.fits(self._prompt(group.name, []), needed):
                group.items, group.problem = [], _NAME_TOO_LONG

    def plan(self) -> Iterator[RowRequest]:
        """The requests of the next round."""
        self.rounds += 1
        self._plan, self.is_last_round = [], True
        temperature = float(self._spec.temperature or 0)
        settings = {"max_tokens": self.max_tokens, "temperature": temperature}
        for group in (each for each in self.groups if each.items):
            found = list(self._chunks(group))
            self.is_last_round &= len(found) == 1
            for chunk in found:
                if self.rounds > 1 and len(chunk) == 1:
                    self._plan.append((group, chunk[0]))
                    continue
                self._plan.append((group, chunk))
                message = {"role": "user", "content": self._prompt(group.name, chunk)}
                body = msgspec.json.encode({"messages": [message], **settings})
                yield RowRequest(str(_PLAIN.url), body, None, bool(temperature), self._spec.model)

    def take(self, outcomes: Iterable[tuple[Any, Json | None]]) -> None:
        """Takes the results of the planned requests, in their order."""
        results = (result for _, result in outcomes if result)
        for group in self.groups:
            group.items = []
        for group, chunk in self._plan:
            if isinstance(chunk, Item):
                group.items.append(chunk)
            elif problem := problem_of(result := next(results)):
                group.problem = group.problem or problem
            else:
                group.is_cut_short |= finish_reason_of(result) == "length"
                text = reply_of(result)["choices"][0]["message"]["content"].strip()
                # A chunk begins at a cut, so its rank keeps the next round's cuts in place too.
                group.items.append(Item(chunk[0].rank, text))
        for group in self.groups:
            if group.problem:
                group.items = []
            elif len(group.items) == 1:
                group.answer = group.items.pop().text

    def write(self, path: Path, output_format: str) -> None:
        if output_format in TEXT_FORMATS:
            path.write_text("\n".join(map(self._section, self.groups)), "utf-8")
            return
        values: dict[Column, Callable[[Group], object]] = {
            Column("answer", "string"): lambda group: group.answer,
            Column("rows", "integer"): lambda group: group.rows,
        }
        notes: dict[Column, Callable[[Group], object]] = {
            Column("left_out", "integer"): lambda group: group.left_out,
            Column("error", "string"): lambda group: group.problem and group.problem["message"],
            Column("finish_reason", "string"): lambda g: "length" if g.is_cut_short else None,
        }
        values |= {column: of for column, of in notes.items() if any(map(of, self.groups))}
        first = [Column(self._spec.group_by, "string")] if self._spec.group_by else []
        names = ColumnNames(each.name for each in first)
        columns = [*first, *(each._replace(name=names.add(each.name)) for each in values)]

        def rows() -> Iterator[list[Cell]]:
            for group in self.groups:
                yield [
                    *(Cell(group.name) for _ in first),
                    *(cell_of(f(group)) for f in values.values()),
                ]

        write_table(path, output_format, columns, rows)

    def _section(self, group: Group) -> str:
        text = f"No answer. {group.problem['message']}" if group.problem else group.answer
        title = " ".join(group.name.split()) or "(empty)"
        return f"## {title}\n\n{text}\n" if self._spec.group_by else f"{text}\n"

    def _text_of(self, result: Json, group_name: str) -> str:
        """A row's answer. Of a schema's fields, the one that names the group says nothing new."""
        text = _PLAIN.cells(reply_of(result))[0].text.strip()
        if self._spec.schema is None or not isinstance(fields := json.loads(text), dict):
            return text
        group_by = normalized(self._spec.group_by or "")
        others = {
            name: value
            for name, value in fields.items()
            if (normalized(name), cell_of(value).text.strip()) != (group_by, group_name)
        }
        only = next(iter(others.values())) if len(others) == 1 else None
        return only if isinstance(only, str) else cell_of(others or fields).text

    def _chunks(self, group: Group) -> Iterator[Sequence[Item]]:
        """Chunks that fit. No row's answer is shortened: one that is too long goes in pieces."""
        fits = partial(self._fits, group.name)
        least = 1 if self.rounds == 1 else 2
        for chunk in chunks(group.items, fits, least, margin_chars=self._room - self.max_tokens):
            if len(chunk) > least or fits(chunk):
                yield chunk
            elif self.rounds == 1:
                yield from ([each] for each in self._pieces(group.name, chunk[0]))
            else:
                # A text may have more tokens than the model wrote it with.
                group.is_cut_short = True
                while not fits(chunk):
                    chunk = [Item(rank, text[: len(text) * 3 // 4]) for rank, text in chunk]
                yield chunk

    def _pieces(self, group_name: str, item: Item) -> Iterator[Item]:
        def count(text: str) -> int:
            return self._window.count(self._prompt(group_name, [item._replace(text=text)]))

        fitter = Fitter(PromptTemplate("{text}"), count, self._window.size - self.max_tokens)
        return (item._replace(text=each) for each in fitter.split({"text": item.text})[1])

    def _fits(self, group_name: str, items: Sequence[Item]) -> bool:
        if sum(len(each.text) for each in items) > _MOST_CHARS_PER_TOKEN * self._room:
            return False
        return self._window.fits(self._prompt(group_name, items), self.max_tokens)

    def _prompt(self, group_name: str, items: Sequence[Item]) -> str:
        listed = "\n".join("- " + each.text.replace("\n", "\n  ") for each in items)
        names = self._template.names
        return self._template.fill(
            {n: listed if normalized(n) == ANSWERS else group_name for n in names}
        )
