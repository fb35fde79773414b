"""What one model's jobs have used, by the day on which they ended. Days are in UTC."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from ...schemas.jobs import JobState

# A job view holds the current month, whatever happens to the file store. The archive has the rest.
DAYS_IN_VIEW = 35
# Thirteen whole months, and the current one.
DAYS_KEPT = 430

# The most jobs that are remembered one by one, while the archive does not have them.
_MAX_RECENT = 20_000

_EPOCH = date(1970, 1, 1)


class Account(NamedTuple):
    tenant: str
    # Empty if the job came without a key.
    key: str
    lane: str
    # Empty for the base model.
    lora: str = ""


class Counts(NamedTuple):
    jobs: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def day_at(time: float) -> int:
    return int(time // 86400)


def day_of(when: date) -> int:
    return (when - _EPOCH).days


def date_of(day: int) -> date:
    return _EPOCH + timedelta(day)


def days_of_month(now: float) -> range:
    """The days of the present month, from its first to today."""
    return range(day_at(now) - datetime.fromtimestamp(now, UTC).day + 1, day_at(now) + 1)


class DayUsage:
    def __init__(self) -> None:
        self.rows: dict[Account, Counts] = {}
        self.jobs = 0
        self.tokens_by_tenant: Counter[str] = Counter()

    def add(self, account: Account, more: Counts) -> Counts:
        """Returns the account's new totals."""
        before = self.rows.get(account, Counts())
        self.rows[account] = after = Counts(*map(sum, zip(before, more, strict=True)))
        self.jobs += more.jobs
        self.tokens_by_tenant[account.tenant] += more.input_tokens + more.output_tokens
        return after


class _Ending(NamedTuple):
    offset: int
    day: int
    account: Account
    counts: Counts


class UsageByDay:
    """One partition's usage by day, as far as one view has seen it."""

    def __init__(self) -> None:
        self.days: dict[int, DayUsage] = {}
        # Of the record that is being folded.
        self.offset = 0
        self._recent: deque[_Ending] = deque(maxlen=_MAX_RECENT)

    def add(self, day: int, account: Account, counts: Counts) -> Counts:
        if day not in self.days:
            self.days = {d: each for d, each in self.days.items() if d > day - DAYS_IN_VIEW}
            self.days[day] = DayUsage()
        return self.days[day].add(account, counts)

    def count(self, job: JobState, at: float) -> tuple[tuple[int, Account], Counts]:
        """Adds a job that has just ended to its day. One that never started has used no tokens."""
        tokens = (job.prompt_tokens, job.cached_tokens, job.output_tokens) if job.attempt else ()
        day, spec = day_at(at), job.spec
        account = Account(spec.tenant, spec.key or "", spec.lane.value, spec.lora or "")
        self._recent.append(_Ending(self.offset, day, account, counts := Counts(1, *tokens)))
        return (day, account), self.add(day, account, counts)

    def has_missed(self, day: int, jobs: int, next_offset: int) -> bool:
        """Whether it lacks some of the day's jobs, given that `jobs` had ended before an offset."""
        later = sum(1 for _ in self._since(day, next_offset))
        return jobs + later > (self.days[day].jobs if day in self.days else 0)

    def rebase(
        self, day: int, rows: Mapping[Account, Counts], next_offset: int
    ) -> Mapping[Account, Counts]:
        """Takes `rows` as the day's totals before an offset, adds the rest, and returns the sum."""
        self.days[day] = usage = DayUsage()
        for account, counts in rows.items():
            usage.add(account, counts)
        for ending in self._since(day, next_offset):
            usage.add(ending.account, ending.counts)
        return usage.rows

    def forget_archived(self, next_offsets: Mapping[int, int]) -> None:
        """Frees the jobs that the archive has. It has each day's up to that day's offset."""
        while self._recent and self._recent[0].offset < next_offsets.get(self._recent[0].day, 0):
            self._recent.popleft()

    def _since(self, day: int, offset: int) -> Iterator[_Ending]:
        return (each for each in self._recent if each.day == day and each.offset >= offset)
