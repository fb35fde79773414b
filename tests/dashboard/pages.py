"""What a person does at the dashboard."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def visit(page, api, address):
    """Opens the address, and signs in with the client's key if it has one."""
    page.goto(f"{api.server.url}/#{address}")
    if key := api.headers.get("Authorization", "").removeprefix("Bearer "):
        sign_in(page, key)
        expect(page.locator("#who")).to_be_visible()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    press(page, "Open")


def press(within, label):
    within.get_by_role("button", name=label, exact=True).click()


def agree(page, target):
    """Agrees to the confirmation, which must name its target."""
    box = page.get_by_role("alertdialog")
    expect(box).to_contain_text(target)
    box.get_by_role("button").last.click()


def poll(page):
    """Has the page refresh by itself, as it does every 1.5 s, without that wait."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def short(job):
    return job["id"][4:14]
