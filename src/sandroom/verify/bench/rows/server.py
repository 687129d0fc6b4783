"""The contenders of the server's row, and its trials under load."""

import asyncio
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import sandroom
from sandroom.api.settings import Settings
from sandroom.api.tenants import SCOPES, TenantPolicy
from sandroom.storage.garbage import discard
from sandroom.store.access import Access
from sandroom.store.backends import open_store
from sandroom.verify.bench.peers import bubblewrap_program
from sandroom.verify.bench.rows.work import TRUE, Work, expect

_MIB = 1 << 20


def start_server(stack: ExitStack, env: dict[str, str], role: str, *flags: str) -> tuple[int, int]:
    """Starts a server, and returns its port and process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", "sandroom", role, "--port", str(port), "--drain", "1"]
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    server = stack.enter_context(subprocess.Popen([*command, *flags], stderr=log, env=env))
    stack.callback(server.terminate)
    while b"listening" not in os.pread(log.fileno(), 1 << 16, 0):
        expect(server.poll() is None)
        time.sleep(0.1)
    return port, server.pid


class Served(NamedTuple):
    port: int
    token: str  # of a tenant with no rate limit
    pid: int
    token_of_other_tenant: str  # which has the default terms

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def served(*, as_cluster: bool = False) -> Iterator[Served]:
    """Runs a server. It has a home of its own, so that no token is left in the user's."""
    with ExitStack() as stack:
        home = tempfile.mkdtemp(prefix="sandroom-bench-")
        stack.callback(discard, Path(home))
        access = Access(open_store(Settings(home=home)))
        access.change_policy("bench", lambda _: TenantPolicy(allow=(), registries=False, rate=1e6))
        token = access.create_token("bench", SCOPES, 3600)
        env = os.environ | {"SANDROOM_HOME": home, "SANDROOM_BWRAP": str(bubblewrap_program())}
        env |= {"SANDROOM_STORE": "", "SANDROOM_BUCKET": "", "SANDROOM_OFFLINE": "1"}
        if as_cluster:
            env["SANDROOM_CLUSTER_KEY"] = os.urandom(16).hex()
            node, _ = start_server(stack, env, "node", "--health-port", "0")
            port, pid = start_server(stack, env, "gateway", "--node", f"127.0.0.1:{node}")
        else:
            port, pid = start_server(stack, env, "serve")
        yield Served(port, token, pid, access.create_token("other", SCOPES, 3600))


def caller(port: int, token: str) -> Callable[..., http.client.HTTPResponse]:
    connection = http.client.HTTPConnection("127.0.0.1", port, blocksize=_MIB)

    def call(method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
        return connection.getresponse()

    return call


def exec_over_rpc(*, as_cluster: bool = False) -> Work:
    with served(as_cluster=as_cluster) as (port, token, *_):
        client = sandroom.connect(f"http://127.0.0.1:{port}", token)
        with client, sandroom.Room(client=client) as room:
            yield lambda: expect(room.exec([TRUE]).ok)


def exec_through_gateway() -> Work:
    yield from exec_over_rpc(as_cluster=True)


def exec_over_rest() -> Work:
    with served() as (port, token, *_):
        call = caller(port, token)
        path = f"/api/rooms/{json.load(call('POST', '/api/rooms', {}))['id']}/exec"
        yield lambda: expect(json.load(call("POST", path, {"command": [TRUE]}))["exit_code"] == 0)


def mebibytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def server_load(count: int) -> Iterator[str]:
    """200 clients, each with a connection of its own, through `count` rooms."""
    clients = min(200, count)

    async def client(url: str, token: str, rooms: int, outcomes: Counter[str]) -> None:
        with sandroom.connect(url, token) as own:
            while rooms:
                try:
                    async with sandroom.AsyncRoom(client=own) as room:
                        expect((await room.exec([TRUE])).ok)
                    outcomes["done"] += 1
                    rooms -= 1
                except sandroom.SandroomError as error:
                    outcomes[f"{error.status} {error.code}"] += 1
                    if error.status != 429:  # only a request that was rate limited is tried again
                        rooms -= 1
                    await asyncio.sleep(1)

    async def round_of(url: str, token: str, rooms: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        await asyncio.gather(
            *(client(url, token, rooms // clients, outcomes) for _ in range(clients))
        )
        return outcomes

    with served() as (port, token, pid, _):
        for label, rooms in (("warm-up", min(1200, count)), ("measured", count)):
            started = time.monotonic()
            outcomes = asyncio.run(round_of(f"http://127.0.0.1:{port}", token, rooms))
            taken = time.monotonic() - started
            time.sleep(min(25, 2 + count / 100))  # in a lull, a server gives memory back
            descriptors = len(os.listdir(f"/proc/{pid}/fd"))
            state = f"{descriptors} descriptors, {mebibytes(pid, 'VmRSS'):.1f} MiB"
            yield f"{label}: {dict(outcomes)} in {taken:.0f} s; then {state}"


def server_transfer(count: int) -> Iterator[str]:
    """`count` MiB in and out, over REST and then through the SDK."""
    with served() as (port, token, pid, _), tempfile.NamedTemporaryFile() as file:
        call, block = caller(port, token), os.urandom(_MIB)
        limits = {"disk": 3 * count * _MIB}  # while the file is replaced, both versions must fit
        room = json.load(call("POST", "/api/rooms", {"limits": limits}))["id"]
        path = f"/api/rooms/{room}/files/content?path=f"
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = mebibytes(pid, "VmRSS")
        expect(call("PUT", path, (block for _ in range(count))).read() == b"")
        reply = call("GET", path)
        expect(sum(reply.read(_MIB) == block for _ in range(count + 1)) == count)
        grown = mebibytes(pid, "VmHWM") - before
        yield f"{count} MiB over REST: the peak grew by {grown:.1f} MiB"
        with sandroom.connect(f"http://127.0.0.1:{port}", token) as client:
            handle = sandroom.Room.connect(room, client=client)
            handle.download("f", file.name)
            handle.upload(file.name, "f")
            expect(handle.stat("f").size == count * _MIB)
        yield f"and over RPC: by {mebibytes(pid, 'VmHWM') - before:.1f} MiB in all"
