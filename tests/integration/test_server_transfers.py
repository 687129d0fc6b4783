"""Transfers over REST, RPC and E2B's routes, from clients that misbehave or go away."""

import json
import socket

import pytest
from e2b import Sandbox
from support import eventually
from support.e2b import tenant  # noqa: F401
from support.server import access

from sandroom import Room

pytestmark = pytest.mark.family("server")

# ruff: noqa: F811
MIB = 1 << 20


@pytest.fixture
def token(tenant):
    return tenant()


@pytest.fixture
def room(served, token):
    with Room(client=served.client(token)) as room:
        room.write_file("/tmp/f", "old")
        yield room


def is_transferring(room):
    return room.exec("grep -sl roomd /proc/*/comm | grep -v /1/").ok


def request(served, line, headers, body=b""):
    connection = socket.create_connection(("127.0.0.1", served.port))
    head = [f"{line} HTTP/1.1", "Host: localhost", *(f"{k}: {v}" for k, v in headers.items())]
    connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
    return connection


def hang_up_halfway(served, room, line, headers, body=b""):
    with request(served, line, headers, body):
        eventually(lambda: is_transferring(room))
    eventually(lambda: not is_transferring(room))


def test_a_rest_client_that_hangs_up_leaves_the_old_file_and_no_process(served, token, room):
    route = f"/api/rooms/{room.id}/files/content?path=/tmp/f"
    headers = {"Authorization": f"Bearer {token}"}
    sized = headers | {"Content-Length": 9 * MIB}
    hang_up_halfway(served, room, f"PUT {route}", sized, bytes(5 * MIB))
    assert room.exec("ls -A /tmp; cat /tmp/f").stdout == "f\nold"
    room.exec("truncate -s 500M /tmp/f")
    hang_up_halfway(served, room, f"GET {route}", headers)


def test_an_e2b_client_that_hangs_up_leaves_the_old_file(served, token):
    sandbox = Sandbox.create()
    sandbox.files.write("/tmp/f", "old")
    room = Room.connect(sandbox.sandbox_id, client=served.client(token))
    headers = {"E2b-Sandbox-Id": room.id, "X-Access-Token": sandbox.traffic_access_token}
    headers["Content-Length"] = 9 * MIB
    hang_up_halfway(served, room, "POST /files?path=/tmp/f", headers, bytes(5 * MIB))
    assert sandbox.files.read("/tmp/f") == "old"


def test_rest_appends_and_reads_ranges(served, token, room):
    http, route = served.http(token), f"/api/rooms/{room.id}/files/content?path=/tmp/f"
    data = bytes(range(251)) * 20_000
    assert http.put(f"{route}&append=true", content=data).status_code == 204
    for length in (0, 5, 256 << 10, 2 * MIB, 3 * MIB, 9 * MIB):
        assert http.get(f"{route}&offset=3&length={length}").content == data[:length]
    assert http.put(f"{route}&more=true", content=b"").status_code == 400


def call(websocket, method, **params):
    websocket.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
    reply = json.loads(websocket.recv(60))
    return reply["error"]["data"]["code"] if "error" in reply else reply["result"]


def test_rpc_parts_make_one_version_or_none(served, token, room):
    at = {"room": room.id, "path": "/tmp/f"}
    with served.websocket(token) as rpc:
        assert call(rpc, "read_file", **at, transfer="r", length=2) == "ol"
        assert call(rpc, "write_file", **at, transfer="w", data="ne", more=True) is None
        assert room.read_file("/tmp/f") == b"old"
        assert call(rpc, "write_file", **at, transfer="w", data="w", part=1) is None
        assert call(rpc, "read_file", **at, transfer="r", length=2, part=1) == "d"

        call(rpc, "write_file", **at, transfer="gap", data="a", more=True)
        assert call(rpc, "write_file", **at, transfer="gap", data="c", part=2) == "invalid_request"
        assert call(rpc, "write_file", **at, transfer="gap", data="b", part=1) == "not_found"
        call(rpc, "write_file", **at, transfer="dropped", data="a", more=True)
        assert call(rpc, "cancel_transfer", room=room.id, transfer="dropped") is None
        assert not is_transferring(room)
        call(rpc, "write_file", **at, transfer="abandoned", data="a", more=True)
        assert is_transferring(room)
    eventually(lambda: not is_transferring(room))
    assert room.read_file("/tmp/f") == b"new"


def test_a_file_that_is_overwritten_under_a_reader_is_an_error(served, token, room):
    at = {"room": room.id, "path": "/tmp/f", "transfer": "r", "length": MIB}
    room.write_file("/tmp/f", "a" * (4 * MIB - 1))
    with served.websocket(token) as rpc:
        assert call(rpc, "read_file", **at) == "a" * MIB
        room.exec("head -c 4000000 /dev/zero | tr '\\0' b 1<> /tmp/f")
        assert "file_error" in [call(rpc, "read_file", **at, part=part) for part in (1, 2, 3)]


def test_a_session_that_ends_leaves_a_transfer_whose_name_it_once_used(served, token, room):
    at = {"room": room.id, "path": "/tmp/f", "transfer": "t"}
    with served.websocket(token) as later:
        with served.websocket(token) as earlier:
            call(earlier, "write_file", **at, data="a", more=True)
            call(earlier, "cancel_transfer", room=room.id, transfer="t")
            call(later, "write_file", **at, data="ne", more=True)
            assert call(earlier, "write_file", **at, data="a", more=True) == "invalid_request"
            call(earlier, "write_file", **at | {"transfer": "own"}, data="a", more=True)
        eventually(lambda: room.events(type="file.cancel")[-1].detail["transfer"] == "own")
        assert call(later, "write_file", **at, data="w", part=1) is None
    assert room.read_file("/tmp/f") == b"new"


def test_a_rest_upload_does_not_outlast_its_token(served, token, room):
    token = served.token(access(served.home).look_up(token)[0].tenant)
    line = f"PUT /api/rooms/{room.id}/files/content?path=/tmp/f"
    headers = {"Authorization": f"Bearer {token}", "Content-Length": 3 * MIB + 1}
    with request(served, line, headers, bytes(3 * MIB)) as connection:
        eventually(lambda: is_transferring(room))
        access(served.home).revoke(token)
        http = served.http(token)
        eventually(lambda: http.get("/api/rooms").status_code == 401)
        connection.sendall(b"!")
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert room.read_file("/tmp/f") == b"old" and not is_transferring(room)
