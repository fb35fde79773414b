"""An answer is reused only for the model that gave it, and a row without one has failed."""

import io
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fairlane.schemas.errors import FatalError
from fairlane.table_runner import old_progress, rounds
from fairlane.table_runner.inputs import BatchInput, RowRequest
from fairlane.table_runner.models import ServedModel
from fairlane.table_runner.progress import Progress
from fairlane.table_runner.rounds import Round
from fairlane.table_runner.spec import RunSpec

from ..deployment import Deployment
from ..tables.test_tables import answered, write
from .scripted import ScriptedService
from .test_run import rows_of, run

SAMPLE = Path(__file__).with_name("samples") / "315dde0"
# Its prompt opens a thought, which the quick engine never closes.
THINKER = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>\n"


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny):
    """`twin` has the files of `tiny`, and `thinker` has another template."""
    (template := tmp_path_factory.mktemp("reuse") / "thinker.jinja").write_text(THINKER)
    flags = [
        word
        for name, given in (("tiny", ""), ("twin", ""), ("thinker", template))
        for word in ("--model", tiny, "--served-model-name", name, "--chat-template", given)
    ]
    with Deployment(template.parent, tiny) as deployment:
        yield deployment.api(*flags, "--max-model-len", 500, role="serve")


def words_for(api, model, output="out.csv"):
    return ["in.csv", "-o", output, "--prompt", "{text}", "--model", model, "--url", api.base_url]


def rows_sent(api):
    return api.get("/v1/batches").json()["data"][0]["request_counts"]["total"]


def test_a_trial_is_reused_by_its_model_whatever_that_is_called(api, tmp_path):
    (tmp_path / "in.csv").write_text("text\na\nb\na\nd\n")
    api.set_policy(aliases={"default": "tiny"})
    words = [*words_for(api, "default"), "--max-tokens", 4]
    trial = [*words_for(api, "default", "trial.csv"), "--max-tokens", 4, "--limit", 3]
    assert run(tmp_path, *trial)[0] == 0

    api.set_policy(aliases={"default": "thinker"})
    code, said = run(tmp_path, *words)
    assert (code, rows_sent(api), "reused" in said) == (3, 3, False)
    assert "0 rows answered and 4 failed" in said and "would fail again" in said
    assert "answers are kept" not in said
    error = "The tokens ran out before the answer began. Raise --max-tokens."
    assert {(row["answer"], row["error"]) for row in rows_of(tmp_path / "out.csv")} == {("", error)}

    code, said = run(tmp_path, *words_for(api, "twin"), "--max-tokens", 4)
    assert (code, rows_sent(api), "3 rows reused" in said) == (0, 1, True)


