"""Packs a folder in overlay form as a layer. It follows no link, even if the folder changes."""

import errno
import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from urllib.parse import quote

from _sandroom.packer import (
    ATTRIBUTE_KEY,
    LITERAL,
    OPAQUE,
    OPAQUE_ATTRIBUTE,
    RESERVED,
    WHITEOUT,
    Budget,
    Refused,
    carried_attributes,
)

_CHUNK = 1 << 20
_USER = 1000
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def _whiteout(path: str) -> tarfile.TarInfo:
    name = os.path.basename(path)
    if WHITEOUT + name != OPAQUE:
        return tarfile.TarInfo(path.removesuffix(name) + WHITEOUT + name)
    entry = tarfile.TarInfo(path)  # in the form that overlayfs has, or it would hide its siblings
    entry.type, entry.pax_headers = tarfile.CHRTYPE, {LITERAL: "1"}
    return entry


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    """Yields the start and length of each part of a file that is not a hole."""
    end = 0
    while end < size:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(file, start, os.SEEK_HOLE)
        yield start, end - start


def _sparse_headers(extents: list[tuple[int, int]], size: int) -> dict[str, str]:
    """Describes a sparse file in GNU tar's format 0.1, where an empty extent marks its end."""
    numbers = [number for extent in (*extents, (size, 0)) for number in extent]
    return {
        "GNU.sparse.size": str(size),
        "GNU.sparse.numblocks": str(len(extents) + 1),
        "GNU.sparse.map": ",".join(map(str, numbers)),
    }


def _attribute_headers(file: int) -> dict[str, str]:
    headers = {}
    for name in carried_attributes(file):
        value = os.getxattr(file, name).decode(errors="surrogateescape")
        headers[ATTRIBUTE_KEY + quote(os.fsencode(name))] = value
    return headers


class Packer:
    """Writes one layer to the descriptor `target`.

    Without `owners`, every file gets the room's user as its owner.
    """

    def __init__(self, target: int, budget: Budget, owners: bool) -> None:
        self._target = open(target, "wb", closefd=False)  # noqa: SIM115
        self._budget = budget
        self._owners = owners
        self._hash = hashlib.sha256()
        self._linked: dict[tuple[int, int], str] = {}
        self._buffer = memoryview(bytearray(_CHUNK))

    def pack(self, root: int) -> str:
        """Takes a descriptor of the folder, and returns the layer's digest."""
        self._add_children(root, "")
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._target.flush()
        return self._hash.hexdigest()

    def _write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._target.write(data)

    def _write_header(self, entry: tarfile.TarInfo) -> None:
        self._budget.spend(entry.name, entry.size)
        self._write(entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def _add_children(self, folder: int, prefix: str) -> None:
        for name in sorted(os.listdir(folder)):
            if prefix or name not in RESERVED:
                self._add(folder, name, prefix + name)

    def _new_entry(self, path: str, info: os.stat_result) -> tarfile.TarInfo:
        if stat.S_IFMT(info.st_mode) not in _TYPES:  # a whiteout, or a socket with no server now
            return _whiteout(path)
        entry = tarfile.TarInfo(path)
        entry.type, entry.mode = _TYPES[stat.S_IFMT(info.st_mode)], stat.S_IMODE(info.st_mode)
        entry.uid, entry.gid = (info.st_uid, info.st_gid) if self._owners else (_USER, _USER)
        extra = {LITERAL: "1"} if os.path.basename(path).startswith(WHITEOUT) else {}
        entry.mtime = max(info.st_mtime_ns, 0) // 10**9
        entry.pax_headers = {"mtime": f"{Decimal(info.st_mtime_ns).scaleb(-9):f}", **extra}
        return entry

    def _add(self, folder: int, name: str, path: str) -> None:
        info = os.lstat(name, dir_fd=folder)
        entry = self._new_entry(path, info)
        identity = info.st_dev, info.st_ino
        if identity in self._linked:
            entry.type, entry.linkname = tarfile.LNKTYPE, self._linked[identity]
        elif entry.issym() or entry.isfifo():
            entry.linkname = os.readlink(name, dir_fd=folder) if entry.issym() else ""
            if info.st_nlink > 1:
                self._linked[identity] = path
        elif entry.isdir() or stat.S_ISREG(info.st_mode):
            opened = os.open(name, _FLAGS, dir_fd=folder)
            try:
                entry.pax_headers = {**entry.pax_headers, **_attribute_headers(opened)}
                add = self._add_folder if entry.isdir() else self._add_file
                add(opened, entry)
            finally:
                os.close(opened)
            return
        self._write_header(entry)

    def _add_folder(self, folder: int, entry: tarfile.TarInfo) -> None:
        self._write_header(entry)
        is_opaque = False
        with suppress(OSError):
            is_opaque = os.getxattr(folder, OPAQUE_ATTRIBUTE) == b"y"
        if is_opaque:
            self._write_header(tarfile.TarInfo(f"{entry.name}/{OPAQUE}"))
        self._add_children(folder, f"{entry.name}/")

    def _add_file(self, file: int, entry: tarfile.TarInfo) -> None:
        info = os.fstat(file)
        if info.st_nlink > 1:
            self._linked[info.st_dev, info.st_ino] = entry.name
        extents = list(_extents(file, info.st_size))
        entry.size = missing = sum(length for _, length in extents)
        if entry.size < info.st_size:
            entry.pax_headers = {**entry.pax_headers, **_sparse_headers(extents, info.st_size)}
        self._write_header(entry)
        for start, left in extents:
            os.lseek(file, start, os.SEEK_SET)
            while left and (size := os.readv(file, [self._buffer[:left]])):
                self._write(self._buffer[:size])
                left, missing = left - size, missing - size
        if missing or os.fstat(file).st_ctime_ns != info.st_ctime_ns:
            raise Refused(f"changed while it was being read, at {entry.name!r}")
        self._write(bytes(-entry.size % tarfile.BLOCKSIZE))
