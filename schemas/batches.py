"""A batch's state, as core/folds/batch_fold.py builds it from events, and the limits on batches."""

import hashlib
from enum import StrEnum

import msgspec

from . import wire
from .jobs import MAX_KEEP_S

MAX_ROWS = 50_000
MAX_FILE_BYTES = 200 * 1024 * 1024
MIN_FILE_LIFE_S, MAX_FILE_LIFE_S = 3600, 30 * 86400

# The part of the time from its start to its deadline in which the autoscaler plans to run a batch.
_DUE_PART = 0.75

_BY_SHORT_PATH = {route.removeprefix("/v1"): route.value for route in wire.Route}


class Phase(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


CLOSING_PHASES = (Phase.FINALIZING, Phase.CANCELLING)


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
    # Of the rows that are in segments.
    reasoning_tokens: int = 0
    # If its rows run in parts: those, the count that they were placed among, and their reports.
    parts: tuple[wire.BatchPart, ...] = ()
    parts_among: int = 1
    reports: dict[str, wire.PartReported] = {}
    # The rows among `failed` that were cancelled, or ran out of time.
    cancelled: int = 0
    expired: int = 0
    # How often `spec` has been given another deadline.
    times_rescheduled: int = 0
    # Since then, when it or each of its parts is expected to end, by id.
    forecasts: dict[str, float | None] = {}

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def ended(self) -> bool:
        return self.finished_at is not None

    @property
    def starts_at(self) -> float:
        """The time before which no row is queued, and from which the window counts."""
        return max(self.created_at, self.spec.start_at or 0.0)

    @property
    def expires_at(self) -> float:
        return self.starts_at + self.spec.window_s

    @property
    def due_at(self) -> float:
        """When the autoscaler should have its rows done, which leaves time for workers to start."""
        due_at = (self.starts_at + self.expires_at) / 2
        if self.spec.finish_by is None:
            return due_at
        return min(due_at, self.starts_at + _DUE_PART * (self.spec.finish_by - self.starts_at))

    @property
    def is_timed(self) -> bool:
        """Whether it has been given a start or a deadline, and so gets forecasts."""
        return bool(self.spec.start_at or self.spec.finish_by or self.times_rescheduled)

    @property
    def forget_at(self) -> float | None:
        return self.finished_at and self.finished_at + MAX_KEEP_S

    @property
    def is_open(self) -> bool:
        return self.phase in (Phase.VALIDATING, Phase.IN_PROGRESS)

    @property
    def is_collected(self) -> bool:
        """No more rows will run, and all outcomes are in segments."""
        is_due = self.open or self.uncollected or self.unfinished_parts
        return not is_due and self.phase in CLOSING_PHASES

    @property
    def unfinished_parts(self) -> list[wire.BatchPart]:
        reports = self.reports
        return [
            part for part in self.parts if not (part.id in reports and reports[part.id].segment)
        ]

    def awaits_start(self, now: float) -> bool:
        return self.spec.start_at is not None and now < self.spec.start_at

    def expected_end_at(self, now: float) -> float | None:
        """When its last row should end. None if that is unknown, or it has stopped or ended."""
        if self.stop or self.ended:
            return None
        if self.phase is Phase.FINALIZING:
            return now
        if self.is_timed:
            sources = [part.id for part in self.unfinished_parts] or [self.id]
            ends = [self.forecasts.get(each, self.spec.expected_end_at) for each in sources]
            return None if None in ends else max(now, *filter(None, ends))
        if not self.completed:
            return None
        done = self.completed + self.failed
        return now + (now - self.times[self.phase]) * (self.total - done) / done

    def is_on_track(self, now: float) -> bool | None:
        """Whether it will complete by its deadline, or has. None without one, or while unknown."""
        if (finish_by := self.spec.finish_by) is None:
            return None
        if self.finished_at is not None:
            return self.phase is Phase.COMPLETED and self.finished_at <= finish_by
        if self.stop or now > finish_by:
            return False
        expected = self.expected_end_at(now)
        return None if expected is None else expected <= finish_by

    def forgotten(self, now: float) -> bool:
        return self.forget_at is not None and now > self.forget_at

    def job_id(self, position: int, round: int | None = None) -> str:
        id = row_id(self.id, position, self.rounds.get(position, 0) if round is None else round)
        # The end of an id says which partition has it.
        return id[:-8] + self.id[-8:] if self.spec.partitions > 1 else id

    def next_round(self, position: int) -> int:
        return self.rounds.get(position, 0) + 1 if position in self.again else 0

    def takes_row(self, position: int, at: float) -> bool:
        in_turn = position == self.fed < self.total or position in self.again
        is_time = not self.awaits_start(at) and at <= self.expires_at
        return in_turn and is_time and self.phase is Phase.IN_PROGRESS


def full_path(url: object) -> object:
    """Azure's batches leave out the /v1. Whatever is no route's short form comes back as it is."""
    return _BY_SHORT_PATH.get(url, url) if isinstance(url, str) else url


def row_id(batch_id: str, position: int, round: int = 0) -> str:
    name = f"{batch_id} {position} {round}" if round else f"{batch_id} {position}"
    return f"job_{hashlib.sha256(name.encode()).hexdigest()[:32]}"
