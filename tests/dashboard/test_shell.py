"""What holds in every view: addresses, steadiness, outages and signing in."""

import re

from playwright.sync_api import expect

from ..deployment import ENDLESS, eventually
from .pages import MARKUP, agree, poll, press, short, sign_in, visit

NOTE_BLOCKED_BUTTONS = """() => {
    window.blocked = [];
    new MutationObserver((changes) => blocked.push(...changes.map((c) => c.target.textContent)))
        .observe(document, { subtree: true, attributeFilter: ["aria-disabled"] });
}"""


def cut_off(page, calls="**/v1/**"):
    page.route(calls, lambda route: route.abort())
    poll(page)


def restore(page):
    page.unroute_all()
    poll(page)


def prompts_of(api, **filters):
    pages = (api.get(f"/v1/jobs/{job['id']}/inputs").json() for job in api.jobs(**filters))
    return [each["data"][0]["text"] for each in pages]


def test_each_view_has_an_address_that_survives_signing_in_a_reload_and_back(page, site):
    job = site.acme.outcome(site.acme.submit())
    visit(page, site.acme, "/jobs?status=completed")
    assert page.get_by_label("Prompt").bounding_box()["y"] < 200
    page.get_by_role("link", name=short(job)).press("Enter")
    expect(page.locator("main")).to_be_focused()
    page.reload()
    expect(page.locator("#job h2").first).to_have_text(job["id"])
    page.get_by_label("Prompt", exact=True).and_(page.locator("textarea")).fill("Half a thought")
    for name in ("Reports", "Teams"):
        page.get_by_label("Views").get_by_role("link", name=name).click()
        expect(page).to_have_title(f"{name} · Fairlane")
    for _ in range(3):
        page.go_back()
    expect(page.get_by_label("Status")).to_have_value("completed")
    expect(page.locator("textarea")).to_have_value("Half a thought")


def test_a_refresh_moves_nothing_under_the_pointer_or_the_focus(page, site):
    first = site.acme.submit(ENDLESS)
    visit(page, site.acme, "/jobs")
    rows, link = page.locator("tbody tr"), page.get_by_role("link", name=short(first))
    link.hover()
    place, second = link.bounding_box(), site.acme.submit()
    site.acme.cancel(first)
    poll(page)
    expect(rows.first).to_contain_text(f"{short(first)}cancelled")
    assert link.bounding_box() == place
    page.mouse.move(0, 0)
    poll(page)
    expect(rows.first).to_contain_text(short(second))

    page.keyboard.press("Shift")
    link.focus()
    place, third = link.bounding_box(), site.acme.submit()
    poll(page)
    expect(page.locator("[data-held]")).to_be_attached()
    expect(link).to_be_focused()
    assert link.bounding_box() == place
    page.get_by_label("Job id").focus()
    poll(page)
    expect(rows.first).to_contain_text(short(third))


def test_the_page_scrolls_with_what_grows_above_the_pointer(page, site):
    page.route("**/bokeh/*", lambda route: route.abort())
    visit(page, site.ops, "/queue")
    drain = page.get_by_label("embedder", exact=True).get_by_role("button", name="Drain")
    drain.hover()
    place, queue = drain.bounding_box(), site.ops.get("/v1/queue").json()
    for model in queue["models"]:
        model["workers"] += [model["workers"][0] | {"id": "new"}] * (model["model"] == "tiny")
    page.route("**/v1/queue", lambda route: route.fulfill(json=queue))
    poll(page)
    expect(page.get_by_role("cell", name="new")).to_be_attached()
    assert abs(drain.bounding_box()["y"] - place["y"]) < 1


def test_a_second_click_or_press_on_cancel_does_nothing(page, site):
    job = site.acme.submit(ENDLESS)
    visit(page, site.acme, f"/jobs/{job['id']}")
    cancel = page.get_by_role("button", name="Cancel", exact=True)
    place = cancel.bounding_box()
    cancel.press("Enter")
    page.keyboard.press("Escape")
    expect(cancel).to_be_enabled()
    expect(cancel).to_be_focused()
    page.keyboard.press("Enter")
    agree(page, f"Cancel job {short(job)}?")
    expect(page.locator("#job .badge").first).to_have_text("cancelled")
    expect(cancel).to_be_focused()
    page.keyboard.press("Enter")
    page.mouse.click(place["x"] + 10, place["y"] + 10)
    assert cancel.bounding_box() == place
    expect(page.get_by_role("alertdialog")).to_have_count(0)

    page.get_by_role("button", name="Retry").dblclick(delay=80)
    expect(page.locator("#job")).to_contain_text(f"Retry of{short(job)}")
    assert [each["retry_of"] for each in site.acme.jobs(limit=2)] == [job["id"], None]


