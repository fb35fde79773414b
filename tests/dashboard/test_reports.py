"""The reports view."""

import re
import time
from contextlib import contextmanager
from datetime import date, datetime, timedelta

import pytest
from playwright.sync_api import expect

from ..batching import by_id, ended, line, start
from ..reporting import PROMPT, ok, report_when, shouting_site, start_report, table_of, workbook
from .pages import MARKUP, agree, fits_a_phone, poll, press, sign_in, visit


@pytest.fixture(scope="module")
def shouting(tmp_path_factory, tiny, tiny_model_files):
    tenants = {name: {} for name in ("lister", "uploader", "keeper")}
    folder = tmp_path_factory.mktemp("reports")
    with shouting_site(folder, tiny, tiny_model_files.tokenizer, **tenants) as site:
        yield site


@pytest.fixture
def site(shouting):
    shouting.release.clear()
    yield shouting
    shouting.release.set()


@pytest.fixture
def page(blank_page):
    return blank_page


def choose(page, label, name, content):
    data = content.encode() if isinstance(content, str) else content
    file = {"name": name, "mimeType": "text/plain", "buffer": data}
    page.get_by_label(label, exact=True).set_input_files(file)


def saved(page, label):
    """Presses a button, and returns the name and the content of what it downloads."""
    with page.expect_download() as download:
        press(page, label)
    return download.value.suggested_filename, download.value.path().read_bytes()


def button(page, label):
    return page.get_by_role("button", name=label, exact=True)


def asking(name, text):
    return line(name, {"prompt": f"Shout: {text}", "max_tokens": 99})


@contextmanager
def failing_store(site):
    (uploads,) = site.folder.rglob("uploads")
    moved = uploads.rename(uploads.with_name("moved"))
    uploads.touch()
    try:
        yield
    finally:
        uploads.unlink()
        moved.rename(uploads)


def test_an_analyst_gets_from_a_workbook_to_a_report_and_loses_no_draft(page, site):
    tickets = [["id", "text"], ["007", "I was charged"], ["008", MARKUP], ["009", None]]
    book = workbook(Notes=[["a", "b", "c"], [1, 2, 3]], Tickets=tickets)
    visit(page, site.acme, "/reports")
    press(page, "New report")
    choose(page, "Table", "broken.csv", 'id,text\n1,"a"b')
    expect(page.get_by_role("alert")).to_contain_text("line 2 has a misplaced quote")
    choose(page, "Table", f"{MARKUP[:28]}.xlsx", book)
    page.get_by_label("Sheet").select_option("Tickets")
    expect(page.get_by_label("First rows of the table").locator("td")).to_have_text(
        ["007", "I was charged", "008", MARKUP, "009", ""]
    )
    expect(page.locator("main")).to_contain_text("3 rows and 2 columns")

    page.get_by_label("Prompt").fill("Shout: ")
    press(page, "Try the first rows")
    expect(page.get_by_role("alert")).to_contain_text("The prompt names no column")
    press(page, "{text}")
    page.get_by_label("The answer is").select_option("fields")
    page.get_by_label("Name").fill("topic")
    page.get_by_label("Type").select_option("choice")
    page.get_by_label("Choices").fill("billing, app")
    press(page, "Add a field")
    expect(page.get_by_label("Name").last).to_be_focused()
    page.keyboard.type("letters")
    page.keyboard.press("Tab")
    page.keyboard.press("W")

    page.route("**/v1/**", lambda route: route.abort())
    page.reload()
    expect(page.locator("#outage")).to_be_visible()
    page.unroute("**/v1/**")
    poll(page)
    expect(page.get_by_label("Prompt")).to_have_value(PROMPT)
    press(page, "Try the first rows")
    trial = page.get_by_label("Rows of the trial")
    expect(trial.locator("th")).to_have_text(["text", "topic", "letters"])
    expect(trial.locator("td")).to_contain_text(["I was charged", "billing", "13", MARKUP, "app"])
    expect(page.locator("main")).to_contain_text("This is only a trial")
    expect(page.locator("dl")).to_contain_text("Rows3Different prompts2")
    assert (
        ok(site.acme.get("/v1/reports"))["data"] == [] and not page.locator("main img, b").count()
    )
    fits_a_phone(page)

    page.get_by_label("Finish by").fill("2020-01-01T08:00")
    press(page, "Start report")
    expect(page.get_by_role("alert")).to_have_text("“Finish by” is in the past.")
    page.get_by_label("Finish by").fill(f"{datetime.now() + timedelta(hours=2):%Y-%m-%dT%H:%M}")
    press(page, "Start report")
    page.wait_for_url("**/reports/batch_*")
    page.reload()
    expect(page.locator("h2 .badge")).to_have_text("Finished")
    expect(page.locator("dd .badge")).to_have_text("Met")
    expect(page.get_by_label("First rows").locator("td")).to_contain_text(["billing", MARKUP])
    fits_a_phone(page)
    page.get_by_label("Format").select_option("csv")
    name, data = saved(page, "Download")
    assert name.endswith("-answers.csv")
    assert data.decode().splitlines()[:2] == [
        "id,text,topic,letters",
        "007,I was charged,billing,13",
    ]

    press(page, "Edit and run again")
    expect(page.get_by_label("Choices")).to_have_value("billing, app")
    expect(page.get_by_label("Sheet")).to_have_value("Tickets")
    press(page, "Forget key")
    assert "Shout" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_report_that_is_partial_cancelled_or_all_failed_looks_so(page, site):
    api = site.ops.with_key("lister-key")
    mute = start_report(api, table_of("mute", "word " * 1100), "Mute.csv")
    late = start_report(api, table_of("one", "held", "flaky"), "late.csv", finish_by=time.time())
    counts = {"total": 3, "completed": 1, "failed": 1}
    report_when(api, late, lambda now: now["request_counts"] == counts)
    visit(page, api, "/reports")
    expect(page.locator("tbody .badge")).to_have_text(["Running", "Behind", "All rows failed"])
    page.get_by_label("File name").fill("mute")
    page.keyboard.press("Enter")
    expect(page.locator("td a")).to_have_text(["Mute.csv"])
    page.get_by_label("To").fill(str(date.today() - timedelta(days=2)))
    expect(page.locator("main")).to_contain_text("None matches")
    page.get_by_label("To").fill(str(date.fromtimestamp(mute["created_at"])))
    page.get_by_role("link", name="Mute.csv").click()
    expect(page.locator("main")).to_contain_text(
        "1 row failed, on line 2: The model's answer is empty."
    )
    expect(page.get_by_label("First rows")).to_contain_text("maximum context length")
    assert "--" not in page.locator("main").inner_text()
    press(page, "Delete")
    agree(page, "Mute.csv")

    page.get_by_role("link", name="late.csv").click()
    expect(button(page, "Download")).to_be_disabled()
    name, data = saved(page, "Download partial")
    assert name == "late-answers-partial.csv" and b"held,,This row has not run yet." in data
    with failing_store(site):
        poll(page)
        expect(page.get_by_role("alert")).to_contain_text("the file store failed")
        press(page, "Cancel")
        agree(page, "late.csv")
        expect(page.locator(".progress")).to_contain_text("1 cancelled")
    expect(page.locator(".progress")).to_have_text("1 of 3 rows answered · 1 failed · 1 cancelled")
    expect(page.locator("h2 .badge")).to_have_text("Cancelled")
    site.release.set()
    press(page, "Retry unanswered")
    expect(page.locator(".progress")).to_have_text("3 of 3 rows answered")


