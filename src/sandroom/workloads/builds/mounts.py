"""A step's mounts: files that its command sees, and that its layer does not have.

They are copies, so they work on every wall, and the host never unpacks them. What they cover is
kept on the host meanwhile, in roomd's stream, and is put back afterwards. Between steps, a cache's
contents are an image of their own.
"""

import posixpath
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from sandroom.api.errors import FileError, ImageError
from sandroom.api.images import AnyMount, Cache, Contents, CopyTarget, Run, Step
from sandroom.rooms.features.archives import Folders
from sandroom.workloads.builds import copying
from sandroom.workloads.builds.build_container import BuildContainer, build_container

Caches = dict[str, Contents]  # by id
_CACHE_FOLDER = "/cache"  # in a cache's image


def cache_ids(*steps: Step) -> list[str]:
    mounts = (mount for step in steps if isinstance(step, Run) for mount in step.mounts or ())
    return sorted({mount.id for mount in mounts if isinstance(mount, Cache)})


class _Mounted(NamedTuple):
    path: str
    start: int  # where what it covers begins in the file
    new_folders: list[str]  # those that were made to lead to it, innermost first


async def _clear(container: BuildContainer, path: str, covered: IO[bytes]) -> _Mounted:
    if path == "/":
        raise ImageError("Nothing can be mounted at /.", "Pick another target.")
    mounted = _Mounted(path, covered.tell(), [])
    for folder in map(str, PurePosixPath(path).parents):
        if await container.exists(folder):
            break
        mounted.new_folders.append(folder)
    if await container.exists(path):
        await copying.dump(container, path, posixpath.basename(path), False, covered)
        await container.call("unlock", path)
        await container.call("remove", path, 1)
    return mounted


async def _load_cache(container: BuildContainer, mount: Cache, saved: Contents | None) -> None:
    mode = stat.S_IFDIR | (0o755 if mount.mode is None else mount.mode)
    folder, name = posixpath.split(path := copying.target_path(container, mount))
    entry = f"{mode} 0 {int(time.time())} 0 0\0{name}\0\0".encode(errors="surrogateescape")
    await copying.fill(container, folder, iter([entry]), mount.owner)
    if saved:
        async with build_container(container.job, saved) as source:
            await copying.copy_between(source, [_CACHE_FOLDER], container, CopyTarget(target=path))


async def _save_cache(container: BuildContainer, path: str) -> Contents:
    async with build_container(container.job, Contents(base=())) as holder:
        await holder.make_folder(_CACHE_FOLDER, holder.administrator)
        if await container.exists(f"{path}/."):  # unlike a real mount, it can be removed
            await copying.copy_between(container, [path], holder, CopyTarget(target=_CACHE_FOLDER))
        return await holder.result()


async def _unmount(container: BuildContainer, mounted: _Mounted, covered: IO[bytes]) -> None:
    if await container.exists(mounted.path):
        await container.call("remove", mounted.path, 1)
    if covered.tell() > mounted.start:
        covered.seek(mounted.start)
        folder = posixpath.dirname(mounted.path)
        await copying.fill(
            container, folder, copying.pieces_of(covered), None, folders=Folders.EXACT
        )
        covered.truncate(covered.seek(mounted.start))
    with suppress(FileError):  # the command has put something there
        for folder in mounted.new_folders:
            await container.call("remove", folder, 0)


@asynccontextmanager
async def mounting(
    container: BuildContainer, mounts: Sequence[AnyMount], caches: Caches
) -> AsyncIterator[None]:
    """Puts what the block leaves in a cache into `caches`.

    After an error it puts nothing back, since the step's room is then thrown away.
    """
    by_path = {copying.target_path(container, mount): mount for mount in mounts}
    loaded: dict[str, str] = {}  # each cache's path, by its id
    done = []
    with tempfile.TemporaryFile(dir=container.job.layers.blob_store.scratch) as covered:
        for path, mount in sorted(by_path.items()):  # parents first
            done.append(await _clear(container, path, covered))
            if not isinstance(mount, Cache):
                await copying.copy_into(container, mount)
            elif mount.id in loaded:  # both targets must show the same files
                await container.make_folder(posixpath.dirname(path), container.administrator)
                await container.call("link", path, loaded[mount.id], 0)
            else:
                await _load_cache(container, mount, caches.get(mount.id))
                loaded[mount.id] = path
        yield
        ids = {path: name for name, path in loaded.items()}
        for mounted in reversed(done):
            if await container.exists(mounted.path):
                await container.call("unlock", mounted.path)
            if mounted.path in ids:
                caches[ids[mounted.path]] = await _save_cache(container, mounted.path)
            await _unmount(container, mounted, covered)
