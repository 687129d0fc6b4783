"""The dashboard in Chromium, against the real server. Any error in the page fails a test."""

import re
import time

import pytest
from playwright.sync_api import expect
from support import HOST, PROJECT, eventually
from support.js import chromium
from support.server import FlakyLink, access

from sandroom import Database, Function, Limits, Network, Room, Secret
from sandroom.api.settings import Settings
from sandroom.store import usage
from sandroom.store.backends import open_store

MARKUP = "<img src=x id=canary>"
# What Chromium says of a refused or dropped connection, which some tests bring about.
EXPECTED = re.compile(r"WebSocket connection to|status of 40[01]|net::ERR_")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, served):
    faults = []
    with browser.new_context(base_url=served.url) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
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


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def shows(page, *texts, within="main"):
    for text in texts:
        expect(page.locator(within)).to_contain_text(text)


def test_the_files_and_their_headers(served):
    http = served.http("")
    policy = http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    for source in (PROJECT / "js/src/client").iterdir():
        copy = http.get(f"/dashboard/sandroom/client/{source.name}")
        assert copy.text == source.read_text(), "The build's copy is stale: run scripts/setup."
    assert "Permission is hereby granted" in http.get("/dashboard/xterm/xterm.css").text
    for path in ("nothing.js", "%2e%2e/__init__.py", "index.html", ""):
        assert http.get(f"/dashboard/{path}").json()["error"]["code"] == "not_found"


def test_approving_and_denying(page, token, client):
    paid, note = [], '<img id="canary">\u200b'
    functions = {"pay": Function(lambda cents, note: paid.append(cents), approval=True)}
    room = Room(client=client, functions=functions)
    process = room.spawn(f"host pay {2**60 + 1} '{note}'; host pay 2 second")
    sign_in(page, token, "/#/approvals")
    shows(page, str(2**60 + 1), r"<img id=\"canary\">\u{200b}")
    press(page.locator("main"), "Approve")
    press(page.locator("dialog"), "Approve")
    shows(page, "second")
    press(page.locator("main"), "Deny")
    page.get_by_label("Reason").fill("enough")
    press(page.locator("dialog"), "Deny")
    assert "denied: enough" in process.wait().stderr and paid == [2**60 + 1]
    shows(page, "No call is waiting")


def test_signing_in_and_out(page, token):
    sign_in(page, "sr_" + "0" * 48)
    shows(page, "unknown, expired or revoked")
    sign_in(page, f" {token} ")
    shows(page, "No rooms are open")
    page.reload()
    for name, text in {
        "Databases": "No databases",
        "Snapshots": "no snapshots",
        "Audit": "Nothing is recorded",
        "Usage": "Nothing was used",
    }.items():
        follow(page, name)
        shows(page, text)
    assert not page.context.cookies() and not page.evaluate("localStorage.length")
    assert token not in page.url + page.content()
    press(page, "Sign out")
    assert not page.evaluate("sessionStorage.length")

    sign_in(page, token, "/#/rooms/rm-unknown")
    shows(page, "There is no room")
    access().revoke(token)
    shows(page, "Sign in", "revoked")
    assert not page.evaluate("sessionStorage.length")


def test_a_missing_scope_is_named(page, served):
    sign_in(page, served.token(scopes=["usage"]))
    shows(page, "This token may not", "'rooms' scope")
    follow(page, "Usage")
    shows(page, "Nothing was used")


def test_making_and_closing_a_room_by_keyboard(page, token, client, served):
    def tab_to(name):
        button = page.get_by_role("button", name=name, exact=True)
        expect(button).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if button.evaluate("(button) => button === document.activeElement"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}")

    sign_in(page, token)
    tab_to("New room")
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("mine")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.type("lots\n")
    shows(page, "limits.memory", within="dialog")
    page.get_by_label("Memory").fill("100 MiB")
    page.get_by_label("Allowed hosts").fill(f" GET {HOST}:1 \n\n")
    tab_to("Create")
    shows(page, "of 100 MiB", f"GET {HOST}:1", within="aside")
    (made,) = served.http(token).get("/api/rooms").json()["items"]
    assert (made["labels"], made["enforced"]["memory"]) == ({"name": "mine"}, 100 << 20)
    tab_to("Close")
    tab_to("Close room")
    shows(page, "No rooms are open")


