"""Decides what one step computes."""

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from ..schemas.share import HEAD_START, Ledger
from .sequence import Chunk, Sequence

# Prompt tokens are dealt out this many at a time, so that flows interleave within a step.
_QUANTUM = 32


@dataclass(frozen=True, slots=True)
class Budget:
    sequences: int
    tokens: int
    # While an urgent sequence is present, other work fills a step only up to this size, unless the
    # ledger says that it is owed more.
    short_step_tokens: int


class _Line:
    """Sequences that share one place in the ledger's order, oldest or most urgent first."""

    def __init__(self, sequences: list[Sequence], in_order: bool) -> None:
        self.standing = sequences[0].request.standing
        self.urgent = sequences[0].urgent and not in_order
        self._decodes = deque(each for each in sequences if each.decoding)
        self._prefills = [each for each in sequences if not each.decoding]
        self._in_order = in_order
        self._turn = 0

    def __bool__(self) -> bool:
        return bool(self._decodes or self._prefills)

    def next(self) -> Sequence:
        if self._decodes:
            return self._decodes[0]
        # Turns alternate between the first prompt and the shortest: a long prompt cannot hold up
        # a short one, and a stream of short ones cannot starve it.
        self._turn += 1
        if self._in_order or self._turn % 2:
            return self._prefills[0]
        return min(self._prefills, key=lambda each: each.pending)

    def drop(self, sequence: Sequence) -> None:
        if self._decodes and self._decodes[0] is sequence:
            self._decodes.popleft()
        else:
            self._prefills.remove(sequence)


def plan_step(
    sequences: Collection[Sequence],
    ledger: Ledger,
    budget: Budget,
    find_memory: Callable[[Sequence, Collection[Sequence]], bool],
) -> list[Chunk]:
    """Deal out the step's tokens to the least served, charging a copy of the ledger on the way.

    `find_memory(sequence, planned)` gets a sequence its blocks without evicting a planned one.
    """
    ledger = ledger.copy()
    discipline = ledger.rules.discipline

    def rank(line: _Line) -> tuple[Any, ...]:
        if discipline == "wfq":
            return ledger.rank(line.standing.flow, HEAD_START)
        return (line.standing.priority,)

    lines = _lines(sequences, ledger, budget.sequences)
    urgent = [line for line in lines if line.urgent]
    prefill_left = budget.tokens
    if discipline != "fcfs" and any(each.request.watched and each.decoding for each in sequences):
        prefill_left = max(budget.tokens // 4, 1)

    planned: dict[Sequence, int] = {}
    total = 0
    while lines and total < budget.tokens:
        line = min(lines, key=rank) if len(lines) > 1 else lines[0]
        room = budget.tokens - total
        if urgent and not line.urgent and rank(line) > min(map(rank, urgent)):
            room = min(room, budget.short_step_tokens - total)
        sequence = line.next()
        if not sequence.decoding:
            room = min(room, prefill_left, _QUANTUM)
        if room <= 0:
            lines.remove(line)
            continue

        before = planned.get(sequence, 0)
        placed = before or (len(planned) < budget.sequences and find_memory(sequence, planned))
        if placed:
            after = planned[sequence] = min(sequence.stride, before + room)
            total += after - before
            prefill_left -= 0 if sequence.decoding else after - before
            unpaid = sequence.unpaid(after) - sequence.unpaid(before)
            ledger.charge(sequence.request.standing.flow, unpaid, after == sequence.pending)
        if not placed or planned[sequence] == sequence.stride:
            line.drop(sequence)
            if not line:
                lines.remove(line)
    return [Chunk(sequence, tokens) for sequence, tokens in planned.items()]


def _lines(sequences: Collection[Sequence], ledger: Ledger, slots: int) -> list[_Line]:
    discipline = ledger.rules.discipline
    handicap_s = ledger.rules.aging_s if discipline == "wfq" else 0.0

    def age(sequence: Sequence) -> float:
        return sequence.request.arrived_at + sequence.request.standing.priority * handicap_s

    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in sorted(sequences, key=age):
        flow, priority = sequence.request.standing
        key = {"wfq": flow, "priority": priority, "fcfs": None}[discipline]
        groups.setdefault(key, []).append(sequence)
    return [_Line(group[:slots], in_order=discipline == "fcfs") for group in groups.values()]
