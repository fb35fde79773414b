"""Answers a client that waits for its job: whole, or as a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response

from ...protocols.choices import JobStream
from ...protocols.lazy_json import LazyJson, frame
from ...protocols.output import Source, failure_of, files_named, reasoning_tokens_in
from ...protocols.registry import ADAPTERS
from ...protocols.streams import ReplyStream, Stream
from ...schemas.bodies.replies import Json, page_of
from ...schemas.errors import BrokerUnavailable, Refusal, shutting_down
from ...schemas.jobs import MAX_LIFE_S, Status
from ..http.outgoing import (
    DirectWriter,
    EventStream,
    error_response,
    job_headers,
    json_response,
    until_disconnect,
    written,
)
from ..http.turns import LoopTurns
from .describer import Describer
from .lookup import Found
from .preparer import Submitted
from .results import Results
from .sweeper import Sweeper
from .watchers import Watchers

KEEP_ALIVE_S = 2.0
LAST_EVENT_ID = "done"

# A reader that is this far behind takes turns with others, and gets this many entries in each.
_ENTRIES_BEHIND, _ENTRIES_AT_ONCE = 32, 256


@dataclass(frozen=True)
class Replies:
    results: Results
    describer: Describer
    watchers: Watchers
    sweeper: Sweeper
    turns: LoopTurns

    async def answer(self, request: Request, submitted: Submitted, is_keyed: bool) -> Response:
        """Answers a new job's request. If the client waits and then leaves, it cancels the job."""
        job, model, results = submitted.found.job, submitted.found.model.name, self.results
        adapter, headers = ADAPTERS[job.spec.url], job_headers(job, submitted.request_id)

        def cancel_unless_ended() -> None:
            if job.spec.waiter and not job.ended:
                self.sweeper.abandon(model, job.spec, "Its client's connection was closed.")

        try:
            source = await results.source(submitted.found)
            headers |= source.headers
            if submitted.is_streamed:
                stream = adapter.stream(source, submitted.stream_options)
                return self.stream(source, stream, headers, cancel_unless_ended)
            if not job.spec.waiter:
                # A worker may have claimed it already, but only a repeat should show that.
                reply = await results.reply(source) if is_keyed else adapter.receipt(source)
                return json_response(reply, headers=headers)
            await until_disconnect(request.receive, self.watchers.ended(model, job, MAX_LIFE_S))
        except BaseException:
            cancel_unless_ended()
            raise
        cancel_unless_ended()
        if (refusal := self._failure(source)) is None:
            return json_response(await results.reply(source), headers=headers)
        if refusal.retry_after_s is None:
            # OpenAI's clients would otherwise send the request twice more.
            headers["x-should-retry"] = "false"
        return error_response(adapter, refusal, headers)

    async def describe(self, found: Found, with_result: bool = True) -> Json:
        return (await self._described(found, with_result))[0]

    async def show(self, found: Found) -> Response:
        public, headers = await self._described(found, with_result=True)
        return json_response(public, headers=headers)

    async def announce(self, found: Found, with_result: bool = True) -> Response:
        public, headers = await self._described(found, with_result)
        if public["result"] is None:
            # The job stands, so its client must hear of it even if its ticket cannot be read now.
            with suppress(Refusal, BrokerUnavailable):
                headers = (await self.results.source(found)).headers
        headers |= job_headers(found.job) | {"Location": f"/v1/jobs/{found.job.id}"}
        return json_response(public, 202, headers)

    async def listing(self, jobs: list[Found], limit: int, with_results: bool = True) -> Response:
        page = []
        for found in jobs[:limit]:
            await self.turns.wait(found.job.spec.tenant)
            spec = found.job.spec
            has_files = (spec.needs_ticket or spec.pool) and files_named(found.job.journal)
            page.append(await self.describe(found, with_result=with_results and not has_files))
        return json_response(page_of(page, [each.job.id for each in jobs], limit))

    def stream(
        self,
        source: Source,
        stream: ReplyStream,
        headers: dict[str, str],
        on_close: Callable[[], None] | None = None,
    ) -> EventStream:
        async def ending() -> LazyJson:
            return stream.ending(self._failure(source))

        frames = partial(self._follow, source, stream, ending)
        return EventStream(frames, ADAPTERS[source.job.spec.url].error_frame, headers, on_close)

    async def job_events(self, found: Found, start: int) -> EventStream:
        async def ending() -> LazyJson:
            if not found.job.ended:
                return LazyJson(b"")
            return frame(await self.describe(found), f"id: {LAST_EVENT_ID}\nevent: done\n")

        source = await self.results.source(found)
        stream = JobStream(source, ADAPTERS[found.job.spec.url].delta_format(source), start)
        frames, headers = partial(self._follow, source, stream, ending), job_headers(found.job)
        return EventStream(frames, lambda refusal: frame(refusal.body()), headers | source.headers)

    async def _described(self, found: Found, with_result: bool) -> tuple[Json, dict[str, str]]:
        """The job, and the headers of its result if it has one."""
        if not (with_result and found.job.status is Status.COMPLETED):
            return self.describer.job(found).model_dump(), {}
        source = await self.results.source(found)
        result = await self.results.reply(source)
        public = self.describer.job(found, reasoning_tokens_in(result)).model_dump()
        return public | {
            "result": result,
            "ignored": source.options.ignored or None,
        }, source.headers

    async def _follow(
        self,
        source: Source,
        stream: Stream,
        ending: Callable[[], Awaitable[LazyJson]],
        writer: DirectWriter | None,
    ) -> AsyncGenerator[bytes]:
        """The stream's events until the job ends, apart from those that go straight to `writer`.

        A stream holds only an index into the journal, so a slow reader buffers nothing here.
        """
        job, clock = source.job, asyncio.get_running_loop().time
        start, sent_at = stream.reads_from, clock()

        def write_new_entries() -> bool:
            nonlocal start, sent_at
            keeps_up = 0 < len(job.journal) - start <= _ENTRIES_BEHIND and not job.ended
            if not (keeps_up and writer and writer.is_ready()):
                return False
            if data := stream.frames(start, *job.journal[start:]).text:
                writer.write_chunk(data)
                sent_at = clock()
            start = len(job.journal)
            return True

        # Log probabilities may have to be read from a file, and written out on a thread.
        handle = None if source.has_scores else write_new_entries
        while start < len(job.journal) or not (job.ended or self.watchers.is_closed):
            if start >= len(job.journal):
                timeout_s = sent_at + KEEP_ALIVE_S - clock()
                await self.watchers.changed(source.model.name, job, timeout_s, handle)
            elif len(job.journal) - start > _ENTRIES_BEHIND:
                await self.turns.wait(job.spec.tenant)
            entries = job.journal[start : start + _ENTRIES_AT_ONCE]
            await self.results.load(source, () if job.spec.pool else entries)
            encoded = stream.frames(start, *entries)
            start += len(entries)
            if encoded.text or clock() - sent_at >= KEEP_ALIVE_S - 0.01:
                async for data in written(encoded):
                    yield data or stream.keep_alive
                sent_at = clock()
        async for data in written(await ending()):
            yield data

    def _failure(self, source: Source) -> Refusal | None:
        """Why a job that a client waited for has not completed."""
        if source.job.status is Status.COMPLETED:
            return None
        if source.job.error is None:
            return shutting_down()
        refusal = failure_of(source.job.error)
        if refusal.code == "shed":
            refusal.reason = "capacity"
            refusal.retry_after_s = self.describer.seconds_until_room(source.model.name)
        return refusal
