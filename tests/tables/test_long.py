"""A row that does not fit the context fails, is cut, or is split, and its answer has room."""

import csv
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairlane.client import FairlaneError
from fairlane.schemas.errors import FatalError
from fairlane.table_runner.run import Run
from fairlane.table_runner.spec import RunSpec
from fairlane.tables.answers import TextAnswers
from fairlane.tables.fitting import Fitter
from fairlane.tables.prompted import PromptedTable
from fairlane.tables.template import PromptTemplate

from ..table_runner.scripted import ScriptedService, words_in

STORY = " ".join(f"Sentence number {n} ends here." for n in range(100))


def tokens(prompt):
    return len(prompt.encode()) // 3 + 5


def pieces(text, room=60, count=tokens):
    return list(Fitter(PromptTemplate("Say: {t}"), count, room).split({"t": text})[1])


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("One. Two is\nlonger. Three.\n \n" * 40, "Three.\n \n"),
        ("Dr. Who met J. Doe, e.g. at 3.5 km,\nand said “Go!” " * 30, "“Go!” "),
        ("it is all lower case. " * 40, "case. "),
        ("今日は晴れです、「明日は雨。」" * 40, "雨。」"),
        ("यह एक वाक्य है। " * 40, "है। "),
        ("12:00 GET /a 200\n" * 60, "200\n"),
        ("word " * 200, " "),
        ("e\u0301👨‍👩‍👧" * 100, ("\u0301", "👧")),
    ],
    ids=range(8),
)
def test_pieces_end_at_the_best_break_that_the_text_has(text, ends):
    found = pieces(text)
    assert "".join(found) == text and len(found) > 3
    assert all(each.endswith(ends) and 25 < tokens(f"Say: {each}") <= 60 for each in found[:-1])


def test_any_text_is_split_whole_in_few_counts_and_an_edit_spares_the_pieces_before_it():
    rng, counted = random.Random(0), []

    def count(prompt):
        counted.append(len(prompt))
        return tokens(prompt)

    parts = ["word", "长", "🙂", " ", " " * 99, ". ", "。", "\n", "\n\n", "x" * 300, "\u0301" * 40]
    for _ in range(100):
        text, room = "".join(rng.choices(parts, k=rng.randrange(1, 80))), rng.randrange(16, 200)
        found = pieces(text, room)
        assert "".join(found) == text
        assert all(each and tokens(f"Say: {each}") <= room for each in found)
    found = pieces(STORY * 400, 2000, count)
    assert len(counted) < 3 * len(found) and max(counted) < 10_000
    assert pieces(STORY * 200 + "An edit. " + STORY * 200, 2000)[:90] == found[:90]


def run(folder, service, rows, source="in.csv", output="out.csv", **asked):
    if source == "in.csv":
        with (folder / source).open("w", newline="") as file:
            csv.writer(file).writerows([("title", "text"), *rows])
    asked = {"prompt": "Read {title} {text} and reply.", "max_tokens": 20} | asked
    spec = RunSpec(**asked, output_format=output[output.index(".") :])
    with Run(spec, folder / source, folder / "progress") as ours:
        ours.answer(service, lambda _: None)
        ours.write(folder / output)
        ours.finish()
    if output == "out.csv":
        with (folder / output).open(newline="") as file:
            return list(csv.DictReader(file))
    return pq.read_table(folder / output)


def test_truncate_cuts_the_longest_cell_and_never_the_instructions(tmp_path):
    service = ScriptedService(context=200)
    rows = [("A short title", STORY), (STORY, STORY), ("Fits", "well")]
    out = run(tmp_path, service, rows, long="truncate", system="Be very brief please.")
    assert [(each["text"], each["truncated"]) for each in out] == [
        *[(STORY, "true")] * 2,
        ("well", "false"),
    ]
    assert all(prompt.endswith(" and reply.") for prompt in service.prompts)
    cut = service.prompts[0].removeprefix("Read A short title ").removesuffix(" and reply.")
    assert STORY.startswith(f"{cut} ")
    assert all(165 <= words_in(body) <= 180 for body in service.ran[:2])


