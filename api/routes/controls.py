"""An admin's controls: pause a lane, drain a worker, and see or cancel any tenant's jobs."""

import asyncio
import heapq
import logging
from typing import Any, Literal

from fastapi import FastAPI, Request, Response

from ...schemas import wire
from ...schemas.batches import Phase
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import JobState
from ...schemas.lanes import Lane
from ...schemas.replies import Cancellations, Job, JobList, LaneSwitch, WorkerReport
from ...schemas.requests import CancelRequest
from ...store.view_file import age
from ..http.incoming import Door, parse_json, validate
from ..http.outgoing import list_response
from ..jobs.lookup import Found
from ..jobs.reports import describe_job, describe_queue
from ..openapi import takes
from ..store_identity import STORE_KEY, require_no_rival
from .files import in_store
from .jobs import PageLimit

logger = logging.getLogger("fairlane.api")

_CONFIRM_S = 5.0
_CANCELS_AT_ONCE = 2000
_BY_ADMIN = "The job was cancelled by an admin."


def add_control_routes(app: FastAPI, door: Door) -> None:
    service, member = door.service, door.service.member
    tags: list[Any] = ["Operating"]

    async def allow(request: Request) -> bytes:
        """Reading the body also turns away a form that some web page has made a browser post."""
        door.require_admin(request)
        data = await door.body(request)
        member.require_connection()
        return data

    @app.post("/admin/lanes/{lane}/{action}", tags=tags)
    async def switch_lane(
        request: Request, lane: Lane, action: Literal["pause", "resume"]
    ) -> LaneSwitch:
        """No job starts in a paused lane. Jobs are still accepted, run on, and expire."""
        await allow(request)
        await member.set_paused(lane, action == "pause")
        logger.warning("%s: %s the %s lane", door.caller(request).tenant, action, lane)
        return LaneSwitch(lane=lane, paused=lane in member.paused)

    @app.post("/admin/workers/{worker_id}/{action}", tags=tags)
    async def switch_worker(
        request: Request, worker_id: str, action: Literal["drain", "resume"]
    ) -> WorkerReport:
        """A draining worker finishes its jobs, takes no more, and stays up."""
        await allow(request)
        queue = next((q for q in service.queues.values() if worker_id in q.workers), None)
        if queue is None:
            raise Refusal(404, "worker_not_found", "There is no such live worker.")
        await member.order_drain(worker_id, drain := action == "drain")
        logger.warning("%s: %s %s", door.caller(request).tenant, action, worker_id)
        for _ in range(int(_CONFIRM_S * 10)):
            if (known := queue.workers.get(worker_id)) and known.draining == drain:
                workers = describe_queue(queue, member.now()).workers
                return next(each for each in workers if each.id == worker_id)
            await asyncio.sleep(0.1)
        raise Refusal(504, "worker_silent", "The worker has not confirmed it; it may yet do so.")

    @app.post("/admin/files/adopt", tags=tags)
    async def adopt_files(request: Request) -> dict[str, bool]:
        """Make this replica's file store the deployment's, in place of one that is lost."""
        await allow(request)
        require_no_rival(member, service.files)
        await in_store(service.files.mark)
        await member.set_control(STORE_KEY, service.files.marker)
        logger.warning("%s: adopt the file store of %s", door.caller(request).tenant, member.id)
        return {"adopted": True}

    @app.post("/admin/cancel", openapi_extra=takes(CancelRequest, False), tags=tags)
    async def cancel_many(request: Request) -> Cancellations:
        """Cancel all unfinished jobs and batches of a tenant, in a lane, or both."""
        wanted = validate(CancelRequest, parse_json(await allow(request)))
        queues = [service.queue_for(wanted.model)] if wanted.model else service.queues.values()
        done = Cancellations(jobs=0, batches=0)
        await member.catch_up()
        for queue in queues:
            # Batches first, or they would feed more rows.
            batches: list[wire.Event] = [
                wire.BatchCancelled(batch.id)
                for batch in queue.view.batches.values()
                if batch.phase in (Phase.VALIDATING, Phase.IN_PROGRESS)
                and wanted.tenant in (None, batch.spec.tenant)
                and wanted.lane in (None, Lane.BATCH)
            ]
            if batches:
                await member.publish(queue.model.name, batches)
            ids = [
                j.id for j in queue.view.live.values() if _is_among(j, wanted.tenant, wanted.lane)
            ]
            for start in range(0, len(ids), _CANCELS_AT_ONCE):
                some = ids[start : start + _CANCELS_AT_ONCE]
                await member.publish(queue.model.name, [wire.Cancelled(n, _BY_ADMIN) for n in some])
            done.jobs += len(ids)
            done.batches += len(batches)
        logger.warning("%s: cancel %s", door.caller(request).tenant, done)
        return done

    @app.get("/admin/jobs", response_model=JobList, tags=tags)
    async def list_unfinished_jobs(
        request: Request,
        tenant: str | None = None,
        lane: Lane | None = None,
        status: Literal["queued", "running"] | None = None,
        after: str | None = None,
        limit: PageLimit = 20,
    ) -> Response:
        """Every tenant's unfinished jobs, oldest first."""
        door.require_admin(request)
        try:
            cursor = age((await service.find(None, after)).job) if after else (0.0, "")
        except Refusal:
            raise invalid("after", "`after` is not the id of a job.") from None
        jobs = (
            Found(queue, job)
            for queue in service.queues.values()
            for job in queue.view.live.values()
            if _is_among(job, tenant, lane) and status in (None, job.status) and age(job) > cursor
        )
        oldest = heapq.nsmallest(limit + 1, jobs, key=lambda each: age(each.job))
        page = [describe_job(*each, member.now()).model_dump() for each in oldest[:limit]]
        return list_response(page, [each["id"] for each in page], len(oldest) > limit)

    @app.post("/admin/jobs/{job_id}/cancel", tags=tags)
    async def cancel_any_job(request: Request, job_id: str) -> Job:
        """The job, without its result."""
        await allow(request)
        await service.cancel(found := await service.find(None, job_id), _BY_ADMIN)
        return describe_job(*found, member.now())


def _is_among(job: JobState, tenant: str | None, lane: Lane | None) -> bool:
    return tenant in (None, job.spec.tenant) and lane in (None, job.spec.lane)
