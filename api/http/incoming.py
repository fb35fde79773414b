"""Reads a request's body, within its limits, and the headers that name it."""

import re
from typing import Annotated, TypeVar

from fastapi import Header, Request
from pydantic import BaseModel

from ...schemas.errors import Refusal, invalid
from ...schemas.validation import parse_json, validate
from .open_requests import open_request
from .turns import RequestThreads

# A body that arrives in smaller chunks is kept in pieces of about this size.
_PIECE_BYTES = 4096

_Model = TypeVar("_Model", bound=BaseModel)

IdempotencyKey = Annotated[
    str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)
]


class Bodies:
    def __init__(self, max_bytes: int, threads: RequestThreads) -> None:
        self.max_bytes = max_bytes
        self._threads = threads

    async def read(self, request: Request) -> bytes:
        headers = request.headers
        # A proxy may add a key to a form that any web page posts. JSON needs the server's consent.
        is_json = headers.get("content-type", "").startswith("application/json")
        if "origin" in headers and not is_json:
            raise Refusal(415, "unsupported_media_type", "Content-Type must be application/json.")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "unsupported_media_type", "Content-Encoding is not supported.")
        self.require_size(int(headers.get("content-length", 0)))
        # One buffer that grew would leave holes of every size in the heap.
        pieces, size = [b""], 0
        try:
            async for chunk in open_request(request).chunks():
                self.require_size(size := size + len(chunk))
                pieces.append(pieces.pop() + chunk if len(pieces[-1]) < _PIECE_BYTES else chunk)
            return b"".join(pieces)
        finally:
            # An error's traceback keeps this frame for as long as the rest is being drained.
            pieces.clear()

    def require_size(self, size: int) -> None:
        if size > self.max_bytes:
            message = f"The body is larger than the limit of {self.max_bytes} bytes."
            raise Refusal(413, "body_too_large", message)

    async def parse(self, tenant: str, data: bytes, kind: type[_Model]) -> _Model:
        return await self._threads.run(tenant, len(data), lambda: validate(kind, parse_json(data)))


def request_id(request: Request) -> str | None:
    value = request.headers.get("x-request-id", "").strip()
    if not re.fullmatch(r"[ -~]{0,255}", value):
        raise invalid(
            "X-Request-Id", "X-Request-Id must be at most 255 printable ASCII characters."
        )
    return value or None
