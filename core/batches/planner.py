"""Picks the rows that change lanes for a deadline, and forecasts when batches end.

An API replica has one planner for each model, and the simulator has one too. It is told what the
fold has changed, and the time arrives as an argument.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, groupby, islice, zip_longest
from typing import NamedTuple

from ...schemas import wire
from ...schemas.batches import BatchState, Phase
from ...schemas.errors import Refusal
from ...schemas.flows import Flow
from ...schemas.jobs import JobState
from ...schemas.lanes import TOP_PRIORITY, USUAL_PRIORITY, Lane, lane_of
from ...schemas.policy import Policy, Tenant
from ..folds.progress import Progress
from ..queue import JobQueue
from .history import DAY_S, History
from .outlook import Fleet, Outlook, Span
from .plan import Pending, expected_ends, limited, work_to_move
from .windows import urgency

TICK_S = 0.5

# Rows that wait in the standard lane cannot be taken back in time, so they are few: enough for this
# many ticks, but at least 4 rows, and at most 32 or one for each slot.
_WAITING_TICKS, _WAITING_ROWS = 3, (4, 32)
# A batch's own rows show their size once this many have completed. Until then no more than these
# are in the standard lane at once, since the size is a guess.
_SAMPLE_ROWS = 8
# A batch is not called late if it would be in time at best: with answers this short, where their
# length is a guess, and with workers this many times as fast, if they have never been full.
_SHORT_OUTPUT, _UNTRIED_SPEED_UP = 32, 8
# The weight of the latest job in a running mean.
_LATEST = 0.05

_ANYONE, _REMOVED = Tenant(), Tenant(max_lane=Lane.BATCH)


class Conditions(NamedTuple):
    policy: Policy
    paused: Collection[Lane]
    # Those that take jobs from the partitions which the process follows.
    workers: float
    slots: int


class Move(NamedTuple):
    job: JobState
    event: wire.Moved


class _Row(NamedTuple):
    """The tokens of a batch's mean row."""

    prompt: float
    cached: float
    output: float


