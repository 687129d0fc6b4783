import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, host_processes, must, unique_seconds
from support.server import FlakyLink
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import sandroom
from sandroom import Room

pytestmark = pytest.mark.family("server")


def send(socket, method, number=1, **params):
    socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))


def receive(socket):
    return json.loads(socket.recv(60))


def call(socket, method, **params):
    send(socket, method, **params)
    return receive(socket)["result"]


@pytest.fixture
def plain(served):
    """A client that knows only JSON-RPC, and a room of it."""
    with served.websocket() as socket:
        room = call(socket, "create_room", functions={"add": {}})["id"]
        yield socket, room
        send(socket, "close_room", "last", room=room)
        while receive(socket).get("id") != "last":
            pass


def test_streaming_and_a_terminal(plain):
    socket, room = plain
    command = "echo a; until [ -e go ]; do sleep 0.02; done; echo b >&2"
    send(socket, "exec", room=room, command=command, stream_output=True)
    first = receive(socket)
    go = {"jsonrpc": "2.0", "method": "exec", "params": {"room": room, "command": "touch go"}}
    socket.send(json.dumps(go))  # without an id, so that it has no reply
    second, last = receive(socket), receive(socket)
    assert first["params"] == {"id": 1, "stream": "stdout", "data": "a\n"}
    assert second["params"]["stream"] == "stderr" and last["result"]["stdout"] == "a\n"
    process = call(socket, "spawn", room=room, command="read; stty size", pty=True)["id"]
    call(socket, "resize", room=room, process=process, rows=11, columns=22)
    call(socket, "write_input", room=room, process=process, data="\n")
    assert "11 22" in call(socket, "wait", room=room, process=process)["stdout"]


def test_cancelling(plain):
    (socket, room), seconds = plain, unique_seconds()
    send(socket, "exec", "slow", room=room, command=["sleep", seconds])
    eventually(lambda: host_processes(seconds))
    assert call(socket, "exec", room=room, command="echo meanwhile")["stdout"] == "meanwhile\n"
    socket.send('{"jsonrpc": "2.0", "method": "rpc.cancel", "params": {"id": "slow"}}')
    assert receive(socket)["error"]["data"]["code"] == "cancelled"
    eventually(lambda: not host_processes(seconds))


def test_a_host_function_is_called_back(plain):
    socket, room = plain
    for answer, field, expected in [
        ({"result": 42}, "text", "42"),
        ({"error": {"code": 1, "message": "no luck"}}, "error", "no luck"),
    ]:
        send(socket, "run_cell", room=room, code="host.add(40, b=2)")
        request = receive(socket)
        assert request["params"] == {"function": "add", "args": [40], "kwargs": {"b": 2}}
        socket.send(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}))
        assert expected in str(receive(socket)["result"][field])


def test_bad_messages_get_the_standard_codes_and_the_connection_lasts(plain):
    socket, room = plain
    request = {"jsonrpc": "2.0", "id": 5, "method": "get_room"}
    for message, code in [
        ("{", -32700),
        ("[" * 10_000, -32700),
        (b"\xff\xff\xff\xffx", -32700),
        ("7", -32600),
        ("[]", -32600),
        (request | {"jsonrpc": "1.0"}, -32600),
        (request | {"id": {}}, -32600),
        (request | {"method": "get_rom"}, -32601),
        (request | {"params": [room]}, -32602),
        (request | {"params": {"room": 1}}, -32602),
        (request | {"params": {"room": "absent"}}, -32000),
    ]:
        socket.send(json.dumps(message) if isinstance(message, dict) else message)
        error = receive(socket)["error"]
        assert error["code"] == code and error["data"]["hint"], message
    notification = {"jsonrpc": "2.0", "method": "list_rooms"}
    socket.send(json.dumps([request | {"params": {"room": room}}, notification, 1]))
    good, bad = receive(socket)
    assert good["result"]["id"] == room and bad["error"]["code"] == -32600


def test_the_handshake_is_guarded(served):
    url, token = f"ws{served.url[4:]}/rpc", served.token()
    with connect(url, subprotocols=["sandroom", f"bearer.{token}"], proxy=None) as socket:
        assert socket.subprotocol == "sandroom" and call(socket, "list_rooms")["items"] == []
    for opening, status in [
        (lambda: connect(url, proxy=None), 401),
        (lambda: served.websocket(origin="https://elsewhere.example"), 403),
        (lambda: served.websocket(query="?session=unknown&received=0"), 404),
    ]:
        with pytest.raises(InvalidStatus) as raised, opening():
            pass
        assert raised.value.response.status_code == status
        assert json.loads(raised.value.response.body)["error"]["code"]


