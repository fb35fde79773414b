"""Each model's topic of events: publishes to it, and feeds its partitions to their views."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from ..core.roster import HEARTBEAT_S
from ..schemas import compact, wire
from ..schemas.errors import BrokerUnavailable, RecordTooLarge
from .client import LogClient, log_skipped
from .clocks import Clocks
from .log import Extent, Record


class EventSink(Protocol):
    def prepare(self, topic_id: str, start: int, end: int) -> None:
        """Whatever is slow in getting ready to resume. It is called on another thread."""
        ...

    def resume(self, topic_id: str, start: int, end: int) -> int:
        """The offset from which the sink wants the partition."""
        ...

    def apply(
        self, offset: int, at: float, events: Sequence[wire.Event | compact.Runs]
    ) -> None: ...

    def number_of(self, job_id: str) -> int | None: ...

    def tend(self) -> None:
        """Called once a second."""
        ...


class _SinkSubscriber(NamedTuple):
    sink: EventSink
    clocks: Clocks

    async def start(self, extent: Extent) -> int:
        await asyncio.to_thread(self.sink.prepare, *extent)
        return self.sink.resume(*extent)

    def take(self, record: Record) -> None:
        self.clocks.note_read(record.topic, record.offset, record.at)
        events, problems = compact.unpack(record.value)
        self.sink.apply(record.offset, record.at, events)
        for problem in problems:
            log_skipped(record, problem)


class _Written(NamedTuple):
    end: int
    # The size of each event that no record could hold, by its job.
    left_out: dict[str, int]


class Events:
    def __init__(self, client: LogClient) -> None:
        self.status = client.status
        self.pacer = client.pacer
        self._client = client
        self._sinks: dict[str, EventSink] = {}
        self._gathering: dict[str, tuple[list[compact.Outgoing], asyncio.Task[_Written]]] = {}

    async def follow(self, model: str, sinks: Mapping[int, EventSink]) -> None:
        """Returns once each sink has had all that its partition held before this call."""
        named = {self._client.topics.events(model, n): sink for n, sink in sinks.items()}
        await self.check_clocks(model, sinks)
        clocks = self.status.clocks
        await self._client.subscribe({n: _SinkSubscriber(s, clocks) for n, s in named.items()})
        self._sinks |= named
        for topic in named:
            clocks.follow(topic)

    def unfollow(self, model: str, partition: int) -> None:
        del self._sinks[topic := self._client.topics.events(model, partition)]
        self.status.clocks.unfollow(topic)
        self._client.unsubscribe(topic)

    async def publish(self, model: str, partition: int, events: Sequence[compact.Outgoing]) -> int:
        """Returns an offset past the events, once they are in the log and any sink has them.

        Calls that come while an earlier write is under way share a record. `RecordTooLarge` names
        the jobs whose events were left out for their size; the other events were written.
        """
        topic = self._client.topics.events(model, partition)
        if topic not in self._gathering:
            write = asyncio.create_task(self._write_gathered(topic))
            # Its callers may all have been cancelled by the time that it fails.
            write.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._gathering[topic] = ([], write)
        gathered, write = self._gathering[topic]
        gathered += events
        end, left_out = await asyncio.shield(write)
        if ids := left_out and left_out.keys() & {event.id for event in events}:
            raise RecordTooLarge(topic, max(left_out[n] for n in ids), ids)
        return end

    async def publish_each(self, model: str, events: Iterable[tuple[int, wire.Event]]) -> None:
        """Publishes each event to its partition. An error is raised once all writes have ended."""
        by_partition: dict[int, list[wire.Event]] = {}
        for partition, event in events:
            by_partition.setdefault(partition, []).append(event)
        writes = (self.publish(model, *each) for each in by_partition.items())
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def check_clocks(self, model: str, partitions: Iterable[int]) -> None:
        """Writes an empty record to each of these partitions whose clock is in doubt."""
        topics, clocks = self._client.topics, self.status.clocks
        doubted = [n for n in partitions if clocks.is_in_doubt(topics.events(model, n))]
        if doubted and self.status.connected:
            with suppress(BrokerUnavailable):
                await asyncio.gather(*(self.publish(model, each, []) for each in doubted))

    async def read_up_to(self, model: str, partition: int, end: int) -> None:
        await self._client.read_up_to(self._client.topics.events(model, partition), end)

    async def catch_up(self, model: str, partitions: Iterable[int]) -> None:
        """Fold every event that any process had published there before this call."""
        await self._client.catch_up(self._client.topics.events(model, n) for n in partitions)

    async def catch_up_all(self) -> None:
        """Folds every event that was published before this call, in all followed partitions."""
        await self._client.catch_up(self._sinks)

    async def watch_lag(self) -> None:
        """Asks where the partitions end, so that even a replica that never writes sees its lag."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self.status.connected:
                with suppress(BrokerUnavailable):
                    await self._client.ends(self._sinks)

    def tend(self) -> None:
        """Lets each sink do its periodic work. Call it once a second."""
        for sink in self._sinks.values():
            sink.tend()

    async def _write_gathered(self, topic: str) -> _Written:
        await self._client.writes.next_group()
        (events, _), sink = self._gathering.pop(topic), self._sinks.get(topic)
        number_of = sink.number_of if sink else None
        limit = self._client.record_limit(topic)
        packed = compact.pack(events, number_of, min(limit, wire.MAX_RECORD_BYTES))
        left_out = {some[0].id: len(record) for some, record in packed if len(record) > limit}
        writes = [
            self._client.append(topic, record) for _, record in packed if len(record) <= limit
        ]
        sent_at = time.monotonic()
        try:
            positions = [await writes[0]] if len(writes) == 1 else await asyncio.gather(*writes)
        except RecordTooLarge as error:
            # The limit has been lowered. Once it is known, the events may fit in smaller records.
            raise BrokerUnavailable(str(error)) from None
        end = 0
        if positions:
            self.status.clocks.note_write(topic, positions[-1], sent_at)
            end = positions[-1].offset + 1
        await self._client.read_up_to(topic, end)
        return _Written(end, left_out)
