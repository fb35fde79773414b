"""Each model's topic of events: publishes to it, and feeds it to that model's view."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from ..core.roster import HEARTBEAT_S
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, RecordTooLarge
from .client import LogClient, log_skipped
from .log import Extent, Record


class EventSink(Protocol):
    def prepare(self, topic_id: str, start: int, end: int) -> None:
        """Whatever is slow in getting ready to resume. It is called on another thread."""
        ...

    def resume(self, topic_id: str, start: int, end: int) -> int:
        """The offset from which the sink wants the topic."""
        ...

    def apply(self, offset: int, at: float, events: list[wire.Event]) -> None: ...

    def tend(self) -> None:
        """Called once a second."""
        ...


class _SinkSubscriber(NamedTuple):
    sink: EventSink

    async def start(self, extent: Extent) -> int:
        await asyncio.to_thread(self.sink.prepare, *extent)
        return self.sink.resume(*extent)

    def take(self, record: Record) -> None:
        events, problems = wire.decode_events(record.value)
        self.sink.apply(record.offset, record.at, events)
        for problem in problems:
            log_skipped(record, problem)


class Events:
    def __init__(self, client: LogClient, sinks: Mapping[str, EventSink]) -> None:
        self.status = client.status
        self._client = client
        self._topics = {model: client.topics.events(model) for model in sinks}
        self._gathering: dict[str, tuple[list[wire.Event], asyncio.Task[dict[str, int]]]] = {}
        for model, sink in sinks.items():
            client.subscribers[self._topics[model]] = _SinkSubscriber(sink)
            client.each_second.append(sink.tend)

    async def publish(self, model: str, events: list[wire.Event]) -> None:
        """Returns once the events are in the log and this process has folded them.

        Calls in one turn of the event loop share a record. `RecordTooLarge` names the jobs whose
        events were left out for their size; the other events were written.
        """
        if model not in self._gathering:
            write = asyncio.create_task(self._write_gathered(model))
            # Its callers may all have been cancelled by the time that it fails.
            write.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._gathering[model] = ([], write)
        gathered, write = self._gathering[model]
        gathered += events
        left_out = await asyncio.shield(write)
        if ids := left_out and left_out.keys() & {event.id for event in events}:
            raise RecordTooLarge(self._topics[model], max(left_out[n] for n in ids), ids)

    async def catch_up(self) -> None:
        """Fold every event that any process had published before this call."""
        for topic in self._topics.values():
            await self._client.catch_up(topic)

    async def watch_lag(self) -> None:
        """An API replica that writes nothing would not otherwise know that it is behind."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for topic in self._topics.values() if self.status.connected else ():
                with suppress(BrokerUnavailable):
                    await self._client.end(topic)

    async def _write_gathered(self, model: str) -> dict[str, int]:
        """Returns the size of each event that no record could hold, by its job."""
        topic, (events, _) = self._topics[model], self._gathering.pop(model)
        limit = self._client.record_limit(topic)
        records = wire.encode_events(events, min(limit, wire.MAX_RECORD_BYTES))
        left_out = {wire.decode_events(r)[0][0].id: len(r) for r in records if len(r) > limit}
        if left_out:
            self._client.doubt_limits()
        writes = [self._client.append(topic, each) for each in records if len(each) <= limit]
        try:
            positions = await asyncio.gather(*writes)
        except RecordTooLarge as error:
            # The limit has been lowered. Once it is known, the events may fit in smaller records.
            raise BrokerUnavailable(str(error)) from None
        if positions:
            await self._client.read_up_to(topic, positions[-1].offset + 1)
        return left_out
