"""Engines that crash, disks that fill, and state that is damaged or deleted."""

import json
import sqlite3
from contextlib import closing

import psutil
import pytest
from kafka import KafkaAdminClient

from devkit.quick_tokens import CRASH, HANG
from fairlane.broker.backends.kafka import KafkaLog
from fairlane.broker.backends.kafka_access import KafkaAccess
from fairlane.broker.topics import Topics

from ..deployment import eventually, streamed_text, text_of

LONG = {"max_tokens": 400}


def test_a_killed_engine_is_restarted_and_its_stream_goes_on(embedded):
    api = embedded.api(role="serve")
    job, events = api.submit(LONG), []
    for event in api.events(job):
        events.append(event)
        if len(events) == 5:
            psutil.Process(api.server.process.pid).children()[0].kill()
    done = api.outcome(job)
    assert streamed_text(events) == text_of(done) == text_of(api.outcome(api.submit(LONG)))
    assert done["attempts"] == 2 and "exited with status -9" in api.server.output


@pytest.mark.parametrize(
    ("first_token", "poisoned"), [(CRASH, 2), (HANG, 1)], ids=["crash", "hang"]
)
def test_poison_jobs_become_dead_letters_and_their_neighbours_do_not(
    on_kafka, first_token, poisoned
):
    api = on_kafka.api()
    poison = {"prompt": [first_token]}
    jobs = [api.submit(body) for body in ([LONG] * 5 + [poison]) * poisoned + [LONG] * 5]
    on_kafka.worker("--step-timeout-s", 2 if first_token == HANG else 120)
    failed = [job for job in map(api.outcome, jobs) if job["status"] != "completed"]
    assert [job["id"] for job in failed] == [job["id"] for job in jobs[5::6]]
    assert {job["error"]["code"] for job in failed} == {"dead_letter"}
    assert api.get("/admin/dead-letters").json()["data"] == failed[::-1]
    assert api.outcome(api.submit())["status"] == "completed"

    assert api.post(f"/admin/dead-letters/{jobs[0]['id']}/retry").status_code == 404
    again = api.post(f"/v1/jobs/{jobs[0]['id']}/retry").json()
    assert text_of(api.outcome(again)) == text_of(api.job(jobs[0]))
    again = api.post(f"/admin/dead-letters/{failed[0]['id']}/retry").json()
    assert (again["retry_of"], again["tenant"]) == (failed[0]["id"], failed[0]["tenant"])


def test_an_event_that_cannot_be_understood_fails_its_job_alone(on_kafka, kafka):
    api = on_kafka.api()
    spoiled, other = api.submit(), api.submit()
    record = {"v": 1, "events": [{"type": "SECRET", "id": spoiled["id"]}]}
    with closing(KafkaLog(KafkaAccess([kafka.address]))) as log:
        topics = Topics(on_kafka.log_flags[-1])
        log.ensure(topics.needed_for(["tiny"]))
        log.append(topics.events("tiny"), json.dumps(record).encode()).result()
    worker = on_kafka.worker()
    error = api.outcome(spoiled)["error"]
    assert error["code"] == "unreadable_event" and "field `type`" in error["message"]
    assert api.outcome(other)["status"] == "completed"
    assert "SECRET" not in error["message"] + api.server.output + worker.output


def test_a_full_disk_refuses_new_work_and_loses_nothing(deployment):
    api = deployment.api()
    process, accepted = psutil.Process(api.server.process.pid), [api.submit()]
    # No file may grow past this size, which the databases have already passed.
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (8192, before[1]))

    def refusal():
        reply = api.offer()
        accepted.extend([reply.json()] * reply.is_success)
        return reply.is_error and reply

    reply = eventually(refusal)
    assert reply.status_code == 503 and "disk" in reply.json()["error"]["message"]
    eventually(lambda: api.get("/ready").status_code == 503)
    assert api.job(accepted[-1])["status"] == api.jobs()[0]["status"] == "queued"

    process.rlimit(psutil.RLIMIT_FSIZE, before)
    eventually(lambda: api.get("/ready").is_success)
    accepted.append(api.submit())
    deployment.worker()
    assert {api.outcome(job)["status"] for job in accepted} == {"completed"}


def test_snapshots_start_new_processes_and_a_view_that_rots_is_rebuilt(on_kafka):
    api = on_kafka.api(role="serve")
    job = api.outcome(api.submit({"max_tokens": 100, "n": 64, "stream": True}))
    eventually(lambda: list(on_kafka.folder.glob(".fairlane/files/snapshots/*")))
    fresh = on_kafka.api("--data-dir", "fresh", "--files-url", ".fairlane/files")
    assert "from the snapshot" in fresh.server.output and fresh.job(job) == job
    assert list(fresh.events(job)) == list(api.events(job))

    with closing(sqlite3.connect(*on_kafka.folder.glob("fresh/views/*.sqlite"))) as db, db:
        db.execute("UPDATE jobs SET state = x'00'")
    assert fresh.get(f"/v1/jobs/{job['id']}").json()["error"]["code"] == "not_ready"
    eventually(lambda: fresh.server.output.count("is ready on") == 2)
    assert fresh.job(job) == job


def test_deleted_topics_are_made_again(on_kafka, kafka):
    api = on_kafka.api(role="serve")
    forgotten = api.outcome(api.submit())
    with closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin:
        admin.delete_topics(
            [t for t in admin.list_topics() if t.startswith(on_kafka.log_flags[-1])]
        )
    eventually(lambda: api.server.output.count("is ready on") == 2)
    assert api.outcome(api.submit())["status"] == "completed"
    assert api.get(f"/v1/jobs/{forgotten['id']}").status_code == 404
