"""Connects a room to its proxy, and tells its programs how to use it."""

import asyncio
import os
import zlib
from contextlib import suppress

from sandroom.api.errors import FileError
from sandroom.api.specs import PRIVATE_FOLDER, Network
from sandroom.images.bare_root import NODE_PROXY
from sandroom.images.host_root import CA_BUNDLES
from sandroom.linux.sockets import Server
from sandroom.network.authority import authority
from sandroom.network.proxy import ProxyConnection
from sandroom.network.registries import Registries
from sandroom.rooms.doors.network import NetworkDoor
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom

PROXY_PORT = 31280
_MAX_CONNECTIONS = 128
_MAX_BUNDLE = 1 << 20
_END_OF_OURS = b"\n# The image's own certificates follow.\n"
_PRIVATE_BUNDLE, _APT_CONFIG = f"{PRIVATE_FOLDER}/ca.pem", f"{PRIVATE_FOLDER}/apt.conf"
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
)
_PROXY_VARIABLES = {
    "HTTP_PROXY": f"http://127.0.0.1:{PROXY_PORT}",
    "HTTPS_PROXY": f"http://127.0.0.1:{PROXY_PORT}",
    "NO_PROXY": "localhost,127.0.0.1,::1,0.0.0.0",
}
_ENVIRONMENT = {
    **_PROXY_VARIABLES,
    **{name.lower(): value for name, value in _PROXY_VARIABLES.items()},
    **dict.fromkeys(_CA_VARIABLES, CA_BUNDLES[0]),
    "NODE_USE_ENV_PROXY": "1",
}
_known_registries: dict[frozenset[tuple[str, str]], Registries] = {}


async def host_registries() -> Registries:
    """Returns the host's package registries.

    Asking pip and npm takes a second, so the answer is cached until the environment changes.
    """
    key = frozenset(os.environ.items())
    if key not in _known_registries:
        from sandroom.network.tool_settings import find_registries

        found = await asyncio.to_thread(find_registries)
        _known_registries.clear()
        _known_registries[key] = found
    return _known_registries[key]


class ProxyDoor(NetworkDoor):
    """The network door of a Linux room: an HTTP proxy on the room's loopback."""

    _room: LinuxRoom

    def __init__(self, room: LinuxRoom) -> None:
        super().__init__(room)
        self._ports: set[int] = set()
        self._lock = asyncio.Lock()

    async def _write(self, path: str, data: bytes) -> None:
        owner = commands.administrator(self._room)
        self._room.injected_files.add(f"{len(data)}:{zlib.crc32(data)}")
        try:
            await commands.call_helper(self._room, owner, "write", path, 0, stdin=data)
        except FileError as error:
            if not self._room.record.disk_name:
                raise
            # A room that has filled its disk must still wake, so that files can be removed.
            self._room.audit.record_end("network.failed", reason=error.message)

    async def _install_ca_in_image(self, bundle: bytes) -> None:
        """Adds the proxy's CA to the bundle of an image, or of a room that can run apt.

        Programs are pointed to a private copy, since installing ca-certificates rewrites the usual
        one.
        """
        room = self._room
        with suppress(FileError):
            read = ("read", CA_BUNDLES[0], 0, _MAX_BUNDLE)
            owner = commands.administrator(room)
            found = await commands.call_helper(room, owner, *read, limit=_MAX_BUNDLE)
            bundle += _END_OF_OURS + found.rpartition(_END_OF_OURS)[2]  # an earlier instance's goes
        with suppress(FileError):  # an image can have anything there
            await self._write(CA_BUNDLES[0], bundle)
        await self._write(_PRIVATE_BUNDLE, bundle)
        await self._write(_APT_CONFIG, f'Acquire::https::CaInfo "{_PRIVATE_BUNDLE}";\n'.encode())
        private = {**dict.fromkeys(_CA_VARIABLES, _PRIVATE_BUNDLE), "APT_CONFIG": _APT_CONFIG}
        room.env = private | room.env

    async def _serve(self, port: int) -> None:
        forwarded = None if port == PROXY_PORT else port
        server = Server(
            await self._room.instance.connection.listen(port),
            lambda sock: ProxyConnection(self._egress, sock, forwarded).serve(),
            _MAX_CONNECTIONS,
        )
        self._ports.add(port)
        await self._room.close_with_room(server.close)

    async def _open(self) -> None:
        room = self._room
        bundle = authority().certificate + self._trust.bundle
        if room.config.own_system or room.config.system_layer:
            await self._install_ca_in_image(bundle)
        else:
            await self._write(CA_BUNDLES[0], bundle)
        await self._serve(PROXY_PORT)
        node_options = f"--require {NODE_PROXY} {room.env.get('NODE_OPTIONS', '')}".strip()
        room.env = _ENVIRONMENT | room.env | {"NODE_OPTIONS": node_options}

    async def set_network(self, network: Network, registries: Registries | None = None) -> None:
        async with self._lock:
            registries = registries or (
                await host_registries() if network.registries else Registries()
            )
            # Before anything that needs the room's help, so that it cannot delay a narrowing.
            self._egress.set_network(network, registries.rules)
            if PROXY_PORT not in self._ports:
                await self._open()
            self._record_rules(network)
            for port in registries.forwarded_ports - self._ports:
                await self._serve(port)
            env, files = registries.env, registries.config_files
            for name, login in registries.secrets.items():
                self._room.audit.hide(login.value)
                placeholder = self._egress.vault.set(name, login)
                env = {key: value.replace(name, placeholder) for key, value in env.items()}
                files = {path: text.replace(name, placeholder) for path, text in files.items()}
            self._room.env = env | self._room.env
            # The host's apt sources are for the host's system.
            files = files if self._room.config.own_system else files | registries.files
            for path, text in files.items():
                await self._write(path, text.encode())
            owner = commands.administrator(self._room)
            for path, target in registries.links.items():
                with suppress(FileError):  # it is there already, or the image has its own
                    await commands.call_helper(self._room, owner, "link", path, target)
