"""A run computes nothing that an earlier one has, and keeps nothing that it no longer needs."""

import errno
import hashlib
import io
import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from fairlane.schemas.errors import FatalError
from fairlane.table_runner import offline, rounds
from fairlane.table_runner.models import service_id
from fairlane.table_runner.spec import RunSpec

from ..tables.test_tables import answered
from .desk import Stopped, stop


def test_only_new_and_changed_rows_are_sent_and_equal_ones_once(desk):
    assert desk.run("abab") == ["a", "b"]
    assert (desk.answers(), desk.last.rows.reused, desk.last.rows.repeated) == (list("ABAB"), 0, 2)
    assert desk.run("cbd") == ["c", "d"]
    assert (desk.answers(), desk.last.rows.reused, desk.last.rows.tokens) == (list("CBD"), 1, 2)
    assert (desk.run("dcba"), desk.service.files) == (["a"], {})


@pytest.mark.parametrize(
    "change",
    [{"prompt": "{text}?"}, {"system": "s"}, {"max_tokens": 9}, {"temperature": 1}, {"schema": {}}],
    ids=lambda change: next(iter(change)),
)
def test_another_prompt_or_setting_reuses_nothing(desk, change):
    desk.run("12")
    assert len(desk.run("12", **change)) == 2


def test_the_folder_shrinks_with_the_input(desk):
    texts = [f"{n} " + "x" * 500 for n in range(1000)]
    desk.run(texts)
    size = (file := desk.folder / "out.csv.fairlane" / "progress.sqlite").stat().st_size
    assert desk.run(texts[::10]) == []
    assert file.stat().st_size < size / 3


def test_a_sample_stays_with_its_row_and_each_output_draws_its_own(desk):
    numbers = itertools.count()
    desk.service.answer = lambda prompt: f"{prompt}{next(numbers)}"
    desk.run("aab", temperature=1)
    assert desk.run("caab", temperature=1) == ["c"]
    assert desk.answers() == ["c3", "a0", "a1", "b2"]
    assert desk.run("caab", "second.csv", temperature=1) == list("caab")
    desk.run("xy", "trial.csv", temperature=1, limit=1)
    assert desk.run("xy", "third.csv", temperature=1) == ["y"]


def test_an_output_that_is_named_by_the_day_reuses_the_last_days(desk):
    desk.run("ab", "monday.csv")
    for n in range(5):
        desk.run("z", f"other{n}.csv", system="unrelated")
    (desk.folder / "damaged.fairlane").mkdir()
    (desk.folder / "damaged.fairlane" / "progress.sqlite").write_text("not a database")
    assert desk.run("abc", "tuesday.csv") == ["c"]
    desk.service.fingerprints["m"] = {"weights": "tuned"}
    assert desk.run("abc", "wednesday.csv") == list("abc")


def test_a_stopped_run_of_another_kind_is_collected_without_being_misread(desk):
    desk.interrupt("ab", 0)
    (batch,) = desk.service.open_batches
    vector = {"custom_id": "k", "error": None, "response": {"body": {"data": [{"embedding": ""}]}}}
    desk.service.files[batch["output_file_id"]] = json.dumps(vector).encode()
    assert (desk.run("c"), batch["status"]) == (["c"], "cancelled")


def test_a_fresh_run_reuses_nothing_but_carries_on_when_repeated(desk):
    desk.run("abc", "beside.csv")
    desk.interrupt("abc", 1, prompt="{text}!")
    assert desk.run("abc", prompt="{text}!", fresh=True) == ["a!", "b!", "c!"]
    desk.run("abc")
    desk.interrupt("abc", 2, fresh=True)
    assert desk.run("abc", fresh=True) == ["c"]
    assert desk.run("abc", fresh=True) == list("abc")
    assert desk.run("abc") == []


