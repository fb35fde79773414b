"""Jobs that outlive their client's connection."""

import dataclasses
import re
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Header, Query, Request, Response

from ...protocols.choices import DeltaWriter
from ...protocols.lazy_json import LazyJson
from ...protocols.output import Source, files_named
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import Delta, Status
from ...schemas.lanes import Lane
from ...schemas.replies import Job, JobList
from ...schemas.requests import JobRequest
from ...schemas.wire import Route
from ...store.view_file import Selection
from ..http.incoming import REQUEST_TYPES, Door, parse_json, validate
from ..http.outgoing import (
    EventStream,
    follow_journal,
    frame,
    job_headers,
    json_response,
    list_response,
    until_disconnect,
    written,
)
from ..jobs.lookup import Found
from ..jobs.preparer import Idempotency, Service, Submission
from ..jobs.reports import describe_job
from ..openapi import takes

MAX_WAIT_S = 3600
_LAST_EVENT_ID = "done"

IdempotencyKey = Annotated[
    str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)
]
PageLimit = Annotated[int, Query(ge=1, le=100)]


def add_job_routes(app: FastAPI, door: Door) -> None:
    service = door.service

    @app.post(
        "/v1/jobs",
        status_code=202,
        response_model=Job,
        openapi_extra=takes(JobRequest),
        tags=["Jobs"],
    )
    async def submit_job(request: Request, key: IdempotencyKey = None) -> Response:
        """Queue a job. The answer comes once the broker has acknowledged it."""
        caller, data = await door.body_of_job(request, key)
        priority, traceparent = door.header_priority(request), request.headers.get("traceparent")

        def parse() -> tuple[Submission, Idempotency | None]:
            job = validate(JobRequest, raw := parse_json(data))
            body = validate(REQUEST_TYPES[job.url], job.body, "body")
            submission = Submission(caller, job.url, body, len(data), priority, job, traceparent)
            return submission, Idempotency.of(key, raw) if key else None

        found = await service.submit(*await service.compute(caller.tenant, len(data), parse))
        return await announce(service, found)

    @app.get("/v1/jobs", response_model=JobList, tags=["Jobs"])
    async def list_jobs(
        request: Request,
        status: Status | None = None,
        lane: Lane | None = None,
        after: str | None = None,
        limit: PageLimit = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """The caller's jobs, newest first. For the next page, pass `last_id` as `after`."""
        tenant = door.caller(request).tenant
        selection = Selection(tenant, lane, status, newest_first=order == "desc")
        return await job_list(service, selection, after, limit)

    @app.get("/v1/jobs/{job_id}", response_model=Job, tags=["Jobs"])
    async def get_job(
        request: Request, job_id: str, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
    ) -> Response:
        """The job. `wait` holds the request until the job ends or that many seconds pass."""
        found = await service.find(door.caller(request).tenant, job_id)
        if wait and not found.job.ended:
            await until_disconnect(request.receive, service.wait(found, wait))
        return json_response(await _public(service, found))

    @app.get("/v1/jobs/{job_id}/events", response_class=EventStream, status_code=200, tags=["Jobs"])
    async def stream_job(
        request: Request,
        job_id: str,
        last_id: Annotated[str | None, Header(alias="Last-Event-ID")] = None,
    ) -> Response:
        """Server-sent events: `status`, `delta`, and last `done`. Leaving does not cancel."""
        found = await service.find(door.caller(request).tenant, job_id)
        start = await _resume_point(service, found, last_id)
        if start is None:
            return Response(status_code=204)
        source = await service.results.source(found)
        return EventStream(_events(service, found, source, start), job_headers(found))

    @app.post("/v1/jobs/{job_id}/cancel", response_model=Job, tags=["Jobs"])
    async def cancel_job(request: Request, job_id: str) -> Response:
        """Safe to repeat. A job that has ended stays as it is."""
        found = await service.find(door.caller(request).tenant, job_id)
        await service.cancel(found)
        return json_response(await _public(service, found))

    @app.post("/v1/jobs/{job_id}/retry", status_code=202, response_model=Job, tags=["Jobs"])
    async def retry_job(request: Request, job_id: str, key: IdempotencyKey = None) -> Response:
        """Run a job that has ended again, as a new job with the same prompt, settings and seed."""
        caller = door.caller(request)
        found = await service.find(caller.tenant, job_id)
        return await announce(service, await service.retry(caller, found, key))


async def announce(service: Service, found: Found, with_result: bool = True) -> Response:
    headers = job_headers(found) | {"Location": f"/v1/jobs/{found.job.id}"}
    return json_response(await _public(service, found, with_result), 202, headers)


async def job_list(
    service: Service, selection: Selection, after: str | None, limit: int
) -> Response:
    try:
        cursor = (await service.find(selection.tenant, after)).job if after else None
    except Refusal:
        raise invalid("after", "`after` is not the id of a job.") from None
    jobs = await service.page(dataclasses.replace(selection, after=cursor), limit + 1)
    page = []
    for found in jobs[:limit]:
        await service.loop_turns.wait(found.job.spec.tenant)
        has_files = found.job.spec.shaped and files_named(found.job.journal)
        page.append(await _public(service, found, with_result=not has_files))
    return list_response(page, [each["id"] for each in page], len(jobs) > limit)


async def _public(service: Service, found: Found, with_result: bool = True) -> dict[str, Any]:
    public = describe_job(found.queue, found.job, service.member.now()).model_dump()
    if with_result and found.job.status is Status.COMPLETED:
        public["result"] = await service.results.reply(await service.results.source(found))
    return public


async def _resume_point(service: Service, found: Found, last_id: str | None) -> int | None:
    """The index of the first journal entry to send, or None if the client has had `done`."""
    if not last_id:
        return 0
    job = found.job
    index = int(last_id) if re.fullmatch(r"[0-9]{1,12}", last_id) else None
    if not job.ended and (index is None or index >= len(job.journal)):
        # The client may come from a replica that was further on.
        await service.member.catch_up()
    if last_id == _LAST_EVENT_ID and job.ended:
        return None
    if index is None or index >= len(job.journal):
        raise invalid("Last-Event-ID", "Last-Event-ID is not the id of an event of this job.")
    return index + 1


async def _events(
    service: Service, found: Found, source: Source, start: int
) -> AsyncGenerator[bytes]:
    writer = DeltaWriter(source)

    def frames(index: int, entry: Status | Delta) -> LazyJson:
        if isinstance(entry, Status):
            name, data = "status", {"id": found.job.id, "status": entry}
        else:
            name, data = "delta", writer.event(entry)
        wanted = data and index >= start
        return frame(data, f"id: {index}\nevent: {name}\n") if wanted else LazyJson(b"")

    # Anything but plain text depends on what came before, so that is read again and not sent.
    is_plain = not source.ticket and found.job.spec.url is not Route.GENERATE
    async for data in follow_journal(service, found, source, frames, start if is_plain else 0):
        # One newline only: after an `id:` line, OpenAI's client takes a blank line for an event.
        yield data or b": keep-alive\n"
    if found.job.ended:
        done = frame(await _public(service, found), f"id: {_LAST_EVENT_ID}\nevent: done\n")
        async for data in written(done):
            yield data
