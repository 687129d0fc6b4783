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

_PROBE_CONFIG = LaunchConfig(memory=64 << 20, cpus=1, processes=8, disk=1 << 20)
_TIMEOUT = 8
_RETRY = 600


async def _try_boot(driver: JailDriver) -> str:
    """Boots a small VM. Returns why that failed, or an empty string."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            await (await driver.restore(_PROBE_CONFIG, None)).destroy()
    except (TimeoutError, WallUnavailableError) as error:
        return getattr(error, "message", f"It did not boot in {_TIMEOUT} s.")
    return ""


async def microvm_driver(
    settings: Settings, container: ContainerDriver, run_folder: Path
) -> JailDriver:
    qemu = await Qemu.prepare(settings, container.host, run_folder)
    driver = JailDriver(container, qemu, run_folder)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    result_file = settings.folder("tools") / f"kvm-{cache.digest(boot, qemu.version)}"
    if qemu.accelerator == "kvm":
        # A failure is tried again after a while, in case the machine was only busy.
        if not result_file.exists() or (
            result_file.read_text() and result_file.stat().st_mtime < time.time() - _RETRY
        ):
            cause = await _try_boot(driver)
            result_file.with_suffix(f".{run_folder.name}").write_text(cause)
            result_file.with_suffix(f".{run_folder.name}").replace(result_file)
        if cause := result_file.read_text():
            raise WallUnavailableError(f"KVM runs no guest here. {cause}", NO_KVM)
    return driver
