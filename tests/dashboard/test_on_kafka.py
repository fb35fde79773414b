"""The dashboard of a deployment like a real one: Kafka, two replicas and a real model."""

import re

import pytest
from playwright.sync_api import expect

from ..deployment import TENANTS, Deployment, eventually
from ..policies import accepts
from ..text.replies.real_templates import TRL, templates
from .pages import poll, press, sign_in, visit

# The default model does not think by itself, so its template begins a thought for it.
THINKS = "{% if think %}<think>\n{% endif %}"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "parameters": CITY | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, new_broker, real_engine, real_weights):
    """It has a broker of its own, which a test kills."""
    folder = tmp_path_factory.mktemp("fleet")
    (template := folder / "template.jinja").write_text(templates(TRL)["qwen3"] + THINKS)
    flags = ["--chat-template", template, "--files-url", folder / "store"]
    with (
        new_broker() as broker,
        Deployment(folder, real_weights, ["--kafka", broker.address, *flags]) as site,
    ):
        replicas = [site.start("api", "--root-path", "/llm"), site.start("api")]
        site.program = real_engine
        worker = site.start("worker")
        first, second = map(site.connect, replicas)
        first.set_policy(tenants=TENANTS)
        eventually(lambda: not accepts(second, "wrong"))
        site.broker, site.first = broker, first.with_key("ops-key")
        site.second = second.with_key("ops-key")
        worker.ready()
        yield site


def test_a_thought_and_a_tool_call_show_under_a_root_path(blank_page, fleet):
    def show(**body):
        body |= {"messages": [{"role": "user", "content": "Weather in Oslo?"}], "temperature": 0}
        job = fleet.second.post("/v1/jobs", json={"url": "/v1/chat/completions", "body": body})
        page.goto(f"{fleet.first.server.url}/llm#/jobs/{job.json()['id']}")
        return fleet.second.outcome(job.json())["result"]["choices"][0]["message"]

    page = blank_page
    page.route(lambda url: "/llm" not in url, lambda route: route.abort())
    thought = show(max_tokens=8, chat_template_kwargs={"think": True})["reasoning"]
    sign_in(page, "ops-key")
    expect(page.get_by_label("Thinking").locator("pre")).to_have_text(thought)
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    show(max_tokens=60, tools=tools, tool_choice="required", parallel_tool_calls=False)
    page.reload()
    call = page.get_by_label("Tool call: get_weather").locator("pre")
    expect(call).to_have_text(re.compile(r'^\{\s*"city":\s*"Oslo"\s*\}$'))


def test_a_key_that_is_revoked_on_the_other_replica_closes_the_page(blank_page, fleet):
    page, made = blank_page, fleet.second.post("/admin/keys", json={"tenant": "acme", "name": "a"})
    api = fleet.first.with_key(made.json()["key"])
    eventually(lambda: accepts(api, made.json()["key"]))
    visit(page, api, f"/jobs/{api.submit({'prompt': 'private', 'max_tokens': 1})['id']}")
    expect(page.locator(".prompt pre")).to_have_text("private")
    fleet.second.delete(f"/admin/keys/{made.json()['id']}").raise_for_status()
    expect(page.get_by_role("status")).to_have_text("The API key has been revoked.")
    assert "private" not in page.content() and page.evaluate("sessionStorage.length") == 0


def test_a_file_store_that_fails_hides_only_what_is_in_it(blank_page, fleet):
    page, store = blank_page, fleet.folder / "store"
    fleet.first.post("/admin/lanes/batch/pause").raise_for_status()
    # A prompt this large is kept in the file store.
    job = fleet.first.submit({"prompt": [[40_000] * 5000] * 40}, lane="batch")
    moved = store.rename(store.with_name("moved"))
    store.write_text("not a folder")
    try:
        visit(page, fleet.second, f"/jobs/{job['id']}")
        expect(page.get_by_role("alert")).to_contain_text("The prompt could not be read")
        expect(page.locator("#job")).to_contain_text("the batch lane is paused")
        expect(page.locator("#outage")).to_have_count(0)
    finally:
        store.unlink()
        moved.rename(store)
    expect(page.locator(".prompt")).to_have_count(10)


def test_a_kafka_outage_is_named_and_a_prompt_is_held(blank_page, fleet):
    page = blank_page
    visit(page, fleet.first, "/jobs")
    page.get_by_label("Prompt").fill("Sent in an outage")
    fleet.broker.kill()
    eventually(lambda: not fleet.first.get("/v1/queue").json()["broker_up"])
    poll(page)
    expect(page.locator("#outage")).to_contain_text("cannot reach its broker")
    expect(page.locator("tbody tr").first).to_be_visible()
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("will be sent when the service is back")
