"""The gVisor wall: runsc, on its systrap platform, in a yard."""

import itertools
import json
import resource
import socket
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sandroom.images.guest import guest_file
from sandroom.images.monitors import find_runsc
from sandroom.model.errors import SnapshotError
from sandroom.model.settings import Settings
from sandroom.walls.base import Blueprint, Guarantees
from sandroom.walls.container import plan
from sandroom.walls.container.chamber import ContainerChamber
from sandroom.walls.container.wall import ContainerWall
from sandroom.walls.container.yard import SHARE, TOOLS, Yard
from sandroom.walls.guest import steps
from sandroom.walls.guest.monitor import Program
from sandroom.walls.guest.wall import GuestWall
from sandroom.walls.systrap import stop_sentry

_RUNSC = [f"{TOOLS}/runsc", "--root=/tmp/runsc", "--platform=systrap", "--network=none"]
_RUNSC += ["--ignore-cgroups", "--overlay2=none"]  # the yard has the cgroup, and boot the overlay
_OVERHEAD = 256 << 20  # for gVisor itself, and for a command that roomd has not caught yet
_TO_BOOT = ["SYS_ADMIN", "SYS_CHROOT", "MKNOD", "SETPCAP", "SETFCAP", *plan.ROOT_CAPABILITIES]
_numbers = itertools.count()


def config(host: plan.Host, room: Blueprint) -> dict[str, Any]:
    """The OCI bundle's. Pure."""
    limits = {resource.RLIMIT_NPROC: max(room.processes, 2)} if room.processes else {}
    words = [*steps.files(host, room, "", disk="", overlay=""), *steps.start(host, room, limits)]
    capabilities = [f"CAP_{name}" for name in _TO_BOOT]
    mounts = [
        {
            "destination": f"/mounts/{index}",
            "source": f"{SHARE}/mounts/{index}",
            "type": "bind",
            "options": ["rbind", "rw" if mount.writable else "ro"],
        }
        for index, mount in enumerate(room.mounts)
    ]
    return {
        "ociVersion": "1.0.0",
        "hostname": "sandroom",
        "root": {"path": SHARE, "readonly": True},
        "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, *mounts],
        "process": {
            "args": ["/boot", *map(str, words)],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "linux": {"namespaces": [{"type": n} for n in ("pid", "network", "ipc", "uts", "mount")]},
    }


class _Run:
    def __init__(self, yard: ContainerChamber, verb: list[str], channel: socket.socket) -> None:
        self._yard = yard
        self._name = f"room-{next(_numbers)}"
        argv = [*_RUNSC, *verb, f"--bundle={TOOLS}/scratch", self._name]
        self.program = Program(yard, argv, (0, 0), [channel.fileno()])

    async def save(self, folder: Path) -> None:
        image = f"--image-path={TOOLS}/scratch/{folder.name}"
        argv = [*_RUNSC, "checkpoint", "--leave-running", "--compression=none", image, self._name]
        saving = Program(self._yard, argv, (0, 0))
        await saving.stream.until()
        if saving.stream.exit_code:
            raise SnapshotError(
                f"gVisor could not save the room: {saving.printed.partition(chr(10))[0][:300]}",
                "Check the disk of SANDROOM_HOME, or save only the files.",
            )

    async def prepare_to_stop(self) -> None:
        await stop_sentry(self._yard.proc)

    def close(self) -> None:
        """Its processes end with the yard."""


class Gvisor:
    name = "gVisor"

    def __init__(self, host: plan.Host, runsc: Path, version: str) -> None:
        self.version = {"runsc": version}
        self._host = host
        self._runsc = runsc

    def guarantees(self, container: Guarantees) -> Guarantees:
        total = f"with disk, if both are limited: {container.mechanisms['memory']}"
        own = {
            "isolation": f"gVisor ({self.version['runsc']}, systrap), inside a container",
            "syscalls": "served by gVisor, which makes few of the host's",
            "processes": "RLIMIT_NPROC in gVisor",
            "memory": f"roomd kills the largest process; {total}",
        }
        return replace(container, mechanisms=container.mechanisms | own)

    def yard(self, blueprint: Blueprint, scratch: Path, saved: Path | None) -> Yard:
        (scratch / "config.json").write_text(json.dumps(config(self._host, blueprint)))
        (scratch / "config.json").chmod(0o644)
        tools = {"boot": guest_file("boot"), "runsc": self._runsc, "scratch": scratch}
        memory, disk = blueprint.memory, blueprint.disk
        return Yard(
            memory=memory + disk + _OVERHEAD if memory and disk else None,
            # Each of the room's processes takes one of the host's, with threads. gVisor has more.
            processes=blueprint.processes and 8 * blueprint.processes + 512,
            tools=tools | ({"saved": saved} if saved else {}),
            writable=frozenset({"scratch"}),
            makes_namespaces=True,
        )

    async def start(
        self,
        yard: ContainerChamber,
        blueprint: Blueprint,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> _Run:
        if not saved:
            return _Run(yard, ["run"], channel)
        inside = f"scratch/{saved.name}" if saved.parent == scratch else "saved"
        return _Run(yard, ["restore", f"--image-path={TOOLS}/{inside}"], channel)


async def gvisor_wall(settings: Settings, container: ContainerWall, run_folder: Path) -> GuestWall:
    return GuestWall(container, Gvisor(container.host, *await find_runsc(settings)), run_folder)