@pytest.mark.parametrize("query", ["", "?session=never-acknowledges"])
def test_a_reader_that_stalls_is_sent_no_more(served, query):
    with served.client(token := served.token()) as client, Room(client=client) as room:
        room.exec("head -c 4M /dev/urandom > f")
        with served.websocket(token, query, max_queue=1, close_timeout=0) as socket:
            for number in range(200):
                send(socket, "read_file", number, room=room.id, path="f")
            eventually(lambda: room.events(type="file.read.done"))
            room.exec("sleep 1")
            assert len(room.events(type="file.read.done")) < 12


def test_a_dropped_connection_loses_and_repeats_nothing(served):
    calls, seen = [], []
    with FlakyLink(served.port) as link, sandroom.connect(link.url, served.token()) as client:

        def note(number):
            calls.append(number)
            link.cut()  # between the call and its answer
            return number

        def on_stdout(text):
            seen.append(text)
            if len(seen) % 5 == 1:  # at least once, even if all arrives in one piece
                link.cut()

        with Room(client=client, functions={"note": note}) as room:
            count = "for n in $(seq 40); do echo $n; sleep 0.01; done"
            process = room.spawn(count)
            result = room.exec(f"echo ran >> log; {count}", on_stdout=on_stdout)
            expected = "".join(f"{n}\n" for n in range(1, 41))
            assert "".join(seen) == result.stdout == "".join(process) == expected
            assert room.run("[host.note(n) for n in range(3)]").value == calls == [0, 1, 2]
            link.swallows_replies = True  # the command runs, and its result is lost on the way
            threading.Timer(0.5, link.cut).start()
            assert room.exec("echo ran >> log; wc -l < log").stdout == "2\n"
            assert link.accepted > 5


def test_another_process_can_attach_to_a_room_and_its_processes(served):
    program = (
        "import sandroom; r = sandroom.Room(); print(r.id, r.spawn('echo a; read; echo b').id)"
    )
    env = {"SANDROOM_URL": served.url, "SANDROOM_TOKEN": (token := served.token())}
    room_id, process_id = must(sys.executable, "-c", program, env=env).split()
    client = served.client(token)
    assert [info.id for info in client.rooms()] == [room_id]
    with Room.connect(room_id, client=client) as room:
        (process := room.attach(process_id)).write("\n")
        assert "".join(process) == "a\nb\n"


def test_one_client_serves_threads_and_a_forked_child(served):
    client = served.client(token := served.token())
    with Room(client=client) as room, ThreadPoolExecutor(8) as workers:
        found = workers.map(lambda n: room.exec(f"echo {n}").stdout, range(200))
        assert list(found) == [f"{n}\n" for n in range(200)]
        with pytest.raises(sandroom.TooLargeError):
            room.exec("cat", stdin=bytes(65 << 20))
    program = f"""
import os, sandroom
with sandroom.Room(client=sandroom.connect("{served.url}", "{token}")) as room:
    if not os.fork():
        os._exit(room.exec("exit 3").exit_code)
    print(os.wait()[1] >> 8, room.exec("echo alive").stdout)"""
    assert must(sys.executable, "-c", program).split() == ["3", "alive"]


def test_bad_clients_get_clear_errors(served):
    for url, token, kind in [
        ("localhost:1", "x", sandroom.InvalidRequestError),
        (served.url, "", sandroom.UnauthorizedError),
        (served.url, "wrong", sandroom.UnauthorizedError),
        (served.url + "/nope", served.token(), sandroom.NotFoundError),
    ]:
        with pytest.raises(kind), sandroom.connect(url, token) as client:
            Room(client=client)


def test_a_redirect_does_not_take_the_token_elsewhere(servers):
    elsewhere = servers.start(name="127.0.0.1")
    location = {"Location": f"ws://{elsewhere.rule}/rpc"}
    front = servers.start(lambda request: (307, location, b""), name="127.0.0.1")
    refused = pytest.raises(sandroom.SandroomError, match="status 307")
    with refused, sandroom.connect(front.url, "made-up") as client:
        client.rooms()
    assert front.requests and not elsewhere.requests


def test_batches_that_would_race_or_swell(plain):
    socket, room = plain

    def batch(methods, **params):
        request = {"jsonrpc": "2.0", "params": {"room": room, **params}}
        socket.send(json.dumps([request | {"id": n, "method": m} for n, m in enumerate(methods)]))
        return receive(socket)

    assert "cannot read files" in batch(["read_file"] * 2, path="f")["error"]["message"]
    exposed, _ = batch(["expose", "unexpose"], port=8000)
    assert "result" in exposed or exposed["error"]["data"]["code"] == "conflict"


def test_a_client_gets_dates_as_text_unless_it_asks_for_tags(plain):
    socket, room = plain
    code = "import datetime; day = datetime.date(2024, 2, 29); host.add(day); {1: day}"
    send(socket, "run_cell", room=room, code=code)
    request = receive(socket)
    assert request["params"]["args"] == ["2024-02-29"]
    socket.send(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": None}))
    assert receive(socket)["result"]["value"] == {"1": "2024-02-29"}
