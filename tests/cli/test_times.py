"""Times in requests and in flags."""

import time
from collections.abc import Iterator

import click
import pytest

from fairlane.cli.flags import Time
from fairlane.schemas.times import iso, local_time, unix_time


@pytest.fixture
def in_berlin() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def test_a_time_is_the_same_however_a_client_writes_it():
    for written in (
        1896051600,
        1896051600.0,
        "1896051600",
        "2030-01-31T01:00:00Z",
        "2030-01-31t01:00:00.000000000z",
        "2030-01-31 02:00+01:00",
        "2030-01-30T20:00:00-0500",
        "20300131T010000Z",
        "2030-01-31T02:00+01:00[Europe/Berlin]",
    ):
        assert unix_time(written) == 1896051600, written


def test_a_time_that_is_unclear_is_refused_with_the_reason():
    for written, reason in (
        ("2030-01-31T02:00:00", "zone"),
        ("2030-01-31", "zone"),
        (1896051600_000, "milliseconds"),
        (10**400, "milliseconds"),
        (3600, "not a delay"),
        (float("nan"), "not a delay"),
        ("02:00", "ISO 8601"),
        ("2030-02-30T02:00Z", "ISO 8601"),
        (True, "ISO 8601"),
        ([], "ISO 8601"),
    ):
        with pytest.raises(ValueError, match=reason):
            unix_time(written)


def test_a_clock_time_is_the_next_one_through_daylight_saving(in_berlin):
    for typed, now, expected in (
        ("02:00", "2030-01-31T00:59:59Z", "2030-01-31T01:00:00Z"),
        ("2:00", "2030-01-31T01:00:00Z", "2030-02-01T01:00:00Z"),
        ("08:00", "2030-03-30T12:00:00Z", "2030-03-31T06:00:00Z"),
        ("02:00", "2030-03-30T12:00:00Z", "2030-03-31T01:00:00Z"),
        ("02:30", "2030-10-26T12:00:00Z", "2030-10-27T00:30:00Z"),
        ("02:30", "2030-10-27T00:45:00Z", "2030-10-27T01:30:00Z"),
        ("2030-07-01 02:00", "2030-01-01T00:00:00Z", "2030-07-01T00:00:00Z"),
    ):
        assert iso(local_time(typed, unix_time(now))) == expected, (typed, now)


def test_a_flags_clock_time_can_count_from_another_flag(in_berlin):
    start = click.Option(["--start-at"], type=Time(), is_eager=True)
    finish = click.Option(["--finish-by"], type=Time(after="start_at"))
    command = click.Command("run", params=[start, finish])
    typed = ["--finish-by", "08:00", "--start-at", "2130-01-31 22:00"]
    assert iso(command.make_context("run", typed).params["finish_by"]) == "2130-02-01T07:00:00Z"
    with pytest.raises(click.BadParameter, match="hour must be"):
        command.make_context("run", ["--finish-by", "25:00"])
