"""Which sequences hold the upstream's slots. Pure."""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from ...core.ledger import Ledger
from ...core.queue_policy import (
    QueuePolicy,
    Schedulable,
    fair_shares,
    next_lines,
    time_slice_tokens,
)
from ...schemas.flows import Flow
from ...schemas.lanes import Lane
from ..interface import Limits, Request

# Of the slots, this part is kept for the interactive lane.
_RESERVE = 1 / 16

# Where calls share a KV cache, they open only if each has room to grow by the first number of
# tokens, and one is closed when they have less than the second.
_ROOM_TO_OPEN, _ROOM_TO_RUN = 256, 64


@dataclass(slots=True, eq=False)
class Call(Schedulable):
    """One sequence, which has a request open on the upstream while it holds a slot."""

    request: Request
    generated: list[int]
    is_open: bool = False
    # Open, and with no token yet on this connection.
    is_prefilling: bool = False
    # It has had a token from this server, whose prefix cache should spare it a second prefill.
    is_cached: bool = False
    # Tries in a row that ended in an error of the server's own.
    errors: int = 0
    # Its length when it was last opened.
    opened_at: int = 0
    # It was opened as a time slice, which nobody cuts short.
    has_time_slice: bool = False
    # How much of `generated` came before its constraint began to bind.
    preamble_tokens: int = 0
    # Of an answer that follows a thought. They join `generated` only once it is whole.
    held_tokens: int = 0
    # When its last token came on this connection, and how many offline calls were open then.
    last_token: tuple[float, int] | None = None
    # Rows that go out with its first output.
    prompt_scores: bytes | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.generated)

    @property
    def prefill_tokens(self) -> int:
        return 0 if self.is_cached else self.length

    @property
    def used_time_slice(self) -> bool:
        return self.length - self.opened_at >= time_slice_tokens(self.opened_at)

    @property
    def is_protected(self) -> bool:
        return self.has_time_slice and not self.used_time_slice

    @property
    def keeps_progress(self) -> bool:
        """Whether it could go on from its output, if it were closed."""
        is_bound = self.held_tokens or len(self.generated) > self.preamble_tokens
        return not is_bound or self.request.upstream_can_resume

    @property
    def can_start_again(self) -> bool:
        """Whether no client has seen what would be lost if it were closed."""
        return self.request.is_withheld or self.held_tokens > 0

    def kv_tokens(self, room: int) -> int:
        """The memory that it needs, with `room` to grow."""
        most = len(self.request.prompt) + self.request.sampling.max_tokens
        return min(self.length + self.held_tokens + room, most)


