"""Jobs with a `start_at`: how far ahead it may lie, and how many such jobs may wait.

Until its time, a job is only on a timetable. Whoever sees that the time has come writes `eligible`,
which puts the job in line. The job has a place of its own from its acceptance until it starts, as
the rows of batches have. So any number can come due together without filling the queue, and none is
refused or shed at a time when its client is not there to hear of it.
"""

from collections import Counter
from typing import NamedTuple

from ..schemas.errors import Refusal, invalid
from ..schemas.jobs import MAX_KEEP_S, MAX_LIFE_S, JobState, Status
from ..schemas.policy import Policy
from ..schemas.times import iso
from .partitions.summaries import Elsewhere

# A process refuses to start on topics that keep their records for less.
_IN_LOG_S = MAX_LIFE_S + MAX_KEEP_S
# A job is left at least this long to run, unless it asks for less, and as long to be read.
_LEAST_S = 86400.0
_RETRY_AFTER_S = 30.0


def fit_timeout(
    start_at: float, now: float, ttl_s: float | None, timeout_s: float | None, keep_s: float
) -> float:
    """The job's timeout, such that the log keeps its records for as long as it can be read.

    Raises `Refusal` if `start_at` is too far ahead for that. `ttl_s` and `timeout_s` are None if
    the client stated none.
    """
    keep_s = max(keep_s, _LEAST_S)
    must_end_by = now + _IN_LOG_S - keep_s
    needed_s = timeout_s or max(ttl_s or 0, _LEAST_S)
    if start_at > (latest := must_end_by - needed_s):
        raise invalid(
            "start_at",
            f"`start_at` may be {iso(latest)} at the latest. The log holds a job for "
            f"{_IN_LOG_S / 3600:g} h, of which this one needs {needed_s / 3600:.3g} h to run "
            f"(`timeout_s`) and {keep_s / 3600:.3g} h for its result (`retention_s`).",
        )
    return timeout_s or min(MAX_LIFE_S, must_end_by - start_at)


class _Amount(NamedTuple):
    jobs: int
    tokens: int


class ScheduledPlaces:
    """Counts one model's jobs that have a `start_at` and wait, and holds them to their limits."""

    def __init__(self) -> None:
        # Each job's tenant and prompt tokens.
        self._places: dict[str, tuple[str, int]] = {}
        # Those of them that are still being written.
        self._reserved: set[str] = set()
        self._by_tenant: Counter[str] = Counter()
        self._tokens_by_tenant: Counter[str] = Counter()
        self._prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._places)

    def observe(self, job: JobState) -> None:
        self._drop(job.id)
        if job.spec.start_at and job.status is Status.QUEUED:
            self._add(job.id, job.spec.tenant, job.spec.prompt_tokens)

    def reserve(
        self, job_id: str, tenant: str, tokens: int, policy: Policy, elsewhere: Elsewhere
    ) -> None:
        """Holds a place until `release`, or raises `Refusal`. A repeat has its place already."""
        if job_id in self._places:
            return
        limits = policy.queue
        if (cap := policy.max_scheduled(tenant)) is not None:
            mine = _Amount(
                self._by_tenant[tenant] + elsewhere.tenant_scheduled[tenant],
                self._tokens_by_tenant[tenant] + elsewhere.tenant_scheduled_tokens[tenant],
            )
            # A few long prompts must not shut the other tenants out for days.
            most = _Amount(cap, limits.max_queued_tokens // 2)
            _require_room(mine, tokens, most, 429, "This tenant")
        everyones = _Amount(
            len(self) + elsewhere.scheduled, self._prompt_tokens + elsewhere.scheduled_tokens
        )
        most = _Amount(limits.max_scheduled, limits.max_queued_tokens)
        _require_room(everyones, tokens, most, 503, "The queue")
        self._add(job_id, tenant, tokens)
        self._reserved.add(job_id)

    def release(self, job_id: str) -> None:
        if job_id in self._reserved:
            self._drop(job_id)

    def _add(self, job_id: str, tenant: str, tokens: int) -> None:
        self._places[job_id] = (tenant, tokens)
        self._by_tenant[tenant] += 1
        self._tokens_by_tenant[tenant] += tokens
        self._prompt_tokens += tokens

    def _drop(self, job_id: str) -> None:
        if place := self._places.pop(job_id, None):
            tenant, tokens = place
            self._reserved.discard(job_id)
            self._by_tenant[tenant] -= 1
            self._tokens_by_tenant[tenant] -= tokens
            self._prompt_tokens -= tokens


def _require_room(held: _Amount, tokens: int, most: _Amount, status: int, holder: str) -> None:
    """Refuses one more job of so many tokens, unless it fits. A first job may have any size."""
    if held.jobs >= most.jobs or (held.jobs and held.tokens + tokens > most.tokens):
        message = (
            f"{holder} has {held.jobs} jobs with a `start_at` waiting, with {held.tokens} prompt "
            f"tokens. Its limits are {most.jobs} and {most.tokens}."
        )
        code = "throttled" if status == 429 else "queue_full"
        raise Refusal(status, code, message, reason="max_scheduled", retry_after_s=_RETRY_AFTER_S)
