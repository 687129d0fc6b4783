"""The dashboard in Chromium, against the real server. Any error in the page fails a test."""

# ruff: noqa: F811 (the fixtures are imported)

import re

import pytest
import trustme
from playwright.sync_api import expect
from support import HOST, PROJECT, eventually, unused_port
from support.dashboard import (  # noqa: F401
    MARKUP,
    browser,
    client,
    follow,
    page,
    press,
    shows,
    sign_in,
    token,
)
from support.server import FlakyLink, Served, access

from sandroom import Database, Function, Limits, Room, Secret

SITE = """python3 -Sc '
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("listen" + "ing", flush=True)
while True:
    with server.accept()[0] as visitor:
        visitor.recv(65536)
        visitor.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n<html><h1>mine</h1>")'"""
# Holds back every third read of a file to upload, until the test calls `release()`.
SLOW_DISK = """() => {
  const read = Blob.prototype.arrayBuffer;
  let reads = 0;
  Blob.prototype.arrayBuffer = async function () {
    if (++reads % 3 === 0) await new Promise((resolve) => (window.release = resolve));
    return read.call(this);
  };
}"""


def tab(page, name):
    follow(page.get_by_role("navigation", name="Room", exact=True), name)


def start_a_shell(page):
    """Waits for the prompt, so that no key arrives while the shell sets up its tty."""
    press(page, "Start a shell")
    shows(page, "$", within=".xterm-rows")


def enter(page, keys, seen):
    expect(page.get_by_label("Terminal input")).to_be_focused()
    page.keyboard.type(keys + "\n")
    shows(page, seen, within=".xterm-rows")


def expose(page, port):
    """Gives the URL that the page links to."""
    press(page, "Expose a port")
    page.locator("dialog").get_by_label("Port").fill(str(port))
    press(page, "Expose")
    return page.get_by_role("link", name=f"Port {port}").get_attribute("href")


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
    sign_in(page, token, f"/#/rooms/{room.id}")
    shows(page, str(2**60 + 1), r"<img id=\"canary\">\u{200b}")
    press(page.locator("main"), "Approve")
    press(page.locator("dialog"), "Approve")
    shows(page, "second", within=".pending")
    follow(page, "Approvals")
    shows(page, "Approvals", within="h1")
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


def test_a_page_says_who_is_signed_in_and_what_the_token_lacks(page, served):
    room = Room(client=served.client(served.token("few")), functions={"ping": print})
    sign_in(page, served.token("few", ["usage", "operator"]))
    expect(page.locator("#caller")).to_have_text("Signed in as few operator")
    shows(page, "lacks the 'rooms' scope", "--tenant few --scope operator,usage,rooms")
    press(page, "Sign out")
    sign_in(page, served.token("few", ["rooms"]), f"/#/rooms/{room.id}")
    expect(page.locator("#caller")).to_have_text("Signed in as few")
    shows(page, *(f"lacks the '{scope}'" for scope in ("exec", "doors", "audit", "approvals")))
    for name, scope in (("Files", "files"), ("Snapshots", "snapshots")):
        tab(page, name)
        shows(page, f"lacks the '{scope}'")
    assert not page.locator(".problem").count()
    room.close()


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
    room.expose(8000)
    room.sleep()
    sign_in(page, token)
    shows(page, "sleeping", "2 CPUs", "secret API_KEY", "function ping")
    link = page.get_by_role("link", name=room.id)
    link.focus()
    Room(client=client, wall="isolate", labels={"name": "later"})
    shows(page, "later")
    expect(link).to_be_focused()
    link.click()
    shows(page, "Wake it and start a shell", "room.slept", "Peak memory", "Port 8000")
    tab(page, "Processes")
    shows(page, "listing its processes starts it")
    tab(page, "Files")
    shows(page, "Reading its files wakes it")
    assert room.state == "sleeping" and not room.events(type="room.woke")
    assert "made-up" not in page.content()
    press(page, "Wake it and browse")
    shows(page, "kept.txt", "running")


