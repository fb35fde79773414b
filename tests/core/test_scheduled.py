"""Jobs with a `start_at`: out of sight until their time, and within limits of their own."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fairlane.api.own_topics.relays import MIN_WINDOW, Relays
from fairlane.broker.topics import Topics
from fairlane.core.dispatch.dispatcher import Dispatcher
from fairlane.core.folds.fold import expiry, fold, left_behind
from fairlane.core.folds.moves import move_event
from fairlane.core.partitions.layout import Layout
from fairlane.core.partitions.summaries import Elsewhere, summarise, taken_elsewhere
from fairlane.core.queue import JobQueue
from fairlane.core.scheduled import fit_timeout
from fairlane.schemas import wire
from fairlane.schemas.errors import Refusal
from fairlane.schemas.jobs import HORIZON_S, MAX_LIFE_S
from fairlane.schemas.lanes import Lane
from fairlane.schemas.policy import Policy, parse_policy

from ..builders import FINGERPRINT, queued

DAY = 86400.0
NOW = 1.9e9


class Processes:
    """An API replica and a worker with one slot, which hear the same events."""

    def __init__(self, **policy):
        self.policy, self.queue = parse_policy(policy), JobQueue()
        self.worker = Dispatcher("w", wire.Capacity("m", FINGERPRINT, 1, 10_000, 1000))
        self._names = map(str, itertools.count())

    def tell(self, job, event):
        self.queue.observe(job, event, self.policy)
        self.worker.observe(job, event)
        return job

    def apply(self, job, event, at):
        return self.tell(fold(job, event, at), event)

    def submit(self, tenant="a", priority=5, at=0.0, start_at=None):
        job = queued(next(self._names), priority, at, tenant=tenant, start_at=start_at)
        admission = self.queue.admission
        admit = admission.admit_scheduled if start_at else admission.admit
        self.place = admit(job.id, job.spec.lane, tenant, 10, self.policy, at)
        self.tell(job, job.spec)
        admission.release(job.id)
        return job

    def refusal(self, *given, **named):
        with pytest.raises(Refusal) as raised:
            self.submit(*given, **named)
        return raised.value.status, raised.value.reason

    def sweep(self, now):
        for job in self.queue.start_times.before(now, 10_000):
            self.apply(job, wire.Eligible(job.id), now)


def test_until_its_time_a_job_is_in_no_line_and_calls_for_no_worker():
    both = Processes()
    job, queue = both.submit(start_at=DAY), both.queue
    for now in (1.0, DAY - 1):
        both.sweep(now)
        assert (queue.depth(Lane.STANDARD), queue.position(job)) == (0, None)
        assert queue.demand.workers_needed(now, 0, (), ()) == 0
        assert both.worker.claim(now) == queue.overdue(now, 9) == []
        assert queue.deadlines.outstayed(now, 9) == []
    both.sweep(DAY + 1)
    assert (list(queue.arrivals[Lane.STANDARD]), queue.position(job)) == ([DAY], 1)
    assert queue.demand.workers_needed(DAY + 1, 0, (), ()) == 1
    assert [each.job for each in both.worker.claim(DAY + 1)] == [job]
    assert len(queue.start_times) == len(both.worker.start_times) == 0


def test_its_ttl_timeout_and_age_begin_at_its_time():
    both = Processes()
    job, earlier = both.submit(start_at=DAY), both.submit(at=DAY - 1)
    assert fold(job, expiry(job, waited_s=DAY), DAY - 1) is None
    both.sweep(DAY + 1)
    assert (job.start_by, job.finish_by) == (DAY + 1000, DAY + 5000)
    assert (both.queue.position(earlier), both.queue.position(job)) == (1, 2)
    assert both.queue.deadlines.outstayed(0, 9) == both.queue.deadlines.outstayed(1000, 9) == []
    assert len(both.queue.deadlines.outstayed(1002, 9)) == 2
    assert queued(at=50.0, start_at=10.0).start_by == 1050


def test_a_move_changes_its_lane_and_not_its_time():
    both = Processes(queue={"capacity": 1})
    job = both.tell(queued("job", 0, start_at=DAY, ttl_s=60, has_lanes_ttl=True), None)
    both.submit()
    assert both.queue.admission.admit_move(job, Lane.BATCH, both.policy, 1) is Lane.BATCH
    both.apply(job, move_event(job, 10, Lane.BATCH, both.policy, 1), 1)
    assert (both.queue.depth(Lane.BATCH), job.waits_since) == (0, DAY)
    assert job.start_by == DAY + both.policy.ttl_s(Lane.BATCH)


def test_a_job_that_is_cancelled_or_left_behind_frees_its_place():
    both = Processes(queue={"max_scheduled": 2})
    first, second = both.submit(start_at=DAY), both.submit(start_at=DAY)
    assert both.refusal(start_at=DAY) == (503, "max_scheduled")
    both.apply(first, wire.Cancelled(first.id, ""), 1)
    both.tell(left_behind(second), None)
    assert first.finished_at == 1
    for each in (both.queue.admission.scheduled, both.queue.start_times, both.worker.start_times):
        assert len(each) == 0


def test_a_thousand_that_come_due_together_displace_nobody():
    both = Processes(queue={"capacity": 10})
    ordinary = both.submit("b", priority=10)
    crowd = [both.submit(priority=10, start_at=100.0) for _ in range(1000)]
    both.sweep(101)
    assert both.queue.depth(Lane.BATCH) == 1001
    assert both.queue.position(both.submit("c", priority=10, at=101)) <= 3
    for _ in range(9):
        both.submit("b", priority=0, at=101)
    assert both.place.displaces not in (None, *crowd)
    assert fold(crowd[0], wire.Shed(crowd[0].id), 102) is None
    assert fold(ordinary, wire.Shed(ordinary.id), 102)


def test_a_tenant_is_held_to_its_limit_until_its_jobs_start():
    tenants = {"a": {}, "capped": {"max_queued": 1}, "b": {"max_queued": 1, "max_scheduled": 9}}
    both = Processes(queue={"max_scheduled": 6}, tenants=tenants)
    job, *_ = [both.submit(name, start_at=5.0) for name in ("a", "a", "a", "capped", "b", "b")]
    both.sweep(6)
    for tenant, status in (("a", 429), ("capped", 429), ("b", 503)):
        assert both.refusal(tenant, at=6, start_at=1.0) == (status, "max_scheduled")
    both.submit("capped")
    both.apply(job, wire.Started(job.id, 1, "peer"), 7)
    both.submit("a", start_at=DAY)


def test_a_place_is_held_while_its_job_is_written():
    both = Processes(queue={"max_scheduled": 1})
    both.queue.admission.admit_scheduled("unwritten", Lane.BATCH, "a", 10, both.policy, 0)
    assert both.refusal(start_at=DAY) == (503, "max_scheduled")
    both.queue.admission.release("unwritten")
    both.submit(start_at=DAY)


def test_their_prompts_are_limited_too():
    both = Processes(queue={"max_queued_tokens": 15})
    both.submit(start_at=DAY)
    assert both.refusal(start_at=DAY) == (503, "max_scheduled")


def test_one_tenants_long_prompts_leave_room_for_anothers():
    both = Processes(queue={"max_queued_tokens": 45}, tenants={"a": {}, "b": {}})
    summaries = {1: summarise(1, [queued(start_at=DAY)], both.policy, (), 9.0)}
    both.queue.admission.elsewhere = Elsewhere.of(summaries, [0], 2)
    job = both.submit(start_at=DAY)
    assert both.refusal(start_at=DAY) == (429, "max_scheduled")
    both.submit("b", start_at=DAY)
    both.apply(job, wire.Cancelled(job.id, ""), 1)
    both.submit(start_at=DAY)


def test_other_partitions_count_them_only_towards_their_limits():
    tenants = {"a": {"max_scheduled": 2}, "b": {"max_running": 1}}
    both = Processes(queue={"max_scheduled": 3}, tenants=tenants)
    jobs = [queued(start_at=DAY), queued(at=2.0, start_at=1.0), queued(tenant="b", start_at=DAY)]
    summaries = {1: summarise(1, jobs, both.policy, (), 9.0)}
    elsewhere = both.queue.admission.elsewhere = Elsewhere.of(summaries, [0], 2)
    assert (elsewhere.waiting, summaries[1].stalled, both.queue.admission.depth) == (1, 1, 0)
    assert taken_elsewhere(summaries, [0], {"b": 1}) == {}
    assert [both.refusal(name, start_at=DAY)[0] for name in "ab"] == [429, 503]


def test_a_topics_job_takes_a_place_in_its_window_only_from_its_time():
    views = {"m": SimpleNamespace(followed={0: None}, notices=tuple)}
    control, roster = SimpleNamespace(layout=Layout()), SimpleNamespace(workers=lambda model: {})
    relays = Relays(None, Topics(), views, Mock(), control, roster, Mock(), Mock(), Mock())
    job, rooms = queued(start_at=DAY, reply_to=wire.ReplyTo("results", None, ())), []
    for event in (job.spec, wire.Eligible(job.id), wire.Cancelled(job.id, "")):
        fold(job, event, DAY)
        relays.observe(job)
        rooms.append(relays._room("a"))
    assert rooms == [MIN_WINDOW, MIN_WINDOW - 1, MIN_WINDOW]


def test_no_job_that_is_accepted_can_outlive_its_records():
    kept_s = min(t.min_retention_s for t in Topics().needed_for(["m"]) if t.min_retention_s)
    spans, furthest = (None, 60.0, DAY, MAX_LIFE_S), {}
    for hours, ttl_s, timeout_s, keep_s in itertools.product(
        range(-24, 170, 12), spans, spans, (600, DAY, 3 * DAY)
    ):
        try:
            fitted_s = fit_timeout(NOW + hours * 3600, NOW, ttl_s, timeout_s, keep_s)
        except Refusal as refusal:
            assert refusal.param == "start_at"
            continue
        furthest[ttl_s, timeout_s, keep_s] = hours
        assert max(0, hours * 3600) + fitted_s + max(keep_s, DAY) + HORIZON_S <= kept_s
        assert (
            fitted_s == timeout_s if timeout_s else max(ttl_s or 0, DAY) <= fitted_s <= MAX_LIFE_S
        )
    assert furthest[None, None, Policy().queue.retention_s] == 96
    assert furthest[None, None, 3 * DAY] == furthest[None, MAX_LIFE_S, DAY] == 48
