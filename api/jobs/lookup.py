"""What an API replica knows of one model's jobs, kept current by the fold."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sortedcontainers import SortedList

from ...broker.client import Member
from ...broker.tickets import Tickets
from ...core.admission import Admission
from ...core.backlog import Backlog
from ...core.demand import Demand
from ...core.meters import Meter, Samples
from ...core.placement import Placement
from ...protocols.rendering import Renderer
from ...protocols.settings import Caps
from ...schemas import wire
from ...schemas.errors import Refusal
from ...schemas.flows import ShareRules
from ...schemas.jobs import JobState, Status
from ...schemas.lanes import Lane
from ...store.view import JobView
from ...telemetry.job_log import log_job
from ...telemetry.metrics import Metrics
from ...text.model import Model


class ModelQueue:
    def __init__(
        self,
        member: Member,
        model: Model,
        view: JobView,
        tickets: Tickets,
        caps: Caps,
        metrics: Metrics,
        on_end: Callable[[JobState], None],
    ) -> None:
        self.tickets = tickets
        self._caps = caps
        self.model = model
        self.view = view
        self.rules = ShareRules()
        self.backlog = Backlog(self.rules)
        self.admission = Admission(self.backlog)
        self.work = {lane: Meter() for lane in Lane}
        self.first_token_s = {lane: Samples() for lane in Lane}
        self.demand = Demand(self.backlog)
        self.metrics = metrics
        # How many unfinished jobs have a client waiting on each replica.
        self.waiters: Counter[str] = Counter()
        self.running: dict[str, JobState] = {}
        # For each lane, with rows of batches: when each waiting job came, and their prompt tokens.
        self.arrivals = {lane: SortedList() for lane in Lane}
        self.queued_tokens: Counter[Lane] = Counter()
        self.member = member
        self._on_end = on_end
        self._deadlines = SortedList()
        self._deadline_of: dict[str, float] = {}
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}
        view.listener = self._on_change

    @property
    def workers(self) -> dict[str, wire.Capacity]:
        return self.member.roster.workers(self.model.name)

    @property
    def placement(self) -> Placement:
        return self.member.roster.placement(self.model.name)

    @property
    def context(self) -> int:
        """Workers may run with less than the model allows. What none could run is refused."""
        limit = self.model.max_model_len
        return min(
            limit, max((each.max_model_len for each in self.workers.values()), default=limit)
        )

    @property
    def renderer(self) -> Renderer:
        images = self._caps.upstream or any(each.upstream for each in self.workers.values())
        return Renderer(self.model, self.context, self._caps, images)

    def find(self, job_id: str) -> JobState | None:
        return self.unless_forgotten(self.view.get(job_id))

    def unless_forgotten(self, job: JobState | None) -> JobState | None:
        return None if job is None or job.forgotten(self.member.now()) else job

    def require_disk(self) -> None:
        if not self.view.is_writable:
            raise Refusal(503, "disk_full", "This server's disk is full.", retry_after_s=5)

    def tend(self) -> None:
        """Follow the policy and the clock."""
        taking = sum(not each.draining for each in self.workers.values())
        self.demand.tick(self.member.now(), taking, self.member.paused)
        self.rules = self.demand.rules = self.member.policy.share_rules(
            self.member.now(), len(self.backlog)
        )
        self.backlog.set_rules(self.rules)

    def overdue(self, now: float, limit: int) -> list[JobState]:
        count = min(limit, self._deadlines.bisect_left((now, "")))
        return [self.view.live[job_id] for _, job_id in self._deadlines.islice(0, count)]

    async def changed(self, job: JobState, timeout_s: float) -> None:
        """Returns at the job's next event, or when the time is up."""
        future = asyncio.get_running_loop().create_future()
        watchers = self._watchers.setdefault(job.id, set())
        watchers.add(future)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await future
        finally:
            watchers.discard(future)
            if not watchers:
                del self._watchers[job.id]

    def wake(self, job_id: str | None = None) -> None:
        """Wake those who watch one job, or everyone."""
        for each in [job_id] if job_id else self._watchers:
            for future in self._watchers.get(each, ()):
                if not future.done():
                    future.set_result(None)

    def _measure(self, job: JobState, event: wire.Event | None, now: float) -> None:
        self.metrics.observe(self.model.name, job, event)
        self.demand.observe(job, event, now)
        if isinstance(event, wire.Output):
            self.work[job.spec.lane].add(now, self.rules.work(*job.tokens_of(event)))
            if job.has_just_begun(event):
                self.first_token_s[job.spec.lane].add(now, (job.began_at or now) - job.created_at)
        elif job.finished_at and self.member.roster.is_in_charge(self.model.name, job.id):
            counts = {"prompt_tokens": job.spec.prompt_tokens, "output_tokens": sum(job.positions)}
            seconds = round(job.finished_at - job.created_at, 3)
            log_job(
                job, job.status.value, code=job.error and job.error.code, seconds=seconds, **counts
            )

    def _tally(self, job: JobState) -> None:
        """Call before the backlog takes in a change of status."""
        self.running.pop(job.id, None)
        if job.owner:
            self.running[job.id] = job
        if change := (job.status is Status.QUEUED) - (job.id in self.backlog):
            arrivals = self.arrivals[job.spec.lane]
            (arrivals.add if change > 0 else arrivals.remove)(job.created_at)
            self.queued_tokens[job.spec.lane] += change * job.spec.prompt_tokens

    def _on_change(self, job: JobState, event: wire.Event | None) -> None:
        self.wake(job.id)
        spec = job.spec
        # History that is replayed at start-up is not recent work.
        if self.member.caught_up.is_set():
            self._measure(job, event, self.member.now())
        if isinstance(event, wire.Output):
            return
        self.demand.track(job)
        self._tally(job)
        if job.status is Status.QUEUED:
            self.backlog.add(job)
        else:
            self.backlog.discard(job.id)
        self.admission.observe(job, event, self.member.policy)

        known = self._deadline_of.pop(job.id, None)
        if known is not None:
            self._deadlines.remove((known, job.id))
        if job.ended:
            self._on_end(job)
        else:
            self._deadline_of[job.id] = job.deadline
            self._deadlines.add((job.deadline, job.id))
        if spec.waiter:
            self.waiters[spec.waiter] += (known is None) - job.ended
            if not self.waiters[spec.waiter]:
                del self.waiters[spec.waiter]


class Found(NamedTuple):
    queue: ModelQueue
    job: JobState
