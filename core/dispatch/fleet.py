"""Which worker should take a job. All workers decide alike, so they seldom race for one."""

import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice

from ...schemas.flows import Flow
from ...schemas.jobs import JobState, Status
from ...schemas.lanes import LANE_ORDER, Lane
from ...schemas.wire import Capacity
from ..partitions.summaries import STALLED_AFTER_S
from ..placement import Placement
from .room import LOOK_AHEAD_TOKENS

# How long the preferred worker is given before another takes the job.
GRACE_S = 0.15

# By the log's clock: how long a preference stands, and how long a claim counts as recent.
_PREFERENCE_S = 1.0
_RECENT_S = 2.0
_MAX_SPREAD = 1024
_REMEMBERED_CONVERSATIONS = 50_000


@dataclass(slots=True)
class Spare:
    capacity: Capacity
    slots: int
    kv_tokens: int


class Fleet:
    """The workers' loads and each job's preferred worker, from the log alone so that all agree."""

    def __init__(self, own_id: str, capacity: Capacity) -> None:
        self._own_id = own_id
        self.capacity = capacity
        self.peers: dict[str, Capacity] = {}
        # The partitions that it and each peer are responsible for. Only their jobs count as load,
        # since those are what all the members of its group can see.
        self.home = frozenset({0})
        self.homes: Mapping[str, Collection[int]] = {}
        self.placement = Placement()
        # Each running job with its owner, this worker's own included.
        self.running: dict[str, tuple[JobState, str]] = {}
        self._counted_in: dict[str, Flow] = {}
        self._running_by_lane: Counter[Lane] = Counter()
        self._running_by_flow: Counter[Flow] = Counter()
        # Oldest first, each with the log's time when it was made.
        self._preferred: dict[str, tuple[JobState, str, float]] = {}
        # Sequences that each worker runs, or is preferred for.
        self._load: Counter[str] = Counter()
        self._chat_load: Counter[str] = Counter()
        self._load_of: dict[str, tuple[str, int, int]] = {}
        # For each conversation that is between two turns: its worker, and its last prompt's length.
        self._conversations: OrderedDict[int, tuple[str, int]] = OrderedDict()
        self._log_time = 0.0
        self._left_until: dict[str, tuple[JobState, float]] = {}
        self._overdue: set[str] = set()
        self._peer_claims: deque[float] = deque(maxlen=_MAX_SPREAD)

    def observe(self, job: JobState) -> None:
        self._overdue.discard(job.id)
        self._left_until.pop(job.id, None)
        self._forget_preference(job.id)
        known = self.running.pop(job.id, None)
        self.recount(job)
        if (
            not (job.attempt or job.ended or job.times_moved)
            and job.eligible_at < self._log_time - _RECENT_S
        ):
            self._log_time = job.eligible_at  # The clock has stepped back.
        self._advance(job.finished_at or job.started_at or job.eligible_at)
        if job.owner:
            self.running[job.id] = (job, job.owner)
            if job.owner != self._own_id:
                self._peer_claims.append(self._log_time)
        elif not job.ended and self.peers and job.spec.partition in self.home:
            if worker := self.choose(job):
                self._preferred[job.id] = (job, worker, self._log_time)
                self._add_load(job, worker)
            # Other requests may open with the same words. They do not all go to one worker.
            self._conversations.pop(job.spec.affinity, None)
        elif known and job.spec.is_turn and job.status is not Status.FAILED:
            self._conversations[job.spec.affinity] = (known[1], job.spec.prompt_tokens)
            if len(self._conversations) > _REMEMBERED_CONVERSATIONS:
                self._conversations.popitem(last=False)

    def set_home(self, home: frozenset[int]) -> None:
        self.home = home
        for job, _ in self.running.values():
            self.recount(job)

    def recount(self, job: JobState) -> None:
        """Counts a running job in the flow that it now has, and any other job in none."""
        if flow := self._counted_in.pop(job.id, None):
            self._running_by_lane[flow.lane] -= 1
            self._running_by_flow[flow] -= 1
        self._remove_load(job.id)
        if job.owner and job.spec.partition in self.home:
            self._add_load(job, job.owner)
            flow = self._counted_in[job.id] = job.spec.flow
            self._running_by_lane[flow.lane] += 1
            self._running_by_flow[flow] += 1

    def leave_to_peer(self, job: JobState, now: float) -> bool:
        """Whether another worker is preferred for the job, which then returns by `overdue`."""
        preference = self._preferred.get(job.id)
        if job.id in self._overdue:
            return False
        if job.spec.partition not in self.home and now < job.eligible_at + STALLED_AFTER_S:
            until = job.eligible_at + STALLED_AFTER_S
        elif preference and preference[1] != self._own_id:
            until = now + GRACE_S
        else:
            return False
        self._left_until.setdefault(job.id, (job, until))
        return True

    def overdue(self, now: float) -> list[JobState]:
        # A wait that seems longer than any can be began before the clock stepped back.
        longest = now + STALLED_AFTER_S + _RECENT_S
        jobs = [job for job, until in self._left_until.values() if not now < until <= longest]
        for job in jobs:
            del self._left_until[job.id]
            self._overdue.add(job.id)
        return jobs

    def pick(self, line: Iterable[JobState], now: float) -> JobState | None:
        """Which of a backlog's equal jobs to take, since every worker with room wants its head.

        The jobs are assigned by hash, anew every `_RECENT_S`. A worker takes its first among as
        many as its peers have claimed in that time, so a slow fleet keeps strict order.
        """
        while self._peer_claims and abs(now - self._peer_claims[0]) > _RECENT_S:
            self._peer_claims.popleft()
        rank, period = sum(peer < self._own_id for peer in self.peers), int(now / _RECENT_S)
        seen: list[JobState] = []
        for job in islice(line, len(self._peer_claims)):
            if job.id in self._preferred and not seen:
                return None
            if _hash(job.id, period) % (len(self.peers) + 1) == rank:
                return job
            seen.append(job)
        return seen[_hash(self._own_id, period) % len(seen)] if seen else None

    @property
    def is_waiting(self) -> bool:
        return bool(self._left_until)

    def under_way(self) -> Iterator[JobState]:
        """The jobs that run, in the order of starting, and those left for a peer to start."""
        return (job for job, _ in chain(self.running.values(), self._left_until.values()))

    def spare_room(self) -> list[Spare]:
        """What each peer has free."""
        rooms = {
            peer: Spare(capacity, capacity.slots - self._load[peer], capacity.kv_tokens)
            for peer, capacity in self.peers.items()
            if capacity.slots > self._load[peer]
        }
        for job, owner in self.running.values() if rooms else ():
            if owner in rooms:
                held = job.spec.prompt_tokens + sum(job.positions)
                rooms[owner].kv_tokens -= held + LOOK_AHEAD_TOKENS * job.spec.choices
        return list(rooms.values())

    def preferred(self, job: JobState) -> str | None:
        return self._preferred[job.id][1] if job.id in self._preferred else None

    def choose(self, job: JobState) -> str | None:
        """The worker to prefer for a job that has just been queued."""
        spec = job.spec
        workers, obstacle = self.peers | {self._own_id: self.capacity}, self.placement.obstacle
        loads = {
            worker: self._load[worker] / capacity.slots
            for worker, capacity in workers.items()
            if spec.partition in self.homes.get(worker, self.home) and not obstacle(capacity, spec)
        }
        last, tokens = self._conversations.get(spec.affinity, ("", 0))
        if last in loads and spec.prompt_tokens >= tokens:
            # Its prefix cache has the conversation so far. A chat can displace offline work there.
            load = self._chat_load if spec.lane is Lane.INTERACTIVE else self._load
            if load[last] + spec.choices <= workers[last].slots:
                return last
        least = min(loads.values(), default=None)
        is_shut_out = bool(self.running) and not self._running_by_flow[spec.flow]
        may_displace = is_shut_out or any(
            count and LANE_ORDER[lane] > LANE_ORDER[spec.lane]
            for lane, count in self._running_by_lane.items()
        )
        if least is not None and (least < 1 or may_displace):
            # The least busy; among equals, the one that this prompt's start hashes to.
            equals = (worker for worker, load in loads.items() if load == least)
            return min(equals, key=lambda each: (_hash(each, spec.affinity), each))
        return None

    def _advance(self, log_time: float) -> None:
        self._log_time = max(self._log_time, log_time)
        while self._preferred:
            job, _, made_at = next(iter(self._preferred.values()))
            if abs(self._log_time - made_at) <= _PREFERENCE_S:
                break
            self._forget_preference(job.id)

    def _forget_preference(self, job_id: str) -> None:
        if self._preferred.pop(job_id, None):
            self._remove_load(job_id)

    def _add_load(self, job: JobState, worker: str) -> None:
        sequences = job.spec.choices
        in_chats = sequences * (job.spec.lane is Lane.INTERACTIVE)
        self._load_of[job.id] = (worker, sequences, in_chats)
        self._load[worker] += sequences
        self._chat_load[worker] += in_chats

    def _remove_load(self, job_id: str) -> None:
        if known := self._load_of.pop(job_id, None):
            worker, sequences, in_chats = known
            self._load[worker] -= sequences
            self._chat_load[worker] -= in_chats
            if not self._load[worker]:
                del self._load[worker], self._chat_load[worker]


def _hash(name: str, number: int) -> int:
    # A CRC alone is linear, and would order the names in only a few different ways.
    return zlib.crc32(name.encode(), number) * 40503 % 65521