def test_a_trial_or_an_interrupted_run_drops_nothing(desk):
    desk.run("abc")
    assert desk.run("abc", limit=1, fresh=True) == ["a"]
    desk.run("abc", limit=1, prompt="{text}?")
    desk.interrupt("xy", 1)
    assert desk.run("abc", limit=2) == []
    assert len(desk.service.open_batches) == 1
    assert desk.run("abcx") == []


@pytest.mark.parametrize("call", ["POST /v1/files", "POST /v1/batches", "GET /v1/batches/batch1"])
def test_a_run_that_is_cut_off_after_any_call_computes_each_row_once(desk, call):
    desk.service.after[call] = stop
    with pytest.raises(Stopped):
        desk.run("ab")
    ran = desk.service.prompts
    assert (ran + desk.run("ab"), len(desk.service.batches)) == (["a", "b"], 1)


def test_the_service_gets_every_batch_at_once_or_as_it_has_room(desk, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_ROWS", 1)
    desk.interrupt("abcde", 0)
    assert len(desk.service.open_batches) == 5
    desk.service.max_batches, seen = 2, []
    assert desk.run("vwxyz", show=seen.append) == list("vwxyz")
    assert (desk.answers(), seen[0].is_held_back) == (list("VWXYZ"), True)
    assert (seen[-1][1:3], desk.service.files) == ((5, 5), {})


@pytest.mark.parametrize("call", ["POST /v1/jobs/estimate", "POST /v1/batches"])
@pytest.mark.parametrize("change", ["weights", "alias"])
def test_a_model_that_changes_in_mid_run_stops_it_and_no_answer_is_misfiled(desk, call, change):
    service, first = desk.service, {"m": {"weights": "w"}, "other": {"weights": "o"}}
    service.fingerprints = dict(first)
    service.before[call] = {
        "weights": lambda: service.fingerprints.update(m={"weights": "tuned"}),
        "alias": lambda: setattr(service, "alias", "other"),
    }[change]
    with pytest.raises(FatalError, match="model changed during the run"):
        desk.run("ab", model="default")
    service.fingerprints, service.alias = first, "m"
    assert desk.run("ab", model="default") == ["a", "b"]


def test_one_of_two_kinds_of_worker_may_leave_in_mid_run(desk):
    models = desk.service.fingerprints
    models["m"] = {"weights": "w", "precision": "a+b"}
    desk.service.before["POST /v1/files"] = lambda: models.update(
        m=models["m"] | {"precision": "a"}
    )
    assert desk.run("xy") == ["x", "y"]
    assert desk.run("xy") == ["x", "y"]


@pytest.mark.parametrize(("url", "sent"), [(None, ["2"]), ("http://elsewhere", ["1", "2"])])
def test_a_trial_of_315dde0_with_a_schema_is_reused_on_its_own_service(desk, url, sent):
    sent_then = (
        b' /v1/chat/completions {"messages":[{"role":"user","content":"1"}],"max_tokens":512,'
        b'"temperature":0,"response_format":'
        b'{"type":"json_schema","json_schema":{"name":"answer","schema":{"type":"integer"}}}}'
    )
    (trial := desk.folder / "trial.csv.fairlane").mkdir()
    (trial / "trial").write_text(service_id(url))
    with closing(sqlite3.connect(trial / "progress.sqlite")) as db, db:
        db.execute("CREATE TABLE results (key, ok, line)")
        row = (hashlib.sha256(sent_then).hexdigest()[:32], json.dumps(answered("1")).encode())
        db.execute("INSERT INTO results VALUES (?, 1, ?)", row)
    assert desk.run("12", schema={"type": "integer"}) == sent


def test_a_folder_with_other_files_is_not_used_for_progress(desk):
    (mine := desk.folder / "out.csv.fairlane").mkdir()
    (mine / "thesis.txt").touch()
    with pytest.raises(FatalError, match="holds other files"):
        desk.run("a")
    assert [each.name for each in mine.iterdir()] == ["thesis.txt"]


def test_the_steps_without_a_service_write_the_same_file(desk):
    desk.service.answer = lambda prompt: None if prompt == "c" else prompt.upper()
    desk.run("abac")
    spec = RunSpec(prompt="{text}", output_format=".csv").for_model(thinks=False)
    spec = msgspec.json.decode(msgspec.json.encode(spec), type=RunSpec)
    source, file, path = desk.folder / "in.csv", io.BytesIO(), desk.folder / "offline.csv"
    found = offline.write_requests(spec, source, file)
    assert (found.rows, found.lines) == (4, {"row-1": 2, "row-2": 3, "row-4": 5})
    assert json.loads(file.getvalue().splitlines()[0])["body"] == desk.service.ran[0]
    desk.service.files["f"] = file.getvalue()
    desk.service.add_batch("b", "f", "m")
    desk.service.work()
    lines = desk.service.files["b-output"].splitlines(keepends=True)
    not_run = {"code": "not_run", "message": "Not yet."}
    offline.write_output(spec, source, reversed(lines), path, not_run)
    assert path.read_bytes() == (desk.folder / "out.csv").read_bytes()
    assert offline.failed_ids(spec, source, lines) == {"row-4"}
    assert offline.write_output(spec, source, lines[:1], path, not_run).failures == {"not_run": 2}
    assert desk.answers("offline.csv") == ["A", "", "A", ""]


def test_the_users_files_outlive_a_progress_folder_that_is_deleted(desk):
    desk.run("a", "first.csv")
    (desk.folder / "first.csv.fairlane").rename(mine := desk.folder / "out.csv.fairlane")
    (mine / "thesis.txt").touch()
    with closing(sqlite3.connect(mine / "progress.sqlite")) as db, db:
        db.execute("DELETE FROM answers")
    with pytest.raises(FatalError, match="names the column"):
        desk.run("a", prompt="{typo}")
    assert ((mine / "thesis.txt").exists(), desk.run("a")) == (True, ["a"])


def test_answers_are_no_easier_to_read_than_the_user_has_made_them(desk):
    (progress := desk.folder / "out.csv.fairlane").mkdir(0o755)
    for name in ("out.csv", "digest.csv"):
        (desk.folder / name).touch(0o600)
    desk.run("a", reduce="{answers}")
    made = (progress, desk.folder / "out.csv", desk.folder / "digest.csv")
    assert [each.stat().st_mode & 0o777 for each in made] == [0o700, 0o600, 0o600]


def test_a_full_disk_leaves_the_last_output_whole_if_the_progress_is_on_another(desk, monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    def fill_up(_, target, **how):
        Path(target).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    desk.run("a")
    before = set(desk.folder.iterdir())
    monkeypatch.setattr(os, "rename", across_disks)
    monkeypatch.setattr(shutil, "copyfile", fill_up)
    with pytest.raises(FatalError, match="No space left"):
        desk.run("b")
    assert (desk.answers(), set(desk.folder.iterdir())) == (["A"], before)


def test_a_stub_from_a_cancelled_batch_does_not_keep_its_row_from_being_split(desk):
    desk.service.context, rows = 100, ["word " * 90, "b"]
    desk.interrupt(rows, 1, max_tokens=20)
    desk.interrupt(rows, 0, max_tokens=20, long="split")
    desk.run(rows, max_tokens=20, long="split")
    assert (desk.summary.split, desk.summary.failures) == (1, {})


def test_a_long_row_is_counted_again_only_if_it_or_the_model_has_changed(desk):
    def is_counted(rows, **how):
        desk.service.before["POST /tokenize"] = lambda: None
        desk.run(rows, long="split", max_tokens=20, **how)
        return "POST /tokenize" not in desk.service.before

    desk.service.context, rows = 100, ["Some words. " * 99]
    assert (is_counted(rows), is_counted([*rows, "new"]), desk.summary.split) == (True, False, 1)
    assert is_counted(rows, system="Be brief.") and is_counted(rows, system="Be brief.", fresh=True)
    desk.service.fingerprints["m"] = {"weights": "tuned"}
    assert is_counted(rows, system="Be brief.")