def test_looking_does_not_wake_a_room(page, token, client):
    secrets = {"API_KEY": Secret("made-up", hosts=[HOST])}
    room = Room(client=client, limits=Limits(cpus=2), secrets=secrets, functions={"ping": print})
    room.write_file("kept.txt", "")
    room.sleep()
    sign_in(page, token)
    shows(page, "sleeping", "2 CPUs", "secret API_KEY", "function ping")
    link = page.get_by_role("link", name=room.id)
    link.focus()
    Room(client=client, wall="isolate", labels={"name": "later"})
    shows(page, "later")
    expect(link).to_be_focused()
    link.click()
    shows(page, "Wake it and start a shell", "room.slept", "Peak memory")
    follow(page, "Files")
    shows(page, "Reading its files wakes it")
    assert room.state == "sleeping" and not room.events(type="room.woke")
    assert "made-up" not in page.content()
    press(page, "Wake it and browse")
    shows(page, "kept.txt", "running")


def test_the_terminal(page, token, client, served):
    def enter(keys, seen):
        page.keyboard.type(keys + "\n")
        shows(page, seen, within=".xterm-rows")

    room = Room(client=client)
    room.write_file("paint", rf"printf '\e[31mred\e[38;2;1;2;3mexact\e[m {MARKUP}\n'")
    with FlakyLink(served.port) as link:
        sign_in(page, token, f"{link.url}/#/rooms/{room.id}")
        press(page, "Start a shell")
        shows(page, "$", within=".xterm-rows")
        enter("sh paint", f"redexact {MARKUP}")
        rows = page.locator(".xterm-rows")
        expect(rows.get_by_text("red", exact=True)).to_have_css("color", "rgb(240, 122, 112)")
        expect(rows.get_by_text("exact", exact=True)).to_have_css("color", "rgb(1, 2, 3)")

        link.cut()
        enter("echo once >>log; echo $((6*7))x", "42x")
        assert room.read_file("log") == b"once\n"

        def columns():
            asked = "stty size </proc/$0/fd/0"
            return int(room.exec(["sh", "-c", asked, str(shell.pid)]).stdout.split()[1])

        (shell,) = room.processes()
        assert columns() > 100
        page.set_viewport_size({"width": 400, "height": 700})
        eventually(lambda: columns() < 50)

        page.keyboard.press("Shift+Tab")
        expect(page.get_by_role("link", name="Files")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.type("exit 7\n")
        shows(page, "exit code 7")
        press(page, "Start a shell")
        shows(page, "Shift+Tab")
        expect(rows).to_have_text(re.compile(r"^[^$]*\$\s*$"))
        follow(page, "Rooms")
        eventually(lambda: [process.exit_code for process in room.processes()] == [7, 129])


def test_files_stay_text(page, token, client, tmp_path):
    room = Room(client=client, labels={"name": MARKUP, MARKUP: MARKUP})
    room.write_file(f"{MARKUP}/page.html", MARKUP)
    room.write_file("photo\u202etxt.bin", b"\0\1")
    room.exec(f"mkfifo pipe; touch -d @99999999999999 old # {MARKUP}")
    sign_in(page, token, f"/#/rooms/{room.id}/files")
    shows(page, MARKUP, within="h1")
    shows(page, f"old # {MARKUP}", within=".trail")
    for name, text in ((r"photo\u202etxt.bin", "not text"), ("pipe", "Not a")):
        press(page, name)
        shows(page, text, within=".listing")
        press(page, "workspace")
    press(page, f"{MARKUP}/")
    press(page, "page.html")
    expect(page.locator("pre")).to_have_text(MARKUP)
    with page.expect_download() as saved:
        press(page, "Download page.html")
    assert (saved.value.suggested_filename, saved.value.path().read_text()) == ("page.html", MARKUP)
    assert len(page.context.pages) == 1

    (tmp_path / "sent.bin").write_bytes(data := bytes(range(256)) * 100)
    page.set_input_files("input[type=file]", tmp_path / "sent.bin")
    shows(page, "sent.bin", within=".listing")
    assert room.read_file(f"{MARKUP}/sent.bin") == data


def test_denials_in_the_audit_trail(page, token, client, servers):
    allowed, other = servers.start(), servers.start()
    room = Room(client=client, network=Network(allow=[allowed.rule]))
    room.exec(f"curl {allowed.url}/fine; curl {other.url}/refused")
    for _ in range(15):
        room.exec("true")
    sign_in(page, token, f"/#/rooms/{room.id}")
    expect(page.locator(".trail tbody tr")).to_have_count(25)
    press(page, "Show older")
    shows(page, "/fine", "room.created")
    follow(page, "Audit")
    press(page, "Denied")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"network\.denied.*/refused")])
    room.close()
    follow(page, room.id)
    shows(page, "This room is closed", "room.closed")


