"""The contenders of the rows for direct connections, and for the start of a room with a network."""

import os

from sandroom import Network, Room
from sandroom.verify.bench.peers import program
from sandroom.verify.bench.rows.rooms import DOWNLOAD, client
from sandroom.verify.bench.rows.work import TRUE, Work, expect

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


def download_without_proxy() -> Work:
    program("curl")
    with client(in_room=True) as (execute, address):

        def work() -> float:
            flags = ["-s", "--noproxy", "*", "-o", "/dev/null"]
            report = "%{size_download} %{time_total}"
            size, seconds = execute("curl", *flags, "-w", report, f"http://{address}/large").split()
            expect(int(size) == DOWNLOAD)
            return float(seconds)

        yield work


def room_with_network() -> Work:
    os.environ["SANDROOM_POOL"] = "0"

    def work() -> None:
        with Room(network=Network(allow=["example.com"])) as room:
            expect(room.exec([TRUE]).ok)

    yield work
