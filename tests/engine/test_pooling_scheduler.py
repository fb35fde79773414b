"""Which inputs a step of an embedder computes, on a model that only notes what it is given."""

from collections import Counter

import pytest

from fairlane.engine.interface import Limits, PoolingRequest, SequenceId
from fairlane.engine.pooling.core import PoolingCore
from fairlane.schemas.flows import Flow, Standing
from fairlane.schemas.lanes import lane_of


class Model:
    vocabulary, token_types = 100, None

    def __init__(self):
        self.log, self.fits, self.midway = [], 10**6, []

    def run(self, parts, gate):
        if sum(part.tokens for part in parts) > self.fits:
            raise MemoryError
        if self.midway:
            self.midway.pop()()
        gate()
        self.log.append([part.job.request.id.job for part in parts])
        return [bytes(ids[0] for ids in part.inputs) for part in parts]


@pytest.fixture
def core():
    core = PoolingCore(Limits(64, 100, 50, 10**6, ""), Model())
    core.reports = []

    def give_way():
        core.interrupt.value = 0
        core.reports.append(core.step())

    core.give_way = give_way
    return core


def add(core, name, inputs, priority=10, tenant="a"):
    standing = Standing(Flow(lane_of(priority), tenant), priority)
    core.scheduler.add(PoolingRequest(SequenceId(name, 1, 0), inputs, standing, 0.0))


def finish(core):
    while core.scheduler.sequences:
        core.reports.append(core.step())
    return list(filter(None, core.reports))


def rows_of(reports, name):
    return list(b"".join(e.data for r in reports for e in r.pooled if e.id.job == name))


def test_backlogged_lanes_and_tenants_get_their_shares(core):
    flows = {"chat": (0, "a"), "job": (5, "a"), "bulk": (10, "a"), "other": (10, "b")}
    for name, (priority, tenant) in flows.items():
        add(core, name, [[1] * 10] * 5000, priority, tenant)
    done = Counter()
    for _ in range(420):
        done.update({each.id.job: each.rows for each in core.step().pooled})
    shares = [done[name] / done.total() for name in flows]
    assert shares == pytest.approx([16 / 21, 4 / 21, 0.5 / 21, 0.5 / 21], abs=0.015)


def test_a_query_runs_inside_a_paused_step_which_loses_nothing(core):
    def arrive():
        add(core, "query", [[7] * 5], priority=0)
        core.interrupt.value = 1

    add(core, "bulk", [[n] * 10 for n in range(25)])
    core.model.midway.append(arrive)
    reports = finish(core)
    assert core.model.log == [["query"], ["bulk"], ["bulk"], ["bulk"]]
    assert (rows_of(reports, "query"), rows_of(reports, "bulk")) == ([7], list(range(25)))


def test_a_step_whose_jobs_are_cancelled_is_abandoned(core):
    def cancel():
        core.scheduler.abort(SequenceId("bulk", 1, 0))
        core.interrupt.value = 1

    add(core, "bulk", [[1] * 10] * 25)
    core.model.midway.append(cancel)
    assert (rows_of(finish(core), "bulk"), core.model.log) == ([], [])


def test_steps_shrink_to_the_memory_and_a_bad_input_fails_only_its_job(core):
    core.model.fits = 30
    jobs = {"good": [[n] * 10 for n in range(9)], "huge": [[1] * 40], "unknown": [[100]]}
    for name, inputs in jobs.items():
        add(core, name, inputs)
    reports = finish(core)
    failures = {each.id.job: each.code for report in reports for each in report.failed}
    assert failures == {"huge": "out_of_memory", "unknown": "invalid_input"}
    assert rows_of(reports, "good") == list(range(9))
