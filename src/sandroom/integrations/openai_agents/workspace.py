"""A session's workspace as a tar archive. The room's own tar packs it and unpacks it."""

import asyncio
import errno
import io
import re
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, SandroomError, file_error
from sandroom.api.results import Result
from sandroom.api.specs import Mount
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.process import AsyncProcess

_CHUNK = 1 << 20
_MOST_STDERR = 4096
_LARGEST_IMAGE_PART = 4 << 30  # of a workspace, which is outside limits.disk
# What GNU tar says while a server writes in the workspace. Its real failures have exit code 2.
_HARMLESS = re.compile(r"file changed as we read it|File removed before we read it")


def administrator(room: AsyncRoom) -> str | None:
    return "root" if room.enforced.root_user else None


@asynccontextmanager
async def _running(
    room: AsyncRoom, command: Sequence[str], **options: Any
) -> AsyncIterator[AsyncProcess]:
    process = await room.spawn(command, cwd="/", env={"LC_ALL": "C"}, **options)
    try:
        yield process
    except BaseException:
        with suppress(SandroomError):
            await process.kill()
        raise


async def copy_output(
    room: AsyncRoom, command: Sequence[str], sink: IO[bytes], limit: float, user: str | None = None
) -> Result:
    """Streams a command's stdout to `sink`. It may pass limits.output, but not `limit`."""
    stderr = b""
    async with _running(room, command, user=user, backpressure=True) as process:
        async for stream, data in process.output():
            if stream == "stderr":
                stderr = (stderr + data)[:_MOST_STDERR]
            elif (limit := limit - len(data)) < 0:
                raise file_error(errno.EFBIG, command[0], "Its output is larger than the room")
            else:
                sink.write(data)
        return replace(await process.wait(), stdout_bytes=b"", stderr_bytes=stderr)


def check_archive(archive: IO[bytes], mounts: Collection[Path]) -> None:
    """Refuses an archive that is damaged, or would write outside the workspace or in a mount.

    The framework's own check also refuses hard links and absolute symlinks, so one virtual
    environment would make a snapshot useless. Neither leads out of a room.
    """
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            members = tar.getmembers()
    except tarfile.TarError as error:
        raise InvalidRequestError(f"The workspace's archive is damaged: {error}.") from None
    not_folders = {PurePosixPath(member.name) for member in members if not member.isdir()}
    for member in members:
        names = [member.name, member.linkname] if member.islnk() else [member.name]
        for path in map(PurePosixPath, names):
            leads_out = path.is_absolute() or ".." in path.parts
            leads_out = leads_out or not not_folders.isdisjoint(path.parents)
            is_mounted = any(
                path.is_relative_to(mount) or (not member.isdir() and mount.is_relative_to(path))
                for mount in mounts
            )
            if leads_out or is_mounted or (not path.parts and not member.isdir()):
                raise InvalidRequestError(
                    f"The archive's entry {member.name!r:.200} is outside the workspace's files."
                )


class Workspace:
    """The folder `root` of a room.

    `host_paths` are the mounts in it that show the host's own files, which are neither saved nor
    replaced. A copy-on-write mount is saved, since its changes exist nowhere else.
    """

    def __init__(self, room: AsyncRoom, root: Path, mounts: Sequence[Mount]) -> None:
        self._room = room
        self._root = root
        self._mount_points: set[Path] = set()
        self.host_paths: set[Path] = set()
        for mount in mounts:
            target = root if root.is_relative_to(mount.target) else Path(mount.target)
            if target.is_relative_to(root):
                self._mount_points.add(target.relative_to(root))
                if not mount.copy_on_write:
                    self.host_paths.add(target.relative_to(root))

    async def pack(self, left_out: set[Path]) -> io.IOBase:
        left_out = left_out | self.host_paths
        if Path() in left_out:
            return io.BytesIO(bytes(tarfile.RECORDSIZE))
        literal = (re.sub(r"[][*?\\]", r"\\\g<0>", path.as_posix()) for path in sorted(left_out))
        excludes = [f"--exclude=./{pattern}" for pattern in literal]
        command = ["tar", "-c", "-f", "-", "-C", str(self._root), *excludes, "."]
        disk = self._room.enforced.disk  # a sparse file could fill the host's disk
        limit = disk + _LARGEST_IMAGE_PART if disk else float("inf")
        with ExitStack() as on_failure:
            archive = on_failure.enter_context(tempfile.TemporaryFile())
            result = await copy_output(
                self._room, command, archive, limit, administrator(self._room)
            )
            is_harmless = result.exit_code == 1 and _HARMLESS.search(result.stderr)
            if not (result.ok or is_harmless):
                raise self._failure(result)
            archive.seek(0)
            on_failure.pop_all()
        return archive

    async def unpack(self, data: Any, user: str | None, *, clear: bool) -> None:
        """With `clear`, it removes the present files, but only once the archive is found sound."""
        if Path() in self.host_paths:
            return
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(shutil.copyfileobj, data, archive)
            archive.seek(0)
            await asyncio.to_thread(check_archive, archive, self.host_paths)
            archive.seek(0)
            await self._room.mkdir(self._root)
            if clear:
                for path in self.host_paths:  # one whose parent was renamed would be emptied
                    await self._room.stat(self._root / path)
                await self._clear(Path())
            command = ["tar", "-x", "-p", "-f", "-", "-C", str(self._root)]
            async with _running(self._room, command, user=user) as process:
                while chunk := archive.read(_CHUNK):
                    await process.write(chunk)
                await process.close_stdin()
                if not (result := await process.wait()).ok:
                    raise self._failure(result)

    async def _clear(self, folder: Path) -> None:
        user = administrator(self._room)
        for info in await self._room.list_files(self._root / folder, user=user):
            path = folder / info.name
            if path in self.host_paths:
                continue
            if not any(point.is_relative_to(path) for point in self._mount_points):
                await self._remove(self._root / path, user)
            elif info.type == "directory":
                await self._clear(path)

    async def _remove(self, path: Path, user: str | None) -> None:
        try:
            await self._room.remove(path, user=user)
        except PermissionError:  # a room with no root, and read-only folders such as Go's cache
            await self._room.exec(["chmod", "-R", "u+rwX", path], cwd="/")
            await self._room.remove(path, user=user)

    def _failure(self, result: Result) -> SandroomError:
        cause = result.stderr.strip()[:_MOST_STDERR] or f"exit code {result.exit_code}"
        return file_error(errno.EIO, str(self._root), f"tar failed ({cause})")
