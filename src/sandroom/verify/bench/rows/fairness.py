"""What one tenant's work costs the server and its other tenants."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import sandroom
from sandroom.verify.bench.rows.server import caller, mebibytes, served
from sandroom.verify.bench.rows.work import TRUE, expect
from sandroom.verify.bench.trial import percentile
from sandroom.verify.bench.worker import Worker

_MIB = 1 << 20
_ROUNDS = 3
_PAUSE = 0.003  # between the neighbour's commands
_CREATORS = 32
_CEILING_CLIENTS = 4
_RANDOM = "head -c {0} /dev/urandom; head -c {0} /dev/urandom >&2"


class _Client:
    """A REST client that throws large replies away, so that it takes little of the machine."""

    def __init__(self, port: int, token: str) -> None:
        self._call = caller(port, token)

    def json(self, method: str, path: str, body: Any = None) -> Any:
        reply = self._call(method, path, body)
        text = reply.read()
        expect(reply.status < 300)
        return json.loads(text or b"null")

    def discard(self, method: str, path: str, body: Any = None) -> int:
        reply, size = self._call(method, path, body), 0
        while piece := reply.read(_MIB):
            size += len(piece)
        expect(reply.status == 200)
        return size

    def new_room(self, **options: object) -> str:
        return f"/api/rooms/{self.json('POST', '/api/rooms', options)['id']}"


def _loads(name: str, connect: Callable[[], _Client]) -> list[Callable[[], object]]:
    """Sets a load up. Each of the functions is then called over and over, on a thread."""
    if name == "rooms":

        def create_and_close(client: _Client) -> None:
            client.json("DELETE", client.new_room())

        return [partial(create_and_close, connect()) for _ in range(_CREATORS)]
    client = connect()
    room = client.new_room()
    if name == "listing":
        command = "mkdir many; cd many; seq 50000 | xargs touch"
        expect(client.json("POST", f"{room}/exec", {"command": command})["exit_code"] == 0)
        return [partial(client.discard, "GET", f"{room}/files?path=many&page_size=50000")]
    commands = {"busy": "timeout 0.5 sh -c 'while :; do :; done'", "output": _RANDOM.format("10M")}
    return [partial(client.discard, "POST", f"{room}/exec", {"command": commands[name]})]


def loading(argument: tuple[str, int, str]) -> Iterator[Callable[[int], int]]:
    """Runs in a worker. Asked for 1 it starts a load, and for 0 stops it and counts its calls."""
    name, port, token = argument
    loads, is_on = _loads(name, partial(_Client, port, token)), threading.Event()
    running: list[Future[int]] = []

    def repeat(load: Callable[[], object]) -> int:
        count = 0
        while is_on.is_set():
            load()
            count += 1
        return count

    def switch(on: int) -> int:
        if on:
            is_on.set()
            running[:] = [threads.submit(repeat, load) for load in loads]
            return 0
        is_on.clear()
        return sum(each.result() for each in running)

    with ThreadPoolExecutor(len(loads)) as threads:
        try:
            yield switch
        finally:
            is_on.clear()


def _beside(name: str, seconds: int) -> Iterator[str]:
    """Times a neighbour's commands beside a busy loop and beside the named load, in turns."""
    times: dict[str, list[float]] = {"busy": [], name: []}
    calls = dict.fromkeys(times, 0)
    with served() as server, ExitStack() as running:
        other = server.token_of_other_tenant
        workers = {
            load: running.enter_context(Worker("rows.fairness:loading", [load, server.port, other]))
            for load in times
        }
        for worker in workers.values():
            worker.ask(0, int)  # waits until it is set up
        client = running.enter_context(sandroom.connect(server.url, server.token))
        room = running.enter_context(sandroom.Room(client=client))
        for load in [*times] * _ROUNDS:
            workers[load].ask(1, int)
            end = time.monotonic() + seconds / _ROUNDS
            while time.monotonic() < end:
                time.sleep(_PAUSE)
                started = time.perf_counter()
                expect(room.exec([TRUE]).ok)
                times[load].append(time.perf_counter() - started)
            calls[load] += workers[load].ask(0, int)
    for load, label in (("busy", "a busy loop"), (name, f"{calls[name]} calls of the other")):
        median, p99, most = (1000 * percentile(times[load], p) for p in (50, 99, 100))
        figures = f"median {median:.1f} ms, p99 {p99:.1f} ms, max {most:.0f} ms"
        yield f"beside {label}: {figures}, of {len(times[load])}"
    ratio = percentile(times[name], 99) / percentile(times["busy"], 99)
    yield f"p99: {ratio:.1f} times that beside a busy loop (target 5)"


beside_output = partial(_beside, "output")
beside_listing = partial(_beside, "listing")
beside_rooms = partial(_beside, "rooms")


def call_memory(size: int) -> Iterator[str]:
    """The server's peak for one command with `size` MiB of binary output on each stream."""
    command = _RANDOM.format(f"{size}M")
    with served() as server, sandroom.connect(server.url, server.token) as client:
        room = sandroom.Room(client=client, limits=sandroom.Limits(output=size * _MIB))
        rest = partial(_Client(server.port, server.token).discard, "POST")
        path = f"/api/rooms/{room.id}/exec"
        ways: dict[str, Callable[[], int]] = {
            "REST": lambda: rest(path, {"command": command}),
            "RPC": lambda: len(room.exec(command).stderr_bytes),
            "RPC, streamed": lambda: len(room.exec(command, on_stdout=len).stderr_bytes),
        }
        before = mebibytes(server.pid, "VmRSS")
        for way, call in ways.items():
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
            expect(call() >= size * _MIB)
            room.exec([TRUE])  # by now the reply has been acknowledged
            grown = mebibytes(server.pid, "VmHWM") - before
            ratio = grown / (2 * size)
            yield f"{way}: the peak grew {grown:.0f} MiB, {ratio:.1f} times the output (target 3)"


def _cpu_seconds(pid: int) -> float:
    """Of the process's own threads, and not of its rooms."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def ceiling(count: int) -> Iterator[str]:
    """How many calls a server makes of each second of its own CPU time."""
    with served() as server, ExitStack() as opened:
        threads = opened.enter_context(ThreadPoolExecutor(_CEILING_CLIENTS))
        client = opened.enter_context(sandroom.connect(server.url, server.token))
        room = opened.enter_context(sandroom.Room(client=client))

        def over_rpc(calls: int) -> None:
            for _ in range(calls):
                expect(room.exec([TRUE]).ok)

        def over_rest(path: str, calls: int) -> None:
            rest = _Client(server.port, server.token)
            for _ in range(calls):
                expect(rest.json("POST", path, {"command": [TRUE]})["exit_code"] == 0)

        ways: list[tuple[str, Callable[[int], None], int]] = [
            ("execs over RPC", over_rpc, count),
            ("execs over REST", partial(over_rest, f"/api/rooms/{room.id}/exec"), count),
            ("one-shot runs", partial(over_rest, "/api/run"), count // 8),
        ]
        for way, work, calls in ways:
            each = max(calls // _CEILING_CLIENTS, 1)
            work(3)
            before = _cpu_seconds(server.pid)
            list(threads.map(work, [each] * _CEILING_CLIENTS))
            used = max(_cpu_seconds(server.pid) - before, 0.01)
            rate = each * _CEILING_CLIENTS / used
            yield f"{way}: {rate:,.0f} for each second of the server's CPU"
