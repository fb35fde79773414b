"""The reports view."""

from playwright.sync_api import expect

from ..batching import by_id, line
from ..deployment import ENDLESS
from .pages import MARKUP, agree, fits_a_phone, press, sign_in, visit


def test_batches_are_uploaded_paged_opened_and_downloaded(page, site):
    api = site.ops.with_key("capped-key")
    oldest, *_ = (api.start_batch(1, {"model": "tiny", "max_tokens": 1}) for _ in range(5))
    visit(page, api, "/reports")
    rows = "\r\n".join([line("good"), line(MARKUP, {"max_tokens": -1})]).encode("utf-16")
    file = {"name": "rows.jsonl", "mimeType": "text/plain", "buffer": rows}
    page.get_by_label("file of requests").set_input_files(file)
    press(page, "Start batch")
    expect(page.locator("main")).to_contain_text("completed: 1 of 2 rows, 1 failed")
    expect(page.locator("td")).to_contain_text([MARKUP, "max_tokens"])
    with page.expect_download() as saved:
        press(page, "Download results")
    assert list(by_id(saved.value.path().read_bytes())) == ["good"]
    page.go_back()
    press(page, "Next")
    expect(page.locator("td a")).to_have_text([oldest.id[6:16]])

    press(page, "Forget key")
    sign_in(page, "ops-key")
    page.get_by_label("Whose batches").select_option("all")
    page.get_by_label("Tenant").fill("capped")
    page.keyboard.press("Enter")
    page.locator("tr", has_text="1 failed").get_by_role("link").click()
    expect(page.locator("dd").first).to_have_text("capped")
    expect(page.locator("td")).to_have_count(0)


def test_a_batch_is_cancelled_on_a_phone(page, site):
    batch = site.acme.start_batch(100, ENDLESS)
    visit(page, site.acme, "/reports")
    row = page.locator("tr", has_text=batch.id[6:16])
    expect(row).to_contain_text("0 of 100 rows")
    fits_a_phone(page)
    press(row, "Cancel")
    agree(page, batch.id[6:16])
    expect(row).to_contain_text("cancelled")
