"""Starts, saves and restores QEMU."""

import asyncio
import os
import platform
import re
import socket
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

from msgspec.structs import replace

from sandroom.api.errors import SnapshotError, WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools.monitors import find_kernel, find_qemu
from sandroom.linux.ids import USER_ID
from sandroom.linux.programs import guest_file
from sandroom.linux.redirect import IpVersion
from sandroom.walls.container import plan
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import SHARE, TOOLS, Jail
from sandroom.walls.driver import Guarantees, LaunchConfig
from sandroom.walls.jail.monitor import Program
from sandroom.walls.microvm import initramfs, machine
from sandroom.walls.microvm.qmp import Qmp

NO_KVM = (
    "Use a machine with KVM and give this account /dev/kvm, or use the gvisor wall. "
    "For tests only, SANDROOM_ACCELERATOR=tcg emulates a VM, which is no security boundary."
)
_EMULATED = "This VM is emulated in software (TCG), which is slow and is no security boundary."
_STATE = "state"
_OVERHEAD = 320 << 20  # QEMU's own
_POLL = 0.004


class _Run:
    def __init__(self, program: Program, qmp: Qmp, redirects: tuple[IpVersion, ...]) -> None:
        self._redirects = redirects
        self.program = program
        self.qmp = qmp

    async def save(self, folder: Path) -> None:
        try:
            with (folder / _STATE).open("xb") as file:
                await self.qmp.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
                await self.qmp.call("stop")
                await self.qmp.call("getfd", {"fdname": _STATE}, file.fileno())
                await self.qmp.call("migrate", {"uri": f"fd:{_STATE}"})
                while (status := await self.qmp.status("query-migrate")) in ("setup", "active"):
                    await asyncio.sleep(_POLL)
                while await self.qmp.status("query-status") == "finish-migrate":
                    await asyncio.sleep(_POLL)
                await self.qmp.call("cont")
            if status != "completed":
                raise OSError("it failed")
        except OSError as error:
            raise SnapshotError(
                f"QEMU could not save the room: {error}.",
                "Check the disk of SANDROOM_HOME, or save only the files.",
            ) from None

    async def redirect_tcp(self, version: IpVersion) -> None:
        """A VM that can redirect has done so since it booted."""
        if version not in self._redirects:
            raise OSError("the VM's kernel lacks nftables with NAT")

    async def change_mounts(self, steps: Sequence[object]) -> None:
        raise OSError("nothing privileged runs in a VM after its boot")

    async def prepare_to_stop(self) -> None:
        """Does nothing, since QEMU can be stopped at any moment."""

    def close(self) -> None:
        self.qmp.close()


def _kvm_device(host: plan.Host, run_folder: Path) -> Path:
    """Returns the KVM node. Root's rooms are in no group, so they get a private one."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise WallUnavailableError("This account cannot use /dev/kvm, or there is none.", NO_KVM)
    if os.geteuid():
        return Path("/dev/kvm")
    if os.statvfs(run_folder).f_flag & os.ST_NODEV:
        raise WallUnavailableError(
            "As root, KVM needs a device node in SANDROOM_HOME, which is mounted nodev.",
            "Move SANDROOM_HOME, or run as an ordinary user who may use /dev/kvm.",
        )
    (node := run_folder / "kvm").unlink(missing_ok=True)
    os.mknod(node, stat.S_IFCHR | 0o600, os.stat("/dev/kvm").st_rdev)
    os.chown(node, *host.ids.on_host(USER_ID))
    return node


class Qemu:
    """Implements `Monitor` with QEMU's microvm machine."""

    name = "the VM"

    def __init__(
        self,
        host: plan.Host,
        qemu: Path,
        kernel: Path,
        modules: initramfs.Modules,
        kvm: Path | None,
    ) -> None:
        self.version: dict[str, str] = {}
        self.accelerator: machine.Accelerator = "kvm" if kvm else "tcg"
        self._host = host
        self._qemu = qemu
        self._kernel = kernel
        self._modules = modules
        self._kvm = kvm
        speed = re.search(r"cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
        self._tsc_khz = round(float(speed[1] if speed else 2000) * 1000)

    @classmethod
    async def prepare(cls, settings: Settings, host: plan.Host, run_folder: Path) -> Self:
        if platform.machine() != "x86_64":
            raise WallUnavailableError("The microvm wall needs x86-64.", "Use the gvisor wall.")
        kvm = None if settings.accelerator == "tcg" else _kvm_device(host, run_folder)
        qemu, version = await find_qemu(settings)
        kernel, folder = await find_kernel(settings)
        self = cls(host, qemu, kernel, await asyncio.to_thread(initramfs.read_modules, folder), kvm)
        self.version = {"QEMU": version, "kernel": folder.name, "accelerator": self.accelerator}
        return self

    def guarantees(self, container: Guarantees) -> Guarantees:
        how = "KVM" if self._kvm else "software emulation: no security boundary"
        own = {
            "isolation": f"a QEMU microvm on {how}, inside a container",
            "syscalls": f"served by the VM's kernel, {self.version['kernel']}",
            "processes": "a cgroup in the VM",
            "memory": "roomd kills the largest process; in total, the VM's size",
        }
        return replace(
            container,
            mechanisms=container.mechanisms | own,
            warnings=() if self._kvm else (_EMULATED,),
        )

    def jail(self, config: LaunchConfig, scratch: Path, saved: Path | None) -> Jail:
        files = {"init": guest_file("boot").read_bytes(), **self._modules.files}
        cores = machine.cores(config, self.accelerator)
        steps = machine.boot_steps(self._host, config, self._modules, cores)
        (scratch / "initramfs").write_bytes(initramfs.build(files, steps))
        (scratch / "initramfs").chmod(0o644)
        tools = {"boot": guest_file("boot"), "kernel": self._kernel, "scratch": scratch}
        if not self._qemu.is_relative_to("/usr"):
            tools["qemu"] = self._qemu.parent.parent
        return Jail(machine.ram(config) + _OVERHEAD, 256, tools, kvm=self._kvm, cores=cores)

    async def start(
        self,
        jail: ContainerInstance,
        config: LaunchConfig,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> _Run:
        is_system = self._qemu.is_relative_to("/usr")
        qemu = (
            str(self._qemu)
            if is_system
            else f"{TOOLS}/qemu/{self._qemu.parent.name}/{self._qemu.name}"
        )
        argv = machine.command_line(qemu, config, self.accelerator, self._tsc_khz, bool(saved))
        # With one id, QEMU is the jail's root, as the server of its files is.
        argv = [f"{TOOLS}/boot", "drop-capabilities", "exec", *argv]
        user = USER_ID if self._host.ids.has_range else 0
        with ExitStack() as passed:
            state = [passed.enter_context((saved / _STATE).open("rb"))] if saved else []
            served, asking = map(passed.enter_context, socket.socketpair())
            ours, control = socket.socketpair()
            fds: list[IO[Any] | socket.socket] = [
                passed.enter_context(open(os.devnull)),
                channel,
                asking,
                passed.enter_context(control),
                *state,
            ]
            Program(jail, [f"{TOOLS}/boot", "serve-share", SHARE], (0, 0), [served.fileno()])
            program = Program(jail, argv, (user, user), [each.fileno() for each in fds])
            run = _Run(program, Qmp(ours), self._modules.redirects)
        try:
            while saved and await run.qmp.status("query-status") == "inmigrate":
                await asyncio.sleep(_POLL)
            if saved:
                await run.qmp.call("cont")
        except OSError:
            run.program.stream.signal(9)  # its end is reported, with what it said
        except BaseException:
            run.close()
            raise
        return run
