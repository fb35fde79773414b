"""The routes that make reports from tables, on real processes."""

import csv
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import openpyxl
import psutil
import pytest

from ..commands import fairlane
from ..deployment import eventually
from ..reporting import (
    FIELDS,
    PROMPT,
    ok,
    report_when,
    shouting_site,
    start_report,
    table_of,
    upload,
    workbook,
)

TENANTS = {
    "slow": {"max_lane": "standard", "max_queued": 2},
    "small": {"max_stored_bytes": 3000, "max_batches": 1},
    "elsewhere": {"models": ["another"]},
    "metered": {"tokens_per_month": 10},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny, tiny_model_files):
    folder = tmp_path_factory.mktemp("reports")
    with shouting_site(folder, tiny, tiny_model_files.tokenizer, **TENANTS) as site:
        yield site


@pytest.fixture
def site(shared):
    shared.release.clear()
    shared.asked.clear()
    yield shared
    shared.release.set()


def refusal(reply):
    error = reply.json()["error"]
    return reply.status_code, error["code"], error["message"]


def content(api, report, format="csv"):
    reply = api.get(f"/v1/reports/{report['id']}/content", params={"format": format})
    assert reply.status_code == 200, reply.text
    return reply


def column(reply, name):
    return [row[name] for row in csv.DictReader(io.StringIO(reply.text))]


def cells(data):
    sheet = openpyxl.load_workbook(io.BytesIO(data)).active
    return [[(cell.value, cell.number_format) for cell in row] for row in sheet]


def test_a_report_gives_the_file_that_fairlane_run_gives(site, tmp_path):
    texts = ["I was charged twice", "=1+1", "", "mute", "word " * 1100, "Café", "=1+1"]
    rows = [
        ["Tickets"],
        [],
        ["id", "text", "sum"],
        *([f"{n:03}", t, n / 4] for n, t in enumerate(texts)),
    ]
    (tmp_path / "in.csv").write_text(table_of(*texts))
    (tmp_path / "in.xlsx").write_bytes(
        workbook(Notes=[["text"], ["no"]], Tickets=rows[:4] + rows[5:9])
    )
    (tmp_path / "schema.json").write_text(
        '{"type": "object", "required": ["topic", "letters"], "additionalProperties": false,'
        '"properties": {"topic": {"type": "string", "enum": ["billing", "app"]},'
        '"letters": {"type": "integer"}}}'
    )
    flags = [
        "--prompt",
        PROMPT,
        "--max-tokens",
        99,
        "--url",
        site.acme.base_url,
        "--api-key",
        "acme-key",
    ]

    def run(source, output, *more):
        done = fairlane(tmp_path, "run", source, "-o", output, *flags, *more)
        assert done.returncode == 3, done.stderr
        return (tmp_path / output).read_bytes()

    report = report_when(site.acme, start_report(site.acme, (tmp_path / "in.csv").read_bytes()))
    whole = content(site.acme, report)
    assert whole.content == run("in.csv", "out.csv")
    assert whole.headers["content-disposition"] == 'attachment; filename="tickets-answers.csv"'
    assert column(whole, "answer")[:3] == ["I WAS CHARGED TWICE", "'=1+1", ""]
    problems = {each["code"]: each["example"][:6] for each in report["summary"].pop("problems")}
    assert problems == {"no_answer": "line 5", "context_length_exceeded": "line 6"}
    counts = {"rows": 7, "answered": 4, "failed": 2, "skipped": 1}
    assert report["summary"] == counts | {"not_run": 0, "cut_short": 0, "worth_retrying": 0}
    assert report["settings"] == {"prompt": PROMPT, "max_tokens": 99}

    book, more = (
        (tmp_path / "in.xlsx").read_bytes(),
        ["--sheet", "Tickets", "--schema", "schema.json"],
    )
    report = start_report(site.acme, book, "in.xlsx", sheet="Tickets", fields=FIELDS)
    report_when(site.acme, report)
    assert content(site.acme, report, "parquet").content == run("in.xlsx", "out.parquet", *more)
    # A workbook holds the time at which it was written.
    ours = cells(content(site.acme, report, "xlsx").content)
    assert ours == cells(run("in.xlsx", "out.xlsx", *more))
    assert [value for value, _ in ours[1][:5]] == ["000", "I was charged twice", 0, "billing", 19]

    loaded = {
        Path(each.path).name for each in psutil.Process(site.acme.server.process.pid).memory_maps()
    }
    assert not [name for name in loaded if "arrow" in name or "torch" in name]
    assert all(
        "Shout" not in each.output and "charged" not in each.output for each in site.processes
    )


