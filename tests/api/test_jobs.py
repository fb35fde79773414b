"""Moving and finding jobs, and their own webhooks, on real processes."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.broker.topics import Topics
from fairlane.cli.main import fairlane
from fairlane.schemas.lanes import Lane

from ..deployment import ENDLESS, Deployment, eventually, streamed_text, text_of

SECRET = "whsec_c2VjcmV0LXNlY3JldA=="
TENANTS = {
    "ops": {"keys": ["ops"], "admin": True},
    "acme": {"keys": ["acme"]},
    "modest": {"keys": ["modest"], "max_lane": "standard"},
    "limited": {"keys": ["limited"], "requests_per_minute": 2},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    """Two replicas, and a worker with one slot."""
    with Deployment(tmp_path_factory.mktemp("jobs"), tiny) as service:
        starting = [service.start("api"), service.start("api")]
        service.worker("--max-num-seqs", 1)
        service.apis = list(map(service.connect, starting))
        service.apis[0].set_policy(tenants=TENANTS)
        service.ops = service.apis[0].with_key("ops")
        eventually(lambda: service.apis[1].get("/v1/jobs").status_code == 401)
        yield service


@pytest.fixture
def api(service):
    yield service.apis[0].with_key("acme")
    service.ops.set_policy(tenants=TENANTS)
    for lane in Lane:
        service.ops.post("/admin/cancel", json={"lane": lane}).raise_for_status()
        switch(service, lane, "resume")


def switch(service, lane, action):
    service.ops.post(f"/admin/lanes/{lane}/{action}", json={}).raise_for_status()


def pause(service, *lanes):
    for lane in lanes:
        switch(service, lane, "pause")
    # A worker reads the pause in its own time. One that has run a later job has read it.
    (free, *_) = (lane for lane in Lane if lane not in lanes)
    service.ops.outcome(service.ops.submit(lane=free))


def patch(api, job, **fields):
    return api.patch(f"/v1/jobs/{job['id']}", json=fields)


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


def the_log(service):
    (path,) = service.folder.rglob("log.sqlite")
    return closing(EmbeddedLog(path.parent)), Topics(service.log_flags[-1])


def test_a_waiting_job_leaves_its_lane_with_its_id_and_its_ticket(service, api):
    pause(service, "batch")
    job, left = (api.submit({"echo": True}, lane="batch") for _ in range(2))
    other = service.apis[1].with_key("acme")
    moved = patch(other, job, lane="interactive").json()
    assert (moved["id"], moved["lane"], moved["priority"]) == (job["id"], "interactive", 0)
    assert text_of(api.outcome(job)) == text_of(api.outcome(api.submit({"echo": True})))
    assert [each["id"] for each in api.jobs(lane="batch", status="queued")] == [left["id"]]
    assert [lane["depth"] for lane in api.queue()["lanes"].values()] == [0, 0, 1]
    moment = api.get(f"/v1/jobs/{job['id']}/timeline").json()["moments"][1]
    assert (moment["event"], moment["lane"]) == ("moved", "interactive")
    assert api.post(f"/v1/jobs/{job['id']}/retry").json()["lane"] == "interactive"
    assert refusal(patch(api, job, lane="batch")) == (409, "job_ended")


def test_a_running_job_takes_the_engine_when_it_moves_up_and_keeps_its_output(service, api):
    service.ops.set_policy(tenants=TENANTS, queue={"policy": "priority"})
    body = {"max_tokens": 200, "ignore_eos": True}
    job = api.submit(body, lane="batch")
    events = api.events(job)
    seen = [next(events) for _ in range(3)]
    rival = api.when(api.submit(ENDLESS, lane="standard"), "running")
    api.after_more_output(rival)
    assert patch(api, job, priority=-3).json()["status"] == "running"
    seen += events
    done = seen[-1][2]
    assert (done["status"], done["lane"], done["attempts"]) == ("completed", "interactive", 1)
    api.cancel(rival)
    assert streamed_text(seen) == text_of(done) == text_of(api.outcome(api.submit(body)))


def test_a_move_is_capped_admitted_and_given_the_new_lanes_ttl(service, api):
    pause(service, "standard", "batch")
    service.ops.set_policy(tenants=TENANTS, queue={"interactive_quota": 0.0})
    modest, limited = api.with_key("modest"), api.with_key("limited")
    for caller in (api, modest):
        moved = patch(caller, caller.submit(lane="batch"), lane="interactive").json()
        assert (moved["lane"], moved["priority"]) == ("standard", 1)
    service.ops.set_policy(tenants=TENANTS)
    assert patch(modest, moved, priority=-9).json()["lane"] == "standard"

    usual, stated = api.submit(), api.submit(ttl_s=3600)
    assert patch(api, usual, lane="batch").json()["expires_at"] > usual["created_at"] + 86399
    assert patch(api, stated, lane="batch").json()["expires_at"] == stated["expires_at"]

    job = limited.submit()
    assert [patch(limited, job, priority=n).status_code for n in (2, 2, 3)] == [200, 200, 429]
    service.ops.set_policy(tenants=TENANTS, queue={"capacity": 4})
    full = patch(api, usual, lane="standard")
    assert (*refusal(full), "retry-after" in full.headers) == (503, "queue_full", True)
    assert api.job(usual)["lane"] == "batch"


def test_moves_from_two_replicas_at_once_leave_one_lane(service, api):
    pause(service, "standard", "batch")
    job, apis = api.submit(), [api, service.apis[1].with_key("acme")]
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda n: patch(apis[n], job, priority=[2, 12][n]), range(2)))
    assert [reply.status_code for reply in replies] == [200, 200]
    eventually(lambda: apis[0].job(job)["priority"] == apis[1].job(job)["priority"] != 5)
    assert sum(lane["depth"] for lane in api.queue()["lanes"].values()) == 1


def test_a_bad_move_or_a_row_of_a_batch_is_refused(service, api):
    pause(service, "batch")
    job = api.submit(lane="batch")
    wrong = [{}, {"lane": "fast"}, {"priority": "1"}, {"lane": "batch", "priority": 0}]
    for fields in [*wrong, {"lane": "standard", "ttl_s": 5}, {"priority": 2**31}]:
        assert refusal(patch(api, job, **fields)) == (400, "invalid_request")
    assert refusal(patch(service.ops, job, lane="standard")) == (404, "job_not_found")

    batch = api.start_batch(1, {"max_tokens": 1})
    row = eventually(lambda: (newest := api.jobs()[0])["batch_id"] == batch.id and newest)
    assert refusal(patch(api, row, lane="interactive")) == (409, "job_in_batch")


def test_jobs_are_found_by_metadata(service, api):
    tags = {"run[1]": "Zoë & co=+1", "shard": ""}
    jobs = [api.submit(metadata=tags | {"n": str(n % 2)})["id"] for n in range(5)]
    service.ops.submit(metadata=tags)
    query = {f"metadata[{key}]": value for key, value in tags.items()}
    assert [job["id"] for job in api.jobs(**query, **{"metadata[n]": 1})] == jobs[3::-2]
    for bad in ("metadata=x", "metadata.n=1", "metadata[n]=0&metadata[n]=1", "metadata[n=1"):
        assert refusal(api.get(f"/v1/jobs?{bad}")) == (400, "invalid_request")
    assert "512" in api.get("/v1/jobs", params={"metadata[n]": "x" * 513}).text


def test_the_commands_find_and_move_a_job(service, api):
    def run(line):
        env = {"FAIRLANE_URL": api.server.url, "FAIRLANE_API_KEY": "acme"}
        return CliRunner().invoke(fairlane, line, env=env, catch_exceptions=False).output

    job, _ = api.submit(ENDLESS, metadata={"sum": "1+1=2"})["id"], api.submit()
    assert re.findall(r"job_\w+", run("jobs list --metadata sum=1+1=2")) == [job]
    assert "KEY=VALUE" in run("jobs list --metadata sum")
    assert "batch lane, priority 12" in run(f"jobs move {job} --priority 12")
    assert "moved to batch" in run(f"jobs show {job}")


def test_the_committed_offset_stays_in_the_topic_that_holds_the_ticket(service, api):
    pause(service, "standard", "batch")
    # A scheduled job is no lag.
    api.submit(lane="standard", start_at=time.time() + 86400)
    job, (opened, topics) = api.submit(lane="batch"), the_log(service)
    patch(api, job, lane="standard").raise_for_status()
    api.cancel(api.submit(lane="batch"))
    api.cancel(api.submit(lane="standard"))
    with opened as log:
        names = [topics.jobs("tiny", lane) for lane in Lane]
        ends = {name: log.extent(name).end for name in names}
        expected = ends | {names[2]: ends[names[2]] - 2}
        eventually(lambda: log.committed(topics.worker_group("tiny")) == expected)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = self.server.verifier.unwrap(body, dict(self.headers), secret=SECRET)
        self.server.calls.append((self.path, event.data.id))
        self.send_response({"/jobs/away": 307, "/jobs/gone": 410}.get(self.path, 204))
        self.send_header("Location", "/outside")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(api):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.verifier = api.openai.webhooks
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_a_jobs_own_webhook_goes_only_where_the_policy_allows(service, api, receiver):
    url = receiver.url

    def allow(*paths, **more):
        hook = {"secret": SECRET, "allowed_prefixes": [url + path for path in paths], **more}
        service.ops.set_policy(tenants=TENANTS | {"acme": {"keys": ["acme"], "webhook": hook}})

    assert "no `webhook.allowed_prefixes`" in api.offer(webhook_url=f"{url}/jobs").text
    allow("/jobs", "/old")
    for path in ("/jobs2", "/jobs/%2e%2e/outside"):
        reply = api.offer(webhook_url=url + path)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "webhook_url")
    api.outcome(api.submit())
    withdrawn = api.submit(ENDLESS, lane="batch", webhook_url=f"{url}/old")
    allow("/jobs", url=f"{url}/tenant")
    other = service.apis[1].with_key("ops")
    eventually(lambda: "/tenant" in other.get("/admin/policy").text)
    api.cancel(withdrawn)

    gone = api.submit(webhook_url=f"{url}/jobs/gone")["id"]
    eventually(lambda: receiver.calls)
    assert receiver.calls.pop() == ("/jobs/gone", gone)

    paths = ["/jobs/7?token=hush", "/jobs/away"]
    jobs = [*(api.submit(webhook_url=url + path) for path in paths), api.submit()]
    jobs.append(api.post(f"/v1/jobs/{api.outcome(jobs[0])['id']}/retry").json())
    expected = set(zip([*paths, "/tenant", paths[0]], (job["id"] for job in jobs), strict=True))
    # A redirect is a failure, and is tried again at the same URL.
    eventually(lambda: receiver.calls.count(("/jobs/away", jobs[1]["id"])) > 1)
    eventually(lambda: set(receiver.calls) >= expected)
    assert set(receiver.calls) == expected
    logs = "".join(each.output for each in service.processes)
    assert f"gave up the webhook for {withdrawn['id']}" in logs and "hush" not in logs
    assert f"gave up the webhook for {gone}" in logs and f"{gone} failed" not in logs
