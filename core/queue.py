"""One model's unfinished jobs as an API replica sees them, kept current by the fold."""

from collections import Counter
from collections.abc import Collection

from ..schemas import wire
from ..schemas.flows import ShareRules
from ..schemas.jobs import JobState
from ..schemas.lanes import Lane
from ..schemas.policy import Policy
from .admission import Admission
from .backlog import Backlog
from .deadlines import Deadlines, StartTimes, Timetable
from .demand import Demand
from .partitions.summaries import Elsewhere


class JobQueue:
    def __init__(self) -> None:
        self.rules = ShareRules()
        self.backlog = Backlog(self.rules)
        self.admission = Admission(self.backlog)
        self.demand = Demand(self.backlog)
        self.running: dict[str, JobState] = {}
        # How many unfinished jobs have a client waiting on each replica.
        self.waiters: Counter[str] = Counter()
        # For each lane, with rows of batches: when each waiting job came, and their prompt tokens.
        self.arrivals = {lane: Timetable() for lane in Lane}
        self.queued_tokens: Counter[Lane] = Counter()
        self.start_times = StartTimes()
        self.deadlines = Deadlines()

    @property
    def elsewhere(self) -> Elsewhere:
        return self.admission.elsewhere

    def depth(self, lane: Lane) -> int:
        """How many jobs wait in a lane, in all partitions, including the rows of batches."""
        return len(self.arrivals[lane]) + self.elsewhere.lanes[lane].waiting

    def position(self, job: JobState) -> int | None:
        """An estimate of a waiting job's place in line, from 1."""
        if job.id not in self.backlog:
            return None
        return 1 + round((self.backlog.position(job) - 1) / self.elsewhere.seen)

    def tend(self, now: float, policy: Policy, workers: int, paused: Collection[Lane]) -> None:
        """Follow the policy and the clock. `workers` is how many take jobs."""
        self.demand.tick(now, workers * self.elsewhere.seen, paused, len(self.running))
        waiting = len(self.backlog) + self.elsewhere.waiting
        self.rules = self.demand.rules = policy.share_rules(now, waiting)
        self.backlog.set_rules(self.rules)

    def overdue(self, now: float, limit: int) -> list[JobState]:
        return self.deadlines.overdue(now, limit)

    def observe(self, job: JobState, event: wire.Event | None, policy: Policy) -> None:
        spec = job.spec
        self.start_times.observe(job)
        self.demand.track(job)
        self.running.pop(job.id, None)
        if job.owner:
            self.running[job.id] = job
        if before := self.backlog.filed_as(job.id):
            self.arrivals[before.lane].discard(job.id)
            self.queued_tokens[before.lane] -= spec.prompt_tokens
        if job.is_in_line:
            self.arrivals[spec.lane].put(job, job.waits_since)
            self.queued_tokens[spec.lane] += spec.prompt_tokens
            self.backlog.add(job)
        else:
            self.backlog.discard(job.id)
        self.admission.observe(job, event, policy)

        is_new = job.id not in self.deadlines
        self.deadlines.observe(job)
        if spec.waiter:
            self.waiters[spec.waiter] += is_new - job.ended
            if not self.waiters[spec.waiter]:
                del self.waiters[spec.waiter]
