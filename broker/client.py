"""One process's use of the log: it appends, and hands each topic's records to its subscriber."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Protocol

from ..core.roster import HEARTBEAT_S
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, FatalError, RecordTooLarge, StartOver
from .log import WRITE_TIMEOUT_S, Extent, Log, Position, Record, split_name
from .pacing import FetchPacer, Writes
from .reading import read_records
from .status import LogStatus
from .topics import Topics
from .waiting import patiently

logger = logging.getLogger("fairlane.log")

_CHECK_TOPICS_EVERY_S = 5.0

# A new subscriber's history is read apart, so that it holds up no other topic. It joins the others
# after a round of at most this many records.
_NEARLY_CURRENT = 200


class Subscriber(Protocol):
    async def start(self, extent: Extent) -> int:
        """The offset from which it wants the topic."""
        ...

    def take(self, record: Record) -> None:
        """Takes the next record. If this raises `Undecodable`, the record is skipped."""
        ...


@asynccontextmanager
async def _promptly(complaint: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            yield
    except TimeoutError:
        raise BrokerUnavailable(complaint) from None


def log_skipped(record: Record, problem: wire.Undecodable) -> None:
    logger.warning("skipped offset %d of %s: %s", record.offset, record.topic, problem)


def _hand(subscriber: Subscriber, record: Record) -> None:
    try:
        subscriber.take(record)
    except wire.Undecodable as problem:
        log_skipped(record, problem)


class LogClient:
    """The log, for one event loop. Its coroutines raise `BrokerUnavailable` within seconds."""

    def __init__(self, log: Log, topics: Topics) -> None:
        self.log = log
        self.topics = topics
        self.status = LogStatus()
        # Set once all that the first subscribers' topics held at start-up has been read.
        self.has_started = asyncio.Event()
        # How many partitions the log says that there are, and how many have been seen to exist.
        self.partitions = self._ensured = 1
        self.pacer = FetchPacer()
        self.writes = Writes(log)
        self._ensuring = asyncio.Lock()
        self._models: list[str] = []
        self._subscribers: dict[str, Subscriber] = {}
        self._resubscribed = asyncio.Event()
        self._next: dict[str, int] = {}
        self._progress = asyncio.Event()
        self._record_limits: dict[str, int] = {}

    async def run(
        self,
        models: list[str],
        subscribers: Mapping[str, Subscriber],
        heartbeat: Callable[[], Awaitable[Position]],
    ) -> None:
        """Follows the log until cancelled. Each heartbeat shows that the broker is up."""
        self._models, self._subscribers = models, dict(subscribers)

        async def set_up() -> tuple[dict[str, str], dict[str, int]]:
            needed = self.topics.needed_for(models)
            await asyncio.to_thread(self.log.ensure, needed)
            ids = await asyncio.to_thread(self.log.topic_ids, [each.name for each in needed])
            if len(ids) < len(needed):
                raise BrokerUnavailable("a topic has just been deleted")
            self._record_limits = await asyncio.to_thread(self.log.record_limits, list(ids))
            await self._beat(heartbeat)
            self._next, ends = await self._start(subscribers)
            return ids, ends

        try:
            ids, ends = await patiently(set_up)
        except BrokerUnavailable as error:
            raise FatalError(f"cannot set up the topics: {error}") from error
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow())
            tasks.create_task(self._keep_beating(heartbeat))
            tasks.create_task(self._watch_topics(ids))
            while any(self._next[topic] < end for topic, end in ends.items()):
                await self._progress.wait()
            self.has_started.set()

    async def ensure_partitions(self, count: int, is_fatal: bool = True) -> None:
        """Gives the topics that many partitions. If `is_fatal`, a refusal is a `FatalError`."""
        async with self._ensuring:
            if self._ensured < count:
                needed = self.topics.needed_for(self._models, count)
                try:
                    await asyncio.to_thread(self.log.ensure, needed)
                except FatalError as error:
                    raise (error if is_fatal else BrokerUnavailable(str(error))) from None
                self._ensured = count

    async def subscribe(self, subscribers: Mapping[str, Subscriber]) -> None:
        """Adds subscribers, and returns once they have had all that their topics now hold."""
        offsets, ends = await self._start(subscribers)
        while behind := {topic: at for topic, at in offsets.items() if at < ends[topic]}:
            count = sum(ends[topic] - at for topic, at in behind.items())
            async with aclosing(read_records(self.log, dict(behind))) as records:
                while behind:
                    _hand(subscribers[(record := await anext(records)).topic], record)
                    offsets[record.topic] = record.offset + 1
                    if offsets[record.topic] >= ends[record.topic]:
                        behind.pop(record.topic, None)
            if count > _NEARLY_CURRENT:
                with suppress(BrokerUnavailable):
                    ends = await asyncio.to_thread(self.log.ends, list(ends))
        self._subscribers.update(subscribers)
        self._next.update(offsets)
        self._resubscribed.set()

    def unsubscribe(self, topic: str) -> None:
        del self._subscribers[topic], self._next[topic]
        self.status.lag.forget(topic)
        self._resubscribed.set()
        self._note_progress()

    def record_limit(self, topic: str) -> int:
        return self._record_limits.get(split_name(topic)[0], sys.maxsize)

    async def append(self, topic: str, value: bytes, key: bytes | None = None) -> Position:
        if self._ensured < self.partitions and split_name(topic)[1] >= self._ensured:
            await self.ensure_partitions(self.partitions, is_fatal=False)
        # Checked here where possible, since a broker's refusal fails other writes too.
        if len(value) > self.record_limit(topic):
            raise RecordTooLarge(topic, len(value))
        position = await self.writes.send(topic, value, key)
        self._note_end(topic, position.offset + 1)
        return position

    async def read_up_to(self, topic: str, end: int) -> None:
        """Waits until the topic's subscriber, if it has one, has had every record before `end`."""

        def is_read() -> bool:
            return self._next.get(topic, end) >= end

        if not is_read():
            self.pacer.fetch_quickly_until(is_read)
            async with _promptly("this process is behind in reading the log"):
                while not is_read():
                    await self._progress.wait()

    async def catch_up(self, topics: Iterable[str]) -> None:
        """Returns once all that was in the topics before this call has been read."""
        for topic, end in (await self.ends(topics)).items():
            await self.read_up_to(topic, end)

    async def ends(self, topics: Iterable[str]) -> dict[str, int]:
        async with _promptly("it is not answering"):
            names = list(topics)
            ends = await asyncio.to_thread(self.log.ends, names) if names else {}
        for topic, end in ends.items():
            self._note_end(topic, end)
        return ends

    async def _start(
        self, subscribers: Mapping[str, Subscriber]
    ) -> tuple[dict[str, int], dict[str, int]]:
        """The offset from which each subscriber wants its topic, and where each topic now ends."""
        extents = await asyncio.to_thread(self.log.extents, list(subscribers))
        offsets = {topic: await each.start(extents[topic]) for topic, each in subscribers.items()}
        return offsets, {topic: each.end for topic, each in extents.items()}

    def _note_end(self, topic: str, end: int) -> None:
        if self._next.get(topic, end) < end:
            self.status.lag.note_end(topic, end)

    async def _beat(self, heartbeat: Callable[[], Awaitable[Position]]) -> None:
        sent_at = time.monotonic()
        self.status.clocks.note_heartbeat(await heartbeat(), sent_at)
        self.status.connected = True

    def _note_progress(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _follow(self) -> None:
        """Starts a new reader at each change of topics, which goes on where the last one was."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._resubscribed.clear()
                reading = tasks.create_task(self._read())
                await self._resubscribed.wait()
                reading.cancel()

    async def _read(self) -> None:
        async with aclosing(read_records(self.log, dict(self._next), self.pacer)) as records:
            async for record in records:
                if self._resubscribed.is_set():
                    return
                if record.offset < self._next[record.topic]:
                    raise StartOver(f"topic {record.topic} was deleted, or has lost records")
                _hand(self._subscribers[record.topic], record)
                self._next[record.topic] = record.offset + 1
                self.status.lag.note_read(record.topic, record.offset + 1)
                self._note_progress()

    async def _watch_topics(self, ids: dict[str, str]) -> None:
        while True:
            await asyncio.sleep(_CHECK_TOPICS_EVERY_S)
            with suppress(BrokerUnavailable):
                found = await asyncio.to_thread(self.log.topic_ids, list(ids))
                if gone := [topic for topic in ids if found.get(topic) != ids[topic]]:
                    raise StartOver(f"topic {gone[0]} was deleted")
                self._record_limits = await asyncio.to_thread(self.log.record_limits, list(ids))
                await asyncio.to_thread(self.log.add_copies)

    async def _keep_beating(self, heartbeat: Callable[[], Awaitable[Position]]) -> None:
        status = self.status
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            was_connected = status.connected
            try:
                await self._beat(heartbeat)
            except BrokerUnavailable as error:
                status.connected, status.complaint = False, str(error)
                if was_connected:
                    logger.warning("the broker is not answering: %s", error)
            else:
                if not was_connected:
                    logger.info("the broker is answering again")
