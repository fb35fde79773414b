"""The fold: a job's state as a pure function of its events, in log order.

It reads no clock but the broker's stamps, so every process that reads the same log reaches the
same state. An event that is not valid changes nothing.
"""

from enum import StrEnum

import msgspec

from ..schemas import wire
from ..schemas.wire import Accepted, Event, FinishReason

# An `accepted` that lands this long after it was sent is void, and every ended job is remembered
# for at least as long. So a late duplicate can never revive a job.
HORIZON_S = 600.0

# No job lives longer than this, nor is kept longer afterwards. Topics retain more than both.
MAX_LIFE_S = 3 * 86400.0
MAX_KEEP_S = 3 * 86400.0

# After this many crashes with no output in between, a job is run alone. One more ends it.
SUSPECT_AFTER_CRASHES = 2
DEAD_LETTER = "dead_letter"

# The tokenizer for which a job was rendered is no longer served.
MODEL_CHANGED = "model_changed"

_KEPT_MOVES = 20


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
    # Its latest starts and hand-backs: the time, what happened, and the worker.
    moves: tuple[tuple[float, str, str], ...] = ()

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
    def turn(self) -> float:
        """The time from which its place in line counts."""
        return self.spec.row.turn if self.spec.row else self.created_at

    @property
    def start_by(self) -> float:
        return self.created_at + self.spec.ttl_s

    @property
    def finish_by(self) -> float:
        return self.created_at + self.spec.timeout_s

    @property
    def deadline(self) -> float:
        """When the job expires if nothing else happens to it."""
        return self.finish_by if self.attempt else min(self.start_by, self.finish_by)

    @property
    def forget_at(self) -> float | None:
        if self.finished_at is None:
            return None
        kept_until = self.finished_at + max(self.spec.keep_s, HORIZON_S)
        return min(kept_until, self.deleted_at + HORIZON_S) if self.deleted_at else kept_until

    def forgotten(self, now: float) -> bool:
        forget_at = self.forget_at
        return forget_at is not None and now > forget_at

    @property
    def positions(self) -> list[int]:
        return [len(choice.token_ids) for choice in self.choices]

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, so what its choices share with each other is left out."""
        cached, n = [choice.cached_tokens for choice in self.choices], self.spec.n
        return sum(min(cached[first : first + n]) for first in range(0, len(cached), n))

    def tokens_of(self, output: wire.Output) -> tuple[int, int]:
        """The prompt and output tokens that were computed for one of its events."""
        prompt = 0 if output.position else self.spec.prompt_lengths[output.choice // self.spec.n]
        return prompt - output.cached_tokens, len(output.token_ids)

    def has_just_begun(self, output: wire.Output) -> bool:
        """Whether this, the last event folded, brought its first tokens."""
        return not output.position and 0 < len(output.token_ids) == sum(self.positions)

    def texts(self) -> list[str]:
        parts: list[list[str]] = [[] for _ in self.choices]
        for entry in self.journal:
            if isinstance(entry, Delta):
                parts[entry.choice].append(entry.text)
        return ["".join(part) for part in parts]


def fold(job: JobState | None, event: Event, at: float) -> JobState | None:
    """Apply an event stamped `at`. Returns the job, changed in place, or None if it was void."""
    if isinstance(event, Accepted):
        id_is_free = job is None or job.forgotten(at)
        if not id_is_free or at - event.sent_at > HORIZON_S:
            return None
        return JobState(event, at, [Choice() for _ in range(event.choices)], [Status.QUEUED])
    if job and isinstance(event, wire.Deleted):
        if not job.ended or job.deleted_at or job.forgotten(at):
            return None
        job.deleted_at = at
        return job
    if job is None or job.ended or not _is_valid(job, event, at):
        return None
    _apply(job, event, at)
    return job


def expiry(job: JobState) -> wire.TtlExpired | wire.TimedOut:
    """The event to write once the job's deadline has passed."""
    return wire.TtlExpired(job.id) if job.deadline < job.finish_by else wire.TimedOut(job.id)


