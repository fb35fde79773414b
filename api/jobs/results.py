"""Gathers what a job's reply is made from: its ticket, and its files."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...broker.tickets import BadTicket, Tickets
from ...protocols.output import Source, files_named
from ...protocols.registry import ADAPTERS
from ...schemas.errors import Refusal
from ...schemas.jobs import Delta, Status
from ...schemas.wire import Ticket
from ...store.files import FileStore
from ..http.turns import Threads
from ..store_errors import store_refusal
from .lookup import Found

# A shorter job's reply is put together on the event loop.
_INLINE_TOKENS = 2000


@dataclass(frozen=True)
class Results:
    tickets: Tickets
    files: FileStore
    threads: Threads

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
        sampling = source.ticket and source.ticket.sampling
        is_scored = sampling and (sampling.logprobs, sampling.prompt_logprobs) != (None, None)
        if is_scored and (names := files_named(entries)):
            try:
                contents = await asyncio.to_thread(lambda: list(map(self.files.read, names)))
            except OSError as error:
                refusal = store_refusal(error, "The log probabilities could not be read")
                if isinstance(error, FileNotFoundError):
                    refusal.retry_after_s = None
                raise refusal from None
            source.files.update(zip(names, contents, strict=True))

    async def reply(self, source: Source) -> dict[str, Any]:
        job, reply = source.job, ADAPTERS[source.job.spec.url].reply
        if not job.ended:
            return reply(source)
        await self.load(source, job.journal)
        work = len(job.journal)
        if source.ticket:
            work += sum(job.positions) + (job.spec.prefill_tokens if source.options.echo else 0)
        if work <= _INLINE_TOKENS:
            return reply(source)
        return await self.threads.run(job.spec.tenant, lambda: reply(source))
