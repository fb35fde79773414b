"""Responses: errors, event streams, and noticing that a client has left."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ...protocols.adapter import Adapter
from ...protocols.lazy_json import LazyJson, write
from ...protocols.registry import ADAPTERS
from ...schemas.errors import BUDGET_EXCEEDED, Refusal
from ...schemas.jobs import JobState

# More log probabilities than this are written out on a thread, a chunk at a time.
_INLINE_VALUES = 2000
# Only one, since each takes turns at the GIL with the event loop.
_WRITER = ThreadPoolExecutor(1, "write")

# The ASGI extension in which a server offers a `DirectWriter`.
DIRECT_WRITER = "fairlane.direct_writer"


class DirectWriter(Protocol):
    """Adds to the chunked body of a response, without the ASGI `send` and its `await`."""

    def is_ready(self) -> bool:
        """Whether the client is there, and has kept up with what was written."""
        ...

    def write_chunk(self, data: bytes) -> None: ...


def error_response(
    adapter: Adapter[Any], refusal: Refusal, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    headers = dict(headers or {})
    if refusal.retry_after_s is not None:
        headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after_s)))
    if refusal.code == BUDGET_EXCEEDED:
        headers["x-should-retry"] = "false"
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if refusal.status == 408:
        headers["Connection"] = "close"
    return JSONResponse(adapter.error_body(refusal), refusal.status, headers)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    encoded = write(value)
    if encoded.values <= _INLINE_VALUES:
        return Response(b"".join(encoded.chunks()), status, headers, "application/json")
    return StreamingResponse(written(encoded), status, headers, "application/json")


async def written(encoded: LazyJson) -> AsyncGenerator[bytes]:
    if encoded.values <= _INLINE_VALUES:
        yield b"".join(encoded.chunks()) if encoded.arrays else encoded.text
        return
    chunks, loop = encoded.chunks(), asyncio.get_running_loop()
    while chunk := await loop.run_in_executor(_WRITER, next, chunks, b""):
        yield chunk


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, but cancel it as soon as the client leaves."""

    async def listen(deadline: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    listening = asyncio.create_task(listen(deadline := asyncio.timeout(None)))
    try:
        async with deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        listening.cancel()


class EventStream(StreamingResponse):
    """Server-sent events. `on_close` runs however the stream ends, even before its first byte."""

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: Callable[[DirectWriter | None], AsyncGenerator[bytes]],
        error_frame: Callable[[Refusal], LazyJson],
        headers: Mapping[str, str],
        on_close: Callable[[], None] | None = None,
    ) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__((), headers={**headers, **unbuffered})
        self._frames, self._error_frame, self._on_close = frames, error_frame, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_disconnect(receive, self._stream(scope, send))
        finally:
            if self._on_close:
                self._on_close()

    async def _stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        writer, last = scope.get("extensions", {}).get(DIRECT_WRITER), b""
        try:
            async with aclosing(self._frames(writer)) as frames:
                async for data in frames:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except Refusal as refusal:
            last = self._error_frame(refusal).text
        await send({"type": "http.response.body", "body": last})


def job_headers(job: JobState, request_id: str | None = None) -> dict[str, str]:
    ids = dict.fromkeys(ADAPTERS[job.spec.url].request_id_headers, request_id or job.id)
    return {"X-Job-Id": job.id, "X-Job-Lane": job.spec.lane, **ids}
