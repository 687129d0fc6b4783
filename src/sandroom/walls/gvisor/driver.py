"""The gVisor wall: runsc, on its systrap platform, in a jail."""

import asyncio
import itertools
import json
import os
import re
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sandroom.api.errors import SnapshotError
from sandroom.api.settings import Settings
from sandroom.images.tools.runsc import find_runsc
from sandroom.linux import redirect, veth
from sandroom.linux.programs import guest_file
from sandroom.walls.container import machine, plan, supervisor
from sandroom.walls.container.driver import ContainerDriver
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import SHARE, TOOLS, Jail
from sandroom.walls.driver import Guarantees, LaunchConfig
from sandroom.walls.gvisor.systrap import stop_sentry
from sandroom.walls.jail import steps
from sandroom.walls.jail.driver import JailDriver
from sandroom.walls.jail.monitor import Program

_RUNSC = [f"{TOOLS}/runsc", "--root=/tmp/runsc", "--platform=systrap"]
_RUNSC += ["--net-raw"]  # iptables is set through a raw socket
_RUNSC += ["--ignore-cgroups", "--overlay2=none"]  # the jail has the cgroup; we mount the overlay
_SIDECARS = "gvisor-bin"  # a newer runsc runs its kernel from this folder, beside its own file
_OVERHEAD = 256 << 20  # for gVisor itself, and for a command that roomd has not caught yet
_POLL = 0.02
_STEPS_TIMEOUT = 60
_HAS_ROUTE = "route"  # a file beside a saved room that has a default route
_TO_BOOT = ["SYS_ADMIN", "MKNOD", *plan.ROOT_CAPABILITIES]
_TO_BOOT.remove("NET_RAW")  # in gVisor, a raw socket can replace the rules of iptables
_TO_BOOT += ["SYS_PTRACE"]  # for roomd alone, which pauses the room with it
# The sentry moves its stdio to descriptor 256 and up. Linux makes a process with threads wait about
# 10 ms to grow its table of descriptors, so the sentry inherits one that is large enough already.
# The file is one that its root holds anyway.
_GROW_FD_TABLE = ["open-to-read", 511, f"{SHARE}/boot"]
_DELETED = re.compile(r'dentry\("(.{1,200}?)"\)\.beforeSave: deleted')
_numbers = itertools.count()


def _bind(name: str, source: str, is_writable: bool) -> dict[str, Any]:
    options = ["rbind", "rw" if is_writable else "ro"]
    return {"destination": name, "source": f"{SHARE}{source}", "type": "bind", "options": options}


def _mounts(config: LaunchConfig) -> list[dict[str, Any]]:
    """Lists what may change. gVisor caches its root, and asks the host about these at each use.

    A room's own files are among them, or gVisor would miss a change made through a hard link.
    """
    mounts = [_bind("/files", "/lower", True)] if config.on_disk else []
    for index, mount in enumerate(config.mounts):
        has_overlay = config.on_disk and mount.copy_on_write
        mounts.append(_bind(f"/mounts/{index}", f"/mounts/{index}", mount.writable or has_overlay))
        if has_overlay:
            mounts.append(_bind(f"/changes/{index}", f"/changes/{index}", False))
    for index, volume in enumerate(config.volumes):
        mounts.append(_bind(f"/volumes/{index}", f"/volumes/{index}", not volume.read_only))
    return mounts


def _cores(host: plan.Host, config: LaunchConfig) -> tuple[int, ...]:
    return tuple(range(len(host.cores_of(config))))


def _machine(host: plan.Host, config: LaunchConfig) -> steps.Steps:
    """gVisor's sysinfo tells the host's memory, so the JVM needs cgroups. They enforce nothing."""
    cores = _cores(host, config)
    args = [*steps.machine_files(config, "", cores), "show-cores", len(cores)]
    args += ["bind", "/machine/cpuinfo", "/new/proc/cpuinfo"]
    settings = {
        "cpu": ("cpu.cfs_quota_us", machine.cpu_quota(config, cores)),
        "memory": ("memory.limit_in_bytes", config.memory),
    }
    for name in ("cpu", "cpuacct", "cpuset", "memory"):
        folder = f"/new/sys/fs/cgroup/{name}"
        args += ["mkdir", f"/disk/limits/cgroup/{name}", 755, 0, "mount", "cgroup", folder, name]
        file, value = settings.get(name, ("", None))
        args += [*(["write", f"{folder}/{file}", value] if value else []), "read-only", folder]
    return args


def _boot_steps(host: plan.Host, config: LaunchConfig) -> steps.Steps:
    limits = {resource.RLIMIT_NPROC: max(config.processes, 2)} if config.processes else {}
    args = steps.files(host, config, "", root="/files", tmpfs="", overlay="")
    args += _machine(host, config)
    if host.ids.has_range:
        args += [*steps.outer_root("/disk"), "mkdir", "/disk/old", 755, 0]
        args += ["pivot-root", "/disk", "/disk/old", "mount", "tmpfs", "/old", "size=4096"]
        args.append("refuse-user-namespaces")
    duties = supervisor.Duties()  # gVisor has no seccomp listeners
    return args + steps.start(host, config, limits, _cores(host, config), duties, in_gvisor=True)


