"""The jobs that wait, in the order in which each flow would give them up."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain

from sortedcontainers import SortedList

from ..schemas.flows import Flow, ShareRules
from ..schemas.jobs import JobState
from ..schemas.lanes import LANE_ORDER, Lane
from ..schemas.wire import Accepted
from .ledger import Ledger
from .queue_policy import QueuePolicy

# Lower goes first. The id only makes keys unique.
Key = tuple[float, float, str]


class _Depths:
    """How many jobs each flow of one lane had waiting."""

    def __init__(self, lengths: dict[Flow, int], rules: ShareRules) -> None:
        self.lengths = lengths
        pairs = [(length, rules.tenant_weight(flow.tenant)) for flow, length in lengths.items()]
        pairs.sort(key=lambda pair: pair[0] / pair[1])
        self._runs_dry_at = [length / weight for length, weight in pairs]
        self._jobs = [0, *accumulate(length for length, _ in pairs)]
        self._weights = [0.0, *accumulate(weight for _, weight in pairs)]
        self.weight = self._weights[-1]

    def leaving(self, per_weight: float) -> float:
        """How many leave if each flow is served this many for each unit of its weight."""
        dry = bisect_right(self._runs_dry_at, per_weight)
        return self._jobs[dry] + per_weight * (self.weight - self._weights[dry])


class Backlog:
    def __init__(self, rules: ShareRules) -> None:
        self._policy = QueuePolicy.of(Ledger(rules))
        self._jobs: dict[str, JobState] = {}
        # What each job is filed under. A move changes the job before it is filed again.
        self._specs: dict[str, Accepted] = {}
        self._flows: dict[Flow, SortedList] = {}
        # For `position`: the first under `wfq`, and the second otherwise.
        self._depths: dict[Lane, _Depths] | None = None
        self._lanes: dict[Lane, SortedList] = {}
        self._changes = 0
        self._sort_lanes()
        # For each batch, its rows' `queued_at` by id.
        self.rows: dict[str, dict[str, float]] = {}
        # These leave out the jobs that have places of their own.
        self.lane_depth: Counter[Lane] = Counter()
        self.tenant_depth: Counter[str] = Counter()
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._jobs

    def __iter__(self) -> Iterator[JobState]:
        """The waiting jobs, in the order in which they were added."""
        return iter(self._jobs.values())

    def __reversed__(self) -> Iterator[JobState]:
        return reversed(self._jobs.values())

    def key(self, job: JobState) -> Key:
        """The job's place in its flow's line."""
        spec = self._specs.get(job.id, job.spec)
        return (self._policy.aged_arrival(spec.priority, job.queued_at), spec.ticket_offset, job.id)

    def filed_as(self, job_id: str) -> Accepted | None:
        return self._specs.get(job_id)

    def set_rules(self, rules: ShareRules) -> None:
        if rules == self._policy.rules:
            return
        before, self._policy = self._policy.rules, QueuePolicy.of(Ledger(rules))
        if (before.discipline, before.aging_s) != (rules.discipline, rules.aging_s):
            self._flows = {
                flow: SortedList(self.key(self._jobs[key[-1]]) for key in keys)
                for flow, keys in self._flows.items()
            }
            self._sort_lanes()
        if before.tenant_weights != rules.tenant_weights:
            self._depths = None

    def add(self, job: JobState) -> None:
        """Files a job in its flow's line, or files it anew if it has moved."""
        if self._specs.get(job.id) is job.spec:
            return
        self.discard(job.id)
        self._jobs[job.id], self._specs[job.id] = job, job.spec
        if job.spec.flow not in self._flows:
            self._flows[job.spec.flow] = SortedList()
        self._flows[job.spec.flow].add(self.key(job))
        if self._lanes:
            self._lanes[job.spec.lane].add(self.key(job))
        self._count(job, job.spec, 1)

    def discard(self, job_id: str) -> None:
        job = self._jobs.pop(job_id, None)
        if job is None:
            return
        key, spec = self.key(job), self._specs.pop(job_id)
        keys = self._flows[spec.flow]
        keys.remove(key)
        if self._lanes:
            self._lanes[spec.lane].remove(key)
        if not keys:
            del self._flows[spec.flow]
        self._count(job, spec, -1)

    def flows(self) -> set[Flow]:
        return set(self._flows)

    def heads(self) -> list[JobState]:
        """The next job of each flow."""
        return [self._jobs[next(iter(keys))[-1]] for keys in self._flows.values()]

    def line(self, flow: Flow) -> Iterator[JobState]:
        return (self._jobs[key[-1]] for key in self._flows[flow])

    def position(self, job: JobState) -> int:
        """An estimate of the job's place in line, from 1, that takes all jobs to be of one size."""
        mine, key, rules = job.spec.flow, self.key(job), self._policy.rules
        if not self._policy.shares_capacity:
            ahead = 0
            for lane, keys in self._lanes.items():
                if lane is mine.lane or not self._policy.favours_interactive:
                    ahead += keys.bisect_left(key)
                elif LANE_ORDER[lane] < LANE_ORDER[mine.lane]:
                    ahead += len(keys)
            return ahead + 1
        place, depths = self._flows[mine].bisect_left(key) + 1, self._current_depths()
        own = depths[mine.lane]
        own_weight = rules.tenant_weight(mine.tenant)
        in_lane = own.weight + own_weight * (mine not in own.lengths)
        # What each unit of a lane's weight is served until this job's place comes up.
        served = place / own_weight * in_lane / rules.lane_weights[mine.lane]
        ahead = own.leaving(place / own_weight) - min(place, own.lengths.get(mine, 0))
        for lane, each in depths.items():
            if lane is not mine.lane and each.weight:
                ahead += each.leaving(served * rules.lane_weights[lane] / each.weight)
        return place + int(round(ahead, 6))

    def _current_depths(self) -> dict[Lane, _Depths]:
        """Each lane's depths, recounted only after many changes so that a poll costs little."""
        if self._depths is None or self._changes * 8 > len(self._flows):
            lengths: dict[Lane, dict[Flow, int]] = {lane: {} for lane in Lane}
            for flow, keys in self._flows.items():
                lengths[flow.lane][flow] = len(keys)
            self._depths = {lane: _Depths(e, self._policy.rules) for lane, e in lengths.items()}
            self._changes = 0
        return self._depths

    def _sort_lanes(self) -> None:
        self._lanes = {
            lane: SortedList(chain(*(keys for f, keys in self._flows.items() if f.lane is lane)))
            for lane in (() if self._policy.shares_capacity else Lane)
        }

    def _count(self, job: JobState, spec: Accepted, step: int) -> None:
        self._changes += 1
        if row := spec.row:
            rows = self.rows.setdefault(row.batch, {})
            if step > 0:
                rows[job.id] = job.queued_at
            elif rows.pop(job.id) is not None and not rows:
                del self.rows[row.batch]
        if not spec.has_own_place:
            self.lane_depth[spec.lane] += step
            self.tenant_depth[spec.tenant] += step
            self.prompt_tokens += step * spec.prompt_tokens
