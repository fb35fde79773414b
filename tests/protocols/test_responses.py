"""The life of a response, on two replicas."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from ..deployment import Deployment, eventually

URL = "/v1/responses"
SHORT = {"model": "tiny", "input": "Hi", "max_output_tokens": 5}
ENDLESS = SHORT | {"max_output_tokens": 30_000, "background": True}
TEXT_EVENTS = [
    *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
    *("content_part.done", "output_item.done"),
]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, tiny):
    with Deployment(tmp_path_factory.mktemp("responses"), tiny) as deployment:
        deployment.worker()
        yield deployment.api(), deployment.api()


@pytest.fixture
def api(replicas):
    return replicas[0]


@pytest.fixture
def other(replicas):
    return replicas[1]


def events_of(reply):
    frames = [each.split("\n") for each in reply.text.split("\n\n") if each.startswith("event")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {each['type']}" for each in events]
    return events


def test_a_response_has_every_field_and_reads_the_same_on_any_replica(api, other):
    body = SHORT | {"instructions": "Be brief", "metadata": {"a": "b"}, "service_tier": "flex"}
    response = api.post(URL, json=body).json()
    Response.model_validate(response, strict=True)
    assert set(response) >= set(Response.model_fields)
    assert {name: response[name] for name in body if name != "input"}.items() <= body.items()
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 5)
    assert eventually(lambda: other.get(f"{URL}/{response['id']}").json() == response)


@pytest.mark.parametrize("background", [False, True])
def test_events_come_in_order_and_replay_from_any_point(api, other, background):
    stop = api.openai.responses.create(**SHORT).output_text[-3:]
    body = SHORT | {"stream": True, "background": background, "stop": stop}
    events = events_of(api.post(URL, json=body))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event, strict=True)
    names = list(dict.fromkeys(each["type"].removeprefix("response.") for each in events))
    assert names == ["created", *["queued"] * background, "in_progress", *TEXT_EVENTS, "completed"]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert "".join(e.get("delta", "") for e in events) == final["output"][0]["content"][0]["text"]
    for after in range(-1, len(events)):
        query = {"stream": True, "starting_after": after}
        assert events_of(other.get(f"{URL}/{final['id']}", params=query)) == events[after + 1 :]

    async def replayed():
        async with (
            openai.AsyncOpenAI(base_url=other.openai.base_url, api_key="-") as client,
            client.responses.stream(response_id=final["id"], starting_after=3) as stream,
        ):
            return await stream.get_final_response()

    assert asyncio.run(replayed()).output[0].id == final["output"][0]["id"]


def test_a_background_response_outlives_its_stream_until_it_is_cancelled(api, other):
    with api.openai.responses.create(**ENDLESS, stream=True) as stream:
        created = next(stream).response
        next(event for event in stream if event.type == "response.output_text.delta")
        assert stream.response.headers["x-job-lane"] == "standard"
    assert created.status == "queued"
    eventually(lambda: other.openai.responses.retrieve(created.id).status == "in_progress")
    with pytest.raises(openai.BadRequestError, match="is running"):
        api.openai.responses.create(**SHORT, previous_response_id=created.id)
    cancelled = other.openai.responses.cancel(created.id)
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    assert api.openai.responses.cancel(created.id) == cancelled
    last = list(api.openai.responses.retrieve(created.id, stream=True))[-1]
    assert (last.type, last.code) == ("error", "cancelled")


def test_background_responses_are_polled_expire_and_honour_a_key(api, other, unique):
    once = {"background": True, "extra_headers": {"Idempotency-Key": unique}}
    first, again = (each.openai.responses.create(**SHORT, **once) for each in (api, other))
    assert first.id == again.id
    assert eventually(lambda: other.openai.responses.retrieve(first.id).output_text)
    with pytest.raises(openai.BadRequestError, match="has ended"):
        other.openai.responses.cancel(first.id)
    late = api.post(URL, json=ENDLESS | {"timeout_s": 0.2}).json()
    assert (late["status"], late["output"]) == ("queued", [])
    last = events_of(other.get(f"{URL}/{late['id']}?stream=true"))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "timed_out")


def test_history_is_inherited_without_instructions_and_outlives_its_source(api, other):
    first = api.openai.responses.create(**SHORT, instructions="Speak French")
    following = SHORT | {"input": "More", "previous_response_id": first.id}
    second = other.openai.responses.create(**following)
    inline = [
        {"role": "user", "content": "Hi"},
        first.output[0],
        {"role": "user", "content": "More"},
    ]
    assert api.openai.responses.create(**SHORT | {"input": inline}).usage == second.usage
    inline[1] = {"type": "item_reference", "id": first.output[0].id}
    assert other.openai.responses.create(**SHORT | {"input": inline}).usage == second.usage

    api.openai.responses.delete(first.id)
    job_id = first.id.replace("resp_", "job_")
    for each in (api, other):
        eventually(lambda each=each: each.get(f"{URL}/{first.id}").status_code == 404)
        assert each.get(f"/v1/jobs/{job_id}").status_code == 404
        assert job_id not in [job["id"] for job in each.jobs()]
    assert api.post(URL, json=following).json()["error"]["code"] == "previous_response_not_found"

    items = list(api.openai.responses.input_items.list(second.id, limit=2, order="asc"))
    assert [item.content[0].text for item in items] == ["Hi", first.output_text, "More"]
    newest_first = api.get(f"{URL}/{second.id}/input_items").json()["data"]
    assert [item["id"] for item in newest_first] == [item.id for item in reversed(items)]
    pydantic.TypeAdapter(list[ResponseItem]).validate_python(newest_first, strict=True)


def test_only_stored_responses_are_found(api):
    unstored = api.openai.responses.create(**SHORT, store=False).id
    job = api.outcome(api.submit())
    for name in (unstored, job["id"].replace("job_", "resp_"), "nothing"):
        assert api.get(f"{URL}/{name}").json()["error"]["code"] == "response_not_found"


def test_deleting_a_running_response_ends_its_work(api):
    response = api.openai.responses.create(**ENDLESS)
    eventually(lambda: api.queue()["lanes"]["standard"]["running"])
    api.openai.responses.delete(response.id)
    assert api.queue()["lanes"]["standard"]["running"] == 0


def test_a_job_can_be_a_response_and_be_retried(api):
    job = api.outcome(api.post("/v1/jobs", json={"url": URL, "body": SHORT}).json())
    again = api.outcome(api.post(f"/v1/jobs/{job['id']}/retry").json())
    first, second = (each["result"]["output"][0]["content"] for each in (job, again))
    assert first == second
    assert api.get(f"{URL}/{job['result']['id']}").json() == job["result"]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (URL, SHORT),
        (URL, SHORT | {"background": True}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        ),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 1}}),
    ],
)
def test_the_priority_header_beats_the_body_on_every_route(api, url, body):
    def priority(header):
        headers = {"X-Vllm-Priority": header, "X-Request-Id": "trace-1"}
        reply = api.post(url, json=body | {"priority": 3, "request_id": "x"}, headers=headers)
        if reply.status_code != 200:
            return reply.status_code
        assert reply.headers["x-request-id"] == "trace-1"
        assert url == URL or '-trace-1"' in reply.text
        return api.outcome({"id": reply.headers["x-job-id"]})["priority"]

    assert [priority(each) for each in ("12", "-1", "high", str(2**31))] == [12, -1, 3, 400]


def test_another_tenants_response_does_not_exist(api):
    api.set_policy(tenants={"a": {"keys": ["a"], "admin": True}, "b": {"keys": ["b"]}})
    owner, stranger = api.with_key("a"), api.with_key("b")
    response = owner.openai.responses.create(**SHORT)
    name, referring = response.id, SHORT | {"input": [{"id": response.output[0].id}]}
    assert owner.post(URL, json=referring).status_code == 200
    assert stranger.post(URL, json=referring).json()["error"]["code"] == "item_not_found"
    path = f"{URL}/{name}"
    tries = [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")]
    assert [stranger.request(verb, path + rest).status_code for verb, rest in tries] == [404] * 4
    assert stranger.post(URL, json=SHORT | {"previous_response_id": name}).status_code == 400
    keyless = [api.post(url, json=SHORT) for url in ("/tokenize", "/detokenize", f"{URL}/render")]
    assert [each.status_code for each in keyless] == [401] * 3
    assert owner.get(path).status_code == 200
