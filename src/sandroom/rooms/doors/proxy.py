"""Connects a room to its proxy, and tells its programs how to use it."""

import asyncio
import errno
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from msgspec.structs import replace

from sandroom.api.diagnostics import logger
from sandroom.api.errors import FileError, SpawnError
from sandroom.api.specs import Network
from sandroom.api.threads import start_thread
from sandroom.images.bare_root import GIT_SSH, NODE_PROXY
from sandroom.linux import redirect
from sandroom.linux.sockets import AsyncSocket, Server
from sandroom.network.names import OWN_NAMES, is_own_name
from sandroom.network.policy import Destination
from sandroom.network.proxy import ProxyConnection
from sandroom.network.registries import MAVENRC, Registries
from sandroom.protocol import frames
from sandroom.rooms.doors import certificates
from sandroom.rooms.doors.injected_files import inject
from sandroom.rooms.doors.network import NetworkDoor
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom

PROXY_PORT = 31280
_MAX_CONNECTIONS = 128
_OWN_ADDRESSES = ("127.0.0.1", "127.0.0.0/8", "::1", "0.0.0.0", redirect.OWN_ADDRESS)
_MAX_NO_PROXY = 512  # entries for peers. The proxy relays to any others.


def _environment(peers: Sequence[str]) -> dict[str, str]:
    variables = {
        "HTTP_PROXY": f"http://127.0.0.1:{PROXY_PORT}",
        "HTTPS_PROXY": f"http://127.0.0.1:{PROXY_PORT}",
        "NO_PROXY": ",".join([*OWN_NAMES, ".localhost", *_OWN_ADDRESSES, *peers[:_MAX_NO_PROXY]]),
    }
    in_lower_case = {name.lower(): value for name, value in variables.items()}
    return variables | in_lower_case | {"NODE_USE_ENV_PROXY": "1"}


@functools.lru_cache(maxsize=2)
def _reading_registries(anonymous: bool, *cache_key: object) -> Future[Registries]:
    from sandroom.network.tool_settings import find_registries

    return start_thread(functools.partial(find_registries, anonymous=anonymous))


async def host_registries(*, anonymous: bool = False) -> Registries:
    """Returns the host's package registries.

    Asking pip and npm takes a second, so rooms that start together share one reading, which is
    cached until the environment changes.
    """
    reading = _reading_registries(anonymous, os.getpid(), frozenset(os.environ.items()))
    try:
        return reading.result() if reading.done() else await asyncio.wrap_future(reading)
    except Exception:
        _reading_registries.cache_clear()
        raise


@functools.cache
def _log_once(warning: str) -> None:
    logger.warning("%s", warning)


