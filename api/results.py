"""Gathers what a job's reply is made from: its ticket, and its files."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ..broker.tickets import BadTicket
from ..render.reading import Source, files_named
from ..render.replies import reply
from ..schemas.errors import Refusal
from ..schemas.fold import Delta, Status
from ..schemas.wire import Ticket
from ..store.files import FileStore
from .model_queue import Found

# A shorter job's reply is put together on the event loop.
_INLINE_TOKENS = 2000


class Results:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    async def ticket(self, found: Found) -> Ticket:
        try:
            return await found.queue.tickets.fetch(found.job.spec)
        except BadTicket as problem:
            raise Refusal(409, "bad_ticket", str(problem)) from None
        except OSError:
            raise _unavailable("The prompt") from None

    async def source(self, found: Found) -> Source:
        ticket = await self.ticket(found) if found.job.spec.shaped else None
        return Source(found.job, found.queue.model, ticket)

    async def load(self, source: Source, entries: Iterable[Status | Delta]) -> None:
        """Puts the files that these entries name in the place of any earlier ones."""
        source.files.clear()
        if source.ticket and (names := files_named(entries)):
            try:
                contents = await asyncio.to_thread(lambda: list(map(self._files.read, names)))
            except OSError as error:
                refusal = _unavailable("The log probabilities")
                if isinstance(error, FileNotFoundError):
                    refusal.retry_after_s = None
                raise refusal from None
            source.files.update(zip(names, contents, strict=True))

    async def reply(self, source: Source) -> dict[str, Any]:
        job = source.job
        if not job.ended:
            return reply(source)
        await self.load(source, job.journal)
        work = len(job.journal)
        if source.ticket:
            work += sum(job.positions) + (job.spec.prefill_tokens if source.shape.echo else 0)
        return reply(source) if work <= _INLINE_TOKENS else await asyncio.to_thread(reply, source)


def _unavailable(what: str) -> Refusal:
    message = f"{what} could not be read from the file store, which all processes must share."
    return Refusal(503, "file_store_unavailable", message, retry_after_s=5)
