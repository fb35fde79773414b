"""A run's start and deadline reach the service, and hold when the command is repeated."""

import time

import pytest

from fairlane.cli.run.status import clock_time, describe
from fairlane.client import FairlaneError
from fairlane.schemas.errors import FatalError
from fairlane.table_runner.schedule import LastRun, Schedule

HOUR = 3600
NIGHT = Schedule(2 * HOUR, 8 * HOUR, "02:00 08:00")


@pytest.mark.parametrize(
    ("hour", "rows", "ending", "keeps_its_times"),
    [
        (3, "same", "stopped", True),
        (3, "edited", "stopped", True),
        (18, "same", "stopped", True),
        (7, "edited", "done", True),
        (9, "same", "some failed", True),
        # These are the next night's run.
        (9, "same", "done", False),
        (18, "new", "stopped", False),
        (18, "same", "some failed", False),
    ],
)
def test_the_same_command_after_its_start_does_not_wait_a_day(hour, rows, ending, keeps_its_times):
    last = LastRun(NIGHT, "same", None, ending != "stopped", ending == "some failed")
    tomorrow = Schedule(26 * HOUR, 32 * HOUR, NIGHT.as_typed)
    assert tomorrow.continuing(last, rows, hour * HOUR) == (NIGHT if keeps_its_times else tomorrow)
    other = Schedule(27 * HOUR, 32 * HOUR, "03:00 08:00")
    assert other.continuing(last, rows, hour * HOUR) == other


def test_a_repeated_command_collects_the_batch_that_it_scheduled(desk):
    now = time.time()
    desk.interrupt("ab", 1, times=(now + HOUR, now + 5 * HOUR, "typed"))
    assert desk.run("ab", times=(now + 25 * HOUR, now + 5 * HOUR, "typed")) == ["b"]
    (batch,) = desk.service.batches.values()
    assert (batch["start_at"], batch["finish_by"]) == (now + HOUR, now + 5 * HOUR)


def test_another_deadline_moves_the_batch_and_another_start_replaces_it(desk):
    now = time.time()
    desk.interrupt("ab", 0, times=(now + HOUR, now + 5 * HOUR))
    desk.interrupt("ab", 0, times=(now + HOUR, now + 4 * HOUR))
    assert [each["finish_by"] for each in desk.service.batches.values()] == [now + 4 * HOUR]
    desk.interrupt("ab", 0)
    first, second = desk.service.batches.values()
    assert (first["status"], second.get("start_at")) == ("cancelled", None)


def test_only_a_scheduled_run_sits_out_an_outage(desk):
    def go_down():
        raise FairlaneError("unreachable", "It is down.")

    desk.service.before["GET /v1/batches/batch1"] = go_down
    with pytest.raises(FairlaneError):
        desk.run("a")
    desk.service.before["GET /v1/batches/batch3"] = go_down
    desk.run("b", times=(None, time.time() + HOUR))
    assert (desk.answers(), desk.service.before) == (["B"], {})


def test_the_rows_and_each_round_leave_time_for_what_follows(desk):
    start = time.time() + HOUR
    desk.service.context = 100
    desk.run(map(str, range(60)), times=(start, start + 4 * HOUR), reduce="Sum: {answers}")
    due = [each["finish_by"] for each in desk.service.batches.values()]
    assert (due[0], due[-1]) == (start + 3 * HOUR, start + 4 * HOUR)
    assert len(due) > 2 and max(due[:-1]) < due[-1]


def test_progress_says_when_it_starts_and_ends_and_whether_that_is_in_time(desk):
    start, seen = time.time() + HOUR, []
    desk.service.is_paused = True

    def show(status):
        seen.append(status)
        for batch in desk.service.open_batches:
            batch |= {"on_track": len(seen) == 1, "expected_end_at": start + HOUR}
        desk.service.is_paused = len(seen) < 3

    desk.run("ab", show=show, times=(start, start + 2 * HOUR))
    waiting = f"0 of 2 rows, waiting to start at {clock_time(start)}"
    ending = f"{waiting}, should end at {clock_time(start + HOUR)}"
    assert [describe(each, 0) for each in seen[:3]] == [
        waiting,
        f"{ending}, on track",
        f"{ending}, behind its deadline",
    ]


@pytest.mark.parametrize(
    ("hours", "complaint"), [((2, 1), "after --start-at"), ((1, 80), "72 hours")]
)
def test_times_that_cannot_hold_are_refused_before_any_work(desk, hours, complaint):
    with pytest.raises(FatalError, match=complaint):
        desk.run("a", times=[time.time() + each * HOUR for each in hours], reduce="{answers}")
    assert desk.service.batches == {}
