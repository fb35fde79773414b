"""Acts on the planner's decisions: moves rows between lanes, and publishes forecasts."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ..api.jobs.rate_limits import RateLimits
from ..broker.control import Control
from ..broker.events import Events
from ..core.batches.planner import TICK_S, Conditions, Move, Planner
from ..core.partitions.layout import Address
from ..core.queue import JobQueue
from ..core.roster import Roster
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.errors import BrokerUnavailable
from ..schemas.lanes import Lane
from ..schemas.policy import Caller
from ..store.views import Views
from .parts import Placed

_FORECAST_EVERY_S = 2.0
# A forecast is published again when it has changed by this part of the time left, and by a second.
_NEWS_PART = 0.03


class _Told(NamedTuple):
    number: int
    end: float | None


@dataclass
class DeadlineKeeper:
    """Every API replica has one for each model. It acts for the batches that the replica feeds."""

    model: str
    views: Views
    queue: JobQueue
    planner: Planner
    events: Events
    control: Control
    roster: Roster
    rate_limits: RateLimits
    is_ours: Callable[[BatchState], bool]
    # The last forecast that it published for each batch.
    _told: dict[str, _Told] = field(default_factory=dict)
    _forecast_at: float = -math.inf

    async def run(self) -> None:
        while True:
            self.planner.tick(self.events.status.now(), self._conditions())
            batches = self.views.batches()
            ours = {
                id: each for id, each in batches.items() if each.is_timed and self.is_ours(each)
            }
            if ours and self.events.status.connected:
                with suppress(BrokerUnavailable):
                    await self._move_rows(ours)
                    await self._publish_forecasts(ours)
            self._told = {id: told for id, told in self._told.items() if id in ours}
            await asyncio.sleep(TICK_S)

    def forecast(self, batch: BatchState) -> float | None:
        """When a batch would end if it were created, or rescheduled, as it is given."""
        return self.planner.forecast(batch, self.views.batches().values(), self.events.status.now())

    def _conditions(self) -> Conditions:
        taking = [each for each in self.roster.workers(self.model).values() if not each.draining]
        seen = self.queue.elsewhere.seen
        slots = round(seen * sum(each.slots for each in taking))
        return Conditions(self.control.policy, self.control.paused, seen * len(taking), slots)

    async def _by_tenant(self, ours: dict[str, BatchState]) -> AsyncIterator[list[BatchState]]:
        """All the batches of each tenant that has one in `ours`.

        A plan takes about a millisecond, so the event loop gets a turn before each.
        """
        found: dict[str, list[BatchState]] = {each.spec.tenant: [] for each in ours.values()}
        for batch in self.views.batches().values():
            found.get(batch.spec.tenant, []).append(batch)
        for batches in found.values():
            await asyncio.sleep(0)
            yield batches

    async def _move_rows(self, ours: dict[str, BatchState]) -> None:
        now = self.events.status.now()
        moves = [
            (move.job.spec.partition, move.event)
            async for batches in self._by_tenant(ours)
            for move in self.planner.moves(batches, now)
            if (row := move.job.spec.row) and row.batch in ours and self._pay_for(move, now)
        ]
        await self.events.publish_each(self.model, moves)

    def _pay_for(self, move: Move, now: float) -> bool:
        """Charges a row to the rate limits of its batch's key, as a job. False if it must wait."""
        spec = move.job.spec
        settings = self.control.policy.tenants.get(spec.tenant)
        if move.event.lane is Lane.BATCH or settings is None:
            return True
        named = self.control.keys.by_id.get(spec.key or "")
        in_policy = (each for each in settings.keys if spec.key and each.startswith(spec.key))
        digest = named.digest if named else next(in_policy, spec.key or spec.tenant)
        caller = Caller(spec.tenant, settings, digest)
        if not self.rate_limits.can_spare(caller, spec.prompt_tokens, now):
            return False
        address = Address(spec.id, spec.partition, spec.partitions)
        self.rate_limits.charge(caller, spec.prompt_tokens, (self.model, address))
        return True

    async def _publish_forecasts(self, ours: dict[str, BatchState]) -> None:
        if time.monotonic() - self._forecast_at < _FORECAST_EVERY_S:
            return
        self._forecast_at = time.monotonic()
        news = {id: forecast async for id, forecast in self._news(ours)}
        await self.events.publish_each(self.model, (_event(ours[id], e) for id, e in news.items()))
        self._told |= news

    async def _news(self, ours: dict[str, BatchState]) -> AsyncIterator[tuple[str, _Told]]:
        now = self.events.status.now()
        async for batches in self._by_tenant(ours):
            ends = self.planner.forecasts(batches, now)
            for batch in (each for each in batches if each.id in ours and each.id in ends):
                forecast = _Told(batch.times_rescheduled, ends[batch.id])
                finish_by = batch.spec.finish_by or math.inf
                if _is_news(forecast, self._told.get(batch.id), finish_by, now):
                    yield batch.id, forecast


def _is_news(new: _Told, old: _Told | None, finish_by: float, now: float) -> bool:
    if old is None or old.number != new.number or old.end is None or new.end is None:
        return new != old
    has_turned = (old.end <= finish_by) != (new.end <= finish_by)
    return has_turned or abs(new.end - old.end) > max(1.0, _NEWS_PART * (new.end - now))


def _event(batch: BatchState, forecast: _Told) -> Placed:
    """A part tells its whole."""
    whole = batch.spec.part_of or batch.spec
    return whole.partition, wire.BatchForecast(whole.id, batch.id, *forecast)