def test_an_upload_shows_its_progress_and_a_wrong_url_is_blamed_on_its_line(page, site):
    visit(page, site.ops.with_key("uploader-key"), "/reports/batches")
    wrong = [line(0, url="/v1/chat/completions"), line(1), line(2), line(3, url="/v1/other")]
    choose(page, "File of requests", "wrong.jsonl", "\n".join([*wrong, " " * 300_000]))
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    unlimited = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
    network.send("Network.emulateNetworkConditions", unlimited | {"uploadThroughput": 100_000})
    press(page, "Start batch")
    expect(page.get_by_role("meter")).to_have_attribute(
        "aria-valuenow", re.compile(r"^[1-9]\d?(\.|$)")
    )
    press(page, "Stop")
    expect(page.get_by_role("meter")).to_have_count(0)
    network.send("Network.emulateNetworkConditions", unlimited)
    with failing_store(site):
        press(page, "Start batch")
        expect(page.get_by_role("alert")).to_contain_text("the file store failed")
    press(page, "Start batch")
    blamed = [f"Line {n} needs the `url` /v1/completions." for n in (1, 4)]
    expect(page.locator("td.wide")).to_have_text(blamed)

    page.go_back()
    rows = "\r\n".join([asking("good", "hi"), line(MARKUP, {"max_tokens": -1})]).encode("utf-16")
    choose(page, "File of requests", "rows.jsonl", rows)
    press(page, "Start batch")
    expect(page.locator("h2 .badge")).to_have_text("Some rows failed")
    expect(page.locator("td")).to_contain_text([MARKUP, "max_tokens"])

    page.get_by_role("link", name="Files").click()
    press(page.locator("tr", has_text="_errors.jsonl"), "Delete")
    agree(page, "_errors.jsonl")
    expect(page.locator("tbody tr")).to_have_count(3)
    page.go_back()
    expect(page.locator("main")).to_contain_text("The file of errors has been deleted")
    expect(button(page, "Download errors")).to_be_disabled()
    name, data = saved(page, "Download results")
    assert (name, list(by_id(data))) == ("rows-results.jsonl", ["good"])


def test_batches_are_paged_and_cancelled_on_a_phone_and_an_admin_sees_no_text(page, site):
    api = site.ops.with_key("keeper-key")
    ended(api, start(api, [line(0, {"max_tokens": -1})]))
    for _ in range(9):
        start(api, [asking(0, "hi")])
    start(api, [asking(0, "hi"), asking(1, "held")])
    visit(page, api, "/reports/batches")
    row = page.locator("tbody tr").first
    expect(row).to_contain_text("1 of 2 rows answered")
    fits_a_phone(page)
    press(row, "Cancel")
    agree(page, "in.jsonl")
    expect(row).to_contain_text("Cancelled")
    row.get_by_role("link").click()
    expect(page.locator(".card > .progress")).to_have_text("1 of 2 rows answered · 1 cancelled")
    expect(button(page, "Download results")).to_be_disabled()
    assert saved(page, "Download partial")[0] == "in-results-partial.jsonl"
    page.go_back()
    press(page, "Next")
    expect(page.locator("tbody .badge")).to_have_text(["All rows failed"])

    press(page, "Forget key")
    sign_in(page, "ops-key")
    page.get_by_role("link", name="Batches").click()
    page.get_by_label("Whose batches").select_option("all")
    page.get_by_label("Tenant").fill("keeper")
    page.keyboard.press("Enter")
    page.locator("tr", has_text="1 cancelled").filter(has_text="keeper").get_by_role("link").click()
    expect(page.locator("dd").first).to_have_text("keeper")
    expect(page.locator("main button")).to_have_text(["Cancel"])
    assert "in.jsonl" not in page.content()
