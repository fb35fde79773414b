"""Whether a job may join one model's queue: quota, backpressure, shedding and caps."""

import math
from collections import Counter
from typing import NamedTuple

from ..schemas import wire
from ..schemas.errors import Refusal
from ..schemas.jobs import JobState
from ..schemas.lanes import Lane
from ..schemas.policy import Policy
from .backlog import Backlog
from .meters import Meter
from .partitions.summaries import Elsewhere
from .scheduled import ScheduledPlaces

# OpenAI's clients give up on a longer hint.
MAX_RETRY_AFTER_S = 120.0
_STALLED_RETRY_AFTER_S = 30.0

# While it is throttled, a lane may save up this many admissions.
_MAX_PASSES = 16


class Reservation(NamedTuple):
    """A place in the queue, held from the decision until the job's `accepted` is folded."""

    lane: Lane
    tenant: str
    tokens: int
    # The job that is shed to make the place.
    displaces: JobState | None


class Admission:
    """Admits jobs, with no I/O. Reservations count as queued, so one replica's limits are exact."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._reservations: dict[str, Reservation] = {}
        # For each reservation, the job that is shed once its own is known to be accepted.
        self._displaced: dict[str, JobState] = {}
        self._passes: Counter[Lane] = Counter()
        self.drain = {lane: Meter() for lane in Lane}
        self.elsewhere = Elsewhere()
        self.scheduled = ScheduledPlaces()

    @property
    def depth(self) -> int:
        return self._backlog.lane_depth.total() + self.elsewhere.lane_depth.total()

    def observe(self, job: JobState, event: wire.Event | None, policy: Policy) -> None:
        lane, limits = job.spec.lane, policy.queue
        self.scheduled.observe(job)
        if isinstance(event, wire.Accepted | wire.Moved):
            self._reservations.pop(job.id, None)
        elif isinstance(event, wire.Started) and job.attempt == 1:
            self.drain[lane].add(job.started_at or 0.0, 0)
            if self.depth >= _level(limits.throttle_at, limits.capacity):
                self._passes[lane] = min(self._passes[lane] + 1, _MAX_PASSES)
            else:
                self._passes.clear()
        elif job.finished_at is not None and job.attempt:
            self.drain[lane].add(job.finished_at, 1)

    def admit(
        self, job_id: str, lane: Lane, tenant: str, tokens: int, policy: Policy, now: float
    ) -> Reservation:
        """Reserves a job's place, or raises `Refusal`. Call `release` once the write is over."""
        reservation, takes_pass = self._decide(lane, tenant, tokens, policy, now)
        self._passes[lane] -= takes_pass
        self._reservations[job_id] = reservation
        if reservation.displaces:
            self._displaced[job_id] = reservation.displaces
        return reservation

    def admit_scheduled(
        self, job_id: str, lane: Lane, tenant: str, tokens: int, policy: Policy, now: float
    ) -> Reservation:
        """Admits a job that has a `start_at`, however full the queue is now. See `admit`."""
        self.scheduled.reserve(job_id, tenant, tokens, policy, self.elsewhere)
        return Reservation(lane, tenant, tokens, None)

    def admit_move(self, job: JobState, lane: Lane, policy: Policy, now: float) -> Lane:
        """Admits a job to another lane, as if it had left and come again. Returns that lane.

        It adds nothing to the queue, so it sheds no job and its tenant's cap does not apply.
        """
        if job.spec.has_own_place:
            return lane
        tenant, tokens = job.spec.tenant, job.spec.prompt_tokens
        place, takes_pass = self._decide(lane, tenant, tokens, policy, now, job)
        self._passes[lane] -= takes_pass
        self._reservations[job.id] = Reservation(place.lane, tenant, 0, None)
        return place.lane

    def check(self, lane: Lane, tenant: str, policy: Policy, now: float) -> None:
        """Raises `Refusal` if a job of any size would be refused."""
        self._decide(lane, tenant, 0, policy, now)

    def _decide(
        self,
        lane: Lane,
        tenant: str,
        tokens: int,
        policy: Policy,
        now: float,
        moving: JobState | None = None,
    ) -> tuple[Reservation, bool]:
        limits, reservations = policy.queue, self._reservations.values()
        self._displaced = {
            key: job for key, job in self._displaced.items() if job.id in self._backlog
        }
        displaced = self._displaced.values()
        depths = {n: self._backlog.lane_depth[n] + self.elsewhere.lane_depth[n] for n in Lane}
        mine = self._backlog.tenant_depth[tenant] + self.elsewhere.tenant_depth[tenant]
        queued_tokens = self._backlog.prompt_tokens + self.elsewhere.prompt_tokens
        for reservation in reservations:
            depths[reservation.lane] += 1
            mine += reservation.tenant == tenant
            queued_tokens += reservation.tokens
        for job in displaced:
            depths[job.spec.lane] = max(0, depths[job.spec.lane] - 1)
        if moving and moving.id in self._backlog:
            depths[moving.spec.lane] -= 1
            tokens = 0
        depth = sum(depths.values())
        urgent = lane is Lane.INTERACTIVE

        cap = policy.tenants[tenant].max_queued if tenant in policy.tenants else None
        if cap is not None and mine >= cap and not moving:
            message = f"This tenant has {mine} jobs waiting, and may have {cap}."
            raise self._refusal(429, "tenant_cap", message, mine - cap + 1, now, lane)

        token_cap = int(limits.max_queued_tokens * (1 if urgent else limits.refuse_at))
        if depth and queued_tokens + tokens > token_cap:
            message = f"The queue holds {queued_tokens} prompt tokens, and may hold {token_cap}."
            jobs = (queued_tokens + tokens - token_cap) * depth / max(1, queued_tokens)
            raise self._refusal(503, "queued_tokens", message, jobs, now)

        victim, takes_pass = None, False
        fullness = f"{depth} of {limits.capacity} places in the queue are taken"
        if depth >= limits.capacity:
            victim = self._victim({job.id for job in displaced}) if urgent else None
            if victim is None:
                excess = depth - limits.capacity + 1
                raise self._refusal(503, "capacity", f"{fullness}.", excess, now)
        elif not urgent and depths[lane] >= _level(limits.reserve, limits.capacity):
            excess = depth - _level(limits.throttle_at, limits.capacity) + 1
            if depth >= _level(limits.refuse_at, limits.capacity):
                message = f"{fullness}, so only interactive jobs are admitted."
                raise self._refusal(503, "backpressure", message, excess, now)
            if excess > 0 and not self._passes[lane]:
                message = f"{fullness}, so {lane} jobs are admitted only as fast as they start."
                raise self._refusal(429, "backpressure", message, 1, now, lane)
            takes_pass = excess > 0

        if urgent and depths[lane] >= _level(limits.interactive_quota, limits.capacity):
            lane = Lane.STANDARD
        return Reservation(lane, tenant, tokens, victim), takes_pass

    def release(self, job_id: str) -> None:
        self._reservations.pop(job_id, None)
        self._displaced.pop(job_id, None)
        self.scheduled.release(job_id)

    def drain_rate(self, now: float, lane: Lane | None = None) -> float:
        """Jobs a second that workers have lately been getting through."""
        rate = sum(self.drain[each].rate(now) for each in ([lane] if lane else Lane))
        return rate / self.elsewhere.seen

    def _victim(self, taken: set[str]) -> JobState | None:
        for lane in (Lane.BATCH, Lane.STANDARD):
            for job in reversed(self._backlog) if self._backlog.lane_depth[lane] else ():
                spec = job.spec
                spared = job.attempt or spec.demoted or spec.has_own_place or spec.reply_to
                if spec.lane is lane and not spared and job.id not in taken:
                    return job
        return None

    def retry_after_s(self, jobs: float, now: float, lane: Lane | None = None) -> float:
        rate = self.drain_rate(now, lane)
        return min(jobs / rate, MAX_RETRY_AFTER_S) if rate else _STALLED_RETRY_AFTER_S

    def _refusal(
        self,
        status: int,
        reason: str,
        message: str,
        jobs: float,
        now: float,
        lane: Lane | None = None,
    ) -> Refusal:
        """A refusal whose hint is the time in which `jobs` will leave the queue, or the lane."""
        code = "throttled" if status == 429 else "queue_full"
        wait_s = self.retry_after_s(jobs, now, lane)
        return Refusal(status, code, message, reason=reason, retry_after_s=wait_s)


def _level(fraction: float, capacity: int) -> int:
    # Rounded first, since 0.7 * 10 is a hair above 7.
    return math.ceil(round(fraction * capacity, 6))
