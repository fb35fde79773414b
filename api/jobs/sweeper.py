"""Writes the events that no request would: for a start time, a deadline, or a client that left."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ...broker.control import Control
from ...broker.events import Events
from ...broker.waiting import wait_for_event
from ...core.folds.fold import expiry
from ...core.partitions.layout import Address
from ...core.queue import JobQueue
from ...core.roster import Roster
from ...schemas import wire
from ...schemas.errors import BrokerUnavailable
from ...schemas.jobs import HORIZON_S
from ...store.views import Views

_TICK_S = 0.2
_JOBS_AT_ONCE = 2000
# In a partition that this replica does not follow, it cannot see a late job land.
_BLIND_EVERY_S = 5.0


@dataclass(slots=True)
class _Abandoned:
    model: str
    partition: int
    event: wire.Event
    # It can land until this time. 0 if it is known to have.
    may_land_until: float
    written_at: float = float("-inf")


@dataclass(frozen=True)
class Sweeper:
    """Every replica sweeps. The fold lets only the first ending count."""

    queues: Mapping[str, JobQueue]
    views: Mapping[str, Views]
    events: Events
    control: Control
    roster: Roster
    _abandoned: dict[str, _Abandoned] = field(default_factory=dict)
    _urged: asyncio.Event = field(default_factory=asyncio.Event)

    def abandon(self, model: str, job: wire.Accepted | Address, why: str) -> None:
        """Cancel a job as soon as the broker allows. At an `Address`, it may be yet to land."""
        until = self.events.status.now() + HORIZON_S if isinstance(job, Address) else 0.0
        self._abandoned[job.id] = _Abandoned(
            model, job.partition, wire.Cancelled(job.id, why), until
        )
        self._urged.set()

    def abandon_batch(self, model: str, batch: Address) -> None:
        event, until = wire.BatchCancelled(batch.id), self.events.status.now() + HORIZON_S
        self._abandoned[batch.id] = _Abandoned(model, batch.partition, event, until)

    def forget(self, job_id: str) -> None:
        self._abandoned.pop(job_id, None)

    async def run(self) -> None:
        while True:
            self._urged.clear()
            await self.sweep()
            await wait_for_event(self._urged, _TICK_S)

    def tend_queues(self) -> None:
        for model, queue in self.queues.items():
            taking = sum(not each.draining for each in self.roster.workers(model).values())
            queue.tend(self.events.status.now(), self.control.policy, taking, self.control.paused)

    async def sweep(self) -> None:
        self.tend_queues()
        now = self.events.status.now()
        for model, queue in self.queues.items():
            due = [e for e in self._abandoned.values() if e.model == model and self._is_due(e, now)]
            events = [(each.partition, each.event) for each in due]
            starting = queue.start_times.before(now, _JOBS_AT_ONCE)
            events += ((job.spec.partition, wire.Eligible(job.id)) for job in starting)
            events += ((j.spec.partition, expiry(j)) for j in queue.overdue(now, _JOBS_AT_ONCE))
            outstayed = queue.deadlines.outstayed(time.monotonic(), _JOBS_AT_ONCE)
            events += ((job.spec.partition, expiry(job, waited_s)) for job, waited_s in outstayed)
            if dead := {replica for replica in queue.waiters if self.roster.is_dead(replica)}:
                why = "The API replica on which its client waited has gone."
                orphans = (j.spec for j in self.views[model].live() if j.spec.waiter in dead)
                events += ((each.partition, wire.Cancelled(each.id, why)) for each in orphans)
            if events and self.events.status.connected:
                with suppress(BrokerUnavailable):
                    await self.events.publish_each(model, events)
                    for each in due:
                        each.written_at = now
        for id, each in list(self._abandoned.items()):
            if now > each.may_land_until and not self._is_due(each, now, float("inf")):
                self.forget(id)

    def _is_due(self, each: _Abandoned, now: float, every_s: float = _BLIND_EVERY_S) -> bool:
        if view := self.views[each.model].followed.get(each.partition):
            return each.event.id in view.live or each.event.id in view.batches
        return now - each.written_at >= every_s
