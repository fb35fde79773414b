"""Chat, completions and generate. Each request is a job whose client waits for it."""

from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI, Request, Response

from ...protocols.choices import ChunkWriter
from ...protocols.lazy_json import LazyJson, joined
from ...protocols.output import Source
from ...schemas.jobs import Delta, Status
from ...schemas.requests import ChatRequest, CompletionRequest, GenerateRequest, StreamOptions
from ...schemas.wire import Route
from ..http.incoming import Door
from ..http.outgoing import follow_journal, frame
from ..jobs.lookup import Found
from ..jobs.preparer import Service
from ..jobs.replies import failure, place, wait_and_answer
from ..openapi import takes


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

    @app.post(Route.GENERATE, openapi_extra=takes(GenerateRequest), tags=["Tokens"])
    async def generate(request: Request) -> Response:
        """Run what a render route returned. The job is cancelled if the client leaves."""
        return await _generate(door, request, Route.GENERATE)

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
    service, placed = door.service, await place(door, request, url)
    return await wait_and_answer(
        service, request, placed, lambda *job: _chunks(service, placed.stream_options, *job)
    )


async def _chunks(
    service: Service, options: StreamOptions | None, found: Found, source: Source
) -> AsyncGenerator[bytes]:
    writer = ChunkWriter(source, options)

    def frames(_: int, entry: Status | Delta) -> LazyJson:
        return joined(map(frame, writer.chunks(entry) if isinstance(entry, Delta) else ()))

    async for data in follow_journal(service, found, source, frames):
        yield data or b": keep-alive\n\n"
    completed = found.job.status is Status.COMPLETED
    last = writer.closing() if completed else [failure(service, found).body()]
    yield joined(map(frame, last)).text + b"data: [DONE]\n\n"
