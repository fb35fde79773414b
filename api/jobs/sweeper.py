"""Ends the jobs that nobody else would: those past a deadline, and those whose client has gone."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from ...broker.client import Member
from ...core.fold import expiry
from ...schemas import wire
from ...schemas.errors import BrokerUnavailable
from ...schemas.jobs import HORIZON_S
from .lookup import ModelQueue

_TICK_S = 0.2
_EXPIRIES_AT_ONCE = 2000


class Sweeper:
    """Every replica sweeps. The fold lets only the first ending count."""

    def __init__(self, member: Member, queues: Collection[ModelQueue]) -> None:
        self._member = member
        self._queues = queues
        self._abandoned: dict[str, tuple[wire.Event, float]] = {}
        self._urged = asyncio.Event()

    def abandon(self, job_id: str, why: str) -> None:
        """Cancel a job as soon as the broker allows, even one whose `accepted` is yet to land."""
        self._abandoned[job_id] = (wire.Cancelled(job_id, why), self._member.now() + HORIZON_S)
        self._urged.set()

    def abandon_batch(self, batch_id: str) -> None:
        self._abandoned[batch_id] = (wire.BatchCancelled(batch_id), self._member.now() + HORIZON_S)

    def forget(self, job_id: str) -> None:
        self._abandoned.pop(job_id, None)

    async def run(self) -> None:
        while True:
            self._urged.clear()
            await self.sweep()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._urged.wait()

    async def sweep(self) -> None:
        member, now = self._member, self._member.now()
        for queue in self._queues:
            queue.tend()
            live = queue.view.live
            events: list[wire.Event] = [expiry(j) for j in queue.overdue(now, _EXPIRIES_AT_ONCE)]
            batches = queue.view.batches
            abandoned = (event for event, _ in self._abandoned.values())
            events += [each for each in abandoned if each.id in live or each.id in batches]
            if dead := {replica for replica in queue.waiters if member.roster.is_dead(replica)}:
                why = "The API replica on which its client waited has gone."
                events += [
                    wire.Cancelled(j.id, why) for j in live.values() if j.spec.waiter in dead
                ]
            if events and member.connected:
                with suppress(BrokerUnavailable):
                    await member.publish(queue.model.name, events)
        for job_id, (_, void_after) in list(self._abandoned.items()):
            if now > void_after and not any(job_id in each.view.live for each in self._queues):
                self.forget(job_id)
