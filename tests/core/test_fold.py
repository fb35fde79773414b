import random

import msgspec
import pytest

from fairlane.core.folds.fold import expiry, fold
from fairlane.schemas import wire
from fairlane.schemas.jobs import HORIZON_S, Delta, JobState, Status
from fairlane.schemas.lanes import lane_of

from ..builders import accepted, queued

DECODER = msgspec.msgpack.Decoder(JobState | None)


def copy_of(job):
    """A deep copy, made as a view saves and loads a job. `copy.deepcopy` is far slower."""
    return DECODER.decode(msgspec.msgpack.encode(job))


def running(**changes):
    job = queued(**changes)
    return fold(job, wire.Started("job", 1, "w"), 1)


def output(position, text="x", attempt=1, worker="w", finish=None):
    return wire.Output("job", attempt, worker, 0, position, [7], text, finish)


def moved(number, priority, ttl_s=1000.0):
    return wire.Moved("job", number, lane_of(priority), priority, ttl_s)


def test_a_job_runs_to_its_end():
    job = running()
    fold(job, output(0, "Hel"), 2)
    fold(job, output(1, "lo", finish="stop"), 3)
    fold(job, wire.Completed("job", 1, "w", [2]), 4)
    assert (job.status, job.texts(), job.started_at, job.finished_at) == (
        "completed",
        ["Hello"],
        1,
        4,
    )


@pytest.mark.parametrize(
    ("event", "at"),
    [
        (accepted(), 2),
        (wire.Started("job", 1, "rival"), 2),
        (wire.Started("job", 3, "rival"), 2),
        (output(1), 2),
        (output(0, worker="rival"), 2),
        (output(0, attempt=2), 2),
        (wire.Output("job", 1, "w", 1, 0, [7], "x"), 2),
        (wire.Output("job", 1, "w", -1, 0, [7], "x"), 2),
        (wire.Output("job", 1, "w", 0, 0, [], "x"), 2),
        (wire.Completed("job", 1, "w", [0]), 2),
        (wire.Failed("job", 1, "rival", "code", "message"), 2),
        (wire.Released("job", 1, "rival"), 2),
        (wire.TtlExpired("job"), 2000),
        (wire.TimedOut("job"), 5000),
        (wire.Shed("job"), 2),
        (moved(0, 0), 2),
        (moved(2, 0), 2),
        (moved(1, 0), 5001),
    ],
)
def test_an_invalid_event_changes_nothing(event, at):
    job = running()
    assert fold(job, event, at) is None
    assert job == running()


def test_the_ttl_bounds_only_the_first_start():
    assert fold(queued(), wire.Started("job", 1, "w"), 1001) is None
    assert fold(queued(), wire.TtlExpired("job"), 1000) is None
    assert fold(queued(), wire.TtlExpired("job"), 1001).error.code == "ttl_expired"
    assert fold(running(), wire.Started("job", 2, "heir"), 1001).owner == "heir"


def test_a_move_can_put_off_a_deadline_but_not_undo_one():
    assert fold(queued(), moved(1, 10, 3000.0), 1001) is None
    job = fold(queued(), moved(1, 10, 3000.0), 999)
    assert fold(job, wire.TtlExpired("job"), 1001) is None
    assert fold(job, wire.Started("job", 1, "w"), 2999).owner == "w"


def test_a_job_that_moved_up_after_it_was_picked_is_not_shed():
    assert fold(fold(queued(), moved(1, 0), 1), wire.Shed("job"), 2) is None
    assert fold(fold(queued(), moved(1, 10), 1), wire.Shed("job"), 2).error.code == "shed"


def test_the_nearer_deadline_names_the_expiry():
    assert expiry(queued()) == wire.TtlExpired("job")
    assert expiry(queued(timeout_s=5)) == expiry(running()) == wire.TimedOut("job")


def test_a_late_duplicate_cannot_revive_a_job_but_a_fresh_one_may_reuse_the_id():
    job = fold(queued(keep_s=0), wire.Cancelled("job", ""), 1)
    assert fold(job, accepted(), HORIZON_S) is None
    assert fold(job, accepted(), HORIZON_S + 2) is None
    assert fold(None, accepted(), HORIZON_S + 2) is None
    assert fold(job, accepted(at=HORIZON_S + 2), HORIZON_S + 2).status == "queued"


def crash(job, with_output=False):
    author = ("job", job.attempt + 1, "w")
    fold(job, wire.Started(*author), 1)
    if with_output:
        fold(job, wire.Output(*author, 0, job.positions[0], [7], "a"), 1)
    fold(job, wire.Released(*author, crashed=True), 1)
    return job.status, job.is_suspect


def test_only_three_crashes_with_no_output_between_them_make_a_dead_letter():
    job = fold(None, accepted(), 0)
    assert [crash(job), crash(job)] == [("queued", False), ("queued", True)]
    assert [crash(job, with_output=True) for _ in range(5)] == [("queued", False)] * 5
    assert [crash(job)[0], crash(job)[0], job.error.code] == ["queued", "failed", "dead_letter"]


