"""Durations and sizes as people type them."""

import re

from pydantic import BeforeValidator, ByteSize, TypeAdapter, ValidationError

_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
_PART = rf"\s*([0-9]+(?:\.[0-9]+)?)\s*({'|'.join(_SECONDS)})"
_SIZE = TypeAdapter(ByteSize)


def seconds_in(text: str) -> float | None:
    """The seconds in a duration such as "90s" or "1h30m", or None if it is not one."""
    if not re.fullmatch(f"(?:{_PART})+", text.strip()):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def _seconds(value: object) -> object:
    if isinstance(value, str) and (value := seconds_in(value)) is None:
        raise ValueError('it must be a number of seconds, or a time such as "90s", "10m" or "2d"')
    return value


def _bytes(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        # pydantic would read "1,5GB" as one byte.
        if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?[A-Za-z]+", value.strip()):
            return int(_SIZE.validate_python(value))
    except ValidationError:
        pass
    raise ValueError('it must be a number of bytes, or a size such as "500MB" or "20GiB"')


Duration = BeforeValidator(_seconds)
Size = BeforeValidator(_bytes)
