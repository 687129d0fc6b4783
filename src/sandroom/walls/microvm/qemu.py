"""Starts, saves and restores QEMU."""

import asyncio
import os
import platform
import re
import shutil
import socket
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

from msgspec.structs import replace

from sandroom.api.errors import SnapshotError, WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools.kernel import find_kernel
from sandroom.images.tools.qemu import Installation, find_qemu
from sandroom.linux.ids import USER_ID
from sandroom.linux.programs import guest_file
from sandroom.linux.redirect import IpVersion
from sandroom.walls.container import plan
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import SHARE, TOOLS, Jail
from sandroom.walls.driver import Guarantees, LaunchConfig
from sandroom.walls.jail import steps
from sandroom.walls.jail.monitor import Program
from sandroom.walls.microvm import initramfs, machine, migration
from sandroom.walls.microvm.qmp import Qmp

NO_KVM = (
    "Use a machine with KVM and give this account /dev/kvm, or use the gvisor wall. "
    "For tests only, SANDROOM_ACCELERATOR=tcg emulates a VM, which is no security boundary."
)
_EMULATED = "This VM is emulated in software (TCG), which is slow and is no security boundary."
_STATE = "state"
_OVERHEAD = 320 << 20  # QEMU's own


class _Run:
    def __init__(
        self, program: Program, qmp: Qmp, redirects: tuple[IpVersion, ...], largest_save: int
    ) -> None:
        self._redirects = redirects
        self._largest_save = largest_save
        self.program = program
        self.qmp = qmp

    async def save(self, folder: Path) -> None:
        try:
            await migration.save(self.qmp, folder / _STATE, self._largest_save)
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
    """Implements `Monitor` with QEMU."""

    name = "the VM"
    boots_slowly = True

    def __init__(
        self,
        host: plan.Host,
        qemu: Installation,
        board: machine.Board,
        kernel: Path,
        modules: initramfs.Modules,
        kvm: Path | None,
    ) -> None:
        self.version: dict[str, str] = {}
        self.accelerator: machine.Accelerator = "kvm" if kvm else "tcg"
        self._host = host
        self._qemu = qemu
        self._board = board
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
        qemu = await find_qemu(settings)
        board = machine.MICROVM if "microvm" in qemu.machines else machine.Q35
        kernel = await find_kernel(settings, board.modules)
        modules = await asyncio.to_thread(initramfs.read_modules, kernel, board.modules)
        # The jail's user may be unable to read the host's file, and an upgrade may remove it.
        image = await asyncio.to_thread(shutil.copyfile, kernel.image, run_folder / "vmlinuz")
        image.chmod(0o644)
        self = cls(host, qemu, board, image, modules, kvm)
        self.version = {
            "QEMU": qemu.version,
            "kernel": kernel.folder.name,
            "accelerator": self.accelerator,
        }
        return self

    def guarantees(self, container: Guarantees) -> Guarantees:
        how = "KVM" if self._kvm else "software emulation: no security boundary"
        own = {
            "isolation": f"a QEMU {self._board.name} on {how}, inside a container",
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
        cores = machine.cores(config, self.accelerator)
        listed = steps.encoded(machine.boot_steps(self._host, config, self._modules, cores))
        files = {"init": guest_file("boot").read_bytes(), "steps": listed, **self._modules.files}
        (scratch / "initramfs").write_bytes(initramfs.build(files))
        (scratch / "initramfs").chmod(0o644)
        tools = {"boot": guest_file("boot"), "kernel": self._kernel, "scratch": scratch}
        memory = machine.ram(config) + _OVERHEAD
        return Jail(memory, 256, tools, kvm=self._kvm, cores=cores, layer=self._qemu.layer)

    async def start(
        self,
        jail: ContainerInstance,
        config: LaunchConfig,
        scratch: Path,
        saved: Path | None,
        channel: socket.socket,
    ) -> _Run:
        argv = machine.arguments(self._board, config, self.accelerator, self._tsc_khz, bool(saved))
        # With one id, QEMU is the jail's root, as the server of its files is.
        argv = [f"{TOOLS}/boot", "drop-capabilities", "exec", self._qemu.program, *argv]
        user = USER_ID if self._host.ids.has_range else 0
        outgoing, incoming = socket.socketpair()
        with ExitStack() as passed:
            passed.enter_context(incoming)
            served, asking = map(passed.enter_context, socket.socketpair())
            ours, control = socket.socketpair()
            fds: list[IO[Any] | socket.socket] = [
                passed.enter_context(open(os.devnull)),
                channel,
                asking,
                passed.enter_context(control),
                *([incoming] if saved else []),
            ]
            Program(jail, [f"{TOOLS}/boot", "serve-share", SHARE], (0, 0), [served.fileno()])
            numbers = [each.fileno() for each in fds]
            program = Program(jail, argv, (user, user), numbers, self._qemu.environment)
            run = _Run(program, Qmp(ours), self._modules.redirects, 2 * machine.ram(config))
        try:
            with outgoing:
                if saved:
                    await migration.restore(run.qmp, outgoing, saved / _STATE)
        except OSError:
            run.program.stream.signal(9)  # its end is reported, with what it said
        except BaseException:
            run.close()
            raise
        return run