def oci_config(config: LaunchConfig) -> dict[str, Any]:
    """Builds the config.json of the OCI bundle. Does no I/O.

    A newer runsc restores a room only with the arguments that it was saved with. The boot steps
    can differ, as with the host's number of cores, so they are in a file.
    """
    capabilities = [f"CAP_{name}" for name in _TO_BOOT]
    namespaces = [{"type": name} for name in ("pid", "ipc", "uts", "mount")]
    namespaces.append({"type": "network", "path": "/proc/self/ns/net"})  # see `_Run`
    return {
        "ociVersion": "1.0.0",
        "hostname": config.hostname,
        "root": {"path": SHARE, "readonly": True},
        "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, *_mounts(config)],
        "process": {
            "args": ["/boot"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "linux": {"namespaces": namespaces},
    }


def _deleted_file_error(path: str) -> SnapshotError:
    if ".sandroom-partial-" in path:  # guest/roomd/write.c stages a write in a deleted file
        return SnapshotError(
            "gVisor cannot save a room on disk while a file is being sent to it.",
            "Let the transfer finish, or save only the files.",
        )
    return SnapshotError(
        f"gVisor cannot save the room while it uses {path!r}, which was deleted.",
        "Close that file or keep it in /dev/shm, or save only the files.",
    )


def _largest_save(config: LaunchConfig) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 2 * ((steps.memory_with_files(config) or machine) + _OVERHEAD)


def _network_in_jail(private: redirect.Private, has_route: bool) -> list[object]:
    """Lists the steps that let `runsc --network=sandbox` copy the jail's addresses and routes.

    runsc refuses that in the host's own network namespace, which it detects by a file that newer
    kernels have in all of them. So that folder is covered. The kernel lets runsc mount a /proc only
    while there is one that has no cover.

    runsc takes the addresses away from the jail's interfaces, so each run sets them again.
    """
    uncovered = ["mkdir", "/tmp/proc", 555, 0, "mount", "proc", "/tmp/proc", ""]
    cover = ["mount", "tmpfs", "/proc/sys/net/core", "size=4k,mode=555"]
    addresses = veth.address_steps(private) if private else []
    route = redirect.netstack_route_steps(private, veth.FIRST_INDEX) if has_route else []
    return [*uncovered, *cover, *addresses, *route]


class _Run:
    def __init__(
        self,
        jail: ContainerInstance,
        config: LaunchConfig,
        verb: list[str],
        channel: socket.socket,
        has_route: bool = False,
    ) -> None:
        """`has_route` is for a room that was saved with a default route.

        gVisor saves no routes, and cannot restore a socket without its own. But it can copy the
        jail's. It does the same with the jail's interfaces on private networks.
        """
        self._has_route = has_route
        self._jail = jail
        self._config = config
        self._name = f"room-{next(_numbers)}"
        argv: list[object] = [f"{TOOLS}/boot", *_GROW_FD_TABLE]
        network = ["--network=none"]
        if has_route or jail.addresses:
            argv += _network_in_jail(jail.addresses, has_route)
            network = ["--network=sandbox"]
        if jail.addresses:  # a save resets the connections to peers, where it would otherwise fail
            network.append("--net-disconnect-ok")
        argv += ["filter-runsc", "exec", *_RUNSC, *network, *verb]
        argv += [f"--bundle={TOOLS}/scratch", self._name]
        self.program = Program(jail, argv, (0, 0), [channel.fileno()])

    def _end_room(self, cause: str) -> None:
        self._jail.container.kill()
        self._jail.connection.lose(cause)

    async def _until_done(self, program: Program, folder: Path) -> None:
        """Waits for a program, and ends the room if the folder outgrows any honest save."""
        while not program.stream.ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL):
                    await program.stream.until()
            if sum(f.lstat().st_size for f in folder.iterdir()) > _largest_save(self._config):
                self._end_room("gVisor saved more than its memory can hold")
        await program.stream.until()

    async def _wait_for_writers(self, folder: Path) -> None:
        """The room's kernel writes the saved files itself, outside any quota. It must let go."""
        argv = [f"{TOOLS}/boot"]
        for name in os.listdir(folder):
            argv += ["no-writers", f"{TOOLS}/scratch/{folder.name}/{name}"]
        if self._has_route:  # not by the host, since gVisor can swap the folder for a symlink
            argv += ["create", f"{TOOLS}/scratch/{folder.name}/{_HAS_ROUTE}", ""]
        checking = Program(self._jail, argv, (0, 0))
        await self._until_done(checking, folder)
        if checking.stream.exit_code:
            self._end_room("gVisor kept its saved memory open")
        if self._jail.connection.failure:
            raise self._jail.connection.failure

    async def save(self, folder: Path) -> None:
        image = f"--image-path={TOOLS}/scratch/{folder.name}"
        argv = [*_RUNSC, "checkpoint", "--leave-running", "--compression=none", image, self._name]
        saving = Program(self._jail, argv, (0, 0))
        await self._until_done(saving, folder)
        await self._wait_for_writers(folder)
        if saving.stream.exit_code and (deleted := _DELETED.search(saving.beginning)):
            raise _deleted_file_error(deleted[1])
        if saving.stream.exit_code:
            raise SnapshotError(
                f"gVisor could not save the room: {saving.beginning.partition(chr(10))[0][:300]}",
                "Check the disk of SANDROOM_HOME, or save only the files.",
            )

    async def redirect_tcp(self, version: redirect.IpVersion) -> None:
        """Runs guest/boot once more, so that no process of the room ever has the capabilities."""
        if version == 6:
            raise OSError("on gVisor, only IPv4 is redirected")
        self._has_route = True
        await self._run_steps(redirect.netstack_steps(self._jail.addresses), "NET_ADMIN", "NET_RAW")

    async def change_mounts(self, steps: Sequence[object]) -> None:
        await self._run_steps(["enter-root", "/new", "find-fds", "/proc/self/fd", *steps])

    async def _run_steps(self, steps: Sequence[object], *capabilities: str) -> None:
        """Runs guest/boot with the capabilities that it had at the start, and these.

        It comes as a descriptor, so that the root above the room need not hold it.
        """
        boot, added = f"{TOOLS}/boot", [f"--cap=CAP_{name}" for name in capabilities]
        runsc = [*_RUNSC, "exec", "--exec-fd=3", *added, self._name, "boot", *steps]
        setting = Program(self._jail, [boot, "open-to-read", 3, boot, "exec", *runsc], (0, 0))
        async with asyncio.timeout(_STEPS_TIMEOUT):
            await setting.stream.until()
        if setting.stream.exit_code:
            raise OSError(setting.printed[-300:])

    async def prepare_to_stop(self) -> None:
        await stop_sentry(self._jail.proc)

    def close(self) -> None:
        """Does nothing, since runsc's processes end with the jail."""


class Gvisor:
    """Implements `Monitor` with runsc."""

    name = "gVisor"
    boots_slowly = False

    def __init__(self, host: plan.Host, runsc: Path, version: str) -> None:
        self.version = {"runsc": version}
        self._host = host
        self._runsc = runsc

    def guarantees(self, container: Guarantees) -> Guarantees:
        total = (
            f"in total, with files in memory if those are limited: {container.mechanisms['memory']}"
        )
        own = {
            "isolation": f"gVisor ({self.version['runsc']}, systrap), inside a container",
            "syscalls": "served by gVisor, which makes few of the host's",
            "processes": "RLIMIT_NPROC in gVisor",
            "memory": f"roomd kills the largest process; {total}",
        }
        return replace(container, mechanisms=container.mechanisms | own)

    def jail(self, config: LaunchConfig, scratch: Path, saved: Path | None) -> Jail:
        (scratch / "config.json").write_text(json.dumps(oci_config(config)))
        (scratch / "steps").write_bytes(steps.encoded(_boot_steps(self._host, config)))
        for name in ("config.json", "steps"):
            (scratch / name).chmod(0o644)
        tools = {"boot": guest_file("boot"), "steps": scratch / "steps", "scratch": scratch}
        tools["runsc"] = self._runsc
        if (sidecars := self._runsc.with_name(_SIDECARS)).is_dir():
            tools[_SIDECARS] = sidecars
        memory = steps.memory_with_files(config)
        return Jail(
            memory=memory and memory + _OVERHEAD,
            # Each of the room's processes takes one of the host's, with threads. gVisor has more.
            processes=config.processes and 8 * config.processes + 512,
            tools=tools | ({"saved": saved} if saved else {}),
            writable=frozenset({"scratch"}),
            cores=_cores(self._host, config),
            makes_namespaces=True,
        )

    async def start(
        self,
        jail: ContainerInstance,
        config: LaunchConfig,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> _Run:
        if not saved:
            return _Run(jail, config, ["run"], channel)
        inside = f"scratch/{saved.name}" if saved.parent == scratch else "saved"
        verb = ["restore", f"--image-path={TOOLS}/{inside}"]
        return _Run(jail, config, verb, channel, os.path.lexists(saved / _HAS_ROUTE))


async def gvisor_driver(
    settings: Settings, container: ContainerDriver, run_folder: Path
) -> JailDriver:
    return JailDriver(container, Gvisor(container.host, *await find_runsc(settings)), run_folder)
