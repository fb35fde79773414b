"""Each flow's part of a worker's slots or memory: max-min by weight, among lanes and then tenants.

The ledger shares out work, but only a flow that holds a slot and memory can be given any. Uses only
the standard library, since the engine applies it too.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..schemas.flows import Flow, ShareRules
from ..schemas.lanes import Lane

_Party = TypeVar("_Party")


def turn_tokens(context_tokens: int) -> int:
    """The output that makes it worth having computed a context, which a displaced job may lose."""
    return max(128, context_tokens // 4)


def turn_work(context_tokens: int, rules: ShareRules) -> float:
    return rules.work(context_tokens, turn_tokens(context_tokens))


def fair_parts(wanted: Mapping[Flow, float], total: float, rules: ShareRules) -> dict[Flow, float]:
    """No flow gets more than it wants, and what it leaves goes to the others."""
    by_lane: dict[Lane, dict[Flow, float]] = {}
    for flow, amount in wanted.items():
        by_lane.setdefault(flow.lane, {})[flow] = amount
    sums = {lane: sum(flows.values()) for lane, flows in by_lane.items()}
    parts: dict[Flow, float] = {}
    for lane, part in _max_min(sums, total, rules.lane_weights.__getitem__).items():
        parts |= _max_min(by_lane[lane], part, lambda flow: rules.tenant_weight(flow.tenant))
    return parts


def _max_min(
    wanted: Mapping[_Party, float], total: float, weight: Callable[[_Party], float]
) -> dict[_Party, float]:
    parts: dict[_Party, float] = {}
    weight_left = sum(map(weight, wanted))
    for party in sorted(wanted, key=lambda each: wanted[each] / weight(each)):
        # Rounded, so that a part which should be a whole number compares as one.
        parts[party] = min(wanted[party], round(total * weight(party) / weight_left, 6))
        total -= parts[party]
        weight_left -= weight(party)
    return parts
