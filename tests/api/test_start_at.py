"""Jobs with a `start_at`, on real processes whose clock the test moves."""

import asyncio
import signal
import time
from datetime import UTC, datetime

from click.testing import CliRunner

from fairlane.cli.main import fairlane
from fairlane.client import Client
from fairlane.schemas.times import iso

from ..deployment import eventually, text_of
from ..in_process import offer, replica

DAY = 86400


def test_a_job_waits_through_crashes_and_then_starts_with_no_replica_up(embedded):
    worker, api = embedded.start("worker"), embedded.api()
    start_at = int(time.time()) + DAY
    job = api.submit(start_at=iso(start_at), ttl_s=600)
    assert (job["status"], job["start_at"]) == ("queued", start_at)
    assert job["expires_at"] == start_at + 600 and iso(start_at) in job["waiting_reason"]
    assert job["queue_position"] is job["eta_s"] is None
    report = api.queue()
    assert (report["scheduled"], report["workers_needed"]) == (1, 0)
    assert {(e["depth"], e["oldest_wait_s"]) for e in report["lanes"].values()} == {(0, 0)}
    for command, shown in (
        (["jobs", "list"], "starts 2"),
        (["jobs", "show", job["id"]], "Its start_at is"),
        (["status"], "yet to start: 1"),
    ):
        assert shown in CliRunner().invoke(fairlane, [*command, "--url", api.server.url]).output
    with Client(api.server.url) as client:
        when = datetime.fromtimestamp(start_at + DAY, UTC)
        later = client.submit({"prompt": "Hi"}, "/v1/completions", start_at=when).info()
    at_once = api.outcome(api.submit(start_at=start_at - 2 * DAY))
    assert api.job(job)["attempts"] == 0

    worker.stop()
    api.server.process.send_signal(signal.SIGKILL)
    embedded.worker()
    embedded.clock.advance(DAY)
    eventually(lambda: job["id"] in (embedded.folder / "starts.txt").read_text())
    api = embedded.api()
    done = api.outcome(job)
    assert done["started_at"] >= start_at and text_of(done) == text_of(at_once)
    moments = api.get(f"/v1/jobs/{job['id']}/timeline").json()["moments"]
    assert [each["event"] for each in moments[:3]] == ["accepted", "eligible", "started"]
    assert api.job(later)["start_at"] == start_at + DAY and api.queue()["scheduled"] == 1


def test_a_replica_puts_a_job_in_line_and_refuses_what_it_cannot_honour(tmp_path, tiny_model_files):
    async def run():
        async with replica(tmp_path, tiny_model_files) as client:
            now = time.time()
            for fields, reason in (
                ({"start_at": "2030-01-31T02:00"}, "zone"),
                ({"start_at": now * 1000}, "milliseconds"),
                ({"start_at": now + 4 * DAY + 600}, "at the latest"),
                ({"start_at": now + 3 * DAY, "timeout_s": 3 * DAY}, "72 h to run"),
                ({"body": {"start_at": now + 60}}, "beside `body`"),
            ):
                reply = await offer(client, **fields)
                error = reply.json()["error"]
                assert (reply.status_code, error["param"]) == (400, "start_at")
                assert reason in error["message"]

            far = {"start_at": now + 4 * DAY - 600, "headers": {"Idempotency-Key": "key"}}
            job, again = [(await offer(client, **far)).json() for _ in range(2)]
            assert job == again
            assert (await client.post(f"/v1/jobs/{job['id']}/cancel")).json()[
                "status"
            ] == "cancelled"
            assert (await client.post(f"/v1/jobs/{job['id']}/retry")).json()["start_at"] == far[
                "start_at"
            ]

            job = (await offer(client, start_at=(soon := time.time() + 0.3), ttl_s=0.001)).json()
            job = (await client.get(f"/v1/jobs/{job['id']}?wait=60")).json()
            assert job["error"]["code"] == "ttl_expired" and job["finished_at"] > soon

    asyncio.run(run())


def test_a_time_that_has_passed_gets_no_job_into_a_full_queue(tmp_path, tiny_model_files):
    async def run():
        async with replica(tmp_path, tiny_model_files) as client:
            (await client.put("/admin/policy", json={"queue": {"capacity": 1}})).raise_for_status()
            now = time.time()
            late, later, ahead = [await offer(client, start_at=now + s) for s in (-1, -1, DAY)]
            assert (late.json()["start_at"], ahead.json()["start_at"]) == (None, now + DAY)
            assert later.json()["error"]["reason"] == "capacity"

    asyncio.run(run())
