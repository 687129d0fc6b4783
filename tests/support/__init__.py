"""Servers, packages and helpers that the tests make for themselves."""

import errno
import os
import random
import select
import shutil
import socket
import ssl
import subprocess
import sys
import termios
import threading
import time
import zipfile
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import sandroom

HOST = "host.sandroom.internal"
PROJECT = Path(__file__).parents[2]
FORMATS = PROJECT / "tests/formats"
PROGRAMS = Path(__file__).with_name("programs")  # what tests run in other processes


def eventually(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def need(*programs):
    for program in programs:
        if not shutil.which(program, path="/usr/local/bin:/usr/bin:/usr/sbin"):
            pytest.skip(f"{program} is not installed in /usr")


def make_home(folder, shared=("roots", "tools")):
    """Makes a SANDROOM_HOME that is empty, but for caches that take long to fill."""
    folder.mkdir(mode=0o700, exist_ok=True)
    for name in shared:
        (cache := Path(os.environ["TEST_CACHES"], name)).mkdir(mode=0o700, exist_ok=True)
        (folder / name).symlink_to(cache)
    return folder


def run(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": 280} | options
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([str(word) for word in command], **options)


def must(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def cli(*arguments, **options):
    return run(sys.executable, "-m", "sandroom", *arguments, **options)


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return must("git", *identity, *arguments, cwd=folder)


def host_processes(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if marker.encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def processes_in(room, marker):
    """The host sees a container's processes. Another kernel has to be asked for its own."""
    if room.enforced.wall == "container":
        return host_processes(marker)
    room = sandroom.Room.connect(room.id)  # a sync handle
    pattern = f"^{marker[:-1]}[{marker[-1]}]$"
    return room.exec(f"grep -lsz '{pattern}' /proc/[0-9]*/cmdline").stdout.split()


def unique_seconds():
    """An argument for sleep by which its process can be found."""
    return f"600.{int.from_bytes(os.urandom(4))}"


def unused_port():
    """Gives a port that stays free until the test listens on it, and while its server restarts.

    The kernel gives no port of this range to a client, or to a server that asks for any. An
    abstract socket, held until this process ends, keeps other tests from choosing it.
    """
    while True:
        port, claim = random.SystemRandom().randrange(20000, 30000), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0sandroom-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            claim.detach()
            return port


def make_wheel(folder, name, source=""):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-1.0-py3-none-any.whl"
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        request = SimpleNamespace(
            method=self.command,
            path=self.path,
            headers=self.headers,
            body=self._body(),
            peer=self.client_address,
            handler=self,
        )
        self.server.requests.append(request)
        answer = self.server.respond(request)
        if answer is None:
            self.close_connection = True
            return
        status, headers, body = answer if isinstance(answer, tuple) else (200, {}, answer)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = _serve

    def log_message(self, *_):
        pass


def serve_folder(folder):
    def respond(request):
        path = folder / request.path.partition("?")[0].lstrip("/")
        if path.is_dir():
            links = "".join(f'<a href="{p.name}">{p.name}</a>' for p in path.iterdir())
            return 200, {"Content-Type": "text/html"}, links.encode()
        return path.read_bytes() if path.exists() else (404, {}, b"")

    return respond


class Servers(ExitStack):
    """HTTP servers on loopback that record their requests. The host trusts their authority."""

    def __init__(self, folder, monkeypatch):
        import trustme  # which the guest of test_debian_guest.py would take seconds to load

        super().__init__()
        self.authority = trustme.CA()
        self.ca_file = folder / "test-ca.pem"
        self.authority.cert_pem.write_to_path(self.ca_file)
        monkeypatch.setenv("SSL_CERT_FILE", str(self.ca_file))

    def tls_context(self, name=HOST, authority=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        (authority or self.authority).issue_cert(name).configure_cert(context)
        return context

    def start(self, respond=lambda request: b"hello", *, tls=False, name=HOST, authority=None):
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        if tls:
            context = self.tls_context(name, authority)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.respond = [], respond
        server.handle_error = lambda *_: None  # clients get cut off on purpose
        server.rule = f"{name}:{server.server_port}"
        server.url = f"http{'s' * tls}://{server.rule}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.callback(server.shutdown)
        return server


class Terminal(ExitStack):
    """The command line on a terminal of its own."""

    def __init__(self, *arguments, **options):
        super().__init__()
        self._master, self._slave = os.openpty()
        self.callback(os.close, self._master)
        self.callback(os.close, self._slave)
        self._modes = termios.tcgetattr(self._slave)
        self.seen = ""
        command = ["setsid", "--ctty", sys.executable, "-m", "sandroom", *arguments]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        self._process = self.enter_context(subprocess.Popen(command, **streams, **options))
        self.callback(self._process.kill)

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self._master], [], [], 30)[0], self.seen
            self.seen += os.read(self._master, 65536).decode(errors="replace")

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def wait(self):
        return self._process.wait(60)

    def is_restored(self):
        return termios.tcgetattr(self._slave) == self._modes
