"""One API and one worker with a single slot, as real processes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from ..deployment import ENDLESS, Deployment, eventually, streamed_text, text_of

MESSAGES = [{"role": "user", "content": "Hello"}]


def connected(site):
    # The cache holds one full context, so memory that was not freed would block the next job.
    worker = site.start("worker", "--max-num-seqs", 1, "--kv-cache-memory-bytes", 2**25)
    site.client = site.api()
    worker.ready()
    eventually(lambda: site.client.queue()["workers"])
    return site


def tidied_after(api):
    yield api
    for job in api.jobs(status="queued") + api.jobs(status="running"):
        api.cancel(job)


@pytest.fixture(scope="module")
def quick_site(tmp_path_factory, tiny):
    with Deployment(tmp_path_factory.mktemp("quick"), tiny) as site:
        yield connected(site)


@pytest.fixture(scope="module")
def real_site(tmp_path_factory, tiny, kafka, real_engine):
    flags = ["--kafka", kafka.address]
    with Deployment(tmp_path_factory.mktemp("real"), tiny, flags, real_engine) as site:
        yield connected(site)


@pytest.fixture
def quick(quick_site):
    """The quick engine, on the embedded log."""
    yield from tidied_after(quick_site.client)


@pytest.fixture
def real(real_site):
    """The real engine, on Kafka."""
    yield from tidied_after(real_site.client)


@pytest.fixture(
    params=["quick", pytest.param("real", marks=[pytest.mark.kafka, pytest.mark.real_model])]
)
def api(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def blocker(api):
    """Holds the only slot against the tenant's later chats. Other lanes take turns with it."""
    return api.when(api.submit(ENDLESS, priority=0), "running")


def test_chat_streamed_equals_unstreamed(api):
    settings = {"model": "tiny", "messages": MESSAGES, "max_tokens": 40, "seed": 7, "top_p": 0.9}
    api.openai.chat.completions.create(**settings)  # Both below find the prompt cached.
    raw = api.openai.chat.completions.with_raw_response.create(**settings)
    whole = raw.parse()
    *chunks, last = api.openai.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == 40
    assert raw.headers["X-Job-Lane"] == "interactive"
    assert api.job({"id": raw.headers["X-Job-Id"]})["result"] == json.loads(raw.text)


def test_cached_tokens_are_reported_on_every_route_within_a_salt(real):
    def chat(salt, **settings):
        reply = real.openai.chat.completions.create(
            model="tiny",
            messages=MESSAGES,
            max_tokens=1,
            extra_body={"cache_salt": salt},
            **settings,
        )
        assert reply.usage.prompt_tokens == 31
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [chat("a", n=2), chat("b"), chat("a", n=2)] == [0, 0, 16]
    response = real.openai.responses.create(
        model="tiny", input="Hello", max_output_tokens=1, extra_body={"cache_salt": "b"}
    )
    assert response.usage.input_tokens_details.cached_tokens == 16


