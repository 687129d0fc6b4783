"""Opens and closes previews as a room's ports are exposed and unexposed."""

import asyncio
import secrets
import socket
import ssl
from functools import partial

from starlette.types import Receive, Scope, Send

from sandroom.api.errors import (
    ConflictError,
    InvalidRequestError,
    SandroomError,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import ExposedPort
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.server.http.listener import Listener, bind, listening_origin
from sandroom.server.options import Options
from sandroom.server.previews.hosts import no_such_preview, preview_label, preview_suffix
from sandroom.server.previews.preview import Preview
from sandroom.service.handler import handles

MAX_PORTS = 32  # for each room


class Previews:
    """A server's open previews. Its handlers replace the embedded ones for exposing ports."""

    def __init__(self, options: Options, tls: ssl.SSLContext | None) -> None:
        self._options = options
        self._tls = tls
        self._open: dict[str, Preview] = {}
        self._suffix = preview_suffix(options)

    @handles(ops.Expose, on_room=True)
    async def expose(self, room: ManagedRoom, op: ops.Expose) -> str:
        # A cancel must not leave the preview half open, where nothing could close it.
        return await asyncio.shield(self._expose(room, op))

    def _bind(self, preferred: int) -> socket.socket:
        """A preview that outlives a server keeps its URL, unless its port has been taken."""
        try:
            return bind(self._options.host, preferred)
        except SandroomError:
            return bind(self._options.host, 0)

    async def _expose(self, room: ManagedRoom, op: ops.Expose) -> str:
        label = f"{op.port}-{room.id}"
        if label not in self._open:
            if len(room.exposed.keys() - {op.port}) >= MAX_PORTS:
                raise InvalidRequestError(f"A room can expose {MAX_PORTS} ports.", "Unexpose one.")
            key, last_port = room.previews.get(op.port, (secrets.token_hex(16), 0))
            bound = None if self._suffix else self._bind(last_port)
            connect = partial(room.ports.connect, op.port)
            preview = self._open[label] = Preview(room.id, label, key, connect, is_named=not bound)
            room.exposed[op.port] = 0
            room.previews[op.port] = key, bound.getsockname()[1] if bound else 0
            if bound:
                preview.origin = listening_origin(bound, self._options)
                listener = Listener()
                await listener.start(preview, bound, self._tls)
                preview.listener = listener
            else:
                preview.origin = (self._options.preview_url or "").replace("*", label)
            if self._open.get(label) is not preview:
                await preview.close()
                raise ConflictError("The port was shut while it was being exposed.", "Try again.")
            await room.close_with_room(partial(self._shut, label))
        return self._open[label].url

    @handles(ops.ListPorts, on_room=True)
    async def list_ports(self, room: ManagedRoom, op: ops.ListPorts) -> list[ExposedPort]:
        found = {port: self._open.get(f"{port}-{room.id}") for port in sorted(room.exposed)}
        return [ExposedPort(port, preview.url) for port, preview in found.items() if preview]

    @handles(ops.Unexpose, on_room=True)
    async def unexpose(self, room: ManagedRoom, op: ops.Unexpose) -> None:
        room.exposed.pop(op.port, None)
        room.previews.pop(op.port, None)
        await self._shut(f"{op.port}-{room.id}")

    async def _shut(self, label: str) -> None:
        if preview := self._open.pop(label, None):
            await preview.close()

    def is_named(self, port: int, room: str) -> bool:
        """Whether that port is exposed under a host name of its own."""
        return bool(self._suffix) and f"{port}-{room}" in self._open

    async def serve_if_named(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Serves a request to the server's own port if its Host is a preview's, and says so."""
        if (label := preview_label(scope, self._suffix)) is None:
            return False
        await self._open.get(label, no_such_preview)(scope, receive, send)
        return True
