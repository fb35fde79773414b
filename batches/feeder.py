"""Takes batches from their file to their results, with only a window of each one's rows queued."""

import asyncio
import heapq
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from ..broker.control import Control
from ..broker.events import Events
from ..broker.waiting import wait_for_event
from ..core.folds.batch_fold import ended_by, row_cancellations
from ..core.roster import Roster
from ..protocols.lazy_json import LazyJson
from ..schemas import wire
from ..schemas.batches import BatchState, Phase
from ..schemas.errors import BrokerUnavailable, Refusal
from ..store.batch_archive import BatchArchive
from ..store.files import FileStore
from ..store.views import Views
from . import parts
from .files import BatchFiles, StoredRow
from .rows import BatchRows

logger = logging.getLogger("fairlane.feeder")

_TICK_S = 0.25
_RETRY_S = 1.0

# One feed takes at most this many rows, and stops at this many bytes of them.
_FEED_ROWS = 256
_FEED_BYTES = 4 * 1024 * 1024

# Outcomes go to the file store when there are this many, or this often.
_SEGMENT_ROWS = 500
_SEGMENT_S = 60.0

# A part reports this often, and a whole repeats its orders to those that have not obeyed.
_REPORT_S, _ORDER_S = 1.0, 5.0


class Feeder:
    """Every API replica has one for each model. The fold makes it harmless if two take a batch."""

    def __init__(
        self,
        *,
        model: str,
        views: Views,
        files: FileStore,
        rows: BatchRows,
        events: Events,
        control: Control,
        roster: Roster,
        max_body_bytes: int,
    ) -> None:
        self.model = model
        self.views = views
        self.files = files
        self.archive = BatchArchive(files)
        self.rows = rows
        self.events = events
        self.control = control
        self.roster = roster
        self.max_body_bytes = max_body_bytes
        # Validating takes a thread, and some memory for each row.
        self.validating = asyncio.Semaphore(2)
        self._feeds: dict[str, _Feed] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                for batch in self.views.batches().values():
                    if batch.id not in self._feeds and self.is_ours(batch):
                        self._feeds[batch.id] = _Feed(self, batch)
                        tasks.create_task(self._see_through(batch))
                await wait_for_event(self._changed, 4 * _TICK_S)

    def is_ours(self, batch: BatchState) -> bool:
        view = self.views.followed.get(partition := batch.spec.partition)
        if self.files.is_wrong or view is None or view.batches.get(batch.id) is not batch:
            return False
        return self.roster.feeds(self.model, partition, batch.id, batch.spec.lora)

    def on_change(self, batch: BatchState) -> None:
        feed = self._feeds.get(batch.id)
        if feed or batch.phase is Phase.VALIDATING or (batch.spec.part_of and not batch.fed):
            (feed.changed if feed else self._changed).set()

    async def _see_through(self, batch: BatchState) -> None:
        feed = self._feeds[batch.id]
        while not batch.ended and self.is_ours(batch):
            feed.changed.clear()
            try:
                self.events.status.require_connection()
                if not await feed.step():
                    await wait_for_event(feed.changed, _TICK_S)
            except (BrokerUnavailable, OSError, Refusal) as error:
                if not (isinstance(error, BrokerUnavailable) or batch.ended):
                    logger.error("batch %s is held up: %s", batch.id, error)
                feed = self._feeds[batch.id] = _Feed(self, batch)
                await asyncio.sleep(_RETRY_S)
        if batch.ended:
            # If one part has failed it, the others are of no more use.
            with suppress(BrokerUnavailable):
                await self.events.publish_each(self.model, parts.cancellations(batch))
            with suppress(OSError):
                await asyncio.to_thread(feed.files.delete)
                # Only now, since a part can fail it too, and it has no results that could be lost.
                if batch.phase is Phase.FAILED and not batch.spec.part_of:
                    await asyncio.to_thread(self.archive.put, self.model, batch)
        del self._feeds[batch.id]


