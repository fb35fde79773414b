"""The shapes of Fairlane's own replies."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ..jobs import Status
from ..lanes import Lane
from ..wire import Route

Json = dict[str, Any]


class PromptDetails(BaseModel):
    cached_tokens: int


class CompletionDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | None = Field(
        description="Given with `result`, since thoughts are counted as the reply is put together."
    )


class JobError(BaseModel):
    code: str
    message: str


class Job(BaseModel):
    """A job. Times are Unix seconds, by the broker's clock."""

    id: str
    object: Literal["job"] = "job"
    status: Status
    url: Route
    model: str
    lane: Lane
    priority: int
    created_at: float
    start_at: float | None = Field(description="If it was sent ahead of this time.")
    started_at: float | None
    finished_at: float | None
    expires_at: float = Field(description="The next deadline: to start, or else to finish.")
    attempts: int
    queue_position: int | None = Field(default=None, description="An estimate; 1 is next.")
    eta_s: float | None = Field(
        default=None, description="An estimate of the wait until it starts."
    )
    waiting_reason: str | None = Field(default=None, description="Set when no worker may start it.")
    result: dict[str, Any] | None = Field(description="The reply that `url` would have given.")
    ignored: dict[str, list[str]] | None = Field(
        default=None, description="Given with `result`: what was left out of the request, by kind."
    )
    usage: Usage | None
    error: JobError | None
    batch_id: str | None = None
    metadata: dict[str, str] | None
    retry_of: str | None
    tenant: str


class JobEstimate(BaseModel):
    model: str
    prompt_tokens: int
    max_output_tokens: int
    prompt_token_s: float | None = Field(
        description="Seconds of the whole fleet's time for a token. Null until it has done work."
    )
    output_token_s: float | None


class JobList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Job]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Moment(BaseModel):
    at: float
    event: str = Field(
        description="accepted, eligible, moved, started, first_token, released, crashed or its end."
    )
    worker: str | None = None
    lane: Lane | None = Field(default=None, description="The one that it was moved to.")


class Timeline(BaseModel):
    object: Literal["timeline"] = "timeline"
    job: Job = Field(description="Without its result.")
    now: float
    why_waiting: str | None
    moments: list[Moment]
    prompt: str | None = None


class LaneReport(BaseModel):
    depth: int
    queued_tokens: int
    running: int
    oldest_wait_s: float
    first_token_p50_s: float | None = Field(description="From acceptance, in the last minute.")
    first_token_p95_s: float | None
    configured_share: float
    achieved_share: float | None = Field(description="Of the work done in the last minute.")
    paused: bool


class WorkerReport(BaseModel):
    id: str
    slots: int
    running: int
    draining: bool
    upstream: bool
    kv_cache_usage: float | None
    preemptions: int


class ModelReport(BaseModel):
    model: str
    lanes: dict[Lane, LaneReport]
    scheduled: int = Field(description="Jobs that have a `start_at`, and have yet to start.")
    workers: list[WorkerReport]
    workers_needed: int = Field(description="To keep up, and meet the waiting jobs' deadlines.")


class QueueReport(BaseModel):
    object: Literal["queue"] = "queue"
    now: float
    tenant: str = Field(description="The caller's.")
    admin: bool
    broker_up: bool = Field(description="If not, the rest may be out of date.")
    policy: str
    capacity: int
    models: list[ModelReport]
    ignored_priority_headers: int = Field(description="On this replica, since it started.")


class LaneSwitch(BaseModel):
    lane: Lane
    paused: bool


class PartitionReport(BaseModel):
    model: str
    partition: int
    waiting: int | None = Field(description="Up to a second old. Null with only one partition.")
    running: int | None
    workers: list[str]
    replicas: list[str]


class Partitions(BaseModel):
    count: int
    partitions: list[PartitionReport]


class Cancellations(BaseModel):
    jobs: int
    batches: int


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str
    reason: str | None = Field(default=None, description="For a 429 or 503: which limit was met.")


class ErrorReply(BaseModel):
    error: ErrorDetail


def page_of(items: Sequence[Any], ids: Sequence[str], limit: int) -> Json:
    """OpenAI's list. There is another page if there are more than `limit` of `ids`."""
    ends = {"first_id": ids[0] if ids else None, "last_id": ids[:limit][-1] if ids else None}
    return {"object": "list", "data": items[:limit], **ends, "has_more": len(ids) > limit}
