"""Fetches a job's ticket when it is claimed or retried. Until then the prompt stays in the log."""

import asyncio
from collections.abc import Callable

from ..schemas import wire
from ..schemas.lanes import Lane
from .log import Record
from .member import Member

_CACHED_RECORDS = 4096
_CACHED_BYTES = 16 * 1024 * 1024


class BadTicket(Exception):
    """The job can never run. The message is for its client."""


class Tickets:
    def __init__(self, member: Member, model: str, read_file: Callable[[str], bytes]) -> None:
        self._member = member
        self._model = model
        self._read_file = read_file
        # Reads bring the records that follow too, and those are usually wanted next.
        self._ahead: dict[tuple[str, int], bytes] = {}
        self._ahead_bytes = 0
        self._reading = asyncio.Lock()

    def prefetch(self, lane: Lane) -> None:
        """Read this lane's tickets as they are written, which saves each claim a seek."""
        self._member.tail(self._member.topics.jobs(self._model, lane), self._keep)

    async def fetch(self, spec: wire.Accepted) -> wire.Ticket:
        """Raises `BadTicket`, or `BrokerUnavailable` or `OSError` if a later try may succeed."""
        data = await self._record(spec)
        try:
            if name := wire.decode(data, wire.TicketHeader).file:
                data = await asyncio.to_thread(self._read_file, name)
            ticket = wire.decode(data, wire.Ticket)
        except FileNotFoundError:
            raise BadTicket(
                "The prompt is not in this file store; all processes need the same --files-url."
            ) from None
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
            for record in records[1:]:
                self._keep(record)
            return records[0].value

    def _keep(self, record: Record) -> None:
        if (record.topic, record.offset) not in self._ahead:
            self._ahead[record.topic, record.offset] = record.value
            self._ahead_bytes += len(record.value)
        while len(self._ahead) > _CACHED_RECORDS or self._ahead_bytes > _CACHED_BYTES:
            self._take(next(iter(self._ahead)))

    def _take(self, key: tuple[str, int]) -> bytes:
        self._ahead_bytes -= len(self._ahead[key])
        return self._ahead.pop(key)
