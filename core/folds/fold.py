"""The fold: a job's state as a pure function of its events, in log order.

Every process reads the same events and applies the same rules, so all agree on a job's state
without talking to each other. The only times are the broker's stamp on each event, and those in it.

Any process may write any event, late or twice. `RULES` says when an event is valid and what it
then does; any other event is void, and changes nothing. Two conditions carry the promises. A
worker owns a job for one numbered attempt, and only the owner's events count, which fences off a
worker that was paused. And a job that has ended can only be deleted, so it has one outcome.

A job with a `start_at` is scheduled until an `eligible` event bears a stamp at or after that time.
Until then it can only be moved or ended on request, so no process's clock can start it early.

Two kinds of event have their rules beside that table. `accepted` has no job yet, so `is_admissible`
looks at its partition. `output` comes in runs, many at a time, which `fold_output` applies.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...schemas import wire
from ...schemas.batches import BatchState
from ...schemas.compact import Run
from ...schemas.jobs import DEAD_LETTER, HORIZON_S, Choice, Delta, JobState, Problem, Status
from ...schemas.lanes import Lane
from .progress import Progress

_KEPT_MOVES = 20

_Owned = Run | wire.Completed | wire.Released | wire.Failed


class Rule(NamedTuple):
    """When an event is valid, and what it does. Each takes the job, the event and its stamp."""

    is_valid: Callable[[JobState, Any, float], bool]
    apply: Callable[[JobState, Any, float], None]


def fold(job: JobState | None, event: wire.Event, at: float) -> JobState | None:
    """Apply an event stamped `at`. Returns the job, changed in place, or None if it was void."""
    if isinstance(event, wire.Accepted):
        id_is_free = job is None or job.forgotten(at)
        if not id_is_free or at - event.sent_at > HORIZON_S:
            return None
        choices = [Choice() for _ in range(event.choices)]
        is_scheduled = event.start_at is not None and at < event.start_at
        return JobState(event, at, choices, [Status.QUEUED], is_scheduled=is_scheduled)
    if job is None:
        return None
    if isinstance(event, wire.Output):
        return fold_output(event.worker, [(job, Run.of(event))], at).jobs.get(job.id)
    rules = RULES_ONCE_ENDED if job.ended else RULES_WHILE_SCHEDULED if job.is_scheduled else RULES
    rule = rules.get(type(event))
    if rule is None or not rule.is_valid(job, event, at):
        return None
    # The clock may have stepped back, but a job's own times stay in order.
    last = job.finished_at or job.started_at or (job.moves[-1][0] if job.moves else job.created_at)
    rule.apply(job, event, max(at, last))
    return job


def fold_output(
    worker: str, runs: Iterable[tuple[JobState, Run]], at: float, with_text: bool = True
) -> Progress:
    """Apply one worker's runs to their jobs. Without text, the journals are left as they are."""
    progress = Progress(worker)
    for job, run in runs:
        if _continues_its_choice(job, run):
            progress.add(job, run)
            _append(job, run, at, with_text)
        elif run.event is None:
            # A write that is repeated may have grown, so each of its events counts by itself.
            for part in map(Run.of, run.events()):
                if _continues_its_choice(job, part):
                    progress.add(job, part)
                    _append(job, part, at, with_text)
    return progress


def is_admissible(
    event: wire.Accepted | wire.BatchCreated,
    at: float,
    partitions: int,
    batches: Mapping[str, BatchState],
    used_ids: Mapping[str, float],
) -> bool:
    """Whether a partition with this state can take a new job or batch."""
    # Its key has another partition by now, where a repeat may already have been accepted.
    if event.request_digest is not None and event.partitions < partitions:
        return False
    if isinstance(event, wire.Accepted) and (row := event.row):
        if (batch := batches.get(row.batch)) is None or not batch.takes_row(row.position, at):
            return False
        if row.round != batch.next_round(row.position):
            return False
    return at > used_ids.get(event.id, -1)


def may_repeat(event: wire.Accepted, last_sent_at: float) -> bool:
    """Whether its id may be that of an ended job, given when the latest such job was sent.

    Only an Idempotency-Key leads to the same id again, since a batch takes each row once. Any other
    repeat is a copy of the first event, and has its `sent_at`.
    """
    return event.request_digest is not None or (not event.row and event.sent_at <= last_sent_at)


def expiry(job: JobState, waited_s: float = 0.0) -> wire.TtlExpired | wire.TimedOut:
    """The event to write once the job's deadline has passed, or the writer has timed it so long."""
    kind = wire.TtlExpired if job.deadline < job.finish_by else wire.TimedOut
    return kind(job.id, waited_s)


def left_behind(job: JobState) -> JobState:
    """A copy that has ended, for what counts unfinished jobs in a partition that is given up."""
    copy = replace(job, attempt=0)
    _end(copy, 0.0, Status.CANCELLED)
    return copy


def _from_owner(job: JobState, event: _Owned, at: float) -> bool:
    return event.worker == job.owner and event.attempt == job.attempt


def _continues_its_choice(job: JobState, run: Run) -> bool:
    if not _from_owner(job, run, 0) or not 0 <= run.choice < len(job.choices):
        return False
    choice = job.choices[run.choice]
    in_place = run.position == choice.position and choice.finish_reason is None
    # Without a token an output would not move the position, and could apply twice.
    moves_on = run.token_ids or (run.event and (run.event.rows or run.event.finish_reason))
    return in_place and bool(moves_on)


def _follows_all_output(job: JobState, event: wire.Completed, at: float) -> bool:
    finished = all(choice.finish_reason for choice in job.choices)
    return _from_owner(job, event, at) and finished and event.positions == job.positions


