"""Gets a container's disk ready, and hands it to the launcher."""

import asyncio
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath

from sandroom.api.errors import StoreError
from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import run_as_owner
from sandroom.storage.disk import Disk
from sandroom.storage.disks import Disks
from sandroom.walls.container import plan
from sandroom.walls.container.sources import check_mount_points, mount_points, open_source
from sandroom.walls.driver import LaunchConfig


async def acquire_disk(disks: Disks, config: LaunchConfig) -> Disk:
    if config.disk_name:
        return await disks.open(config.disk_name)
    return await disks.create(config.tenant, config.disk, durable=config.durable)


async def make_safe_to_reuse(disk: Disk, host: plan.Host, config: LaunchConfig) -> None:
    """An earlier instance wrote the upper folders, so they are as hostile as a snapshot."""
    tops = [path.name for path in disk.files.iterdir()]
    # rm may run as the host's root, and follows a symlink in any part of a path but the last.
    # These folders are outside the room's view, but a jail's tar can have unpacked them.
    works = [name for name in tops if name.startswith("work")]
    if any(Path(disk.files, path).is_symlink() for path in (*tops, *(f"{w}/work" for w in works))):
        raise StoreError(f"The disk in {disk.folder} is damaged: it has a stray symlink.")
    # The room's root could have replaced roomd. The marks of `volatile` would refuse the mount.
    stale = [f"upper{path}" for path in (PRIVATE_FOLDER, "/dev", "/proc", "/sys")]
    stale += [f"{work}/work/incompat" for work in works]
    launcher = partial(guest_file, "launcher")
    done = await asyncio.to_thread(run_as_owner, "rm", ["-rf", *stale], launcher, disk.files)
    if done.returncode:
        raise StoreError(f"The disk in {disk.folder} cannot be reused: {done.stderr[:300]!r}.")
    uppers = {"/": "upper", "/usr": "upper-usr"}
    uppers |= {m.target: f"upper{i}" for i, m in enumerate(config.mounts) if m.copy_on_write}
    points = mount_points(host.root, config)
    for target, upper in uppers.items():
        inside = [p for p in map(PurePosixPath, points) if PurePosixPath(target) in p.parents]
        check_mount_points([Path(disk.files, upper)], [f"/{p.relative_to(target)}" for p in inside])


def open_disk(disk: Disk, opened: ExitStack) -> plan.Source:
    if not disk.image:
        return open_source(disk.files, opened)
    opened.callback(os.close, mount := disk.image.new_mount())
    return plan.Source(mount, None)
