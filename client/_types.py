"""What the service says of a job, and the types of the clients' arguments."""

from datetime import datetime
from typing import Any, Literal, TypedDict, TypeVar

Json = dict[str, Any]
Lane = Literal["interactive", "standard", "batch"]
# Also Unix seconds, ISO 8601, or "08:00" for the next such time.
When = datetime | float | str
# A list of dicts, or a frame of pandas or Polars.
Rows = TypeVar("Rows")
Status = Literal["queued", "running", "completed", "failed", "cancelled", "expired"]


class JobInfo(TypedDict):
    """A job, as `GET /v1/jobs/{id}` gives it."""

    id: str
    object: Literal["job"]
    status: Status
    url: str
    model: str
    lane: Lane
    priority: int
    created_at: float
    start_at: float | None
    started_at: float | None
    finished_at: float | None
    expires_at: float
    attempts: int
    queue_position: int | None
    eta_s: float | None
    waiting_reason: str | None
    result: Json | None
    ignored: dict[str, list[str]] | None
    usage: Json | None
    error: dict[str, str] | None
    batch_id: str | None
    metadata: dict[str, str] | None
    retry_of: str | None
    tenant: str
