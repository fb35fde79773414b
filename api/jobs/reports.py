"""The public picture of a job, a batch and a queue."""

from collections import Counter
from typing import Any

import msgspec

from ...batches.files import published_file_id
from ...protocols import choices as replies
from ...protocols.responses.output import token_usage
from ...schemas.batches import BatchState, Phase
from ...schemas.jobs import JobState, Status
from ...schemas.lanes import Lane
from ...schemas.replies import Job, JobError, LaneReport, ModelReport, Usage, WorkerReport
from .lookup import ModelQueue


def describe_job(queue: ModelQueue, job: JobState, now: float) -> Job:
    """Without its result."""
    spec, name = job.spec, queue.model.name
    public = Job(
        id=job.id,
        status=job.status,
        url=spec.url,
        model=name,
        lane=spec.lane,
        priority=spec.priority,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        expires_at=job.deadline,
        attempts=job.attempt,
        result=None,
        usage=Usage(**replies.usage(job)) if job.attempt else None,
        error=JobError(code=job.error.code, message=job.error.message) if job.error else None,
        metadata=spec.metadata,
        retry_of=spec.retry_of,
        batch_id=spec.row and spec.row.batch,
        tenant=spec.tenant,
    )
    if job.status is Status.QUEUED and job.id in queue.backlog:
        public.queue_position = queue.backlog.position(job)
        if reason := _obstacle(queue, job):
            public.waiting_reason = reason
        elif rate := queue.admission.drain_rate(now):
            public.eta_s = round(public.queue_position / rate, 3)
    return public


def _obstacle(queue: ModelQueue, job: JobState) -> str | None:
    if job.spec.lane in queue.member.paused:
        return f"the {job.spec.lane} lane is paused"
    workers, obstacle = queue.workers.values(), queue.placement.obstacle
    obstacles = [obstacle(worker, job.spec) for worker in workers if not worker.draining]
    if not obstacles:
        return "every worker is draining" if workers else "no worker is up for this model"
    if all(obstacles):
        return obstacles[0]
    if cap := queue.rules.max_running.get(tenant := job.spec.tenant):
        own = (each.spec for each in queue.running.values() if each.spec.tenant == tenant)
        if sum(spec.choices for spec in own) + min(cap, job.spec.choices) > cap:
            return f"its tenant may run {cap} sequences at once"
    return None


def describe_batch(queue: ModelQueue, batch: BatchState, now: float) -> dict[str, Any]:
    spec, done = batch.spec, batch.completed + batch.failed
    times = {f"{phase}_at": batch.times.get(phase) for phase in list(Phase)[1:]}
    errors = list(map(msgspec.structs.asdict, batch.errors))
    eta_s = None
    if batch.phase is Phase.IN_PROGRESS and batch.completed:
        eta_s = round((now - batch.times[batch.phase]) * (batch.total - done) / done, 1)
    return {
        "id": batch.id,
        "object": "batch",
        "status": batch.phase,
        "endpoint": spec.url,
        "model": queue.model.name,
        "input_file_id": spec.input_file_id,
        "output_file_id": published_file_id(batch, "output"),
        "error_file_id": published_file_id(batch, "errors"),
        "errors": {"object": "list", "data": errors} if errors else None,
        "completion_window": spec.window,
        "created_at": int(batch.created_at),
        "expires_at": int(batch.expires_at),
        **{name: at and int(at) for name, at in times.items()},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": token_usage(batch.input_tokens, batch.output_tokens, batch.cached_tokens),
        "eta_s": eta_s,
        "metadata": spec.metadata,
        "retry_of": spec.retry_of,
    }


def describe_queue(queue: ModelQueue, now: float) -> ModelReport:
    oldest = {lane: next(iter(times), now) for lane, times in queue.arrivals.items()}
    running = Counter(job.spec.lane for job in queue.running.values())
    owned = Counter(job.owner for job in queue.running.values())
    weights = queue.rules.lane_weights
    work = {lane: meter.total(now) for lane, meter in queue.work.items()}
    all_work = sum(work.values())
    lanes = {
        lane: LaneReport(
            depth=len(queue.arrivals[lane]),
            queued_tokens=queue.queued_tokens[lane],
            running=running[lane],
            first_token_p50_s=queue.first_token_s[lane].quantile(now, 0.5),
            first_token_p95_s=queue.first_token_s[lane].quantile(now, 0.95),
            paused=lane in queue.member.paused,
            oldest_wait_s=max(0.0, now - oldest[lane]),
            configured_share=weights[lane] / sum(weights.values()),
            achieved_share=work[lane] / all_work if all_work else None,
        )
        for lane in Lane
    }
    workers = [
        WorkerReport(
            id=name,
            slots=capacity.slots,
            running=owned[name],
            draining=capacity.draining,
            upstream=capacity.upstream,
            kv_cache_usage=(load := queue.member.roster.load(name)).kv_usage,
            preemptions=load.preemptions,
        )
        for name, capacity in sorted(queue.workers.items())
    ]
    filled = sum(min(1.0, each.running / each.slots) for each in workers) or min(1, running.total())
    needed = queue.demand.workers_needed(
        now, filled, queue.view.batches.values(), queue.member.paused
    )
    return ModelReport(model=queue.model.name, lanes=lanes, workers=workers, workers_needed=needed)
