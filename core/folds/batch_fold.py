"""The fold for batches. Like a job's, it is pure, and an event that is not valid changes nothing.

Rows are fed in one fixed order, and each event names the position that it continues from. So any
replica may feed or collect at any time, and every row still gets exactly one outcome.
"""

from msgspec.structs import replace

from ...schemas import wire
from ...schemas.batches import CLOSING_PHASES, BatchState, Phase
from ...schemas.jobs import HORIZON_S, MODEL_CHANGED, JobState, Status

# The totals that a part reports, under the names that both it and the report have for them.
REPORTED = (
    *("completed", "failed", "cancelled", "expired"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
)


def row_cancellations(batch: BatchState) -> list[wire.Event]:
    return [wire.Cancelled(batch.job_id(n), "Its batch has stopped.") for n in batch.open]


def fold_batch(batch: BatchState | None, event: wire.BatchEvent, at: float) -> BatchState | None:
    """Returns the batch, changed in place, or None if the event was void."""
    if isinstance(event, wire.BatchCreated):
        is_free = batch is None or batch.forgotten(at)
        return _created(event, at) if is_free and at - event.sent_at <= HORIZON_S else None
    if batch is None or batch.ended:
        return None
    match event:
        case wire.BatchValidated() if batch.phase is Phase.VALIDATING:
            batch.rows_file, batch.total = event.rows_file, event.total
            if event.parts:
                batch.parts, batch.parts_among, batch.fed = (
                    event.parts,
                    event.partitions,
                    event.total,
                )
            _enter(batch, Phase.IN_PROGRESS, at)
        case wire.PartReported() if _is_news(batch, event):
            _add_report(batch, event)
            if not (batch.stop or batch.unfinished_parts):
                _enter(batch, Phase.FINALIZING, at)
        case wire.BatchRescheduled() if batch.is_open and event.number > batch.times_rescheduled:
            batch.times_rescheduled, batch.forecasts = event.number, {}
            batch.spec = replace(
                batch.spec, finish_by=event.finish_by, expected_end_at=event.expected_end_at
            )
        case wire.BatchForecast() if event.number == batch.times_rescheduled:
            batch.forecasts[event.source] = event.expected_end_at
        case wire.RowRefused() if batch.takes_row(event.position, at):
            batch.uncollected[event.position] = event
            batch.fed += event.position == batch.fed
            batch.again.discard(event.position)
            batch.failed += 1
        case wire.BatchCollected() if _is_next_segment(batch, event):
            batch.segments.append(event.segment)
            batch.reasoning_tokens += event.reasoning_tokens
            for position in event.positions:
                batch.uncollected.pop(position, None)
            if not (
                batch.stop or batch.completed + batch.failed < batch.total or batch.uncollected
            ):
                _enter(batch, Phase.FINALIZING, at)
        case wire.BatchCancelled() if batch.phase not in CLOSING_PHASES:
            _stop(batch, Phase.CANCELLED)
            _enter(batch, Phase.CANCELLING, at)
        case wire.BatchExpired() if batch.phase not in CLOSING_PHASES and at > batch.expires_at:
            _stop(batch, Phase.EXPIRED)
            _enter(batch, Phase.FINALIZING, at)
        case wire.BatchFinished() if batch.is_collected:
            count_unrun(batch, batch.total - batch.fed)
            # A part's stay, for a reader who has seen its whole before its last report.
            batch.finished_at, batch.segments = at, batch.segments if batch.spec.part_of else []
            batch.parts, batch.reports, batch.forecasts = (), {}, {}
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
        if job.status in (Status.CANCELLED, Status.EXPIRED):
            # A batch that expires cancels its rows.
            is_expired = batch.stop is Phase.EXPIRED if batch.stop else job.status is Status.EXPIRED
            batch.expired += is_expired
            batch.cancelled += not is_expired
        batch.input_tokens += job.prompt_tokens if job.attempt else 0
        batch.output_tokens += job.output_tokens
        batch.cached_tokens += job.cached_tokens


def count_unrun(batch: BatchState, rows: int) -> None:
    """Counts rows that will never run, since the batch has stopped."""
    batch.failed += rows
    batch.cancelled += rows * (batch.stop is Phase.CANCELLED)
    batch.expired += rows * (batch.stop is Phase.EXPIRED)


def ended_by(batch: BatchState, event: wire.BatchEvent, at: float) -> BatchState | None:
    """A copy of the batch as an event that ends it would leave it. None if the event is void."""
    return fold_batch(replace(batch, times=dict(batch.times)), event, at)


def _created(event: wire.BatchCreated, at: float) -> BatchState:
    batch = BatchState(event, at)
    if whole := event.part_of:
        batch.rows_file, batch.total = whole.part.rows_file, whole.part.total
        _enter(batch, Phase.IN_PROGRESS, at)
    return batch


def _is_news(batch: BatchState, report: wire.PartReported) -> bool:
    last = batch.reports.get(report.part)
    if last is None:
        return any(part.id == report.part for part in batch.parts)
    is_further = report.completed + report.failed > last.completed + last.failed
    return not last.segment and (is_further or report.segment is not None)


def _add_report(batch: BatchState, report: wire.PartReported) -> None:
    last = batch.reports.get(report.part) or wire.PartReported(batch.id, report.part)
    for name in REPORTED:
        setattr(batch, name, getattr(batch, name) + getattr(report, name) - getattr(last, name))
    batch.reports[report.part] = report
    if report.segment:
        batch.segments.append(report.segment)


def _is_next_segment(batch: BatchState, event: wire.BatchCollected) -> bool:
    is_next = event.number == len(batch.segments) and bool(event.positions)
    return is_next and all(position in batch.uncollected for position in event.positions)


def _stop(batch: BatchState, ending: Phase) -> None:
    batch.stop = ending
    batch.uncollected |= dict.fromkeys(sorted(batch.again))
    count_unrun(batch, len(batch.again))
    batch.again.clear()


def _enter(batch: BatchState, phase: Phase, at: float) -> None:
    batch.phase = phase
    batch.times[phase] = at