ANSWER = "abcdef"


def history(rng):
    """Workers act on stale views, and their writes are delayed, reordered, repeated or lost."""
    limits = {"ttl_s": rng.choice([2, 20]), "timeout_s": rng.choice([9, 90])}
    in_flight = [accepted(**limits, start_at=rng.choice([None, None, 0.1, 15.0]))]
    job, views, at = None, {}, 0.0
    for _ in range(250):
        # Now and then the clock steps back.
        at += rng.random() - 3 * (rng.random() < 0.02)
        if job and job.spec.start_at and rng.random() < 0.2:
            in_flight.append(wire.Eligible("job"))
        if job and rng.random() < 0.6:
            worker = rng.choice("uvw")
            if worker not in views or rng.random() < 0.7:
                views[worker] = copy_of(job)
            in_flight += actions(rng, worker, views[worker])
        if views and rng.random() < 0.1:
            seen = rng.choice(list(views.values()))
            ttl_s = seen.spec.ttl_s + rng.choice([0, 5])
            in_flight.append(moved(seen.times_moved + 1, rng.choice([0, 3, 5, 10]), ttl_s))
        if rng.random() < 0.04:
            others = [wire.TtlExpired("job"), wire.TimedOut("job"), accepted()]
            in_flight.append(rng.choice([*others * 3, wire.Cancelled("job", ""), wire.Shed("job")]))
        while in_flight and rng.random() < 0.6:
            event = rng.choice(in_flight)
            if rng.random() < 0.85:
                in_flight.remove(event)
            if job is None or rng.random() < 0.9:
                yield event, at
                job = fold(job, event, at) or job


def actions(rng, worker, view):
    author = ("job", view.attempt, worker)
    if view.owner != worker:
        return [wire.Started("job", view.attempt + 1, worker)] * (
            not view.owner or rng.random() < 0.1
        )
    if rng.random() < 0.1:
        released = wire.Released(*author, crashed=view.attempt % 2 == 0)
        return [rng.choice([released] * 4 + [wire.Failed(*author, "code", "")])]
    start = view.positions[0]
    end = min(len(ANSWER), start + rng.randint(1, 3))
    finish = "length" if end == len(ANSWER) else None
    piece = wire.Output(*author, 0, start, list(range(start, end)), ANSWER[start:end], finish)
    return [piece, wire.Completed(*author, [end])]


def test_any_interleaving_gives_one_outcome_and_one_unbroken_text():
    outcomes, moved_while, scheduled_outcomes = set(), set(), set()
    for seed in range(250):
        job, ending, journal, latest = None, None, [], 0.0
        for event, at in history(random.Random(seed)):
            (decoded,), _ = wire.decode_events(wire.encode_events([event]))
            before, latest = copy_of(job), max(latest, at)
            changed = fold(job, decoded, at)
            if changed is None:
                assert job == before, seed
                continue
            assert ending is None, seed
            job = changed
            assert fold(copy_of(job), event, at) is None, seed
            if isinstance(event, wire.Moved):
                moved_while.add(job.status)
                assert (job.spec.lane, job.spec.priority) == (event.lane, event.priority), seed
                for kept in ("status", "owner", "attempt", "choices", "journal", "finish_by"):
                    assert getattr(job, kept) == getattr(before, kept), seed
            if start_at := job.spec.start_at:
                assert latest >= start_at or job.is_scheduled or job.status == "cancelled", seed
                assert (job.started_at or start_at) >= start_at, seed
            assert job.spec.ticket_lane == "standard", seed
            assert job.journal[: len(journal)] == journal, seed
            journal = list(job.journal)
            assert ANSWER.startswith(job.texts()[0]), seed
            assert sum(e.tokens for e in journal if isinstance(e, Delta)) == job.positions[0], seed
            ending = job.status if job.ended else None
        if ending is Status.COMPLETED:
            assert job.texts() == [ANSWER], seed
        if job and job.error and job.error.code in ("ttl_expired", "shed"):
            assert job.attempt == 0, seed
        (scheduled_outcomes if job and job.spec.start_at == 15 else outcomes).add(ending)
    assert outcomes & scheduled_outcomes >= {"completed", "failed", "cancelled", "expired"}
    assert moved_while == {"queued", "running"}


def test_only_an_ended_job_is_deleted_and_it_keeps_its_outcome():
    job = queued(keep_s=86400.0)
    assert fold(job, wire.Deleted("job"), 1) is None
    fold(job, wire.Cancelled("job", "Why."), 2)
    assert fold(job, wire.Deleted("job"), 3) is job
    assert fold(job, wire.Deleted("job"), 4) is None
    assert (job.status, job.forget_at) == ("cancelled", 603)


def test_a_deleted_row_stays_for_its_batch_to_collect():
    for row, forget_at in ((None, 602), (wire.Row("batch", 0, "name", 0.0), 1001)):
        job = fold(queued(row=row), wire.Cancelled("job", "Deleted."), 1.0)
        assert fold(job, wire.Deleted("job"), 2.0).forget_at == forget_at
