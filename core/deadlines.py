"""Which unfinished jobs are overdue, by the log's clock or by this process's own timer.

The log's clock decides as a rule. But once it has stepped back, the jobs from before the step would
outstay their TTLs by as much. A job that this process has itself known for longer than its TTL is
overdue whatever any clock says.
"""

from collections.abc import Iterator

from sortedcontainers import SortedList

from ..schemas.jobs import JobState

# The timer waits this much longer, so that it decides only where the log's clock is wrong.
_GRACE_S = 1.0


class Timetable:
    """Jobs in the order of a time that each is given."""

    def __init__(self) -> None:
        self._order = SortedList()
        self._entries: dict[str, tuple[float, JobState]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[float]:
        """The times, earliest first."""
        return (at for at, _ in self._order)

    def put(self, job: JobState, at: float) -> None:
        self.discard(job.id)
        self._entries[job.id] = (at, job)
        self._order.add((at, job.id))

    def discard(self, job_id: str) -> None:
        if known := self._entries.pop(job_id, None):
            self._order.remove((known[0], job_id))

    def before(self, now: float, limit: int) -> list[JobState]:
        count = min(limit, self._order.bisect_left((now, "")))
        return [self._entries[job_id][1] for _, job_id in self._order.islice(0, count)]


class StartTimes(Timetable):
    """The jobs that wait for their `start_at`."""

    def observe(self, job: JobState) -> None:
        if job.is_scheduled:
            self.put(job, job.eligible_at)
        else:
            self.discard(job.id)


class Deadlines:
    def __init__(self) -> None:
        self._by_log, self._by_timer = Timetable(), Timetable()
        # The timer's first reading after each job came, and the jobs that are new or have changed.
        self._known_since: dict[str, float] = {}
        self._changed: dict[str, JobState] = {}

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._changed or job_id in self._known_since

    def observe(self, job: JobState) -> None:
        self._by_timer.discard(job.id)
        if job.ended:
            self._by_log.discard(job.id)
            self._known_since.pop(job.id, None)
            self._changed.pop(job.id, None)
        elif not job.is_scheduled:
            self._by_log.put(job, job.deadline)
            self._changed[job.id] = job

    def overdue(self, now: float, limit: int) -> list[JobState]:
        """The jobs whose deadlines are before `now` on the log's clock."""
        return self._by_log.before(now, limit)

    def outstayed(self, timer: float, limit: int) -> list[tuple[JobState, float]]:
        """The jobs that are overdue by a timer that never steps, with how long each was known."""
        for job in self._changed.values():
            since = self._known_since.setdefault(job.id, timer)
            self._by_timer.put(job, since + job.deadline - job.eligible_at + _GRACE_S)
        self._changed.clear()
        due = self._by_timer.before(timer, limit)
        return [(job, timer - self._known_since[job.id]) for job in due]
