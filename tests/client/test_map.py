"""`map` gives rows back as they came, with their answers. A service in memory answers them."""

import asyncio
import datetime
import decimal
import json
import os
import stat
import time
from typing import Literal

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest

from fairlane.client import AsyncClient, Client, FairlaneError

from ..table_runner.desk import Stopped, stop
from ..table_runner.scripted import ScriptedService

STORY = " ".join(f"Sentence number {n} ends here." for n in range(30))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "fairlane" / "map"


@pytest.fixture
def service():
    return ScriptedService(lambda prompt: None if "bad" in prompt else prompt, context=100)


@pytest.fixture
def client(service):
    with Client() as client:
        client.request = service.request
        yield client


def test_dicts_come_back_in_order_with_their_own_values_and_are_not_changed(client, caplog):
    own = object()
    rows = [{"text": "a", 1: own, "answer": 7}, {"Text": "x"}, {"text": "bad"}, {"text": STORY}]
    out = client.map(iter(rows), "{text}")
    assert out[0] == {"text": "a", 1: own, "answer": 7, "answer_2": "a", "error": None}
    assert out[1] == {"Text": "x", "answer_2": None, "error": None}
    assert (out[2]["error"], "error" in rows[2]) == ("It was refused.", False)
    assert "2 rows failed with refused" in caplog.text
    assert client.map([], "{text}") == []


def test_every_kind_of_value_reaches_the_prompt_as_people_write_it(client):
    shown = [
        *((each, "") for each in (None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "ns"))),
        (decimal.Decimal("NaN"), ""),
        (np.float32(0.1), "0.1"),
        (np.int64(7), "7"),
        (np.True_, "true"),
        (datetime.date(2026, 3, 6), "2026-03-06"),
        (pd.Timestamp("2026-03-06 08:00"), "2026-03-06 08:00:00"),
        (np.datetime64("2026-03-06T08:00", "ns"), "2026-03-06 08:00:00"),
        ({1: np.arange(2), "b": pd.NA}, '{"1": [0, 1], "b": null}'),
        ({"b", "a"}, '["a", "b"]'),
        (b"caf\xc3\xa9", "café"),
        ("half \ud83d", "half \ufffd"),
    ]
    out = client.map([{"n": "=", 0: value} for value, _ in shown], "{n}{0}")
    assert [each["answer"] for each in out] == [f"={text}" for _, text in shown]


class Place(pydantic.BaseModel):
    city: str


class Reading(pydantic.BaseModel):
    size: int
    mood: Literal["good", "poor"] | None
    place: Place


def as_reading(prompt):
    return None if "bad" in prompt else '{"size": 3, "mood": "good", "place": {"city": "Oslo"}}'


@pytest.mark.filterwarnings("error")
def test_a_pandas_frame_keeps_its_index_and_types(client, service):
    frame = pd.DataFrame(
        {
            "text": pd.Categorical(["a", "bad", STORY]),
            7: np.array([0.1, np.nan, 2], "float32"),
            "at": pd.to_datetime(["2026-03-06", None, "2026-03-08"], utc=True),
        },
        index=pd.Index(["x", "x", "a"], name="id"),
    )
    before, service.answer = frame.copy(), as_reading
    out = client.map(frame[:2], "{text} {7}", schema=Reading)
    assert service.prompts == ["a 0.1", "bad "]
    sent = service.ran[0]["response_format"]["json_schema"]["schema"]
    assert sent["additionalProperties"] is sent["$defs"]["Place"]["additionalProperties"] is False
    pd.testing.assert_frame_equal(out.iloc[:, :3], frame[:2], check_column_type=False)
    assert list(out.iloc[0, 3:7]) == [3, "good", {"city": "Oslo"}, "Oslo"]
    assert (str(out["size"].dtype), list(out["size"].isna())) == ("Int64", [False, True])

    out = client.map(frame, "{text}", long="split")
    assert list(out.index) == ["x", "x", *["a"] * (len(out) - 2)] and len(out) > 4
    assert list(out["piece"]) == [1, 1, *range(1, len(out) - 1)]
    assert "".join(out.loc["a", "text"]) == STORY and out.dtypes[7] == "float32"
    assert list(client.map(frame[:0], "{text}")) == ["text", 7, "at", "answer"]
    levels = pd.DataFrame([["a", 1]], columns=[["t", "t"], ["x", "y"]])
    assert list(client.map(levels, "{t.x}")["answer"]) == [as_reading("")]
    pd.testing.assert_frame_equal(frame, before)


def test_a_polars_frame_keeps_its_types(client, service):
    numbers = pl.Series([0.1, None, 2], dtype=pl.Float32)
    frame, service.answer = pl.DataFrame({"text": ["a", "bad", STORY], "n": numbers}), as_reading
    out = client.map(frame[:2], "{text} {n}", schema=Reading)
    assert service.prompts == ["a 0.1", "bad "] and out.select("text", "n").equals(frame[:2])
    assert out.row(0)[2:] == (3, "good", '{"city": "Oslo"}', "Oslo", None)
    assert (out.schema["size"], out["size"][1]) == (pl.Int64, None)
    out = client.map(frame, "{text}", long="split")
    assert "".join(out["text"][2:]) == STORY and out["n"].dtype == pl.Float32 and len(out) > 4
    assert client.map(frame[:0], "{text}").schema == {**frame.schema, "answer": pl.String}


