"""The simulator's feeder. The batches' fold, their windows and the planner are the real code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from statistics import fmean
from typing import NamedTuple

from ..core.batches.history import DAY_S
from ..core.batches.planner import TICK_S, Conditions, Move, Planner
from ..core.batches.windows import Windows
from ..core.folds.batch_fold import fold_batch, note_row, row_cancellations
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.flows import Flow
from ..schemas.jobs import MAX_LIFE_S, JobState
from ..schemas.lanes import Lane
from .simulator import Simulation


class RowSize(NamedTuple):
    prompt_tokens: int
    output_tokens: int


class SimulatedFeeder:
    """Runs batches in a simulation of one partition. It does not model rate limits."""

    def __init__(self, world: Simulation, day_s: float = DAY_S) -> None:
        self.world = world
        self.planner = Planner(world.queue, day_s)
        self.batches: dict[str, BatchState] = {}
        # For each batch, how many of its rows have left the batch lane.
        self.moved: Counter[str] = Counter()
        self._rows: dict[str, Sequence[RowSize]] = {}
        self._numbers = count()
        world.listeners.append(self._observe)
        world.output_listeners.append(self.planner.on_output)
        self._tick()

    def add(
        self,
        tenant: str,
        rows: Sequence[RowSize],
        finish_by: float | None = None,
        start_at: float | None = None,
    ) -> BatchState:
        """Creates a batch. The state that it returns follows the run."""
        id, now, sample = f"batch-{next(self._numbers)}", self.world.now, rows[:1000]
        # As in a real file, `max_tokens` is only a limit.
        limit = max(each.output_tokens for each in sample)
        size = wire.BatchSize(len(rows), round(fmean(each.prompt_tokens for each in sample)), limit)
        spec = wire.BatchCreated(
            *(id, tenant, wire.Route.COMPLETIONS, "", "72h", MAX_LIFE_S, 0, now),
            start_at=start_at,
            finish_by=finish_by,
            size=size,
        )
        batch = fold_batch(fold_batch(None, spec, now), wire.BatchValidated(id, "", len(rows)), now)
        assert batch is not None
        self.batches[id], self._rows[id] = batch, rows
        return batch

    def reschedule(self, batch: BatchState, finish_by: float | None) -> None:
        event = wire.BatchRescheduled(batch.id, batch.times_rescheduled + 1, finish_by)
        fold_batch(batch, event, self.world.now)

    def cancel(self, batch: BatchState) -> None:
        if self.batches.pop(batch.id, None):
            self.world.publish(row_cancellations(batch))

    def forecast(self, batch: BatchState) -> float | None:
        return self.planner.forecasts(self.batches.values(), self.world.now).get(batch.id)

    def moves(self) -> Iterable[Move]:
        """The rows to move at this tick."""
        return self.planner.moves(self.batches.values(), self.world.now)

    def _tick(self) -> None:
        world, workers = self.world, len(self.world.workers)
        slots = workers * world.scenario.hardware.slots
        self.planner.tick(world.now, Conditions(world.scenario.policy, (), workers, slots))
        for batch in self.batches.values():
            world.publish(list(self._next_rows(batch, slots)))
        world.publish([move.event for move in self.moves()])
        world.after(TICK_S, self._tick)

    def _next_rows(self, batch: BatchState, slots: int) -> Iterator[wire.Event]:
        world, tenant = self.world, batch.spec.tenant
        if not batch.takes_row(batch.fed, world.now):
            return
        windows = Windows(tenant, self.batches.values(), world.backlog.rows, world.now)
        room = windows.room(batch, slots, world.scenario.policy.queue.max_batch_rows)
        rows = enumerate(self._rows[batch.id][batch.fed : batch.fed + room], batch.fed)
        for (position, size), turn in zip(rows, windows.turns(batch), strict=False):
            row = wire.Row(batch.id, position, "", turn)
            yield world.row(batch.job_id(position), Flow(Lane.BATCH, tenant), *size, row)

    def _observe(self, job: JobState, event: wire.Event) -> None:
        self.planner.observe(job, event)
        if job.spec.row and (batch := self.batches.get(job.spec.row.batch)):
            note_row(batch, job)
            self.moved[batch.id] += isinstance(event, wire.Moved) and job.times_moved == 1
            if batch.completed + batch.failed == batch.total:
                batch.finished_at = self.world.now
                del self.batches[batch.id], self._rows[batch.id]
