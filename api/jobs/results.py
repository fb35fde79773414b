"""Gathers what a job's reply is made from: its ticket, and its files."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ...broker.tickets import BadTicket, Tickets
from ...protocols.output import Source, files_named
from ...protocols.registry import ADAPTERS
from ...schemas.errors import Refusal
from ...schemas.jobs import Delta, Status
from ...schemas.wire import Ticket
from ...store.block_cache import BlockCache
from ...store.files import FileStore
from ..http.turns import Threads
from ..store_errors import store_refusal
from .lookup import Found

# A shorter job's reply is put together on the event loop.
_INLINE_TOKENS = 2000
# Longer jobs share one thread. Two busy threads pass the GIL between them, past the event loop.
_LONG_TOKENS = 32_000


class Results:
    def __init__(self, tickets: Tickets, files: FileStore, threads: Threads) -> None:
        self.tickets = tickets
        self.files = files
        self.threads = threads
        self._for_long_jobs = Threads(1, "read-long")
        # A batch's rows are collected in about the order in which they were written.
        self._blocks = BlockCache(files)

    async def ticket(self, found: Found) -> Ticket:
        try:
            return await self.tickets.fetch(found.model.name, found.job.spec)
        except BadTicket as problem:
            raise Refusal(409, "bad_ticket", str(problem)) from None
        except OSError as error:
            raise store_refusal(error, "The prompt could not be read") from None

    async def source(self, found: Found) -> Source:
        ticket = await self.ticket(found) if found.job.spec.needs_ticket else None
        return Source(found.job, found.model, ticket)

    async def load(self, source: Source, entries: Iterable[Status | Delta]) -> None:
        """Puts the files that these entries name in the place of any earlier ones."""
        source.files.clear()
        if (source.job.spec.pool or source.ticket) and (places := files_named(entries)):
            read = self._blocks.read if source.job.spec.row else self.files.read
            try:
                contents = await asyncio.to_thread(
                    lambda: [read(each.file or "", *each.span or ()) for each in places]
                )
            except OSError as error:
                what = "vectors" if source.job.spec.pool else "log probabilities"
                refusal = store_refusal(error, f"The {what} could not be read")
                if isinstance(error, FileNotFoundError):
                    refusal.retry_after_s = None
                raise refusal from None
            source.files.update(zip(places, contents, strict=True))

    async def reply(self, source: Source) -> dict[str, Any]:
        job, reply = source.job, ADAPTERS[source.job.spec.url].reply
        if not job.ended:
            return reply(source)
        await self.load(source, job.journal)
        work = len(job.journal)
        if source.ticket and not job.spec.pool:
            work += sum(job.positions) + (job.spec.prefill_tokens if source.options.echo else 0)
        if work <= _INLINE_TOKENS:
            return reply(source)
        threads = self.threads if work <= _LONG_TOKENS else self._for_long_jobs
        return await threads.run(job.spec.tenant, lambda: reply(source))
