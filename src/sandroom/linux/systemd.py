"""Gets a cgroup for a process in a login session, from systemd's user manager.

A login session's own cgroup belongs to root. The kernel lets an account move processes only within
a tree that it owns, so this process has to move to the new scope before its rooms can.
"""

import os
import subprocess
import time
from pathlib import Path

from sandroom.linux import cgroups

_TIMEOUT = 10
_SLICE = "app.slice"
_START_UNIT = (
    *("busctl", "--user", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"),
    *("org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"),
)
# When an account's last session is empty, systemd stops the user manager and kills its scopes.
# So that a job under nohup or tmux still outlives a logout, this shell stays in the session: until
# its input ends with our process, and then for as long as the scope has any of our children.
_KEEP_SESSION = 'exec 3<&0; (read -r _ <&3; while [ -d "$1" ]; do sleep 2; done) &'


def user_manager(own: Path, uid: int) -> Path | None:
    """The cgroup of the account's user manager, if a process in `own` should ask it for a scope.

    Only a process in the account's own login session should. One that left a service or another
    account's session would escape the limits and the lifetime that it was given there.
    """
    if not own.match(f"user-{uid}.slice/session-*.scope"):
        return None
    manager = own.parent / f"user@{uid}.service"
    controllers = manager / "cgroup.controllers"
    return manager if controllers.exists() and "memory" in controllers.read_text().split() else None


def is_our_scope(folder: str) -> bool:
    return any(path.match("sandroom-*.scope") for path in Path(folder).parents)


def enter_delegated_scope() -> bool:
    """Moves this process to a new scope that it may manage. False if there is none to be had."""
    own = cgroups.own_v2_folder()
    if not (manager := own and user_manager(own, os.geteuid())):
        return False
    scope = manager / _SLICE / f"sandroom-{os.getpid()}-{os.urandom(4).hex()}.scope"
    reading, writing = os.pipe()  # `writing` stays open for as long as this process lives
    try:
        _run(["/bin/sh", "-c", _KEEP_SESSION, "sandroom-session", str(scope)], stdin=reading)
        _start(scope)
    except (OSError, subprocess.SubprocessError):  # such as an account with no D-Bus
        os.close(writing)
        return False
    finally:
        os.close(reading)
    deadline = time.monotonic() + _TIMEOUT
    while cgroups.own_v2_folder() != scope:  # systemd answers first, and then starts the unit
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _start(scope: Path) -> None:
    properties = [
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),
        ("Slice", "s", _SLICE),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    words = [word for each in properties for word in each]
    _run([*_START_UNIT, scope.name, "fail", str(len(properties)), *words, "0"])


def _run(command: list[str], stdin: int = subprocess.DEVNULL) -> None:
    subprocess.run(
        command,
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Not DBUS_SESSION_BUS_ADDRESS, which may name a bus that the user manager is not on.
        env={
            "PATH": os.environ.get("PATH", os.defpath),
            "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}",
        },
        cwd="/",
        start_new_session=True,
        timeout=_TIMEOUT,
        check=True,
    )