def _is_valid(job: JobState, event: Event, at: float) -> bool:
    match event:
        case wire.Started():
            return event.attempt == job.attempt + 1 and at <= job.deadline
        case wire.Output():
            if not _from_owner(job, event) or not 0 <= event.choice < len(job.choices):
                return False
            choice = job.choices[event.choice]
            in_place = event.position == len(choice.token_ids) and choice.finish_reason is None
            # Without a token an output would not move the position, and could apply twice.
            return in_place and bool(event.token_ids or event.finish_reason)
        case wire.Completed():
            finished = all(choice.finish_reason for choice in job.choices)
            return _from_owner(job, event) and finished and event.positions == job.positions
        case wire.Released() | wire.Failed():
            return _from_owner(job, event)
        case wire.TtlExpired():
            return job.attempt == 0 and at > job.start_by
        case wire.TimedOut():
            return at > job.finish_by
        case wire.Shed():
            return job.attempt == 0 and job.spec.row is None
        case _:
            return isinstance(event, wire.Cancelled | wire.Unreadable)


def _from_owner(
    job: JobState, event: wire.Output | wire.Completed | wire.Released | wire.Failed
) -> bool:
    return event.worker == job.owner and event.attempt == job.attempt


def _apply(job: JobState, event: Event, at: float) -> None:
    if isinstance(event, wire.Started | wire.Released):
        what = "started" if isinstance(event, wire.Started) else "released"
        what = "crashed" if isinstance(event, wire.Released) and event.crashed else what
        job.moves = (*job.moves, (at, what, event.worker))[-_KEPT_MOVES:]
    match event:
        case wire.Started():
            job.attempt, job.owner = event.attempt, event.worker
            if job.started_at is None:
                job.started_at = at
            _move(job, Status.RUNNING)
        case wire.Output():
            choice = job.choices[event.choice]
            job.crashes = 0
            if job.began_at is None and event.token_ids:
                # A worker knows the broker's clock only roughly.
                job.began_at = max(job.started_at or 0.0, min(event.began_at or at, at))
            choice.token_ids += event.token_ids
            choice.cached_tokens += event.cached_tokens
            choice.finish_reason, choice.stop_reason = event.finish_reason, event.stop_reason
            added = (event.choice, event.text, len(event.token_ids), event.finish_reason)
            job.journal.append(Delta(*added, event.scores, event.prompt_scores))
        case wire.Released() if not (event.crashed and job.is_suspect):
            job.owner = None
            job.crashes += event.crashed
            _move(job, Status.QUEUED)
        case _:
            job.status, job.error = _outcome(job, event)
            job.finished_at, job.owner = at, None


def _move(job: JobState, status: Status) -> None:
    if job.status is not status:
        job.status = status
        job.journal.append(status)


def _outcome(job: JobState, event: Event) -> tuple[Status, Problem | None]:
    match event:
        case wire.Failed():
            return Status.FAILED, Problem(event.code, event.message)
        case wire.Released():
            message = f"The job was present at {job.crashes + 1} crashes in a row, the last alone."
            return Status.FAILED, Problem(DEAD_LETTER, message)
        case wire.Unreadable():
            message = f"An event of this job cannot be read: {event.problem}."
            return Status.FAILED, Problem("unreadable_event", message)
        case wire.Shed():
            message = "The queue was full, and a more urgent job took this one's place."
            return Status.FAILED, Problem("shed", message)
        case wire.Cancelled():
            return Status.CANCELLED, Problem("cancelled", event.message)
        case wire.TtlExpired():
            message = f"The job did not start within its ttl_s of {job.spec.ttl_s:g}."
            return Status.EXPIRED, Problem("ttl_expired", message)
        case wire.TimedOut():
            message = f"The job did not finish within its timeout_s of {job.spec.timeout_s:g}."
            return Status.EXPIRED, Problem("timed_out", message)
        case _:
            return Status.COMPLETED, None
