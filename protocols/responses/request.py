"""The body of a request to the Responses API."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from ...schemas.body import (
    ONLY_TEXT,
    TEXT_OR_IMAGE,
    TEXT_OR_LIST,
    TEXT_OR_OBJECT,
    Body,
    LogprobCount,
    Metadata,
    TextOrParts,
    ToolMode,
)
from ...schemas.conversation import MAX_MESSAGES, MAX_TOOLS, FunctionName
from ...schemas.requests import TextRequest

_Label = Annotated[str, Field(max_length=512)]


class TextPart(Body):
    type: Annotated[Literal["input_text", "output_text", "text"], ONLY_TEXT]
    text: str


class InputImage(Body):
    type: Literal["input_image"]
    image_url: str | None = None
    detail: _Label | None = None


Part = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[InputImage, Tag("<image>")], TEXT_OR_IMAGE
]


class MessageItem(Body):
    type: Literal["message"] = "message"
    id: _Label | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOrParts[Part]


class FunctionCallItem(Body):
    type: Literal["function_call"]
    id: _Label | None = None
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Body):
    type: Literal["function_call_output"]
    id: _Label | None = None
    call_id: str
    output: TextOrParts[TextPart]


def _item_type(value: object) -> str:
    fields = dict(value) if isinstance(value, dict | BaseModel) else {}
    return f"<{fields.get('type', 'message')}>"


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[FunctionOutputItem, Tag("<function_call_output>")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="Its `type` should be message, function_call or function_call_output",
    ),
]


class FunctionTool(Body):
    type: Literal["function"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChosenFunction(Body):
    type: Literal["function"]
    name: str


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextSettings(Body):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Body):
    effort: _Label | None = None
    summary: Literal["auto"] | None = None


class BackgroundOptions(Body):
    completion_window: Literal["soonest", "2h", "8h"] | None = None
    continuation_id: None = None


class ResponsesRequest(TextRequest):
    input: Annotated[
        Annotated[str, Tag("<str>")]
        | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), Tag("<list>")],
        TEXT_OR_LIST,
    ]
    instructions: str | None = None
    previous_response_id: _Label | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    store: bool | None = None
    background: bool | None = None
    background_options: BackgroundOptions | None = None
    tools: list[FunctionTool] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: (
        Annotated[
            Annotated[ToolMode, Tag("<str>")] | Annotated[ChosenFunction, Tag("<object>")],
            TEXT_OR_OBJECT,
        ]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: int | None = Field(default=None, ge=0, lt=2**31)
    text: TextSettings | None = None
    reasoning: Reasoning | None = None
    include: list[_Label] | None = Field(default=None, max_length=32)
    top_logprobs: LogprobCount | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: Metadata | None = None
    user: _Label | None = None
    safety_identifier: _Label | None = None
    prompt_cache_key: _Label | None = None
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None

    @property
    def window_s(self) -> float | None:
        window = self.background_options and self.background_options.completion_window
        return {"2h": 7200.0, "8h": 28800.0}.get(window or "")
