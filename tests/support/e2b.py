"""Points E2B's real SDKs at a server on the loopback, and at nothing else."""

import inspect
import os
import selectors
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import e2b
import e2b_code_interpreter
import pytest
from e2b.sandbox_sync.commands.command import Commands
from e2b.sandbox_sync.commands.pty import Pty
from e2b.sandbox_sync.filesystem.filesystem import Filesystem

# The classes of the Python SDKs whose methods call a server.
CLASSES = {
    kind.__name__: kind
    for kind in (
        *(e2b_code_interpreter.Sandbox, Filesystem, Commands, Pty, e2b.Git),
        *(e2b.CommandHandle, e2b.WatchHandle, e2b.Template, e2b.Volume, e2b.Secret),
    )
}
_LOCAL = {*dir(e2b.TemplateBase), "fill", "iam_token"}  # which only make a value


def public_calls():
    """Gives the methods of CLASSES, as Class.method."""
    return {
        f"{title}.{name}"
        for title, kind in CLASSES.items()
        for name in dir(kind)
        if not name.startswith("_") and not (title in ("Template", "Secret") and name in _LOCAL)
        if hasattr(member := inspect.getattr_static(kind, name), "__get__")
        and not isinstance(member, property)
    }


def variables(served, **policy):
    """For a new tenant, which by default can reach nothing."""
    token = served.token(**{"allow": (), "registries": False} | policy)
    urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), served.url)
    return urls | {"E2B_API_KEY": token, "E2B_DOMAIN": "e2b.invalid"}


@pytest.fixture(autouse=True)
def tenant(served, monkeypatch):
    """Calling it changes to another, with those terms."""
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    clients = []

    def become(**policy):
        for name, value in variables(served, **policy).items():
            monkeypatch.setenv(name, value)
        clients.append(served.http(token := os.environ["E2B_API_KEY"]))
        return token

    become()
    yield become
    for http in clients:
        for room in http.get("/api/rooms").json().get("items", ()):
            http.delete(f"/api/rooms/{room['id']}")


ECHO = """
import http.server, json, sys
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "a=1; Domain=localhost")
        self.end_headers()
        while self.path == "/endless":
            self.wfile.write(b"more\\n")
            __import__("time").sleep(0.05)
        self.wfile.write(json.dumps({k.lower(): v for k, v in self.headers.items()}).encode())
servers = [http.server.ThreadingHTTPServer(at, Echo) for at in [("", 8000), ("127.0.0.1", 8001)]]
for server in servers:
    __import__("threading").Thread(target=server.serve_forever).start()
print("listening", flush=True)
"""


def start_echo(sandbox):
    """Replies with a request's headers: on 8000 at every address, and on 8001 only at localhost."""
    sandbox.files.write("echo.py", ECHO)
    running = sandbox.commands.run("python3 -S echo.py 2>/dev/null", background=True, timeout=0)
    next(iter(running))
    running.disconnect()
    return sandbox


class Tunnel(ThreadingTCPServer):
    """A proxy that takes every name to one port of the loopback, so that none is looked up."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connect)
        self.port, self.hosts = port, set()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Connect(StreamRequestHandler):
    def handle(self):
        self.server.hosts.add(self.rfile.readline().split()[1].decode())
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", self.server.port)) as target, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            others = {self.connection: target, target: self.connection}
            with selectors.DefaultSelector() as ready:
                for end in others:
                    ready.register(end, selectors.EVENT_READ)
                while data := (source := ready.select()[0][0].fileobj).recv(65536):
                    others[source].sendall(data)