class ProxyDoor(NetworkDoor):
    """The network door of a Linux room: a proxy, with two listeners on the room's loopback.

    Programs that read the proxy variables use one. The kernel redirects all others to the second.
    """

    _room: LinuxRoom

    def __init__(self, room: LinuxRoom) -> None:
        super().__init__(room)
        self._ports: set[int] = set()
        self._redirected: set[redirect.IpVersion] = set()
        self._is_trusted_by_java = False
        self._lock = asyncio.Lock()

    async def install_ca_for_java(self, *, for_maven: bool = False) -> None:
        """Does nothing until a rule or a secret needs inspection, and then only once."""
        if PROXY_PORT in self._ports and self._egress.may_inspect and not self._is_trusted_by_java:
            self._room.touch()
            await certificates.install_for_java(self._room, self._trust.bundle, for_maven=for_maven)
            self._is_trusted_by_java = True

    async def _listen(
        self, port: int, handle: Callable[[AsyncSocket], Awaitable[None]], flags: int = 0
    ) -> None:
        listener = await self._room.instance.connection.listen(port, flags)
        server = Server(listener, handle, _MAX_CONNECTIONS)
        self._ports.add(port)
        await self._room.close_with_room(server.close)

    async def _serve(self, port: int) -> None:
        forwarded = None if port == PROXY_PORT else port
        await self._listen(
            port,
            lambda sock: ProxyConnection(self._egress, sock, forwarded, self._dial_inside).serve(),
        )

    async def _dial_inside(self, to: Destination) -> AsyncSocket | None:
        """Connects to a peer, or to a server of the room's own unless a rule claims its address."""
        connection, peer = self._room.instance.connection, self._egress.find_peer(to.host)
        if peer == "":
            raise OSError(errno.EHOSTUNREACH, "Its room has left the network")
        if peer:
            return AsyncSocket(await connection.dial(peer, to.port))
        if to.host != "127.0.0.1" and not is_own_name(to.host):
            return None
        policy = self._egress.policy  # whose wildcards never lead to a loopback
        is_claimed = to.host in policy.hosts and policy.covers(to)
        if to.port not in self._ports and not is_claimed:
            with suppress(ConnectionRefusedError):
                return AsyncSocket(await connection.dial("127.0.0.1", to.port))
        return None

    async def _serve_direct(self, sock: AsyncSocket) -> None:
        dialled = await self._room.instance.connection.original_destination(sock)
        await ProxyConnection(self._egress, sock).serve(dialled)

    async def _redirect(self, version: redirect.IpVersion) -> None:
        """Lets clients that know no proxy connect. Where the kernel cannot, they reach nothing."""
        room, port = self._room, redirect.PORTS[version]
        if version in self._redirected:
            return
        flags = frames.REDIRECTED | (frames.IPV6 if version == 6 else 0)
        try:
            if port not in self._ports:
                await self._listen(port, self._serve_direct, flags)
            await room.instance.redirect_tcp(version)
        except (OSError, SpawnError) as error:
            if room.why_closed:
                raise room.why_closed from None
            warning = (
                f"Direct IPv{version} connections do not work in this room, so only programs that "
                f"read HTTPS_PROXY can make them: {str(error).removesuffix('.')}."
            )
            warnings = (*room.enforced.warnings, warning)
            room.enforced = room.identity.enforced = replace(room.enforced, warnings=warnings)
            room.audit.record_end("network.failed", reason=warning)
            _log_once(warning)  # a handle shows only the warnings of a room's start
        self._redirected.add(version)

    async def _open(self) -> None:
        room = self._room
        trusting = await certificates.install(room, self._trust.bundle)
        await self._serve(PROXY_PORT)
        node_options = f"--require {NODE_PROXY} {room.env.get('NODE_OPTIONS', '')}".strip()
        member = room.identity.record.member
        named = room.config.options.names if room.config.options else ()
        proxying = _environment([*named, *(member.hosts if member else ())])
        room.env = proxying | trusting | room.env | {"NODE_OPTIONS": node_options}

    async def set_network(self, network: Network, registries: Registries | None = None) -> None:
        async with self._lock:
            if not registries and network.registries:
                registries = await host_registries(anonymous=network.registries is not True)
            registries = registries or Registries()
            # Before anything that needs the room's help, so that it cannot delay a narrowing.
            placeholders = self._egress.set_logins(registries.secrets)
            rules = registries.rules_beside(network.rules())
            self._egress.set_network(network, rules, registries.hosts)
            self._room.instance.connection.forget_lookups()
            redirecting = asyncio.create_task(self._redirect(4))  # which is another process's work
            try:
                if PROXY_PORT not in self._ports:
                    await self._open()
                self._record_rules(network)
            finally:
                await redirecting
            if any(":" in host for host in self._egress.policy.hosts):
                await self._redirect(6)
            for port in registries.forwarded_ports - self._ports:
                await self._serve(port)
            env, files = registries.env, registries.config_files
            # The host's apt sources are for the host's system.
            files = files if self._room.config.own_system else files | registries.files
            for name, placeholder in placeholders.items():
                env = {key: value.replace(name, placeholder) for key, value in env.items()}
                files = {path: text.replace(name, placeholder) for path, text in files.items()}
            if self._egress.ssh_rules:
                env = env | {"GIT_SSH": GIT_SSH}
            self._room.env = env | self._room.env
            await inject(self._room, {path: text.encode() for path, text in files.items()})
            owner = commands.administrator(self._room)
            for path, target in registries.links.items():
                with suppress(FileError):  # it is there already, or the image has its own
                    await commands.call_helper(self._room, owner, "link", path, target)
            await self.install_ca_for_java(for_maven=MAVENRC in files)
