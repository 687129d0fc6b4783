"""Fills a stack's volumes before any service starts, from uploads and from images.

Their files are hostile to the host. So roomd's file calls do it, in a container that runs no other
program, and that has only the volumes in question.
"""

import errno
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import IO

from sandroom.api.errors import FileError
from sandroom.api.images import Contents
from sandroom.api.volumes import COPY_NAME
from sandroom.rooms.users import DEFAULT_USER
from sandroom.walls.options import RuntimeOptions, VolumeMount, staged_volume
from sandroom.workloads.builds import copying
from sandroom.workloads.builds.build_container import BuildContainer, Job, build_container
from sandroom.workloads.compose.options import Placement

_OWNER = str(DEFAULT_USER.ids[0])  # of a copy, as in a live mount of the same folder


@asynccontextmanager
async def _container(
    job: Job, contents: Contents, disks: Mapping[str, str]
) -> AsyncIterator[tuple[BuildContainer, dict[str, str]]]:
    """`disks` has the disk of each folder. Yields a container, and where it has each folder."""
    volumes = tuple(VolumeMount(disk=disk, folder=folder) for folder, disk in disks.items())
    options = RuntimeOptions(volumes=volumes)
    async with build_container(job, contents, options=options) as container:
        yield container, {folder: staged_volume(index) for index, folder in enumerate(disks)}


async def unpack_copies(
    job: Job, disk: str, archives: Mapping[str, IO[bytes] | None], binds: Sequence[Placement]
) -> None:
    """Unpacks each archive into its folder, and makes the binds' sources that are missing."""
    async with _container(job, Contents(), dict.fromkeys(archives, disk)) as (container, paths):
        for folder, file in archives.items():
            if file:
                await copying.fill(container, paths[folder], copying.from_tar(file, None), _OWNER)
        for path in dict.fromkeys(f"{paths[bind.folder]}/{bind.path}" for bind in binds):
            if not await container.exists(path):
                await container.make_folder(path, DEFAULT_USER)


async def _remove_if_empty(container: BuildContainer, folder: str) -> bool:
    try:
        await container.call("remove", folder, 0)
    except FileError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
        return error.errno == errno.ENOENT
    return True


async def _seed(container: BuildContainer, folder: str, source: str | None) -> None:
    """As in Docker, an empty volume takes the image's folder, with its owner and mode."""
    volume, draft = posixpath.join(folder, COPY_NAME), posixpath.join(folder, "draft")
    has_source = source and await container.exists(f"{source}/.")
    if not (source and has_source and await _remove_if_empty(container, volume)):
        await container.call("mkdir", volume)
        return
    # A kept volume that a crash left half filled would pass for the user's data.
    if await container.exists(draft):
        await container.call("remove", draft, 1)
    await copying.copy_folder(container, source, draft)
    await container.call("move", draft, volume)


async def seed_volumes(
    job: Job, contents: Contents, placements: Sequence[Placement], disks: Mapping[bool, str]
) -> None:
    """Makes the volumes of one service, whose image has `contents`."""
    wanted = {placement.folder: disks[placement.is_kept] for placement in placements}
    async with _container(job, contents, wanted) as (container, paths):
        for mount, folder, _, _ in placements:
            await _seed(container, paths[folder], None if mount.nocopy else mount.target)
