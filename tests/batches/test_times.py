"""A batch's start, deadline and place in the list, on real processes whose clock the test moves."""

import re
import time

import pytest
from openai.types import Batch

from fairlane.schemas.times import iso

from ..batching import COMPLETIONS, ended, line, results, start, when
from ..commands import fairlane
from ..deployment import ENDLESS, Deployment, eventually

HOUR_S, DAY_S = 3600, 86400


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny):
    with Deployment(tmp_path_factory.mktemp("times"), tiny) as deployment:
        deployment.runner = deployment.start("worker", "--max-num-seqs", 8)
        deployment.client = deployment.api()
        deployment.runner.ready()
        yield deployment


@pytest.fixture
def api(cluster):
    return cluster.client


def now(cluster):
    return time.time() + cluster.clock.offset_s


def upload(api, rows, body=None, **options):
    content = "\n".join(line(n, body) for n in range(rows)).encode()
    return api.openai.files.create(file=("in.jsonl", content), purpose="batch", **options)


def offer(api, file, headers=None, **fields):
    body = {"input_file_id": file.id, "endpoint": COMPLETIONS, **fields}
    return api.post("/v1/batches", json=body, headers=headers)


def create(api, file, headers=None, **fields):
    reply = offer(api, file, headers, **fields)
    assert reply.status_code == 200, reply.text
    return Batch(**reply.json())


def change(api, batch, finish_by):
    return api.patch(f"/v1/batches/{batch.id}", json={"finish_by": finish_by})


def test_times_that_cannot_be_kept_are_refused_by_name(cluster, api):
    file, at = upload(api, 1), now(cluster)
    for param, words, fields in [
        ("start_at", "72h together", {"start_at": at + 49 * HOUR_S}),
        ("start_at", "72h together", {"start_at": at + 60, "completion_window": "72h"}),
        ("start_at", "with a zone", {"start_at": "2030-01-01T02:00"}),
        ("finish_by", "after `start_at`", {"start_at": at + 60, "finish_by": at + 60}),
        ("finish_by", "at the latest", {"finish_by": at + 7200, "completion_window": "1h"}),
        ("finish_by", "at the latest", {"finish_by": at + 73 * HOUR_S}),
        ("finish_by", "milliseconds", {"finish_by": at * 1000}),
    ]:
        error = offer(api, file, **fields).json()["error"]
        assert (error["param"], words in error["message"]) == (param, True), error


def test_a_batch_waits_for_its_start_without_its_file_or_a_worker(cluster, api, unique):
    file, key = upload(api, 70), {"Idempotency-Key": unique}
    start_at = int(now(cluster)) + 40 * HOUR_S
    times = {"start_at": iso(start_at), "finish_by": start_at + HOUR_S}
    batch = create(api, file, key, **times)
    assert (batch.start_at, batch.completion_window) == (start_at, "32h")
    assert batch.expires_at == start_at + 32 * HOUR_S
    when(api, batch, lambda b: b.status == "in_progress")
    api.openai.files.delete(file.id)

    assert change(api, batch, start_at - 1).status_code == 400
    assert change(api, batch, start_at + 33 * HOUR_S).status_code == 400
    assert change(api, batch, start_at + 1800).json()["finish_by"] == start_at + 1800
    assert create(api, file, key, **times).finish_by == start_at + 1800
    assert offer(api, file, key, start_at=start_at).status_code == 422

    cluster.clock.advance(start_at - now(cluster) - 600)
    eventually(lambda: api.get("/v1/queue").json()["now"] > start_at - 601)
    assert api.queue()["workers_needed"] == 0
    assert not [job for job in api.jobs() if job["batch_id"] == batch.id]
    cluster.clock.advance(599)
    batch = ended(api, batch)
    assert (batch.request_counts.completed, batch.on_track) == (70, True)
    assert min(job["created_at"] for job in api.jobs(limit=70)) >= start_at
    assert change(api, batch, None).json()["error"]["code"] == "batch_ended"


def test_a_retry_keeps_only_the_times_that_lie_ahead(cluster, api):
    at = int(now(cluster))
    waiting = create(api, upload(api, 2), start_at=at + 600, finish_by=at + 900)
    when(api, waiting, lambda b: b.status == "in_progress")
    api.openai.batches.cancel(waiting.id)
    assert ended(api, waiting).unfinished_counts == {"cancelled": 2, "expired": 0}
    cluster.clock.advance(700)
    eventually(lambda: api.get("/v1/queue").json()["now"] > at + 600)
    again = Batch(**api.post(f"/v1/batches/{waiting.id}/retry").json())
    assert (again.start_at, again.finish_by) == (None, at + 900)
    assert ended(api, again).request_counts.completed == 2


def crowd(api, tenant=None):
    """Fills the standard lane, beside which the batch lane gets next to nothing."""
    tenants = {"ops": {"keys": ["ops"], "admin": True}, "acme": {"keys": ["acme"]} | (tenant or {})}
    api.set_policy(tenants=tenants, lanes={"batch": {"weight": 0.001}})
    ops = api.with_key("ops")
    for _ in range(24):
        ops.submit(ENDLESS)
    return ops, api.with_key("acme")


