"""The public picture of a job and of a queue."""

from collections import Counter

from ..render import replies
from ..schemas.fold import JobState, Status
from ..schemas.lanes import Lane
from ..schemas.replies import Job, JobError, LaneReport, ModelReport, Usage, WorkerReport
from .model_queue import ModelQueue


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
        tenant=spec.tenant,
    )
    if job.status is Status.QUEUED and job.id in queue.backlog:
        public.queue_position = queue.backlog.position(job)
        obstacles = [worker.obstacle(spec) for worker in queue.workers.values()]
        if all(obstacles):
            public.waiting_reason = obstacles[0] if obstacles else "no worker is up for this model"
        elif rate := queue.admission.drain_rate(now):
            public.eta_s = round(public.queue_position / rate, 3)
    return public


def describe_queue(queue: ModelQueue, now: float) -> ModelReport:
    oldest: dict[Lane, float] = {}
    running: Counter[Lane] = Counter()
    owned: Counter[str] = Counter()
    for job in queue.view.live.values():
        if job.owner:
            running[job.spec.lane] += 1
            owned[job.owner] += 1
        else:
            oldest.setdefault(job.spec.lane, job.created_at)
    weights = queue.rules.lane_weights
    work = {lane: meter.total(now) for lane, meter in queue.work.items()}
    all_work = sum(work.values())
    lanes = {
        lane: LaneReport(
            depth=queue.backlog.lane_depth[lane],
            running=running[lane],
            oldest_wait_s=max(0.0, now - oldest.get(lane, now)),
            configured_share=weights[lane] / sum(weights.values()),
            achieved_share=work[lane] / all_work if all_work else None,
        )
        for lane in Lane
    }
    workers = [
        WorkerReport(id=name, slots=capacity.slots, running=owned[name])
        for name, capacity in queue.workers.items()
    ]
    return ModelReport(model=queue.model.name, lanes=lanes, workers=workers)
