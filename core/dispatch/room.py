"""What a worker holds, and whether there is room beside that for one more job."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ...schemas.flows import Flow, ShareRules, Standing
from ...schemas.jobs import JobState
from ...schemas.lanes import Lane
from ...schemas.wire import Capacity
from ..queue_policy import QueuePolicy, fair_shares, time_slice_tokens

# A claim counts this much of a job's output in advance, in the ledger and against memory.
LOOK_AHEAD_TOKENS = 64

# Preempted jobs stay with the worker. These cap, as multiples of its slots, the sequences that it
# holds when a more urgent job comes, and the tenants that take turns in one lane.
_OVERBOOKING = {Lane.INTERACTIVE: 4, Lane.STANDARD: 3, Lane.BATCH: 2}
_TENANTS_PER_SLOT = 2


@dataclass(slots=True)
class Holding:
    """A job that this worker runs, or has asked to."""

    job: JobState
    attempt: int
    standing: Standing
    progressed_at: float
    prefill_left: int
    generated: int
    # These are read for every held job at every claim, so they are worked out once.
    choices: int
    prompt_tokens: int
    max_output: int
    # What `generated` will be once it has had its time slice.
    time_slice_ends_at: float
    # It could not go on from its output so far, so it is not handed back to make room.
    is_pinned: bool = False

    @classmethod
    def of(cls, job: JobState, priority: int, now: float) -> "Holding":
        spec, done = job.spec, sum(job.positions)
        return cls(
            job=job,
            attempt=job.attempt + 1,
            standing=Standing(spec.flow, priority),
            progressed_at=now,
            prefill_left=0 if done else spec.prompt_tokens,
            generated=done,
            choices=spec.choices,
            prompt_tokens=spec.prompt_tokens,
            max_output=spec.max_tokens * spec.choices,
            time_slice_ends_at=done + time_slice_tokens(spec.prompt_tokens + done),
        )

    @property
    def expected_output(self) -> int:
        return min(max(0, self.max_output - self.generated), LOOK_AHEAD_TOKENS * self.choices)

    @property
    def kv_tokens(self) -> int:
        """The memory that it will soon need. Its choices share the prompt, which counts once."""
        return self.prompt_tokens + self.generated + self.expected_output

    @property
    def used_time_slice(self) -> bool:
        return self.generated >= self.time_slice_ends_at


def width(job: JobState, rules: ShareRules) -> int:
    """How many of a job's choices may run at once."""
    return min(job.spec.choices, rules.max_running.get(job.spec.tenant, job.spec.choices))


class Room:
    def __init__(self, capacity: Capacity, policy: QueuePolicy, held: Iterable[Holding]) -> None:
        self._capacity = capacity
        self._policy = policy
        self._held: list[Holding] = []
        self._slots: dict[Flow, int] = defaultdict(int)
        self._memory: dict[Flow, int] = defaultdict(int)
        self._tenants: dict[Lane, int] = defaultdict(int)
        self._used_time_slice: set[Flow] = set()
        self._least_urgent = -math.inf
        self._slots_held = self._memory_held = 0
        for holding in held:
            self.add(holding)

    @property
    def is_overbooked(self) -> bool:
        capacity = self._capacity
        too_much = self._slots_held > capacity.slots or self._memory_held > capacity.kv_tokens
        return too_much and len(self._held) > 1

    def slots_of(self, holding: Holding) -> int:
        if holding.choices == 1:
            return 1
        return min(width(holding.job, self._policy.rules), self._capacity.slots)

    def add(self, holding: Holding) -> None:
        flow, priority = holding.standing
        slots, memory = self.slots_of(holding), holding.kv_tokens
        self._held.append(holding)
        self._tenants[flow.lane] += flow not in self._slots
        self._slots[flow] += slots
        self._memory[flow] += memory
        self._slots_held += slots
        self._memory_held += memory
        self._least_urgent = max(self._least_urgent, priority)
        if holding.used_time_slice:
            self._used_time_slice.add(flow)

    def admits(self, new: Holding, is_first: bool, is_owed: bool) -> bool:
        """Whether the worker may claim a job.

        Free room is kept for the first candidate. Others get in by their share, or by priority.
        """
        fits = not self._held or self._fits(new, self._slots_held, self._memory_held)
        if fits and is_first:
            return True
        is_due = self._policy.shares_capacity and (fits or is_first or is_owed)
        return (is_due and self._is_below_share(new)) or self._may_preempt(new)

    def holds(self, flow: Flow) -> bool:
        return flow in self._slots

    def is_crowded_out(self, flow: Flow) -> bool:
        """Whether a flow can get in only once another tenant of its lane has left."""
        most = _TENANTS_PER_SLOT * self._capacity.slots
        return flow not in self._slots and self._tenants[flow.lane] >= most

    def best_served(self, lane: Lane) -> Collection[Holding]:
        """The jobs of the best-served flow among those whose jobs have all had their time slice."""
        busy = {e.standing.flow for e in self._held if e.is_pinned or not e.used_time_slice}
        flows = (flow for flow in self._slots if flow.lane is lane and flow not in busy)
        chosen = max(flows, key=self._policy.ledger.rank, default=None)
        return [each for each in self._held if each.standing.flow == chosen]

    def _is_below_share(self, new: Holding) -> bool:
        """Whether the job's flow holds less than its share, so that the engine would make room."""
        flow = new.standing.flow
        if len(self._slots) == (flow in self._slots) or self.is_crowded_out(flow):
            return False
        slots = self._shares(self._slots, flow, self._capacity.slots)
        if flow not in self._slots:
            # With more tenants than slots, one waits until another has used its time slice.
            lane = [each for each in slots if each.lane is flow.lane]
            fresh = sum(each != flow and each not in self._used_time_slice for each in lane)
            has_slot = slots[flow] >= 1 or fresh < sum(slots[each] for each in lane)
            return has_slot or flow.lane is Lane.INTERACTIVE
        held = self._memory[flow]
        share = self._shares(self._memory, flow, self._capacity.kv_tokens)[flow]
        has_memory = held + new.kv_tokens <= share or 2 * held < share
        return has_memory and self._slots[flow] + 1 <= slots[flow]

    def _shares(self, held: dict[Flow, int], flow: Flow, total: int) -> dict[Flow, float]:
        return fair_shares({**held, flow: total}, total, self._policy.rules)

    def _may_preempt(self, new: Holding) -> bool:
        (lane, _), priority = new.standing
        most = _OVERBOOKING[lane] * self._capacity.slots
        if priority >= self._least_urgent or self._slots_held >= most:
            return False
        rivals = [e for e in self._held if not self._policy.may_preempt(new.standing, e.standing)]
        slots, memory = sum(map(self.slots_of, rivals)), sum(each.kv_tokens for each in rivals)
        return len(rivals) < len(self._held) and (not rivals or self._fits(new, slots, memory))

    def _fits(self, new: Holding, slots: int, memory: int) -> bool:
        capacity = self._capacity
        has_slots = slots + self.slots_of(new) <= capacity.slots
        return has_slots and memory + new.kv_tokens <= capacity.kv_tokens