def test_databases_and_snapshots(page, token, client):
    room = Room(client=client, wall="isolate")
    room.run("var kept = 42")
    sign_in(page, token, f"/#/rooms/{room.id}")
    shows(page, "An isolate has no shell")
    press(page, "Snapshot")
    page.locator("#alerts a").click()
    press(page, "Start a room")
    page.wait_for_url("**/rooms/rm-*")
    assert Room.connect(page.url.split("/")[-1], client=client).run("kept").value == 42
    follow(page, "Snapshots")
    page.get_by_role("button", name="Remove").click()
    press(page, "Remove snapshot")
    shows(page, "no snapshots")

    follow(page, "Databases")
    press(page, "New database")
    page.get_by_label("Engine").select_option("sqlite")
    press(page, "Create")
    shows(page, "sqlite 3.", within="tbody")
    page.get_by_role("button", name="Close").click()
    press(page, "Close database")
    shows(page, "No databases")


def test_usage_charts(page, served):
    with open_store(Settings(home=served.home)).transaction() as sql:
        for hours, rooms in ((2, 30), (5, 10), (50, 1000)):
            used = {"container": [rooms, 1800, 45, 3600 << 30, 1 << 20, 1 << 20]}
            usage.add(sql, [("charted", time.time() - hours * 3600, used)])
    sign_in(page, served.token("charted"), "/#/usage")
    expect(page.locator(".total")).to_have_text(["40", "1 h", "1.5 min", "2 GiB·h", "4 MiB"])
    expect(page.get_by_label("Storage")).to_contain_text("0 B of 100 GiB")
    bars = page.get_by_role("region", name="Rooms started").locator("rect.wall")
    older, newer = (bar.bounding_box() for bar in bars.all())
    assert older["x"] < newer["x"] and newer["height"] == pytest.approx(3 * older["height"], 0.02)
    press(page, "30 days")
    expect(page.locator(".total").first).to_have_text("1,040")


def test_a_narrow_dark_screen(page, token, client):
    room = Room(client=client, labels={"name": "w" * 300}, functions={"f" * 200: print})
    room.write_file("n" * 200, "")
    room.snapshot()
    Database("sqlite", client=client)
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, token)
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 245, 242)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 18, 21)")
    overflowing = """[document.documentElement, ...document.querySelectorAll(".card, td")]
        .filter((part) => part.scrollWidth > part.clientWidth + 1).map((part) => part.outerHTML)"""
    for name in ("rooms", "databases", "snapshots", "audit", "usage", f"rooms/{room.id}/files"):
        page.goto(f"/#/{name}")
        shows(page, "w" * 80 if "/" in name else name.title(), within="h1")
        expect(page.locator(".listing tr" if "/" in name else "tbody tr").last).to_be_visible()
        assert not page.evaluate(overflowing), name
