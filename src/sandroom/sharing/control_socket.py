"""Lets other processes of this user reach this process's rooms, through a control socket.

`store/control_files.py` says why no room can use that socket, and `sdk/transport/control.py` is the
other end.
"""

import secrets
import socket
from functools import cached_property
from typing import TYPE_CHECKING

from sandroom.api.errors import host_file_error
from sandroom.api.settings import need_linux
from sandroom.linux.sockets import AsyncSocket, Server
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.routing import default_client
from sandroom.store import control_files

if TYPE_CHECKING:
    from sandroom.server.rpc.control import ControlServer
    from sandroom.service.wiring import Wiring

_MAX_ARRIVING = 64  # connections that were accepted, and not yet handed to the RPC server


class ControlSocket:
    """Listens at once, but imports the RPC server only when the first client has come."""

    def __init__(self, wiring: "Wiring") -> None:
        self._wiring = wiring
        name, token = f"sandroom-{secrets.token_hex(16)}", secrets.token_hex(24)
        self._file = control_files.ControlFile(name, token)
        wiring.store.sweep_once()  # on a disk that was full, this makes the run's folder
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._file.address)
            listener.listen()
            control_files.write(wiring.store.run.folder, self._file)
        except OSError as error:
            listener.close()
            raise host_file_error(error) from None
        self._listener = Server(listener, self._hand_over, _MAX_ARRIVING)

    @cached_property
    def _server(self) -> "ControlServer":
        from sandroom.server.rpc.control import ControlServer

        return ControlServer(self._wiring, self._file.token)

    async def _hand_over(self, connection: AsyncSocket) -> None:
        if control_files.is_own_user(connection.socket):
            await self._server.serve(connection.socket.dup())

    async def is_in_use(self) -> bool:
        """Whether a room is open, or a client waits for a call."""
        has_calls = "_server" in vars(self) and self._server.has_calls
        return has_calls or bool(self._wiring.registry.rooms(None))

    async def has_clients(self) -> bool:
        return "_server" in vars(self) and self._server.has_clients

    async def close(self) -> None:
        await self._listener.close()
        if "_server" in vars(self):
            await self._server.close()


def control_socket() -> ControlSocket:
    """Returns the engine's control socket, which the first call opens."""
    need_linux("Sharing rooms")
    engine = embedded()

    async def open_once() -> ControlSocket:
        if not isinstance(engine.control_socket, ControlSocket):
            engine.control_socket = ControlSocket(engine.wiring)
        return engine.control_socket

    return engine.run(open_once())


def share_rooms() -> None:
    """Lets your other processes use this process's rooms, with no server.

    `Room.connect` and the command line's `--room ID` then find them, from any process of the same
    user with the same `SANDROOM_HOME`. That lasts until this process ends or calls `shutdown`. With
    `SANDROOM_URL` set it does nothing, since the server shares its rooms already.
    """
    if not default_client():
        control_socket()
