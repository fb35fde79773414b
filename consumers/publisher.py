"""Writes jobs' output to the log, many jobs to a record."""

import asyncio
import logging
from collections.abc import Callable

from ..broker.events import Events
from ..schemas.compact import Outgoing
from ..schemas.errors import BrokerUnavailable, RecordTooLarge
from ..store.files import FileStore
from .attempt import Attempt
from .spiller import Spiller

logger = logging.getLogger("fairlane.worker")

# Steps that come quicker than this share a record. Each record costs every reader milliseconds of
# CPU, whatever its size, and no one reads a stream faster than this.
_EVERY_S = 0.06


class Publisher:
    def __init__(
        self, events: Events, model: str, files: FileStore, on_lost: Callable[[Attempt], None]
    ) -> None:
        self._spiller = Spiller(files, self._write)
        self._events = events
        self._model = model
        self._on_lost = on_lost
        # By job, the attempts whose output goes into the next record.
        self.waiting: dict[str, Attempt] = {}
        self._due = asyncio.Event()
        self._writing = asyncio.Lock()
        self._written_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, attempt: Attempt) -> None:
        self.waiting[attempt.job.id] = attempt
        if attempt.is_pressing:
            self._due.set()

    def discard(self, attempt: Attempt) -> None:
        self.waiting.pop(attempt.job.id, None)
        self._spiller.discard(attempt)

    def end_step(self, now: float) -> None:
        """Publishes a step's output, or holds it briefly if a record has just been written."""
        if not self.waiting:
            return
        if abs(now - self._written_at) >= _EVERY_S:
            self._due.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_EVERY_S, self._due.set)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._spiller.run())
            while True:
                await self._due.wait()
                self._due.clear()
                await self._flush()

    async def finish(self) -> None:
        """Write all that is left."""
        await self._flush()
        await self._spiller.finish()

    async def _flush(self) -> None:
        """Writes what is waiting, after the last write. So a slow broker gets larger records."""
        async with self._writing:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            attempts, self.waiting = list(self.waiting.values()), {}
            now = self._written_at = self._events.status.now()
            drained = {attempt: attempt.drain(now) for attempt in attempts}
            direct = {
                attempt: e for attempt, e in drained.items() if not self._spiller.take(attempt, e)
            }
            await self._write(list(direct), [each for events in direct.values() for each in events])

    async def _write(self, attempts: list[Attempt], events: list[Outgoing]) -> None:
        partitions = {attempt.job.spec.partition for attempt in attempts}
        if len(partitions) > 1:
            groups = ([a for a in attempts if a.job.spec.partition == n] for n in partitions)
            await asyncio.gather(*(self._write(some, _events_of(some, events)) for some in groups))
        elif events:
            await self._write_to(partitions.pop(), attempts, events)

    async def _write_to(
        self, partition: int, attempts: list[Attempt], events: list[Outgoing]
    ) -> None:
        try:
            try:
                await self._events.publish(self._model, partition, events)
            except RecordTooLarge as error:
                # Another attempt would only meet the same limit.
                refusal, failed = error.refusal(), (r for r in attempts if r.job.id in error.ids)
                ends = [attempt.failure(refusal.code, refusal.message) for attempt in failed]
                await self._events.publish(self._model, partition, ends)
        except BrokerUnavailable as error:
            logger.warning("%d jobs will resume from the log: %s", len(attempts), error)
            for attempt in attempts:
                self._on_lost(attempt)


def _events_of(attempts: list[Attempt], events: list[Outgoing]) -> list[Outgoing]:
    ids = {attempt.job.id for attempt in attempts}
    return [event for event in events if event.id in ids]
