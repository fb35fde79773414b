"""Chat and completions. Each request is a job whose client waits for it."""

from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ..render.replies import ChunkWriter, reply
from ..schemas.errors import Refusal
from ..schemas.fold import MAX_LIFE_S, Delta, Status
from ..schemas.requests import REQUEST_TYPES, ChatRequest, CompletionRequest, StreamOptions
from ..schemas.wire import Route
from .incoming import Door, parse_json, validate
from .openapi import takes
from .outgoing import (
    EventStream,
    data_frame,
    error_response,
    follow_journal,
    job_headers,
    until_disconnect,
)
from .service import Found, Service, Submission

_STATUS_OF = {"ttl_expired": 504, "timed_out": 504, "shed": 503, "cancelled": 409}


def add_openai_routes(app: FastAPI, door: Door) -> None:
    service = door.service

    @app.post(Route.CHAT, openapi_extra=takes(ChatRequest), tags=["OpenAI"])
    async def chat_completion(request: Request) -> Response:
        """Answer a conversation. The job is cancelled if the client leaves."""
        return await _generate(door, request, Route.CHAT)

    @app.post(Route.COMPLETIONS, openapi_extra=takes(CompletionRequest), tags=["OpenAI"])
    async def completion(request: Request) -> Response:
        """Continue a prompt. The job is cancelled if the client leaves."""
        return await _generate(door, request, Route.COMPLETIONS)

    @app.get("/v1/models", tags=["OpenAI"])
    async def list_models(request: Request) -> dict[str, Any]:
        door.caller(request)
        return {"object": "list", "data": [_model(service, name) for name in service.queues]}

    @app.get("/v1/models/{name:path}", tags=["OpenAI"])
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        door.caller(request)
        return _model(service, name)


def _model(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "fairlane",
        "max_model_len": service.queue_for(name).context,
    }


async def _generate(door: Door, request: Request, url: Route) -> Response:
    service, caller = door.service, door.caller(request)
    data = await door.body(request)
    body = await service.compute(len(data), lambda: validate(REQUEST_TYPES[url], parse_json(data)))
    found = await service.submit(
        Submission(caller, url, body, len(data), door.header_priority(request))
    )
    headers = job_headers(found)

    def cancel_unless_ended() -> None:
        if not found.job.ended:
            service.sweeper.abandon(found.job.id, "Its client's connection was closed.")

    if body.stream:
        return EventStream(
            _chunks(service, found, body.stream_options), headers, cancel_unless_ended
        )
    try:
        await until_disconnect(request.receive, service.wait(found, MAX_LIFE_S))
    finally:
        cancel_unless_ended()
    if found.job.status is Status.COMPLETED:
        return JSONResponse(reply(found.job, found.queue.model.name), headers=headers)
    refusal = _failure(service, found)
    if refusal.retry_after_s is None:
        # OpenAI's clients would otherwise send the request twice more.
        headers["x-should-retry"] = "false"
    return error_response(refusal, headers)


async def _chunks(
    service: Service, found: Found, options: StreamOptions | None
) -> AsyncGenerator[bytes]:
    writer = ChunkWriter(found.job, found.queue.model.name, options)

    def frames(_: int, entry: Status | Delta) -> bytes:
        return b"".join(map(data_frame, writer.chunks(entry))) if isinstance(entry, Delta) else b""

    async for data in follow_journal(service, found, 0, frames):
        yield data or b": keep-alive\n\n"
    completed = found.job.status is Status.COMPLETED
    last = writer.closing() if completed else [_failure(service, found).body()]
    yield b"".join(map(data_frame, last)) + b"data: [DONE]\n\n"


def _failure(service: Service, found: Found) -> Refusal:
    error = found.job.error
    if error is None:
        return Refusal(503, "shutting_down", "This server is shutting down.", retry_after_s=1)
    refusal = Refusal(_STATUS_OF.get(error.code, 500), error.code, error.message)
    if error.code == "shed":
        queue, limits = found.queue, service.member.policy.queue
        excess = len(queue.backlog) - limits.throttle_at * limits.capacity
        refusal.reason = "capacity"
        refusal.retry_after_s = queue.admission.retry_after_s(excess, service.member.now())
    return refusal
