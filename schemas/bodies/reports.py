"""The bodies of the routes that make reports from tables."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from ..errors import invalid
from ..lanes import Lane
from .requests import BatchTimes, OwnBody

MAX_TRIAL_ROWS = 10

_Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
_Text = Annotated[str, Field(max_length=200_000)]


class AnswerField(OwnBody):
    """One value to extract from each row. It becomes a column."""

    name: _Label
    type: Literal["string", "integer", "number", "boolean"] = "string"
    choices: list[_Label] | None = Field(default=None, min_length=1, max_length=500)

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.choices and self.type != "string":
            raise ValueError("`choices` go only with the type `string`")
        return self

    def as_schema(self) -> dict[str, Any]:
        choices = {"enum": list(dict.fromkeys(self.choices))} if self.choices else {}
        return {"type": self.type, **choices}


class ReportSettings(OwnBody):
    """A table, and what to ask of each of its rows."""

    file_id: str = Field(description="A file with the purpose `table`, or a report's input file.")
    prompt: _Text = Field(description="`{column}` stands for the row's cell in that column.")
    system: _Text | None = None
    fields: list[AnswerField] | None = Field(default=None, min_length=1, max_length=100)
    schema_: dict[str, Any] | None = Field(
        default=None, alias="schema", description="A JSON schema, in place of `fields`."
    )
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31, description="For each answer.")
    temperature: float | None = Field(default=None, ge=0, le=2, description="0 by default.")
    sheet: _Text | None = None
    header_line: int | None = Field(default=None, ge=1, lt=2**31)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.fields and self.schema_ is not None:
            raise invalid("fields", "Give `fields` or `schema`, not both.")
        names = [each.name for each in self.fields or ()]
        if len(set(names)) < len(names):
            raise invalid("fields", "Two of the `fields` have the same name.")
        return self

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if not self.fields:
            return self.schema_
        properties = {each.name: each.as_schema() for each in self.fields}
        whole = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **whole}


class TrialRequest(ReportSettings):
    rows: int = Field(default=3, ge=1, le=MAX_TRIAL_ROWS, description="The first so many are run.")


class ReportRequest(ReportSettings, BatchTimes):
    pass


class TablePreview(BaseModel):
    """How a table is read. Long cells are cut, and end in `…`."""

    filename: str
    sheets: list[str] = Field(description="Empty unless the file is a workbook.")
    sheet: str | None
    columns: list[str]
    rows: list[list[str]] = Field(description="The first few.")
    row_count: int
    notes: list[str]


class RowProblem(BaseModel):
    """The rows that lack an answer for one reason."""

    code: str
    rows: int
    example: str = Field(description="The first of them, by its line in the table.")


class RowSummary(BaseModel):
    """How a table's rows fared. Each is answered, failed, not run or skipped."""

    rows: int
    answered: int
    failed: int
    not_run: int = Field(description="Still waiting, cancelled, or out of time.")
    skipped: int = Field(description="Their cells for the prompt are empty.")
    cut_short: int = Field(description="The answers that ran into `max_tokens`.")
    worth_retrying: int = Field(description="Those without an answer that may get one as they are.")
    problems: list[RowProblem] = Field(description="Of the failed rows.")


class AnsweredRows(BaseModel):
    """A table's first rows: the prompt's columns, and then the new ones. Long cells are cut."""

    columns: list[str]
    new_columns: list[str]
    rows: list[list[str]]
    summary: RowSummary = Field(description="Of these rows alone.")


class Trial(AnsweredRows):
    object: Literal["report.trial"] = "report.trial"
    lane: Lane | None = Field(description="The lane in which its rows ran.")
    answer_tokens: float | None = Field(description="The mean length of its answers.")


class ReportEstimate(BaseModel):
    """What a report would take, judged from a sample of its requests."""

    rows: int
    skipped: int
    requests: int = Field(description="At temperature 0, rows with one prompt share a request.")
    sampled: int
    problems: list[RowProblem] = Field(description="Of the requests in the sample.")
    prompt_tokens: int
    max_output_tokens: int
    min_s: float | None = Field(description="With no other work, and if every answer is empty.")
    max_s: float | None = Field(description="With no other work, and if each takes `max_tokens`.")
    tokens_left: int | None = Field(description="Of the tenant's budget for the month.")


class Report(BaseModel):
    """A report has its batch's id, and all of that batch's other fields."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["report"] = "report"
    status: str = Field(description="As a batch's. It is `finalizing` until there is a `summary`.")
    input_filename: str | None
    summary: RowSummary | None = None
    kept_until: int | None = Field(default=None, description="When its files expire.")
    settings: dict[str, Any] | None = Field(default=None, description="As given. Not in a list.")


class ReportList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Report]
    first_id: str | None
    last_id: str | None
    has_more: bool
