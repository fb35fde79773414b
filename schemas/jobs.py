"""A job's state, as the fold builds it from the job's events, and the limits on its life."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from . import wire
from .inference.usage import ServerUsage
from .wire import Accepted, FinishReason

# An `accepted` that lands this long after it was sent is void, and every ended job is remembered
# for at least as long. So a late duplicate can never revive a job.
HORIZON_S = 600.0

# No job lives longer than this once it is eligible, nor is kept longer afterwards. Topics retain
# more than both.
MAX_LIFE_S = 3 * 86400.0
MAX_KEEP_S = 3 * 86400.0

# After this many crashes with no output in between, a job is run alone. One more ends it.
SUSPECT_AFTER_CRASHES = 2
DEAD_LETTER = "dead_letter"

# The tokenizer for which a job was rendered is no longer served.
MODEL_CHANGED = "model_changed"


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Delta(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An entry in a job's journal: what one `output` event added."""

    choice: int
    text: str
    tokens: int
    finish_reason: FinishReason | None
    scores: wire.Scores | None = None
    prompt_scores: wire.Scores | None = None


class Choice(msgspec.Struct, gc=False):
    token_ids: list[int] = msgspec.field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    cached_tokens: int = 0
    usage: ServerUsage | None = None
    # Of a job that embeds or scores, the inputs that are done.
    rows: int = 0

    @property
    def position(self) -> int:
        return len(self.token_ids) + self.rows


class Problem(msgspec.Struct, frozen=True, gc=False):
    code: str
    message: str


class JobState(msgspec.Struct, gc=False):
    spec: Accepted
    created_at: float
    choices: list[Choice]
    # All that a stream of this job shows, in order. An index into it is an SSE event id.
    journal: list[Status | Delta]
    status: Status = Status.QUEUED
    attempt: int = 0
    owner: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    error: Problem | None = None
    # Attempts that have ended in a crash since the job's last output.
    crashes: int = 0
    deleted_at: float | None = None
    # When its first token was made.
    began_at: float | None = None
    # Its latest steps, such as starts and moves: the time, what happened, and any worker or lane.
    moves: tuple[tuple[float, str, str], ...] = ()
    # How often `spec` has been given another lane or priority.
    times_moved: int = 0
    # When it last changed lanes before its first start.
    changed_lane_at: float | None = None
    # Whether it still waits for its `start_at`. Such a job is queued, but not in line.
    is_scheduled: bool = False

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def ended(self) -> bool:
        return self.finished_at is not None

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_AFTER_CRASHES

    @property
    def is_in_line(self) -> bool:
        """Whether it waits only for a worker."""
        return self.status is Status.QUEUED and not self.is_scheduled

    @property
    def eligible_at(self) -> float:
        """The earliest time at which it may start. Its waits and deadlines count from then."""
        start_at = self.spec.start_at
        return start_at if start_at and start_at > self.created_at else self.created_at

    @property
    def queued_at(self) -> float:
        """The time from which its place in line counts."""
        return self.spec.row.queued_at if self.spec.row else self.eligible_at

    @property
    def waits_since(self) -> float:
        """When it began to wait in its present lane."""
        return self.changed_lane_at or self.eligible_at

    @property
    def start_by(self) -> float:
        return self.eligible_at + self.spec.ttl_s

    @property
    def finish_by(self) -> float:
        return self.eligible_at + self.spec.timeout_s

    @property
    def deadline(self) -> float:
        """When the job expires if nothing else happens to it."""
        return self.finish_by if self.attempt else min(self.start_by, self.finish_by)

    @property
    def forget_at(self) -> float | None:
        if self.finished_at is None:
            return None
        kept_until = self.finished_at + max(self.spec.keep_s, HORIZON_S)
        # A row's batch may not have collected it yet.
        if not self.deleted_at or self.spec.row:
            return kept_until
        return min(kept_until, self.deleted_at + HORIZON_S)

    def forgotten(self, now: float) -> bool:
        forget_at = self.forget_at
        return forget_at is not None and now > forget_at

    @property
    def positions(self) -> list[int]:
        return [choice.position for choice in self.choices]

    @property
    def prompt_tokens(self) -> int:
        """The prompt tokens that usage counts. An upstream's own count replaces an estimate."""
        counted = (choice.usage.prompt_tokens for choice in self.choices if choice.usage)
        return next(counted, self.spec.prompt_tokens)

    @property
    def output_tokens(self) -> int:
        return sum(c.usage.output_tokens if c.usage else len(c.token_ids) for c in self.choices)

    @property
    def relayed_reasoning_tokens(self) -> int:
        """The reasoning tokens that an upstream counted. Others show when the output is read."""
        return sum(choice.usage.reasoning_tokens for choice in self.choices if choice.usage)

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens from a cache, apart from those that its own choices share."""
        cached, n = [(each.usage or each).cached_tokens for each in self.choices], self.spec.n
        return sum(min(cached[first : first + n]) for first in range(0, len(cached), n))

    def texts(self) -> list[str]:
        parts: list[list[str]] = [[] for _ in self.choices]
        for entry in self.journal:
            if isinstance(entry, Delta):
                parts[entry.choice].append(entry.text)
        return ["".join(part) for part in parts]


class Reader(NamedTuple):
    """Who asks for a job through a tenant's routes."""

    namespace: str
    key: str | None

    def may_read(self, job: JobState) -> bool:
        spec = job.spec
        if spec.namespace != self.namespace or (spec.readers == "key_until_end" and job.ended):
            return False
        # The first release did not note the key, and an open service has none.
        return spec.readers == "tenant" or spec.key in (None, self.key)
