"""The jobs view."""

import re

from playwright.sync_api import expect

from ..deployment import eventually
from .pages import MARKUP, agree, press, visit


def test_a_prompt_is_tried_watched_cancelled_and_retried_and_stays_text(page, site):
    visit(page, site.odd, "/jobs")
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("Lane to use").select_option("batch")
    page.get_by_label("Most tokens").fill("1e30")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("`body.max_tokens`: input should be")
    page.get_by_label("Most tokens").fill("30000")
    press(page, "Send")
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
