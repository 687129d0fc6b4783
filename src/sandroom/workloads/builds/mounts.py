"""A step's mounts: files that its command sees, and that its layer does not have.

They are copies, so they work on every wall, and the host never unpacks them. What they cover is
kept on the host meanwhile, in roomd's stream, and is put back afterwards.
"""

import posixpath
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from sandroom.api.errors import FileError, ImageError
from sandroom.api.images import AnyCopy
from sandroom.workloads.builds import copying
from sandroom.workloads.builds.build_container import BuildContainer


class _Mounted(NamedTuple):
    path: str
    start: int  # where what it covers begins in the file
    new_folders: list[str]  # those that were made to lead to it, innermost first


async def _mount(container: BuildContainer, mount: AnyCopy, covered: IO[bytes]) -> _Mounted:
    path = copying.target_path(container, mount)
    if path == "/":
        raise ImageError("Nothing can be mounted at /.", "Pick another target.")
    mounted = _Mounted(path, covered.tell(), [])
    for folder in map(str, PurePosixPath(path).parents):
        if await container.exists(folder):
            break
        mounted.new_folders.append(folder)
    if await container.exists(path):
        await copying.dump(container, path, posixpath.basename(path), False, covered)
        await container.call("remove", path, 1)
    await copying.copy_into(container, mount)
    return mounted


async def _unmount(container: BuildContainer, mounted: _Mounted, covered: IO[bytes]) -> None:
    if await container.exists(mounted.path):
        await container.call("remove", mounted.path, 1)
    if covered.tell() > mounted.start:
        covered.seek(mounted.start)
        folder = posixpath.dirname(mounted.path)
        await copying.fill(container, folder, copying.pieces_of(covered), None)
        covered.truncate(covered.seek(mounted.start))
    with suppress(FileError):  # the command has put something there
        for folder in mounted.new_folders:
            await container.call("remove", folder, 0)


@asynccontextmanager
async def mounting(container: BuildContainer, mounts: Sequence[AnyCopy]) -> AsyncIterator[None]:
    """After an error it puts nothing back, since the step's room is then thrown away."""
    parents_first = sorted(mounts, key=lambda mount: copying.target_path(container, mount))
    with tempfile.TemporaryFile(dir=container.job.layers.blob_store.scratch) as covered:
        done = [await _mount(container, mount, covered) for mount in parents_first]
        yield
        for mounted in reversed(done):
            await _unmount(container, mounted, covered)
