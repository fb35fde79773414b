"""HTTP to the upstream server, with its failures sorted by what should be done about them."""

import json
import logging
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from typing import Any

import aiohttp

logger = logging.getLogger("fairlane.upstream")

Json = dict[str, Any]

_PRIORITY = "X-Vllm-Priority"
_ASK_TIMEOUT = aiohttp.ClientTimeout(total=10)
# vLLM repeats the prompt's token ids in a stream's first line.
_LINE_BYTES = 8 * 1024 * 1024

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0
# A job fails after this many errors in a row. Overload and outages do not count.
MAX_ERRORS = 4
# After this many pauses in a row for an outage, the jobs are handed back.
OUTAGE_PAUSES = 4

# In the words of vLLM, SGLang and OpenAI, of llama.cpp, and of Ollama.
_TOO_LONG = re.compile("maximum context length|exceeds the (available context size|context length)")
_NO_PRIORITIES = re.compile("priority scheduling|priority is disabled", re.IGNORECASE)


class Priorities(Enum):
    """How the server is told a job's priority: in a header, or in the body."""

    NONE = auto()
    HEADER = auto()
    LOWEST_FIRST = auto()
    HIGHEST_FIRST = auto()


class UpstreamError(Exception):
    """A failed request. Its text is safe to log, but `said` may quote the owner's prompt."""

    def __init__(self, what: str, status: int = 0, said: str = "") -> None:
        super().__init__(what)
        # 0 if there was no answer.
        self.status = status
        self.said = said
        # From `Retry-After`.
        self.wait_s = 0.0

    @property
    def is_outage(self) -> bool:
        """The server is gone, or is no longer the one that we know."""
        return self.status in (0, 401, 403, 404)

    @property
    def is_overload(self) -> bool:
        return self.status in (408, 429, 502, 503, 504)

    @property
    def is_too_long(self) -> bool:
        return self.status == 400 and bool(_TOO_LONG.search(self.said))

    def pause_s(self, pauses: int) -> float:
        """How long to wait, if this is the last of that many pauses in a row."""
        pause_s = _FIRST_PAUSE_S * 2 ** min(pauses - 1, 10) * random.uniform(0.75, 1.25)
        return min(max(pause_s, self.wait_s), _LONGEST_PAUSE_S)


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.priorities = Priorities.HEADER
        self._session = aiohttp.ClientSession(
            # llama.cpp closes an idle connection just as it is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            read_bufsize=_LINE_BYTES // 2,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def ask(self, path: str, body: Json | None = None) -> Json:
        async with self._request(path, body, timeout=_ASK_TIMEOUT) as reply:
            return _parsed(await reply.read())

    async def complete(self, path: str, body: Json, priority: int, traceparent: str | None) -> Json:
        """A job's request whose answer comes whole."""
        async with self._for_job(path, body, priority, traceparent) as reply:
            data = await reply.read()
        # SGLang answers a rerank with a bare list.
        return _parsed(b'{"results":%b}' % data if data.startswith(b"[") else data)

    async def stream(
        self, path: str, body: Json, priority: int, traceparent: str | None
    ) -> AsyncGenerator[Json]:
        """The events' data. Closing it closes the connection, which is how a request is aborted."""
        async with self._for_job(path, body, priority, traceparent) as reply:
            async for line in reply.content:
                # Ollama writes a line of JSON for each event.
                field, _, data = (b"data:" * line.startswith(b"{") + line).partition(b":")
                if field in (b"data", b"error") and data.strip() != b"[DONE]":
                    event = _parsed(data)
                    if field == b"error" or event.get("error"):
                        raise _reported(event)
                    yield event

    @asynccontextmanager
    async def _for_job(
        self, path: str, body: Json, priority: int, traceparent: str | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        way, headers = self.priorities, {"traceparent": traceparent} if traceparent else {}
        if way is Priorities.HEADER:
            headers[_PRIORITY] = str(priority)
        elif way is not Priorities.NONE:
            body = body | {"priority": priority if way is Priorities.LOWEST_FIRST else -priority}
        try:
            async with self._request(path, body, headers=headers) as reply:
                yield reply
        except UpstreamError as error:
            if way is not Priorities.NONE and _NO_PRIORITIES.search(error.said):
                self.priorities, error.status = Priorities.NONE, 503
                logger.warning("the upstream refuses priorities, so they are no longer sent")
            raise

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self.url + path, json=body, allow_redirects=False, **options
            ) as reply:
                if reply.status != 200:
                    raise await _refused(reply)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UpstreamError(f"the connection failed ({type(error).__name__})") from None


def _parsed(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    raise UpstreamError("its answer is not a JSON object", 500)


def _message(answer: Json) -> str:
    error = answer.get("error") or answer
    message = error.get("message", "") if isinstance(error, dict) else error
    return str(message)[:500].encode(errors="replace").decode()


def _reported(event: Json) -> UpstreamError:
    """An error in a stream that began well."""
    error = event.get("error") or event
    code = error.get("code") if isinstance(error, dict) else None
    known = {"shed": 503, "shutting_down": 503, "ttl_expired": 504, "grammar_failed": 400}
    status = code if isinstance(code, int) else known.get(str(code), 500)
    return UpstreamError(f"its stream ended in error {status}", status, _message(event))


async def _refused(reply: aiohttp.ClientResponse) -> UpstreamError:
    error = UpstreamError(f"it answered {reply.status}", reply.status)
    with suppress(UpstreamError):
        error.said = _message(_parsed(await reply.content.read(65_536)))
    if (wait := reply.headers.get("Retry-After", "")).isdecimal():
        error.wait_s = float(wait)
    return error
