"""Describes jobs, queues and workers as the routes show them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ...broker.control import Control
from ...broker.status import LogStatus
from ...core.queue import JobQueue
from ...core.roster import Roster
from ...protocols.choices import usage
from ...schemas.bodies.replies import (
    Job,
    JobError,
    JobEstimate,
    LaneReport,
    ModelReport,
    Moment,
    Timeline,
    Usage,
    WorkerReport,
)
from ...schemas.jobs import JobState, Status
from ...schemas.lanes import Lane
from ...schemas.times import iso
from ...store.views import Views
from ...telemetry.activity import Activity
from .lookup import Found
from .preparer import PreparedJob


@dataclass(frozen=True)
class Describer:
    queues: Mapping[str, JobQueue]
    activity: Mapping[str, Activity]
    views: Mapping[str, Views]
    control: Control
    roster: Roster
    status: LogStatus

    def job(self, found: Found, reasoning_tokens: int | None = None) -> Job:
        """The public job without its result, whose maker alone knows `reasoning_tokens`."""
        job, name, spec = found.job, found.model.name, found.job.spec
        queue = self.queues[name]
        public = Job(
            id=job.id,
            status=job.status,
            url=spec.url,
            model=found.model.served_name,
            lane=spec.lane,
            priority=spec.priority,
            created_at=job.created_at,
            start_at=spec.start_at,
            started_at=job.started_at,
            finished_at=job.finished_at,
            expires_at=job.deadline,
            attempts=job.attempt,
            result=None,
            usage=_usage(job, reasoning_tokens) if job.attempt else None,
            error=JobError(code=job.error.code, message=job.error.message) if job.error else None,
            metadata=spec.metadata,
            retry_of=spec.retry_of,
            batch_id=spec.row and (spec.row.whole or spec.row.batch),
            tenant=spec.tenant,
        )
        if job.is_scheduled:
            public.waiting_reason = f"it is scheduled for {iso(job.eligible_at)}"
        elif job.is_in_line and (position := queue.position(job) or found.position):
            public.queue_position = position
            if reason := self._obstacle(name, job):
                public.waiting_reason = reason
            elif rate := queue.admission.drain_rate(self.status.now()):
                public.eta_s = round(position / rate, 3)
        return public

    def estimate(self, job: PreparedJob) -> JobEstimate:
        name, rendered = job.model.name, job.rendered
        queue, workers = self.queues[name], self.roster.workers(name).values()
        speed = (queue.demand.least_speed or 0) * sum(not each.draining for each in workers)
        return JobEstimate(
            model=job.model.served_name,
            prompt_tokens=sum(map(len, rendered.prompts)),
            max_output_tokens=len(rendered.prompts) * rendered.n * rendered.sampling.max_tokens,
            prompt_token_s=queue.rules.work(1, 0) / speed if speed else None,
            output_token_s=queue.rules.work(0, 1) / speed if speed else None,
        )

    def timeline(self, found: Found) -> Timeline:
        public, moments = self.job(found), _moments(found.job)
        why = self._why(public, found.model.name) if public.status is Status.QUEUED else None
        return Timeline(job=public, now=self.status.now(), why_waiting=why, moments=moments)

    def models(self) -> list[ModelReport]:
        return list(map(self.queue, self.queues))

    def queue(self, model: str) -> ModelReport:
        queue, activity, now = self.queues[model], self.activity[model], self.status.now()
        oldest = {lane: next(iter(times), now) for lane, times in queue.arrivals.items()}
        running = Counter(job.spec.lane for job in queue.running.values())
        others = queue.elsewhere.lanes
        running.update({lane: each.running for lane, each in others.items()})
        weights = queue.rules.lane_weights
        work = {lane: meter.total(now) for lane, meter in activity.work.items()}
        all_work = sum(work.values())
        lanes = {
            lane: LaneReport(
                depth=queue.depth(lane),
                queued_tokens=queue.queued_tokens[lane] + others[lane].waiting_tokens,
                running=running[lane],
                first_token_p50_s=activity.first_token_s[lane].quantile(now, 0.5),
                first_token_p95_s=activity.first_token_s[lane].quantile(now, 0.95),
                paused=lane in self.control.paused,
                oldest_wait_s=max(0.0, now - min(oldest[lane], others[lane].waits_since or now)),
                configured_share=weights[lane] / sum(weights.values()),
                achieved_share=work[lane] / all_work if all_work else None,
            )
            for lane in Lane
        }
        workers = self._workers(model)
        filled = sum(min(1.0, each.running / each.slots) for each in workers) or min(
            1, running.total()
        )
        batches, paused = self.views[model].batches().values(), self.control.paused
        needed = queue.demand.workers_needed(now, filled, batches, paused, queue.elsewhere.seen)
        if any(each.waiting for lane, each in others.items() if lane not in paused):
            needed = max(1, needed)
        scheduled = len(queue.admission.scheduled) + queue.elsewhere.scheduled
        return ModelReport(
            model=model, lanes=lanes, scheduled=scheduled, workers=workers, workers_needed=needed
        )

    def worker(self, name: str) -> WorkerReport | None:
        return next(
            (w for model in self.queues for w in self._workers(model) if w.id == name), None
        )

    def seconds_until_room(self, model: str) -> float:
        queue, limits = self.queues[model], self.control.policy.queue
        excess = queue.admission.depth - limits.throttle_at * limits.capacity
        return queue.admission.retry_after_s(excess, self.status.now())

    def _workers(self, model: str) -> list[WorkerReport]:
        owned = Counter(job.owner for job in self.queues[model].running.values())
        sees_all = self.queues[model].elsewhere.seen == 1
        return [
            WorkerReport(
                id=name,
                slots=capacity.slots,
                running=owned[name] if sees_all else self.roster.load(name).jobs,
                draining=capacity.draining,
                upstream=capacity.upstream,
                kv_cache_usage=(load := self.roster.load(name)).kv_usage,
                preemptions=load.preemptions,
            )
            for name, capacity in sorted(self.roster.workers(model).items())
        ]

    def _obstacle(self, model: str, job: JobState) -> str | None:
        if job.spec.lane in self.control.paused:
            return f"the {job.spec.lane} lane is paused"
        queue, workers = self.queues[model], self.roster.workers(model).values()
        obstacle = self.roster.placement(model).obstacle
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

    def _why(self, job: Job, model: str) -> str:
        if job.waiting_reason:
            return f"It cannot start: {job.waiting_reason}."
        report = self.queue(model)
        lane, slots = report.lanes[job.lane], sum(w.slots for w in report.workers if not w.draining)
        running = ", ".join(f"{n} {each}" for each in Lane if (n := report.lanes[each].running))
        if not running:
            return "A worker is about to take it."
        share = f"is entitled to {lane.configured_share:.0%} of the work"
        if lane.achieved_share is not None:
            share += f" and has had {lane.achieved_share:.0%} in the last minute"
        start = f" It should start in about {job.eta_s:.0f} s." if job.eta_s else ""
        return (
            f"It is number {job.queue_position} in line. The workers' slots ({slots}) or memory "
            f"are taken by running jobs: {running}. The {job.lane} lane {share}.{start}"
        )


def _usage(job: JobState, reasoning_tokens: int | None) -> Usage:
    unknown = {"completion_tokens_details": None} if reasoning_tokens is None else {}
    return Usage.model_validate(usage(job, reasoning_tokens or 0) | unknown)


def _moments(job: JobState) -> list[Moment]:
    moments = [Moment(at=job.created_at, event="accepted")]
    for at, event, where in job.moves:
        worker, lane = (None, Lane(where)) if event == "moved" else (where or None, None)
        moments.append(Moment(at=at, event=event, worker=worker, lane=lane))
    if job.began_at is not None:
        moments.append(Moment(at=job.began_at, event="first_token"))
    if job.finished_at is not None:
        moments.append(Moment(at=job.finished_at, event=job.status.value))
    return sorted(moments, key=lambda each: each.at)