def slack_s(api, batch):
    found = re.search(rf'slack_seconds{{batch="{batch.id}".* (\S+)', api.get("/metrics").text)
    return found and float(found[1])


def test_a_deadline_moves_queued_rows_within_the_tenants_limits(embedded):
    embedded.start("worker", "--max-num-seqs", 8)
    ops, api = crowd(embedded.api(), {"max_lane": "batch"})

    def allow(**settings):
        policy = ops.get("/admin/policy").json()
        policy["tenants"]["acme"] |= settings
        ops.set_policy(**policy)

    def moved():
        return len(api.jobs(lane="standard", limit=100))

    batch = create(api, upload(api, 60, {"max_tokens": 30, "ignore_eos": True}))
    eventually(lambda: len(api.jobs(limit=100)) == 60)
    words = ("batches", "reschedule", batch.id, "--url", api.base_url, "--api-key", "acme")
    soon = iso(time.time() + 3600)
    assert "Deadline " in fairlane(embedded.folder, *words, "--finish-by", soon).stdout
    assert change(api, batch, time.time() - 1).json()["on_track"] is False
    assert when(api, batch, lambda b: b.expected_end_at).eta_s > 0
    assert slack_s(api, batch) < 0 and moved() == 0

    allow(max_lane="interactive", requests_per_minute=10)
    eventually(lambda: moved() >= 5)
    # Rows have had half of the key's allowance, and the rest is left for its client.
    statuses = [api.offer(lane="interactive").status_code for _ in range(8)]
    assert (statuses[:4], statuses[-1], moved() < 10) == ([202] * 4, 429, True)

    allow(requests_per_minute=None)
    batch = ended(api, batch)
    assert (batch.request_counts.completed, batch.on_track) == (60, False)
    assert moved() > 30 and slack_s(api, batch) is None

    file = upload(api, 60, {"max_tokens": 30, "ignore_eos": True})
    ahead = time.time() + DAY_S
    waiting = create(api, file, start_at=ahead, finish_by=ahead + HOUR_S)
    assert waiting.on_track is True and ahead < waiting.expected_end_at < ahead + HOUR_S
    assert change(api, waiting, ahead + 0.01).json()["on_track"] is False
    assert change(api, waiting, None).json()["on_track"] is None


def test_a_new_deadline_reaches_every_part_and_outlives_a_replica(embedded):
    embedded.log_flags += ["--partitions", 2, "--lease-s", 4]
    embedded.start("worker", "--max-num-seqs", 8)
    first, second = embedded.api(), embedded.start("api")
    ops, api = crowd(first)
    batch = create(api, upload(api, 200, {"max_tokens": 8, "ignore_eos": True}))
    eventually(lambda: ops.queue()["lanes"]["batch"]["depth"] > 64)
    change(api, batch, time.time()).raise_for_status()
    first.server.process.kill()

    api = embedded.connect(second).with_key("acme")
    batch = ended(api, batch)
    ids = [row["response"]["request_id"] for row in results(api, batch)[0].values()]
    moved = {job["id"][-8:] for job in api.jobs(lane="standard", limit=100)}
    assert (len(ids), moved) == (200, {each[-8:] for each in ids}) and len(moved) == 2


def test_a_batch_is_found_by_name_and_date_for_as_long_as_its_results(cluster, api):
    def listed(**query):
        return [each.id for each in api.openai.batches.list(limit=1, extra_query=query)]

    def days_pass(days):
        cluster.clock.advance(days * DAY_S)
        eventually(lambda: api.get("/v1/queue").json()["now"] > now(cluster) - 60)

    old = ended(api, start(api, [line(1), line(2, {"temperature": 9})], name="Zoë's March.jsonl"))
    days_pass(20)
    between = now(cluster) - DAY_S
    new = ended(api, start(api, [line(1)], name="march again.jsonl"))
    other = ended(api, start(api, ["{"], name="april.jsonl"))
    assert listed()[:3] == [other.id, new.id, old.id]
    assert listed(filename="MARCH") == [new.id, old.id]
    assert listed(filename="march", created_before=iso(between)) == [old.id]
    assert listed(created_after=between) == [other.id, new.id]
    assert api.get("/v1/batches", params={"created_after": "soon"}).status_code == 400

    kept = api.openai.batches.retrieve(old.id)
    assert (kept.input_filename, kept.request_counts) == ("Zoë's March.jsonl", old.request_counts)
    assert [list(each) for each in results(api, kept)] == [["1"], ["2"]]
    api.openai.files.delete(kept.error_file_id)
    assert api.get(f"/v1/batches/{old.id}/output").json()["custom_id"] == "1"
    days_pass(11)
    assert listed() == [other.id, new.id]
    assert api.get(f"/v1/batches/{old.id}").status_code == 404
