"""Streams files and folders between the host and a room, a chunk at a time."""

import errno
import io
import os
import posixpath
import stat
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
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
from sandroom.api.operations.transfers import ReadFiles, WriteFiles
from sandroom.api.results import FileInfo
from sandroom.api.transfers import Download, Upload
from sandroom.linux.staging import atomic_write
from sandroom.linux.tree import UNFIT_NAME, Tree, host_can_hold
from sandroom.sdk.transport.link import Link

CHUNK = 4 << 20
MAX_FILES = 100_000
_MAX_LISTED = 20
_MAX_LINKS = 40
_RESTARTS = 5


def _list_paths(paths: Sequence[str]) -> str:
    shown = ", ".join(map(repr, paths[:_MAX_LISTED]))
    return f"{shown} and {len(paths) - _MAX_LISTED} more" if len(paths) > _MAX_LISTED else shown


def _report_left_out(what: str, paths: Sequence[str]) -> None:
    if paths:
        warnings.warn(f"{what}, and left out {_list_paths(paths)}.", SandroomWarning, stacklevel=1)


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


class _Twins:
    """Finds names that are two files in a room and one on the host, as by default on macOS."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._first: dict[str, str] = {}  # by the name without its case and form

    def saved_as(self, name: str) -> str | None:
        """Returns the earlier name whose file would be replaced by saving this one."""
        import unicodedata

        first = self._first.setdefault(unicodedata.normalize("NFD", name).casefold(), name)
        if first == name or not (old := self._tree.stat(first)):
            return None
        new = self._tree.stat(name)
        return first if new and os.path.samestat(old, new) else None


class Transfer:
    """One upload or download, as `user`.

    `budget` caps the bytes that are read, because a sparse file can be far larger than the room's
    disk.
    """

    def __init__(self, link: Link, room: str, user: str | None, budget: int | None = None) -> None:
        self._link = link
        self._in_room: dict[str, Any] = {"room": room, "user": user}
        self._budget = budget

    def _check_fits(self, size: int, path: str) -> None:
        if self._budget is not None and size > self._budget:
            raise file_error(errno.EFBIG, path, "More than max_size", "Pass a larger max_size.")

    def _spend(self, size: int, path: str) -> None:
        self._check_fits(size, path)
        if self._budget is not None:
            self._budget -= size

    async def _read(self, path: str, on_chunk: Callable[[bytes], Awaitable[object]]) -> None:
        op = ops.ReadFile(**self._in_room, path=path, length=CHUNK)
        async with Download(self._link.call, op, self._link.send) as download:
            while not download.is_done:
                chunk = await download.read()
                self._spend(len(chunk), path)
                await on_chunk(chunk)

    async def _read_restarting(
        self,
        path: str,
        on_chunk: Callable[[bytes], Awaitable[object]],
        rewind: Callable[[], object],
    ) -> None:
        """Reads a file, and starts over if it is overwritten in place meanwhile."""
        budget = self._budget
        for _ in range(_RESTARTS):
            try:
                return await self._read(path, on_chunk)
            except FileError as error:
                if error.errno != errno.ESTALE:
                    raise
            self._budget = budget
            rewind()
        await self._read(path, on_chunk)

    async def read(self, path: str) -> bytes:
        whole = io.BytesIO()  # which grows in place, and gives its bytes up without a copy

        async def keep(chunk: bytes) -> None:
            whole.write(chunk)

        await self._read_restarting(path, keep, lambda: whole.truncate(whole.seek(0)))
        return whole.getvalue()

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
            if chunk is None:  # None means that no data is ready, not that the file has ended
                raise InvalidRequestError("data is a non-blocking file.", "Pass a blocking one.")
            return chunk.encode() if isinstance(chunk, str) else chunk

        op = ops.WriteFile(**self._in_room, path=path, data=b"", mode=mode, keep_mode=keep_mode)
        async with Upload(self._link.call, op, self._link.send) as upload:
            chunk = await next_chunk()
            while chunk and (next_one := await next_chunk()):
                await upload.write(chunk)
                chunk = next_one
            await upload.finish(chunk)

    async def upload(self, source: Path, target: str) -> None:
        from sandroom.sdk.transport import batching

        if not stat.S_ISDIR(mode := os.stat(source).st_mode):
            with source.open("rb") as file:
                await self.write(target, file.read, batching.mode_in_room(mode), keep_mode=True)
            return
        left_out: list[str] = []
        items = batching.to_upload(os.fspath(source), target, left_out)
        while item := await self._link.offload(lambda: next(items, None)):
            if isinstance(item, batching.Batch):
                op = WriteFiles(**self._in_room, entries=item.entries, data=item.data)
                await self._link.call(op)
            else:
                with open(item.source, "rb", opener=batching.open_listed) as file:
                    await self.write(item.target, file.read, item.mode, keep_mode=True)
        _report_left_out("upload() takes files, folders and symlinks", left_out)

    async def _save(self, source: str, target: AbstractContextManager[BinaryIO]) -> None:
        with target as file:

            async def write(chunk: bytes) -> None:
                await self._link.offload(file.write, chunk)

            if "a" in file.mode:  # a device or a FIFO, which cannot be rewound for a restart
                await self._read(source, write)
            else:
                await self._read_restarting(source, write, lambda: file.truncate(file.seek(0)))

    async def _download_file(self, info: FileInfo, target: Path, writable: Sequence[str]) -> Path:
        mode = info.mode if info.type == "file" else 0o644
        is_named_by_caller = not target.is_dir()
        folder, name = (target.parent, target.name) if is_named_by_caller else (target, info.name)
        folder.mkdir(parents=True, exist_ok=True)
        if is_named_by_caller and not _may_be_planted(target, writable):
            await self._save(info.path, atomic_write(target, mode & 0o755 | 0o600))
        else:
            replacing = Tree(folder).replace(name, mode, stays_executable=True)
            await self._save(info.path, replacing)
        return folder / name

    async def _unreadable_folders(self, listed: list[FileInfo]) -> list[str]:
        """Finds folders that the user may not read, which a recursive listing shows as empty."""
        parents = {posixpath.dirname(entry.name) for entry in listed}
        unreadable = []
        for entry in listed:
            is_open_to_all = entry.mode & 0o555 == 0o555
            if entry.type == "directory" and entry.name not in parents and not is_open_to_all:
                try:
                    await self._link.call(ops.ListFiles(**self._in_room, path=entry.path))
                except FilePermissionError:
                    unreadable.append(entry.path)
        return unreadable

    async def _with_small_contents(
        self, entries: list[FileInfo]
    ) -> AsyncIterator[tuple[FileInfo, bytes | None]]:
        """Yields each entry, and a file's contents unless it needs calls of its own."""
        from sandroom.sdk.transport import batching

        for run in batching.to_download(entries):
            contents: dict[str, bytes | None] = {}
            if paths := [entry.path for entry in run if batching.is_small(entry)]:
                op = ReadFiles(**self._in_room, paths=paths)
                contents = dict(zip(paths, (await self._link.call(op)).split(), strict=True))
            for entry in run:
                yield entry, contents.get(entry.path)
                if not self._link.blocks:  # the caller's other tasks get a turn
                    await self._link.sleep(0)

    async def _save_entry(self, tree: Tree, entry: FileInfo, contents: bytes | None) -> None:
        replacing = tree.replace(entry.name, entry.mode, stays_executable=True)
        if contents is None:
            return await self._save(entry.path, replacing)
        self._spend(len(contents), entry.path)
        with replacing as file:
            file.write(contents)

    async def download(
        self,
        source: str,
        target: Path,
        only: Callable[[FileInfo], bool] | None,
        writable: Sequence[str] = (),
    ) -> list[Path]:
        """Saves a file or a folder on the host, and returns the files that it wrote.

        No symlink is followed inside `target`, or in the host folders that the room can write,
        which are `writable`.
        """
        info = await self._link.call(ops.Stat(**self._in_room, path=source))
        if info.type != "directory":
            return [await self._download_file(replace(info, path=source), target, writable)]
        listed = await self._link.call(ops.ListFiles(**self._in_room, path=source, recursive=True))
        entries = list(filter(only, listed))
        if len(entries) > MAX_FILES:
            raise file_error(
                errno.E2BIG, source, f"More than {MAX_FILES} files", "Pack them first."
            )
        self._check_fits(sum(entry.size for entry in entries if entry.type == "file"), source)
        target.mkdir(parents=True, exist_ok=True)
        tree, saved = Tree(target), []
        twins = _Twins(tree)
        failures = [
            file_error(errno.EACCES, path) for path in await self._unreadable_folders(listed)
        ]
        async for entry, contents in self._with_small_contents(entries):
            if entry.type in ("file", "directory") and not host_can_hold(entry.name):
                failures.append(file_error(errno.EINVAL, entry.path, UNFIT_NAME))
            elif entry.type == "file" and (twin := twins.saved_as(entry.name)):
                cause = f"The host's disk takes it for {twin!r}"
                failures.append(file_error(errno.EEXIST, entry.path, cause))
            elif entry.type == "directory":
                tree.make_folder(entry.name)
            elif entry.type == "file":
                try:
                    await self._save_entry(tree, entry, contents)
                    saved.append(target / entry.name)
                except FileError as error:
                    if not (isinstance(error, FilePermissionError) or error.errno == errno.ESTALE):
                        raise
                    failures.append(error)
        left_out = [entry.path for entry in entries if entry.type not in ("file", "directory")]
        _report_left_out("download() takes files and folders", left_out)
        if failures:
            first, others = failures[0], [str(error.filename) for error in failures[1:]]
            also_failed = f", but not {_list_paths(others)}" if others else ""
            hint = f"The other {len(saved)} files were saved{also_failed}."
            raise file_error(first.errno, first.filename, first.strerror or "", hint)
        return saved
