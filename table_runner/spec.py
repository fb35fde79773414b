"""What a run asks of each row. The command, the Python client and the API all check it here."""

from typing import Any, Self, get_args

import msgspec
from msgspec.structs import replace

from ..schemas.errors import FatalError
from ..tables import Long
from ..tables.template import PromptTemplate, normalized

DEFAULT_MAX_TOKENS = 512
# For a model that may think first, since its thought counts against the limit.
DEFAULT_THINKING_TOKENS = 16_384
OUTPUT_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
# A reduce can also be written as a document.
TEXT_FORMATS = (".md", ".txt")
# What stands for the rows' answers in a reduce prompt.
ANSWERS = "answers"

_FOR_TEXT_ANSWERS = ("system", "schema", "max_tokens", "temperature", "reduce")
_FOR_TABLES = (*_FOR_TEXT_ANSWERS, "sheet", "header_line", "embed")
_COUNTS = ("max_tokens", "header_line", "limit", "reduce_max_tokens")


class SpecError(FatalError):
    """A field of a `RunSpec` is wrong. The message calls it by its flag."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"--{self.field.replace('_', '-')} {self.problem}"


class RunSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A run's prompt and settings. Building or decoding a wrong one raises `FatalError`."""

    # Without a prompt, the input and the output are the Batch API's JSON Lines.
    prompt: str | None = None
    # A file's prompt may hold JSON without doubled braces.
    prompt_is_file: bool = False
    system: str | None = None
    schema: dict[str, Any] | None = None
    embed: bool = False
    # What becomes of a row that does not fit the context. Only `Run` can do more than fail it.
    long: Long = "fail"
    max_tokens: int | None = None
    temperature: float | None = None
    # The name that the service knows the model by.
    model: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    # Only this many rows are read, as a trial.
    limit: int | None = None
    output_format: str = ".jsonl"
    # The prompt that combines the rows' answers, and the column that sorts them into groups.
    reduce: str | None = None
    group_by: str | None = None
    reduce_max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.long not in get_args(Long):
            raise SpecError("long", f"must be one of {', '.join(get_args(Long))}")
        if self.prompt is None and self.long != "fail":
            raise SpecError("long", "goes with --prompt")
        if self.prompt is None:
            self._refuse(_FOR_TABLES, "goes with --prompt")
        elif self.embed:
            self._refuse(_FOR_TEXT_ANSWERS, "does not go with --embed")
        if self.reduce is None:
            self._refuse(("group_by", "reduce_max_tokens"), "goes with --reduce")
        else:
            self.reduce_template()
        for name in _COUNTS:
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 1):
                raise SpecError(name, "must be a whole number, at least 1")
        if not 0 <= (self.temperature or 0) <= 2:
            raise SpecError("temperature", "must be from 0 to 2")
        if not isinstance(self.schema, dict | None):
            raise SpecError("schema", "is not a JSON object")
        if self.prompt is not None:
            if self.output_format not in OUTPUT_FORMATS:
                raise SpecError("output", f"must end in one of {', '.join(OUTPUT_FORMATS)}")
            self.template()
        elif self.output_format in OUTPUT_FORMATS[:-1]:
            raise SpecError("output", "is a table, which needs --prompt; or else write a .jsonl")

    def template(self) -> PromptTemplate:
        assert self.prompt is not None
        return PromptTemplate(self.prompt, self.prompt_is_file)

    def reduce_template(self) -> PromptTemplate:
        """The reduce prompt, which has `{answers}` and may name the `group_by` column."""
        try:
            template = PromptTemplate(self.reduce or "")
        except FatalError:
            template = None
        if template is None or ANSWERS not in map(normalized, template.names):
            raise SpecError("reduce", "needs {answers}, which stands for the rows' answers")
        if self.group_by is not None and normalized(self.group_by) in ("", ANSWERS):
            raise SpecError("group_by", "needs the name of a column, which is not `answers`")
        if unknown := template.missing([ANSWERS, self.group_by or ""]):
            raise SpecError(
                "reduce",
                f"names {{{unknown[0]}}}, but can name only {{answers}} and the column of "
                "--group-by; for a brace that is only text, write {{ or }}",
            )
        return template

    def for_model(self, thinks: bool | None) -> Self:
        """With the default `max_tokens`, which depends on `thinks` as `/v1/models` gives it."""
        if self.prompt is None or self.embed or self.max_tokens:
            return self
        return replace(self, max_tokens=default_max_tokens(thinks))

    def _refuse(self, names: tuple[str, ...], problem: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value is not False:
                raise SpecError(name, problem)


def default_max_tokens(thinks: bool | None) -> int:
    return DEFAULT_MAX_TOKENS if thinks is False else DEFAULT_THINKING_TOKENS
