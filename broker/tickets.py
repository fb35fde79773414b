"""Fetches a job's ticket when it is needed. Until then the prompt stays in the log."""

import asyncio
from collections.abc import Callable

from ..schemas import wire
from ..schemas.lanes import Lane
from .client import Member
from .log import Record

_CACHED_RECORDS = 4096
_CACHED_BYTES = 16 * 1024 * 1024


class BadTicket(Exception):
    """The job can never run. The message is for its client."""


class Tickets:
    """With `reuse`, a ticket stays in the cache after it is fetched."""

    def __init__(
        self, member: Member, model: str, read_file: Callable[[str], bytes], reuse: bool = False
    ) -> None:
        self._reuse = reuse
        self._member = member
        self._model = model
        self._read_file = read_file
        # Reads bring the records that follow too, and those are usually wanted next.
        self._ahead: dict[tuple[str, int], bytes] = {}
        self._ahead_bytes = 0
        self._reading = asyncio.Lock()

    def prefetch(self, lane: Lane) -> None:
        """Read this lane's tickets as they are written, which saves each claim a seek."""
        self._member.tail(self._member.topics.jobs(self._model, lane), self._on_record)

    async def fetch(self, spec: wire.Accepted) -> wire.Ticket:
        """Raises `BadTicket`, or `BrokerUnavailable` or `OSError` if a later try may succeed."""
        data = await self._record(spec)
        try:
            if name := wire.decode(data, wire.TicketHeader).file:
                data = await asyncio.to_thread(self._read_file, name)
            ticket = wire.decode(data, wire.Ticket)
        except FileNotFoundError:
            raise BadTicket("The prompt is no longer in the file store.") from None
        except wire.Undecodable as problem:
            raise BadTicket(f"The job's ticket cannot be read: {problem}.") from None
        shape = (ticket.id, ticket.n, tuple(map(len, ticket.prompts)))
        if shape != (spec.id, spec.n, spec.prompt_lengths):
            raise BadTicket("The ticket in the log belongs to another job.")
        return ticket

    async def _record(self, spec: wire.Accepted) -> bytes:
        topic = self._member.topics.jobs(self._model, spec.lane)
        wanted = (topic, spec.ticket_offset)
        if wanted in self._ahead:
            return self._take(wanted)
        async with self._reading:
            if wanted in self._ahead:
                return self._take(wanted)
            records = await asyncio.to_thread(self._member.log.read_at, *wanted)
            if not records:
                raise BadTicket("The job's ticket is no longer in the log.")
            for record in reversed(records) if self._reuse else records[1:]:
                self._on_record(record)
            return records[0].value

    def keep(self, topic: str, offset: int, record: bytes) -> None:
        if (topic, offset) not in self._ahead:
            self._ahead[topic, offset] = record
            self._ahead_bytes += len(record)
        while len(self._ahead) > _CACHED_RECORDS or self._ahead_bytes > _CACHED_BYTES:
            self._ahead_bytes -= len(self._ahead.pop(next(iter(self._ahead))))

    def _on_record(self, record: Record) -> None:
        self.keep(record.topic, record.offset, record.value)

    def _take(self, key: tuple[str, int]) -> bytes:
        record = self._ahead.pop(key)
        self._ahead_bytes -= len(record)
        if self._reuse:
            self.keep(*key, record)
        return record
