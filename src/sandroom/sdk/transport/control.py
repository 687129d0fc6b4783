"""Clients for the other processes of this user that share their rooms. See `sandroom.sharing`."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from websockets.asyncio.client import connect

from sandroom.api.errors import ConflictError, RoomLostError
from sandroom.sdk.transport.client import Client
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.remote import Remote
from sandroom.sdk.transport.states import KnownStates
from sandroom.store import control_files

_URL = "http://localhost"  # only for the handshake, since the socket is connected already
_clients: dict[Path, Client] = {}  # by the folder of their run


def _dial(run_folder: Path) -> tuple[socket.socket, str]:
    """Connects to the run's control socket, and returns the connection and its token."""
    if control := control_files.read(run_folder):
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        with suppress(OSError):
            connection.connect(control.address)
            if control_files.is_own_user(connection):
                if not (pid := control_files.suspended_peer(connection)):
                    return connection, control.token
                connection.close()
                raise ConflictError(
                    f"Process {pid} shares its rooms, but is suspended.",
                    f"Resume it, with `fg` or `kill -CONT {pid}`.",
                )
        connection.close()
    # This is no OSError, so the session ends at once and does not wait for the process to return.
    raise RoomLostError("The room was lost: the process that held it ended.")


class _ControlRemote(Remote):
    is_local = True

    def __init__(self, run_folder: Path, states: KnownStates, default_wall: str | None) -> None:
        super().__init__(_URL, "", None, states, default_wall=default_wall)
        self._run_folder = run_folder

    async def _connect(self, query: str) -> connect:
        connection, token = _dial(self._run_folder)
        return connect(
            self._url + query,
            sock=connection,
            additional_headers={"Authorization": f"Bearer {token}"},
            compression=None,
            max_size=None,
            open_timeout=30,
            close_timeout=1,
            ping_interval=None,  # a process that is stopped, as by Ctrl-Z, has not ended
        )


class _ControlClient(Client):
    def __init__(self, run_folder: Path) -> None:
        super().__init__(_URL, "in-the-control-file")
        self._run_folder = run_folder

    def _new_remote(self, default_wall: str | None) -> Remote:
        return _ControlRemote(self._run_folder, self._states, default_wall)


def client_of(run_folder: Path) -> Client:
    return _clients.setdefault(run_folder, _ControlClient(run_folder))


def links_to(run_folders: Sequence[Path]) -> list[Link]:
    """Returns a link to the process of each run, and closes the clients of those that ended."""
    for folder in _clients.keys() - run_folders:
        if not control_files.read(folder) and (ended := _clients.pop(folder, None)):
            ended.close()
    return [client_of(folder)._link for folder in run_folders]


def close_clients() -> None:
    while _clients:
        _clients.popitem()[1].close()
