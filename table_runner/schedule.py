"""When a run may start and should end, and what a repeated command makes of "02:00"."""

import msgspec
from msgspec.structs import replace

# Without a deadline, a stopped run is still "tonight's" for this long after its start.
_NIGHT_S = 12 * 3600


class Schedule(msgspec.Struct, frozen=True):
    """Times are Unix seconds."""

    start_at: float | None = None
    finish_by: float | None = None
    # The times as the user gave them, if they depend on when that was, as "02:00" does.
    as_typed: str | None = None

    def times(self, now: float) -> tuple[float | None, float | None]:
        """The `start_at` and `finish_by` for a batch that is made now."""
        return self.start_at if (self.start_at or 0) > now else None, self.finish_by

    def with_share(self, share: float, now: float) -> "Schedule":
        """The schedule of a step that may take this share of the time left."""
        start = max(now, self.start_at or 0)
        if self.finish_by is None or self.finish_by <= start or share == 1:
            return self
        return replace(self, finish_by=start + share * (self.finish_by - start))

    def continuing(self, last: "LastRun", rows_digest: str, now: float) -> "Schedule":
        """The last run's times if this command repeats it, and otherwise its own.

        At 03:00, "02:00" would be tomorrow. But next evening's command is a new run, even if
        last night's never finished.
        """
        before = last.schedule
        if self.as_typed is None or self.as_typed != before.as_typed:
            return self
        if last.is_finished:
            return before if now < (before.finish_by or 0) else self
        night_ends = before.finish_by or (before.start_at or 0) + _NIGHT_S
        return before if now < night_ends or rows_digest == last.rows_digest else self


class LastRun(msgspec.Struct, frozen=True):
    """What a progress folder remembers of the latest run, so that its command can carry on."""

    schedule: Schedule = Schedule()
    rows_digest: str = ""
    # If it was told to reuse nothing: the id of the last answer from before it began.
    fresh_after: int | None = None
    is_finished: bool = True
