"""Which worker should take a job. All workers reckon alike, so they seldom race for one."""

import zlib
from collections import Counter, deque

from ..schemas.fold import JobState
from ..schemas.lanes import LANE_ORDER, Lane
from ..schemas.wire import Capacity

# How long the preferred worker is given before another takes the job.
GRACE_S = 0.15

# By the log's clock: how long a preference stands, and how long a claim counts as recent.
_PREFERENCE_S = 1.0
_RECENT_S = 2.0
_MAX_SPREAD = 1024


class Fleet:
    """A preference is worked out as the job is folded, from the log alone, so that all agree."""

    def __init__(self, own_id: str, capacity: Capacity) -> None:
        self._own_id = own_id
        self._capacity = capacity
        self.peers: dict[str, Capacity] = {}
        # Each running job with its owner, this worker's own included.
        self.running: dict[str, tuple[JobState, str]] = {}
        self._running_by_lane: Counter[Lane] = Counter()
        # Oldest first, each with the log's time when it was made.
        self._preferred: dict[str, tuple[JobState, str, float]] = {}
        # Sequences that each worker runs, or is preferred for.
        self._load: Counter[str] = Counter()
        self._log_time = 0.0
        self._left_until: dict[str, tuple[JobState, float]] = {}
        self._overdue: set[str] = set()
        self._peer_claims: deque[float] = deque(maxlen=_MAX_SPREAD)
        self._draws = 0

    def observe(self, job: JobState) -> None:
        self._overdue.discard(job.id)
        self._left_until.pop(job.id, None)
        self._forget_preference(job.id)
        if known := self.running.pop(job.id, None):
            self._running_by_lane[job.spec.lane] -= 1
            self._add_load(known[1], -job.spec.choices)
        self._advance(job.finished_at or job.started_at or job.created_at)
        if job.owner:
            self.running[job.id] = (job, job.owner)
            self._running_by_lane[job.spec.lane] += 1
            self._add_load(job.owner, job.spec.choices)
            if job.owner != self._own_id:
                self._peer_claims.append(self._log_time)
        elif not job.ended and self.peers:
            self._prefer(job)

    def leave_to_peer(self, job: JobState, now: float) -> bool:
        """Whether another worker is preferred. If so, the job comes back through `overdue`."""
        preference = self._preferred.get(job.id)
        if not preference or preference[1] == self._own_id or job.id in self._overdue:
            return False
        self._left_until.setdefault(job.id, (job, now + GRACE_S))
        return True

    def overdue(self, now: float) -> list[JobState]:
        jobs = [job for job, until in self._left_until.values() if until <= now]
        for job in jobs:
            del self._left_until[job.id]
            self._overdue.add(job.id)
        return jobs

    def place_to_take(self, head: JobState, depth: int, now: float) -> int:
        """How far down a line to reach, since workers that free a slot together want one head.

        It is a draw from as many places as peers have claimed jobs lately. So a lone worker
        keeps strict order, and in a fleet a job is passed over for about `_RECENT_S` on average.
        """
        while self._peer_claims and self._peer_claims[0] < now - _RECENT_S:
            self._peer_claims.popleft()
        spread = min(depth, len(self._peer_claims))
        if spread < 2 or head.id in self._preferred:
            return 0
        self._draws += 1
        return _mixed(self._own_id, self._draws) % spread

    @property
    def is_waiting(self) -> bool:
        return bool(self._left_until)

    def spare_slots(self, job: JobState) -> int:
        """Free slots on other workers that could run this job."""
        return sum(
            max(0, capacity.slots - self._load[peer])
            for peer, capacity in self.peers.items()
            if not capacity.obstacle(job.spec)
        )

    def _prefer(self, job: JobState) -> None:
        spec = job.spec
        workers = self.peers | {self._own_id: self._capacity}
        loads = {w: self._load[w] / c.slots for w, c in workers.items() if not c.obstacle(spec)}
        least = min(loads.values(), default=None)
        may_displace = any(
            count and LANE_ORDER[lane] > LANE_ORDER[spec.lane]
            for lane, count in self._running_by_lane.items()
        )
        if least is not None and (least < 1 or may_displace):
            # The least busy; among equals, the one that this prompt's start hashes to.
            equals = (worker for worker, load in loads.items() if load == least)
            worker = min(equals, key=lambda each: (_mixed(each, spec.affinity), each))
            self._preferred[job.id] = (job, worker, self._log_time)
            self._add_load(worker, spec.choices)

    def _advance(self, log_time: float) -> None:
        self._log_time = max(self._log_time, log_time)
        while self._preferred:
            job, _, made_at = next(iter(self._preferred.values()))
            if made_at >= self._log_time - _PREFERENCE_S:
                break
            self._forget_preference(job.id)

    def _forget_preference(self, job_id: str) -> None:
        if known := self._preferred.pop(job_id, None):
            self._add_load(known[1], -known[0].spec.choices)

    def _add_load(self, worker: str, sequences: int) -> None:
        self._load[worker] += sequences
        if not self._load[worker]:
            del self._load[worker]


def _mixed(worker: str, number: int) -> int:
    # A CRC alone is linear, and would rank the workers in only a few different ways.
    return zlib.crc32(worker.encode(), number) * 40503 % 65521
