"""Seeded days of traffic in the simulator, with batches that have deadlines.

A minute passes in each virtual second, and the worker does a few jobs a second. So a day has some
thousands of jobs, and takes a few seconds of CPU. The planner is told that days are this short, and
keeps its other settings, which makes it slower to react than it is on a real day.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from ....bench.scenario import Hardware, Scenario
from ....bench.simulated_batches import RowSize, SimulatedFeeder
from ....bench.simulator import Simulation
from ....core.batches.planner import Move
from ....core.folds.progress import Progress
from ....schemas import wire
from ....schemas.batches import BatchState
from ....schemas.flows import Flow
from ....schemas.jobs import JobState
from ....schemas.lanes import Lane

HOUR_S = 60.0
DAY_S = 24 * HOUR_S
TENANT = "reports"
CHAT, MOVED = Flow(Lane.INTERACTIVE, "app"), Flow(Lane.STANDARD, TENANT)

_HARDWARE = Hardware(slots=8, max_step_tokens=512, step_s=0.15, token_s=0.001)
# About what that worker does of the jobs below.
_JOBS_PER_S = 3.8
_MEAN_JOB = RowSize(100, 5)
# A flow has a backlog if its next job has waited this long.
_BACKLOGGED_S = 2.0
# More rows than any batch can get through.
_ENDLESS = int(12 * HOUR_S * 2 * _JOBS_PER_S)


class _Curve(NamedTuple):
    """A flow's load as a part of the worker's speed, at its quietest and at its daily peak."""

    flow: Flow
    low: float
    high: float
    peak_hour: float


_CURVES = (
    _Curve(CHAT, 0.02, 0.35, 14),
    _Curve(Flow(Lane.STANDARD, "search"), 0.05, 0.35, 12),
    _Curve(Flow(Lane.STANDARD, "support"), 0.10, 0.25, 16),
)
# Tenants with batches that have no deadline, and the part of the time in which each has one.
_RIVALS = {"archive": 1.0, "research": 0.6}

# A batch's time is cut into this many slices.
SLICES = 12


class Order(NamedTuple):
    """A batch that is wanted by a time."""

    starts_at: float
    finish_by: float
    # Its size, as a part of the most that the tenant's share of both lanes can do by then.
    demand: float
    rows: list[RowSize]

    def slice_at(self, now: float) -> int:
        return int(SLICES * (now - self.starts_at) / (self.finish_by - self.starts_at))


@dataclass
class Outcome:
    """What happened from a batch's start to its deadline."""

    first_forecast: float | None = None
    # By slice: its rows that completed, and those of them that had been moved.
    completed: Counter[int] = field(default_factory=Counter)
    completed_moved: Counter[int] = field(default_factory=Counter)
    first_token_s: list[float] = field(default_factory=list)
    # For each flow, the work of every flow while that one had a backlog and moved rows waited.
    contested: dict[Flow, Counter[Flow]] = field(default_factory=lambda: defaultdict(Counter))


def orders(seed: int, days: float) -> list[Order]:
    """One after another, at all times of day, each with 3 to 10 hours."""
    rng, at, found = random.Random(f"orders {seed}"), 0.0, list[Order]()
    while True:
        starts_at = at + rng.uniform(0.5, 2) * HOUR_S
        if (at := starts_at + rng.uniform(3, 10) * HOUR_S) > days * DAY_S:
            return found
        scale = rng.uniform(0.7, 1.5)
        rows = [_size(rng, scale) for _ in range(_ENDLESS)]
        found.append(Order(starts_at, at, rng.uniform(0.3, 1), rows))


class _Feeder(SimulatedFeeder):
    # If this is set, it takes the planner's place, and says when the tenant goes flat out.
    is_flat_out: Callable[[float], bool] | None = None

    def moves(self) -> Iterable[Move]:
        """Flat out, the tenant has rows waiting in both lanes, and so gets all of its share."""
        if self.is_flat_out is None:
            return super().moves()
        if not self.is_flat_out(self.world.now):
            return ()
        world, own = self.world, Flow(Lane.BATCH, TENANT)
        flows = world.backlog.flows()
        moved = len(list(world.backlog.line(MOVED))) if MOVED in flows else 0
        rows: Iterable[JobState] = ()
        if own in flows:
            rows = islice(world.backlog.line(own), max(0, _HARDWARE.slots - moved))
        elif all(b.fed == b.total for b in self.batches.values() if b.spec.tenant == TENANT):
            rows = (job for job in world.live.values() if job.spec.flow == own)
        return [Move(job, wire.Moved(job.id, 1, Lane.STANDARD, 9, job.spec.ttl_s)) for job in rows]


