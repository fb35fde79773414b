"""Controls, metrics, logs and traces, on real processes with keys."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from click.testing import CliRunner
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from devkit.local import free_port
from devkit.quick_tokens import CRASH
from fairlane.cli.main import fairlane
from fairlane.schemas.errors import FatalError

from ..batching import COMPLETIONS, line
from ..deployment import ENDLESS, TENANTS, Deployment, eventually

ROOT = Path(__file__).parents[2]
SECRET = "a very private prompt"


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received += self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = b""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny, kafka, collector):
    traces = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    flags = ["--kafka", kafka.address, "--log-format", "json", "--otlp-traces-endpoint", traces]
    with Deployment(tmp_path_factory.mktemp("operating"), tiny, flags) as site:
        site.probes = f"127.0.0.1:{free_port()}"
        site.runner = site.start("worker", "--max-num-seqs", 1, "--probes", site.probes)
        (open_api := site.api()).set_policy(tenants=TENANTS)
        site.ops, site.acme = open_api.with_key("ops-key"), open_api.with_key("acme-key")
        eventually(lambda: site.runner.ready() and site.ops.queue()["workers"])
        yield site


@pytest.fixture
def command(site):
    def run(line, key="ops-key", **options):
        env = {"FAIRLANE_URL": site.ops.server.url, "FAIRLANE_API_KEY": key}
        done = CliRunner().invoke(fairlane, line, env=env, catch_exceptions=False, **options)
        assert done.exit_code == 0, done.output
        return json.loads(done.output) if "--json" in line else done.output

    yield run
    for tenant in TENANTS:
        run(f"jobs cancel --tenant {tenant}")


def metrics(api):
    families = text_string_to_metric_families(api.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_an_admin_finds_out_why_another_tenant_s_job_waits(site, command):
    blocker = site.acme.when(site.acme.submit(ENDLESS, priority=0), "running")
    job = site.acme.submit({"prompt": SECRET}, priority=0)
    assert re.search(r"interactive +1 +1 ", command("status"))
    assert re.findall(r"job_\w+", command("jobs list --all-tenants")) == [blocker["id"], job["id"]]
    assert "There are none" in command("jobs list --status queued")
    shown = command(f"jobs show {job['id']}")
    assert "number 1 in line" in shown and "running jobs: 1 interactive" in shown
    assert command(f"jobs cancel {blocker['id']}") == f"{blocker['id']} is cancelled\n"

    answer = site.acme.outcome(job)["result"]["choices"][0]["text"]
    own = command(f"jobs show {job['id']} --json", "acme-key")
    assert [each["event"] for each in own["moments"]] == [
        "accepted",
        "started",
        "first_token",
        "completed",
    ]
    assert own["result"]["choices"][0]["text"] == answer
    hidden = {"result": None, "usage": own["usage"] | {"completion_tokens_details": None}}
    assert command(f"jobs show {job['id']} --json") == own | hidden
    assert site.ops.get(f"/v1/jobs/{job['id']}/timeline?prompt=true").status_code == 404
    again = command(f"jobs retry {job['id']} --json", "acme-key")
    assert site.acme.outcome(again)["result"]["choices"][0]["text"] == answer


def test_a_paused_lane_waits_while_the_others_run(site, command):
    assert command("lanes pause standard") == "standard is paused\n"
    held = site.acme.submit()
    assert site.acme.outcome(site.acme.submit(lane="batch"))["status"] == "completed"
    assert site.acme.job(held)["waiting_reason"] == "the standard lane is paused"
    assert "standard (paused)" in command("status")
    assert total(metrics(site.ops), "fairlane_lane_paused", lane="standard") == 1
    command("lanes resume standard")
    assert site.acme.outcome(held)["status"] == "completed"


def test_a_drained_worker_finishes_its_job_and_takes_no_more(site, command):
    running = site.acme.when(site.acme.submit({"max_tokens": 400, "ignore_eos": True}), "running")
    name = site.ops.queue()["workers"][0]["id"]
    assert command(f"workers drain {name} --wait") == f"{name} is drained; jobs held: 0\n"
    assert (site.acme.job(running)["status"], site.acme.job(running)["attempts"]) == (
        "completed",
        1,
    )
    held = site.acme.job(site.acme.submit(), wait=0.5)
    assert held["waiting_reason"] == "every worker is draining"
    assert [total(metrics(site.ops), f"fairlane_workers{each}") for each in ("", "_needed")] == [
        0,
        1,
    ]
    command(f"workers resume {name}")
    assert site.acme.outcome(held)["status"] == "completed"
    with pytest.raises(FatalError, match="no such live worker"):
        command("workers drain worker-0")


def test_cancelling_by_tenant_and_lane_takes_only_those_and_their_batches(site, command):
    kept = [site.ops.submit(ENDLESS, lane="batch"), site.acme.submit(ENDLESS)]
    gone = site.acme.submit(ENDLESS, lane="batch")
    batch = site.acme.start_batch(500, ENDLESS)
    assert command("jobs cancel --tenant acme --lane batch --json")["batches"] == 1
    eventually(lambda: site.acme.openai.batches.retrieve(batch.id).status == "cancelled")
    assert site.acme.job(gone)["status"] == "cancelled"
    unfinished = command("jobs list --all-tenants --json")["data"]
    assert [job["id"] for job in unfinished] == [job["id"] for job in kept]
    for body in ({}, {"tenants": "acme", "lane": "batch"}):
        assert site.ops.post("/admin/cancel", json=body).status_code == 400


def test_controls_need_an_admin_and_no_web_page_can_post_to_them(site):
    paths = site.ops.get("/openapi.json").json()["paths"]
    for path, methods in ((p, m) for p, m in paths.items() if p.startswith("/admin")):
        action = "drain" if "worker" in path else "pause"
        filled = re.sub("{.*?}", "x", path.replace("{action}", action).replace("{lane}", "batch"))
        assert {site.acme.request(method, filled).status_code for method in methods} == {403}, path
    form = site.ops.post("/admin/lanes/batch/pause", headers={"Origin": "http://127.0.0.1:1"})
    assert form.status_code == 415
    assert site.ops.with_key(None).get("/metrics").status_code == 401


def test_the_policy_is_read_edited_and_sent_back(site, command):
    policy = json.loads(command("policy show"))
    policy["lanes"] = {"batch": {"weight": 20}}
    command("policy set -", input=json.dumps(policy))
    assert command("status --json")["models"][0]["lanes"]["batch"]["configured_share"] == 0.5
    with pytest.raises(FatalError, match=r"lanes.batch.weight"):
        command("policy set -", input="[lanes.batch]\nweight = -1")


def test_dead_letters_are_listed_retried_and_counted(site, command):
    job = site.acme.outcome(site.acme.submit({"prompt": [CRASH]}))
    assert job["id"] in command("dead-letters list")
    assert command(f"jobs show {job['id']}").count("crashed") == 3
    samples = metrics(site.ops)
    assert total(samples, "fairlane_jobs_ended_total", code="dead_letter") == 1
    assert total(samples, "fairlane_takeovers_total") == 2
    command("lanes pause standard")
    again = command(f"dead-letters retry {job['id']} --json")
    assert (again["tenant"], again["retry_of"]) == ("acme", job["id"])
    command(f"jobs cancel {again['id']}")
    command("lanes resume standard")


def test_metrics_count_what_happened_and_keep_tenants_apart(site, command):
    before = metrics(site.ops)
    site.acme.outcome(site.acme.submit({"prompt": [5] * 7, "max_tokens": 9, "n": 2}, priority=0))
    site.ops.when(site.ops.submit(ENDLESS, lane="batch"), "running")
    command("lanes pause batch")
    for _ in range(3):
        site.ops.with_key("capped-key").offer({"prompt": [5] * 6}, lane="batch")
    after = metrics(site.ops)
    command("lanes resume batch")

    def grown(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    chat = {"lane": "interactive", "model_name": "tiny"}
    assert grown("vllm:generation_tokens_total", **chat) == 18
    assert grown("vllm:request_success_total", finished_reason="length", **chat) == 2
    assert grown("vllm:time_to_first_token_seconds_count", **chat) == 1
    assert grown("fairlane_jobs_ended_total", status="completed") == 1
    assert grown("fairlane_tenant_prompt_tokens_total", tenant="acme") == 7
    assert grown("fairlane_refusals_total", lane="batch", reason="tenant_cap") == 1
    gauges = ("fairlane_queue_depth", "fairlane_queued_tokens", "vllm:num_requests_running")
    assert [total(after, name, lane="batch") for name in gauges] == [2, 12, 1]
    assert total(after, "fairlane_oldest_wait_seconds", lane="batch") > 0
    assert {each.labels.get("tenant") for each in metrics(site.acme)} == {None, "acme"}


def test_every_metric_that_the_deployment_files_and_docs_name_exists(site):
    site.acme.outcome(site.acme.submit())
    eventually(lambda: site.ops.queue()["workers"][0]["kv_cache_usage"] is not None)
    file = site.ops.openai.files.create(file=("in.jsonl", line(1).encode()), purpose="batch")
    times = {"start_at": time.time() + 20 * 3600, "finish_by": time.time() + 30 * 3600}
    body = {"input_file_id": file.id, "endpoint": COMPLETIONS, **times}
    batch = site.ops.post("/v1/batches", json=body).json()
    samples = metrics(site.ops)
    site.ops.openai.batches.cancel(batch["id"])
    known, pattern = {each.name for each in samples}, r"\b(?:vllm:|fairlane_)\w+"
    deployed = "".join(path.read_text() for path in (ROOT / "deploy").rglob("*.*"))
    assert set(re.findall(pattern, deployed)) <= known
    labels = {name for each in samples for name in each.labels}
    grouped = ",".join(re.findall(r"by \((.*?)\)", deployed))
    assert set(re.findall(r"\w+", grouped)) <= labels
    documented = set(re.findall(pattern, (ROOT / "docs" / "monitoring.md").read_text()))
    ours = {re.sub("_(bucket|count|sum)$", "", each) for each in known if re.match(pattern, each)}
    assert documented == ours


def test_logs_and_traces_follow_a_job_and_hold_no_prompt_or_key(site, collector):
    trace_id, parent = "ab" * 16, "cd" * 8
    job = site.acme.submit({"prompt": SECRET}, {"traceparent": f"00-{trace_id}-{parent}-01"})
    site.acme.outcome(job)
    assert site.acme.offer(headers={"traceparent": "nonsense"}).status_code == 202

    def spans():
        groups = ExportTraceServiceRequest.FromString(collector.received).resource_spans
        every = (span for each in groups for scope in each.scope_spans for span in scope.spans)
        found = {span.name: span for span in every if span.trace_id.hex() == trace_id}
        return len(found) == 5 and found

    found = eventually(spans)
    names = {span.span_id.hex(): name for name, span in found.items()} | {parent: "caller"}
    assert {name: names[span.parent_span_id.hex()] for name, span in found.items()} == {
        "submit": "caller",
        "queue": "submit",
        "run": "submit",
        "prefill": "run",
        "decode": "run",
    }
    output = site.ops.server.output + site.runner.output
    lines = [json.loads(line) for line in output.splitlines()]
    events = {line["event"] for line in lines if line.get("job_id") == job["id"]}
    assert events == {"accepted", "started", "completed"}
    assert not re.search(f"{SECRET}|-key", output + collector.received.decode(errors="replace"))


def test_a_worker_answers_probes(site):
    assert [httpx.get(f"http://{site.probes}/{n}").status_code for n in ("health", "ready")] == [
        200
    ] * 2


def test_one_command_runs_several_workers_and_none_outlives_it(on_kafka):
    api = on_kafka.api("--data-parallel-size", 2, "--device", "cpu", role="serve")
    eventually(lambda: len(api.queue()["workers"]) == 2)
    family = psutil.Process(api.server.process.pid).children(recursive=True)
    api.server.process.kill()
    assert len(family) == 3
    eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