class _Feed:
    """One batch. Each step decides from the fold alone, so a crash loses nothing."""

    def __init__(self, feeder: Feeder, batch: BatchState) -> None:
        self.changed = asyncio.Event()
        self.files = BatchFiles(feeder.files, batch)
        self._feeder = feeder
        self._batch = batch
        self._unread: Iterator[StoredRow] | None = None
        # Rows that were read and are perhaps not yet fed, and the position of the first.
        self._rows: deque[StoredRow] = deque()
        self._position = 0
        self._collected_at = time.monotonic()
        # What it last told its parts or its whole, and when.
        self._told: tuple[object, float] = (None, -math.inf)

    async def step(self) -> bool:
        """False if there is nothing to do for now."""
        batch = self._batch
        try:
            return await self._step()
        except FileNotFoundError:
            # Another replica may have finished the batch and tidied up.
            await self._feeder.events.catch_up(self._feeder.model, [batch.spec.partition])
            message = "A file that this batch needs has expired, was deleted, or was lost."
            error = wire.LineError("file_not_found", message)
            if (whole := batch.spec.part_of) and not batch.ended:
                await self._tell([(whole.partition, wire.BatchFailed(whole.id, (error,)))])
            await self._fail(wire.BatchFailed(batch.id, (error,)))
            return True

    async def _step(self) -> bool:
        feeder, batch = self._feeder, self._batch
        is_late = feeder.events.status.now() > batch.expires_at + _TICK_S
        if batch.is_open and is_late and not 0 < batch.total == batch.completed:
            await self._publish(wire.BatchExpired(batch.id))
        elif batch.phase is Phase.VALIDATING:
            await self._validate()
        elif batch.stop and batch.open:
            await self._publish(*row_cancellations(batch))
        elif batch.is_collected:
            await self._finish()
        elif news := self._news():
            await self._tell(news)
        elif self._should_collect():
            await self._collect()
        elif count := self._room():
            return await (self._feed_again(count) if batch.again else self._feed(count))
        else:
            return False
        return True

    async def _validate(self) -> None:
        feeder, batch = self._feeder, self._batch
        if batch.spec.request_digest:
            await asyncio.to_thread(feeder.archive.forget_namesake, batch)
        async with feeder.validating:
            verdict = await asyncio.to_thread(
                self.files.validate, feeder.max_body_bytes, feeder.control.layout
            )
        await (self._fail if isinstance(verdict, wire.BatchFailed) else self._publish)(verdict)

    async def _fail(self, event: wire.BatchEvent) -> None:
        await self._publish(*row_cancellations(self._batch), event)

    async def _finish(self) -> None:
        feeder, batch = self._feeder, self._batch
        ending = wire.BatchFinished(batch.id)
        if not batch.spec.part_of:
            await asyncio.to_thread(self.files.publish_results)
            if ended := ended_by(batch, ending, feeder.events.status.now()):
                await asyncio.to_thread(feeder.archive.put, feeder.model, ended)
        elif results := await asyncio.to_thread(self.files.join_results):
            await self._tell([parts.report(batch, results)])
        await self._publish(ending)

    def _news(self) -> list[parts.Placed]:
        """What is due to be said to its parts, or to its whole."""
        batch, (told, told_at), now = self._batch, self._told, time.monotonic()
        order = (batch.phase, batch.times_rescheduled)
        if batch.parts and (told != order or now - told_at > _ORDER_S):
            self._told = (order, now)
            return parts.orders(batch, self._feeder.events.status.clocks.latest())
        ended = batch.completed + batch.failed
        if batch.spec.part_of and told != ended and now - told_at > _REPORT_S:
            self._told = (ended, now)
            return [parts.report(batch)]
        return []

    def _room(self) -> int:
        feeder, batch = self._feeder, self._batch
        position = min(batch.again, default=batch.fed)
        if not batch.takes_row(position, feeder.events.status.now()):
            return 0
        if not feeder.views[partition := batch.spec.partition].is_writable:
            return 0
        workers = feeder.roster.workers_of(feeder.model, frozenset({partition}))
        slots = sum(each.slots for each in workers.values())
        cap = feeder.control.policy.queue.max_batch_rows * len(feeder.views.followed)
        room = feeder.rows.windows(batch).room(batch, slots, cap // feeder.control.layout.count)
        return min(room, self._most_at_once())

    def _most_at_once(self) -> int:
        """A replica reserves a budget only for its own parts, and all parts feed at once."""
        spec = self._batch.spec
        tenant = self._feeder.control.policy.tenants.get(spec.tenant)
        is_shared = spec.part_of and tenant and tenant.tokens_per_month
        return max(1, _FEED_ROWS // spec.partitions) if is_shared else _FEED_ROWS

    async def _feed(self, count: int) -> bool:
        start = self._batch.fed
        while self._rows and self._position < start:
            self._rows.popleft()
            self._position += 1
        if self._unread is None or self._position < start:
            self._unread, self._position = self.files.rows(start), start
        if not self._rows:
            self._rows.extend(await asyncio.to_thread(_some, self._unread))
        rows = dict(enumerate(islice(self._rows, count), start))
        return await self._feeder.rows.submit(self._batch, rows)

    async def _feed_again(self, count: int) -> bool:
        wanted = heapq.nsmallest(count, self._batch.again)
        span = zip(range(wanted[0], wanted[-1] + 1), self.files.rows(wanted[0]), strict=False)
        rows = await asyncio.to_thread(_some, (row for at, row in span if at in wanted))
        return await self._feeder.rows.submit(self._batch, dict(zip(wanted, rows, strict=False)))

    def _should_collect(self) -> bool:
        batch = self._batch
        is_last = not (batch.open or batch.again) and (batch.stop or batch.fed == batch.total)
        is_due = time.monotonic() - self._collected_at > _SEGMENT_S
        return len(batch.uncollected) >= (1 if is_last or is_due else _SEGMENT_ROWS)

    async def _collect(self) -> None:
        batch, rows = self._batch, self._feeder.rows
        number, positions = len(batch.segments), []
        lines: dict[bool, list[LazyJson]] = {True: [], False: []}
        size = reasoning_tokens = 0
        for position in list(islice(batch.uncollected, 2 * _SEGMENT_ROWS)):
            if size > _FEED_BYTES or position not in batch.uncollected:
                break
            line, succeeded, reasoning = await rows.result(batch, position)
            lines[succeeded].append(line)
            reasoning_tokens += reasoning
            positions.append(position)
            size += len(line.text) + 8 * line.values
            await asyncio.sleep(0)

        def put(pieces: list[LazyJson]) -> str | None:
            chunks = chain.from_iterable(each.chunks() for each in pieces)
            return self.files.put_lines(chunks) if pieces else None

        segment = await asyncio.to_thread(lambda: wire.Segment(put(lines[True]), put(lines[False])))
        await self._publish(
            wire.BatchCollected(batch.id, number, tuple(positions), segment, reasoning_tokens)
        )
        self._collected_at = time.monotonic()

    async def _publish(self, *events: wire.Event) -> None:
        await self._tell([(self._batch.spec.partition, each) for each in events])

    async def _tell(self, events: list[parts.Placed]) -> None:
        await self._feeder.events.publish_each(self._feeder.model, events)


def _some(rows: Iterator[StoredRow]) -> list[StoredRow]:
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        size += len(row.body)
        if len(taken) == _FEED_ROWS or size > _FEED_BYTES:
            break
    return taken