def test_the_progress_of_315dde0_is_used_for_the_model_that_its_replies_name(api, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,a\n2,b\n3,a\n")
    shutil.copytree(SAMPLE, tmp_path / "out.csv.fairlane")
    api.set_policy(aliases={"default": "thinker"})
    said = run(tmp_path, *words_for(api, "default"), "--dry-run")[1]
    assert "2 rows to run" in said
    api.set_policy(aliases={"default": "tiny"})
    code, said = run(tmp_path, *words_for(api, "default"))
    assert (code, "3 rows answered" in said, "3 rows reused" in said) == (0, True, True)
    with closing(sqlite3.connect(tmp_path / "out.csv.fairlane" / "progress.sqlite")) as db:
        assert not old_progress.is_present(db)
    assert "3 rows reused" in run(tmp_path, *words_for(api, "tiny"))[1]


def test_answers_are_not_reused_across_precisions_or_generation_defaults(tmp_path, tiny):
    (tmp_path / "in.csv").write_text("text\na\n")
    settings = [[], ["--quantization", "int8"], ["--override-generation-config", '{"top_k": 3}']]
    with Deployment(tmp_path / "services", tiny) as deployment:
        starting = [
            deployment.start("serve", "--data-dir", f"data{n}", "--dtype", "float32", *flags)
            for n, flags in enumerate(settings)
        ]
        apis = list(map(deployment.connect, starting))
        cards = [each.get("/v1/models").json()["data"][0]["fingerprint"] for each in apis]
        said = [run(tmp_path, *words_for(each, "tiny"), "--max-tokens", 2) for each in apis[:2]]
    assert [(code, "reused" in text) for code, text in said] == [(0, False)] * 2
    assert [{part for part in each if each[part] != cards[0][part]} for each in cards[1:]] == [
        {"precision"},
        {"defaults"},
    ]


def model(root="m", weights="w", service="here", thinks=False, **adapter):
    fingerprint = {"config": "c", "weights": weights, **adapter}
    return ServedModel(root, "generate", fingerprint, thinks, service=service)


@pytest.mark.parametrize(
    ("history", "is_reused"),
    [
        ([model(), model(root="renamed", service="there")], True),
        ([model(), model(weights="tuned")], False),
        ([model(), model(weights="tuned"), model()], True),
        ([model(), model(root="sql", adapter="a")], False),
        ([model(root="sql", adapter="a"), model()], False),
        ([model(adapter="a"), model(adapter="b")], False),
        ([model(adapter="a"), model(root="renamed", adapter="a")], True),
        ([model(root="sql", adapter=None), model(root="chat", adapter=None)], False),
        # With no worker up, a gateway does not know the weights.
        ([model(), model(weights=None)], True),
        ([model(), model(weights=None), model(weights="tuned")], False),
        ([model(weights=None), model(), model(weights="tuned")], False),
        # Nor does anyone know an upstream's.
        ([model(weights=None), model(weights=None)], True),
        ([model(weights=None), model(weights=None, root="other")], False),
        ([model(weights=None), model(weights=None, service="there")], False),
    ],
)
def test_which_models_count_as_the_same(tmp_path, history, is_reused):
    with closing(Progress(tmp_path)) as progress:
        rows = Round(progress, 0, [RowRequest("/a", b"{}", 1)])
        rows.assign({"name": history[0]})
        rows.keep([(each.key, each.model, b"{}") for each in next(rows.missing(1))])
        for each in history[1:]:
            rows.assign({"name": each})
        assert rows.left()[0] != is_reused


@pytest.mark.parametrize(("root", "left"), [("m", 0), ("other", 1)])
def test_the_answers_and_the_batch_of_69a5e32_are_taken_over(tmp_path, root, left):
    shutil.copy(Path(__file__).parents[1] / "samples" / "v1" / "progress.sqlite", tmp_path)
    service = ScriptedService()
    with closing(Progress(tmp_path)) as progress:
        key = progress.one("SELECT key FROM sent")
        service.files["f"] = (
            b'{"custom_id": "%s", "body": {"messages": [{"content": "a"}]}}' % key.encode()
        )
        service.add_batch("b", "f", root)
        service.work()
        old_progress.collect(service, progress)
        rows = Round(progress, 0, [RowRequest("/a", b"{}", 1), RowRequest("/b", b"{}", 2)])
        rows.assign({"m": model()})
        old_progress.borrow(rows, tmp_path, RunSpec(), "", lambda _: False)
        assert (next(rows.outcomes()), rows.left()[0], service.files) == (
            (1, {"done": True}),
            left,
            {},
        )


@pytest.mark.parametrize(("thinks", "limit"), [(False, 512), (True, 16_384), (None, 16_384)])
def test_a_model_that_may_think_gets_room_for_it(thinks, limit):
    assert RunSpec(prompt="{text}").for_model(thinks).max_tokens == limit


def test_an_empty_or_cut_answer_is_a_failure(tmp_path):
    texts = [(None, "length"), (" \n", "stop"), ("<think>Hm", "length"), ("12", "length")]
    results = [answered(*each) for each in [*texts, ("12", "stop")]]
    summary = write(tmp_path / "o.csv", b"text" + b"\na" * 5, results, schema={"type": "integer"})
    assert (summary.answered, summary.failures) == (1, {"no_answer": 3, "cut_short": 1})
    assert summary.worth_retrying == 0


def test_a_request_whose_reply_holds_only_a_thought_has_failed(tmp_path):
    def result(status=200, **body):
        return {"error": None, "response": {"status_code": status, "body": body}}

    def chat(**message):
        return result(choices=[{"message": message, "finish_reason": "length"}])

    def summary_of(*results, **body):
        line = {"custom_id": "id", "url": "/v1/responses", "body": body}
        (request,) = BatchInput().requests(io.BytesIO(json.dumps(line).encode()))
        return BatchInput().write(tmp_path / "o", lambda: ((request.source, r) for r in results))

    thoughts = summary_of(
        chat(content=None, reasoning="Hm"),
        result(output=[{"type": "reasoning"}], incomplete_details={"reason": "max_output_tokens"}),
        result(content=[{"type": "thinking"}], stop_reason="max_tokens"),
    )
    assert (thoughts.failures, thoughts.worth_retrying) == ({"no_answer": 3}, 3)
    blanks = [
        result(content=[{"type": "thinking"}, {"type": "text", "text": "\n"}]),
        result(output=[{"type": "message", "content": [{"type": "output_text", "text": ""}]}]),
    ]
    for body in ({"temperature": 0}, {"seed": 1}):
        repeatable = summary_of(*blanks, **body)
        assert (repeatable.failures, repeatable.worth_retrying) == ({"no_answer": 2}, 0)
    others = summary_of(
        chat(content=None, tool_calls=[{}]),
        result(output=[{"type": "reasoning"}, {"type": "function_call"}]),
        result(choices=[{"text": "", "finish_reason": "stop"}]),
        result(400, error={"code": "context_length_exceeded", "message": ""}),
        result(503, error={"code": "upstream_error", "message": ""}),
    )
    assert (others.answered, others.worth_retrying) == (3, 1)


def test_work_is_split_by_rows_bytes_and_route_and_is_not_done_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_ROWS", 3)
    monkeypatch.setattr(rounds, "MAX_FILE_BYTES", 1000)
    bodies = [("/a", b"{}")] * 4 + [("/b", b"{}"), ("/a", b'{"x": "%s"}' % (b"y" * 800))]

    def opened():
        requests = (RowRequest(*each, n, is_sampled=True) for n, each in enumerate(bodies))
        rows = Round(Progress(tmp_path / "work"), 0, requests)
        rows.assign({"m": model()})
        return rows

    rows = opened()
    with pytest.raises(FatalError, match="another run"):
        Progress(tmp_path / "work")
    batches = list(iter(rows.new_batch, None))
    keys = [[json.loads(line)["custom_id"] for line in rows.lines(each)] for each in batches]
    assert [(p.url, len(k)) for p, k in zip(batches, keys, strict=True)] == [
        ("/a", 3), ("/a", 1), ("/b", 1), ("/a", 1)
    ]  # fmt: skip
    results = [({"custom_id": key, "response": None}, b"{}") for key in keys[0][:2]]
    rows.finish(batches[0], results, lambda result: result is results[1][0])
    rows.progress.close()
    del bodies[-1]
    rows = opened()
    resumed = list(map(rows.resume, rows.progress.pending_batches()))
    assert (rows.left(), resumed) == ((4, 4), [True, True, False])
    assert len(list(rows.lines(rows.new_batch()))) == 2
    rows.progress.close()
