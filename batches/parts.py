"""The events by which a large batch runs as parts, one in each partition.

A part is a batch of its own that no client sees. It reports its totals to the whole, and at last
its results. Every event here is safe to repeat.
"""

from msgspec.structs import replace

from ..core.folds.batch_fold import REPORTED, count_unrun
from ..core.partitions.layout import Address, Layout
from ..schemas import wire
from ..schemas.batches import BatchState, Phase

_LEAST_ROWS = 64

Placed = tuple[int, wire.Event]


def addresses(batch: BatchState, rows: int, layout: Layout) -> list[Address]:
    """Evenly over the partitions. None for a batch that is too small to be worth splitting."""
    count = min(layout.count, rows // _LEAST_ROWS)
    spread = (batch.spec.partition + n * layout.count // count for n in range(count))
    return [layout.new_address("batch", n % layout.count) for n in spread] if count > 1 else []


def orders(batch: BatchState, now: float) -> list[Placed]:
    """Creates each part that has not reported yet, and passes on a cancellation or a deadline."""
    silent = (part for part in batch.parts if part.id not in batch.reports)
    events: list[Placed] = [(part.partition, _creation(batch, part, now)) for part in silent]
    if number := batch.times_rescheduled:
        # A part shows by its next forecast that it has heard.
        events += (
            (part.partition, wire.BatchRescheduled(part.id, number, batch.spec.finish_by))
            for part in batch.unfinished_parts
            if part.id not in batch.forecasts
        )
    return events + (cancellations(batch) if batch.stop is Phase.CANCELLED else [])


def cancellations(batch: BatchState) -> list[Placed]:
    return [(part.partition, wire.BatchCancelled(part.id)) for part in batch.unfinished_parts]


def report(part: BatchState, results: wire.Segment | None = None) -> Placed:
    """With `results`, the last. Rows that never ran then count as failed."""
    whole = part.spec.part_of
    assert whole is not None
    if results:
        part = replace(part)
        count_unrun(part, part.total - part.completed - part.failed)
    totals = {name: getattr(part, name) for name in REPORTED}
    return whole.partition, wire.PartReported(whole.id, part.id, **totals, segment=results)


def _creation(batch: BatchState, part: wire.BatchPart, now: float) -> wire.BatchCreated:
    return replace(
        batch.spec,
        id=part.id,
        window_s=max(0.0, batch.expires_at - max(now, batch.starts_at)),
        sent_at=now,
        metadata=None,
        request_digest=None,
        notify=False,
        expected_end_at=None,
        partition=part.partition,
        partitions=batch.parts_among,
        part_of=wire.PartOf(batch.id, batch.spec.partition, batch.created_at, part),
    )