def test_the_terminal(page, token, client, served):
    room = Room(client=client)
    room.write_file("paint", rf"printf '\e[31mred\e[38;2;1;2;3mexact\e[m {MARKUP}\n'")
    with FlakyLink(served.port) as link:
        sign_in(page, token, f"{link.url}/#/rooms/{room.id}")
        start_a_shell(page)
        enter(page, "sh paint", f"redexact {MARKUP}")
        rows = page.locator(".xterm-rows")
        expect(rows.get_by_text("red", exact=True)).to_have_css("color", "rgb(240, 122, 112)")
        expect(rows.get_by_text("exact", exact=True)).to_have_css("color", "rgb(1, 2, 3)")

        link.cut()
        enter(page, "echo once >>log; echo $((6*7))x", "42x")
        assert room.read_file("log") == b"once\n"

        def columns():
            asked = "stty size </proc/$0/fd/0"
            return int(room.exec(["sh", "-c", asked, str(shell.pid)]).stdout.split()[1])

        (shell,) = room.processes()
        eventually(lambda: columns() > 80)
        page.set_viewport_size({"width": 400, "height": 700})
        eventually(lambda: columns() < 50)

        page.keyboard.press("Shift+Tab")
        expect(page.locator(".work .tabs a").last).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.type("exit 7\n")
        shows(page, "exit code 7")
        press(page, "Start a shell")
        shows(page, "Shift+Tab")
        expect(rows).to_have_text(re.compile(r"^[^$]*\$\s*$"))


@pytest.mark.parametrize("wall", ["container", "gvisor"])
def test_a_terminal_outlives_its_page(page, token, client, wall):
    room = Room(client=client, wall=wall)
    sign_in(page, token, f"/#/rooms/{room.id}")
    start_a_shell(page)
    # The terminal answers this question once. Another answer would be read as the next line.
    room.write_file(
        "job",
        r"""printf '\e[c'; read -rsd c; echo "asked$((1+1))"
        while read -r line; do echo "got <$line>"; [ "$line" = flood ] && break; done
        until [ -e away ]; do sleep 0.05; done; seq -f %0100g 15000; echo last; touch done""",
    )
    enter(page, "kept=$((6*7)); bash job", "asked2")
    page.reload()
    shows(page, "asked2", within=".xterm-rows")
    enter(page, "flood", "got <flood>")

    follow(page, "Rooms")
    shows(page, "Rooms", within="h1")
    room.write_file("away", "")
    eventually(lambda: room.exec("test -e done").ok)  # though nobody reads its output
    follow(page, room.id)
    shows(page, "15000last", within=".xterm-rows")
    enter(page, "echo x${kept}x", "x42x")

    page.evaluate("sessionStorage.clear()")  # as in a new tab
    page.reload()
    sign_in(page, token, f"/#/rooms/{room.id}")
    (shell,) = room.processes()
    press(page, f"Attach to {shell.id}")
    shows(page, "x42x", within=".xterm-rows")
    tab(page, "Processes")
    press(page, f"End {shell.id}")
    press(page, "End process")
    shows(page, "exit code 137", within=".listing:visible")


def test_watching_a_process_takes_nothing_from_its_reader(page, token, served):
    room = Room(client=served.client(token), limits=Limits(output="4KiB"))
    process = room.spawn(f"echo '{MARKUP}'; seq 2000; read; echo more; seq 9", backpressure=True)
    sign_in(page, token, f"/#/rooms/{room.id}/processes")
    shows(page, MARKUP, within=".listing:visible")
    press(page, f"Output {process.id}")
    shows(page, "2000", within=".xterm-rows")
    process.write("\n")
    shows(page, "ended with exit code 0")
    assert "".join(process).startswith(f"{MARKUP}\n1\n2\n")
    room.close()


def test_files_stay_text(page, token, client, tmp_path):
    room = Room(client=client, labels={"name": MARKUP, MARKUP: MARKUP})
    room.write_file(f"{MARKUP}/page.html", MARKUP)
    room.write_file("photo\u202etxt.bin", b"\0\1")
    room.exec(f"mkfifo pipe; touch -d @99999999999999 old # {MARKUP}")
    sign_in(page, token, f"/#/rooms/{room.id}/files")
    shows(page, MARKUP, within="h1")
    shows(page, f"old # {MARKUP}", within=".trail")
    for name, text in ((r"photo\u202etxt.bin", "not text"), ("pipe", "Not a")):
        follow(page, name)
        shows(page, text, within=".files")
        follow(page, "workspace")
    follow(page, f"{MARKUP}/")
    follow(page, "page.html")
    page.reload()
    expect(page.locator("pre")).to_have_text(MARKUP)
    with page.expect_download() as saved:
        press(page, "Download page.html")
    assert (saved.value.suggested_filename, saved.value.path().read_text()) == ("page.html", MARKUP)
    assert len(page.context.pages) == 1

    (tmp_path / "sent.bin").write_bytes(data := bytes(range(256)) * 100)
    page.set_input_files("input[type=file]", tmp_path / "sent.bin")
    shows(page, "Uploaded sent.bin", within="#alerts")
    assert room.read_file(f"{MARKUP}/sent.bin") == data


