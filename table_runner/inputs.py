"""The two kinds of input: each makes requests from its file, and a file from their results."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from ..schemas import wire
from ..schemas.errors import FatalError
from ..store.batch_input import read_rows
from ..store.text_files import UnreadableText
from ..tables.answers import TextAnswers, VectorAnswers
from ..tables.fitting import Fitter
from ..tables.prompted import PromptedTable
from ..tables.results import Json, Outcomes, Summary, problem_of
from ..tables.table import Row, Table
from .models import generates
from .spec import OUTPUT_FORMATS, RunSpec

# Far above what a server takes. The row then fails there, alone.
_MAX_BODY_BYTES = 64 * 1024 * 1024


class InputError(FatalError):
    """The input cannot be run. The message does not name it, since only the caller can."""


class RowRequest(NamedTuple):
    """The request for one row of the input."""

    url: str
    # None for a row that is not sent. It only keeps its place in the output.
    body: bytes | None
    # Whatever the output needs of the input. Its first item is the row's line, or its path.
    source: Any
    # Whether sending it again may give another answer.
    is_sampled: bool = False
    # The `model` that it asks for.
    model: str | None = None
    # Why a row without a body has failed. Without this, it has nothing to ask.
    problem: Json | None = None

    @property
    def key(self) -> str | None:
        """A hash of all that decides the answer, apart from the model."""
        return None if self.body is None else digest(f"{self.url} ".encode() + self.body)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class _Settings(msgspec.Struct):
    """The fields of a request's body that a run needs to know."""

    model: str | None = None
    temperature: Any = None
    seed: Any = None


class BatchInput:
    """Batch JSONL in, and its result lines out in the same order."""

    notes = ()

    def requests(self, file: IO[bytes]) -> Iterator[RowRequest]:
        for row in read_rows(file, list(map(str, wire.Route)), _MAX_BODY_BYTES):
            if isinstance(row, wire.LineError):
                hint = " For a table, give --prompt." if row.line == 1 else ""
                raise FatalError(row.message + hint)
            if row.body is None:
                raise FatalError(f"line {row.line} is above {_MAX_BODY_BYTES} bytes")
            settings = _settings_in(row.body)
            is_sampled = generates(row.url) and settings.temperature != 0 and settings.seed is None
            source = (row.line, row.custom_id, is_sampled)
            yield RowRequest(row.url, row.body, source, is_sampled, settings.model)

    def shared_fields(self, spec: RunSpec) -> Json:
        return {}

    def answer_room(self, context: int) -> int:
        return 0

    def is_failure(self, result: Json) -> bool:
        return bool(problem_of(result))

    def write(self, path: Path, outcomes: Outcomes) -> Summary:
        summary = Summary()
        with path.open("wb") as file:
            for (line, custom_id, is_sampled), result in outcomes():
                assert result is not None
                summary.add(line, result, problem_of(result), is_sampled)
                file.write(msgspec.json.encode(result | {"custom_id": custom_id}) + b"\n")
        return summary


@dataclass(slots=True)
class TableInput(PromptedTable):
    """A table whose rows are sent as a batch."""

    # The name that the service knows the model by.
    model: str | None = None

    def requests(self, source: IO[bytes] | Table) -> Iterator[RowRequest]:
        return (self.request(row, prompt) for row, prompt in self.prompts(source))

    def fitted(self, fitter: Fitter, row: Row) -> list[RowRequest]:
        """The requests that take the place of a row's. There are none if it fits."""
        return [self.request(*each) for each in self.fit(row, fitter)]

    def request(self, source: object, prompt: str | Json | None) -> RowRequest:
        """The request for a row's prompt. In place of one, a row may have a problem or nothing."""
        url, is_sampled = str(self.answers.url), bool(self.settings.get("temperature"))
        if not isinstance(prompt, str):
            return RowRequest(url, None, source, model=self.model, problem=prompt)
        body = msgspec.json.encode(self.answers.request_body(prompt, self.settings))
        return RowRequest(url, body, source, is_sampled, self.model)

    def shared_fields(self, spec: RunSpec) -> Json:
        """The fields that each body gets as it is sent. `spec` has the model's defaults.

        They are in no key: a model's name does not decide an answer, and its defaults go with it.
        """
        self.max_tokens = spec.max_tokens or 0
        fields = {"model": self.model, "max_tokens": spec.max_tokens}
        return {name: each for name, each in fields.items() if each and name not in self.settings}


Input = BatchInput | TableInput
# A file, or a table that is already open, such as a folder's.
Source = Path | Table


def input_of(spec: RunSpec, source: Source) -> Input:
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    if spec.prompt is None:
        if isinstance(source, Table) or suffix in OUTPUT_FORMATS[:-1]:
            raise InputError("a table needs --prompt, such as 'Summarise: {text}'")
        return BatchInput()
    if spec.embed:
        answers = VectorAnswers(needs_text=spec.output_format != ".parquet")
        # Earlier releases left all cutting to the service, and their answers are kept under this.
        settings: Json = {"truncate_prompt_tokens": -1} if spec.long == "truncate" else {}
    else:
        answers = TextAnswers(spec.system, spec.schema)
        settings = {"max_tokens": spec.max_tokens} if spec.max_tokens else {}
        settings["temperature"] = float(spec.temperature) if spec.temperature else 0
    return TableInput(
        template=spec.template(),
        source_suffix=suffix,
        target_suffix=spec.output_format,
        sheet=spec.sheet,
        header_line=spec.header_line,
        answers=answers,
        settings=settings,
        long=spec.long,
        keep=[spec.group_by] if spec.group_by else [],
        model=spec.model,
    )


def read_requests(given: Input, source: Source, limit: int | None) -> Iterator[RowRequest]:
    """Each row's request. Raises `InputError` at the first fault, or if there are no rows."""
    request = None
    try:
        with _opened(source) as opened:
            for request in islice(given.requests(opened), limit):
                yield request
    except (FatalError, UnreadableText) as error:
        raise InputError(str(error)) from None
    if request is None:
        raise InputError("it has no rows")


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    if isinstance(source, Table):
        yield source
        return
    with source.open("rb") as file:
        if not file.seekable():
            raise FatalError("it is a pipe, and must be a file that can be read again")
        yield file


def with_fields(body: bytes, fields: Json) -> bytes:
    return body[:-1] + b"," + msgspec.json.encode(fields)[1:] if fields else body


def unsent_result(problem: Json) -> Json:
    """The result line of a row that fails without reaching the service."""
    return {"response": None, "error": problem}


def _settings_in(body: bytes) -> _Settings:
    try:
        return msgspec.json.decode(body, type=_Settings)
    except (msgspec.DecodeError, RecursionError):
        # The server says what is wrong with it.
        return _Settings()
