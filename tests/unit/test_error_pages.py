"""Who gets an error as a page, and who as JSON."""

import pytest

from sandroom.api.errors import NotFoundError, RateLimitedError
from sandroom.server.http.pages import onward_page
from sandroom.server.http.replies import error_reply

BROWSER = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"


def scope_of(headers, kind="http"):
    return {"type": kind, "headers": [(n.encode(), v.encode()) for n, v in headers.items()]}


@pytest.mark.parametrize(
    ("scope", "media_type"),
    [
        (scope_of({"accept": BROWSER, "sec-fetch-mode": "navigate"}), "text/html"),
        (scope_of({"accept": BROWSER}), "text/html"),
        (scope_of({"accept": BROWSER, "sec-fetch-mode": "cors"}), "application/json"),
        (scope_of({"accept": BROWSER}, "websocket"), "application/json"),
        (scope_of({"accept": "application/json, text/html"}), "application/json"),
        (scope_of({"accept": "text/html, */*; q=.2", "user-agent": "Java/17"}), "application/json"),
        (scope_of({"accept": "*/*", "user-agent": "Mozilla/5.0"}), "application/json"),
        (scope_of({}), "application/json"),
    ],
)
def test_only_a_navigation_gets_a_page(scope, media_type):
    reply = error_reply(RateLimitedError("Slow down."), scope)
    assert (reply.media_type, reply.status_code) == (media_type, 429)
    assert b"Slow down." in reply.body and "retry-after" in reply.headers


def test_text_stays_text():
    markup = '"><canary>\udc80'
    page = error_reply(NotFoundError(markup, markup), scope_of({"accept": BROWSER}))
    for reply in (page, onward_page(f"/{markup}")):
        assert b"<canary" not in reply.body and b"&quot;&gt;&lt;canary&gt;" in reply.body
        assert "default-src 'none'" in reply.headers["content-security-policy"]
