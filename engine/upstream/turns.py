"""Which sequences hold the upstream's slots. Pure: the time arrives as an argument."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ...schemas.lanes import Lane
from ...schemas.share import HEAD_START, Ledger
from ..interface import Limits, Request
from .dialects import can_resume

# Of the slots, this part is kept for the interactive lane.
_RESERVE = 1 / 16


@dataclass(slots=True, eq=False)
class Call:
    request: Request
    generated: list[int]
    is_open: bool = False
    # Open, and with no token yet on this connection.
    is_prefilling: bool = False
    # Tries in a row that ended in an error of the server's own.
    errors: int = 0

    @property
    def lane(self) -> Lane:
        return self.request.standing.flow.lane

    @property
    def may_restart(self) -> bool:
        return not self.generated or can_resume(self.request)


def deal(
    calls: Collection[Call], ledger: Ledger, limits: Limits, held_back: Collection[Lane]
) -> tuple[list[Call], list[Call]]:
    """The calls to close, and those to open. Lanes in `held_back` open none."""
    waiting = [each for each in calls if not each.is_open and each.lane not in held_back]
    running = [each for each in calls if each.is_open]
    slots, is_fcfs = limits.max_num_seqs, ledger.rules.discipline == "fcfs"
    shared = slots if is_fcfs else max(1, slots - math.ceil(slots * _RESERVE))
    closing: list[Call] = []
    opening: list[Call] = []
    ahead = ledger.copy()
    while waiting:
        call = min(waiting, key=lambda each: _rank(each, ahead))
        others = [each for each in running if each.lane is not Lane.INTERACTIVE]
        is_urgent = call.lane is Lane.INTERACTIVE
        # A server that is busy with many prompts keeps a chat waiting, slot or no slot.
        prefill = sum(_length(e) for e in others if e.is_prefilling or e in opening)
        too_long = prefill and prefill + _length(call) > limits.max_num_batched_tokens
        is_full = len(running) >= slots or (not is_urgent and len(others) >= shared)
        victim = (
            _victim(call, running if is_urgent else others, opening, ledger) if is_full else None
        )
        if (is_full and not victim) or (too_long and not (is_urgent or is_fcfs)):
            if is_fcfs:
                break
            # What is left for this one is not given to less urgent calls behind it.
            waiting = [each for each in waiting if each.lane is Lane.INTERACTIVE and not is_urgent]
            continue
        if victim:
            running.remove(victim)
            closing.append(victim)
        waiting.remove(call)
        running.append(call)
        opening.append(call)
        ahead.charge(call.request.standing.flow, _length(call), 1)
    return closing, opening


def _length(call: Call) -> int:
    return len(call.request.prompt) + len(call.generated)


def _rank(call: Call, ledger: Ledger) -> tuple[Any, ...]:
    (flow, priority), rules = call.request.standing, ledger.rules
    if rules.discipline == "wfq":
        return ledger.rank(flow, HEAD_START), call.request.arrived_at + priority * rules.aging_s
    return priority if rules.discipline == "priority" else 0, call.request.arrived_at


def _victim(call: Call, rivals: list[Call], spared: list[Call], ledger: Ledger) -> Call | None:
    """The least urgent that it outranks, and of those the cheapest to compute again."""
    outranked = (
        each
        for each in rivals
        if each.may_restart
        and each not in spared
        and ledger.outranks(call.request.standing, each.request.standing)
    )
    return min(outranked, key=lambda e: (-e.request.standing.priority, _length(e)), default=None)
