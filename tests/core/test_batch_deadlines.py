"""Deadlines on a virtual clock."""

import math
import random
from statistics import median

import pytest

from fairlane.bench.simulated_batches import RowSize, SimulatedFeeder
from fairlane.core.batches.history import History
from fairlane.core.batches.outlook import Fleet, Outlook, Rates, Span
from fairlane.core.batches.plan import Pending, expected_ends, work_to_move
from fairlane.core.batches.planner import Conditions
from fairlane.core.folds.batch_fold import fold_batch
from fairlane.devkit.benchmarks.scheduling import deadlines
from fairlane.schemas import wire
from fairlane.schemas.batches import Phase
from fairlane.schemas.flows import Flow, ShareRules
from fairlane.schemas.lanes import Lane
from fairlane.schemas.policy import Policy

from ..simulations import world

OURS, RIVAL = Flow(Lane.STANDARD, "a"), Flow(Lane.STANDARD, "b")


def rows(count):
    rng = random.Random(count)
    return [RowSize(rng.randint(20, 180), rng.randint(1, 7)) for _ in range(count)]


def site(rival_jobs=0, **settings):
    """A worker that does about four rows a second."""
    policy = {"tenants": {"a": settings, "b": {}}}
    run = world(policy=policy, step_s=0.15, token_s=0.001, max_step_tokens=512)
    feeder = SimulatedFeeder(run)
    for size in rows(rival_jobs):
        run.submit(RIVAL, *size)
    run.run(5)
    return run, feeder


def test_only_what_a_cautious_rate_leaves_over_is_moved():
    def moved(work, rates):
        batch = Pending("x", work, 0, 1002, 1002)
        return work_to_move([batch], [Span(math.inf, rates)], 0)[0]

    assert moved(750, Rates(1, 1.2)) == moved(2300, Rates(1, 4)) == 0
    assert moved(2500, Rates(1, 4)) == pytest.approx(100)
    # Alone on the workers, it has nothing to gain.
    assert moved(9000, Rates(4, 4)) == 0


def test_a_forecast_counts_earlier_deadlines_and_the_wait_to_start():
    batches = [Pending("x", 90, 0, 0, 500), Pending("y", 100, 0, 0, 500)]
    batches.append(Pending("z", 50, 0, 1000, None))
    assert expected_ends(batches, [Span(math.inf, Rates(1, 1))], 0) == pytest.approx(
        [100, 190, 1050]
    )
    assert expected_ends(batches, [Span(math.inf, Rates(0, 0))], 0) == [math.inf] * 3


def test_later_hours_are_expected_to_be_as_they_were_yesterday():
    history, rules = History(day_s=480), ShareRules()
    for now in range(1, 720):
        is_day = now % 480 >= 240 or now > 600
        history.fresh.work[RIVAL] += 10 * is_day
        history.tick(now, 1, [RIVAL] * is_day)
    spans = Outlook(history).spans("a", Policy(), rules, Fleet(1, 10), 719, 1100)
    rates = [next(each.rates for each in spans if each.until > at) for at in (720, 900, 1000)]
    assert rates == [pytest.approx(each, rel=0.01) for each in ((2, 6), (2, 6), (10, 10))]


def test_a_batch_that_is_behind_meets_a_deadline_that_was_set_late():
    run, feeder = site(rival_jobs=400)
    batch = feeder.add("a", rows(110))
    run.run(10)
    feeder.reschedule(batch, finish_by := run.now + 60)
    assert feeder.forecast(batch) <= finish_by
    run.run(60)
    assert batch.completed == 110 and 30 < feeder.moved[batch.id] < 80
    assert batch.finished_at > finish_by - 10
    # Rows are reported in their first lane. The rival is due two fifths, if they are flat out.
    assert run.results[RIVAL].work > run.results[Flow(Lane.BATCH, "a")].work * 2 / 3


def test_a_batch_that_is_on_course_stays_in_its_lane():
    run, feeder = site(rival_jobs=200)
    batch = feeder.add("a", rows(20), run.now + 200)
    run.run(5)
    expected = feeder.forecast(batch)
    run.run(35)
    assert (batch.completed, feeder.moved[batch.id]) == (20, 0)
    assert batch.finished_at == pytest.approx(expected, abs=10)


def test_a_batch_is_not_called_late_on_a_guess_at_its_answers_length():
    run, feeder = site(rival_jobs=80)
    batch = feeder.add("a", [RowSize(10, 2000)] * 10, run.now + 60)
    assert feeder.forecast(batch) is None
    feeder.reschedule(batch, run.now + 1)
    assert feeder.forecast(batch) > run.now + 60


@pytest.mark.parametrize(("settings", "most"), [({"max_lane": "batch"}, 0), ({"max_queued": 2}, 2)])
def test_no_more_rows_wait_in_the_standard_lane_than_jobs_could(settings, most):
    run, feeder = site(rival_jobs=80, **settings)
    batch, depths = feeder.add("a", rows(40), run.now + 5), [0]
    run.listeners.append(
        lambda *_: depths.append(sum(job.spec.flow == OURS for job in run.backlog))
    )
    assert feeder.forecast(batch) > batch.spec.finish_by
    run.run(35)
    assert (max(depths), batch.completed) == (most, 40)


def test_rows_go_back_while_the_standard_lane_is_paused_and_never_round_a_pause():
    run, feeder = site(rival_jobs=80)
    feeder.add("a", rows(80), run.now + 1)
    run.run(2.1)
    for lane in (Lane.STANDARD, Lane.BATCH):
        feeder.planner.tick(run.now, Conditions(run.scenario.policy, {lane}, 1, 8))
        assert {move.event.lane for move in feeder.moves()} == {Lane.BATCH}


def test_the_earliest_deadline_goes_first_and_the_others_still_advance():
    run, feeder = site()
    plain, later = feeder.add("a", rows(200)), feeder.add("a", rows(200), run.now + 2000)
    run.run(2)
    first, before = feeder.add("a", rows(100), run.now + 1000), plain.completed + later.completed
    while not first.ended:
        run.run(1)
    assert min(plain.completed, later.completed) >= 4 and not feeder.moved.total()
    assert plain.completed + later.completed - before < 30


def test_a_late_or_repeated_deadline_or_forecast_changes_nothing():
    spec = wire.BatchCreated("b", "a", wire.Route.CHAT, "f", "1h", 3600, 60, 0, start_at=50)
    batch = fold_batch(fold_batch(None, spec, 0), wire.BatchValidated("b", "rows", 1), 0)
    assert [batch.takes_row(0, at) for at in (49.9, 50, 3650, 3651)] == [False, True, True, False]
    events = [wire.BatchRescheduled("b", 2, 200, 150), wire.BatchRescheduled("b", 1, 100)]
    for event in (*events, wire.BatchForecast("b", "b", 1, 999)):
        fold_batch(batch, event, 1)
    assert (batch.spec.finish_by, batch.expected_end_at(1), batch.is_on_track(1)) == (
        200,
        150,
        True,
    )
    fold_batch(batch, wire.BatchForecast("b", "b", 2, 201), 2)
    assert (batch.phase, batch.is_on_track(2)) == (Phase.IN_PROGRESS, False)


@pytest.mark.slow
def test_on_a_seeded_day_a_deadline_is_met_with_few_rows_and_chat_stays_quick():
    """One case of `make bench PARTS=deadlines`."""
    (case,) = deadlines.cases(16, 0.2)
    assert case.undone and case.is_met and case.moved <= 1.5 * case.fewest
    plain, _, ours = (median(each.first_token_s) for each in case.outcomes.values())
    assert ours < 1.5 * plain
