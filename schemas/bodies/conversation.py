"""Messages, tools and output formats, in the shapes of chat completions."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PrivateAttr, Tag, model_validator
from pydantic.json_schema import SkipJsonSchema

from .attachments import attached_text, media_type
from .body import ONLY_TEXT, TEXT_OR_IMAGE, TEXT_OR_OBJECT, Body, TextOrParts, ToolMode, field_of

MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_NAME_CHARS = 128
# The one argument of the function that stands for a custom tool.
CUSTOM_INPUT = "input"

FunctionName = Annotated[str, Field(pattern=rf"^[A-Za-z0-9_.:-]{{1,{MAX_NAME_CHARS}}}$")]


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)


Unreadable = Literal["image", "pdf", "file", "audio", "video"]


def left_out(kind: Unreadable) -> dict[str, str]:
    """The part that stands for content of a tool's result which the model cannot read."""
    what = {"image": "An image", "pdf": "A PDF", "file": "A file"}.get(kind, f"Some {kind}")
    return {"type": "text", "text": f"[{what} was left out: you cannot read it.]", "left_out": kind}


def _readable(part: Any) -> Any:
    """A part of a tool's result, or a note in its place if no model here could read it."""
    match part:
        case {"type": "file", "file": file} if not attached_text(file):
            return left_out("pdf" if media_type(file) == "application/pdf" else "file")
        case {"type": "input_audio" | "audio_url"}:
            return left_out("audio")
        case {"type": "video_url"}:
            return left_out("video")
    return part


class ContentPart(Body):
    """A refusal and a text file are read as text."""

    type: Annotated[Literal["text"], ONLY_TEXT]
    text: str
    # Set on a note that stands for content of this kind.
    left_out: SkipJsonSchema[Unreadable | None] = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _read_other_forms(cls, data: Any) -> Any:
        match data:
            case {"type": "input_text" | "output_text"}:
                return data | {"type": "text"}
            case {"type": "refusal", "refusal": text}:
                return {"type": "text", "text": text}
            case {"type": "file", "file": file} if text := attached_text(file):
                return {"type": "text", "text": text}
        return data


class ImagePart(Body):
    """Checked as it is rendered, or left for the upstream to check."""

    model_config = ConfigDict(extra="allow")

    type: Literal["image_url"]

    @property
    def image(self) -> dict[str, Any]:
        """Its `image_url` as an object, though some clients give only the URL."""
        given = (self.model_extra or {}).get("image_url")
        return given if isinstance(given, dict) else {"url": given}


_Part = Annotated[
    Annotated[ContentPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")], TEXT_OR_IMAGE
]


class CalledFunction(Body):
    name: str
    arguments: str


class _CalledCustom(Body):
    name: str
    input: str


class _CustomCall(Body):
    custom: _CalledCustom


class _LegacyCall(Body):
    function_call: CalledFunction


class _LegacyResult(Body):
    name: str


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _read_custom(cls, data: Any) -> Any:
        if field_of(data, "type") != "custom":
            return data
        custom = _CustomCall.model_validate(data).custom
        function = CalledFunction(name=custom.name, arguments=custom_arguments(custom.input))
        return data | {"type": "function", "function": function}


def _legacy_call_id(name: str) -> str:
    """An id for a legacy function call, which only its name ties to its result."""
    return f"call_{hashlib.sha256(name.encode()).hexdigest()[:24]}"


class Message(Body):
    """A refusal is read as text, and a legacy `function_call` or its result as a tool's."""

    # Templates may read further fields, such as `name`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOrParts[_Part] | None = None
    tool_calls: list[ToolCall] | None = Field(default=None, fail_fast=True)
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[ContentPart | ImagePart]:
        content = self.content or []
        return [ContentPart(type="text", text=content)] if isinstance(content, str) else content

    @model_validator(mode="before")
    @classmethod
    def _read_other_forms(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("role") not in ("assistant", "function", "tool"):
            return data
        content = data.get("content")
        if data["role"] == "tool":
            is_list = isinstance(content, list)
            return data | {"content": list(map(_readable, content))} if is_list else data
        data = dict(data)
        if data["role"] == "function":
            call_id = _legacy_call_id(_LegacyResult.model_validate(data).name)
            return data | {"role": "tool", "tool_call_id": call_id, "content": content or ""}
        if data.get("function_call") and not data.get("tool_calls"):
            call = _LegacyCall.model_validate(data).function_call
            data["tool_calls"] = [ToolCall(id=_legacy_call_id(call.name), function=call)]
        data.pop("function_call", None)
        if refusal := data.pop("refusal", None):
            data["content"] = content or refusal
        return data


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class BuiltInTool(Body):
    """One of a provider's own, such as web search. Its settings may hold keys, and are not kept."""

    type: str = Field(min_length=1)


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
    enable_thinking: bool | None = None


class ToolFields(TemplateFields):
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    _allowed_tool_names: frozenset[str] | None = PrivateAttr(default=None)

    @property
    def allowed_tool_names(self) -> frozenset[str] | None:
        """The tools that may be called, if not all of `tools` may. Never empty."""
        return self._allowed_tool_names


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
