"""What the routes that generate have in common: read the request, and wait for its job."""

from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from fastapi import Request, Response

from ...protocols.output import Source
from ...schemas.errors import Refusal
from ...schemas.jobs import MAX_LIFE_S, MODEL_CHANGED, Status
from ...schemas.requests import StreamOptions
from ...schemas.wire import Route
from ..http.auth import Caller
from ..http.incoming import REQUEST_TYPES, Door, open_request, parse_json, request_id, validate
from ..http.outgoing import (
    EventStream,
    error_response,
    job_headers,
    json_response,
    until_disconnect,
)
from .lookup import Found
from .preparer import Idempotency, Service, Submission

_STATUS_OF = {
    "ttl_expired": 504,
    "timed_out": 504,
    "shed": 503,
    "model_changed": 503,
    "record_too_large": 413,
    "cancelled": 409,
    "grammar_failed": 400,
    "upstream_unsupported": 400,
    "upstream_refused": 400,
    "upstream_failed": 502,
    "cannot_resume": 502,
}


class Placed(NamedTuple):
    """What a reply needs of its request. The body, which can be large, is not kept for the wait."""

    found: Found
    request_id: str | None
    is_streamed: bool
    stream_options: StreamOptions | None


async def read_submission(
    door: Door, request: Request, url: Route, caller: Caller, data: bytes
) -> Submission:
    body = await door.service.compute(
        caller.tenant, len(data), lambda: validate(REQUEST_TYPES[url], parse_json(data))
    )
    body.request_id = request_id(request) or body.request_id
    priority, traceparent = door.header_priority(request), request.headers.get("traceparent")
    return Submission(caller, url, body, len(data), priority, traceparent=traceparent)


async def place(door: Door, request: Request, url: Route, key: str | None = None) -> Placed:
    """`key` counts only if the client does not wait for the job."""
    service, once = door.service, None
    submission = await read_submission(door, request, url, *await door.body_of_job(request, key))
    body, tenant = submission.body, submission.caller.tenant
    if key and not submission.client_waits:
        fields = {"mode": "json", "exclude_unset": True, "exclude": {"request_id"}}
        once = await service.compute(
            tenant, submission.body_bytes, lambda: Idempotency.of(key, body.model_dump(**fields))
        )
    found = await service.submit(submission, once)
    open_request(request).release()
    return Placed(found, body.request_id, bool(body.stream), body.stream_options)


async def wait_and_answer(
    service: Service,
    request: Request,
    placed: Placed,
    frames: Callable[[Found, Source], AsyncGenerator[bytes]],
) -> Response:
    """The job is cancelled if the client leaves. `frames` makes the reply for a stream."""
    found = placed.found
    headers = job_headers(found, placed.request_id)

    def cancel_unless_ended() -> None:
        if not found.job.ended:
            service.sweeper.abandon(found.job.id, "Its client's connection was closed.")

    try:
        source = await service.results.source(found)
        if placed.is_streamed:
            return EventStream(frames(found, source), headers, cancel_unless_ended)
        await until_disconnect(request.receive, service.wait(found, MAX_LIFE_S))
    except BaseException:
        cancel_unless_ended()
        raise
    cancel_unless_ended()
    if found.job.status is Status.COMPLETED:
        return json_response(await service.results.reply(source), headers=headers)
    refusal = failure(service, found)
    if refusal.retry_after_s is None:
        # OpenAI's clients would otherwise send the request twice more.
        headers["x-should-retry"] = "false"
    return error_response(refusal, headers)


def failure(service: Service, found: Found) -> Refusal:
    """Why a job that a client waited for has not completed."""
    error = found.job.error
    if error is None:
        return Refusal(503, "shutting_down", "This server is shutting down.", retry_after_s=1)
    refusal = Refusal(_STATUS_OF.get(error.code, 500), error.code, error.message)
    if error.code == MODEL_CHANGED:
        refusal.retry_after_s = 1
    elif error.code == "shed":
        queue, limits = found.queue, service.member.policy.queue
        excess = queue.backlog.lane_depth.total() - limits.throttle_at * limits.capacity
        refusal.reason = "capacity"
        refusal.retry_after_s = queue.admission.retry_after_s(excess, service.member.now())
    return refusal
