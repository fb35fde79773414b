"""The teams view, and the API's own page."""

import csv
import re
import time

import pytest
from playwright.sync_api import expect

from fairlane.schemas.times import iso

from ..deployment import TENANTS, eventually
from ..policies import accepts
from .pages import MARKUP, agree, fits_a_phone, poll, press, visit

WEBHOOK = {"allowed_prefixes": ["http://127.0.0.1/hooks"], "secret": "a-long-secret"}
KEY = {"Authorization": "Bearer ops-key"}


def tenants(api):
    return {each["name"]: each for each in api.get("/admin/tenants").json()["data"]}


def new_key(api, tenant, name):
    return api.post("/admin/keys", json={"tenant": tenant, "name": name}).json()


def control(page, label):
    return page.get_by_label(label, exact=True)


def rows(page, table):
    return page.get_by_role("table", name=table).locator("tbody tr")


def save(page):
    press(page, "Save")
    expect(page.get_by_text("not saved")).to_be_hidden()


@pytest.fixture
def team(site, unique):
    """A tenant of the test's own, with settings that the form does not show."""
    settings = {"keys": [unique], "webhook": WEBHOOK, "min_tokens_per_s": 2.5, "max_queued": 5}
    made = site.ops.post("/admin/tenants", json={"name": unique, "settings": settings}).json()
    yield made
    site.ops.delete(f"/admin/tenants/{made['id']}")


@pytest.fixture
def other_page(browser):
    """A second admin's tab, in a zone whose clocks change."""
    with browser.new_context(locale="en-GB", timezone_id="Europe/Berlin") as context:
        yield context.new_page()


def test_an_admin_takes_on_a_team_by_keyboard_and_removes_it(page, site):
    visit(page, site.ops, "/teams")
    expect(rows(page, "Tenants").filter(has_text=MARKUP)).to_be_visible()
    press(page, "Add tenant")
    control(page, "Name").focus()
    for text in ("__proto__", "0", "1.000"):
        page.keyboard.insert_text(text)
        page.keyboard.press("Tab")
    page.get_by_label("All models").press("Space")
    control(page, "tiny").press("Space")
    for wrong, said, right in (
        ("Monthly tokens", "whole number", "1,000"),
        ("Weight", "0.001", "2.5"),
    ):
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text(re.compile(f"^{wrong}: .*{said}"))
        expect(control(page, wrong)).to_be_focused()
        control(page, wrong).fill(right)
    page.reload()
    control(page, "Name").press("Enter")
    control(page, "Key's name").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()
    key = page.locator(".secret code").text_content()
    assert [each.id for each in site.ops.with_key(key).openai.models.list()] == ["tiny"]
    made = tenants(site.ops)["__proto__"]
    assert (made["settings"]["weight"], made["budget"]["tokens_per_month"]) == (2.5, 1000)

    page.reload()
    expect(page.locator(".secret code")).to_have_text(key)
    fits_a_phone(page)
    press(page, "Hide")
    expect(page.locator(".secret")).to_have_count(0)
    assert key not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")

    page.get_by_role("link", name="Tenants").click()
    page.get_by_role("link", name="__proto__").click()
    press(page, "Remove")
    agree(page, "Remove __proto__?")
    expect(rows(page, "Tenants").first).to_be_visible()
    expect(rows(page, "Tenants")).not_to_contain_text(["__proto__"])
    assert "__proto__" not in tenants(site.ops) and not accepts(site.ops, key)