class Days:
    """One seed's traffic, into which batches can be put, one after another."""

    def __init__(self, seed: int, days: float) -> None:
        rng = random.Random(f"traffic {seed}")
        self.world = Simulation(Scenario((), hardware=_HARDWARE, seed=seed))
        self.feeder = _Feeder(self.world, DAY_S)
        self._end = days * DAY_S
        self._watched: tuple[BatchState, Order] | None = None
        self._outcome = Outcome()
        self.world.listeners.append(self._count_row)
        self.world.output_listeners.append(self._count_work)
        for curve in _CURVES:
            self._schedule_jobs(curve, rng)
        for tenant, busy in _RIVALS.items():
            self._schedule_rival(tenant, busy, rng)

    def run_until(self, at: float) -> None:
        self.world.run(at - self.world.now)

    def with_deadline(self, order: Order, rows: int) -> Outcome:
        """Runs a batch of the order's first rows, from now to its deadline."""
        batch = self.feeder.add(TENANT, order.rows[:rows], order.finish_by)
        return self._watch(batch, order)

    def by_script(self, order: Order, flat_out: Container[int], rows: int | None) -> Outcome:
        """Runs so many rows, or endless ones, until the deadline, flat out in these slices."""
        self.feeder.is_flat_out = lambda now: order.slice_at(now) in flat_out
        return self._watch(self.feeder.add(TENANT, order.rows[:rows]), order)

    def _watch(self, batch: BatchState, order: Order) -> Outcome:
        waits = self.world.results[CHAT].first_token_s
        outcome = self._outcome = Outcome(self.feeder.forecast(batch))
        self._watched, earlier = (batch, order), len(waits)
        self.run_until(order.finish_by)
        self._watched, outcome.first_token_s = None, waits[earlier:]
        return outcome

    def _count_row(self, job: JobState, event: wire.Event) -> None:
        if self._watched and job.spec.row and isinstance(event, wire.Completed):
            batch, order = self._watched
            if job.spec.row.batch == batch.id:
                self._outcome.completed[number := order.slice_at(self.world.now)] += 1
                self._outcome.completed_moved[number] += job.times_moved > 0

    def _count_work(self, progress: Progress) -> None:
        backlog, since = self.world.backlog, self.world.now - _BACKLOGGED_S
        if not self._watched or MOVED not in backlog.flows():
            return
        for waiting in (job.spec.flow for job in backlog.heads() if job.waits_since < since):
            for flow, tokens in progress.tokens.items():
                work = self.world.rules.work(tokens.prefilled, tokens.output)
                self._outcome.contested[waiting][Flow(*flow)] += round(work)

    def _schedule_jobs(self, curve: _Curve, rng: random.Random) -> None:
        """Each day has its own level, within a quarter, and its peak within an hour and a half."""
        for day in range(math.ceil(self._end / DAY_S)):
            level, peak_hour = rng.uniform(0.75, 1.25), curve.peak_hour + rng.uniform(-1.5, 1.5)
            at, most = day * DAY_S, level * curve.high * _JOBS_PER_S
            while (at := at + rng.expovariate(most)) < (day + 1) * DAY_S:
                height = (1 + math.cos((at / HOUR_S - peak_hour) * math.tau / 24)) / 2
                if rng.random() * curve.high < curve.low + (curve.high - curve.low) * height:
                    self.world.after(at, partial(self._submit, curve.flow, _size(rng)))

    def _submit(self, flow: Flow, size: RowSize) -> None:
        self.world.submit(flow, *size)

    def _schedule_rival(self, tenant: str, busy: float, rng: random.Random) -> None:
        """Its batches last 2 to 8 hours, with no daily pattern."""
        rows, at = [_size(rng) for _ in range(_ENDLESS)], 0.0

        def start(seconds: float) -> None:
            batch = self.feeder.add(tenant, rows)
            self.world.after(seconds, partial(self.feeder.cancel, batch))

        while at < self._end:
            seconds = rng.uniform(2, 8) * HOUR_S
            if rng.random() < busy:
                self.world.after(at, partial(start, seconds))
            at += seconds


def _size(rng: random.Random, scale: float = 1.0) -> RowSize:
    """Log-normal lengths. One in twenty is over two and a half times the mean."""
    lengths = (scale * mean * min(8, rng.lognormvariate(-0.245, 0.7)) for mean in _MEAN_JOB)
    return RowSize(*(max(1, round(each)) for each in lengths))
