"""Request bodies. Unknown fields are ignored, as OpenAI-compatible clients expect."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from .fold import MAX_LIFE_S
from .lanes import Lane
from .wire import Route

MAX_CHOICES = 128
MAX_MESSAGES = 10_000

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower runs sooner.")]
Seconds = Annotated[float, Field(gt=0, le=MAX_LIFE_S)]
TokenId = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(max_length=1000)]


def _shape(value: object) -> str:
    """Picks one branch of a union, so that an error describes the form that the caller meant."""
    if isinstance(value, list):
        return f"<list of {type(value[0]).__name__}>" if value else "<list of str>"
    return f"<{type(value).__name__}>"


def _text_or_list(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<str>"


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(_Body):
    """What chat and completions have in common."""

    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="May be left out when one model is served.")
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    stop: (
        Annotated[
            Annotated[_StopString, Tag("<str>")]
            | Annotated[list[_StopString], Field(max_length=4, fail_fast=True), Tag("<list>")],
            Discriminator(_text_or_list),
        ]
        | None
    ) = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=128)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Priority | None = None
    service_tier: (
        Literal["auto", "default", "flex", "scale", "priority", "fast", "ultrafast"] | None
    ) = None
    ttl_s: Seconds | None = Field(None, description="How long the job may wait to start.")
    timeout_s: Seconds | None = Field(None, description="How long the job may take in all.")


class ContentPart(_Body):
    type: Literal["text"]
    text: str


class Message(_Body):
    # Templates may read further fields, such as `name`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            Annotated[str, Tag("<str>")]
            | Annotated[list[ContentPart], Field(max_length=1000, fail_fast=True), Tag("<list>")],
            Discriminator(_text_or_list),
        ]
        | None
    ) = None


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        Annotated[str, Tag("<str>")]
        | Annotated[TokenIds, Tag("<list of int>")]
        | Annotated[list[str], Field(max_length=MAX_CHOICES, fail_fast=True), Tag("<list of str>")]
        | Annotated[
            list[TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True), Tag("<list of list>")
        ],
        Discriminator(
            _shape,
            custom_error_type="prompt_type",
            custom_error_message="Input should be text, token ids, or a list of either",
        ),
    ]


REQUEST_TYPES = {Route.CHAT: ChatRequest, Route.COMPLETIONS: CompletionRequest}


class JobRequest(_Body):
    model_config = ConfigDict(extra="forbid")

    body: dict[str, Any] = Field(description="The request that `url` would take.")
    url: Route = Field(Route.CHAT, strict=False)
    lane: Annotated[Lane, Field(strict=False)] | None = None
    priority: Priority | None = None
    ttl_s: Seconds | None = Field(None, description="How long the job may wait to start.")
    timeout_s: Seconds | None = Field(None, description="How long the job may take in all.")
    metadata: (
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None
    ) = Field(None, max_length=16)
