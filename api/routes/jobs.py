"""Jobs that outlive their client's connection."""

import re
from typing import Annotated, Literal

from fastapi import FastAPI, Header, Query, Request, Response

from ...protocols.adapter import PageLimit
from ...schemas.bodies.replies import Job, JobEstimate, JobList, Json
from ...schemas.bodies.requests import JobFilter, JobRequest, MoveRequest
from ...schemas.errors import invalid
from ...schemas.jobs import Status
from ...schemas.lanes import Lane
from ...schemas.validation import validate
from ...store.view_file import Selection
from ..http.auth import Auth
from ..http.direct import direct
from ..http.incoming import IdempotencyKey
from ..http.outgoing import EventStream, until_disconnect
from ..jobs.lookup import Found, IdPrefix, Jobs
from ..jobs.replies import LAST_EVENT_ID, Replies
from ..jobs.submitter import Submitter
from ..jobs.watchers import Watchers
from ..openapi import takes

MAX_WAIT_S = 3600

_METADATA_PARAMETER = {
    "name": "metadata",
    "in": "query",
    "style": "deepObject",
    "explode": True,
    "description": "As `metadata[KEY]=VALUE`. A job must have every pair.",
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
}


def add_job_routes(
    app: FastAPI, auth: Auth, submitter: Submitter, jobs: Jobs, replies: Replies, watchers: Watchers
) -> None:
    @app.post(
        "/v1/jobs",
        status_code=202,
        response_model=Job,
        openapi_extra=takes(JobRequest),
        tags=["Jobs"],
    )
    @direct
    async def submit_job(request: Request, key: IdempotencyKey = None) -> Response:
        """Queue a job. The answer comes once the broker has acknowledged it."""
        return await replies.announce(
            await submitter.submit_job(request, auth.caller(request), key)
        )

    @app.post("/v1/jobs/estimate", openapi_extra=takes(JobRequest), tags=["Jobs"])
    async def estimate_job(request: Request) -> JobEstimate:
        """Check a job and count its tokens, without queueing it."""
        return replies.describer.estimate(
            await submitter.prepare_job(request, auth.caller(request))
        )

    @app.get(
        "/v1/jobs",
        response_model=JobList,
        openapi_extra={"parameters": [_METADATA_PARAMETER]},
        tags=["Jobs"],
    )
    async def list_jobs(
        request: Request,
        status: Status | None = None,
        lane: Lane | None = None,
        after: str | None = None,
        limit: PageLimit = 20,
        order: Literal["asc", "desc"] = "desc",
        id_prefix: IdPrefix = None,
        include_result: bool = True,
    ) -> Response:
        """The caller's jobs, newest first. For the next page, pass `last_id` as `after`."""
        caller = auth.caller(request)
        selection = Selection(
            tenant=caller.tenant,
            reader=caller.reader,
            lane=lane,
            status=status,
            metadata=_metadata_filter(request),
            after=await jobs.cursor(caller.reader, after),
            newest_first=order == "desc",
            id_prefix=id_prefix,
        )
        return await replies.listing(await jobs.page(selection, limit + 1), limit, include_result)

    @app.get("/v1/jobs/{job_id}", response_model=Job, tags=["Jobs"])
    @direct
    async def get_job(
        request: Request, job_id: str, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0
    ) -> Response:
        """The job. `wait` holds the request until the job ends or that many seconds pass."""
        found = await jobs.find(auth.reader(request), job_id)
        if wait and not found.job.ended:
            await until_disconnect(
                request.receive, watchers.ended(found.model.name, found.job, wait)
            )
        return await replies.show(found)

    @app.patch(
        "/v1/jobs/{job_id}",
        response_model=Job,
        openapi_extra=takes(MoveRequest, False),
        tags=["Jobs"],
    )
    async def move_job(request: Request, job_id: str) -> Response:
        """Give a job that has not ended another lane or priority. Safe to repeat."""
        caller = auth.caller(request)
        found = await jobs.find(caller.reader, job_id)
        await submitter.move(request, caller, found)
        return await replies.show(found)

    @app.delete("/v1/jobs/{job_id}", tags=["Jobs"])
    async def delete_job(request: Request, job_id: str) -> Json:
        """Cancel the job if need be. No route shows it afterwards, but its usage still counts."""
        found = await jobs.find(auth.reader(request), job_id)
        await jobs.delete(found)
        return {"id": job_id, "object": "job", "deleted": True}

    @app.get("/v1/jobs/{job_id}/events", response_class=EventStream, status_code=200, tags=["Jobs"])
    async def stream_job(
        request: Request,
        job_id: str,
        last_id: Annotated[str | None, Header(alias="Last-Event-ID")] = None,
    ) -> Response:
        """Server-sent events: `status`, `delta`, and last `done`. Leaving does not cancel."""
        found = await jobs.find(auth.reader(request), job_id)
        start = await _resume_point(jobs, found, last_id)
        if start is None:
            return Response(status_code=204)
        return await replies.job_events(found, start)

    @app.post("/v1/jobs/{job_id}/cancel", response_model=Job, tags=["Jobs"])
    async def cancel_job(request: Request, job_id: str) -> Response:
        """Safe to repeat. A job that has ended stays as it is."""
        found = await jobs.find(auth.reader(request), job_id)
        await jobs.cancel(found)
        return await replies.show(found)

    @app.post("/v1/jobs/{job_id}/retry", status_code=202, response_model=Job, tags=["Jobs"])
    async def retry_job(request: Request, job_id: str, key: IdempotencyKey = None) -> Response:
        """Run a job that has ended again, as a new job with the same prompt, settings and seed."""
        caller = auth.caller(request)
        found = await jobs.find(caller.reader, job_id)
        return await replies.announce(await submitter.retry(caller, found, key))


def _metadata_filter(request: Request) -> dict[str, str]:
    """A filter that was not understood must not list every job."""
    pairs: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name.startswith("metadata"):
            if not (key := re.fullmatch(r"metadata\[(.*)\]", name, re.S)):
                raise invalid("metadata", "Write a filter on metadata as `metadata[KEY]=VALUE`.")
            if pairs.setdefault(key[1], value) != value:
                raise invalid("metadata", "A key of `metadata` is given with two values.")
    return validate(JobFilter, {"metadata": pairs}).metadata


async def _resume_point(jobs: Jobs, found: Found, last_id: str | None) -> int | None:
    """The index of the first journal entry to send, or None if the client has had `done`."""
    if not last_id:
        return 0
    job = found.job
    index = int(last_id) if re.fullmatch(r"[0-9]{1,12}", last_id) else None
    if not job.ended and (index is None or index >= len(job.journal)):
        # The client may come from a replica that was further on.
        await jobs.catch_up(found)
    if last_id == LAST_EVENT_ID and job.ended:
        return None
    if index is None or index >= len(job.journal):
        raise invalid("Last-Event-ID", "Last-Event-ID is not the id of an event of this job.")
    return index + 1
