"""Bounds what open requests hold: their number, and the time and bytes of their bodies."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...schemas.batches import MAX_FILE_BYTES
from ...schemas.errors import Refusal
from ...schemas.policy import Caller
from .turns import SMALL_BODY_BYTES, LoopTurns

# Uploads wait on disk, not in memory.
_UPLOAD_BYTES = 20 * MAX_FILE_BYTES

# On a replica that is full, a tenant may still open this many requests.
_RESERVED_CONNECTIONS = 16

# The rest of a body that has been refused is read for at most this long.
_DRAIN_S = 120


@dataclass(frozen=True, slots=True)
class RequestLimits:
    max_connections: int
    max_buffered_bytes: int
    body_timeout_s: float


class ByteBudget:
    """Bytes held for bodies. One tenant may hold half; past a limit, the largest body gives way."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._by_tenant: Counter[str] = Counter()
        self._requests: dict[str, dict[OpenRequest, int]] = {}

    def take(self, request: "OpenRequest", size: int) -> None:
        """May refuse this request's body, or another that is still arriving."""
        held = self._requests.setdefault(request.tenant, {})
        held[request] = held.get(request, 0) + size
        self._by_tenant[request.tenant] += size
        self._total += size
        while (is_own := 2 * self._by_tenant[request.tenant] > self._limit) or (
            self._total > self._limit
        ):
            sizes = self._requests[
                request.tenant if is_own else self._by_tenant.most_common(1)[0][0]
            ]
            arriving = (each for each in sizes if each.is_arriving)
            loser = max(arriving, key=sizes.__getitem__, default=request)
            self.release(loser)
            message = "Too many bytes of this tenant's requests are waiting on this server."
            loser.refuse(Refusal(429, "throttled", message, reason="body_bytes", retry_after_s=2))

    def release(self, request: "OpenRequest") -> None:
        if (size := self._requests.get(request.tenant, {}).pop(request, None)) is not None:
            self._total -= size
            self._by_tenant[request.tenant] -= size
            if not self._requests[request.tenant]:
                del self._requests[request.tenant], self._by_tenant[request.tenant]


class OpenRequests:
    """Those of one API replica."""

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self.memory = ByteBudget(limits.max_buffered_bytes)
        self.disk = ByteBudget(_UPLOAD_BYTES)
        self.turns = LoopTurns()
        self.count = 0
        self._by_tenant: Counter[str] = Counter()

    def enter(self, caller: Caller) -> None:
        own, most = self._by_tenant[caller.tenant], self.limits.max_connections
        if own >= caller.settings.max_connections:
            message = f"This tenant may have {own} requests open on one server."
        elif self.count >= most and own >= min(most, _RESERVED_CONNECTIONS):
            message = f"This server may have {most} requests open."
        else:
            self._by_tenant[caller.tenant] += 1
            self.count += 1
            return
        raise Refusal(429, "too_many_connections", message, retry_after_s=1)

    def leave(self, tenant: str) -> None:
        self.count -= 1
        self._by_tenant[tenant] -= 1
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]


class OpenRequest:
    """One request, from its headers to the end of its reply."""

    def __init__(self, requests: OpenRequests, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests = requests
        self._receive = receive
        self._send = send
        self.tenant = ""
        headers = dict(scope["headers"])
        has_length = headers.get(b"content-length", b"0") != b"0"
        self.is_arriving = has_length or b"transfer-encoding" in headers
        # Such a client sends its body only once it is asked to.
        self._is_sending = b"expect" not in headers
        self._waiting: asyncio.Timeout | None = None
        self._refusal: Refusal | None = None
        self._received = 0

    def identify(self, caller: Caller) -> None:
        """From here on it counts among its tenant's connections."""
        if not self.tenant:
            self._requests.enter(caller)
            self.tenant = caller.tenant

    async def chunks(self, *, on_disk: bool = False) -> AsyncGenerator[bytes]:
        """The body. Its bytes count as held until `release`."""
        budget = self._requests.disk if on_disk else self._requests.memory
        while self.is_arriving:
            chunk = await self._next_chunk()
            if self.is_arriving or self._received > SMALL_BODY_BYTES:
                budget.take(self, len(chunk))
            if self._refusal:
                raise self._refusal
            yield chunk

    def refuse(self, refusal: Refusal) -> None:
        self._refusal = refusal
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    def release(self) -> None:
        self._requests.memory.release(self)
        self._requests.disk.release(self)

    def close(self) -> None:
        self.release()
        if self.tenant:
            self._requests.leave(self.tenant)

    async def receive(self) -> Message:
        self._is_sending = True
        message = await self._receive()
        self.is_arriving = message.get("more_body", False)
        self._received += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        """A reply that comes early is sent at once, and ended when the body has been read.

        Closing sooner would reset the connection, and many clients would never see the reply.
        """
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and self.is_arriving and self._is_sending:
            await self._send({**message, "more_body": True})
            self.release()
            self._refusal = None
            with suppress(TimeoutError, Refusal, ClientDisconnect):
                async with asyncio.timeout(_DRAIN_S):
                    while self.is_arriving:
                        await self._next_chunk()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _next_chunk(self) -> bytes:
        if self._received > SMALL_BODY_BYTES:
            await self._requests.turns.wait(self.tenant)
        if self._refusal:
            raise self._refusal
        timeout_s = self._requests.limits.body_timeout_s
        try:
            async with asyncio.timeout(timeout_s) as self._waiting:
                message = await self.receive()
        except TimeoutError:
            if self._refusal:
                raise self._refusal from None
            self._is_sending = False
            complaint = f"Nothing more of the body arrived for {timeout_s:g} s."
            raise Refusal(408, "request_timeout", complaint) from None
        finally:
            self._waiting = None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b"")


class OpenRequestMiddleware:
    def __init__(self, app: ASGIApp, requests: OpenRequests) -> None:
        self._app = app
        self._requests = requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope["open_request"] = OpenRequest(self._requests, scope, receive, send)
        try:
            await self._app(scope, request.receive, request.send)
        finally:
            # It refers back to the scope, and a cycle would be left to the garbage collector.
            scope.pop("open_request").close()


def open_request(request: Request) -> OpenRequest:
    return request.scope["open_request"]
