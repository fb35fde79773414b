"""The promises of scheduling, on the real policy code under a virtual clock."""

import random
from collections import Counter

import pytest

from fairlane.bench.scenario import Traffic
from fairlane.core.folds.fold import fold
from fairlane.schemas import wire
from fairlane.schemas.flows import DEFAULT_WEIGHTS, Flow
from fairlane.schemas.lanes import Lane

from ..builders import progress_of, queued
from ..marks import mostly_slow
from ..simulations import world

CHAT, STANDARD, BATCH = (Flow(lane, "a") for lane in Lane)


def keep_backlogged(simulation, shapes, seconds, rng):
    """Yields each flow's work so far, every 5 s. `shapes` gives a flow's prompt lengths."""
    for _ in range(seconds // 5):
        waiting = Counter(job.spec.flow for job in simulation.backlog)
        for flow, prompts in shapes.items():
            for _ in range(150 * len(simulation.workers) - waiting[flow]):
                simulation.submit(flow, rng.choice(prompts), rng.randint(8, 60))
        simulation.run(5)
        yield {flow: simulation.results[flow].work for flow in shapes}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "workers", "slots"), [(0, 1, 1), (1, 1, 8), (2, 1, 64), (3, 3, 16)]
)
def test_the_gap_between_backlogged_lanes_stays_bounded(seed, workers, slots):
    rng = random.Random(seed)
    shapes = dict(zip((CHAT, STANDARD, BATCH), rng.sample([[8], [8, 400], [400]], 3), strict=True))
    simulation = world(workers=workers, slots=slots, step_s=0.03)
    for work in keep_backlogged(simulation, shapes, 300 // workers, rng):
        served = [work[flow] / DEFAULT_WEIGHTS[flow.lane] for flow in shapes]
        # Two of the largest jobs for each worker, however long the run.
        assert max(served) - min(served) <= 2 * 520 * workers
    if slots > 1:
        for flow in shapes:
            share = work[flow] / sum(work.values())
            assert share == pytest.approx(DEFAULT_WEIGHTS[flow.lane] / 21, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_gap_between_backlogged_tenants_stays_bounded(seed):
    rng, weights = random.Random(seed), {"a": 1, "b": 3, "c": 1}
    tenants = {name: {"weight": weight} for name, weight in weights.items()}
    shapes = {Flow(Lane.STANDARD, t): p for t, p in zip("abc", ([8], [8, 400], [400]), strict=True)}
    for work in keep_backlogged(world(policy={"tenants": tenants}), shapes, 400, rng):
        served = [work[flow] / weights[flow.tenant] for flow in shapes]
        assert max(served) - min(served) <= 3 * 520
    assert min(served) > 20_000


@pytest.mark.slow
def test_idleness_banks_no_credit_and_unused_share_goes_to_the_others():
    simulation, rng = world(), random.Random(0)
    *_, alone = keep_backlogged(simulation, {BATCH: [100]}, 200, rng)
    assert simulation.busy_s > 0.98 * 200
    *_, both = keep_backlogged(simulation, {BATCH: [100], STANDARD: [100]}, 60, rng)
    assert both[STANDARD] / (both[BATCH] - alone[BATCH]) == pytest.approx(4, rel=0.2)


def random_traffic(rng):
    return [
        Traffic(lane, rng.uniform(0.2, 4), rng.randint(4, 200), rng.randint(2, 40), tenant)
        for lane in Lane
        for tenant in "ab"
    ]


@pytest.mark.parametrize("discipline", ["wfq", "priority", "fcfs"])
@pytest.mark.parametrize("seed", mostly_slow(range(5)))
def test_no_worker_idles_while_work_waits_and_every_job_starts_or_expires(discipline, seed):
    rng = random.Random(seed)
    policy = {
        "queue": {"policy": discipline, "capacity": rng.choice([20, 1000])},
        "lanes": {lane.value: {"ttl_s": rng.choice([3, 30, 3000])} for lane in Lane},
    }
    sizes = (rng.randint(1, 6), rng.choice([1, 4, 16]))
    simulation = world(
        random_traffic(rng), *sizes, policy, 20, seed, kv_tokens=rng.choice([512, 8192])
    )
    idle_since = dict.fromkeys(simulation.workers, 0.0)
    while simulation.now < 20 or simulation.live:
        simulation.run(0.05)
        assert simulation.now < 1000
        oldest = min((job.created_at for job in simulation.backlog), default=simulation.now)
        for worker in simulation.workers:
            if worker.scheduler.sequences or not simulation.backlog:
                idle_since[worker] = simulation.now
            # The preferred worker's grace, and one tick.
            assert simulation.now - max(idle_since[worker], oldest) < 0.5
    simulation.run(1)
    for result in simulation.results.values():
        ended = sum(result.jobs[status] for status in ("completed", "expired", "failed"))
        assert ended == result.jobs["accepted"]


@pytest.mark.slow
def test_a_second_tenant_goes_ahead_of_a_flood():
    simulation = world()
    for _ in range(5000):
        simulation.submit(STANDARD, 128, 64)
    simulation.run(30)
    flood = list(simulation.backlog)
    job_id = simulation.submit(Flow(Lane.STANDARD, "b"), 128, 64)
    simulation.run(0.004)
    job = simulation.live[job_id]
    assert simulation.backlog.position(job) <= 2
    simulation.run(0.01)
    assert job.started_at and not any(each.started_at for each in flood)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("discipline", "slowest_s"), [("wfq", 0.3), ("priority", 0.3), ("fcfs", None)]
)
def test_chat_under_a_backlog(discipline, slowest_s):
    traffic = [Traffic(Lane.INTERACTIVE, 0.1, 64, 32, "a"), Traffic(Lane.BATCH, 6, 128, 64, "a")]
    simulation = world(traffic, slots=64, policy={"queue": {"policy": discipline}}, duration_s=200)
    simulation.run(200)
    waits = simulation.results[CHAT].first_token_s
    assert max(waits) < slowest_s if slowest_s else max(waits) > 30


def test_a_burst_is_split_evenly_with_few_races():
    simulation = world(workers=8, slots=64)
    for _ in range(80):
        simulation.submit(STANDARD, 128, 64)
    simulation.run(0.1)
    assert [len(worker.scheduler.sequences) for worker in simulation.workers] == [10] * 8
    assert simulation.claims_lost == 0


@pytest.mark.slow
def test_a_quick_fleet_seldom_races_for_a_backlog_and_keeps_it_roughly_in_order():
    simulation = world(workers=8, slots=4)
    jobs = [simulation.submit(STANDARD, 4, 2 + n % 7) for n in range(4000)]
    simulation.run(0.01)
    jobs = [simulation.live[job_id] for job_id in jobs]
    simulation.run(30)
    assert not simulation.live and simulation.claims_lost < 0.05 * simulation.claims
    starts = [job.started_at for job in jobs]
    assert max(start - min(starts[n:]) for n, start in enumerate(starts)) < 2


@pytest.mark.slow
def test_under_strict_priority_aging_takes_only_its_budget():
    policy = {"queue": {"policy": "priority", "aging_s": 1, "aging_share": 0.1}}
    simulation, rng = world(policy=policy), random.Random(0)
    *_, work = keep_backlogged(simulation, {BATCH: [100], CHAT: [100]}, 300, rng)
    assert 0.05 < work[BATCH] / sum(work.values()) <= 0.11

    policy["queue"]["aging_share"] = 0
    *_, work = keep_backlogged(world(policy=policy), {CHAT: [100], BATCH: [100]}, 100, rng)
    assert work[BATCH] == 0


@pytest.mark.slow
def test_a_minimum_token_rate_holds_against_a_heavier_lane():
    policy = {"tenants": {"small": {"min_tokens_per_s": 150}}}
    simulation, small = world(policy=policy), Flow(Lane.BATCH, "small")
    *_, work = keep_backlogged(simulation, {CHAT: [100], small: [100]}, 200, random.Random(0))
    # A job of 100 tokens in and 34 out is 168 units of work.
    assert work[small] * 134 / 168 / 200 == pytest.approx(150, rel=0.1)


def test_weights_follow_an_override_by_load():
    policy = {"overrides": [{"min_load": 0.01, "weights": {"batch": 4}}]}
    *_, work = keep_backlogged(
        world(policy=policy), {STANDARD: [50], BATCH: [50]}, 100, random.Random(0)
    )
    assert work[BATCH] / work[STANDARD] == pytest.approx(1, rel=0.1)


def test_a_displaced_job_moves_to_a_worker_with_room():
    simulation = world(workers=2, slots=1, policy={"queue": {"policy": "priority"}})
    long_id = simulation.submit(BATCH, 10, 2000)
    simulation.submit(CHAT, 10, 100)
    simulation.run(0.5)
    simulation.submit(CHAT, 10, 2000)
    simulation.run(6)
    assert simulation.live[long_id].attempt == 2
    assert [len(worker.scheduler.sequences) for worker in simulation.workers] == [1, 1]


def test_a_paused_lane_banks_no_credit():
    simulation, rng = world(), random.Random(0)
    dispatcher, shapes = simulation.workers[0].dispatcher, {BATCH: [100], STANDARD: [100]}
    dispatcher.paused = frozenset([Lane.STANDARD])
    *_, paused = keep_backlogged(simulation, shapes, 100, rng)
    dispatcher.paused = frozenset()
    *_, both = keep_backlogged(simulation, shapes, 60, rng)
    assert paused[STANDARD] == 0
    assert both[STANDARD] / (both[BATCH] - paused[BATCH]) == pytest.approx(4, rel=0.2)


def test_cached_tokens_cost_no_share_on_any_worker():
    dispatcher, job = world().workers[0].dispatcher, queued(prompt_lengths=(100,))
    started = wire.Started("job", 1, "peer")
    dispatcher.observe(fold(job, started, 1.0), started)
    output = wire.Output("job", 1, "peer", 0, 0, [5], "", cached_tokens=96)
    dispatcher.on_output(progress_of(job, output))
    assert dispatcher.ledger.flow_lead == {STANDARD: 4 + 2}
