"""Streams files and folders between the host and a room, a chunk at a time."""

import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandroom.linux.tree import Tree
from sandroom.model import operations as ops
from sandroom.model.errors import FilePermissionError, file_error, host_file_error
from sandroom.model.results import FileInfo
from sandroom.sdk.link import Link

CHUNK = 4 << 20
MAX_FILES = 100_000


@contextmanager
def host_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise host_file_error(error) from None


class Transfer:
    """`budget` caps the bytes read: a sparse file can be far larger than the room's disk."""

    def __init__(self, link: Link, room: str, user: str | None, budget: int | None = None) -> None:
        self._link = link
        self._room = room
        self._user = user
        self._budget = budget

    def _spend(self, size: int, path: str) -> None:
        if self._budget is not None:
            self._budget -= size
            if self._budget < 0:
                raise file_error(errno.EFBIG, path, "More than max_size", "Pass a larger max_size.")

    async def read(self, path: str) -> AsyncIterator[bytes]:
        offset = 0
        while True:
            op = ops.ReadFile(
                room=self._room, user=self._user, path=path, offset=offset, length=CHUNK
            )
            chunk = await self._link.call(op)
            self._spend(len(chunk), path)
            yield chunk
            if len(chunk) < CHUNK:
                return
            offset += CHUNK

    async def write(self, path: str, read: Callable[[int], str | bytes], mode: int | None) -> None:
        append = False
        while (chunk := await self._link.offload(read, CHUNK)) or not append:
            await self._link.call(
                ops.WriteFile(
                    room=self._room,
                    user=self._user,
                    path=path,
                    data=chunk.encode() if isinstance(chunk, str) else chunk,
                    append=append,
                    mode=None if mode is None else mode | 0o200,
                )
            )
            append = True
        if mode is not None and not mode & 0o200:  # only now, or the appends would be refused
            await self._link.call(
                ops.WriteFile(
                    room=self._room, user=self._user, path=path, data=b"", append=True, mode=mode
                )
            )

    async def upload(self, source: Path, target: str, *, follow: bool = True) -> None:
        """A symlink inside a folder goes in as a symlink, so it brings nothing along."""
        mode = os.stat(source, follow_symlinks=follow).st_mode
        if stat.S_ISDIR(mode):
            await self._link.call(ops.MakeFolder(room=self._room, user=self._user, path=target))
            for child in sorted(source.iterdir()):
                await self.upload(child, posixpath.join(target, child.name), follow=False)
        elif stat.S_ISLNK(mode):
            where = {"room": self._room, "path": target}
            with suppress(FileNotFoundError):
                await self._link.call(ops.Remove(**where, user=self._user, recursive=False))
            await self._link.call(
                ops.MakeLink(**where, user=self._user, target=os.readlink(source))
            )
        elif stat.S_ISREG(mode) or follow:
            with source.open("rb") as file:
                await self.write(target, file.read, 0o755 if mode & 0o100 else 0o644)

    async def _save(self, source: str, tree: Tree, name: str, mode: int) -> Path:
        with tree.replace(name, mode) as file:
            async for chunk in self.read(source):
                await self._link.offload(file.write, chunk)
        return Path(tree.root, name)

    async def download(
        self, source: str, target: Path, only: Callable[[FileInfo], bool] | None
    ) -> list[Path]:
        info = await self._link.call(ops.Stat(room=self._room, user=self._user, path=source))
        if info.type != "directory":
            target = target / info.name if target.is_dir() else target
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = info.mode if info.type == "file" else 0o644
            return [await self._save(source, Tree(target.parent), target.name, mode)]
        listing = ops.ListFiles(room=self._room, user=self._user, path=source, recursive=True)
        listed = await self._link.call(listing)
        entries = list(filter(only, listed))
        if len(entries) > MAX_FILES:
            raise file_error(
                errno.E2BIG, source, f"More than {MAX_FILES} files", "Pack them first."
            )
        if (
            self._budget is not None
            and sum(e.size for e in entries if e.type == "file") > self._budget
        ):
            self._spend(self._budget + 1, source)
        target.mkdir(parents=True, exist_ok=True)
        tree, saved = Tree(target), []
        denied = [entry.path for entry in listed if entry.is_closed_folder]
        for entry in entries:
            if entry.type == "directory":
                tree.make_folder(entry.name)
            elif entry.type == "file":
                try:
                    saved.append(await self._save(entry.path, tree, entry.name, entry.mode))
                except FilePermissionError:
                    denied.append(entry.path)
        if denied:
            raise file_error(
                errno.EACCES, denied[0], hint=f"The other {len(saved)} files were saved."
            )
        return saved
