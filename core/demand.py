"""How many workers a model needs. Pure: events and the time arrive as arguments."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.flows import ShareRules
from ..schemas.jobs import JobState
from ..schemas.lanes import Lane
from .backlog import Backlog
from .folds.progress import Progress
from .meters import WINDOW_S, Meter

# Work that is late is given this long to clear.
_CATCH_UP_S = 60.0
# Workers are meant to be this busy with traffic that does not wait.
_UTILIZATION = 0.8
# A worker's speed is averaged over about this many seconds in which it had a backlog, and is not
# trusted on fewer than the second.
_SPEED_OVER_S, _SPEED_AFTER_S = 300.0, 15.0
# A job that has waited this long shows that every worker is full.
_FULL_AFTER_S = 1.0
# Waiting jobs are summed by when they are due, to this precision.
_BUCKET_S = 10


@dataclass(slots=True)
class _Sum:
    prompt_tokens: int = 0
    choices: int = 0
    max_tokens: int = 0

    def add(self, spec: wire.Accepted, times: int = 1) -> Self:
        self.prompt_tokens += times * spec.prompt_tokens
        self.choices += times * spec.choices
        self.max_tokens += times * spec.choices * spec.max_tokens
        return self


class Demand:
    """Estimates the workers needed: the work a second that is due, over one worker's speed.

    A waiting job is due when half its TTL has gone, which leaves time for workers to start. Work
    that has just arrived and started counts too, or a fleet that keeps up would look unneeded.
    """

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.rules = ShareRules()
        # For each lane, the mean output of recent jobs.
        self._output = dict.fromkeys(Lane, 256.0)
        self._row_work = 0.0
        self._waiting: dict[tuple[Lane, int], _Sum] = defaultdict(_Sum)
        self._started = Meter()
        self._done = 0.0
        self._ticked_at: float | None = None
        self._full_work = self._full_worker_s = 0.0
        self._busy_work = self._busy_worker_s = 0.0

    @property
    def worker_speed(self) -> float | None:
        """One worker's work a second, which is unknown until the workers have had a backlog."""
        is_known = self._full_worker_s >= _SPEED_AFTER_S and self._full_work > 0
        return self._full_work / self._full_worker_s if is_known else None

    @property
    def least_speed(self) -> float | None:
        """A worker's speed, or before any backlog what it did whenever it had anything to do."""
        is_known = self._busy_worker_s > 0 and self._busy_work > 0
        return self.worker_speed or (self._busy_work / self._busy_worker_s if is_known else None)

    def track(self, job: JobState) -> None:
        """Counts a job's waiting work. Call it at each change, before the backlog takes that in."""
        waits_as = job.spec if job.is_in_line else None
        for spec, change in ((self._backlog.filed_as(job.id), -1), (waits_as, 1)):
            if spec:
                due_at = job.eligible_at + min(spec.ttl_s, spec.timeout_s) / 2
                key = (spec.lane, int(due_at // _BUCKET_S))
                if not self._waiting[key].add(spec, change).choices:
                    del self._waiting[key]

    def observe(self, job: JobState, event: wire.Event | None, now: float) -> None:
        """Learns the recent traffic from an event. It is not for history that is read again."""
        spec = job.spec
        if isinstance(event, wire.Started) and job.attempt == 1 and not spec.row:
            if now - job.eligible_at <= WINDOW_S:
                self._started.add(now, self._work(spec.lane, _Sum().add(spec)))
        elif isinstance(event, wire.Completed):
            mean = sum(event.positions) / spec.choices
            self._output[spec.lane] += 0.05 * (mean - self._output[spec.lane])
        elif isinstance(event, wire.Accepted) and spec.row:
            weight = 0.05 if self._row_work else 1.0
            self._row_work += weight * (self._work(spec.lane, _Sum().add(spec)) - self._row_work)

    def on_output(self, progress: Progress) -> None:
        for tokens in progress.tokens.values():
            self._done += self.rules.work(tokens.prefilled, tokens.output)

    def tick(self, now: float, workers: float, paused: Collection[Lane], running: int = 0) -> None:
        """Measures the workers' speed. Call it every second or so, with the jobs `running`."""
        elapsed_s = 0.0 if self._ticked_at is None else max(0.0, now - self._ticked_at)
        heads = (job for job in self._backlog.heads() if job.spec.lane not in paused)
        kept = math.exp(-elapsed_s / _SPEED_OVER_S)
        if workers and (running or self._done):
            self._busy_work = self._busy_work * kept + self._done
            self._busy_worker_s = (
                self._busy_worker_s * kept + min(workers, running or 1) * elapsed_s
            )
        if workers and any(now - job.eligible_at > _FULL_AFTER_S for job in heads):
            self._full_work = self._full_work * kept + self._done
            self._full_worker_s = self._full_worker_s * kept + workers * elapsed_s
        self._ticked_at, self._done = now, 0.0

    def workers_needed(
        self,
        now: float,
        running: float,
        batches: Iterable[BatchState],
        paused: Collection[Lane],
        seen: float = 1.0,
    ) -> int:
        """The workers needed, if running jobs fill `running` and this sees `seen` of all work."""
        due: list[tuple[float, float]] = [
            (bucket * _BUCKET_S, self._work(lane, each))
            for (lane, bucket), each in self._waiting.items()
            if lane not in paused
        ]
        for batch in () if Lane.BATCH in paused else batches:
            if not batch.awaits_start(now):
                due.append((batch.due_at, (batch.total - batch.fed) * self._row_work))
        due.sort()
        totals = zip(due, accumulate(work for _, work in due), strict=True)
        to_clear = max((work / max(_CATCH_UP_S, at - now) for (at, _), work in totals), default=0)
        recent = self._started.total(now) / WINDOW_S
        if not (due or recent or running):
            return 0
        speed, work = self.worker_speed, (recent / _UTILIZATION + to_clear) / seen
        return max(1, math.ceil(work / speed if speed else running))

    def _work(self, lane: Lane, jobs: _Sum) -> float:
        output = min(jobs.max_tokens, round(self._output[lane] * jobs.choices))
        return self.rules.work(jobs.prompt_tokens, output)
