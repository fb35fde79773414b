"""What every protocol's request is built from, and the bodies of Fairlane's own routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, Tag, model_validator

from ..batches import MAX_FILE_LIFE_S, MIN_FILE_LIFE_S, full_path
from ..errors import invalid
from ..jobs import MAX_LIFE_S
from ..lanes import Lane
from ..partitions import MAX_PARTITIONS
from ..times import Timestamp
from ..wire import Route
from .body import (
    TEXT_OR_LIST,
    TEXT_OR_OBJECT,
    Body,
    LogprobCount,
    Metadata,
    TokenIds,
    check_logprob_counts,
)
from .conversation import ResponseFormat

MAX_CHOICES = 128
MAX_STOPS = 16

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower runs sooner.")]
Seconds = Annotated[float, Field(gt=0, le=MAX_LIFE_S)]
RequestId = Annotated[str, Field(pattern=r"^[!-~]([ -~]{0,253}[!-~])?$")]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Phrase = Annotated[str, Field(max_length=1000)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(Body):
    """Exactly one of these."""

    model_config = ConfigDict(extra="allow")

    json_: (
        Annotated[
            Annotated[str, Tag("<str>")] | Annotated[dict[str, Any], Tag("<object>")],
            TEXT_OR_OBJECT,
        ]
        | None
    ) = Field(default=None, alias="json", description="A JSON schema.")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = Field(default=None, description="In Lark or GBNF.")


class SamplingParams(Body):
    """How tokens are chosen, on every route."""

    model_config = ConfigDict(extra="allow")

    max_tokens: int | None = Field(default=None, ge=0, description="0 only with `echo`.")
    min_tokens: int | None = Field(default=None, ge=0)
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=1024
    )
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=1024)] | None = None
    bad_words: list[_Phrase] | None = Field(default=None, max_length=128, fail_fast=True)
    stop: (
        Annotated[
            Annotated[_Phrase, Tag("<str>")]
            | Annotated[list[_Phrase], Field(max_length=MAX_STOPS, fail_fast=True), Tag("<list>")],
            TEXT_OR_LIST,
        ]
        | None
    ) = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=128)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: LogprobCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_counts(cls, data: Any) -> Any:
        check_logprob_counts(data, "prompt_logprobs", "top_logprobs")
        return data


class CompletionSampling(SamplingParams):
    logprobs: LogprobCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_logprobs(cls, data: Any) -> Any:
        # Some clients send chat's default to every route.
        if isinstance(data, dict) and data.get("logprobs") is False:
            return data | {"logprobs": None}
        check_logprob_counts(data, "logprobs")
        return data


class GenerationRequest(Body):
    """What every request for a job has, apart from its prompt and sampling."""

    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="Optional when one model is served.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Priority | None = None
    service_tier: str | None = Field(
        default=None,
        max_length=64,
        description="`flex` and `priority` choose a lane. An unknown tier is ignored.",
    )
    ttl_s: Seconds | None = Field(default=None, description="How long it may wait to start.")
    timeout_s: Seconds | None = Field(default=None, description="How long it may take in all.")
    request_id: RequestId | None = None
    store: bool | None = Field(default=None, description="If false, nobody can read it afterwards.")
    cache_salt: str | None = Field(default=None, pattern=r"^[^@/\\\x00]{1,128}$")


class TextRequest(GenerationRequest, SamplingParams):
    """What chat, completions and Responses have in common."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class OwnBody(Body):
    """The body of one of Fairlane's own routes, where a misspelt field must not go unnoticed."""

    model_config = ConfigDict(extra="forbid")


class ExpiresAfter(OwnBody):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=MIN_FILE_LIFE_S, le=MAX_FILE_LIFE_S)


class BatchTimes(OwnBody):
    completion_window: str = Field(
        default="24h",
        pattern=r"^[1-9][0-9]{0,5}[smh]$",
        description="From the start until it expires. With `finish_by`, the longest by default.",
    )
    start_at: Timestamp | None = Field(default=None, description="No row runs before this time.")
    finish_by: Timestamp | None = Field(default=None, description="A goal, and not an expiry.")

    @property
    def window_s(self) -> int:
        count, unit = self.completion_window[:-1], self.completion_window[-1]
        return int(count) * {"s": 1, "m": 60, "h": 3600}[unit]

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window_s > MAX_LIFE_S:
            raise invalid("completion_window", "`completion_window` must be at most 72h.")
        return self


class BatchRequest(BatchTimes):
    input_file_id: str
    endpoint: Annotated[Route, Field(strict=False), BeforeValidator(full_path)]
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None

    def identity(self) -> dict[str, Any]:
        """What a repeat of its Idempotency-Key must match, as it was before batches had times."""
        unset = {name for name in ("start_at", "finish_by") if getattr(self, name) is None}
        return self.model_dump(exclude=unset)


class BatchChange(OwnBody):
    finish_by: Timestamp | None = Field(description="The new deadline, or null for none.")


class JobRequest(OwnBody):
    body: dict[str, Any] = Field(description="The request that `url` would take.")
    url: Route = Field(default=Route.CHAT, strict=False)
    lane: Annotated[Lane, Field(strict=False)] | None = None
    priority: Priority | None = None
    start_at: Timestamp | None = Field(
        default=None,
        description="It does not start before this time, from which `ttl_s` and `timeout_s` count.",
    )
    ttl_s: Seconds | None = Field(default=None, description="How long it may wait to start.")
    timeout_s: Seconds | None = Field(default=None, description="How long it may take in all.")
    metadata: Metadata | None = None
    webhook_url: str | None = Field(
        default=None,
        max_length=2048,
        description="Told when the job ends. Only under the tenant's `webhook.allowed_prefixes`.",
    )


class PartitionsRequest(OwnBody):
    count: int = Field(ge=1, le=MAX_PARTITIONS)


class MoveRequest(OwnBody):
    lane: Annotated[Lane, Field(strict=False)] | None = None
    priority: Priority | None = None

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.lane is None and self.priority is None:
            raise invalid("lane", "Give `lane` or `priority`.")
        return self


class JobFilter(Body):
    metadata: Metadata


class CancelRequest(OwnBody):
    tenant: str | None = None
    lane: Annotated[Lane, Field(strict=False)] | None = None
    model: str | None = None

    @model_validator(mode="after")
    def _check_scope(self) -> Self:
        if self.tenant is None and self.lane is None:
            raise invalid("tenant", "Give `tenant`, `lane` or both.")
        return self
