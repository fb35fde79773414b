"""Reads what a request carries: its caller, its priority header and its body."""

import codecs
import logging
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ...protocols.responses.request import ResponsesRequest
from ...schemas.errors import Refusal, invalid
from ...schemas.requests import ChatRequest, CompletionRequest, GenerateRequest, GenerationRequest
from ...schemas.validation import describe
from ...schemas.wire import Route
from ..jobs.preparer import Service
from . import priority
from .auth import Caller, identify
from .open_requests import SMALL_BODY_BYTES, OpenRequest, OpenRequests

logger = logging.getLogger("fairlane.api")

# Each `{` and `[` becomes a Python object some fifty times its size, all under the GIL.
_MAX_CONTAINERS = 200_000

# A body that arrives in smaller chunks is kept in pieces of about this size.
_PIECE_BYTES = 4096

REQUEST_TYPES: dict[Route, type[GenerationRequest]] = {
    Route.CHAT: ChatRequest,
    Route.COMPLETIONS: CompletionRequest,
    Route.RESPONSES: ResponsesRequest,
    Route.GENERATE: GenerateRequest,
}

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Door:
    """What every route needs before it can act."""

    service: Service
    visits: OpenRequests
    max_body_bytes: int
    # Whether a policy without tenants lets anyone in.
    may_be_open: bool

    def require_ready(self) -> None:
        if not self.service.ready:
            message = "The server has not finished reading the log."
            raise Refusal(503, "not_ready", message, retry_after_s=1)

    def caller(self, request: Request) -> Caller:
        self.require_ready()
        authorization = request.headers.get("authorization")
        caller = identify(self.service.member.policy, authorization, self.may_be_open)
        open_request(request).identify(caller)
        return caller

    def require_admin(self, request: Request) -> None:
        if not self.caller(request).settings.admin:
            raise Refusal(403, "admin_required", "This route needs the key of an admin tenant.")

    def header_priority(self, request: Request) -> int | None:
        service = self.service
        if (value := request.headers.get(priority.HEADER)) is None:
            return None
        parsed = priority.parse_header(value, service.member.policy.queue.strict_priority_header)
        if parsed != "ignored":
            return parsed
        count = service.ignored_priority_headers = service.ignored_priority_headers + 1
        if count.bit_count() == 1:
            logger.warning(
                "ignored an %s that is not an integer (%d so far)", priority.HEADER, count
            )
        return None

    async def body_of_job(self, request: Request, key: str | None = None) -> tuple[Caller, bytes]:
        """A caller that is over its rate is refused before a large body is read."""
        service, caller = self.service, self.caller(request)
        is_large = int(request.headers.get("content-length", 2**53)) > SMALL_BODY_BYTES
        if is_large and not await service.knows_key(caller.tenant, key):
            lane = caller.settings.default_lane or caller.settings.max_lane
            service.intake.precheck(caller, next(iter(service.queues.values())), lane, fully=False)
        return caller, await self.body(request)

    async def body(self, request: Request) -> bytes:
        headers = request.headers
        # Any web page can make a browser post a form to loopback; JSON needs the server's consent.
        if "origin" in headers and not headers.get("content-type", "").startswith(
            "application/json"
        ):
            raise Refusal(415, "unsupported_media_type", "Content-Type must be application/json.")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "unsupported_media_type", "Content-Encoding is not supported.")
        message = f"The body is larger than the limit of {self.max_body_bytes} bytes."
        if int(headers.get("content-length", 0)) > self.max_body_bytes:
            raise Refusal(413, "body_too_large", message)
        # One buffer that grew would leave holes of every size in the heap.
        pieces, size = [b""], 0
        try:
            async for chunk in open_request(request).chunks():
                body += chunk
                if len(body) > self.max_body_bytes:
                    raise Refusal(413, "body_too_large", message)
                pieces.append(pieces.pop() + chunk if len(pieces[-1]) < _PIECE_BYTES else chunk)
            return b"".join(pieces)
        finally:
            # An error's traceback keeps this frame for as long as the rest is being drained.
            pieces.clear()


def open_request(request: Request) -> OpenRequest:
    return request.scope["open_request"]


def request_id(request: Request) -> str | None:
    value = request.headers.get("x-request-id", "").strip()
    if not re.fullmatch(r"[ -~]{0,255}", value):
        raise invalid(
            "X-Request-Id", "X-Request-Id must be at most 255 printable ASCII characters."
        )
    return value or None


def parse_json(data: bytes) -> Any:
    """Takes a byte order mark and UTF-16 too, as Windows tools write them."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        data = data.removeprefix(codecs.BOM_UTF8)
        if data.count(b"{") + data.count(b"[") > _MAX_CONTAINERS:
            message = f"The body has more than the limit of {_MAX_CONTAINERS} opening brackets."
            raise Refusal(413, "body_too_large", message)
        return from_json(data, allow_inf_nan=False)
    except UnicodeError:
        raise Refusal(400, "invalid_json", "The body is not valid UTF-8 or UTF-16.") from None
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from None


def _whole(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def validate(kind: type[_Model], value: object, prefix: str = "") -> _Model:
    if isinstance(value, dict):
        # pandas writes 3 as 3.0 in a column that has gaps.
        value = {name: _whole(each) for name, each in value.items()}
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise invalid(*describe(error, prefix)) from None
