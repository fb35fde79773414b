"""One job's story: what has happened to it, and why it waits."""

import asyncio
from contextlib import suppress

from fastapi import FastAPI, Request

from ...schemas.errors import BrokerUnavailable, Refusal
from ...schemas.jobs import JobState, Status
from ...schemas.lanes import Lane
from ...schemas.replies import Job, Moment, Timeline
from ..http.incoming import Door
from ..jobs.lookup import Found, ModelQueue
from ..jobs.reports import describe_job, describe_queue

_SHOWN_PROMPT_TOKENS = 4000


def add_timeline_routes(app: FastAPI, door: Door) -> None:
    service = door.service

    @app.get("/v1/jobs/{job_id}/timeline", tags=["Jobs"])
    async def get_timeline(request: Request, job_id: str, prompt: bool = False) -> Timeline:
        """What has happened to the job, and why it waits. `prompt` adds its prompt's end."""
        found = await service.find(door.caller(request).tenant, job_id)
        timeline = _timeline(found, service.member.now())
        if prompt:
            with suppress(Refusal, BrokerUnavailable):
                ids = (await service.results.ticket(found)).prompts[0]
                decode, end = found.queue.model.tokenizer.decode, ids[-_SHOWN_PROMPT_TOKENS:]
                timeline.prompt = "…" * (end != ids) + await asyncio.to_thread(decode, end, False)
        return timeline

    @app.get("/admin/jobs/{job_id}/timeline", tags=["Operating"])
    async def get_any_timeline(request: Request, job_id: str) -> Timeline:
        """Of any tenant's job, and never with its prompt or answer."""
        door.require_admin(request)
        return _timeline(await service.find(None, job_id), service.member.now())


def _timeline(found: Found, now: float) -> Timeline:
    queue, job = found
    public = describe_job(queue, job, now)
    why = _why(queue, public, now) if job.status is Status.QUEUED else None
    return Timeline(job=public, now=now, why_waiting=why, moments=_moments(job))


def _moments(job: JobState) -> list[Moment]:
    moments = [Moment(at=job.created_at, event="accepted")]
    moments += (Moment(at=at, event=event, worker=worker) for at, event, worker in job.moves)
    if job.began_at is not None:
        moments.append(Moment(at=job.began_at, event="first_token"))
    if job.finished_at is not None:
        moments.append(Moment(at=job.finished_at, event=job.status.value))
    return sorted(moments, key=lambda each: each.at)


def _why(queue: ModelQueue, job: Job, now: float) -> str:
    if job.waiting_reason:
        return f"It cannot start: {job.waiting_reason}."
    report = describe_queue(queue, now)
    lane, slots = report.lanes[job.lane], sum(w.slots for w in report.workers if not w.draining)
    running = ", ".join(f"{n} {each}" for each in Lane if (n := report.lanes[each].running))
    if not running:
        return "A worker is about to take it."
    share = f"is entitled to {lane.configured_share:.0%} of the work"
    if lane.achieved_share is not None:
        share += f" and has had {lane.achieved_share:.0%} in the last minute"
    start = f" It should start in about {job.eta_s:.0f} s." if job.eta_s else ""
    return (
        f"It is number {job.queue_position} in line. The workers' slots ({slots}) or memory are "
        f"taken by running jobs: {running}. The {job.lane} lane {share}.{start}"
    )