def test_uploads_ask_show_progress_and_can_be_cancelled(page, token, client):
    def pick(**files):
        page.set_input_files(
            "input[type=file]",
            [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()],
        )

    room = Room(client=client)
    room.write_file("big", "old")
    sign_in(page, token, f"/#/rooms/{room.id}/files")
    shows(page, "1 item")
    pick(big=b"new", empty=b"")
    shows(page, "Replace 1 file?", within="dialog")
    press(page, "Upload only the others")
    shows(page, "2 items")
    assert (room.read_file("big"), room.read_file("empty")) == (b"old", b"")

    page.evaluate(SLOW_DISK)
    data = bytes(range(256)) * 8200

    def upload_a_part():
        pick(big=data)
        press(page, "Replace")
        shows(page, "1 MiB of 2 MiB", within="#uploads")
        expect(page.get_by_role("progressbar")).to_have_attribute("value", str(1 << 20))

    upload_a_part()
    press(page, "Cancel upload")
    page.evaluate("release()")
    shows(page, "Cancelled", within="#alerts")
    eventually(lambda: room.events(type="file.cancel"))
    assert room.read_file("big") == b"old"

    upload_a_part()
    follow(page, "Rooms")
    shows(page, "Rooms", within="h1")
    page.evaluate("release()")
    shows(page, "Uploaded big", within="#alerts")
    assert room.read_file("big") == data

    follow(page, room.id)
    tab(page, "Files")
    shows(page, "2 items")
    pick(late=data)
    shows(page, "1 MiB of 2 MiB", within="#uploads")
    room.write_file("late", "the room's own")
    page.evaluate("release()")
    shows(page, "/workspace/late has appeared meanwhile", within="#alerts")
    assert room.read_file("late") == b"the room's own"


def test_a_large_folder_is_shown_whole(page, token, client):
    room = Room(client=client)
    room.exec("seq -f f%g 1500 | xargs touch")
    sign_in(page, token, f"/#/rooms/{room.id}/files")
    expect(page.locator(".files tbody tr")).to_have_count(1500)
    page.locator(".work input[type=search]").fill("f999")
    shows(page, "1 of 1,500 items")


def test_ports_and_error_pages(page, token, client, served):
    room = Room(client=client)
    next(iter(room.spawn(SITE)))
    sign_in(page, token, f"/#/rooms/{room.id}")
    assert room.ports() == {} and expose(page, 8000) == room.ports()[8000]
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Port 8000").click()
    shows(opened.value, "mine", within="h1")
    assert opened.value.evaluate("opener") is None
    press(page, "Unexpose 8000")
    press(page, "Unexpose port")
    shows(page, "None is exposed")

    silent = room.expose(8001)
    for url, status, text in (
        (silent[:-4] + "....", 401, "This preview is private."),
        (silent, 502, "gave no HTTP answer"),
        ("/api/rooms", 401, "This needs a token."),
        ("/files", 401, "signature"),
        (f"http://unknown.test:{served.port}/", 403, "does not answer to"),
        (f"/{MARKUP}", 404, MARKUP),
    ):
        assert page.goto(url).status == status
        shows(page, text, within="h1")
    follow(page, "Open the dashboard")
    shows(page, "Rooms", within="h1")


