"""When a run may start and should end, and what a repeated command makes of "02:00"."""

import msgspec
from msgspec.structs import replace

from ..schemas.jobs import MAX_LIFE_S
from .spec import SpecError

# A run is still "tonight's" until its deadline, and for at least this long after its start.
_NIGHT_S = 12 * 3600


class Schedule(msgspec.Struct, frozen=True):
    """Times are Unix seconds."""

    start_at: float | None = None
    finish_by: float | None = None
    # The times as the user gave them, if they depend on when that was, as "02:00" does.
    as_typed: str | None = None

    def check(self, now: float) -> None:
        """Refuses now what the service would, though perhaps only for a reduce's last round."""
        for name, at in (("start_at", self.start_at), ("finish_by", self.finish_by)):
            if at and at > now + MAX_LIFE_S:
                raise SpecError(name, f"must be within {MAX_LIFE_S / 3600:.0f} hours")
        if self.start_at and self.finish_by and self.finish_by <= self.start_at:
            raise SpecError("finish_by", "must be after --start-at")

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
        is_same_input, is_due = rows_digest == last.rows_digest, now < (before.finish_by or 0)
        is_same_night = is_due or now < (before.start_at or 0) + _NIGHT_S
        if last.is_finished:
            repeats = is_due or (last.has_failures and is_same_input and is_same_night)
        else:
            repeats = is_same_input or is_same_night
        return before if repeats else self


class LastRun(msgspec.Struct, frozen=True):
    """What a progress folder remembers of the latest run, so that its command can carry on."""

    schedule: Schedule = Schedule()
    rows_digest: str = ""
    # If it was told to reuse nothing: the id of the last answer from before it began.
    fresh_after: int | None = None
    is_finished: bool = True
    has_failures: bool = False