class Planner:
    def __init__(self, queue: JobQueue, day_s: float = DAY_S) -> None:
        self._queue = queue
        self._history = History(day_s)
        self._outlook = Outlook(self._history)
        self._conditions = Conditions(Policy(), (), 0, 0)
        # For each batch, its rows that have not ended, by id.
        self._rows: dict[str, dict[str, JobState]] = {}
        # Running means: the output of a row that has no lower limit, and the time for a token.
        self._output_tokens, self._outputs_seen = 256.0, 0
        self._token_s: dict[Lane, float] = {}
        # A worker's speed when they were last full.
        self._full_speed: float | None = None

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        spec = job.spec
        if spec.row:
            rows = self._rows.setdefault(spec.row.batch, {})
            rows[job.id] = job
            if job.ended:
                del rows[job.id]
            if not rows:
                del self._rows[spec.row.batch]
        if isinstance(event, wire.Completed) and spec.lane is not Lane.INTERACTIVE:
            self._learn_from(job)

    def on_output(self, progress: Progress) -> None:
        work, rules = self._history.fresh.work, self._queue.rules
        for flow, tokens in progress.tokens.items():
            work[Flow(*flow)] += rules.work(tokens.prefilled, tokens.output)

    def tick(self, now: float, conditions: Conditions) -> None:
        """For calling every `TICK_S`."""
        self._conditions = conditions
        waiting = [f for f in self._queue.backlog.flows() if f.lane not in conditions.paused]
        self._history.tick(now, conditions.workers, waiting)
        self._full_speed = self._history.present.worker_speed or self._full_speed

    def moves(self, batches: Iterable[BatchState], now: float) -> Iterator[Move]:
        """The rows to move now. Each tenant's most urgent come first."""
        # Under `wfq`, the lane's last priority lets the tenant's own jobs go first. Under
        # `priority` it would let everyone's.
        is_fair = self._queue.rules.discipline == "wfq"
        priority = TOP_PRIORITY[Lane.BATCH] - 1 if is_fair else USUAL_PRIORITY[Lane.STANDARD]
        for tenant, own in _by_tenant(batches).items():
            if not self._may_use_standard_lane(tenant):
                stuck = filter(_waits_in_standard_lane, self._open(own))
                yield from (_move(job, USUAL_PRIORITY[Lane.BATCH]) for job in stuck)
            elif any(each.spec.finish_by and each.id in self._rows for each in own):
                yield from (_move(job, priority) for job in self._rows_behind(own, now))

    def forecasts(self, batches: Iterable[BatchState], now: float) -> dict[str, float | None]:
        """When each timed batch or part should end, by id. None if that cannot be told."""
        ends: dict[str, float | None] = {}
        for own in _by_tenant(batches).values():
            if any(each.is_timed for each in own):
                ends |= self._ends(own, now)
        return ends

    def forecast(self, batch: BatchState, others: Iterable[BatchState], now: float) -> float | None:
        """When a batch would end, in place of whatever `others` has of it or its parts."""
        own = _by_tenant(others).get(batch.spec.tenant, [])
        rivals = (each for each in own if (each.spec.part_of or each).id != batch.id)
        return self._ends(sorted([batch, *rivals], key=urgency), now).get(batch.id)

    def _ends(self, own: list[BatchState], now: float) -> dict[str, float | None]:
        ends: dict[str, float | None] = {each.id: None for each in own}
        if spans := self._spans(own, now):
            likely, best = ([self._pending(b, at_best) for b in own] for at_best in (False, True))
            expected = expected_ends(likely, spans, now)
            soonest = expected if best == likely else expected_ends(best, spans, now)
            for batch, end, at_best in zip(own, expected, soonest, strict=True):
                is_in_doubt = at_best <= (batch.spec.finish_by or math.inf) < end
                if self._mean_row(batch) and not is_in_doubt:
                    # One that gets too little runs until it has expired.
                    ends[batch.id] = min(end, batch.expires_at + 1)
        return ends

    def _rows_behind(self, own: list[BatchState], now: float) -> Iterator[JobState]:
        if not (spans := self._spans(own, now)):
            return
        pending = list(map(self._pending, own))
        due = work_to_move(pending, spans, now)
        room, moved, first = self._room(own, spans[0].rates.both_lanes, now), 0.0, 0
        for _, group in groupby(own, urgency):
            parts = list(group)
            row_work = max(1.0, *map(self._row_work, parts))
            in_lane = sum(job.spec.lane is not Lane.BATCH for job in self._open(parts))
            moved += in_lane * row_work
            # Moving an earlier batch's rows also makes way for a later one.
            count = math.ceil((max(due[first:]) - moved) / row_work)
            if now < pending[first].aim and all(b.completed < _SAMPLE_ROWS for b in parts):
                count = min(count, _SAMPLE_ROWS * len(parts) - in_lane)
            movable = filter(None, chain(*zip_longest(*map(self._movable, parts))))
            for job in islice(movable, max(0, count)):
                if not job.owner and (room := room - 1) < 0:
                    return
                moved += row_work
                yield job
            if any(each.fed < each.total and each.id in self._rows for each in parts):
                return  # It will have more rows to move, which go before a later batch's.
            first += len(parts)

    def _open(self, batches: Iterable[BatchState]) -> Iterator[JobState]:
        return (job for each in batches for job in self._rows.get(each.id, {}).values())

    def _movable(self, batch: BatchState) -> list[JobState]:
        """Its waiting rows, and then the running ones if it has no others left to queue."""
        rows = [job for job in self._open([batch]) if job.spec.lane is Lane.BATCH]
        running = [job for job in rows if job.owner] if batch.fed == batch.total else []
        return [job for job in rows if not job.owner] + running

    def _room(self, own: list[BatchState], rate: float, now: float) -> int:
        """How many more rows may wait in the standard lane, by the limits on the tenant's jobs."""
        queue, policy, tenant = self._queue, self._conditions.policy, own[0].spec.tenant
        try:
            queue.admission.check(Lane.STANDARD, tenant, policy, now)
        except Refusal:
            return 0
        fewest, usual = _WAITING_ROWS
        # A busy process ticks less often than it should.
        work = rate * _WAITING_TICKS * max(TICK_S, self._history.tick_s)
        rows = math.ceil(work / max(1.0, self._row_work(own[0])))
        most = min(max(fewest, rows), max(usual, self._conditions.slots))
        if (cap := self._settings(tenant).max_queued) is not None:
            jobs = queue.backlog.tenant_depth[tenant] + queue.elsewhere.tenant_depth[tenant]
            most = min(most, math.ceil((cap - jobs) * queue.elsewhere.seen))
        return most - sum(map(_waits_in_standard_lane, self._open(own)))

    def _spans(self, own: list[BatchState], now: float) -> list[Span] | None:
        """None while no rows can run, or the workers' speed is unknown."""
        policy, paused, workers, _ = self._conditions
        demand = self._queue.demand
        speed = demand.worker_speed or self._full_speed or demand.least_speed
        if not (workers and speed) or Lane.BATCH in paused:
            return None
        # A batch without a deadline is given a quarter of a day, after which the present goes on.
        ahead_s = 12 * self._history.period_s
        until = max(each.spec.finish_by or max(now, each.starts_at) + ahead_s for each in own)
        tenant, fleet = own[0].spec.tenant, Fleet(workers, speed)
        spans = self._outlook.spans(tenant, policy, self._queue.rules, fleet, now, until)
        most = self._most_moved(tenant, own[0])
        return spans if most == math.inf else limited(spans, most)

    def _most_moved(self, tenant: str, batch: BatchState) -> float:
        """The work a second that the tenant's settings let into the standard lane."""
        if not self._may_use_standard_lane(tenant):
            return 0.0
        settings, row = self._settings(tenant), self._mean_row(batch) or _Row(1, 0, 0)
        by_tokens = (settings.tokens_per_minute or math.inf) / max(1.0, row.prompt + row.output)
        rows_per_s = min(settings.requests_per_minute or math.inf, by_tokens) / 60
        return rows_per_s * max(1.0, self._row_work(batch))

    def _may_use_standard_lane(self, tenant: str) -> bool:
        """A pause of the batch lane is meant to stop batches, so no row goes round it."""
        is_paused = {Lane.STANDARD, Lane.BATCH}.intersection(self._conditions.paused)
        return not is_paused and self._settings(tenant).max_lane is not Lane.BATCH

    def _settings(self, tenant: str) -> Tenant:
        tenants = self._conditions.policy.tenants
        return tenants.get(tenant, _REMOVED if tenants else _ANYONE)

    def _pending(self, batch: BatchState, at_best: bool = False) -> Pending:
        rows: float = batch.total - batch.completed - batch.failed
        if batch.phase is Phase.VALIDATING and batch.spec.size:
            rows = batch.spec.size.rows
        if batch.phase is Phase.VALIDATING or batch.parts:
            # The rates are those of the partitions that this process follows.
            rows *= self._queue.elsewhere.seen
        row_work, rules = self._row_work(batch, at_best), self._queue.rules
        begun = (job for job in self._open([batch]) if job.began_at)
        done = (rules.work(j.prompt_tokens - j.cached_tokens, j.output_tokens) for j in begun)
        # However far a row has come, it may be a long one.
        work = rows * row_work - sum(min(each, 0.9 * row_work) for each in done)
        if at_best and self._full_speed is None:
            work /= _UNTRIED_SPEED_UP
        row = self._mean_row(batch, at_best)
        row_s = row.output * min(self._token_s.values(), default=0.0) if row else 0.0
        return Pending(batch.id, work, row_s, batch.starts_at, batch.spec.finish_by)

    def _row_work(self, batch: BatchState, at_best: bool = False) -> float:
        row, rules = self._mean_row(batch, at_best), self._queue.rules
        if row is None:
            return 0.0
        computed = (row.prompt - row.cached) * rules.prompt_token_cost
        return computed + row.output * rules.output_token_cost

    def _mean_row(self, batch: BatchState, at_best: bool = False) -> _Row | None:
        size, count = batch.spec.size, batch.completed
        if count >= (_SAMPLE_ROWS if size else 1):
            totals = (batch.input_tokens, batch.cached_tokens, batch.output_tokens)
            return _Row(*(each / count for each in totals))
        if size is None:
            return None
        limit = math.inf if size.max_tokens is None else size.max_tokens
        guess = min(self._output_tokens, _SHORT_OUTPUT) if at_best else self._output_tokens
        return _Row(size.prompt_tokens, 0, max(size.min_tokens, min(limit, guess)))

    def _learn_from(self, job: JobState) -> None:
        spec, tokens = job.spec, job.output_tokens
        if not spec.row:
            work = self._queue.rules.work(job.prompt_tokens - job.cached_tokens, tokens)
            self._history.fresh.job_work[spec.flow] += work
        elif job.choices[0].finish_reason == "stop" or tokens > self._output_tokens:
            self._outputs_seen += 1
            weight = max(_LATEST, 1 / self._outputs_seen)
            self._output_tokens += weight * (tokens - self._output_tokens)
        if tokens and job.started_at and job.finished_at:
            token_s = (job.finished_at - job.started_at) / max(1, *job.positions)
            mean = self._token_s.get(spec.lane, token_s)
            self._token_s[spec.lane] = mean + _LATEST * (token_s - mean)


def _by_tenant(batches: Iterable[BatchState]) -> dict[str, list[BatchState]]:
    """The batches and parts that have rows to run, each tenant's most urgent first."""
    found: dict[str, list[BatchState]] = defaultdict(list)
    for batch in sorted((b for b in batches if b.is_open and not b.parts), key=urgency):
        found[batch.spec.tenant].append(batch)
    return found


def _waits_in_standard_lane(job: JobState) -> bool:
    return job.spec.lane is Lane.STANDARD and not job.owner


def _move(job: JobState, priority: int) -> Move:
    """A row keeps its TTL, which is the rest of its batch's window unless its body has one."""
    number, ttl_s = job.times_moved + 1, job.spec.ttl_s
    return Move(job, wire.Moved(job.id, number, lane_of(priority), priority, ttl_s))
