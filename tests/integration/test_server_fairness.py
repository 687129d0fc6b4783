"""Large replies, and clients that do not read them."""

import http.client
import json
import socket

import pytest
from support import eventually
from websockets.exceptions import InvalidStatus

import sandroom
from sandroom import Room

pytestmark = pytest.mark.family("server")
MIB = 1 << 20
ZEROS = "head -c 2M /dev/zero"  # six times that as JSON, which no socket's buffer holds


def buffered(client):
    lines = client.get("/metrics").text.splitlines()
    return float(next(it for it in lines if it.startswith("sandroom_buffered_bytes{")).split()[1])


def evictions(served, tenant):
    return [entry for entry in served.logged("buffer.evicted") if entry["tenant"] == tenant]


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_rest_readers_that_stall_are_cut_off_at_the_tenants_bound(served, accept):
    tenant = f"stalls-{accept[-5:].strip('/')}"
    token = served.token(tenant, max_buffered="7MiB")
    rest, replies = served.http(token), []
    with served.client(token) as client, Room(client=client) as room:
        for number in range(4):
            connection = http.client.HTTPConnection("127.0.0.1", served.port)
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            served.callback(connection.close)
            headers = {"Authorization": f"Bearer {token}", "Accept": accept}
            body = json.dumps({"command": ZEROS})
            connection.request("POST", f"/api/rooms/{room.id}/exec", body, headers)
            replies.append(connection.getresponse())
            eventually(lambda done=number: len(room.events(type="exec.done")) > done)
        eventually(lambda: evictions(served, tenant))
        assert MIB < buffered(rest) <= 7 * MIB
        outcomes = set()
        for reply in replies:
            try:
                last = json.loads(reply.read().splitlines()[-1])
                outcomes.add(len(last.get("result", last)["stdout"]))
            except http.client.IncompleteRead:
                outcomes.add("cut")
        assert outcomes == {"cut", 2 * MIB}
    eventually(lambda: buffered(rest) == 0)


def test_sessions_that_wait_to_be_resumed_count_too(served):
    token = served.token("resumes", max_buffered="3MiB")
    with served.client(token) as client, Room(client=client) as room:
        params = {"room": room.id, "command": ZEROS}
        with served.websocket(token, "?session=left&binary=1&raw=1") as left:
            left.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "exec", "params": params}))
            left.recv(60)  # the hello
            assert len(left.recv(60)) > 2 * MIB  # and it is never acknowledged
            left.close(4000)
        assert len(room.exec(ZEROS).stdout_bytes) == 2 * MIB

        def has_ended():
            try:
                with served.websocket(token, "?session=left&received=1"):
                    return False
            except InvalidStatus as refusal:
                return refusal.response.status_code == 404

        eventually(lambda: evictions(served, "resumes"))
        eventually(has_ended)


def test_output_past_the_bound_stops_its_command_with_an_error(served):
    with served.client(served.token(max_buffered="1MiB")) as client, Room(client=client) as room:
        with pytest.raises(sandroom.TooLargeError, match="max_buffered"):
            room.exec(f"{ZEROS}; sleep 600")
        assert room.exec("echo alive").stdout == "alive\n"
        unread = room.spawn(ZEROS, backpressure=True)
        eventually(lambda: room.processes()[0].output_end > MIB)
        with pytest.raises(sandroom.TooLargeError, match="unread output"):
            "".join(unread)


def test_an_operator_sees_the_lag_of_the_loop(served):
    name = "sandroom_event_loop_lag_seconds_count"
    operator = served.http(served.token(scopes=["operator", "usage"]))
    eventually(lambda: float(operator.get("/metrics").text.split(f"\n{name} ")[1].split()[0]))
    assert name not in served.http().get("/metrics").text
