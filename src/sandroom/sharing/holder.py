"""A background process that holds rooms for a program that will exit, as conmon does for Podman.

It is an ordinary engine that shares its rooms. It ends once the program that started it has ended
and no room is left, and its rooms end with it.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from sandroom.api.errors import SandroomError
from sandroom.api.settings import Settings, need_linux
from sandroom.linux import locks
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.routing import default_client
from sandroom.sharing.control_socket import control_socket
from sandroom.store import control_files

if TYPE_CHECKING:
    from sandroom.sdk.transport.client import Client

_CHECK_SECONDS = 0.5
_LINGER = 60  # seconds for which a connected client can still ask how the last room ended
_starting = threading.Lock()
_holders: dict[str, Path] = {}  # the run of this process's holder, by home


def lasting_client() -> "Client":
    """Returns a client whose rooms outlive this process: SANDROOM_URL's, or else a holder's.

    The first call starts the holder, and blocks meanwhile.
    """
    if client := default_client():
        return client
    need_linux("A room in the background")
    from sandroom.sdk.transport.control import client_of

    home = Settings.from_environment().home
    with _starting:
        if home not in _holders or not control_files.read(_holders[home]):
            _holders[home] = _start_holder(home)
        return client_of(_holders[home])


def _start_holder(home: str) -> Path:
    """Returns the folder of the new holder's run."""
    watched, alive = os.pipe()
    locks.adopt(alive)  # it stays open until this process ends, which is how the holder knows
    with open(watched, "rb") as stdin:
        started = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            stdin=stdin,
            capture_output=True,
            cwd="/",
            env=os.environ | {"SANDROOM_HOME": home},
            start_new_session=True,
        )
    if not started.stdout:
        locks.close(alive)
        cause = started.stderr.decode(errors="replace").strip()
        raise SandroomError(
            f"The process that holds rooms in the background did not start: {cause}"
        )
    return Path(os.fsdecode(started.stdout))


def _hold() -> None:
    if os.fork():  # so that the starter has no child to reap
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        shared = control_socket()
    except SandroomError as error:
        sys.exit(str(error))
    os.write(1, os.fsencode(embedded().wiring.store.run.folder))
    with open(os.devnull, "wb") as null:  # the starter reads both streams to their end
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    sys.stdin.read()
    last_use = time.monotonic()
    while True:
        if embedded().run(shared.is_in_use()):
            last_use = time.monotonic()
        elif time.monotonic() - last_use > _LINGER or not embedded().run(shared.has_clients()):
            return
        time.sleep(_CHECK_SECONDS)


if __name__ == "__main__":
    _hold()
