"""Starting, stopping and crashing, TLS, and previews."""

import os
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
import trustme
from support import cli, eventually, host_processes, unique_seconds, unused_port
from support.server import Served, new_token

import sandroom
from sandroom import Room

pytestmark = pytest.mark.family("server")

ECHO = """
import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200), self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Cookie']} {len(body)}".encode())
    do_POST = do_GET
server = http.server.HTTPServer(("127.0.0.1", 8000), Echo)
print("ready")
server.serve_forever()"""


def start_echo(room):
    next(iter(room.spawn(["python", "-c", ECHO])))
    return room.expose(8000)


def test_a_shutdown_drains(home):
    new_token(), new_token()
    with Served() as served, ThreadPoolExecutor() as workers:
        assert "gvisor" in eventually(lambda: served.logged("tenants.share_kernel"))[0]["message"]
        http, room = served.http(), Room(client=served.client())
        room.exec("mkfifo go")
        running = workers.submit(room.exec, "touch began; cat go")
        eventually(lambda: room.exec("test -e began").ok)
        served.process.terminate()
        eventually(lambda: http.get("/health").status_code == 503)
        refused = http.post("/api/rooms")
        assert refused.json()["error"]["code"] == "unavailable" and refused.headers["Retry-After"]
        room.exec("echo finished > go")
        assert running.result().stdout == "finished\n" and served.process.wait(30) == 0
        assert served.logged("stopped") and not served.logged("asyncio")


def test_after_sigkill_rooms_are_lost_and_all_else_is_whole(home):
    seconds = unique_seconds()
    with Served() as first, ThreadPoolExecutor() as workers:
        client = first.client(token := first.token())
        room = Room(client=client)
        room.run("import time\nopen('f', 'w').write('kept')\nwhile time.process_time() < .2: pass")
        snapshot = room.snapshot()
        interrupted = workers.submit(room.exec, ["sleep", seconds])
        eventually(
            lambda: host_processes(seconds) and sum(r.cpu_seconds for r in client.usage()) > 0.2
        )
        (before,) = client.usage()
        runs = {p.parent: p.read_text().split() for p in Path(home).glob("runs/*/cgroups")}
        first.process.send_signal(signal.SIGKILL)
        with Served(port=first.port) as second:
            with pytest.raises(sandroom.ConnectionLostError, match="may or may not"):
                interrupted.result()
            with pytest.raises(sandroom.RoomLostError):
                room.exec("true")
            lost = second.http(token).get(f"/api/rooms/{room.id}")
            assert (lost.status_code, lost.json()["error"]["code"]) == (410, "room_lost")
            assert second.http().get(f"/api/rooms/{room.id}").status_code == 404
            types = [event.type for event in room.events()]
            assert types.count("exec") == 1 and types[-1] == "room.lost" and room.state == "closed"
            (after,) = client.usage()
            assert after.rooms == 1 and after.cpu_seconds >= before.cpu_seconds
            with Room(client=client, snapshot=snapshot) as restored:
                assert restored.read_file("f") == b"kept"
            (cgroups,) = [folders for run, folders in runs.items() if not run.exists()]
            assert not host_processes(seconds) and not any(map(os.path.exists, cgroups))


def test_tls_origins_costs_and_previews_by_name(tmp_path, home):
    authority, port = trustme.CA(), unused_port()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(tmp_path / "cert.pem")
    (tmp_path / "rates.toml").write_text("room = 0.5")
    flags = ["--tls-cert", tmp_path / "cert.pem", "--origin", "https://app.example"]
    flags += ["--preview-url", f"https://*.preview.test:{port}", "--rates", tmp_path / "rates.toml"]
    with Served(*flags, port=port) as served:
        with pytest.raises(sandroom.ConnectionLostError, match="certificate") as untrusted:
            served.client().rooms()
        assert "SANDROOM_CA_FILE" in untrusted.value.hint
        http = served.http("", verify=ssl.create_default_context(cafile=ca_file))
        preflight = http.options("/api/rooms", headers={"Origin": "https://app.example"})
        assert preflight.headers["Access-Control-Allow-Origin"] == "https://app.example"
        client = served.enter_context(sandroom.connect(served.url, served.token(), ca_file=ca_file))
        with Room(client=client) as room:
            url = httpx2.URL(start_echo(room))
            assert url.host == f"8000-{room.id}.preview.test"
            named = {"Host": url.netloc.decode()}
            assert http.get(f"{url.path}/api", headers=named).text == "/api None 0"
            assert http.get("/api", headers=named).status_code == 401
        assert http.get(url.path, headers=named).status_code == 404
        assert client.usage()[0].cost == 0.5


def test_a_preview_needs_its_key_and_has_its_own_origin(served):
    with Room(client=served.client()) as room, httpx2.Client(trust_env=False, timeout=120) as http:
        url, silent = start_echo(room), room.expose(8001)
        origin = url.rpartition("/")[0]
        assert (
            len({origin, silent.rpartition("/")[0], served.url}) == 3 and room.expose(8000) == url
        )
        assert http.post(f"{url}/a?b=%20", content=bytes(300_000)).text == "/a?b=%20 None 300000"
        for wrong in (origin, f"{origin}/~{'0' * 32}", f"{origin}/{silent.rpartition('/')[2]}"):
            assert http.get(wrong).status_code == 401
        assert http.get(silent).json()["error"]["code"] == "no_answer"
        visit = http.get(f"{url}//elsewhere.example/", headers={"Accept": "text/html"})
        assert visit.headers["Location"] == "/elsewhere.example/"
        assert "HttpOnly" in visit.headers["Set-Cookie"]
        http.cookies.set("own", "1")
        assert http.get(f"{origin}/page").text == "/page own=1 0"
        for foreign in (
            {"Origin": served.url},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-site"},
        ):
            assert http.get(f"{origin}/page", headers=foreign).status_code == 401
        room.unexpose(8000)
        with pytest.raises(httpx2.TransportError):
            http.get(url)


def test_a_preview_passes_on_the_bytes_of_a_websockets_headers(served):
    listen = (
        "import socket; server = socket.create_server(('127.0.0.1', 8000)); print('ready'); "
        "head = server.accept()[0].makefile('rb'); "
        "print(next(line for line in head if line.startswith(b'x-name')).decode())"
    )
    with Room(client=served.client()) as room, httpx2.Client(trust_env=False, timeout=120) as http:
        output = iter(room.spawn(["python", "-c", listen]))
        next(output)
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        upgrade |= {"Sec-WebSocket-Key": "A" * 22 + "==", "X-Name": "Zoë".encode()}
        http.get(room.expose(8000), headers=upgrade, timeout=60)
        assert "x-name: Zoë" in "".join(output)


def test_a_server_that_cannot_start_says_why(served, tmp_path):
    for flags, words in [
        (["--port", served.port], "Cannot listen"),
        (["--port", 0, "--tls-cert", tmp_path / "absent"], "certificate"),
        (["--port", 0, "--preview-url", "preview.test"], "--preview-url"),
    ]:
        done = cli("serve", *flags)
        assert done.returncode == 125 and words in done.stderr
    assert served.url.startswith("http://127.0.0.1:")
