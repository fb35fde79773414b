"""The fold for batches. Like a job's, it is pure, and an event that is not valid changes nothing.

Rows are fed in one fixed order, and each event names the position that it continues from. So any
replica may feed or collect at any time, and every row still gets exactly one outcome.
"""

import hashlib
from enum import StrEnum

import msgspec

from ..schemas import wire
from .fold import HORIZON_S, MAX_KEEP_S, MODEL_CHANGED, JobState, Status

MAX_ROWS = 50_000
MAX_FILE_BYTES = 200 * 1024 * 1024
MIN_FILE_LIFE_S, MAX_FILE_LIFE_S = 3600, 30 * 86400


class Phase(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


class BatchState(msgspec.Struct, gc=False):
    spec: wire.BatchCreated
    created_at: float
    phase: Phase = Phase.VALIDATING
    # When each phase began.
    times: dict[Phase, float] = {}
    finished_at: float | None = None
    # How it will end, once that is not by completing.
    stop: Phase | None = None
    errors: tuple[wire.LineError, ...] = ()
    rows_file: str | None = None
    total: int = 0
    fed: int = 0
    # The positions whose jobs have not ended.
    open: set[int] = set()
    # The positions that have an outcome and are in no segment. A refusal is here itself.
    uncollected: dict[int, wire.RowRefused | None] = {}
    segments: list[wire.Segment] = []
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    # The positions that wait to be rendered again, since the tokenizer has changed, and the round
    # of the latest job of each that has been.
    again: set[int] = set()
    rounds: dict[int, int] = {}

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def ended(self) -> bool:
        return self.finished_at is not None

    @property
    def expires_at(self) -> float:
        return self.created_at + self.spec.window_s

    @property
    def forget_at(self) -> float | None:
        return self.finished_at and self.finished_at + MAX_KEEP_S

    @property
    def is_collected(self) -> bool:
        """No more rows will run, and all outcomes are in segments."""
        return not (self.open or self.uncollected) and self.phase in _CLOSING

    def forgotten(self, now: float) -> bool:
        return self.forget_at is not None and now > self.forget_at

    def job_id(self, position: int) -> str:
        return row_id(self.id, position, self.rounds.get(position, 0))

    def next_round(self, position: int) -> int:
        return self.rounds.get(position, 0) + 1 if position in self.again else 0

    def takes_row(self, position: int, at: float) -> bool:
        in_turn = position == self.fed < self.total or position in self.again
        return in_turn and self.phase is Phase.IN_PROGRESS and at <= self.expires_at


_CLOSING = (Phase.FINALIZING, Phase.CANCELLING)


def row_id(batch_id: str, position: int, round: int = 0) -> str:
    name = f"{batch_id} {position} {round}" if round else f"{batch_id} {position}"
    return f"job_{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def row_cancellations(batch: BatchState) -> list[wire.Event]:
    return [wire.Cancelled(batch.job_id(n), "Its batch has stopped.") for n in batch.open]


def fold_batch(batch: BatchState | None, event: wire.BatchEvent, at: float) -> BatchState | None:
    """Returns the batch, changed in place, or None if the event was void."""
    if isinstance(event, wire.BatchCreated):
        is_free = batch is None or batch.forgotten(at)
        return BatchState(event, at) if is_free and at - event.sent_at <= HORIZON_S else None
    if batch is None or batch.ended:
        return None
    match event:
        case wire.BatchValidated() if batch.phase is Phase.VALIDATING:
            batch.rows_file, batch.total = event.rows_file, event.total
            _enter(batch, Phase.IN_PROGRESS, at)
        case wire.RowRefused() if batch.takes_row(event.position, at):
            batch.uncollected[event.position] = event
            batch.fed += event.position == batch.fed
            batch.again.discard(event.position)
            batch.failed += 1
        case wire.BatchCollected() if _is_next_segment(batch, event):
            batch.segments.append(event.segment)
            for position in event.positions:
                batch.uncollected.pop(position, None)
            if not (
                batch.stop or batch.completed + batch.failed < batch.total or batch.uncollected
            ):
                _enter(batch, Phase.FINALIZING, at)
        case wire.BatchCancelled() if batch.phase not in _CLOSING:
            _stop(batch, Phase.CANCELLED)
            _enter(batch, Phase.CANCELLING, at)
        case wire.BatchExpired() if batch.phase not in _CLOSING and at > batch.expires_at:
            _stop(batch, Phase.EXPIRED)
            _enter(batch, Phase.FINALIZING, at)
        case wire.BatchFinished() if batch.is_collected:
            batch.failed += batch.total - batch.fed
            batch.finished_at, batch.segments = at, []
            _enter(batch, batch.stop or Phase.COMPLETED, at)
        case wire.BatchFailed():
            batch.finished_at, batch.errors = at, event.errors
            _enter(batch, Phase.FAILED, at)
        case _:
            return None
    return batch


def note_row(batch: BatchState, job: JobState) -> None:
    """Takes in a change to one of the batch's rows."""
    assert job.spec.row is not None
    position = job.spec.row.position
    if position == batch.fed:
        batch.fed += 1
        batch.open.add(position)
    elif position in batch.again:
        batch.again.remove(position)
        batch.rounds[position] = job.spec.row.round
        batch.open.add(position)
    if job.error and job.error.code == MODEL_CHANGED and not batch.stop:
        batch.open.discard(position)
        batch.again.add(position)
    elif job.ended:
        batch.open.discard(position)
        batch.uncollected[position] = None
        batch.completed += job.status is Status.COMPLETED
        batch.failed += job.status is not Status.COMPLETED
        batch.input_tokens += job.spec.prompt_tokens if job.attempt else 0
        batch.output_tokens += sum(job.positions)
        batch.cached_tokens += job.cached_tokens


def _is_next_segment(batch: BatchState, event: wire.BatchCollected) -> bool:
    is_next = event.number == len(batch.segments) and bool(event.positions)
    return is_next and all(position in batch.uncollected for position in event.positions)


def _stop(batch: BatchState, ending: Phase) -> None:
    batch.stop = ending
    batch.uncollected |= dict.fromkeys(sorted(batch.again))
    batch.failed += len(batch.again)
    batch.again.clear()


def _enter(batch: BatchState, phase: Phase, at: float) -> None:
    batch.phase = phase
    batch.times[phase] = at
