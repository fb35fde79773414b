"""Files, batches and webhooks through the `openai` client, on two replicas."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from openai.types import Batch, FileObject

from ..batching import by_id, ended, line, results, start, when
from ..commands import fairlane
from ..deployment import ENDLESS, Deployment, eventually, text_of

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
SECRET = "whsec_c2VjcmV0LXNlY3JldA=="


def with_processes(deployment):
    deployment.runner = deployment.start("worker", "--max-num-seqs", 16)
    deployment.apis = [deployment.api("--max-body-bytes", 200_000) for _ in range(2)]
    deployment.runner.ready()
    return deployment


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny):
    with Deployment(tmp_path_factory.mktemp("batches"), tiny) as deployment:
        yield with_processes(deployment)


@pytest.fixture
def api(cluster):
    return cluster.apis[0]


def test_files_are_stored_listed_and_deleted(cluster, api):
    life = {"anchor": "created_at", "seconds": 3600}
    files = [
        api.openai.files.create(
            file=(f"é{n}.jsonl", b"\xff" * n), purpose="batch", expires_after=life
        )
        for n in range(3)
    ]
    other = cluster.apis[1].openai.files
    FileObject.model_validate(api.get(f"/v1/files/{files[2].id}").json(), strict=True)
    assert (files[2].filename, files[2].expires_at - files[2].created_at) == ("é2.jsonl", 3600)
    assert [other.content(each.id).read() for each in files] == [b"", b"\xff", b"\xff\xff"]
    assert list(other.list(limit=2, order="asc")) == files
    assert [other.delete(each.id).deleted for each in other.list(limit=1)] == [True] * 3
    assert api.get(f"/v1/files/{files[0].id}/content").status_code == 404


def test_an_upload_that_cannot_be_used_is_refused_at_once(api):
    def refusal(content=b"{}", headers=None, **form):
        form = {"purpose": "batch"} | form
        reply = api.post("/v1/files", files={"file": content}, data=form, headers=headers)
        return reply.status_code, reply.json()["error"]["message"]

    assert refusal(purpose="fine-tune") == (
        400,
        "`purpose` must be `batch` or `table`; nothing else uses files.",
    )
    assert "limit of 50000 requests" in refusal(b"{}\n" * 50_001)[1]
    assert refusal(**{"expires_after[seconds]": "5"})[0] == 400
    assert refusal(headers={"Origin": "http://page.invalid"})[0] == 403
    assert api.post("/v1/files", json={}).status_code == 415
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port)
    headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(2**28)}
    connection.request("POST", "/v1/files", headers=headers)
    assert b"209715200 bytes" in connection.getresponse().read()
    connection.close()


def test_each_row_gets_its_own_answer_or_fails_alone(cluster, api):
    bad = {
        "wrong": {"temperature": 9},
        "long": {"prompt": [5] * 40_000},
        "huge": {"prompt": "x" * 300_000},
        "model": {"model": "other"},
    }
    good = {
        "é\u2028": {"prompt": "a\u2028b", "stream": True, "priority": -5},
        "echo": {"echo": True},
    }
    lines = [line(name, body) + "\r" for name, body in (bad | good).items()]
    batch = start(api, [*lines, "", *map(line, range(100))], encoding="utf-16")
    assert batch.status == "validating"
    batch = ended(cluster.apis[1], batch)
    Batch.model_validate(cluster.apis[1].get(f"/v1/batches/{batch.id}").json(), strict=True)
    assert batch.request_counts.to_dict() == {"total": 106, "completed": 102, "failed": 4}
    assert (batch.status, batch.usage.output_tokens) == ("completed", 408)
    output, errors = results(api, batch)
    codes = [errors[name]["response"]["body"]["error"]["code"] for name in bad]
    assert codes == [
        "invalid_request",
        "context_length_exceeded",
        "body_too_large",
        "model_not_found",
    ]
    for name, body in (good | {"7": {}}).items():
        alone = api.outcome(api.submit({"prompt": f"Row {name}"} | body))
        assert output[name]["response"]["body"]["choices"][0]["text"] == text_of(alone)
    job = api.job({"id": output["é\u2028"]["response"]["request_id"]})
    assert (job["lane"], job["batch_id"]) == ("batch", batch.id)
    eventually(lambda: not list(cluster.folder.glob(".fairlane/files/batches/*/*")))


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}]}, "chat.completion"),
        (RESPONSES, {"input": "Hi"}, "response"),
    ],
)
def test_chat_and_responses_run_in_batches(api, url, body, kind):
    output, errors = results(api, ended(api, start(api, [line("a", body, url)], url)))
    assert (output["a"]["response"]["body"]["object"], errors) == (kind, {})


def test_a_malformed_file_fails_with_its_line_numbers(api):
    lines = [line(1), "", "{oops", line(1), line(2, url=CHAT), '{"body": {}}', "[]"]
    batch = ended(api, start(api, lines))
    assert [(each.line, each.code) for each in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "invalid_url"),
        (6, "missing_required_parameter"),
        (7, "invalid_json_line"),
    ]
    assert (batch.status, batch.request_counts.total) == ("failed", 0)
    assert ended(api, start(api, [" "])).errors.data[0].code == "empty_file"


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_stopping_keeps_finished_rows_and_a_retry_runs_the_rest(cluster, api, ending):
    lines = [*map(line, range(20)), *(line(n, ENDLESS) for n in range(20, 220))]
    batch = start(api, lines, window="24h" if ending == "cancelled" else "5m")
    running = when(api, batch, lambda b: b.request_counts.completed == 20)
    so_far = by_id(api.get(f"/v1/batches/{batch.id}/output").content)
    assert (set(so_far), running.usage.output_tokens) == (set(map(str, range(20))), 80)
    if ending == "cancelled":
        assert running.eta_s > 0
        assert 0 < api.queue()["lanes"]["batch"]["depth"] <= 64
        assert api.post(f"/v1/batches/{batch.id}/retry").status_code == 409
        assert api.openai.batches.cancel(batch.id).status == "cancelling"
    else:
        cluster.clock.advance(300)
    batch = ended(api, batch)
    output, errors = results(api, batch)
    assert (batch.status, output, len(errors)) == (ending, so_far, 200)
    assert {row["error"]["code"] for row in errors.values()} == {f"batch_{ending}"}
    assert batch.unfinished_counts == {"cancelled": 0, "expired": 0, ending: 200}
    assert by_id(api.get(f"/v1/batches/{batch.id}/errors").content) == errors
    assert api.queue()["lanes"]["batch"]["running"] == 0

    again = Batch(**api.post(f"/v1/batches/{batch.id}/retry").json())
    assert when(api, again, lambda b: b.request_counts.total).request_counts.total == 200
    api.openai.batches.cancel(again.id)
    assert set(results(api, ended(api, again))[1]) == set(errors)
    assert [each.id for each in api.openai.batches.list(limit=1)][:2] == [again.id, batch.id]


def test_a_small_batch_takes_turns_with_a_large_one(api):
    large = start(api, [line(n, {"max_tokens": 40}) for n in range(2000)])
    when(api, large, lambda b: b.request_counts.completed)
    # Claims that were under way as the small one's rows arrived would count as going ahead of them.
    api.post("/admin/lanes/batch/pause").raise_for_status()
    eventually(lambda: not api.queue()["lanes"]["batch"]["running"])
    small = start(api, [line(n, {"max_tokens": 40}) for n in range(10)])
    eventually(lambda: sum(job["batch_id"] == small.id for job in api.jobs(limit=100)) == 10)
    api.post("/admin/lanes/batch/resume").raise_for_status()
    small = ended(api, small)
    api.openai.batches.cancel(large.id)
    ours, theirs = (
        [api.job({"id": row["response"]["request_id"]}) for row in results(api, each)[0].values()]
        for each in (small, ended(api, large))
    )
    queued_at, last_start = min(j["created_at"] for j in ours), max(j["started_at"] for j in ours)
    assert sum(queued_at < job["started_at"] < last_start for job in theirs) <= 12


def test_a_batch_key_gives_one_batch(cluster, api, unique):
    file = api.openai.files.create(file=line(1).encode(), purpose="batch")
    body, key = {"input_file_id": file.id, "endpoint": COMPLETIONS}, {"Idempotency-Key": unique}
    assert (
        len({a.post("/v1/batches", json=body, headers=key).json()["id"] for a in cluster.apis}) == 1
    )
    assert api.post("/v1/batches", json=body | {"endpoint": CHAT}, headers=key).status_code == 422


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = openai.OpenAI(api_key="-").webhooks.unwrap(body, dict(self.headers), secret=SECRET)
        self.server.calls.append((self.server.status, self.headers["webhook-id"], event))
        self.send_response(self.server.calls[-1][0])
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.calls, server.status = [], 500
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_rows_and_webhooks_survive_the_death_of_every_process(on_kafka, receiver):
    on_kafka.log_flags += ["--lease-s", 4]
    cluster = with_processes(on_kafka)
    api = cluster.apis[0]
    hook = {"url": f"http://127.0.0.1:{receiver.server_port}/hook", "secret": SECRET}
    api.set_policy(
        tenants={"a": {"keys": ["a"], "admin": True, "webhook": hook}, "b": {"keys": ["b"]}}
    )
    api, stranger = api.with_key("a"), api.with_key("b")
    shown = api.get("/admin/policy").json()
    assert SECRET not in json.dumps(shown)
    api.set_policy(**shown)

    api.openai.completions.create(model="tiny", prompt="Nobody is told of this")
    job = api.submit()
    response = api.openai.responses.create(
        model="tiny", input="Hi", max_output_tokens=2, background=True
    )
    batch = start(api, [line(n, {"temperature": 9} if n % 50 == 0 else {}) for n in range(1500)])
    paths = [f"/v1/batches/{batch.id}{rest}" for rest in ("", "/output")]
    paths += [f"/v1/files/{batch.input_file_id}{rest}" for rest in ("", "/content")]
    assert [stranger.get(path).status_code for path in paths] == [404] * 4
    assert list(stranger.openai.batches.list()) == list(stranger.openai.files.list()) == []
    when(api, batch, lambda b: b.request_counts.completed > 550)
    for process in (cluster.runner, *(each.server for each in cluster.apis)):
        process.process.kill()

    cluster.start("worker")
    api = cluster.api().with_key("a")
    batch = ended(api, batch)
    output, errors = results(api, batch)
    assert (len(output), set(output) | set(errors)) == (1470, set(map(str, range(1500))))
    assert batch.usage.output_tokens == 4 * 1470

    eventually(lambda: len({call[1] for call in receiver.calls}) == 3 < len(receiver.calls))
    receiver.status = 204
    eventually(lambda: sum(status == 204 for status, _, _ in receiver.calls) == 3)
    assert len({call[1] for call in receiver.calls}) == 3
    assert {(event.type, event.data.id) for _, _, event in receiver.calls} == {
        ("job.completed", job["id"]),
        ("response.incomplete", response.id),
        ("batch.completed", batch.id),
    }

    # Another replica must learn from the log that only the last webhook is owed.
    before = len(receiver.calls)
    rebuilt = cluster.start("api").ready()
    api.server.stop()
    last = type(api)(rebuilt, "a").submit()
    eventually(lambda: len(receiver.calls) > before)
    assert [event.data.id for _, _, event in receiver.calls[before:]] == [last["id"]]
    assert all(SECRET not in each.output for each in cluster.processes)


def test_a_file_written_for_azure_runs_even_with_half_an_emoji(api):
    def row(name, url, text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})

    lines = [row("a", "/chat/completions", "Hi \ud83d"), row("b", CHAT, "Hi")]
    for endpoint in ("/chat/completions", CHAT):
        batch = ended(api, start(api, lines, endpoint))
        assert (batch.endpoint, sorted(results(api, batch)[0])) == (CHAT, ["a", "b"])


def test_the_commands_list_show_cancel_and_download(api, tmp_path):
    def command(*words, status=0):
        done = fairlane(tmp_path, "batches", *words, "--url", api.base_url)
        assert done.returncode == status, done.stderr
        return done

    broken = ended(api, start(api, ["{"]))
    batch = start(api, [line("quick"), line("wrong", {"temperature": 9}), line("slow", ENDLESS)])
    when(api, batch, lambda now: now.request_counts.completed and now.request_counts.failed)
    listed = command("list", "--limit", 1).stdout
    assert "in_progress" in listed and f"--after {batch.id}" in listed
    assert "3 rows: 1 completed, 1 failed" in command("show", batch.id).stdout
    so_far = command("download", batch.id)
    assert list(by_id(so_far.stdout)) == ["quick"]
    assert "so far" in so_far.stderr and "--errors" in so_far.stderr

    assert json.loads(command("cancel", batch.id, "--json").stdout)["id"] == batch.id
    assert ended(api, batch).status == "cancelled"
    assert "1 completed, 1 failed, 1 cancelled" in command("show", batch.id).stdout
    assert "2 rows" in command("download", batch.id, "--errors", "-o", "bad.jsonl").stdout
    assert "invalid_json_line: Line 1" in command("show", broken.id).stdout
    assert "no results" in command("download", broken.id, "-o", "bad.jsonl", status=1).stderr
    assert "no such batch" in command("show", "../files", status=1).stderr
    assert sorted(by_id((tmp_path / "bad.jsonl").read_bytes())) == ["slow", "wrong"]