def test_an_outage_shows_wherever_the_page_is_and_every_send_in_it_arrives_once(page, site):
    page.set_viewport_size({"width": 360, "height": 400})
    visit(page, site.acme, "/jobs")
    page.get_by_label("As chat").uncheck()
    page.get_by_label("Max tokens").fill("2")
    cut_off(page)
    page.mouse.wheel(0, 5000)
    page.wait_for_function("() => scrollY > 0")
    expect(page.locator("#outage")).to_contain_text("The service is not answering.")
    expect(page.locator("#outage")).to_be_in_viewport(ratio=1)

    page.set_viewport_size({"width": 1280, "height": 720})
    for text in ("First in an outage", "Second in an outage", "Called off"):
        page.get_by_label("Prompt").fill(text)
        press(page, "Send")
    expect(page.get_by_role("alert").filter(has_text="will be sent")).to_have_count(3)
    page.evaluate(NOTE_BLOCKED_BUTTONS)
    press(page.get_by_role("alert").filter(has_text="Called off"), "Stop trying")
    # The warning that takes its place must not be dismissed by a second click.
    page.wait_for_function("() => blocked.includes('Dismiss')")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/v1/jobs", lose_the_answer)
    eventually(lambda: page.wait_for_timeout(50) or "Second in an outage" in prompts_of(site.acme))
    restore(page)
    expect(page.locator(".notice.waiting, #outage")).to_have_count(0)
    expect(page.locator(".prompt pre")).to_contain_text("in an outage")
    expect(page.locator(".notice.warning")).to_contain_text("“Called off” may not have been sent")
    sent = [each for each in prompts_of(site.acme) if re.search("outage|Called", each)]
    assert sorted(sent) == ["First in an outage", "Second in an outage"]


def test_a_warning_that_something_may_not_have_been_done_stays_until_dismissed(page, site):
    job = site.acme.submit(ENDLESS)
    visit(page, site.acme, f"/jobs/{job['id']}")
    cut_off(page, "**/cancel")
    press(page, "Cancel")
    agree(page, short(job))
    warning = page.get_by_role("alert")
    expect(warning).to_contain_text(f"“Cancel job {short(job)}” may not have been done.")
    restore(page)
    page.get_by_role("link", name="All jobs").click()
    page.get_by_label("Job id").fill(short(job))
    press(page, "Find")
    expect(page.locator("#job")).to_contain_text("running")
    press(warning, "Dismiss")
    expect(warning).to_have_count(0)


def test_a_key_is_kept_only_once_it_is_accepted_and_leaves_nothing_behind(page, site):
    job = site.acme.outcome(site.acme.submit({"prompt": "private"}))
    page.goto(f"{site.acme.server.url}/#/jobs/{job['id']}")
    expect(page.get_by_label("API key")).to_be_focused()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The API key is not valid.")
    cut_off(page)
    sign_in(page, "acme-key")
    expect(page.get_by_role("alert")).to_contain_text("The key has not been kept")
    restore(page)
    assert page.evaluate("sessionStorage.length") == 0
    expect(page.get_by_label("API key")).to_have_value("acme-key")

    press(page, "Open")
    expect(page.locator(".prompt pre")).to_have_text("private")
    page.locator("textarea").fill("a private thought")
    cut_off(page, "**/v1/jobs")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("will be sent")
    press(page, "Forget key")
    agree(page, "will not be sent")
    expect(page.get_by_label("API key")).to_have_value("")
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
    restore(page)
    sign_in(page, "odd-key")
    expect(page.locator("#who")).to_have_text(MARKUP)
    expect(page.locator("textarea")).to_have_value("")
    assert not re.search(f"private|acme|{short(job)}", page.content() + page.url)
