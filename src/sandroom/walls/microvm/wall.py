"""Prepares the microVM wall. A machine may have /dev/kvm and run no guest, so one is tried."""

import asyncio
from pathlib import Path

from sandroom.images import cache
from sandroom.model.errors import WallUnavailableError
from sandroom.model.settings import Settings
from sandroom.walls.base import Blueprint
from sandroom.walls.container.wall import ContainerWall
from sandroom.walls.guest.wall import GuestWall
from sandroom.walls.microvm.qemu import NO_KVM, Qemu

_TRIAL = Blueprint(memory=64 << 20, cpus=1, processes=8, disk=1 << 20)
_PATIENCE = 10


async def microvm_wall(settings: Settings, container: ContainerWall, run_folder: Path) -> GuestWall:
    qemu = await Qemu.prepare(settings, container.host, run_folder)
    wall = GuestWall(container, qemu, run_folder)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    proof = settings.folder("tools") / f"kvm-works-{cache.digest(boot, qemu.version)}"
    if qemu.accelerator == "kvm" and not proof.exists():
        try:
            async with asyncio.timeout(_PATIENCE):
                await (await wall.restore(_TRIAL, None)).destroy()
        except (TimeoutError, WallUnavailableError) as error:
            cause = getattr(error, "message", f"It did not boot in {_PATIENCE} s.")
            raise WallUnavailableError(f"KVM runs no guest here. {cause}", NO_KVM) from None
        proof.touch()
    return wall
