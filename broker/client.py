"""One process's seat at the log: it follows events, heartbeats and policy, and writes its own."""

import asyncio
import logging
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Protocol

from msgspec.structs import replace
from pydantic import ValidationError

from ..core.roster import HEARTBEAT_S, LEASE_S, Roster
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, FatalError, RecordTooLarge, StartOver
from ..schemas.lanes import Lane
from ..schemas.policy import Policy
from .follower import follow
from .lag import Lag
from .log import WRITE_TIMEOUT_S, Log, Position, Record
from .topics import Topics

logger = logging.getLogger("fairlane.log")

POLICY_KEY = b"policy"
_PAUSE_KEYS = {f"pause.{lane}".encode(): lane for lane in Lane}

# Enough to hold the latest heartbeat of every process, without reading the topic's whole past.
_RECENT_HEARTBEATS = 1000

_CHECK_TOPICS_EVERY_S = 5.0

# The policy's record remembers this many files, and as many revoked keys.
_POLICY_HISTORY = 1000


class EventSink(Protocol):
    def prepare(self, topic_id: str, start: int, end: int) -> None:
        """Whatever is slow in getting ready to resume. It is called on another thread."""
        ...

    def resume(self, topic_id: str, start: int, end: int) -> int:
        """The offset from which the sink wants the topic."""
        ...

    def apply(self, offset: int, at: float, events: list[wire.Event]) -> None: ...

    def tend(self) -> None:
        """Called at each heartbeat."""
        ...


