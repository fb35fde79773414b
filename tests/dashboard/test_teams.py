"""The teams view, and the API's own page."""

from playwright.sync_api import expect

from ..policies import accepts
from .pages import MARKUP, agree, press, visit


def test_an_admin_makes_and_revokes_a_key_and_sees_usage(page, site):
    site.acme.outcome(site.acme.submit())
    visit(page, site.ops, "/teams")
    page.get_by_label("Tenant of the new key").fill("acme")
    page.get_by_label("Name of the new key").fill(MARKUP)
    page.keyboard.press("Enter")
    key = page.locator("main code").text_content()
    assert accepts(site.ops, key)
    press(page, "Revoke")
    agree(page, MARKUP)
    expect(page.get_by_label("Keys").locator("td")).to_contain_text([MARKUP, "acme", "revoked"])
    assert not accepts(site.ops, key)
    expect(page.get_by_label("Usage")).to_contain_text("acme")
    press(page, "Forget key")
    expect(page.get_by_label("API key")).to_be_visible()
    assert key not in page.content()


def test_the_api_docs_load_nothing_from_elsewhere(page, site):
    visit(page, site.ops, "/teams")
    page.get_by_role("link", name="API docs").click()
    expect(page.get_by_text("/admin/keys").first).to_be_visible()
