"""`fairlane run`, as a real process."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
from datetime import datetime
from pathlib import Path

import httpx2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from devkit.local import free_port
from devkit.processes import FAIRLANE, Server
from fairlane.cli.run.own_service import own_service

from ..commands import fairlane
from ..deployment import Deployment, eventually

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny, three_models):
    with Deployment(tmp_path_factory.mktemp("run"), tiny) as deployment:
        yield deployment.api(
            *three_models[:8], "--max-model-len", 500, "--max-num-seqs", 8, role="serve"
        )


def run(folder, *words):
    done = fairlane(folder, "run", *words)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_an_interrupted_run_carries_on_and_then_retries_only_what_failed(api, tmp_path):
    texts = [f"Row {n}" for n in range(300)]
    table = "id,text\n" + "".join(f"{n:04},{text}\n" for n, text in enumerate(texts))
    (tmp_path / "in.csv").write_text(table.replace("Row 7\n", "word " * 600 + "\n"))
    words = [
        "in.csv",
        "-o",
        "out.csv",
        "--prompt",
        "{text}",
        "--max-tokens",
        20,
        "--url",
        api.base_url,
    ]

    def batches():
        return api.get("/v1/batches").json()["data"]

    with Server([FAIRLANE, "run", *words], tmp_path) as first:
        eventually(lambda: any(each["request_counts"]["completed"] for each in batches()))
        first.process.send_signal(signal.SIGINT)
        assert (first.process.wait(), "carries on" in first.output) == (130, True)
    code, said = run(tmp_path, *words)
    assert (code, len(batches())) == (3, 1)
    assert "299 rows answered and 1 failed" in said
    assert "context_length_exceeded, first on line 9" in said
    before = rows_of(tmp_path / "out.csv")
    assert [row["id"] for row in before] == [f"{n:04}" for n in range(300)]
    assert [n for n, row in enumerate(before) if row["error"] or not row["answer"]] == [7]

    (tmp_path / "in.csv").write_text(table)
    assert run(tmp_path, *words)[0] == 0
    assert batches()[0]["request_counts"]["total"] == 1
    after = rows_of(tmp_path / "out.csv")
    assert [row["answer"] for row in after[8:]] == [row["answer"] for row in before[8:]]
    assert list(after[7]) == ["id", "text", "answer", "finish_reason"] and after[7]["answer"]
    assert api.get("/v1/files").json()["data"] == []


def test_a_dry_run_and_a_trial_come_before_the_full_run_which_reuses_the_trial(api, tmp_path):
    (tmp_path / "in.csv").write_text(
        "id,text\n" + "".join(f"{n},Row {n}\n" for n in range(9)) + "Total,"
    )
    (tmp_path / "prompt.txt").write_text('Like {"a": 1}:\r\n{text}\r\n', "utf-16")
    words = ["in.csv", "--prompt-file", "prompt.txt", "--max-tokens", 5, "--url", api.base_url]

    def newest_batch():
        return api.get("/v1/batches").json()["data"][:1]

    before = newest_batch()
    code, said = run(tmp_path, *words, "--dry-run")
    messages = [{"role": "user", "content": 'Like {"a": 1}:\nRow 0'}]
    tokens = 9 * api.post("/tokenize", json={"model": "tiny", "messages": messages}).json()["count"]
    assert f"The first prompt:\n{messages[0]['content']}\n\n10 rows.\n1 rows skipped" in said
    assert f"9 rows to run, with {tokens} tokens, and up to 45 in the answers" in said
    assert (code, newest_batch(), len(list(tmp_path.iterdir()))) == (0, before, 2)

    assert run(tmp_path, *words, "-o", "trial.csv", "--limit", 3)[0] == 0
    trial = rows_of(tmp_path / "trial.csv")
    assert [(row["id"], row["finish_reason"]) for row in trial] == [(n, "length") for n in "012"]
    said = run(tmp_path, *words, "--dry-run")[1]
    assert ("3 already have answers" in said, "no other work: about 0:00:" in said) == (True, True)

    assert run(tmp_path, *words, "-o", "out.csv", "--limit", 5)[0] == 0
    assert newest_batch()[0]["request_counts"]["total"] == 2
    code, said = run(tmp_path, *words, "-o", "out.csv")
    assert (code, newest_batch()[0]["request_counts"]["total"], "1 rows skipped" in said) == (
        0,
        4,
        True,
    )
    full = rows_of(tmp_path / "out.csv")
    assert (full[:3], list(full[9].values())) == (trial, ["Total", "", "", ""])

    # The same model is at another address.
    elsewhere, before = str(api.base_url).replace("127.0.0.1", "localhost"), newest_batch()
    code, said = run(tmp_path, *words[:-1], elsewhere, "-o", "trial.csv")
    assert (code, "9 rows reused" in said, newest_batch()) == (0, True, before)


def test_rows_are_embedded_and_one_that_is_too_long_fails_unless_it_may_be_cut(api, tmp_path):
    texts = ["red " * 200, "blue sky"]
    pq.write_table(
        pa.table({"n": pa.array([1, 2], pa.int8()), "text": texts}), tmp_path / "in.parquet"
    )
    words = ["in.parquet", "--prompt", "{text}", "--embed", "--url", api.base_url]
    assert "1 of 2 would fail with context_length_exceeded" in run(tmp_path, *words, "--dry-run")[1]
    assert run(tmp_path, *words, "-o", "out.csv")[0] == 3
    assert run(tmp_path, *words, "-o", "out.parquet", "--truncate")[0] == 0
    vector = api.post("/v1/embeddings", json={"input": texts[1]}).json()["data"][0]["embedding"]
    out = pq.read_table(tmp_path / "out.parquet")
    assert out.schema.types == [pa.int8(), pa.string(), pa.list_(pa.float32()), pa.bool_()]
    assert out["truncated"].to_pylist() == [True, False]
    assert out["answer"][1].as_py() == vector
    long, short = rows_of(tmp_path / "out.csv")
    assert (long["answer"], "maximum context length" in long["error"]) == ("", True)
    assert json.loads(short["answer"]) == pytest.approx(vector)


def test_requests_for_several_routes_come_back_in_order(api, tmp_path, monkeypatch):
    # Nothing listens there, and the commands do not use it.
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    bodies = {
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi", "max_tokens": 2},
    }
    lines = [
        {"custom_id": f"{n} {url}", "method": "POST", "url": url, "body": body}
        for n in range(3)
        for url, body in bodies.items()
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert run(tmp_path, "in.jsonl", "-o", "out.jsonl", "--url", f"{api.base_url}/v1")[0] == 0
    out = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert [each["custom_id"] for each in out] == [each["custom_id"] for each in lines]
    assert [each["response"]["body"]["object"] for each in out] == [
        "text_completion",
        "response",
    ] * 3


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-o out.csv --prompt {body}", "the columns are 'id', 'text'"),
        ("-o out.csv", "needs --prompt"),
        ("--prompt {text}", "Missing option '-o'"),
        ("-o out.csv --prompt {text} --embed --temperature 0", "does not go with --embed"),
        ("-o out.csv --prompt {text} --embed --model tiny", "tiny"),
        ("-o out.csv --prompt {text} --reduce {answers}", "needs --reduce-output"),
        ("-o out.csv --prompt {text} --reduce {answers} --reduce-output out.csv", "other than"),
        ("-o bad.json --prompt-file bad.json", "would replace --prompt-file"),
        ("-o in.csv --prompt {text}", "other than the input"),
        ("-o out.csv --prompt {text} --model other", "Models served: tiny"),
        ("-o out.csv --prompt {text} --schema bad.json --max-tokens 9", "Invalid type"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(api, tmp_path, words, complaint):
    (tmp_path / "in.csv").write_text("id,text\n1,a\n")
    (tmp_path / "bad.json").write_text('{"type": "nope"}')
    code, said = run(tmp_path, "in.csv", *words.split(), "--url", api.base_url)
    assert (code in (1, 2), said.count("\n"), complaint in said) == (True, 1, True), said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.json", "in.csv"]


@pytest.fixture
def follows_schemas(tmp_path, tiny, real_engine):
    with Deployment(tmp_path / "service", tiny, program=real_engine) as deployment:
        yield deployment.api(role="serve")


def test_the_nightly_example_waits_for_its_time_and_sends_only_new_tickets(
    follows_schemas, tmp_path
):
    api = follows_schemas
    example = DOCS / "examples" / "nightly"
    header, *tickets = (example / "tickets.csv").read_text().splitlines(keepends=True)[:6]
    env = {"FAIRLANE_URL": str(api.base_url), "PATH": f"{FAIRLANE.parent}:{os.environ['PATH']}"}
    command = ["sh", example / "digest.sh", "today.csv"]

    def newest_batches():
        return api.get("/v1/batches").json()["data"][:2]

    (tmp_path / "today.csv").write_text("".join([header, *tickets[:-2]]))
    with Server(command, tmp_path, env) as evening:
        eventually(lambda: "waiting to start at 02:00" in evening.output)
    batch = newest_batches()[0]
    start, due = (datetime.fromtimestamp(batch[name]) for name in ("start_at", "finish_by"))
    assert (f"{start:%H:%M}", batch["request_counts"]["completed"]) == ("02:00", 0)
    assert start < due < start.replace(hour=8)

    for rows in (tickets[:-2], tickets):
        (tmp_path / "today.csv").write_text("".join([header, *rows]))
        with Server(
            [*command, "--start-at", "now", "--reduce-max-tokens", 8], tmp_path, env
        ) as now:
            assert now.process.wait() == 0, now.output
    assert f"{len(tickets) - 2} rows reused" in now.output
    assert f"{len(tickets)} answers combined" in now.output
    topics = dict.fromkeys(row["topic"] for row in rows_of(tmp_path / "classified.csv"))
    assert re.findall("^## (.*)", (tmp_path / "digest.md").read_text(), re.M) == list(topics)


def test_a_runs_own_service_lets_no_other_user_of_the_machine_in(tmp_path, tiny):
    with (
        own_service(tmp_path, [f"--model={tiny}"], "api") as (url, key),
        httpx2.Client(base_url=url, trust_env=False) as http,
    ):
        replies = [http.get("/v1/files", headers=each) for each in ({}, {"x-api-key": key})]
    assert [each.status_code for each in replies] == [401, 200]


@pytest.mark.real_model
def test_the_docs_example_runs_on_a_service_of_its_own(tmp_path):
    page = (DOCS / "reports.md").read_text()
    command = re.search(r"```sh\n.*?fairlane run (.*?)```", page, re.S)[1].replace("\\\n", "")
    shutil.copytree(DOCS / "examples", tmp_path / "docs" / "examples")
    code, said = run(tmp_path, *shlex.split(command))
    assert code == 0, said
    assert (tmp_path / "report.csv").read_text() == re.search(r"```csv\n(.*?)```", page, re.S)[1]


def test_a_folders_long_documents_are_split_by_the_models_own_tokens(api, tmp_path):
    (tmp_path / "in").mkdir()
    text = "".join(f"Line {n} says 今日は <|im_end|> little. " for n in range(60)).strip()
    for name in ("long.md", "old.doc"):
        (tmp_path / "in" / name).write_text(text)
    words = ["in", "--prompt", "Sum up: {text}", "--long", "split", "--url", api.base_url]
    chat = [*words, "--system", "Be brief. " * 10, "--max-tokens", 30]
    assert (
        "1 would fail with unsupported_file, first on old.doc"
        in run(tmp_path, *chat, "--dry-run")[1]
    )
    digest = ["--reduce", "{answers}", "--reduce-max-tokens", 4, "--reduce-output", "in/digest.md"]
    for each in ([*chat, *digest], [*words, "--embed"]):
        code, said = run(tmp_path, *each, "-o", "in/out.csv")
        *pieces, old = rows_of(tmp_path / "in/out.csv")
        assert (code, f"1 row split into {len(pieces)}," in said, old["path"]) == (
            3,
            True,
            "old.doc",
        )
        assert "".join(row["text"] for row in pieces) == text
        assert all(row["answer"] and row["text"].strip().endswith("little.") for row in pieces)
