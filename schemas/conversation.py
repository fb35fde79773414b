"""Messages, tools and output formats, in the shapes of chat completions."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, Tag

from .body import ONLY_TEXT, TEXT_OR_IMAGE, TEXT_OR_OBJECT, Body, TextOrParts, ToolMode

MAX_MESSAGES = 10_000
MAX_TOOLS = 128

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class ContentPart(Body):
    type: Annotated[Literal["text"], ONLY_TEXT]
    text: str


class ImagePart(Body):
    """Left for the upstream to check."""

    model_config = ConfigDict(extra="allow")

    type: Literal["image_url"]


_Part = Annotated[
    Annotated[ContentPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")], TEXT_OR_IMAGE
]


class CalledFunction(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    # Templates may read further fields, such as `name`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOrParts[_Part] | None = None
    tool_calls: list[ToolCall] | None = Field(default=None, fail_fast=True)
    tool_call_id: str | None = None


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedFunction(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: NamedFunction


ToolChoice = Annotated[
    Annotated[ToolMode, Tag("<str>")] | Annotated[NamedTool, Tag("<object>")], TEXT_OR_OBJECT
]


class TemplateFields(Body):
    """What a chat template takes beside the messages."""

    tools: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = Field(default=None, fail_fast=True)
    reasoning_effort: str | None = None


class ToolFields(TemplateFields):
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
