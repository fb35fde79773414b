"""The Responses API. A response is a job, so any replica serves it while that is kept."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response

from ...api.http.incoming import Door
from ...api.http.outgoing import (
    EventStream,
    follow_journal,
    frame,
    job_headers,
    json_response,
    list_response,
    written,
)
from ...api.jobs.lookup import Found
from ...api.jobs.preparer import Service
from ...api.jobs.replies import failure, place, wait_and_answer
from ...api.openapi import takes
from ...api.routes.jobs import IdempotencyKey, PageLimit
from ...schemas.errors import invalid
from ...schemas.jobs import Delta, Status
from ...schemas.wire import Route
from ..lazy_json import LazyJson, joined
from ..output import Source
from .output import EventWriter
from .request import ResponsesRequest


def add_response_routes(app: FastAPI, door: Door) -> None:
    service, results = door.service, door.service.results
    tags: list[Any] = ["Responses"]

    async def stored(request: Request, response_id: str) -> tuple[Found, Source]:
        return await service.find_response(door.caller(request).tenant, response_id)

    async def answer(found: Found, source: Source) -> Response:
        return json_response(await results.reply(source), headers=job_headers(found))

    @app.post(Route.RESPONSES, openapi_extra=takes(ResponsesRequest), tags=tags)
    async def create_response(request: Request, key: IdempotencyKey = None) -> Response:
        """Unless it is in the `background`, the job is cancelled if the client leaves."""
        placed = await place(door, request, Route.RESPONSES, key)
        found = placed.found
        if found.job.spec.waiter:
            return await wait_and_answer(service, request, placed, lambda *j: _events(service, *j))
        source, headers = await results.source(found), job_headers(found, placed.request_id)
        if placed.is_streamed:
            return EventStream(_events(service, found, source), headers)
        # A worker may have claimed it already, but only a repeat should show more than `queued`.
        fresh = EventWriter(source).response("queued")
        return json_response(await results.reply(source) if key else fresh, headers=headers)

    @app.get("/v1/responses/{response_id}", tags=tags)
    async def get_response(
        request: Request,
        response_id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1)] = -1,
    ) -> Response:
        """The response, or with `stream` its events numbered above `starting_after`."""
        found, source = await stored(request, response_id)
        if stream:
            return EventStream(_events(service, found, source, starting_after), job_headers(found))
        return await answer(found, source)

    @app.post("/v1/responses/{response_id}/cancel", tags=tags)
    async def cancel_response(request: Request, response_id: str) -> Response:
        """For a background response. Safe to repeat."""
        found, source = await stored(request, response_id)
        if found.job.spec.waiter:
            raise invalid("response_id", "Only a `background` response can be cancelled.")
        await service.cancel(found)
        if found.job.status is not Status.CANCELLED:
            raise invalid("response_id", "The response has ended, so it cannot be cancelled.")
        return await answer(found, source)

    @app.delete("/v1/responses/{response_id}", tags=tags)
    async def delete_response(request: Request, response_id: str) -> dict[str, Any]:
        """Cancels it if need be. No route finds it or its job afterwards."""
        found, _ = await stored(request, response_id)
        await service.delete(found)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @app.get("/v1/responses/{response_id}/input_items", tags=tags)
    async def list_input_items(
        request: Request,
        response_id: str,
        after: str | None = None,
        limit: PageLimit = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """The input, with the history that `previous_response_id` brought."""
        _, source = await stored(request, response_id)
        items = source.shape.items[:: 1 if order == "asc" else -1]
        ids = [item["id"] for item in items]
        if after and after not in ids:
            raise invalid("after", "`after` is not the id of an input item of this response.")
        start = ids.index(after) + 1 if after else 0
        page = items[start : start + limit]
        return list_response(page, ids[start : start + limit], start + limit < len(items))


async def _events(
    service: Service, found: Found, source: Source, after: int = -1
) -> AsyncGenerator[bytes]:
    writer = EventWriter(source)

    def framed(events: list[dict[str, Any]]) -> LazyJson:
        return joined(
            frame(e, f"event: {e['type']}\n") for e in events if e["sequence_number"] > after
        )

    def frames(_: int, entry: Status | Delta) -> LazyJson:
        return framed(writer.events(entry))

    async for data in follow_journal(service, found, source, frames):
        yield data or b": keep-alive\n\n"
    if not found.job.ended:
        raise failure(service, found)
    async for data in written(framed([writer.last_event()])):
        yield data