class _Slots:
    """The open calls, while slots are being assigned."""

    def __init__(self, calls: Collection[Call], policy: QueuePolicy, limits: Limits) -> None:
        self._policy = policy
        self._total = total = limits.max_num_seqs
        reserve = math.ceil(total * _RESERVE) if policy.favours_interactive else 0
        self._unreserved = max(1, total - reserve)
        self._kv_tokens = limits.max_model_len if limits.shares_kv else None
        self._wanted = Counter(each.flow for each in calls)
        self.running = [each for each in calls if each.is_open]
        self.opening: list[Call] = []
        self.closing: list[Call] = []

    @property
    def offline(self) -> list[Call]:
        return [each for each in self.running if not each.is_chat]

    def take(self, call: Call, lends_reserve: bool) -> bool:
        """Finds a call a slot, if need be another call's. Returns whether it did."""
        cap, rivals = self._policy.rules.max_running.get(call.flow.tenant), self.running
        if cap and len(own := [e for e in rivals if e.flow.tenant == call.flow.tenant]) >= cap:
            return self._swap(call, self._victim_by_priority(call, own))
        if self._would_pin_the_reserve(call):
            return False
        may_use_reserve = call.is_chat or (lends_reserve and call.request.upstream_can_resume)
        if not may_use_reserve and len(self.offline) >= self._unreserved:
            rivals = self.offline
        elif len(rivals) < self._total:
            self._open(call)
            return True
        if not self._policy.shares_capacity:
            return self._swap(call, self._victim_by_priority(call, rivals))
        own = [each for each in rivals if each.flow == call.flow]
        victim = self._victim_by_share(call, rivals) or self._victim_by_priority(call, own)
        return self._swap(call, victim)

    def limit_offline(self, most: int) -> None:
        """Closes offline calls above that number, but none in a time slice or with work to lose."""
        spare = [each for each in self.offline if each.keeps_progress and not each.is_protected]
        spare.sort(key=lambda each: (not each.is_prefilling, *_cost_to_close(each)))
        for victim in spare[: max(0, len(self.offline) - most)]:
            self._close(victim)

    def has_memory_for(self, call: Call) -> bool:
        """Whether a call fits, counting what an interactive one could take from the other lanes."""
        if self._kv_tokens is None:
            return True
        staying = (each for each in self.running if not self._gives_memory(each, call))
        return self._fit([*staying, call], _ROOM_TO_OPEN)

    def free_memory(self, newcomer: Call | None) -> None:
        """Closes calls to make room for `newcomer`, or else for the growth of those that run."""
        while not self._fit(self.running, _ROOM_TO_OPEN if newcomer else _ROOM_TO_RUN):
            if not (victims := [e for e in self.running if self._gives_memory(e, newcomer)]):
                return
            self._close(min(victims, key=lambda e: (not e.keeps_progress, *_cost_to_close(e))))

    def _gives_memory(self, holder: Call, taker: Call | None) -> bool:
        if taker is None:
            return holder.keeps_progress or holder.can_start_again
        has_run = holder not in self.opening and not holder.is_protected
        return taker.is_chat and not holder.is_chat and has_run and holder.keeps_progress

    def _fit(self, calls: list[Call], room: int) -> bool:
        if self._kv_tokens is None or len(calls) < 2:
            return True
        return sum(each.kv_tokens(room) for each in calls) <= self._kv_tokens

    def _would_pin_the_reserve(self, call: Call) -> bool:
        """Whether a call that cannot be preempted would take a slot kept for flows with none."""
        if call.request.upstream_can_resume or all(each.flow != call.flow for each in self.running):
            return False
        return sum(not e.request.upstream_can_resume for e in self.running) >= self._unreserved

    def _victim_by_share(self, call: Call, rivals: list[Call]) -> Call | None:
        flow = call.flow
        others = [
            each
            for each in rivals
            if each.flow != flow
            and each not in self.opening
            and not each.is_protected
            and (call.is_chat or not each.is_prefilling)
        ]
        if not others:
            return None
        held = Counter(each.flow for each in self.running)
        due = fair_shares(self._wanted, self._total, self._policy.rules)
        others = [each for each in others if held[each.flow] > due[each.flow]]
        if held[flow] + 1 > due[flow]:
            # Its share is under one slot, so it takes turns with those that are better served.
            others = [] if held[flow] else [each for each in others if self._must_yield(each, call)]
        # Output is thrown away only as a last resort, and never a flow's most advanced.
        victim = min(
            (e for e in others if e.keeps_progress or (e.can_start_again and held[e.flow] > 1)),
            key=lambda e: (not e.keeps_progress, due[e.flow] - held[e.flow], *_cost_to_close(e)),
            default=None,
        )
        call.has_time_slice = victim is not None and due[flow] < 1 and not call.is_chat
        return victim

    def _must_yield(self, holder: Call, taker: Call) -> bool:
        policy = self._policy
        if not taker.is_chat:
            return policy.is_owed_time_slice(taker.flow, taker.length)
        if policy.may_preempt(taker.request.standing, holder.request.standing):
            return True
        is_new = not taker.generated and not holder.is_prefilling
        return policy.is_behind(taker.flow, holder.flow) and (is_new or holder.used_time_slice)

    def _victim_by_priority(self, call: Call, rivals: list[Call]) -> Call | None:
        victims = (
            each
            for each in rivals
            if each.keeps_progress
            and each not in self.opening
            and self._policy.may_preempt(call.request.standing, each.request.standing)
        )
        return min(victims, key=_cost_to_close, default=None)

    def _swap(self, call: Call, victim: Call | None) -> bool:
        if victim:
            self._close(victim)
            self._open(call)
        return victim is not None

    def _open(self, call: Call) -> None:
        self.running.append(call)
        self.opening.append(call)

    def _close(self, call: Call) -> None:
        self.running.remove(call)
        self.closing.append(call)


def assign_slots(
    calls: Collection[Call],
    ledger: Ledger,
    limits: Limits,
    held_back: Collection[Lane],
    most_offline: int | None = None,
    lends_reserve: bool = False,
) -> tuple[list[Call], list[Call]]:
    """The calls to close, and those to open. Lanes in `held_back` open none.

    Above `most_offline`, a call of a lower lane opens only for a time slice that its flow is owed.
    With `lends_reserve`, those that can be preempted may use the slots that are kept for chats.
    """
    calls = [each for each in calls if each.is_open or each.flow.lane not in held_back]
    policy = QueuePolicy.of(ledger)
    slots, ahead = _Slots(calls, policy, limits), QueuePolicy.of(ledger.copy())
    slots.free_memory(None)
    if most_offline is not None:
        slots.limit_offline(most_offline)
    # By flow under any policy, since a flow that can have no slot holds up no other.
    lines: dict[Flow, deque[Call]] = {}
    for call in sorted((each for each in calls if not each.is_open), key=policy.place):
        lines.setdefault(call.flow, deque()).append(call)
    is_closed_to_offline = False
    for line in next_lines(list(lines.values()), lambda each: ahead.place(each[0])):
        call, offline = line.popleft(), slots.offline
        gives_way = policy.favours_interactive and not call.is_chat
        is_extra = gives_way and most_offline is not None and len(offline) >= most_offline
        if is_extra and not ahead.is_owed_time_slice(call.flow, call.length):
            line.clear()
            continue
        has_memory = slots.has_memory_for(call)
        if not (has_memory or gives_way):
            break
        if gives_way:
            # A server that is busy with many prompts keeps a chat waiting, slot or no slot.
            prefill = sum(
                e.prefill_tokens for e in offline if e.is_prefilling or e in slots.opening
            )
            too_long = 0 < prefill > limits.max_num_batched_tokens - call.prefill_tokens
            # Its place is not given to shorter prompts behind it.
            is_closed_to_offline |= too_long or not has_memory
        if (gives_way and is_closed_to_offline) or not slots.take(call, lends_reserve):
            line.clear()
            continue
        slots.free_memory(call)
        call.has_time_slice |= is_extra
        ahead.ledger.charge(call.flow, call.length, 1)
    return slots.closing, slots.opening


def _cost_to_close(call: Call) -> tuple[int, int]:
    """A key that is lowest for the least urgent call, and then the cheapest to compute again."""
    return -call.request.standing.priority, call.length