def test_a_table_is_previewed_or_refused_with_its_cause(site):
    def preview(data, name="in.csv", **query):
        return site.acme.get(f"/v1/files/{upload(site.acme, data, name)}/table", params=query)

    text = "Tickets of May\n\nid;text\n007;Café\n008;" + "x" * 999
    shown = ok(preview(text.encode("cp1252"), "../<b>é.CSV"))
    assert (shown["columns"], shown["row_count"], shown["sheets"]) == (["id", "text"], 2, [])
    assert shown["rows"] == [["007", "Café"], ["008", "x" * 299 + "…"]]
    assert "line 3 is the header" in shown["notes"][0] and shown["filename"] == "../<b>é.CSV"

    book = workbook(Empty=[], Tickets=[["id", "text"], [1, "Hi"]])
    shown = ok(preview(book, "in.xlsx"))
    assert (shown["sheets"], shown["sheet"]) == (["Empty", "Tickets"], "Tickets")
    assert preview(book, sheet="Empty").json()["error"]["sheets"] == ["Empty", "Tickets"]

    advice = "Split it, or use `fairlane run`."
    assert refusal(preview("text\n" + "a\n" * 50_001)) == (
        413,
        "table_too_large",
        f"The table has more than the limit of 50,000 rows. {advice}",
    )
    assert refusal(preview('id,text\n1,a\n2,"b"c'))[2].startswith(
        "The row at line 3 has a misplaced"
    )
    assert refusal(preview(b"\x1f\x8b\x08\x00"))[:2] == (400, "invalid_table")
    assert refusal(preview("id,text\n"))[2] == "The table has a header and no rows."


def test_wrong_settings_are_refused_before_anything_is_stored(site):
    table, files = upload(site.acme, table_of("Hi")), ok(site.acme.get("/v1/files"))

    def fault(**settings):
        reply = site.acme.post("/v1/reports", json={"file_id": table, "prompt": PROMPT} | settings)
        assert reply.status_code == 400, reply.text
        return reply.json()["error"]["param"], reply.json()["error"]["message"]

    assert fault(prompt="Shout") == ("prompt", "The prompt names no column; write one as {column}.")
    assert fault(prompt="{txt}")[1].startswith("The prompt names the column {txt}, but the columns")
    assert fault(schema={"type": "thing"})[0] == "schema"
    assert fault(fields=FIELDS, schema={})[0] == fault(fields=FIELDS * 2)[0] == "fields"
    assert fault(fields=[{"name": "n", "type": "number", "choices": ["1"]}])[0] == "fields[0]"
    assert fault(start_at=time.time() + 99, finish_by=time.time())[0] == "finish_by"
    assert fault(promt="")[0] == "promt"
    assert ok(site.acme.get("/v1/files")) == files


def test_a_trial_passes_a_backlog_within_its_tenant_s_rights(site):
    api = site.ops.with_key("slow-key")
    body = {
        "file_id": upload(api, table_of("one", "word " * 1100, "", "two", "one", "six")),
        "prompt": PROMPT,
    }
    site.ops.post("/admin/lanes/batch/pause").raise_for_status()
    try:
        trial = ok(api.post("/v1/reports/trial", json=body | {"rows": 5}))
    finally:
        site.ops.post("/admin/lanes/batch/resume").raise_for_status()
    assert (trial["columns"], trial["new_columns"], trial["lane"]) == (
        ["text"],
        ["answer", "error"],
        "standard",
    )
    assert [row[1] for row in trial["rows"]] == ["ONE", "", "", "TWO", "ONE"]
    assert "maximum context length" in trial["rows"][1][2] and sorted(site.asked) == ["one", "two"]
    assert [job["metadata"] for job in api.jobs()] == [{"trial": "report"}] * 2
    assert ok(api.get("/v1/reports"))["data"] == []

    estimate = ok(api.post("/v1/reports/estimate", json=body | {"max_tokens": 7}))
    assert [estimate[name] for name in ("rows", "skipped", "requests")] == [6, 1, 4]
    prompt_tokens = api.jobs()[0]["usage"]["prompt_tokens"]
    assert (estimate["prompt_tokens"], estimate["max_output_tokens"]) == (3 * prompt_tokens, 21)
    assert [each["example"][:7] for each in estimate["problems"]] == ["line 3:"]

    held = json.dumps({"file_id": upload(api, table_of("held")), "prompt": PROMPT})
    with closing(HTTPConnection(api.base_url.host, api.base_url.port)) as leaving:
        leaving.request("POST", "/v1/reports/trial", held, {"x-api-key": "slow-key"})
        eventually(lambda: "held" in site.asked)
    eventually(lambda: api.jobs()[0]["status"] == "cancelled")


