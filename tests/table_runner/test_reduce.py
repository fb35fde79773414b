"""`--reduce` combines every answer exactly once, however many rounds that takes."""

import json
import random
import re

import pytest

from fairlane.schemas.errors import FatalError
from fairlane.table_runner.spec import RunSpec

from .desk import Stopped, stop
from .scripted import words_in

SUM = {"reduce": "Add:\n{answers}"}


def adder(prompt):
    """Repeats a row, and answers a reduce with the sum of its numbers, at some length."""
    if not prompt.startswith("Add"):
        return None if "bad" in prompt else prompt
    return f"{sum(map(int, re.findall(r'[0-9]+', prompt)))} is the sum of them all"


def reduces(prompts):
    return [each for each in prompts if each.startswith("Add")]


@pytest.fixture
def desk(desk):
    desk.service.answer, desk.service.context = adder, 200
    return desk


def test_five_thousand_answers_become_one_and_a_new_row_recomputes_few_chunks(desk):
    texts = [f"{n} tickets came in" for n in range(5000)]
    first = reduces(desk.run(texts, max_tokens=9, **SUM))
    assert desk.rows("digest.csv") == [{"answer": adder(f"Add {12_497_500}"), "rows": "5000"}]
    limit = desk.reduction.max_tokens
    assert desk.reduction.rounds >= 3 and 200 < len(first) < 400
    assert max(map(words_in, desk.service.ran)) + limit <= 200
    assert desk.run(texts, max_tokens=9, **SUM) == []
    texts.insert(1234, "1000000 more")
    del texts[4001]
    assert len(reduces(desk.run(texts, max_tokens=9, **SUM))) <= 12
    assert desk.answers("digest.csv") == [adder(f"Add {12_497_500 + 1_000_000 - 4000}")]


@pytest.mark.parametrize("seed", range(4))
def test_it_ends_and_fits_even_if_every_answer_is_as_long_as_it_can_be(desk, seed):
    draw = random.Random(seed)
    desk.service.context = draw.randrange(80, 160)
    # The model writes one token, and the text then has three.
    desk.service.answer = lambda p: "x\ny\nz " * 999 if p.startswith("Add") else f"{p} " * int(p)
    texts = [str(draw.randrange(1, 160)) for _ in range(draw.randrange(1, 60))]
    desk.run(texts, **SUM)
    (group,) = desk.reduction.groups
    assert (group.problem, group.is_cut_short, group.rows) == (None, True, len(texts))
    asked = [each for each in desk.service.ran if each["messages"][0]["content"].startswith("Add")]
    assert all(words_in(each) + each["max_tokens"] <= desk.service.context for each in asked)


def test_an_answer_that_is_too_long_for_one_request_goes_in_pieces(desk):
    desk.service.answer = lambda p: adder(p) if "Add" in p else " ".join(map(str, range(190)))
    desk.run("a", **SUM)
    assert desk.answers("digest.csv") == [adder(f"Add {sum(range(190))}")]


def test_each_group_gets_a_result_and_says_what_it_left_out(desk):
    rows = [("web", "1"), ("=app", "2"), (" web ", "3"), ("web", "bad"), ("ops", "bad"), ("x", "")]
    prompts = desk.run(rows, reduce="Add for {team}:\n{answers}", group_by="Team")
    assert reduces(prompts) == ["Add for web:\n- 1\n- 3", "Add for =app:\n- 2"]
    none = "None of its rows has an answer."
    assert [list(row.values()) for row in desk.rows("digest.csv")] == [
        ["web", adder("Add 4"), "2", "1", ""],
        ["'=app", adder("Add 2"), "1", "0", ""],
        ["ops", "", "0", "1", none],
        ["x", "", "0", "1", none],
    ]
    assert desk.reduction.left_out == 3


def test_the_pieces_of_each_split_document_are_combined(desk):
    desk.service.answer = lambda prompt: adder(f"Add {prompt}")
    rows = [("long.txt", " ".join(f"Item {n}." for n in range(300))), ("short.txt", "Item 7.")]
    how = {"long": "split", "max_tokens": 20, "group_by": "team", **SUM}
    desk.run(rows, **how)
    assert desk.answers("digest.csv") == [adder(f"Add {sum(range(300))}"), adder("Add 7")]
    assert (len(desk.rows()) > 4, desk.run(rows, **how)) == (True, [])


def test_a_schemas_field_can_name_the_groups_of_a_document(desk):
    def classify(prompt):
        fields = {"gist": f"{prompt}\nmore", "topic": "odd" if prompt in "13" else "even"}
        return json.dumps(fields) if prompt.isdigit() else adder(prompt)

    desk.service.answer, desk.digest = classify, "digest.md"
    schema = {"properties": {"gist": {}, "topic": {}}}
    prompts = desk.run([*"123", "bad"], schema=schema, group_by="topic", **SUM)
    assert reduces(prompts)[0] == "Add:\n- 1\n  more\n- 3\n  more"
    sections = f"## odd\n\n{adder('Add 4')}\n\n## even\n\n{adder('Add 2')}\n"
    assert ((desk.folder / "digest.md").read_text(), desk.reduction.left_out) == (sections, 1)


def test_a_failed_chunk_fails_only_its_group_and_is_all_that_is_sent_again(desk):
    rows = [("a", f"{n} and so on") for n in range(100)] + [("b", "7")]
    desk.service.answer = lambda prompt: None if "- 50 and" in prompt else adder(prompt)
    desk.run(rows, group_by="team", **SUM)
    assert [row["error"] for row in desk.rows("digest.csv")] == ["It was refused.", ""]
    desk.service.answer = adder
    assert len(desk.run(rows, group_by="team", **SUM)) == 2
    assert desk.answers("digest.csv") == [adder("Add 4950"), adder("Add 7")]


def test_a_run_that_is_stopped_in_a_later_round_carries_on_there(desk):
    texts = [f"{n} and so on" for n in range(100)]

    def stop_in_round_two(status):
        desk.service.is_paused = status.round >= 1 and status.done == status.total
        if status.round == 2:
            stop()

    with pytest.raises(Stopped):
        desk.run(texts, show=stop_in_round_two, **SUM)
    desk.service.is_paused, batches = False, len(desk.service.batches)
    assert (len(desk.run(texts, **SUM)), len(desk.service.batches)) == (1, batches)
    assert desk.answers("digest.csv") == [adder("Add 4950")]


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"reduce": "Add them"}, "--reduce needs {answers}"),
        ({"reduce": "{answers} {text}"}, "--reduce names {text}"),
        ({"group_by": "team"}, "--group-by goes with --reduce"),
        ({**SUM, "embed": True}, "--reduce does not go with --embed"),
        ({**SUM, "group_by": "tean"}, "'team', 'text', 'answer'"),
        ({**SUM, "reduce_max_tokens": 100}, "can be at most 64"),
        ({"reduce": "word " * 150 + "{answers}"}, "leaves no room"),
    ],
    ids=range(7),
)
def test_a_wrong_reduce_is_refused_before_any_work(desk, spec, complaint):
    with pytest.raises(FatalError, match=re.escape(complaint)):
        desk.run("1", **spec)
    assert (desk.service.batches, list(desk.folder.glob("*.fairlane"))) == ({}, [])


def test_the_batch_format_has_no_reduce():
    with pytest.raises(FatalError, match="--reduce goes with --prompt"):
        RunSpec(**SUM)