def _note(job: JobState, at: float, what: str, where: str = "") -> None:
    job.moves = (*job.moves, (at, what, where))[-_KEPT_MOVES:]


def _join_line(job: JobState, event: wire.Eligible, at: float) -> None:
    _note(job, at, "eligible")
    job.is_scheduled = False


def _start(job: JobState, event: wire.Started, at: float) -> None:
    _note(job, at, "started", event.worker)
    job.attempt, job.owner = event.attempt, event.worker
    if job.started_at is None:
        job.started_at = at
    if job.status is not Status.RUNNING:
        job.status = Status.RUNNING
        job.journal.append(Status.RUNNING)


def _append(job: JobState, run: Run, at: float, with_text: bool) -> None:
    choice, event = job.choices[run.choice], run.event
    job.crashes = 0
    choice.token_ids += run.token_ids
    if event is None:
        if with_text:
            job.journal += map(Delta, repeat(run.choice), run.texts, run.sizes, repeat(None))
        return
    if job.began_at is None and event.advance:
        # A worker knows the broker's clock only roughly.
        job.began_at = max(job.started_at or 0.0, min(event.began_at or at, at))
    choice.rows += event.rows
    choice.cached_tokens += event.cached_tokens
    choice.finish_reason, choice.stop_reason = event.finish_reason, event.stop_reason
    choice.usage = event.usage
    if with_text:
        added = (event.choice, event.text, len(event.token_ids), event.finish_reason)
        job.journal.append(Delta(*added, event.scores, event.prompt_scores))


def _requeue_or_give_up(job: JobState, event: wire.Released, at: float) -> None:
    _note(job, at, "crashed" if event.crashed else "released", event.worker)
    if event.crashed and job.is_suspect:
        message = f"The job was present at {job.crashes + 1} crashes in a row, the last alone."
        _end(job, at, Status.FAILED, Problem(DEAD_LETTER, message))
    else:
        job.status, job.owner = Status.QUEUED, None
        job.crashes += event.crashed
        job.journal.append(Status.QUEUED)


def _move(job: JobState, event: wire.Moved, at: float) -> None:
    _note(job, at, "moved", event.lane.value)
    if event.lane is not job.spec.lane and not (job.attempt or job.is_scheduled):
        job.changed_lane_at = at
    job.times_moved = event.number
    job.spec = replace(
        job.spec,
        lane=event.lane,
        priority=event.priority,
        ttl_s=event.ttl_s,
        demoted=event.demoted,
        first_lane=job.spec.ticket_lane,
    )


def _may_be_shed(job: JobState, event: wire.Shed, at: float) -> bool:
    # It may have moved up since it was picked.
    is_promoted = job.times_moved and job.spec.lane is Lane.INTERACTIVE
    return not (job.attempt or job.spec.has_own_place or is_promoted)


def _end(job: JobState, at: float, status: Status, error: Problem | None = None) -> None:
    job.status, job.error, job.finished_at, job.owner = status, error, at, None
    job.is_scheduled = False


def _ends(status: Status, code: str, message: str) -> Callable[[JobState, wire.Event, float], None]:
    """The effect of an event that ends a job. `message` may name fields of `job` and `event`."""
    return lambda job, event, at: _end(
        job, at, status, Problem(code, message.format(job=job, event=event))
    )


_NOT_STARTED = "The job did not start within its ttl_s of {job.spec.ttl_s:g}."
_NOT_FINISHED = "The job did not finish within its timeout_s of {job.spec.timeout_s:g}."
_SHED = "The queue was full, and a more urgent job took this one's place."
_UNREADABLE = "An event of this job cannot be read: {event.problem}."

RULES: dict[type[wire.Event], Rule] = {
    wire.Started: Rule(
        lambda job, e, at: e.attempt == job.attempt + 1 and at <= job.deadline, _start
    ),
    wire.Released: Rule(_from_owner, _requeue_or_give_up),
    wire.Completed: Rule(_follows_all_output, lambda job, e, at: _end(job, at, Status.COMPLETED)),
    wire.Failed: Rule(
        _from_owner, lambda job, e, at: _end(job, at, Status.FAILED, Problem(e.code, e.message))
    ),
    wire.Cancelled: Rule(lambda *_: True, _ends(Status.CANCELLED, "cancelled", "{event.message}")),
    wire.TtlExpired: Rule(
        lambda job, e, at: job.attempt == 0 and (at > job.start_by or e.waited_s > job.spec.ttl_s),
        _ends(Status.EXPIRED, "ttl_expired", _NOT_STARTED),
    ),
    wire.TimedOut: Rule(
        lambda job, e, at: at > job.finish_by or e.waited_s > job.spec.timeout_s,
        _ends(Status.EXPIRED, "timed_out", _NOT_FINISHED),
    ),
    wire.Shed: Rule(_may_be_shed, _ends(Status.FAILED, "shed", _SHED)),
    wire.Moved: Rule(
        lambda job, e, at: e.number == job.times_moved + 1 and at <= job.deadline, _move
    ),
    wire.Unreadable: Rule(lambda *_: True, _ends(Status.FAILED, "unreadable_event", _UNREADABLE)),
}
RULES_WHILE_SCHEDULED: dict[type[wire.Event], Rule] = {
    wire.Eligible: Rule(lambda job, e, at: at >= job.eligible_at, _join_line),
    **{kind: RULES[kind] for kind in (wire.Moved, wire.Cancelled, wire.Unreadable)},
}
RULES_ONCE_ENDED: dict[type[wire.Event], Rule] = {
    wire.Deleted: Rule(
        lambda job, e, at: not (job.deleted_at or job.forgotten(at)),
        lambda job, e, at: setattr(job, "deleted_at", at),
    ),
}
