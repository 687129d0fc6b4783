"""Packs an overlay's upper folder as a layer. It follows no link, even if the folder changes."""

import hashlib
import os
import stat
import tarfile
from contextlib import suppress
from decimal import Decimal
from typing import Any

from _sandroom.packer import LITERAL, OPAQUE, OPAQUE_ATTRIBUTE, RESERVED, WHITEOUT, Budget, Refused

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


class Packer:
    """Writes one layer to the descriptor `target`.

    Without `owners`, every file gets the room's user as its owner. `leave_out` holds the SHA-256s
    of files that Sandroom itself wrote under /etc.
    """

    def __init__(self, target: int, budget: Budget, owners: bool, leave_out: list[str]) -> None:
        self._target = open(target, "wb", closefd=False)  # noqa: SIM115
        self._budget = budget
        self._owners = owners
        self._leave_out = leave_out
        self._hash = hashlib.sha256()
        self._linked: dict[tuple[int, int], str] = {}
        self._buffer = memoryview(bytearray(_CHUNK))

    def pack(self, root: int, usr: int | None = None) -> dict[str, Any]:
        """Takes descriptors of the upper folders of / and of /usr, and returns the reply."""
        changes_usr = usr is not None and bool(os.listdir(usr))
        self._add_children(root, "")
        if usr is not None and changes_usr:
            self._add(usr, ".", "usr")
        return self._finish(changes_usr)

    def _finish(self, changes_usr: bool) -> dict[str, Any]:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._target.flush()
        return {"digest": self._hash.hexdigest(), "changes_usr": changes_usr}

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

    def _new_entry(
        self, path: str, mode: int, owner: tuple[int, int], time: int
    ) -> tarfile.TarInfo:
        if stat.S_IFMT(mode) not in _TYPES:  # a whiteout, or a socket with no server now
            return _whiteout(path)
        entry = tarfile.TarInfo(path)
        entry.type, entry.mode = _TYPES[stat.S_IFMT(mode)], stat.S_IMODE(mode)
        entry.uid, entry.gid = owner if self._owners else (_USER, _USER)
        extra = {LITERAL: "1"} if os.path.basename(path).startswith(WHITEOUT) else {}
        entry.mtime = max(time, 0) // 10**9
        entry.pax_headers = {"mtime": f"{Decimal(time).scaleb(-9):f}", **extra}
        return entry

    def _add(self, folder: int, name: str, path: str) -> None:
        info = os.lstat(name, dir_fd=folder)
        entry = self._new_entry(path, info.st_mode, (info.st_uid, info.st_gid), info.st_mtime_ns)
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
        is_candidate = self._leave_out and entry.name.startswith("etc/")
        if (
            is_candidate
            and hashlib.sha256(os.pread(file, 4 * _CHUNK, 0)).hexdigest() in self._leave_out
        ):
            return
        if info.st_nlink > 1:
            self._linked[info.st_dev, info.st_ino] = entry.name
        entry.size = left = info.st_size
        self._write_header(entry)
        while left and (size := os.readv(file, [self._buffer[:left]])):
            self._write(self._buffer[:size])
            left -= size
        if left or os.fstat(file).st_ctime_ns != info.st_ctime_ns:
            raise Refused(f"changed while it was being read, at {entry.name!r}")
        self._write(bytes(-entry.size % tarfile.BLOCKSIZE))
