"""Decides which waiting jobs a worker claims. Pure: events and the time arrive as arguments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from ..schemas import wire
from ..schemas.backlog import Backlog
from ..schemas.fold import JobState, Status
from ..schemas.lanes import Lane
from ..schemas.share import Flow, Ledger, ShareRules, Standing
from .fleet import Fleet

# A claim counts this much of a job's output in advance, in the ledger and against memory.
_LOOK_AHEAD_TOKENS = 64

# Displaced jobs stay with the worker. This caps all that it holds, as a multiple of its slots.
_OVERBOOKING = {Lane.INTERACTIVE: 4, Lane.STANDARD: 3, Lane.BATCH: 2}

# A job that gets no step for this long is handed back if another worker has room.
_STALL_S = 2.0


@dataclass(slots=True)
class Holding:
    """A job that this worker runs, or has asked to."""

    job: JobState
    attempt: int
    standing: Standing
    progressed_at: float
    prefill_left: int
    generated: int

    @property
    def expected_output(self) -> int:
        spec = self.job.spec
        left = spec.max_tokens * spec.choices - self.generated
        return min(left, _LOOK_AHEAD_TOKENS * spec.choices)

    @property
    def kv_tokens(self) -> int:
        return self.job.spec.prefill_tokens + self.generated + self.expected_output


class Dispatcher:
    def __init__(self, worker_id: str, capacity: wire.Capacity) -> None:
        self._id = worker_id
        self._capacity = capacity
        self.ledger = Ledger()
        self.backlog = Backlog(self.ledger.rules)
        self.fleet = Fleet(worker_id, capacity)
        self.held: dict[str, Holding] = {}
        self.paused: frozenset[Lane] = frozenset()
        self._unserved: set[Flow] = set()
        self._settled_at: float | None = None
        # Under `priority`: work that aged jobs may still take ahead of more urgent ones.
        self._aging_credit = 0.0

    def set_rules(self, rules: ShareRules) -> None:
        self.ledger.rules = rules
        self.backlog.set_rules(rules)

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        """Take in a change that the fold made. Other workers' work is charged from here."""
        if isinstance(event, wire.Output):
            if event.worker != self._id:
                # The whole prompt was charged at the start, before anyone knew what was cached.
                self.ledger.charge(job.spec.flow, -event.cached_tokens, len(event.token_ids))
            return
        if isinstance(event, wire.Started) and event.worker != self._id and event.attempt == 1:
            self.ledger.charge(job.spec.flow, job.spec.prefill_tokens, 0)
        self.fleet.observe(job)
        holding = self.held.get(job.id)
        if holding and (job.ended or (job.attempt >= holding.attempt and job.owner != self._id)):
            del self.held[job.id]
        if job.status is Status.QUEUED:
            self.offer(job)
        else:
            self.backlog.discard(job.id)

    def offer(self, job: JobState) -> None:
        """Consider a job for claiming: one that is queued, or this worker's own to restart."""
        if job.id not in self.held and not self._capacity.obstacle(job.spec):
            self.backlog.add(job)

    def let_go(self, job: JobState) -> None:
        """The engine is done with the job, or the claim came to nothing."""
        self.held.pop(job.id, None)
        if job.status is Status.QUEUED:
            self.offer(job)

    def charge(self, job_id: str, prompt_tokens: int, output_tokens: int, now: float) -> None:
        """This worker's own work counts as it is done, before it is published."""
        if holding := self.held.get(job_id):
            self.ledger.charge(holding.standing.flow, prompt_tokens, output_tokens)
            holding.prefill_left = max(0, holding.prefill_left - prompt_tokens)
            holding.generated += output_tokens
            holding.progressed_at = now

    def skip(self, job_id: str, prompt_tokens: int) -> None:
        """What the prefix cache holds is no work, and costs no share."""
        if holding := self.held.get(job_id):
            holding.prefill_left = max(0, holding.prefill_left - prompt_tokens)

    def settle(self, now: float, unserved: set[Flow] | None = None) -> None:
        if unserved is not None:
            self._unserved = unserved
        if self._unserved:
            self._unserved &= {holding.standing.flow for holding in self.held.values()}
        elapsed_s = 0.0 if self._settled_at is None else max(0.0, now - self._settled_at)
        self._settled_at = now
        self.ledger.settle(self._unserved | self.waiting_flows(), elapsed_s)

    def waiting_flows(self) -> set[Flow]:
        """A paused lane counts as idle, so that it banks no credit."""
        return {flow for flow in self.backlog.flows() if flow.lane not in self.paused}

    def claim(self, now: float) -> list[Holding]:
        """The jobs to write `started` for. They count as held from now on."""
        for job in self.fleet.overdue(now):
            self.offer(job)
        if not self.backlog:
            return []
        # Work that is claimed but not yet done counts too, or one flow would win every free slot.
        ledger = self.ledger.copy()
        for holding in self.held.values():
            _charge_ahead(ledger, holding)
        claims: list[Holding] = []
        while found := self._next(ledger, now):
            holding, promoted = found
            job = holding.job
            self.backlog.discard(job.id)
            if not self.fleet.leave_to_peer(job, now):
                self.held[job.id] = holding
                claims.append(holding)
                self._spend_aging_credit(holding, promoted)
            _charge_ahead(ledger, holding)
        return claims

    def stalled(self, now: float) -> list[Holding]:
        """Displaced jobs that are better handed back to the queue."""
        rules = self.ledger.rules
        excess = _sequences(self.held.values()) - self._capacity.slots
        chosen: list[Holding] = []
        for holding in sorted(self.held.values(), key=lambda each: each.progressed_at):
            idle_s = now - holding.progressed_at
            if idle_s < _STALL_S or _sequences(chosen) >= excess:
                break
            # Strict priority would starve it here, whereas in the queue it ages.
            starving = rules.discipline == "priority" and idle_s > rules.aging_s
            if starving or self.fleet.spare_slots(holding.job) > _sequences(chosen):
                chosen.append(holding)
        return chosen

    def _next(self, ledger: Ledger, now: float) -> tuple[Holding, bool] | None:
        while expired := [job for job in self.backlog.heads() if job.deadline < now]:
            for job in expired:
                self.backlog.discard(job.id)
        for place, (head, priority) in enumerate(self._candidates(ledger)):
            holding = _holding(head, priority, now)
            if self._may_take(holding, ledger, is_first=place == 0):
                if near := self.fleet.pick(self._equals(head, now), now):
                    other = _holding(near, priority, now)
                    holding = other if self._may_take(other, ledger, place == 0) else holding
                return holding, priority != head.spec.priority
        return None

    def _equals(self, head: JobState, now: float) -> Iterator[JobState]:
        line = self.backlog.line(head.spec.flow)
        return takewhile(
            lambda j: j.spec.priority == head.spec.priority and j.deadline >= now, line
        )

    def _may_take(self, new: Holding, ledger: Ledger, is_first: bool) -> bool:
        # One suspect at a time, so that a crash points at one job.
        if new.job.is_suspect and any(each.job.is_suspect for each in self.held.values()):
            return False
        return self._has_room(new, ledger, is_first)

    def _candidates(self, ledger: Ledger) -> list[tuple[JobState, int]]:
        """Each flow's next job, best claim first, with the priority at which it would run."""
        heads = [job for job in self.backlog.heads() if job.spec.lane not in self.paused]
        heads.sort(key=self.backlog.key)
        if ledger.rules.discipline == "wfq":
            heads.sort(key=lambda job: ledger.rank(job.spec.flow))
        elif ledger.rules.discipline == "priority" and heads:
            aged, urgent = heads[0], min(heads, key=lambda job: job.spec.priority)
            if self._aging_credit > 0:
                return [(aged, urgent.spec.priority)]
            return [(urgent, urgent.spec.priority)]
        return [(job, job.spec.priority) for job in heads]

    def _has_room(self, new: Holding, ledger: Ledger, is_first: bool) -> bool:
        """Free room is kept for the first candidate. Others get in only by displacing a job."""
        held, slots, lane = list(self.held.values()), self._capacity.slots, new.standing.flow.lane
        if is_first and self._fits(new, held):
            return True
        if _sequences(held) >= _OVERBOOKING[lane] * slots:
            return False
        if is_first and ledger.rules.discipline == "wfq":
            # The least-served lane need not wait for long jobs to end: it may hold its share of
            # the slots at any time, and the engine takes turns by the ledger.
            weights = ledger.rules.lane_weights
            in_lane = [each for each in held if each.standing.flow.lane is lane]
            if _sequences([new, *in_lane]) <= slots * weights[lane] / sum(weights.values()):
                return self._fits(new, in_lane)
        rivals = [each for each in held if not ledger.outranks(new.standing, each.standing)]
        return len(rivals) < len(held) and self._fits(new, rivals)

    def _fits(self, new: Holding, others: list[Holding]) -> bool:
        together = [new, *others]
        return not others or (
            _sequences(together) <= self._capacity.slots
            and sum(each.kv_tokens for each in together) <= self._capacity.kv_tokens
        )

    def _spend_aging_credit(self, holding: Holding, promoted: bool) -> None:
        rules = self.ledger.rules
        work = rules.work(holding.prefill_left, holding.expected_output)
        if promoted:
            self._aging_credit -= work
        else:
            # Capped at one job's earnings, so that calm times bank nothing for an old backlog.
            earned = work * rules.aging_share / (1 - rules.aging_share)
            self._aging_credit = min(self._aging_credit, 0.0) + earned


def _holding(job: JobState, priority: int, now: float) -> Holding:
    generated = sum(job.positions)
    return Holding(
        job=job,
        attempt=job.attempt + 1,
        standing=Standing(job.spec.flow, priority),
        progressed_at=now,
        prefill_left=0 if generated else job.spec.prefill_tokens,
        generated=generated,
    )


def _charge_ahead(ledger: Ledger, holding: Holding) -> None:
    ledger.charge(holding.standing.flow, holding.prefill_left, holding.expected_output)


def _sequences(holdings: Iterable[Holding]) -> int:
    return sum(len(holding.job.choices) for holding in holdings)