def test_through_a_gateway_with_tls_and_a_name_for_each_preview(page, tmp_path):
    issued = trustme.CA().issue_cert("gateway.test", "*.preview.test")
    issued.private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "cert.pem")
    port = unused_port()
    previews = ["--preview-url", f"https://*.preview.test:{port}"]
    env = {"SANDROOM_CLUSTER_KEY": "k" * 32, "SANDROOM_RUNSC": "absent", "SANDROOM_POOL": 0}
    with Served("--health-port", 0, *previews, env=env, role="node") as node:
        flags = ["--node", f"127.0.0.1:{node.port}", "--tls-cert", cert, *previews]
        flags += ["--hostname", "gateway.test"]
        gateway = node.enter_context(Served(*flags, port=port, env=env, role="gateway"))
        sign_in(page, gateway.token("behind"), gateway.url)
        shows(page, "behind", within="#caller")
        press(page, "New room")
        press(page, "Create")
        tab(page, "Files")
        shows(page, "This folder is empty")
        script = {"name": "site", "mimeType": "", "buffer": SITE.encode()}
        page.set_input_files("input[type=file]", script)
        shows(page, "1 item")
        tab(page, "Terminal")
        start_a_shell(page)
        enter(page, "sh site", "listening")
        page.reload()
        shows(page, "listening", within=".xterm-rows")
        url, silent, room_page = expose(page, 8000), expose(page, 8001), page.url
        assert re.match(rf"https://8000-rm-[\w-]+\.preview\.test:{port}/~", url)

        page.goto(f"{gateway.url}/health")  # a page of another site, with no policy
        frame = (
            "(src) => document.body.append(Object.assign(document.createElement('iframe'), {src}))"
        )
        page.evaluate(frame, url)
        shows(page.frame_locator("iframe"), "mine", within="h1")
        for visited, text in (
            (url.partition("~")[0], "This preview is private."),  # the frame's cookie stays there
            (url, "mine"),
            (silent, "gave no HTTP answer"),
            (f"{gateway.url}/nothing", "There is nothing at"),
        ):
            page.goto(visited)
            shows(page, text, within="h1")
        page.goto(room_page)
        press(page, "Close")
        press(page, "Close room")
        shows(page, "No rooms are open")
        page.goto(room_page)
        shows(page, "This room is closed", "port.expose")
        page.goto(url)
        shows(page, "There is no such preview", "may have closed")


def test_a_room_that_this_server_never_held_has_a_page(page, served):
    with Room(wall="isolate", labels={"name": "earlier"}) as room:
        room.run("6 * 7")
    assert room.events(type="room.closed")
    sign_in(page, served.token("local"), f"/#/rooms/{room.id}")
    shows(page, "earlier", within="h1")
    shows(page, "This room is closed", "6 * 7", "left no snapshots")


def test_a_rooms_snapshots_and_its_page_once_closed(page, token, client):
    room = Room(client=client, labels={"name": MARKUP})
    Room(client=client, wall="isolate", labels={"name": "other"}).close()
    room.write_file("note", "first")
    sign_in(page, token, f"/#/rooms/{room.id}/snapshots")
    press(page, "Take a snapshot")
    restore = page.get_by_role("button", name="Restore")
    expect(restore).to_be_visible()
    room.write_file("note", "second")
    press(page, "Fork")
    press(page, "Fork room")
    page.wait_for_url(lambda url: room.id not in url)
    assert Room.connect(page.url.split("/")[-1], client=client).read_file("note") == b"second"
    page.go_back()
    restore.click()
    press(page, "Restore room")
    shows(page, "Restored", within="#alerts")
    assert room.read_file("note") == b"first"

    room.close()
    shows(page, "This room is closed")
    follow(page, "Rooms")
    follow(page, "Closed")
    shows(page, "other", MARKUP, within="tbody")
    page.get_by_label("Find a room").fill("canary")
    expect(page.locator("tbody tr")).to_have_count(1)
    follow(page, MARKUP)
    shows(page, "This room is closed", "Start a room", "room.restore", "CPU time")
    expect(restore).to_have_count(0)


def test_databases_and_snapshots(page, token, client):
    room = Room(client=client, wall="isolate")
    room.run("var kept = 42")
    sign_in(page, token, f"/#/rooms/{room.id}")
    shows(page, "An isolate has no shell")
    press(page, "Snapshot")
    page.locator("#alerts a").click()
    press(page, "Start a room")
    page.wait_for_url(lambda url: room.id not in url)
    assert Room.connect(page.url.split("/")[-1], client=client).run("kept").value == 42
    follow(page.get_by_role("navigation", name="Sections"), "Snapshots")
    shows(page, "Snapshots", within="h1")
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
    room.spawn(f"sleep 600 # {'c' * 200}")
    tabs = [f"rooms/{room.id}/{name}" for name in ("files", "processes", "snapshots")]
    for name in ("rooms", "databases", "snapshots", "audit", "usage", *tabs):
        page.goto(f"/#/{name}")
        shows(page, "w" * 80 if "/" in name else name.title(), within="h1")
        expect(
            page.locator(".listing:visible tr" if "/" in name else "tbody tr").last
        ).to_be_visible()
        assert not page.evaluate(overflowing), name
