"""Real servers for the tests: `sandroom serve`, or the same on a thread of this process."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from unittest import mock

import httpx2
from websockets.sync.client import connect

import sandroom
from sandroom.api.settings import Settings
from sandroom.api.tenants import SCOPES, TenantPolicy
from sandroom.store.access import Access
from sandroom.store.backends import open_store
from support import eventually, unused_port

UNBOUNDED = sandroom.Limits(**dict.fromkeys(sandroom.Limits.__struct_fields__, "unlimited"))
# A server tries each wall as it starts. Where KVM is broken, that keeps a core busy for 8 seconds.
NO_QEMU = "absent"


def access(home=None):
    return Access(open_store(Settings(home=str(home or os.environ["SANDROOM_HOME"]))))


def new_token(tenant=None, scopes=SCOPES, home=None, **policy):
    """By default, of a new tenant."""
    tenant = tenant or f"t{os.urandom(4).hex()}"
    if policy:
        access(home).change_policy(tenant, lambda _: TenantPolicy(**policy))
    return access(home).create_token(tenant, scopes)


class Served(ExitStack):
    """`sandroom serve`, or a node or gateway. Its clients are closed with it."""

    def __init__(self, *flags, port=None, env=None, role="serve", prefix=()):
        super().__init__()
        self.port = port or unused_port()
        self._log = self.enter_context(tempfile.NamedTemporaryFile("w+"))  # noqa: SIM115
        command = [*prefix, sys.executable, "-m", "sandroom", role, "--port", self.port, *flags]
        if role != "gateway" and "--save" not in flags:  # the next test's server would get them
            command += ["--save", 0]
        env = {name: str(value) for name, value in (env or {}).items()}
        env = os.environ | {"SANDROOM_QEMU": NO_QEMU} | env
        self.home = env["SANDROOM_HOME"]
        self.process = subprocess.Popen(map(str, command), stderr=self._log, env=env)
        self.callback(self.stop)
        eventually(lambda: self.process.poll() is not None or self.logged("listening"), 120)
        assert self.process.poll() is None, self.log
        self.url = self.logged("listening")[0]["url"]

    def stop(self):
        for _ in range(2):  # the second signal ends the draining
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                return self.process.wait(0.5)
        return self.process.wait(60)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, event):
        lines = self.log.split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == event]

    def token(self, *arguments, **policy):
        return new_token(*arguments, home=self.home, **policy)

    def http(self, token=None, **options):
        """Of a new tenant, unless there is a token. An empty one is none."""
        token = self.token() if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        options = {"base_url": self.url, "timeout": 120, "trust_env": False} | options
        client = httpx2.Client(headers=headers, **options)
        self.callback(client.close)
        return client

    def client(self, token=None):
        return self.enter_context(sandroom.connect(self.url, token or self.token()))

    def websocket(self, token=None, query="", **options):
        headers = {"Authorization": f"Bearer {token or self.token()}"}
        url = f"ws{self.url[4:]}/rpc{query}"
        return connect(url, additional_headers=headers, proxy=None, max_size=None, **options)

    def resident_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) << 10


@asynccontextmanager
async def _cluster():
    """For THROUGH_GATEWAY=1, which also takes the tests that need the node's own host."""
    from sandroom.cluster import discovery, gateway, node
    from sandroom.server.options import Options

    os.environ["SANDROOM_CLUSTER_KEY"] = os.urandom(16).hex()
    previews = f"http://*.localhost:{(port := unused_port())}"
    async with node.running(Options(port=0, preview_url=previews), 0) as (one, _):
        nodes = discovery.StaticNodes([one.url.partition("//")[2]])
        with localhost_names():
            async with gateway.running(Options(port=port, preview_url=previews), nodes) as front:
                yield front


def localhost_names():
    """Resolves names under localhost, which not every system does."""

    def resolve(host, *rest, real=socket.getaddrinfo, **more):
        is_local = host and os.fsdecode(host).endswith(".localhost")
        return real("127.0.0.1" if is_local else host, *rest, **more)

    return mock.patch("socket.getaddrinfo", resolve)


class InProcess:
    """It sees the variables that a test sets, as the embedded engine does."""

    def __init__(self):
        started = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), daemon=True
        )
        self._thread.start()
        self.url = started.result(120)
        self.token = new_token("local", host_access=True, limits=UNBOUNDED, rate=1e6, queue=0)

    async def _serve(self, started):
        from sandroom.server.options import Options
        from sandroom.server.server import Server, running

        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        is_cluster = os.environ.get("THROUGH_GATEWAY")
        async with _cluster() if is_cluster else running(Options(port=0), Server) as server:
            started.set_result(server.url)
            await self._stopping.wait()

    def close(self):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()


class FlakyLink(ExitStack):
    """A TCP relay to a port of the loopback, whose connections can be cut."""

    def __init__(self, port):
        super().__init__()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.accepted = 0
        self.swallows_replies = False
        self._sockets = []
        self.callback(self.cut)
        self.callback(self._listener.close)
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                pair = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
                self._sockets += pair
                self.accepted += 1
                for ends in ([*pair, False], [*reversed(pair), True]):
                    threading.Thread(target=self._pour, args=ends, daemon=True).start()

    def _pour(self, source, target, is_reply):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if not (is_reply and self.swallows_replies):
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        cut, self._sockets = self._sockets, []
        for each in cut:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.swallows_replies = False
