"""The queue policy, which says who is served next and who may preempt whom.

The dispatcher and the four engine schedulers each keep account of their own resource: claims, a
step's tokens, KV blocks, or requests to an upstream. All of them ask a `QueuePolicy` for the order.
It uses only the standard library, since the engine applies it too.
"""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from ..schemas.flows import Flow, ShareRules, Standing
from ..schemas.lanes import Lane
from .ledger import Ledger, Rank

# Work that the interactive lane may run ahead of its share before it has to yield. A constant
# offset leaves long-run shares as they are, and spares a chat from stalling for a lower lane.
HEAD_START = 512.0


class Schedulable(Protocol):
    """A job or sequence in an engine, whose request has a `standing` and an `arrived_at`."""

    request: Any

    @property
    def flow(self) -> Flow:
        return self.request.standing.flow

    @property
    def is_chat(self) -> bool:
        """Whether it is in the interactive lane."""
        return self.flow.lane is Lane.INTERACTIVE


_Job = TypeVar("_Job", bound=Schedulable)
_Line = TypeVar("_Line")
_Party = TypeVar("_Party")


def time_slice_tokens(context_tokens: int) -> int:
    """A time slice's length: enough output to be worth a context, which preemption may discard."""
    return max(128, context_tokens // 4)


class QueuePolicy(ABC):
    """Answers from a ledger, and follows the charges that are made to it."""

    # Whether each flow is entitled to a share of a worker's slots and memory.
    shares_capacity: ClassVar[bool] = False
    # Whether other work is cut short, held back or interrupted for an interactive job.
    favours_interactive: ClassVar[bool] = True

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.rules = ledger.rules

    @staticmethod
    def of(ledger: Ledger) -> "QueuePolicy":
        """The policy that the ledger's rules name."""
        return _POLICIES[ledger.rules.discipline](ledger)

    @abstractmethod
    def rank(self, standing: Standing) -> Rank:
        """The rank of a job's line. The lowest is served next."""

    @abstractmethod
    def may_preempt(self, taker: Standing, holder: Standing) -> bool:
        """Whether `taker` may have the slot or memory of `holder` on account of its priority."""

    def line_of(self, standing: Standing) -> Hashable:
        """A key that is equal for jobs that wait in one line."""
        return self.rank(standing)

    def claim_order(self, heads: list[Standing]) -> list[Standing]:
        """The flows whose next job a worker may claim, best first, each with its priority to run.

        `heads` has each flow's next job, in the order of `aged_arrival`.
        """
        return heads

    def note_claim(self, work: float, is_promoted: bool) -> None:  # noqa: B027
        """Takes in a claim, which is promoted if `claim_order` gave it a better priority."""

    def is_starving(self, stalled_s: float) -> bool:
        """Whether a claimed job that has had no step for so long is better off in the queue."""
        return False

    def aged_arrival(self, priority: int, arrived_at: float) -> float:
        """A job's place within its line, where waiting `aging_s` is worth one level of priority.

        All jobs age at one rate, so their order is fixed and needs no clock.
        """
        return arrived_at + priority * self.rules.aging_s

    def place(self, job: Schedulable) -> tuple[Any, ...]:
        """A key that is lowest for the job to serve next."""
        return *self.rank(job.request.standing), self._place_in_line(job)

    def lines(self, jobs: Iterable[_Job]) -> list[deque[_Job]]:
        """The jobs sorted into lines, each in its order of service."""
        lines: dict[Hashable, deque[_Job]] = defaultdict(deque)
        for job in sorted(jobs, key=self._place_in_line):
            lines[self.line_of(job.request.standing)].append(job)
        return list(lines.values())

    def is_behind(self, flow: Flow, other: Flow) -> bool:
        """Whether `flow` has had less work for its weight than `other`."""
        return self.ledger.rank(flow) < self.ledger.rank(other)

    def time_slice_work(self, context_tokens: int) -> float:
        """The work of computing a context and then one time slice of output."""
        return self.rules.work(context_tokens, time_slice_tokens(context_tokens))

    def is_owed_time_slice(self, flow: Flow, context_tokens: int) -> bool:
        """Whether a flow is behind by at least the work of a time slice with that context."""
        return self.ledger.arrears(flow) >= self.time_slice_work(context_tokens)

    def _place_in_line(self, job: Schedulable) -> float:
        return self.aged_arrival(job.request.standing.priority, job.request.arrived_at)


class WeightedFair(QueuePolicy):
    """`wfq`: the least-served lane goes next, and within it the least-served tenant."""

    shares_capacity = True

    def line_of(self, standing: Standing) -> Hashable:
        return standing.flow

    def rank(self, standing: Standing) -> Rank:
        flow = standing.flow
        return self.ledger.rank(flow, HEAD_START if flow.lane is Lane.INTERACTIVE else 0.0)

    def may_preempt(self, taker: Standing, holder: Standing) -> bool:
        if taker.priority >= holder.priority:
            return False
        if taker.flow.lane is holder.flow.lane:
            # Otherwise a tenant could buy another's slots by naming a smaller number.
            return taker.flow == holder.flow
        return self.is_behind(taker.flow, holder.flow)

    def claim_order(self, heads: list[Standing]) -> list[Standing]:
        return sorted(heads, key=lambda each: self.ledger.rank(each.flow))


class StrictPriority(QueuePolicy):
    """`priority`: the lowest number goes next, but aged jobs get `aging_share` of the claims."""

    def rank(self, standing: Standing) -> Rank:
        return False, 0.0, 0, standing.priority

    def may_preempt(self, taker: Standing, holder: Standing) -> bool:
        return taker.priority < holder.priority

    def claim_order(self, heads: list[Standing]) -> list[Standing]:
        most_urgent = sorted(heads, key=lambda each: each.priority)[:1]
        if self.ledger.aging_credit > 0:
            return [Standing(heads[0].flow, each.priority) for each in most_urgent]
        return most_urgent

    def note_claim(self, work: float, is_promoted: bool) -> None:
        ledger, share = self.ledger, self.rules.aging_share
        if is_promoted:
            ledger.aging_credit -= work
        else:
            # Capped at one job's earnings, so that calm times bank nothing for an old backlog.
            ledger.aging_credit = min(ledger.aging_credit, 0.0) + work * share / (1 - share)

    def is_starving(self, stalled_s: float) -> bool:
        # Only in the queue can it age past a more urgent job.
        return stalled_s > self.rules.aging_s


class FirstCome(QueuePolicy):
    """`fcfs`: all jobs wait in one line, in the order of arrival."""

    favours_interactive = False

    def rank(self, standing: Standing) -> Rank:
        return False, 0.0, 0, 0.0

    def may_preempt(self, taker: Standing, holder: Standing) -> bool:
        return False

    def aged_arrival(self, priority: int, arrived_at: float) -> float:
        return arrived_at


_POLICIES = {"wfq": WeightedFair, "priority": StrictPriority, "fcfs": FirstCome}


def next_lines(lines: list[_Line], rank: Callable[[_Line], tuple[Any, ...]]) -> Iterator[_Line]:
    """Yields the line to serve next, again and again, until the caller has emptied them all.

    `rank` gives a `Rank`, perhaps with more to break ties. The caller charges the ledger for what
    it takes, which moves a whole lane, and within it only that line. So each lane has a heap.
    """
    lanes: dict[int, list[tuple[Any, ...]]] = {}

    def push(index: int) -> None:
        has_minimum, _, lane, *in_lane = rank(lines[index])
        heapq.heappush(lanes.setdefault(lane, []), (has_minimum, in_lane, index))

    for index in range(len(lines)):
        push(index)
    while heaps := list(filter(None, lanes.values())):
        heap = min(heaps, key=lambda e: rank(lines[e[0][-1]])) if len(heaps) > 1 else heaps[0]
        index = heapq.heappop(heap)[-1]
        yield lines[index]
        while lines[index] and not any(heaps):
            yield lines[index]
        if lines[index]:
            push(index)


def fair_shares(wanted: Mapping[Flow, float], total: float, rules: ShareRules) -> dict[Flow, float]:
    """Divides slots or memory max-min fairly by weight, among lanes and then among tenants.

    No flow gets more than it wants, and what it leaves goes to the others.
    """
    by_lane: dict[Lane, dict[Flow, float]] = {}
    for flow, amount in wanted.items():
        by_lane.setdefault(flow.lane, {})[flow] = amount
    sums = {lane: sum(flows.values()) for lane, flows in by_lane.items()}
    shares: dict[Flow, float] = {}
    for lane, share in _max_min(sums, total, rules.lane_weights.__getitem__).items():
        shares |= _max_min(by_lane[lane], share, lambda flow: rules.tenant_weight(flow.tenant))
    return shares


def _max_min(
    wanted: Mapping[_Party, float], total: float, weight: Callable[[_Party], float]
) -> dict[_Party, float]:
    shares: dict[_Party, float] = {}
    weight_left = sum(map(weight, wanted))
    for party in sorted(wanted, key=lambda each: wanted[each] / weight(each)):
        # Rounded, so that a share which should be a whole number compares as one.
        shares[party] = min(wanted[party], round(total * weight(party) / weight_left, 6))
        total -= shares[party]
        weight_left -= weight(party)
    return shares