def test_stop_strings_cut_the_text_streamed_or_not(api):
    settings = {"model": "tiny", "prompt": [100, 200, 300], "temperature": 0, "max_tokens": 30}
    text = api.openai.completions.create(**settings).choices[0].text
    stop = text[40:52]
    settings |= {"stop": stop, "max_tokens": 30_000}
    cut = api.openai.completions.create(**settings).choices[0]
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (
        text[: text.index(stop)],
        "stop",
        stop,
    )
    chunks = api.openai.completions.create(**settings, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == cut.text


def test_eos_ends_the_text_unless_it_is_ignored(real):
    settings = {"model": "tiny", "prompt": "Hi", "max_tokens": 5, "logit_bias": {"2": 100}}
    ended = real.openai.completions.create(**settings)
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    ignored = real.openai.completions.create(**settings, extra_body={"ignore_eos": True})
    assert (ended.usage.completion_tokens, ignored.usage.completion_tokens) == (1, 5)


def test_several_prompts_and_choices(real):
    reply = real.openai.completions.create(
        model="tiny", prompt=["a", "b c"], n=2, seed=1, max_tokens=6
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 24)


def test_a_job_is_submitted_polled_and_streamed(api):
    reply = api.post(
        "/v1/jobs",
        json={"body": {"messages": MESSAGES, "max_tokens": 300}, "metadata": {"a": "<b>"}},
    )
    job = reply.json()
    assert (reply.status_code, reply.headers["Location"]) == (202, f"/v1/jobs/{job['id']}")
    assert (job["object"], job["lane"], job["priority"]) == ("job", "standard", 5)
    events = list(api.events(job))
    done = api.outcome(job)
    assert [data["status"] for _, name, data in events if name != "delta"] == [
        "queued",
        "running",
        "completed",
    ]
    assert events[-1][1:] == ("done", done)
    assert streamed_text(events) == done["result"]["choices"][0]["message"]["content"]
    assert done["created_at"] <= done["started_at"] <= done["finished_at"]
    assert (done["attempts"], done["metadata"], done["error"]) == (1, {"a": "<b>"}, None)

    for index in (0, 1, len(events) // 2, len(events) - 2):
        assert list(api.events(job, events[index][0])) == events[index + 1 :]
    for last_id, status in ((events[-1][0], 204), ("99999", 400), ("junk", 400)):
        resumed = api.get(f"/v1/jobs/{job['id']}/events", headers={"Last-Event-ID": last_id})
        assert resumed.status_code == status
    assert api.cancel(job) == done


def test_cancelling_a_running_job_frees_its_slot_and_a_queued_one_never_starts(api, blocker):
    doomed, survivor = api.submit(priority=0), api.submit(priority=0)
    assert [api.job(job)["queue_position"] for job in (doomed, survivor)] == [1, 2]
    assert api.job(survivor, wait=0.2)["status"] == "queued"
    assert api.cancel(doomed)["status"] == "cancelled"
    stopped = api.cancel(blocker)
    assert api.outcome(survivor)["status"] == "completed"
    assert api.job(doomed)["started_at"] is None
    assert api.cancel(blocker) == stopped
    assert (stopped["status"], stopped["result"]) == ("cancelled", None)


def test_leaving_a_jobs_stream_does_not_cancel_it(api, blocker):
    events = api.events(blocker)
    last_id = next(event_id for event_id, name, _ in events if name == "delta")
    events.close()
    assert next(api.events(blocker, last_id))[1] == "delta"
    assert api.after_more_output(blocker)["status"] == "running"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("status", ["running", "queued"])
def test_a_waiting_client_that_leaves_cancels_its_job(api, request, stream, status):
    if status == "queued":
        request.getfixturevalue("blocker")
    body = json.dumps({"prompt": "Hi", "stream": stream} | ENDLESS)
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
        headers = f"Host: localhost\r\nContent-Length: {len(body)}"
        head = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n"
        connection.sendall((head + body).encode())
        (job,) = eventually(lambda: api.jobs(status=status))
    assert api.outcome(job)["status"] == "cancelled"


def test_the_openai_client_survives_keep_alives(api, blocker):
    job = api.submit()
    chat = api.openai.chat.completions.create(
        model="tiny", messages=MESSAGES, max_tokens=3, stream=True
    )
    events = api.openai.get(
        f"/jobs/{job['id']}/events", cast_to=object, stream=True, stream_cls=openai.Stream[object]
    )
    with api.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as witness:
        assert next(witness.iter_lines()) == ": keep-alive"
    api.cancel(blocker)
    assert list(chat)[-1].choices[0].finish_reason == "length"
    assert list(events)[-1]["status"] == "completed"


def test_a_timeout_stops_a_running_job_and_a_ttl_does_not(quick_site, quick):
    job = quick.when(quick.submit(ENDLESS, priority=0, ttl_s=100, timeout_s=300), "running")
    waiting = quick.submit(priority=0, ttl_s=100)
    quick_site.clock.advance(150)
    assert quick.outcome(waiting)["error"]["code"] == "ttl_expired"
    assert quick.job(job)["status"] == "running"
    quick_site.clock.advance(150)
    job = quick.outcome(job)
    assert (job["status"], job["error"]["code"], job["attempts"]) == ("expired", "timed_out", 1)
    assert quick.outcome(quick.submit())["status"] == "completed"


def test_chat_overtakes_a_running_report_which_keeps_its_progress(real):
    report = real.after_more_output(real.submit(ENDLESS | {"stream": True}, lane="batch"))
    assert real.outcome(real.submit(lane="interactive"))["status"] == "completed"
    tokens = real.job(report)["usage"]["completion_tokens"] + 50
    eventually(lambda: real.job(report)["usage"]["completion_tokens"] > tokens + 10)
    assert real.job(report)["status"] == "running"
    assert real.cancel(report)["attempts"] == 1
    undisturbed = text_of(real.outcome(real.submit(ENDLESS | {"max_tokens": tokens})))
    # Its end may be half of a character.
    assert streamed_text(real.events(report)).startswith(undisturbed.rstrip("\ufffd"))


def test_backlogged_lanes_are_claimed_by_their_share_of_tokens(api):
    # Batch jobs are half the size of standard ones, so weights of 4 to 1 mean 2 jobs to 1.
    sizes = {"standard": {"prompt": [9] * 40, "max_tokens": 8}, "batch": {"prompt": [9] * 20}}
    # After an earlier test has advanced the clock, the worker is missing until its next heartbeat.
    worker = f"/admin/workers/{eventually(lambda: api.queue()['workers'])[0]['id']}"
    api.post(f"{worker}/drain").raise_for_status()
    jobs = [api.submit(sizes[lane], lane=lane) for lane in sizes for _ in range(45)]
    api.post(f"{worker}/resume").raise_for_status()
    order = sorted(map(api.outcome, jobs), key=lambda job: job["finished_at"])
    assert sum(job["lane"] == "batch" for job in order[:60]) == pytest.approx(20, abs=3)


def test_many_concurrent_streams_each_get_their_own_text(real):
    def both_ways(n):
        settings = {"model": "tiny", "prompt": f"number {n}", "temperature": 0, "max_tokens": 12}
        chunks = real.openai.completions.create(**settings, stream=True)
        streamed = "".join(chunk.choices[0].text for chunk in chunks)
        return streamed, real.openai.completions.create(**settings).choices[0].text

    with ThreadPoolExecutor(16) as pool:
        streamed, whole = zip(*pool.map(both_ways, range(48)), strict=True)
    assert streamed == whole and len(set(whole)) > 24


def test_a_ticket_too_large_for_a_record_goes_through_the_file_store(real):
    job = real.submit({"prompt": [[40_000] * 800] * 128, "max_tokens": 1})
    usage = real.outcome(job)["usage"]
    assert usage.pop("prompt_tokens_details")["cached_tokens"] > 0
    assert usage == {
        "prompt_tokens": 102_400,
        "completion_tokens": 128,
        "total_tokens": 102_528,
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    folder = psutil.Process(real.server.process.pid).cwd()
    assert len(list(Path(folder).glob(".fairlane/files/tickets/*/*"))) == 1


def test_the_api_process_never_loads_torch(real):
    mapped = [each.path for each in psutil.Process(real.server.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in mapped)
    assert not any("torch" in path for path in mapped)
