import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

_QUIET_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH, and CHROMIUM is not set")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_QUIET_FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A browser page that cannot reach beyond this machine. The test fails if it tries, or logs an error."""
    faults = []

    def guard(route):
        url = urlsplit(route.request.url)
        if url.scheme in ("file", "blob", "data") or url.hostname == "127.0.0.1":
            route.continue_()
        else:
            faults.append(f"asked for {route.request.url}")
            route.abort()

    opened = browser.new_page(viewport={"width": 1400, "height": 1900})
    opened.set_default_timeout(90_000)
    opened.route("**/*", guard)
    opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
    opened.on("pageerror", lambda error: faults.append(str(error)))
    opened.on("dialog", lambda dialog: (faults.append(f"a script ran: {dialog.message}"), dialog.dismiss()))
    yield opened
    opened.close()
    assert faults == []
