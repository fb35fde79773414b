"""Encodes and decodes records. An error says what is wrong, and never quotes a value."""

import re
from contextlib import suppress
from typing import TypeVar

import msgspec

from . import job_events as jobs
from .base import NEWEST_VERSION, VERSION, Wire
from .batch_events import BatchEvent
from .control import Format

Event = (
    jobs.Accepted
    | jobs.Eligible
    | jobs.Started
    | jobs.Output
    | jobs.Released
    | jobs.Completed
    | jobs.Failed
    | jobs.Cancelled
    | jobs.Moved
    | jobs.TtlExpired
    | jobs.TimedOut
    | jobs.Shed
    | jobs.Deleted
    | jobs.Notified
    | jobs.Resized
    | BatchEvent
    | jobs.Unreadable
)


class Undecodable(Exception):
    """The message names the field at fault and never holds its value."""


class _Versioned(Wire, frozen=True):
    v: int


class _Named(Wire, frozen=True):
    id: str


class _EventBatch(Wire, frozen=True):
    v: int
    events: list[msgspec.Raw]


_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_TOO_NEW = "field `v` is newer than this release reads"
_Record = TypeVar("_Record")
encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event).decode


def decode(data: bytes, kind: type[_Record]) -> _Record:
    try:
        if kind is not Format and msgspec.json.decode(data, type=_Versioned).v > NEWEST_VERSION:
            raise Undecodable(_TOO_NEW)
        return msgspec.json.decode(data, type=kind)
    except _DECODE_ERRORS as error:
        raise _undecodable(error) from None


def encode_events(events: list[Event]) -> bytes:
    """One record of version 1."""
    return encode({"v": VERSION, "events": events})


def decode_events(data: bytes) -> tuple[list[Event], list[Undecodable]]:
    """The events, and why any cannot be read. One bad event spoils no job but its own."""
    try:
        batch = msgspec.json.decode(data, type=_EventBatch)
    except _DECODE_ERRORS as error:
        return [], [_undecodable(error)]
    events: list[Event] = []
    problems: list[Undecodable] = []
    for raw in batch.events:
        try:
            if batch.v <= VERSION:
                events.append(_decode_event(raw))
                continue
            problems.append(Undecodable(_TOO_NEW))
        except _DECODE_ERRORS as error:
            problems.append(_undecodable(error))
        with suppress(*_DECODE_ERRORS):
            events.append(
                jobs.Unreadable(msgspec.json.decode(raw, type=_Named).id, str(problems[-1]))
            )
    return events, problems


def _undecodable(error: Exception) -> Undecodable:
    if not isinstance(error, msgspec.ValidationError):
        return Undecodable("it is not valid JSON")
    # msgspec's own message may quote the value, which could be part of a prompt.
    if missing := re.match(r"Object missing required field (`\w+`)", str(error)):
        return Undecodable(f"field {missing[1]} is missing")
    place = re.search(r" - at `\$\.([^`]+)`$", str(error))
    return Undecodable(f"field `{place[1]}` is not understood" if place else "its shape is wrong")