def test_two_admins_edit_one_tenant_and_neither_loses_an_edit(page, other_page, site, team):
    def settings():
        return tenants(site.ops)[team["name"]]["settings"]

    for each in (page, other_page):
        visit(each, site.ops, f"/teams/{team['id']}")
    expect(control(page, "Ended jobs stay for")).to_have_attribute("placeholder", "1d")
    control(page, "Weight").fill("3")
    control(page, "File storage").fill("2GB")
    control(other_page, "Waiting jobs").fill("")
    control(other_page, "Monthly tokens").fill("500")
    save(other_page)
    save(page)
    wanted = team["settings"] | {"weight": 3, "max_stored_bytes": 2e9, "tokens_per_month": 500}
    del wanted["max_queued"]
    assert settings() == wanted
    poll(other_page)
    expect(control(page, "Monthly tokens")).to_have_value("500")
    expect(control(other_page, "Weight")).to_have_value("3")

    for label, mine, theirs in (("Weight", "4", "7"), ("Monthly tokens", "600", "9000")):
        control(page, label).fill(mine)
        control(other_page, label).fill(theirs)
    save(other_page)
    press(page, "Save")
    expect(page.get_by_text("so nothing was saved")).to_be_visible()
    weight, budget = (
        page.locator(".note", has_text=f"{n}: someone else has changed this")
        for n in ("Weight", "Monthly tokens")
    )
    expect(weight.locator("b")).to_have_text(["7", "4"])
    expect(budget.locator("b")).to_have_text(["9,000", "600"])
    expect(control(page, "Weight")).to_have_value("4")
    press(budget, "Use theirs")
    press(weight, "Keep mine")
    save(page)
    assert settings() == wanted | {"weight": 4, "tokens_per_month": 9000}

    control(page, "Weight").fill("5")
    page.route("**/admin/tenants/*", lambda sent: sent.abort(), times=1)
    press(page, "Save")
    expect(page.get_by_text(f"“Save {team['name']}” may not have been done")).to_be_visible()
    site.ops.delete(f"/admin/tenants/{team['id']}").raise_for_status()
    poll(page)
    expect(page.get_by_text("has been removed")).to_be_visible()
    expect(control(page, "Weight")).to_have_value("5")


def test_an_admin_cannot_shut_itself_out(page, site):
    visit(page, site.ops, f"/teams/{tenants(site.ops)['ops']['id']}")
    expect(page.get_by_role("button", name="Remove")).to_be_disabled()
    expect(control(page, "Admin")).to_be_disabled()
    control(page, "Open connections").fill("1")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("you could not use this page")


def test_keys_last_through_their_day_and_are_filtered_and_paged(other_page, site, team):
    page, name = other_page, team["name"]
    for number in range(21):
        new_key(site.ops, name, f"bot {number}")
    visit(page, site.ops, f"/teams/keys?tenant={name}")
    for day, end in (
        ("2037-03-29", "2037-03-29T22:00:00Z"),
        ("2037-10-25", "2037-10-25T23:00:00Z"),
    ):
        control(page, "Last day").fill(day)
        control(page, "Key's name").fill(day)
        control(page, "Key's name").press("Enter")
        expect(rows(page, "Keys").first).to_contain_text(day)
        (made,) = site.ops.get("/admin/keys", params={"search": day}).json()["data"]
        assert iso(made["expires_at"]) == end
    expect(rows(page, "Keys").first).to_contain_text("end of 25 Oct 2037")
    expect(page.locator(".secret")).to_have_count(2)

    press(page, "Next")
    expect(rows(page, "Keys")).to_have_count(3)
    page.reload()
    expect(rows(page, "Keys")).to_contain_text(["bot 2", "bot 1", "bot 0"])
    press(rows(page, "Keys").last, "Revoke")
    agree(page, f"“bot 0” of {name}")
    expect(rows(page, "Keys").last).to_contain_text("revoked")
    control(page, "Status").select_option("active")
    expect(rows(page, "Keys")).to_have_count(20)
    control(page, "Name or id").fill("BOT 1")
    page.keyboard.press("Enter")
    expect(rows(page, "Keys")).to_have_count(11)
    press(page, "Forget key")
    expect(page.get_by_label("API key")).to_be_visible()
    assert "sk-fl-" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")


