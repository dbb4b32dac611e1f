"""Fixtures for the tests that open the page in Chromium."""

import contextlib
import threading
import urllib.parse

import pytest
from playwright.sync_api import expect

from bench import page as browsing
from tests.cluster.workspace import TIMEOUT_SECONDS

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    if problem := browsing.lacking():
        pytest.skip(problem)
    with browsing.browser() as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """Fails the test on any error in the console, any dialog, and any request to a second origin."""
    errors, origins = [], set()
    made = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light")
    made.set_default_timeout(TIMEOUT_SECONDS * 1000)
    made.on(
        "console",
        lambda message: message.type == "error" and errors.append((message.text, message.location["url"])),
    )
    made.on("pageerror", lambda error: errors.append((str(error), "")))
    made.on("dialog", lambda dialog: (errors.append((dialog.message, "")), dialog.dismiss()))
    made.on("request", lambda request: origins.add(urllib.parse.urlsplit(request.url).netloc))
    yield made
    own = urllib.parse.urlsplit(made.url).netloc
    made.close()
    # The browser itself reports a feed whose server has stopped.
    assert not [text for text, source in errors if not ("net::" in text and source.endswith("/events"))]
    assert origins == {own}


@contextlib.contextmanager
def serving(made):
    """The URL of a `server.Server` that runs in this process."""
    with made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield made.url
        finally:
            made.shutdown()


def figure(page, name):
    """One of those at the top: its value, and then its note."""
    return page.locator("#summary > div", has=page.get_by_text(name, exact=True)).locator("dd")


def expect_rows(page, table, *rows):
    expect(page.locator(f"#{table} tbody tr")).to_have_text(list(rows), use_inner_text=True)
