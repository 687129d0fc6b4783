"""Packs the caller's files into a tar archive that depends only on names, modes and content."""

import hashlib
import io
import lzma
import os
import posixpath
import stat
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple

from sandroom.api.errors import ConflictError, ImageError, InvalidRequestError
from sandroom.images import compression
from sandroom.linux.tree import is_junction
from sandroom.sdk.transport.transfer import CHUNK
from sandroom.sdk.transport.uploads import Blob

DAMAGED = (tarfile.TarError, lzma.LZMAError, *compression.ERRORS)
_MAX_FILES = 1_000_000
_SETTLE_SECONDS = 2  # a newer file could change again and keep its timestamps
_MAX_CACHED = 256
_digest_cache: dict[
    bytes, tuple[str, int]
] = {}  # the digest and size of each archive, by its items


class OnDisk(NamedTuple):
    name: str
    path: str
    mode: int
    size: int
    version: tuple[int, int, int]  # ctime and mtime in nanoseconds, and the inode


class Inline(NamedTuple):
    """A file whose content is given in the Dockerfile, as a here-document."""

    name: str
    data: bytes
    mode: int = stat.S_IFREG | 0o644


class Unpacked(NamedTuple):
    """A tar archive's entries, with their own owners and times."""

    archive: OnDisk


Item = OnDisk | Inline | Unpacked


def on_disk(name: str, path: str | Path, *, follow: bool = True) -> OnDisk:
    info = os.stat(path, follow_symlinks=follow)
    if is_junction(info):
        raise InvalidRequestError(
            f"{path} is a junction, which could lead out of its folder.", "Ignore it, or remove it."
        )
    version = (info.st_ctime_ns, info.st_mtime_ns, info.st_ino)
    mode = info.st_mode
    if sys.platform == "win32":  # it has no permissions to pass on, so Docker gives these too
        mode = stat.S_IFMT(mode) | 0o755
    return OnDisk(name, str(path), mode, info.st_size, version)


def empty_folder(mode: int) -> OnDisk:
    """An entry that makes the target of a copy a folder with this mode, unless it is one."""
    return OnDisk(".", "", stat.S_IFDIR | mode, 0, (0, 0, 0))


def items_at(
    path: Path, prefix: str = "", is_ignored: Callable[[str], bool] = lambda _: False
) -> list[OnDisk]:
    """Lists a file, or a folder's contents. A symlink in the folder is listed but not followed."""
    top = on_disk(prefix + path.name, path)
    if stat.S_ISREG(top.mode):
        return [top]
    if not stat.S_ISDIR(top.mode):
        raise InvalidRequestError(f"{path} is not a regular file or a folder.")
    items, pending = [], [(os.path.realpath(path), prefix)]
    while pending:
        folder, prefix = pending.pop()
        for name in sorted(os.listdir(folder)):
            if not is_ignored(child := os.path.join(folder, name)):
                item = on_disk(prefix + name, child, follow=False)
                if stat.S_ISDIR(item.mode):
                    pending.append((child, f"{item.name}/"))
                if stat.S_IFMT(item.mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                    items.append(item)
        if len(items) > _MAX_FILES:
            raise InvalidRequestError(f"{path} holds over {_MAX_FILES:,} files.", "Copy fewer.")
    return items


@contextmanager
def _open_archive(path: str | Path) -> Iterator[tarfile.TarFile]:
    """Opens an archive for one pass. tarfile itself undoes xz and bzip2."""
    with open(path, "rb") as file:
        mode: Literal["r|", "r"] = "r|" if compression.is_compressed(file.read(4)) else "r"
        with tarfile.open(fileobj=compression.decompressing(file), mode=mode) as archive:
            yield archive


def is_archive(path: Path) -> bool:
    """Whether the content is a tar archive. As in Docker, the file's name does not matter.

    A file of zeros, which tarfile takes for an empty archive, is not one.
    """
    try:
        with _open_archive(path) as archive:
            return archive.next() is not None
    except (*DAMAGED, IsADirectoryError):
        return False


def _entry(header: tarfile.TarInfo, file: IO[bytes] | None) -> Iterator[bytes]:
    yield header.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
    left = header.size
    while file and left and (piece := file.read(min(left, CHUNK))):
        left -= len(piece)
        yield piece
    if left:
        raise ConflictError(f"{header.name} changed while it was being read.", "Try again.")
    yield bytes(-header.size % tarfile.BLOCKSIZE)


def _from_disk(item: OnDisk) -> Iterator[bytes]:
    header = tarfile.TarInfo(item.name)
    header.mode = stat.S_IMODE(item.mode)
    if stat.S_ISREG(item.mode):
        header.size = item.size
        with open(item.path, "rb") as file:
            yield from _entry(header, file)
        return
    header.type = tarfile.DIRTYPE
    if stat.S_ISLNK(item.mode):
        header.type, header.linkname = tarfile.SYMTYPE, os.readlink(item.path)
    yield from _entry(header, None)


def _from_archive(path: str) -> Iterator[bytes]:
    try:
        with _open_archive(path) as archive:
            for found in archive:
                if found.size < 0:
                    raise tarfile.HeaderError("a size is negative")
                if found.ischr() or found.isblk():  # a room cannot use device nodes
                    continue
                header = tarfile.TarInfo(found.name)
                header.type = tarfile.REGTYPE if found.isreg() else found.type
                header.mode, header.uid, header.gid = found.mode, found.uid, found.gid
                header.size = found.size if found.isreg() else 0
                header.linkname = found.linkname
                header.mtime = max(int(found.mtime), 1)
                yield from _entry(header, archive.extractfile(found) if found.isreg() else None)
    except (*DAMAGED, OSError, ValueError, OverflowError) as error:
        raise ImageError(f"{posixpath.basename(path)} is damaged: {error}.") from None


def _archive(items: Sequence[Item]) -> Iterator[bytes]:
    for item in items:
        if isinstance(item, Inline):
            header = tarfile.TarInfo(item.name)
            header.size, header.mode = len(item.data), stat.S_IMODE(item.mode)
            yield from _entry(header, io.BytesIO(item.data))
        elif isinstance(item, Unpacked):
            yield from _from_archive(item.archive.path)
        else:
            yield from _from_disk(item)
    yield bytes(2 * tarfile.BLOCKSIZE)


def pack(label: str, items: Sequence[Item]) -> Blob:
    """Returns the archive of the items, and blocks to hash it unless none of them has changed."""

    def read() -> Iterator[bytes]:
        return _archive(items)

    key = hashlib.sha256(ascii(items).encode()).digest()
    if cached := _digest_cache.get(key):
        return Blob(label, *cached, read)
    files = [item for item in items if isinstance(item, OnDisk)]
    files += [item.archive for item in items if isinstance(item, Unpacked)]
    is_settled = all(file.version[0] / 1e9 < time.time() - _SETTLE_SECONDS for file in files)
    blob = Blob.of(label, read)
    if len(_digest_cache) >= _MAX_CACHED:
        _digest_cache.clear()
    if is_settled:
        _digest_cache[key] = blob.digest, blob.size
    return blob
