"""Points in time as people send and type them. Inside Fairlane, each is Unix seconds."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

# A smaller number was meant as a delay, and a larger one is in milliseconds or finer.
_EARLIEST_S, _LATEST_S = 1e9, 1e11
_FORMS = 'Unix seconds, or an ISO 8601 time such as "2030-01-31T02:00:00+01:00"'


def iso(unix_s: float) -> str:
    """A time in UTC, to the second, as messages show it."""
    return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _parse(text: str) -> float | datetime:
    text = text.strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    try:
        # Java and JavaScript put the zone's name after the offset, in brackets.
        return datetime.fromisoformat(re.sub(r"(?<=:\d\d)\[[^]]+]$", "", text).upper())
    except ValueError:
        raise ValueError(f"it must be {_FORMS}") from None


def unix_time(value: object) -> float:
    """The Unix seconds of a time in a request. Raises ValueError, with the reason."""
    if isinstance(value, str):
        value = _parse(value)
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise ValueError('it needs a time of day with a zone, such as "Z" or "+01:00"')
        value = value.timestamp()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"it must be {_FORMS}")
    if value >= _LATEST_S:
        raise ValueError("it is thousands of years away; Unix time is in seconds, not milliseconds")
    if not value >= _EARLIEST_S:
        raise ValueError("it is before 2002; a number is seconds since 1970, not a delay")
    return float(value)


def local_time(text: str, after: float) -> float:
    """The Unix seconds of a time typed on this machine, whose zone applies if it names none.

    "02:00" is the next such time after `after`. If daylight saving skips it, it is 03:00.
    """
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", text.strip()):
        clock = time.fromisoformat(re.sub(r"^(?=[0-9]:)", "0", text.strip()))
        today = date.fromtimestamp(after)
        for day in (today, today + timedelta(days=1)):
            first, second = (
                datetime.combine(day, clock.replace(fold=fold)).timestamp() for fold in (0, 1)
            )
            # An hour that daylight saving repeats has the time twice.
            if max(first, second) > after:
                return first if first > after else second
    parsed = _parse(text)
    return unix_time(parsed.timestamp() if isinstance(parsed, datetime) else parsed)


Timestamp = Annotated[
    float,
    BeforeValidator(unix_time),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "format": "date-time"}]}),
]
