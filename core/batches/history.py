"""What each flow of one model has been served: just now, and in each half hour of the last day."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ...schemas.flows import Flow

DAY_S = 86400.0
_PERIODS = 48

# The present is an average over about this long.
_PRESENT_S = 20.0
# A flow is taken to want more than it got if it had jobs waiting for this part of the time, or has
# had them for this long without a break.
_BACKLOGGED_PART, _BACKLOGGED_S = 0.8, 3.0
# A speed is not trusted on fewer seconds with a backlog.
_SPEED_AFTER_S = 2.0
_NEGLIGIBLE = 1e-3


def _totals() -> defaultdict[Flow, float]:
    return defaultdict(float)


@dataclass(eq=False)
class Load:
    """Sums over a stretch of time."""

    seconds: float = 0.0
    work: defaultdict[Flow, float] = field(default_factory=_totals)
    # The part of `work` that was for jobs which are no rows.
    job_work: defaultdict[Flow, float] = field(default_factory=_totals)
    waiting_s: defaultdict[Flow, float] = field(default_factory=_totals)
    # While any flow had jobs waiting, so that the workers were full.
    full_work: float = 0.0
    full_worker_s: float = 0.0

    @property
    def worker_speed(self) -> float | None:
        """Work a second, if the workers were full for long enough to show it."""
        is_known = self.full_worker_s >= _SPEED_AFTER_S and self.full_work > 0
        return self.full_work / self.full_worker_s if is_known else None

    def backlogged(self) -> set[Flow]:
        least_s = _BACKLOGGED_PART * self.seconds
        return {flow for flow, seconds in self.waiting_s.items() if seconds >= least_s}

    def add(self, other: "Load") -> None:
        self.seconds += other.seconds
        self.full_work += other.full_work
        self.full_worker_s += other.full_worker_s
        for ours, theirs in zip(self._by_flow(), other._by_flow(), strict=True):
            for flow, amount in theirs.items():
                ours[flow] += amount

    def fade(self, kept: float) -> None:
        self.seconds *= kept
        self.full_work *= kept
        self.full_worker_s *= kept
        for totals in self._by_flow():
            for flow in list(totals):
                totals[flow] *= kept
                if totals[flow] < _NEGLIGIBLE:
                    del totals[flow]

    def _by_flow(self) -> tuple[defaultdict[Flow, float], ...]:
        return self.work, self.job_work, self.waiting_s


class History:
    """It is kept in memory, so a process that starts knows only the present."""

    def __init__(self, day_s: float = DAY_S) -> None:
        """The simulator's days are shorter."""
        self.period_s = day_s / _PERIODS
        self.present = Load()
        # What has happened since the last tick. Its owner adds to the work.
        self.fresh = Load()
        self._periods: dict[int, Load] = {}
        self._number, self._current = 0, Load()
        self._waiting_s: dict[Flow, float] = {}
        self._ticked_at: float | None = None
        # The time between the last two ticks.
        self.tick_s = 0.0

    def backlogged_now(self) -> set[Flow]:
        lasting = {flow for flow, seconds in self._waiting_s.items() if seconds >= _BACKLOGGED_S}
        return lasting | (self.present.backlogged() & self._waiting_s.keys())

    def last_seen(self, at: float) -> Load | None:
        """The load when it was last this time of day."""
        return self._periods.get(int(at // self.period_s) % _PERIODS)

    def tick(self, now: float, workers: float, waiting: Collection[Flow]) -> None:
        """For calling about twice a second, with the flows that have jobs waiting."""
        fresh, self.fresh, before = self.fresh, Load(), self._waiting_s
        elapsed_s = now - (now if self._ticked_at is None else self._ticked_at)
        self._ticked_at = now
        # A clock that has stepped, or a process that was paused, measures nothing.
        if not 0 <= elapsed_s <= _PRESENT_S:
            return
        self._waiting_s = {each: before.get(each, -elapsed_s) + elapsed_s for each in waiting}
        fresh.seconds = self.tick_s = elapsed_s
        fresh.waiting_s.update((flow, elapsed_s) for flow in waiting if flow in before)
        if workers and fresh.waiting_s:
            fresh.full_work, fresh.full_worker_s = sum(fresh.work.values()), workers * elapsed_s
        self.present.fade(math.exp(-elapsed_s / _PRESENT_S))
        self.present.add(fresh)
        if (number := int(now // self.period_s)) != self._number:
            if self._current.seconds >= self.period_s / 2:
                self._periods[self._number % _PERIODS] = self._current
            self._number, self._current = number, Load()
        self._current.add(fresh)
