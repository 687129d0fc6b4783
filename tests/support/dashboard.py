"""The fixtures and steps of the dashboard's tests. Any error in a page fails its test."""

import re

import pytest
from playwright.sync_api import expect

from support.js import chromium

PATIENCE = 90_000  # milliseconds, for a gVisor room on a busy machine
MARKUP = "<img src=x id=canary>"
# What Chromium says of a refused or dropped connection, which some tests bring about.
EXPECTED = re.compile(r"WebSocket connection to|status of (40[0134]|502)|net::ERR_")
LOCAL = re.compile(r"(blob:)?https?://(127\.0\.0\.1|[\w.-]+\.(localhost|test)):\d+/")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with chromium("*.localhost", "*.test") as browser:
        yield browser


@pytest.fixture
def page(browser, served):
    faults = []
    options = {"base_url": served.url, "ignore_https_errors": True, "locale": "en-US"}
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda r: LOCAL.match(r.url) or faults.append(r.url))
        yield page
        assert not page.locator("#canary").count()
    assert not [fault for fault in faults if not EXPECTED.search(fault)]


@pytest.fixture
def token(served):
    return served.token(host_access=True)


@pytest.fixture
def client(served, token):
    yield served.client(token)
    http = served.http(token)
    for room in http.get("/api/rooms").json()["items"]:
        http.delete(f"/api/rooms/{room['id']}")


def sign_in(page, token, at="/"):
    page.goto(at)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def shows(page, *texts, within="main"):
    for text in texts:
        expect(page.locator(within)).to_contain_text(text)
