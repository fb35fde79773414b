"""The jobs that wait, in the order in which each flow would give them up."""

from collections import Counter
from collections.abc import Iterator

from sortedcontainers import SortedList

from .fold import JobState
from .lanes import LANE_ORDER, Lane
from .share import Flow, ShareRules

# Lower goes first. The id only makes keys unique.
Key = tuple[float, float, str]


class Backlog:
    def __init__(self, rules: ShareRules) -> None:
        self._rules = rules
        self._jobs: dict[str, JobState] = {}
        self._flows: dict[Flow, SortedList] = {}
        # For each batch, its rows' turns by id. Rows have a cap of their own, so the counts that
        # follow leave them out.
        self.rows: dict[str, dict[str, float]] = {}
        self.lane_depth: Counter[Lane] = Counter()
        self.tenant_depth: Counter[str] = Counter()
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._jobs

    def __iter__(self) -> Iterator[JobState]:
        """In the order in which they were added."""
        return iter(self._jobs.values())

    def __reversed__(self) -> Iterator[JobState]:
        return reversed(self._jobs.values())

    def key(self, job: JobState) -> Key:
        """Waiting `aging_s` is worth one level of priority.

        All jobs age at one rate, so their order is fixed and needs no clock.
        """
        handicap = 0.0 if self._rules.discipline == "fcfs" else self._rules.aging_s
        return (job.turn + job.spec.priority * handicap, job.spec.ticket_offset, job.id)

    def set_rules(self, rules: ShareRules) -> None:
        before, self._rules = self._rules, rules
        if (before.discipline, before.aging_s) != (rules.discipline, rules.aging_s):
            self._flows = {
                flow: SortedList(self.key(self._jobs[key[-1]]) for key in keys)
                for flow, keys in self._flows.items()
            }

    def add(self, job: JobState) -> None:
        if job.id in self._jobs:
            return
        self._jobs[job.id] = job
        if job.spec.flow not in self._flows:
            self._flows[job.spec.flow] = SortedList()
        self._flows[job.spec.flow].add(self.key(job))
        self._count(job, 1)

    def discard(self, job_id: str) -> None:
        job = self._jobs.pop(job_id, None)
        if job is None:
            return
        keys = self._flows[job.spec.flow]
        keys.remove(self.key(job))
        if not keys:
            del self._flows[job.spec.flow]
        self._count(job, -1)

    def flows(self) -> set[Flow]:
        return set(self._flows)

    def heads(self) -> list[JobState]:
        """The next job of each flow."""
        return [self._jobs[next(iter(keys))[-1]] for keys in self._flows.values()]

    def line(self, flow: Flow) -> Iterator[JobState]:
        return (self._jobs[key[-1]] for key in self._flows[flow])

    def position(self, job: JobState) -> int:
        """An estimate of the job's place in line, from 1, that takes all jobs to be of one size."""
        mine, key = job.spec.flow, self.key(job)
        if self._rules.discipline == "wfq":
            turns = self._flows[mine].bisect_left(key) + 1
            ahead = turns - 1
            for flow, keys in self._flows.items():
                if flow != mine:
                    ahead += min(len(keys), int(turns * self._share(flow) / self._share(mine)))
            return ahead + 1
        ahead = 0
        for flow, keys in self._flows.items():
            if self._rules.discipline == "fcfs" or flow.lane is mine.lane:
                ahead += keys.bisect_left(key)
            elif LANE_ORDER[flow.lane] < LANE_ORDER[mine.lane]:
                ahead += len(keys)
        return ahead + 1

    def _share(self, flow: Flow) -> float:
        weight = self._rules.tenant_weight
        in_lane = sum(weight(other.tenant) for other in self._flows if other.lane is flow.lane)
        return self._rules.lane_weights[flow.lane] * weight(flow.tenant) / in_lane

    def _count(self, job: JobState, step: int) -> None:
        if row := job.spec.row:
            turns = self.rows.setdefault(row.batch, {})
            if step > 0:
                turns[job.id] = job.turn
            elif turns.pop(job.id) is not None and not turns:
                del self.rows[row.batch]
            return
        self.lane_depth[job.spec.lane] += step
        self.tenant_depth[job.spec.tenant] += step
        self.prompt_tokens += step * job.spec.prompt_tokens
