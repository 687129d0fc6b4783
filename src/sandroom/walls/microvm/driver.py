"""Prepares the microVM wall. A machine may have /dev/kvm and run no guest, so one is tried."""

import asyncio
import time
from pathlib import Path

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.storage import cache
from sandroom.walls.container.driver import ContainerDriver
from sandroom.walls.driver import LaunchConfig
from sandroom.walls.jail.driver import JailDriver
from sandroom.walls.microvm.qemu import NO_KVM, Qemu

_TRIAL = LaunchConfig(memory=64 << 20, cpus=1, processes=8, disk=1 << 20)
_TIMEOUT = 8
_RETRY = 600


async def _trial(wall: JailDriver) -> str:
    """Why it failed, or nothing."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            await (await wall.restore(_TRIAL, None)).destroy()
    except (TimeoutError, WallUnavailableError) as error:
        return getattr(error, "message", f"It did not boot in {_TIMEOUT} s.")
    return ""


async def microvm_driver(
    settings: Settings, container: ContainerDriver, run_folder: Path
) -> JailDriver:
    qemu = await Qemu.prepare(settings, container.host, run_folder)
    wall = JailDriver(container, qemu, run_folder)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    verdict = settings.folder("tools") / f"kvm-{cache.digest(boot, qemu.version)}"
    if qemu.accelerator == "kvm":
        # A failure is tried again after a while, in case the machine was only busy.
        if not verdict.exists() or (
            verdict.read_text() and verdict.stat().st_mtime < time.time() - _RETRY
        ):
            cause = await _trial(wall)
            verdict.with_suffix(f".{run_folder.name}").write_text(cause)
            verdict.with_suffix(f".{run_folder.name}").replace(verdict)
        if cause := verdict.read_text():
            raise WallUnavailableError(f"KVM runs no guest here. {cause}", NO_KVM)
    return wall
