"""What one room's page can see of another's, in a real browser with default settings."""

from contextlib import contextmanager

import httpx2
import pytest
from playwright.sync_api import expect
from support import unused_port
from support.dashboard import PATIENCE
from support.js import chromium
from support.server import Served

from sandroom import Room

# Every page sets a cookie by a header, and /cookies shows those that reached the room.
SITE = """
import http.server, sys
class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Set-Cookie", f"header-{sys.argv[1]}=1; Path=/")
        self.send_header("Set-Cookie", f"domain-{sys.argv[1]}=1; Path=/; Domain=preview.test")
        self.send_header("Referrer-Policy", "no-referrer")
        self.end_headers()
        if self.path.endswith("/form"):
            return self.wfile.write(b"<form method=post action=sent><button>Send</button></form>")
        is_asked = self.path.endswith("/cookies")
        self.wfile.write(str(self.headers["Cookie"] if is_asked else sys.argv[1]).encode())
    do_PUT = do_POST = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Site)
print("ready")
server.serve_forever()"""
STORE = """(name) => {
  try {
    document.cookie = `script-${name}=1; path=/`;
    localStorage.setItem(`stored-${name}`, "1");
  } catch {}
}"""
LOOK = """async () => {
  const sent = await (await fetch("cookies")).text();
  try {
    return `${sent} ${document.cookie} ${Object.keys(localStorage)}`;
  } catch {
    return sent;
  }
}"""

PUT_JSON = """async () => {
  const options = { method: "PUT", headers: { "Content-Type": "application/json" } };
  return (await fetch("api", options)).text();
}"""
FRAME = """(src) => {
  document.body.replaceChildren(Object.assign(document.createElement("iframe"), { src }));
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with chromium("*.localhost", "*.test") as browser:
        yield browser


@contextmanager
def two_sites(connect):
    """Gives the URLs of two rooms, each of the tenant that `connect` makes."""
    with Room(client=connect()) as first, Room(client=connect()) as second:
        rooms = {"alice": first, "bob": second}
        for name, room in rooms.items():
            next(iter(room.spawn(["python", "-c", SITE, name])))
        yield {name: room.expose(8000) for name, room in rooms.items()}


def seen_by_each(browser, urls):
    """Opens every site in one profile, and then says what each can read."""
    with browser.new_context() as profile:
        pages = {name: profile.new_page() for name in urls}
        for name, page in pages.items():
            page.goto(urls[name])
            assert page.inner_text("body") == name
            page.evaluate(STORE, name)
        return {name: page.evaluate(LOOK) for name, page in pages.items()}


def check_own_storage_only(seen):
    for name, other in (("alice", "bob"), ("bob", "alice")):
        assert all(f"{way}-{name}" in seen[name] for way in ("header", "script", "stored"))
        assert other not in seen[name] and "sandroom" not in seen[name]


def check_frames_and_forms(browser, urls, other_site):
    """Bob's page works in a frame and with a form. Without the key, no other page can use it."""

    def send_form(within, action="sent"):
        # Chromium can lose a click on another site's frame that it has not drawn yet.
        send = "(form, action) => { form.action = action; form.requestSubmit() }"
        within.locator("form").evaluate(send, action)
        return expect(within.locator("body"))

    with browser.new_context() as profile:
        profile.set_default_timeout(PATIENCE)
        page = profile.new_page()
        frame = page.frame_locator("iframe")
        for outer in (other_site, urls["alice"]):
            page.goto(outer)
            page.evaluate(FRAME, f"{urls['bob']}/form#part")
            expect(frame.get_by_role("button")).to_be_visible()
            inner = frame.locator("body").evaluate("() => location.href")
            assert inner.endswith("/form#part")
            send_form(frame).to_have_text("bob")
            origin = "/".join(inner.split("/")[:3])
            if ".localhost" in origin:  # as over HTTPS, the browser says where requests come from
                assert inner == f"{origin}/form#part"
                page.evaluate(FRAME, f"{origin}/form")
                expect(frame.locator("h1")).to_have_text("This preview is private.")

        page.goto(f"{urls['bob']}/form")
        assert page.url == f"{origin}/form"
        send_form(page).to_have_text("bob")
        page.goto(f"{urls['alice']}/form")
        send_form(page, f"{origin}/sent").to_contain_text("This preview is private.")


def test_frames_and_forms_on_the_loopback(browser, served):
    with two_sites(served.client) as urls:
        check_frames_and_forms(browser, urls, f"{served.url}/health")


@pytest.mark.parametrize("is_remote", [True, False], ids=["server", "embedded"])
def test_previews_on_the_loopback_share_nothing(browser, served, is_remote):
    program = httpx2.Client(trust_env=False, timeout=120, headers={"User-Agent": "Mozilla/5.0"})
    with two_sites(served.client if is_remote else lambda: None) as urls, program:
        check_own_storage_only(seen_by_each(browser, urls))

        # A program stays on the URL that it was given, even if it calls itself a browser.
        assert urls["bob"].startswith("http://127.0.0.1:")
        assert program.get(urls["bob"]).text == "bob"
        assert "header-bob=1" in program.get(f"{urls['bob']}/cookies").text


def test_previews_with_names_of_their_own_share_nothing(browser):
    port = unused_port()
    served = Served("--preview-url", f"http://*.preview.test:{port}", port=port)
    with served, two_sites(served.client) as urls:
        check_own_storage_only(seen_by_each(browser, urls))
        check_frames_and_forms(browser, urls, f"{served.url}/health")


def test_previews_on_one_remote_name_have_no_storage_to_share(browser, served):
    with two_sites(served.client) as urls:
        remote = {name: url.replace("127.0.0.1", "server.test") for name, url in urls.items()}
        assert seen_by_each(browser, remote) == {"alice": "None", "bob": "None"}

        # A sandboxed page still reaches its own app with a request that needs a preflight.
        with browser.new_context() as profile:
            page = profile.new_page()
            page.goto(remote["bob"])
            assert page.evaluate(PUT_JSON) == "bob"