@asynccontextmanager
async def _promptly(complaint: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            yield
    except TimeoutError:
        raise BrokerUnavailable(complaint) from None


class Member:
    """Used from one event loop. Its coroutines raise `BrokerUnavailable` within seconds."""

    def __init__(self, log: Log, topics: Topics, role: str, lease_s: float = LEASE_S) -> None:
        self.log = log
        self.topics = topics
        self.id = f"{role}-{uuid.uuid4().hex[:12]}"
        self.roster = Roster(self.id)
        self.policy = Policy()
        self.policy_record: wire.PolicyRecord | None = None
        self.control: dict[bytes, bytes] = {}
        self.paused: frozenset[Lane] = frozenset()
        # Workers set these, and they go out with each heartbeat.
        self.capacity: wire.Capacity | None = None
        self.load = wire.Load()
        # API replicas set this once they are ready: their copy of each model.
        self.fronts: dict[str, wire.Fingerprint] = {}
        self.has_wrong_store: Callable[[], bool] = lambda: False
        self.on_control: Callable[[bytes, bytes], None] = lambda key, value: None
        self.lag = Lag()
        # Set once everything that was in the log at start-up has been read.
        self.caught_up = asyncio.Event()
        self.connected = False
        self._complaint = "it is not answering"
        self._sinks: dict[str, EventSink] = {}
        self._tails: dict[str, Callable[[Record], None]] = {}
        self._gathering: dict[str, tuple[list[wire.Event], asyncio.Task[dict[str, int]]]] = {}
        self._next: dict[str, int] = {}
        self._progress = asyncio.Event()
        self._clock_offset = time.time() - time.monotonic()
        self._lease_s = lease_s
        self._leaving = False
        self._record_limits: dict[str, int] = {}
        self._limits_are_in_doubt = False

    @property
    def offer(self) -> wire.Capacity | None:
        """A worker's capacity as it is now."""
        state = {"draining": self.roster.is_told_to_drain, "wrong_store": self.has_wrong_store()}
        return self.capacity and replace(self.capacity, **state)

    def now(self) -> float:
        """The broker's clock, by which deadlines are judged."""
        return time.monotonic() + self._clock_offset

    async def run(self, sinks: Mapping[str, EventSink]) -> None:
        """Feed each model's events to its sink, until cancelled."""
        topics = self.topics
        self._sinks = {topics.events(model): sink for model, sink in sinks.items()}
        try:
            needed = topics.needed_for(list(sinks))
            await asyncio.to_thread(self.log.ensure, needed)
            ids = await asyncio.to_thread(self.log.topic_ids, [each.name for each in needed])
            self._record_limits = await asyncio.to_thread(self.log.record_limits, list(ids))
            await self._beat()
            ends = {}
            for topic in (topics.control, topics.heartbeats, *self._sinks, *self._tails):
                extent = await asyncio.to_thread(self.log.extent, topic)
                _, start, ends[topic] = extent
                if sink := self._sinks.get(topic):
                    await asyncio.to_thread(sink.prepare, *extent)
                    start = sink.resume(*extent)
                elif topic == topics.heartbeats:
                    start = max(start, ends[topic] - _RECENT_HEARTBEATS)
                elif topic in self._tails:
                    start = ends[topic]
                self._next[topic] = start
        except BrokerUnavailable as error:
            raise FatalError(f"cannot set up the topics: {error}") from error
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow(ends))
            tasks.create_task(self._keep_beating())
            tasks.create_task(self._watch_topics(ids))
            tasks.create_task(self._watch_ends())

    def require_connection(self) -> None:
        if not self.connected:
            raise BrokerUnavailable(self._complaint)

    async def append(self, topic: str, value: bytes, key: bytes | None = None) -> Position:
        try:
            # Known beforehand where possible, since a broker's refusal fails other writes too.
            if len(value) > self._record_limits.get(topic, len(value)):
                raise RecordTooLarge(topic, len(value))
            async with _promptly("a write was not acknowledged in time"):
                position = await asyncio.wrap_future(self.log.append(topic, value, key))
        except RecordTooLarge:
            self._limits_are_in_doubt = True
            raise
        self._note_end(topic, position.offset + 1)
        return position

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
            raise RecordTooLarge(self.topics.events(model), max(left_out[n] for n in ids), ids)

    def tail(self, topic: str, listener: Callable[[Record], None]) -> None:
        """Call before `run`, to be given the records that are written to a topic from then on."""
        self._tails[topic] = listener

    async def set_control(self, key: bytes, value: bytes) -> None:
        position = await self.append(self.topics.control, value, key)
        await self._read_up_to(self.topics.control, position.offset + 1)

    async def set_policy(self, policy: Policy, file: tuple[str, Policy] | None = None) -> None:
        """`file` has the digest and the settings of the file whose edit this is, if it is one."""
        record = self.policy_record or wire.PolicyRecord(wire.VERSION, {})
        if file:
            files = (*record.files, file[0])[-_POLICY_HISTORY:]
            record = replace(record, files=files, file=file[1].as_json(only_stated=True))
        else:
            removed = (*record.revoked, *self.policy.tenant_by_key_hash)
            revoked = tuple(key for key in removed if key not in policy.tenant_by_key_hash)
            record = replace(record, revoked=revoked[-_POLICY_HISTORY:])
        record = replace(record, policy=policy.as_json(only_stated=True))
        await self.set_control(POLICY_KEY, wire.encode(record))

    async def set_paused(self, lane: Lane, paused: bool) -> None:
        key = next(key for key, each in _PAUSE_KEYS.items() if each is lane)
        await self.set_control(key, wire.encode(wire.Pause(wire.VERSION, paused)))

    async def order_drain(self, worker: str, drain: bool) -> None:
        """It goes in a heartbeat, since it means nothing once that worker's process has ended."""
        await self._beat({worker: drain})

    async def catch_up(self) -> None:
        """Fold every event that any process had published before this call."""
        for topic in self._sinks:
            await self._read_up_to(topic, await self._end(topic))

    async def catch_up_on_control(self) -> None:
        await self._read_up_to(self.topics.control, await self._end(self.topics.control))

    async def leave(self) -> None:
        """Spare the others the wait for this process's lease to run out."""
        self._leaving = True
        if self.connected:
            with suppress(BrokerUnavailable):
                await self._beat()

    async def _write_gathered(self, model: str) -> dict[str, int]:
        """Returns the size of each event that no record could hold, by its job."""
        topic, (events, _) = self.topics.events(model), self._gathering.pop(model)
        limit = self._record_limits.get(topic, sys.maxsize)
        records = wire.encode_events(events, min(limit, wire.MAX_RECORD_BYTES))
        left_out = {wire.decode_events(r)[0][0].id: len(r) for r in records if len(r) > limit}
        self._limits_are_in_doubt |= bool(left_out)
        writes = [self.append(topic, record) for record in records if len(record) <= limit]
        try:
            positions = await asyncio.gather(*writes)
        except RecordTooLarge as error:
            # The limit has been lowered. Once it is known, the events may fit in smaller records.
            raise BrokerUnavailable(str(error)) from None
        if positions:
            await self._read_up_to(topic, positions[-1].offset + 1)
        return left_out

    async def _read_up_to(self, topic: str, end: int) -> None:
        async with _promptly("this process is behind in reading the log"):
            while self._next[topic] < end:
                await self._progress.wait()

    async def _follow(self, ends: dict[str, int]) -> None:
        async with aclosing(follow(self.log, dict(self._next))) as records:
            while True:
                if not self.caught_up.is_set() and all(self._next[t] >= ends[t] for t in ends):
                    self.caught_up.set()
                record = await anext(records)
                self._take(record)
                self._next[record.topic] = record.offset + 1
                self.lag.note_read(record.topic, record.offset + 1)
                self._progress.set()
                self._progress.clear()

    def _take(self, record: Record) -> None:
        problems: list[wire.Undecodable] = []
        try:
            if sink := self._sinks.get(record.topic):
                events, problems = wire.decode_events(record.value)
                sink.apply(record.offset, record.at, events)
            elif listener := self._tails.get(record.topic):
                listener(record)
            elif record.topic == self.topics.heartbeats:
                self.roster.hear(wire.decode(record.value, wire.Heartbeat), record.at)
            elif record.key == POLICY_KEY:
                self._take_policy(record.value)
            elif lane := _PAUSE_KEYS.get(record.key or b""):
                is_paused = wire.decode(record.value, wire.Pause).paused
                self.paused = self.paused | {lane} if is_paused else self.paused - {lane}
            elif record.key:
                self.control[record.key] = record.value
                self.on_control(record.key, record.value)
        except wire.Undecodable as problem:
            problems = [problem]
        for problem in problems:
            logger.warning("skipped offset %d of %s: %s", record.offset, record.topic, problem)

    def _take_policy(self, value: bytes) -> None:
        try:
            record = wire.decode(value, wire.PolicyRecord)
            self.policy = Policy.model_validate(record.policy, extra="ignore")
        except (wire.Undecodable, ValidationError):
            # Going on under an older policy could honour a key that has been revoked.
            raise FatalError("the policy in the log is one that this release cannot read") from None
        self.policy_record = record

    async def _beat(self, drain: dict[str, bool] | None = None) -> None:
        state = (self._lease_s, self.offer, self._leaving, tuple(self.fronts), self.load, drain)
        copies = (self.fronts or None, self.has_wrong_store())
        beat = wire.Heartbeat(wire.VERSION, self.id, *state, *copies)
        position = await self.append(self.topics.heartbeats, wire.encode(beat))
        self._clock_offset = position.at - time.monotonic()
        self.connected = True

    async def _watch_topics(self, ids: dict[str, str]) -> None:
        while True:
            await asyncio.sleep(_CHECK_TOPICS_EVERY_S)
            with suppress(BrokerUnavailable):
                found = await asyncio.to_thread(self.log.topic_ids, list(ids))
                if gone := [topic for topic in ids if found.get(topic) != ids[topic]]:
                    raise StartOver(f"topic {gone[0]} was deleted")
                if self._limits_are_in_doubt:
                    self._record_limits = await asyncio.to_thread(self.log.record_limits, list(ids))
                    self._limits_are_in_doubt = False

    async def _watch_ends(self) -> None:
        """An API replica that writes nothing would not otherwise know that it is behind."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for topic in self._sinks if self.fronts and self.connected else ():
                with suppress(BrokerUnavailable):
                    await self._end(topic)

    async def _end(self, topic: str) -> int:
        async with _promptly("it is not answering"):
            end = await asyncio.to_thread(self.log.end, topic)
        self._note_end(topic, end)
        return end

    def _note_end(self, topic: str, end: int) -> None:
        if self._next.get(topic, end) < end:
            self.lag.note_end(topic, end)

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            for sink in self._sinks.values():
                sink.tend()
            was_connected = self.connected
            try:
                await self._beat()
            except BrokerUnavailable as error:
                self.connected, self._complaint = False, str(error)
                if was_connected:
                    logger.warning("the broker is not answering: %s", error)
            else:
                if not was_connected:
                    logger.info("the broker is answering again")