@pytest.mark.slow
def test_a_report_outlives_its_replica_and_its_upload_and_is_retried_and_deleted(site):
    first, api = site.api("--lease-s", 4).with_key("acme-key"), site.acme
    name = 'é "a"\\b;.csv'
    report = start_report(first, table_of("one", "held", "flaky", "two"), name)
    path = f"/v1/reports/{report['id']}"
    report_when(
        api, report, lambda now: now["request_counts"] == {"total": 4, "completed": 2, "failed": 1}
    )
    partial = content(first, report)
    assert column(partial, "answer") == ["ONE", "", "", "TWO"]
    assert column(partial, "error")[1] == "This row has not run yet."
    assert partial.headers["content-disposition"].startswith("attachment; filename*=utf-8''%C3%A9")
    assert partial.headers["content-disposition"].endswith("-answers-partial.csv")
    assert (
        refusal(api.delete(path))[:2]
        == refusal(api.post(f"{path}/retry"))[:2]
        == (409, "report_not_ended")
    )
    first.server.process.kill()
    ok(api.delete(f"/v1/files/{ok(api.get('/v1/files?purpose=table'))['first_id']}"))

    ok(api.post(f"{path}/cancel"))
    report = report_when(api, report)
    assert [report["summary"][each] for each in ("answered", "failed", "not_run")] == [2, 1, 1]
    ok(api.delete(f"/v1/files/{report['error_file_id']}"))
    assert [row[1] for row in ok(api.get(f"{path}/rows"))["rows"]] == ["ONE", "", "", "TWO"]

    site.release.set()
    site.asked.clear()
    retry = ok(api.post(f"{path}/retry", headers={"Idempotency-Key": "again"}))
    assert ok(api.post(f"{path}/retry", headers={"Idempotency-Key": "again"}))["id"] == retry["id"]
    ok(api.delete(path))
    assert report_when(api, retry)["summary"]["answered"] == 4
    assert sorted(site.asked) == ["flaky", "held"]
    assert content(api, retry).text.splitlines()[:3] == [
        "id,text,answer",
        "001,one,ONE",
        "002,held,HELD",
    ]
    assert refusal(api.post(f"/v1/reports/{retry['id']}/retry"))[0] == 400
    assert (
        refusal(api.get(path))[:2]
        == refusal(api.get(f"{path}/content"))[:2]
        == (404, "report_not_found")
    )
    listed = ok(api.get("/v1/reports", params={"filename": "É ", "limit": 1}))
    assert [each["id"] for each in listed["data"]] == [retry["id"]]
    rest = ok(api.get("/v1/reports", params={"filename": "É ", "after": listed["last_id"]}))
    assert (rest["data"], rest["has_more"]) == ([], False)
    assert not list(site.folder.rglob(f"{report['input_file_id']}*"))

    (recipe,) = site.folder.rglob(f"{retry['input_file_id']}.recipe")
    recipe.write_text(recipe.read_text().replace('"tokenizer":"', '"tokenizer":"older'))
    assert refusal(api.post(f"/v1/reports/{retry['id']}/retry"))[:2] == (409, "model_changed")
    (copy,) = site.folder.rglob(f"{retry['input_file_id']}.table")
    copy.write_text(table_of("one"))
    assert "damaged" in refusal(api.get(f"/v1/reports/{retry['id']}/content"))[2]


def test_tenants_are_kept_apart_and_within_their_limits(site):
    small, elsewhere, metered = (site.ops.with_key(f"{name}-key") for name in list(TENANTS)[1:])
    later = {
        "file_id": upload(small, table_of("one")),
        "prompt": PROMPT,
        "start_at": time.time() + 999,
    }

    def start(api, key=None, **settings):
        headers = {"Idempotency-Key": key} if key else {}
        return api.post("/v1/reports", json=later | settings, headers=headers)

    with ThreadPoolExecutor(2) as pool:
        report, repeat = (ok(each) for each in pool.map(start, [small] * 2, "kk"))
    stored = ok(small.get("/v1/files"))["stored_bytes"]
    assert report["id"] == repeat["id"] and report["start_at"] == later["start_at"]
    assert refusal(start(small, "k", prompt="{id}"))[1] == "idempotency_key_reused"
    assert start(small).json()["error"]["reason"] == "max_batches"
    assert refusal(start(small, system="x" * 2000))[1] == "storage_full"
    assert ok(small.get("/v1/files"))["stored_bytes"] == stored

    path = f"/v1/reports/{report['id']}"
    for method, ending in [
        ("GET", ""),
        ("GET", "/rows"),
        ("GET", "/content"),
        ("POST", "/cancel"),
        ("POST", "/retry"),
        ("DELETE", ""),
    ]:
        assert refusal(site.ops.request(method, path + ending))[1] == "report_not_found"
    assert (
        refusal(start(site.ops))[1]
        == refusal(start(site.ops, file_id=report["input_file_id"]))[1]
        == "file_not_found"
    )
    assert ok(site.ops.get("/v1/reports"))["data"] == []
    assert refusal(start(elsewhere, model="tiny"))[1] == "model_not_found"

    body = {"file_id": upload(metered, table_of("one")), "prompt": PROMPT}
    assert ok(metered.post("/v1/reports/estimate", json=body))["tokens_left"] == 10
    ok(metered.post("/v1/reports/trial", json=body))
    for route in ("/v1/reports", "/v1/reports/trial"):
        assert refusal(metered.post(route, json=body))[1] == "budget_exceeded"
