"""Which worker should take a job. All workers reckon alike, so they seldom race for one."""

import zlib
from collections import Counter

from ..schemas.fold import JobState
from ..schemas.wire import Capacity

# How long the preferred worker is given before another takes the job.
GRACE_S = 0.15


class Fleet:
    def __init__(self, own_id: str, capacity: Capacity) -> None:
        self._own_id = own_id
        self._capacity = capacity
        self.peers: dict[str, Capacity] = {}
        # Each running job with its owner, this worker's own included.
        self.running: dict[str, tuple[JobState, str]] = {}
        self._left_to: dict[str, tuple[JobState, str, float]] = {}
        self._overdue: set[str] = set()
        # Sequences that each worker runs, or is expected to claim.
        self._load: Counter[str] = Counter()

    def observe(self, job: JobState) -> None:
        self._overdue.discard(job.id)
        for known in (self.running.pop(job.id, None), self._left_to.pop(job.id, None)):
            if known:
                self._add_load(known[1], -job.spec.choices)
        if job.owner:
            self.running[job.id] = (job, job.owner)
            self._add_load(job.owner, job.spec.choices)

    def leave_to_peer(self, job: JobState, own_load: int, now: float) -> bool:
        """Whether another worker is preferred. If so, the job comes back through `overdue`."""
        if job.id in self._overdue or job.id in self._left_to:
            return job.id in self._left_to
        loads = {self._own_id: own_load / self._capacity.slots}
        for peer, capacity in self.peers.items():
            if self._load[peer] < capacity.slots and not capacity.obstacle(job.spec):
                loads[peer] = self._load[peer] / capacity.slots
        # The least busy; among equals, the one that this prompt's start hashes to.
        preferred = min(
            loads,
            key=lambda w: (loads[w], zlib.crc32(w.encode(), job.spec.affinity) * 40503 % 65521),
        )
        if preferred == self._own_id:
            return False
        self._left_to[job.id] = (job, preferred, now + GRACE_S)
        self._add_load(preferred, job.spec.choices)
        return True

    def overdue(self, now: float) -> list[JobState]:
        jobs = [job for job, _, until in self._left_to.values() if until <= now]
        for job in jobs:
            self._add_load(self._left_to.pop(job.id)[1], -job.spec.choices)
            self._overdue.add(job.id)
        return jobs

    @property
    def is_waiting(self) -> bool:
        return bool(self._left_to)

    def spare_slots(self, job: JobState) -> int:
        """Free slots on other workers that could run this job."""
        return sum(
            max(0, capacity.slots - self._load[peer])
            for peer, capacity in self.peers.items()
            if not capacity.obstacle(job.spec)
        )

    def _add_load(self, worker: str, sequences: int) -> None:
        self._load[worker] += sequences
        if not self._load[worker]:
            del self._load[worker]
