"""What waits in a partition, and what a process makes of those that it does not follow."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ...schemas.flows import ShareRules
from ...schemas.jobs import JobState
from ...schemas.lanes import LANE_ORDER, Lane
from ...schemas.partitions import LaneSummary, Summary, TenantSummary
from ...schemas.policy import Policy

STALLED_AFTER_S = 1.0


def summarise(
    partition: int,
    jobs: Iterable[JobState],
    policy: Policy,
    paused: Collection[Lane],
    now: float,
    max_tenants: int = 1000,
) -> Summary:
    """Sums up a partition's jobs. It lists the `max_tenants` that are nearest to their caps."""
    summary = Summary(partition, [LaneSummary() for _ in Lane])
    for job in jobs:
        spec, settings = job.spec, policy.tenants.get(job.spec.tenant)
        max_running = settings and settings.max_running
        if settings and (max_running or settings.max_queued or spec.start_at):
            _count(summary.tenants, job, min(spec.choices, max_running or spec.choices))
        lane = summary.lanes[LANE_ORDER[spec.lane]]
        if job.owner:
            lane.running += 1
            continue
        since, tokens = job.waits_since, spec.prompt_tokens
        if spec.start_at:
            summary.scheduled += 1
            summary.scheduled_tokens += tokens
        if job.is_scheduled:
            continue
        lane.waiting += 1
        lane.waiting_tokens += tokens
        lane.waits_since = min(since, lane.waits_since or since)
        if spec.has_own_place:
            lane.exempt += 1
            lane.exempt_tokens += tokens
        if not max_running and spec.lane not in paused and now - since > STALLED_AFTER_S:
            summary.stalled += 1

    def nearness(name: str) -> float:
        used, settings = summary.tenants[name], policy.tenants[name]
        pairs = (
            (used.queued, settings.max_queued),
            (used.wanted, settings.max_running),
            (used.scheduled, policy.max_scheduled(name)),
        )
        return max(count / (cap + 1) for count, cap in pairs if cap)

    nearest = heapq.nlargest(max_tenants, summary.tenants, key=nearness)
    summary.tenants = {name: summary.tenants[name] for name in nearest}
    return summary


def _count(tenants: dict[str, TenantSummary], job: JobState, width: int) -> None:
    tenant = tenants.setdefault(job.spec.tenant, TenantSummary(job.eligible_at))
    tenant.since = min(tenant.since, job.eligible_at)
    if job.spec.start_at and not job.owner:
        tenant.scheduled += 1
        tenant.scheduled_tokens += job.spec.prompt_tokens
    if job.is_scheduled:
        return
    tenant.wanted += width
    tenant.widest = max(tenant.widest, width)
    if job.owner:
        tenant.running += width
        tenant.chatting += width * (job.spec.lane is Lane.INTERACTIVE)
    elif not job.spec.has_own_place:
        tenant.queued += 1


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """The sums over the partitions that a process does not follow."""

    # The part of all partitions that it does follow.
    seen: float = 1.0
    lanes: dict[Lane, LaneSummary] = field(default_factory=lambda: {n: LaneSummary() for n in Lane})
    # These three leave out the jobs with places of their own, as admission does.
    lane_depth: Counter[Lane] = field(default_factory=Counter)
    tenant_depth: Counter[str] = field(default_factory=Counter)
    prompt_tokens: int = 0
    # These four count the waiting jobs that have a `start_at`.
    scheduled: int = 0
    tenant_scheduled: Counter[str] = field(default_factory=Counter)
    scheduled_tokens: int = 0
    tenant_scheduled_tokens: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, summaries: Mapping[int, Summary], followed: Collection[int], count: int) -> Self:
        sums = cls(max(1, len(followed)) / count)
        others = [each for number, each in summaries.items() if number not in followed]
        for summary in others:
            for (name, total), lane in zip(sums.lanes.items(), summary.lanes, strict=False):
                total.waiting += lane.waiting
                total.waiting_tokens += lane.waiting_tokens
                total.exempt_tokens += lane.exempt_tokens
                total.running += lane.running
                times = filter(None, (total.waits_since, lane.waits_since))
                total.waits_since = min(times, default=None)
                sums.lane_depth[name] += lane.waiting - lane.exempt
            for tenant, each in summary.tenants.items():
                sums.tenant_depth[tenant] += each.queued
                sums.tenant_scheduled[tenant] += each.scheduled
                sums.tenant_scheduled_tokens[tenant] += each.scheduled_tokens
        return replace(
            sums,
            prompt_tokens=sum(e.waiting_tokens - e.exempt_tokens for e in sums.lanes.values()),
            scheduled=sum(each.scheduled for each in others),
            scheduled_tokens=sum(each.scheduled_tokens for each in others),
        )

    @property
    def waiting(self) -> int:
        return sum(each.waiting for each in self.lanes.values())

    def scaled(self, rules: ShareRules) -> ShareRules:
        """The rules for one group of workers, which owes only its part of a guaranteed rate."""
        rates = {name: rate * self.seen for name, rate in rules.min_tokens_per_s.items()}
        return replace(rules, min_tokens_per_s=rates)


class Taken(NamedTuple):
    """How much of a tenant's `max_running` is used in the partitions that a worker cannot see."""

    # Running there, or kept for jobs that wait there.
    reserved: int = 0
    # Running in chats, or in partitions whose jobs are older. A cap that is passed spares these.
    senior: int = 0
    chatting: int = 0


def taken_elsewhere(
    summaries: Mapping[int, Summary], followed: Collection[int], max_running: Mapping[str, int]
) -> dict[str, Taken]:
    by_tenant: dict[str, dict[int, TenantSummary]] = defaultdict(dict)
    for number, summary in summaries.items():
        for name in summary.tenants.keys() & max_running.keys():
            if summary.tenants[name].wanted:
                by_tenant[name][number] = summary.tenants[name]
    return {name: _taken(each, followed, max_running[name]) for name, each in by_tenant.items()}


def _taken(partitions: dict[int, TenantSummary], followed: Collection[int], cap: int) -> Taken:
    """Deals a tenant's cap out evenly, beginning with the partition that has the oldest job."""
    order = sorted(partitions, key=lambda number: (partitions[number].since, number))
    dealt, left = Counter[int](), cap
    for is_last_round in (False, True):
        for number in order:
            tenant = partitions[number]
            most = cap if is_last_round else max(tenant.widest, cap // len(order))
            dealt[number] += (more := min(tenant.wanted - dealt[number], most, left))
            left -= more
    reserved = senior = chatting = 0
    is_older = True
    for number in order:
        tenant, is_older = partitions[number], is_older and number not in followed
        if number not in followed:
            reserved += max(dealt[number], tenant.running)
            senior += tenant.running if is_older else tenant.chatting
            chatting += tenant.chatting
    return Taken(reserved, senior, chatting)
