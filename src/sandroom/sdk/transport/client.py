"""The connection to a server, which programs pass as `client=`."""

import atexit
import os
import re
import ssl
import threading
from typing import Self

from sandroom.api.errors import InvalidRequestError, UnauthorizedError
from sandroom.api.metering import Period, StorageUsage, UsageRow
from sandroom.api.operations import logs as log_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.results import RoomInfo
from sandroom.api.settings import Settings
from sandroom.network.trust import system_context
from sandroom.sdk.transport.link import Link, finish
from sandroom.sdk.transport.remote import Remote
from sandroom.sdk.transport.states import KnownStates
from sandroom.walls.catalog import BASE, default_wall

_URL = re.compile(r"https?://[^\s/?#@]+(/[^\s?#]*)?", re.IGNORECASE)


def _context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file) if ca_file else system_context()


class Client:
    """A connection to a Sandroom server, which `connect` returns. Pass it as `client=`.

    It connects on first use, and again after the connection drops. Threads and event loops can
    share it. Use it in a `with` block, or call `close`.

    Args:
        url, token, ca_file: As for `connect`, but with no defaults from the environment.

    Attributes:
        url: The server's URL.
    """

    def __init__(
        self, url: str, token: str, *, ca_file: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(url, str) or not _URL.fullmatch(url.strip()):
            raise InvalidRequestError(
                f"{url!r:.80} is no server's URL.", "Try http://127.0.0.1:8700"
            )
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
            raise UnauthorizedError("The server needs a token.", "Pass one, or set SANDROOM_TOKEN.")
        scheme, _, rest = url.strip().rstrip("/").partition(":")
        self.url = f"{scheme.lower()}:{rest}"
        self._token = token.strip()
        try:
            self._tls = _context(ca_file) if self.url.startswith("https") else None
        except OSError as error:
            raise InvalidRequestError(f"The CA file {ca_file} cannot be used: {error}.") from None
        self._lock = threading.RLock()
        self._remotes: dict[int, Remote] = {}  # by process, so that a forked child makes its own
        self._states = KnownStates()
        self._link = Link(self._remote)

    def _new_remote(self, default_wall: str | None) -> Remote:
        return Remote(self.url, self._token, self._tls, self._states, default_wall=default_wall)

    def _remote(self) -> Remote:
        with self._lock:
            if os.getpid() not in self._remotes:
                self._states.mark_outdated()
                # A stronger wall that this machine asks for holds on a server too.
                wall = default_wall(Settings.from_environment())
                stronger = wall.name if wall.strength > BASE.strength else None
                self._remotes[os.getpid()] = self._new_remote(stronger)
                atexit.register(self.close)
            return self._remotes[os.getpid()]

    def __repr__(self) -> str:
        return f"<Client {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rooms(self) -> list[RoomInfo]:
        """Returns the tenant's open rooms. `Room.connect` gives a handle on one."""
        return finish(self._link.sync.call(ops.ListRooms()))

    def usage(
        self, *, since: float = 0, until: float = 1e12, by: Period = "total"
    ) -> list[UsageRow]:
        """Returns what the tenant's rooms have used, as a `UsageRow` for each wall and period.

        Args:
            since, until: The Unix times between which to count.
            by: The length of each row's period.
        """
        return finish(self._link.sync.call(log_ops.ListUsage(since=since, until=until, by=by)))

    def storage(self) -> StorageUsage:
        """Returns what the tenant stores now, and its quota, as a `StorageUsage`."""
        return finish(self._link.sync.call(log_ops.ListStorage()))[0]

    def close(self) -> None:
        """Closes the connection, and stops the calls that are under way.

        Rooms stay open on the server until they are closed, or their lifetime or lease ends.
        """
        with self._lock:
            remote = self._remotes.pop(os.getpid(), None)
        atexit.unregister(self.close)
        if remote:
            remote.close()


def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    ca_file: str | os.PathLike[str] | None = None,
) -> Client:
    """Returns a `Client` for a server. Nothing is sent until its first use.

    Args:
        url: The server's URL, such as `"http://127.0.0.1:8700"`. The default is `SANDROOM_URL`.
        token: A token from `sandroom token create`. The default is `SANDROOM_TOKEN`.
        ca_file: A PEM file of the certificate authorities to trust for HTTPS. The default is
            `SANDROOM_CA_FILE`, or else the system's.

    Raises:
        InvalidRequestError: The URL is missing or malformed.
        UnauthorizedError: There is no token.
    """
    return Client(
        url or os.environ.get("SANDROOM_URL", ""),
        token or os.environ.get("SANDROOM_TOKEN", ""),
        ca_file=ca_file or os.environ.get("SANDROOM_CA_FILE") or None,
    )