@pytest.mark.parametrize(
    ("rows", "options", "error", "words"),
    [
        ({"text": ["a"]}, {}, TypeError, "list of dicts"),
        (["a"], {}, TypeError, r"rows\[0\] is a str"),
        (pl.LazyFrame({"text": ["a"]}), {}, TypeError, "LazyFrame"),
        ([{"body": "a"}], {}, ValueError, "^prompt names the column {text}, but .* 'body'"),
        ([{"text": "a"}], {"max_tokens": 0}, ValueError, "^max_tokens must"),
        ([{"text": "a"}], {"long": "cut"}, ValueError, "^long must"),
        ([{"text": "a"}], {"finish_by": 3600}, ValueError, "^finish_by: .* not a delay"),
        ([{"text": "a"}], {"long": "split", "max_tokens": 99}, FairlaneError, "lower max_tokens"),
    ],
)
def test_bad_arguments_are_named_before_any_work(client, service, rows, options, error, words):
    with pytest.raises(error, match=words):
        client.map(rows, "{text}", **options)
    assert not service.batches


def test_an_interrupted_call_collects_its_batch_and_later_ones_reuse_it(client, service, capsys):
    def interrupt():
        raise KeyboardInterrupt

    rows = [{"text": f"row {n}"} for n in range(3)]
    deadline = datetime.datetime.now().replace(microsecond=0) + datetime.timedelta(hours=2)
    service.after["POST /v1/batches"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        client.map(rows, "{text}", finish_by=deadline)
    out = client.map(rows, "{text}", finish_by=deadline)
    assert [each["answer"] for each in out] == service.prompts == ["row 0", "row 1", "row 2"]
    assert [each["finish_by"] for each in service.batches.values()] == [deadline.timestamp()]
    assert capsys.readouterr().err == ""
    client.map([*rows, {"text": "new"}], "{text}", progress_bar=True)
    said = capsys.readouterr().err
    assert service.prompts[3:] == ["new"] and "4/4" in said and "3 reused" in said
    client.map(rows, "{text}", fresh=True)
    assert len(service.prompts) == 7


def test_only_answers_stay_on_disk_for_their_owner_and_for_a_week(client, service, cache, tmp_path):
    service.answer = lambda _: "the reply"
    client.map([{"text": "a secret"}], "{text}")
    (folder,) = cache.glob("*/*")
    kept = b"".join(each.read_bytes() for each in folder.iterdir())
    assert b"the reply" in kept and b"secret" not in kept
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    os.utime(folder, (0, time.time() - 8 * 24 * 3600))
    client.map([{"text": "b"}], "Other {text}", keep_answers=False)
    client.map([{"text": "c"}], "{text}", progress_dir=tmp_path / "mine")
    assert not list(cache.glob("*/*")) and (tmp_path / "mine").exists()


def test_async_calls_run_side_by_side_and_a_cancelled_one_is_collected(service):
    async def main():
        async def request(method, path, *given, **named):
            if service.is_paused and path.startswith("/v1/batches/"):
                is_waiting.set()
                await asyncio.Event().wait()
            return service.request(method, path, *given, **named)

        async with AsyncClient() as client:
            client.request, is_waiting, service.is_paused = request, asyncio.Event(), True
            first = asyncio.create_task(client.map([{"text": "a"}], "{text}"))
            await is_waiting.wait()
            first.cancel()
            with pytest.raises(asyncio.CancelledError):
                await first
            service.is_paused = False
            return await asyncio.gather(*(client.map([{"text": e}], "{text}") for e in "ab"))

    assert asyncio.run(main()) == [[{"text": each, "answer": each}] for each in "ab"]
    assert len(service.batches) == 2


def test_a_rows_error_names_the_arguments_and_not_the_commands_flags(client, service):
    problem = {"code": "context_length_exceeded", "message": "Too long."}
    result = {"response": None, "error": problem}
    service._result = lambda line, _: json.dumps(line | result).encode() + b"\n"
    (row,) = client.map([{"text": "a"}], "{text}")
    assert row["error"] == 'Too long. Shorten the row, or use long="split" or long="truncate".'


def test_keeping_no_answers_deletes_nothing_else_in_the_folder(client, tmp_path):
    client.map([{"text": "a"}], "{text}", progress_dir=(mine := tmp_path / "mine"))
    (mine / "results.csv").touch()
    client.map([{"text": "a"}], "{text}", progress_dir=mine, keep_answers=False)
    assert sorted(each.name for each in mine.iterdir()) == ["lock", "results.csv"]


def test_an_interrupt_names_the_batch_that_goes_on(client, service, caplog):
    service.before["GET /v1/batches/batch1"] = stop
    with pytest.raises(Stopped):
        client.map([{"text": "a"}], "{text}")
    assert "fairlane batches cancel batch1" in caplog.text
