import pytest
from playwright.sync_api import expect, sync_playwright

from tests.needs import program

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    """For one module only: Playwright keeps an event loop running, which would break others."""
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    """A page that must raise no error, break no policy, and load nothing from elsewhere."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions) as context:
        context.set_default_timeout(90_000)
        page, faults, own = context.new_page(), [], ("http://127.0.0.1:", "file:", "blob:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        yield page
        assert faults == []
