"""What an API replica knows of one model's jobs, kept current by the fold."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sortedcontainers import SortedList

from ..broker.member import Member
from ..broker.tickets import Tickets
from ..render.model import Model
from ..render.prompts import Renderer
from ..render.settings import Caps
from ..schemas import wire
from ..schemas.backlog import Backlog
from ..schemas.errors import Refusal
from ..schemas.fold import JobState, Status
from ..schemas.lanes import Lane
from ..schemas.share import ShareRules
from ..store.view import JobView
from .admission import Admission
from .meters import Meter


class ModelQueue:
    def __init__(
        self,
        member: Member,
        model: Model,
        view: JobView,
        tickets: Tickets,
        caps: Caps,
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
        # How many unfinished jobs have a client waiting on each replica.
        self.waiters: Counter[str] = Counter()
        self._member = member
        self._on_end = on_end
        self._deadlines = SortedList()
        self._deadline_of: dict[str, float] = {}
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}
        view.listener = self._on_change

    @property
    def workers(self) -> dict[str, wire.Capacity]:
        return self._member.roster.workers(self.model.name)

    @property
    def context(self) -> int:
        """Workers may run with less than the model allows. What none could run is refused."""
        limit = self.model.max_model_len
        return min(
            limit, max((each.max_model_len for each in self.workers.values()), default=limit)
        )

    @property
    def renderer(self) -> Renderer:
        return Renderer(self.model, self.context, self._caps)

    def find(self, job_id: str) -> JobState | None:
        job = self.view.get(job_id)
        return None if job is None or job.forgotten(self._member.now()) else job

    def require_disk(self) -> None:
        if not self.view.is_writable:
            raise Refusal(503, "disk_full", "This server's disk is full.", retry_after_s=5)

    def follow_policy(self) -> None:
        self.rules = self._member.policy.share_rules(self._member.now(), len(self.backlog))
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

    def _on_change(self, job: JobState, event: wire.Event | None) -> None:
        self.wake(job.id)
        spec, member = job.spec, self._member
        if isinstance(event, wire.Output):
            # History that is replayed at start-up is not recent work.
            if member.caught_up.is_set():
                prompt = spec.prompt_lengths[event.choice // spec.n] if not event.position else 0
                work = self.rules.work(prompt - event.cached_tokens, len(event.token_ids))
                self.work[spec.lane].add(member.now(), work)
            return
        if job.status is Status.QUEUED:
            self.backlog.add(job)
        else:
            self.backlog.discard(job.id)
        self.admission.observe(job, event, member.policy)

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
