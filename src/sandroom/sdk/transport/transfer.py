"""Streams files and folders between the host and a room, a chunk at a time."""

import errno
import os
import posixpath
import stat
import warnings
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from sandroom.api.errors import (
    FileError,
    FilePermissionError,
    InvalidRequestError,
    SandroomWarning,
    file_error,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileInfo
from sandroom.api.transfers import Download, Upload
from sandroom.linux.staging import atomic_write
from sandroom.linux.tree import Tree
from sandroom.sdk.transport.link import Link

CHUNK = 4 << 20
MAX_FILES = 100_000
_MOST_NAMED = 20
_MAX_LINKS = 40
_RESTARTS = 5


def _named(paths: Sequence[str]) -> str:
    shown = ", ".join(map(repr, paths[:_MOST_NAMED]))
    return f"{shown} and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else shown


def _report_left_out(what: str, paths: Sequence[str]) -> None:
    if paths:
        warnings.warn(f"{what}, and left out {_named(paths)}.", SandroomWarning, stacklevel=1)


def _may_be_planted(path: Path, writable: Sequence[str]) -> bool:
    """Whether `path` leads through a symlink, or to a FIFO, in a folder that the room can write."""
    folders = [os.path.realpath(folder) for folder in writable]
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if any(map(path.is_relative_to, folders)) and (path.is_symlink() or path.is_fifo()):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False


class Transfer:
    """`budget` caps the bytes read: a sparse file can be far larger than the room's disk."""

    def __init__(self, link: Link, room: str, user: str | None, budget: int | None = None) -> None:
        self._link = link
        self._in_room: dict[str, Any] = {"room": room, "user": user}
        self._budget = budget

    def _spend(self, size: int, path: str) -> None:
        if self._budget is not None:
            self._budget -= size
            if self._budget < 0:
                raise file_error(errno.EFBIG, path, "More than max_size", "Pass a larger max_size.")

    async def _read(self, path: str, take: Callable[[bytes], Awaitable[object]]) -> None:
        op = ops.ReadFile(**self._in_room, path=path, length=CHUNK)
        async with Download(self._link.call, op, self._link.send) as download:
            while not download.is_done:
                chunk = await download.read()
                self._spend(len(chunk), path)
                await take(chunk)

    async def _read_restarting(
        self, path: str, take: Callable[[bytes], Awaitable[object]], forget: Callable[[], object]
    ) -> None:
        """Begins again if the file is overwritten in place meanwhile."""
        budget = self._budget
        for _ in range(_RESTARTS):
            try:
                return await self._read(path, take)
            except FileError as error:
                if error.errno != errno.ESTALE:
                    raise
            self._budget = budget
            forget()
        await self._read(path, take)

    async def read(self, path: str) -> bytes:
        chunks: list[bytes] = []

        async def keep(chunk: bytes) -> None:
            chunks.append(chunk)

        await self._read_restarting(path, keep, chunks.clear)
        return b"".join(chunks)

    async def write(
        self,
        path: str,
        read: Callable[[int], str | bytes | None],
        mode: int | None,
        *,
        keep_mode: bool = False,
    ) -> None:
        async def next_chunk() -> bytes:
            chunk = await self._link.offload(read, CHUNK)
            if chunk is None:  # which is not the end, and must not be taken for it
                raise InvalidRequestError("data is a non-blocking file.", "Pass a blocking one.")
            return chunk.encode() if isinstance(chunk, str) else chunk

        op = ops.WriteFile(**self._in_room, path=path, data=b"", mode=mode, keep_mode=keep_mode)
        async with Upload(self._link.call, op, self._link.send) as upload:
            chunk = await next_chunk()
            while chunk and (following := await next_chunk()):
                await upload.write(chunk)
                chunk = following
            await upload.finish(chunk)

    async def upload(self, source: Path, target: str) -> None:
        left_out: list[str] = []
        await self._upload(source, os.stat(source).st_mode, target, left_out)
        _report_left_out("upload() takes files, folders and symlinks", left_out)

    async def _upload(self, source: Path, mode: int, target: str, left_out: list[str]) -> None:
        """A symlink inside a folder goes in as a symlink, so it brings nothing along."""
        if stat.S_ISDIR(mode):
            await self._link.call(ops.MakeFolder(**self._in_room, path=target))
            for child in sorted(source.iterdir()):
                kind = child.lstat().st_mode
                if stat.S_IFMT(kind) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    await self._upload(child, kind, posixpath.join(target, child.name), left_out)
                else:
                    left_out.append(str(child))
        elif stat.S_ISLNK(mode):
            op = ops.MakeLink(
                **self._in_room, path=target, target=os.readlink(source), replace=True
            )
            await self._link.call(op)
        else:
            with source.open("rb") as file:
                await self.write(
                    target, file.read, 0o755 if mode & 0o100 else 0o644, keep_mode=True
                )

    async def _save(self, source: str, target: AbstractContextManager[BinaryIO]) -> None:
        with target as file:

            async def write(chunk: bytes) -> None:
                await self._link.offload(file.write, chunk)

            if "a" in file.mode:  # a device or a FIFO, which cannot take anything back
                await self._read(source, write)
            else:
                await self._read_restarting(source, write, lambda: file.truncate(file.seek(0)))

    async def _download_file(self, info: FileInfo, target: Path, writable: Sequence[str]) -> Path:
        mode = info.mode if info.type == "file" else 0o644
        is_named_by_caller = not target.is_dir()
        target = target if is_named_by_caller else target / info.name
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_named_by_caller and not _may_be_planted(target, writable):
            await self._save(info.path, atomic_write(target, mode & 0o755 | 0o600))
        else:
            replacing = Tree(target.parent).replace(target.name, mode, stays_executable=True)
            await self._save(info.path, replacing)
        return target

    async def _closed_folders(self, listed: list[FileInfo]) -> list[str]:
        """A recursive listing shows a folder that the user may not read as an empty one."""
        parents, closed = {posixpath.dirname(entry.name) for entry in listed}, []
        for entry in listed:
            is_open_to_all = entry.mode & 0o555 == 0o555
            if entry.type == "directory" and entry.name not in parents and not is_open_to_all:
                try:
                    await self._link.call(ops.ListFiles(**self._in_room, path=entry.path))
                except FilePermissionError:
                    closed.append(entry.path)
        return closed

    async def download(
        self,
        source: str,
        target: Path,
        only: Callable[[FileInfo], bool] | None,
        writable: Sequence[str] = (),
    ) -> list[Path]:
        """No symlink is followed inside `target`, or in the room's `writable` host folders."""
        info = await self._link.call(ops.Stat(**self._in_room, path=source))
        if info.type != "directory":
            return [await self._download_file(replace(info, path=source), target, writable)]
        listed = await self._link.call(ops.ListFiles(**self._in_room, path=source, recursive=True))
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
        failures = [file_error(errno.EACCES, path) for path in await self._closed_folders(listed)]
        for entry in entries:
            if entry.type == "directory":
                tree.make_folder(entry.name)
            elif entry.type == "file":
                try:
                    replacing = tree.replace(entry.name, entry.mode, stays_executable=True)
                    await self._save(entry.path, replacing)
                    saved.append(target / entry.name)
                except FileError as error:
                    if not (isinstance(error, FilePermissionError) or error.errno == errno.ESTALE):
                        raise
                    failures.append(error)
        left_out = [entry.path for entry in entries if entry.type not in ("file", "directory")]
        _report_left_out("download() takes files and folders", left_out)
        if failures:
            first, others = failures[0], [str(error.filename) for error in failures[1:]]
            hint = f"The other {len(saved)} files were saved."
            hint = f"{hint[:-1]}, but not {_named(others)}." if others else hint
            raise file_error(first.errno, first.filename, first.strerror or "", hint)
        return saved
