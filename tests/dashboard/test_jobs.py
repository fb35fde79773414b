"""The jobs view."""

import re
import time

from playwright.sync_api import expect

from ..deployment import Deployment, eventually, text_of
from ..mock_upstream import chunk, mock_upstream
from .pages import MARKUP, agree, fits_a_phone, press, short, visit


def submit(api, url, **body):
    reply = api.post("/v1/jobs", json={"url": url, "body": body})
    return api.outcome(reply.raise_for_status().json())


def test_a_prompt_is_tried_watched_cancelled_and_retried_and_stays_text(page, site):
    visit(page, site.odd, "/jobs")
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("Lane to use").select_option("batch")
    page.get_by_label("Max tokens").fill("1e30")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("`body.max_tokens`: input should be")
    page.get_by_label("Max tokens").fill("30000")
    page.get_by_role("button", name="Send").dblclick(delay=80)
    job, answer = page.locator("#job"), page.locator(".answer pre")
    expect(job).to_contain_text(re.compile(f"running.*batch, priority 10.*{re.escape(MARKUP)}"))
    expect(page.locator(".prompt pre")).to_contain_text(MARKUP)
    expect(page.get_by_role("alert")).to_have_count(0)
    seen = len(eventually(answer.text_content))
    eventually(lambda: len(answer.text_content()) > seen)
    assert page.locator("main img, b").count() == 0

    first = page.url.rpartition("/job_")[2][:10]
    press(job, "Cancel")
    agree(page, f"Cancel job {first}?")
    expect(page.get_by_label("Timeline")).to_contain_text(
        re.compile("accepted.*started.*first token.*cancelled")
    )
    press(job, "Retry")
    expect(job).to_contain_text(f"Retry of{first}")
    page.get_by_role("link", name="All jobs").click()
    expect(page.get_by_label("Jobs").locator(".badge")).to_have_text(["running", "cancelled"])


def test_the_list_has_times_and_models_and_find_takes_a_short_id_from_any_page(page, site):
    theirs, oldest = site.ops.submit(), site.acme.outcome(site.acme.submit())
    newest = [site.acme.submit({"max_tokens": 1}) for _ in range(20)][-1]
    site.acme.outcome(newest)
    visit(page, site.acme, "/jobs")
    cells = [short(newest), "completed", r"\d\d:\d\d:\d\d", "tiny", "standard", "m?s", "m?s", "2"]
    expect(page.locator("tbody tr").first.locator("td")).to_have_text(list(map(re.compile, cells)))
    assert short(oldest) not in page.content()
    fits_a_phone(page)
    press(page, "Next")
    expect(page.locator("tbody a").first).to_have_text(short(oldest))
    press(page, "Previous")

    def find(text):
        page.get_by_label("Job id").fill(text)
        press(page, "Find")

    find("abc")
    expect(page.get_by_role("alert")).to_contain_text("at least six characters")
    find(short(theirs))
    expect(page.get_by_role("alert")).to_have_text(f"No job's id begins with {short(theirs)}.")
    find(f" {short(oldest).upper()} ")
    expect(page.locator(".answer pre")).to_have_text(text_of(oldest))
    press(page, "Delete")
    agree(page, f"Delete job {short(oldest)}?")
    find(oldest["result"]["id"])
    expect(page.get_by_role("alert")).to_contain_text("No job's id begins")

    prefix = {"id_prefix": newest["id"][:10]}
    (found,) = site.ops.get("/admin/jobs", params=prefix).json()["data"]
    assert found["id"] == newest["id"]
    assert site.acme.jobs(**prefix)[0]["result"]
    assert site.acme.jobs(**prefix, include_result=False)[0]["result"] is None
    assert site.acme.get("/v1/jobs", params={"id_prefix": "job_a"}).status_code == 400


def test_a_job_shows_all_of_its_inputs_and_choices_or_its_vectors_or_scores(page, site):
    prompts = [f"Prompt {n}" for n in range(12)]
    job = site.acme.outcome(site.acme.submit({"prompt": prompts, "n": 2, "max_tokens": 3}))
    texts = [each["text"] for each in job["result"]["choices"]]
    visit(page, site.acme, f"/jobs/{job['id']}")
    expect(page.locator(".prompt pre")).to_have_text(prompts[:10])
    expect(page.locator(".answer pre")).to_have_text(texts[:20])
    press(page, "Next")
    expect(page.locator(".prompt pre")).to_have_text(prompts[10:])
    expect(page.locator(".answer pre")).to_have_text(texts[20:])
    fits_a_phone(page)
    assert site.ops.get(f"/v1/jobs/{job['id']}/inputs").status_code == 404

    inputs = ["a cat", "a dog", "a bird"]
    job = submit(site.acme, "/v1/embeddings", model="embedder", input=inputs)
    size = len(job["result"]["data"][0]["embedding"])
    page.goto(f"{site.acme.server.url}/#/jobs/{job['id']}")
    expect(page.locator("#vectors")).to_have_text(f"3 vectors of {size} dimensions")
    expect(page.locator(".prompt pre")).to_contain_text(inputs)

    job = submit(site.acme, "/v1/rerank", model="embedder", query="a dog", documents=inputs)
    page.goto(f"{site.acme.server.url}/#/jobs/{job['id']}")
    rows = [
        f"{each['index'] + 1}{each['relevance_score']:.4f}" for each in job["result"]["results"]
    ]
    expect(page.get_by_label("Scores").locator("tbody tr")).to_have_text(rows)


def test_a_long_answer_is_laid_out_a_few_times_on_a_service_without_keys(
    blank_page, tmp_path, tiny, tiny_model_files
):
    page, tokenizer = blank_page, tiny_model_files.tokenizer
    said = tokenizer.encode("One two three. " * 750).ids
    with mock_upstream(tokenizer) as server, Deployment(tmp_path, tiny) as site:
        server.answer = lambda body: [*(chunk(token_ids=[each]) for each in said), chunk("stop")]
        api = site.api("--upstream", server.url, role="serve")
        streamed = {"prompt": "Count", "max_tokens": 4000, "stream": True}
        job = api.outcome({"id": api.post("/v1/completions", json=streamed).headers["X-Job-Id"]})
        assert len(list(api.events(job))) > 3000
        browser = page.context.new_cdp_session(page)
        browser.send("Performance.enable")
        visit(page, api, f"/jobs/{job['id']}")
        expect(page.locator(".answer pre")).to_have_text(text_of(job))
        metrics = browser.send("Performance.getMetrics")["metrics"]
        assert 0 < next(each["value"] for each in metrics if each["name"] == "LayoutCount") < 100

        server.answer = lambda body: [chunk(delta={"content": "A cat."}), chunk("stop")]
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        content = [{"type": "text", "text": "What is this?"}, image]
        job = submit(api, "/v1/chat/completions", messages=[{"role": "user", "content": content}])
        page.goto(f"{api.server.url}/#/jobs/{job['id']}")
        expect(page.locator(".text pre")).to_have_text(["user: What is this? [image]", "A cat."])


def test_a_scheduled_job_shows_its_time_and_has_not_waited(page, site):
    job = site.acme.submit(start_at=time.time() + 3600)
    visit(page, site.acme, "/jobs")
    row = page.locator("tr", has_text=short(job))
    expect(row).to_contain_text("scheduled")
    expect(row.locator("[data-label=Waited]")).not_to_have_text(re.compile(r"\d"))
    row.get_by_role("link").click()
    expect(page.locator("#job")).to_contain_text(re.compile(r"Scheduled for\d+ \w+ \d{4}"))
