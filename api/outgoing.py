"""Responses: errors, event streams, and noticing that a client has left."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..schemas.errors import Refusal
from ..schemas.fold import Delta, Status
from ..schemas.wire import encode
from .service import Found, Service

KEEP_ALIVE_S = 2.0

# A reader that is far behind gets the journal in pieces of this many entries.
_ENTRIES_AT_ONCE = 256


def error_response(refusal: Refusal, headers: Mapping[str, str] | None = None) -> JSONResponse:
    headers = dict(headers or {})
    if refusal.retry_after_s is not None:
        headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after_s)))
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(refusal.body(), refusal.status, headers)


def data_frame(data: object) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


async def follow_journal(
    service: Service, found: Found, start: int, frames: Callable[[int, Status | Delta], bytes]
) -> AsyncGenerator[bytes]:
    """Frames for the journal's entries until the job ends, and `b""` when a keep-alive is due.

    A stream holds only an index into the journal, so a slow reader buffers nothing here.
    """
    queue, job = found
    clock = asyncio.get_running_loop().time
    sent_at = clock()
    while start < len(job.journal) or not (job.ended or service.closing):
        if start >= len(job.journal):
            await queue.changed(job, sent_at + KEEP_ALIVE_S - clock())
        entries = job.journal[start : start + _ENTRIES_AT_ONCE]
        data = b"".join(frames(index, entry) for index, entry in enumerate(entries, start))
        start += len(entries)
        if data or clock() - sent_at >= KEEP_ALIVE_S - 0.01:
            sent_at = clock()
            yield data


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, but cancel it as soon as the client leaves."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.create_task(work), asyncio.create_task(listen())
    try:
        await asyncio.wait((working, listening), return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
    if working.done() and not working.cancelled():
        working.result()


class EventStream(StreamingResponse):
    """Server-sent events. `on_close` runs however the stream ends, even before its first byte."""

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        headers: Mapping[str, str],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames, headers={**headers, **unbuffered})
        self._frames = frames
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stream() -> None:
            async with aclosing(self._frames):
                await self.stream_response(send)

        try:
            await until_disconnect(receive, stream())
        finally:
            self._on_close()


def job_headers(found: Found) -> dict[str, str]:
    job = found.job
    return {"X-Job-Id": job.id, "X-Job-Lane": job.spec.lane, "X-Request-Id": job.id}
