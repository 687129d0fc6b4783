"""The contenders of the rows for direct connections and a room's start, and the proxy's floors."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom import Network, Room
from sandroom.verify.bench.peers import program
from sandroom.verify.bench.rows.rooms import DOWNLOAD, REQUESTS, client, web_server
from sandroom.verify.bench.rows.work import TRUE, Work, expect, run

# A direct connection's time includes the lookup of its name.
_CONNECTIONS = r"""
import socket, sys, time
target, times = sys.argv[1], []
host, port = target.split(":")
for _ in range(100):
    started = time.perf_counter()
    if sys.argv[2] == "direct":
        connection = socket.create_connection((host, int(port)))
    else:
        connection = socket.create_connection(("127.0.0.1", 31280))
        connection.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 200")
    with connection:
        connection.sendall(b"GET /small HTTP/1.1\r\nHost: bench\r\n\r\n")
        assert connection.recv(999).endswith(b"ok")
    times.append(time.perf_counter() - started)
print(*times)
"""


def _connections(way: str) -> Work:
    with client(in_room=True) as (execute, address):
        yield lambda: [*map(float, execute("python", "-c", _CONNECTIONS, address, way).split())]


def connection_without_proxy() -> Work:
    yield from _connections("direct")


def connection_through_connect() -> Work:
    yield from _connections("CONNECT")


def _download(execute: Callable[..., str], address: str, *flags: str) -> float:
    report, url = "%{size_download} %{time_total}", f"http://{address}/large"
    size, seconds = execute("curl", "-s", *flags, "-o", "/dev/null", "-w", report, url).split()
    expect(int(size) == DOWNLOAD)
    return float(seconds)


def download_without_proxy() -> Work:
    program("curl")
    with client(in_room=True) as (execute, address):
        yield lambda: _download(execute, address, "--noproxy", "*")


@contextmanager
def _bare_relay() -> Iterator[str]:
    """Yields the address of a relay to the web server. Neither it nor its client is in a room."""
    command = [sys.executable, "-P", Path(__file__).with_name("bare_relay.py")]
    with (
        web_server() as port,
        subprocess.Popen([*map(str, command), str(port)], stdout=subprocess.PIPE) as relay,
    ):
        try:
            assert relay.stdout
            yield f"127.0.0.1:{int(relay.stdout.readline())}"
        finally:
            relay.kill()


def download_through_bare_relay() -> Work:
    program("curl")
    with _bare_relay() as address:
        yield lambda: _download(run, address, "-p", "--proxy", address, "--noproxy", "")


def requests_through_bare_relay() -> Work:
    with _bare_relay() as address:
        os.environ["HTTP_PROXY"] = f"http://{address}"
        yield lambda: [*map(float, run(sys.executable, "-c", REQUESTS, address).split())]


def room_with_network() -> Work:
    os.environ["SANDROOM_POOL"] = "0"

    def work() -> None:
        with Room(network=Network(allow=["example.com"])) as room:
            expect(room.exec([TRUE]).ok)

    yield work
