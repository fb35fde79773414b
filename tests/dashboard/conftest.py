"""One headless Chromium and one deployment for all of the dashboard's tests.

They last for this package only, because Playwright holds the thread's event loop while it runs.
"""

import pytest
from playwright.sync_api import expect, sync_playwright

from devkit.local import chromium

from ..deployment import TENANTS, Deployment
from .pages import MARKUP

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def site(tmp_path_factory, tiny, tiny_embedder):
    models = {"tiny": tiny, "embedder": tiny_embedder}
    flags = [w for n, path in models.items() for w in ("--model", path, "--served-model-name", n)]
    with Deployment(tmp_path_factory.mktemp("dashboard"), tiny) as site:
        api = site.api(*flags, "--max-num-seqs", 2, role="serve")
        api.set_policy(tenants=TENANTS | {MARKUP: {"keys": ["odd-key"]}})
        site.ops, site.acme, site.odd = map(api.with_key, ("ops-key", "acme-key", "odd-key"))
        yield site


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium())


@pytest.fixture
def blank_page(browser):
    """A tab that fails its test on a script's error, a breach of the CSP or an outside request."""
    faults = []

    def check(request):
        if not request.url.removeprefix("blob:").startswith("http://127.0.0.1:"):
            faults.append(request.url)

    def answer(box):
        if box.type != "beforeunload":
            faults.append(box.message)
        box.accept()

    with browser.new_context(locale="en-GB") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", check)
        page.on("dialog", answer)
        yield page
    assert faults == []


@pytest.fixture
def page(blank_page, site):
    """A tab for the shared deployment, in which no job of the test is left running."""
    yield blank_page
    for tenant in (*TENANTS, MARKUP):
        site.ops.post("/admin/cancel", json={"tenant": tenant})