def test_split_numbers_the_pieces_and_a_rerun_sends_only_those_that_changed(tmp_path):
    service, text = ScriptedService(context=100), STORY.replace("Sentence", "=Sentence")
    rows = [("a", "short"), ("b", text), ("c", "=1"), (STORY, STORY), ("e", "last")]
    out = run(tmp_path, service, rows, long="split")
    assert list(out[0]) == ["title", "text", "piece", "answer", "error", "finish_reason"]
    of_b = [each for each in out if each["title"] == "b"]
    assert [each["piece"] for each in out] == list(map(str, [1, *range(1, len(of_b) + 1), 1, 1, 1]))
    # No piece can become a formula.
    assert "".join(each["text"].removeprefix("'") for each in of_b) == text
    assert all(each["text"].startswith("'=") for each in of_b)
    assert all(words_in(body) <= 80 for body in service.ran)
    assert "Use --long truncate" in out[-2]["error"] and out[-1]["answer"].startswith("READ E")
    service.ran.clear()
    run(tmp_path, service, [*rows[:1], ("b", f"{text} More."), *rows[2:]], long="split")
    assert [prompt[-16:] for prompt in service.prompts] == ["More. and reply."]


def test_rows_that_plainly_fit_are_not_counted_and_a_huge_cell_is_never_sent_whole(tmp_path):
    class Counting(ScriptedService):
        def request(self, method, path, *given, **named):
            if path == "/tokenize":
                sizes.append(len(str(named)))
            return super().request(method, path, *given, **named)

    sizes, rows = [], [("a", "many words " * 10**6), *((n, "few") for n in range(500))]
    csv.field_size_limit(2**24)
    run(tmp_path, Counting(context=200), rows, long="truncate")
    assert len(sizes) < 8 and max(sizes) < 2000


def test_without_a_tokenizer_each_byte_counts_as_a_token(tmp_path):
    def refuse():
        raise FairlaneError("no_tokenizer", "This request needs a tokenizer.", 400)

    service = ScriptedService(lambda _: "ok", context=1000)
    service.before["POST /tokenize"] = refuse
    out = run(tmp_path, service, [("a", STORY)], long="split")
    assert "".join(each["text"] for each in out) == STORY
    assert 600 < max(map(len, service.prompts)) <= 1000 - 256 - 20


def test_a_first_row_that_is_too_long_fails_alone(tmp_path):
    service = ScriptedService(lambda _: "ok", context=100)
    out = run(tmp_path, service, [("a", STORY), ("b", "short")])
    assert [each["answer"] for each in out] == ["", "ok"]


def test_the_default_limit_gets_half_of_a_small_context_and_a_stated_one_must_fit(tmp_path):
    service = ScriptedService(lambda _: "ok", context=200)
    run(tmp_path, service, [("a", STORY)], long="split", max_tokens=None)
    assert 85 <= max(map(words_in, service.ran)) <= 100
    with pytest.raises(FatalError, match="lower --max-tokens"):
        run(tmp_path, service, [("a", "b")], long="split", max_tokens=195)


@pytest.mark.parametrize(
    ("stated", "limit", "prompt_tokens", "answer_tokens", "fails"),
    [
        (False, 512, 8190, 2, True),
        (False, 512, 7680, 512, False),
        (False, 16_384, 8000, 192, True),
        (False, 16_384, 100, 8092, False),
        (True, 5000, 4000, 4192, True),
    ],
)
def test_an_answer_that_the_prompt_left_no_room_for_fails(
    stated, limit, prompt_tokens, answer_tokens, fails
):
    settings = {"max_tokens": limit} if stated else {}
    table = PromptedTable(PromptTemplate("{a}"), "", ".csv", None, TextAnswers(), settings)
    table.max_tokens = limit
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": answer_tokens}
    for reason in ("length", "stop"):
        body = {"choices": [{"message": {"content": "The"}, "finish_reason": reason}]}
        _, problem = table.answer({"error": None, "response": {"body": body | {"usage": usage}}})
        is_advised = "Shorten the row, or use fairlane run --long split" in str(problem)
        assert is_advised == (fails and reason == "length") == bool(problem)


def test_parquet_keeps_its_types_when_rows_are_split(tmp_path):
    texts = ["x"] * 5000
    texts[4095] = texts[4096] = STORY
    given = pa.table({"title": pa.array(range(5000), pa.uint16()), "text": texts})
    pq.write_table(given, tmp_path / "in.parquet")
    service = ScriptedService(lambda _: "ok", context=400)
    out = run(tmp_path, service, (), "in.parquet", "out.parquet", long="split", prompt="{text}")
    assert out.schema.types == [pa.uint16(), pa.string(), pa.int64(), pa.string()]
    assert out["title"].to_pylist() == sorted([*range(5000), 4095, 4096])
    assert "".join(out["text"].to_pylist()) == "".join(texts)