def test_usage_is_shown_by_month_and_key_name_and_a_team_sees_its_own(page, other_page, site, team):
    name, today = team["name"], time.strftime("%Y-%m-%d", time.gmtime())
    site.ops.patch(f"/admin/tenants/{team['id']}", json={"settings": {"tokens_per_month": 20}})
    member = site.ops.with_key(new_key(site.ops, name, MARKUP)["key"])
    member.outcome(member.submit({"prompt": [1000] * 13}))

    visit(page, site.ops, f"/teams?search={name}")
    expect(rows(page, "Tenants")).to_contain_text(["17 of 20 tokens85%"])
    page.goto(f"{page.url.partition('#')[0]}#/teams/usage?tenant={name}")
    control(page, "By").select_option("key_name")
    expect(rows(page, "Usage").locator("td")).to_have_text([name, MARKUP, "1", "13", "0", "4"])
    control(page, "Month").select_option(index=1)
    expect(page.get_by_text("No job ended on those days")).to_be_visible()
    control(page, "Last day").fill(today)
    press(page, "Show")
    expect(rows(page, "Usage")).to_have_count(1)
    with page.expect_download() as saved:
        press(page, "Download CSV")
    assert saved.value.suggested_filename.endswith(f"-01-{today}.csv")
    header, row = csv.reader(saved.value.path().read_bytes().decode().splitlines())
    assert header[0] == "\N{BYTE ORDER MARK}tenant"
    assert row == [name, MARKUP, "1", "13", "0", "4"]
    fits_a_phone(page)

    visit(other_page, member, "/teams/keys")
    expect(other_page.get_by_role("meter")).to_have_attribute("aria-valuenow", "85")
    expect(rows(other_page, "Usage").locator("td")).to_have_text([MARKUP, "1", "13", "0", "4"])


def test_the_first_tenant_turns_keys_on_and_its_admin_stays_signed_in(blank_page, embedded):
    page, api = blank_page, embedded.api()
    visit(page, api, "/teams")
    press(page, "Add the first tenant")
    control(page, "Name").fill("ops")
    key = page.locator(".secret code").text_content()
    control(page, "I have saved this key").check()
    press(page, "Add tenant")
    agree(page, "Add ops, and turn keys on?")
    expect(rows(page, "Tenants")).to_contain_text(["ops"])
    expect(page.locator("#who")).to_have_text("ops (admin)")
    assert accepts(api, key) and not accepts(api, "another")


def test_a_key_that_is_revoked_on_one_replica_is_signed_out_on_the_other(
    blank_page, other_page, on_kafka
):
    servers = [on_kafka.start("api") for _ in range(2)]
    first, second = (on_kafka.connect(each).with_key("ops-key") for each in servers)
    first.set_policy(tenants=TENANTS)
    made = new_key(first, "ops", "second admin")
    eventually(lambda: accepts(second, made["key"]))
    pages, address = (blank_page, other_page), f"/teams/{tenants(first)['acme']['id']}"
    visit(blank_page, first, address)
    visit(other_page, second.with_key(made["key"]), address)
    for page, label in zip(pages, ("Weight", "Monthly tokens"), strict=True):
        control(page, label).fill("8")
    for page in pages:
        save(page)
    settings = tenants(second)["acme"]["settings"]
    assert (settings["weight"], settings["tokens_per_month"]) == (8, 8)
    blank_page.get_by_role("link", name="Keys", exact=True).click()
    press(blank_page, "Revoke")
    agree(blank_page, "second admin")
    expect(other_page.get_by_text("The API key has been revoked.")).to_be_visible()


def test_the_api_docs_load_nothing_from_elsewhere_and_their_example_runs(page, site):
    visit(page, site.ops, "/teams")
    page.get_by_role("link", name="API docs").click()
    page.route("**/v1/completions", lambda sent: sent.continue_(headers=sent.request.headers | KEY))
    page.get_by_role("link", name="/v1/completions", exact=True).click()
    press(page, "Try it out")
    with page.expect_response("**/v1/completions") as reply:
        press(page, "Execute")
    assert reply.value.json()["usage"]["completion_tokens"] > 0
