"""The rates that a tenant's rows can expect, with and without the standard lane.

Each rate is the tenant's fair share of the workers' speed, beside the load of all other flows. For
the next half hour that load is the present one. Later it is yesterday's at the same time of day.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...schemas.flows import Flow, ShareRules
from ...schemas.lanes import Lane
from ...schemas.policy import Policy
from ..queue_policy import fair_shares
from .history import History, Load

# A tenant that gets less than this part of its share is taken to be held back by `max_running`.
_CAPPED_BELOW = 0.8


class Rates(NamedTuple):
    """Work a second for one tenant's rows."""

    batch_lane: float
    both_lanes: float


class Span(NamedTuple):
    """The rates from the end of the span before, or from now."""

    until: float
    rates: Rates
    # Whether they rest on load that was seen at this time of day.
    is_seen: bool = True


class Fleet(NamedTuple):
    workers: float
    # Work a second of one worker, for a time at which the workers were not full.
    worker_speed: float


class Outlook:
    def __init__(self, history: History) -> None:
        self._history = history
        # A period's load no longer changes, so its rates last while the policy and fleet do.
        self._known: WeakKeyDictionary[Load, dict[str, Rates]] = WeakKeyDictionary()
        self._known_for: tuple[Policy | None, float] = (None, 0.0)

    def spans(
        self, tenant: str, policy: Policy, rules: ShareRules, fleet: Fleet, now: float, until: float
    ) -> list[Span]:
        """From now to `until`, and then one that has no end. `rules` are those in force now."""
        history, (known_policy, known_workers) = self._history, self._known_for
        if policy is not known_policy or fleet.workers != known_workers:
            self._known.clear()
            self._known_for = (policy, fleet.workers)
        present, ceiling = self._present(tenant, rules, fleet)
        spans = [Span(now + history.period_s, present)]
        first = int(now // history.period_s) + 1
        for number in range(first, int(until // history.period_s) + 1):
            middle = (number + 0.5) * history.period_s
            rates = present
            if load := history.last_seen(middle):
                known = self._known.setdefault(load, {})
                if tenant not in known:
                    then = policy.share_rules(middle, 0)
                    known[tenant] = _share(tenant, load, load.backlogged(), then, fleet)
                rates = known[tenant]
                if rates.both_lanes > ceiling:
                    rates = Rates(min(rates.batch_lane, ceiling), ceiling)
            spans.append(Span((number + 1) * history.period_s, rates, load is not None))
        return [*spans, Span(math.inf, present, False)]

    def _present(self, tenant: str, rules: ShareRules, fleet: Fleet) -> tuple[Rates, float]:
        """The rates now, and the most that the tenant's `max_running` seems to allow.

        What a lane with a backlog has really had replaces its share. That takes in whatever the
        shares leave out, such as a minimum rate.
        """
        history, load = self._history, self._history.present
        batch_lane, both_lanes = _share(tenant, load, history.backlogged_now(), rules, fleet)
        batch, standard = Flow(Lane.BATCH, tenant), Flow(Lane.STANDARD, tenant)
        in_batch, in_standard = (
            max(0.0, load.work.get(flow, 0.0) - load.job_work.get(flow, 0.0)) / (load.seconds or 1)
            for flow in (batch, standard)
        )
        had, backlogged, due = in_batch + in_standard, load.backlogged(), 0.0
        if standard in backlogged and in_standard > in_batch:
            due, both_lanes, batch_lane = both_lanes, had, min(batch_lane, had)
        elif batch in backlogged and in_batch > 20 * in_standard:
            due, batch_lane = batch_lane, had
        is_capped = tenant in rules.max_running and had < _CAPPED_BELOW * due
        ceiling = had if is_capped else math.inf
        return Rates(batch_lane, min(ceiling, max(batch_lane, both_lanes))), ceiling


def _share(
    tenant: str, load: Load, backlogged: Collection[Flow], rules: ShareRules, fleet: Fleet
) -> Rates:
    """What the tenant's rows would have had of this load. Its other jobs are served first."""
    speed, seconds = fleet.workers * (load.worker_speed or fleet.worker_speed), load.seconds or 1
    wanted = {flow: work / seconds for flow, work in load.work.items()}
    wanted |= {flow: speed for flow in backlogged if flow.tenant not in rules.max_running}
    own = Flow(Lane.BATCH, tenant), Flow(Lane.STANDARD, tenant)
    jobs = {flow: load.job_work.get(flow, 0.0) / seconds for flow in own}
    weighted = replace(rules, lane_weights=_lane_weights(rules))

    def rate(in_standard: float) -> float:
        shares = fair_shares(wanted | {own[0]: speed, own[1]: in_standard}, speed, weighted)
        return sum(max(0.0, shares[flow] - jobs[flow]) for flow in own)

    batch_lane = rate(jobs[own[1]])
    return Rates(batch_lane, batch_lane if rules.discipline == "fcfs" else rate(speed))


def _lane_weights(rules: ShareRules) -> dict[Lane, float]:
    """The weights under which `wfq` would share the lanes much as the rules' own policy does."""
    match rules.discipline:
        case "wfq":
            return rules.lane_weights
        case "priority":
            aged = max(rules.aging_share, 1e-6)
            return {Lane.INTERACTIVE: 1e6, Lane.STANDARD: 1 - aged, Lane.BATCH: aged}
        case "fcfs":
            return dict.fromkeys(Lane, 1.0)
