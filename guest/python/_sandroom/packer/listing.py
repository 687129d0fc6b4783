"""Packs a listing of changes, from a room with a kernel of its own, as a layer.

guest/roomd/layer.c writes the listing, but a room that has taken over its kernel can forge it.
"""

import hashlib
import mmap
import os
import stat
import tarfile
from typing import Any

from _sandroom.packer import MAX_PATH, RESERVED, Refused
from _sandroom.packer.pack import Packer


class ListingPacker(Packer):
    def _field(self, data: mmap.mmap) -> str:
        if (end := data.find(b"\0", data.tell(), data.tell() + 4 * MAX_PATH)) < 0:
            raise Refused("is damaged: it is cut short")
        return os.fsdecode(data.read(end + 1 - data.tell())[:-1])

    def _is_ours(self, path: str, content: memoryview) -> bool:
        return path.startswith("etc/") and hashlib.sha256(content).hexdigest() in self._leave_out

    def pack_listing(self, listing: int) -> dict[str, Any]:
        data, changes_usr = mmap.mmap(listing, 0, prot=mmap.PROT_READ), False
        left_out: dict[str, memoryview] = {}
        stored_as: dict[str, str] = {}
        while data.tell() < len(data):
            numbers = [*map(int, self._field(data).split()), 0]  # a deletion has no nanoseconds
            mode, size, seconds, uid, gid, nanoseconds, *_ = numbers
            path, target = self._field(data).lstrip("/"), self._field(data)
            if not 0 <= size <= len(data) - data.tell():
                raise Refused("is damaged: it is cut short")
            content = memoryview(data)[data.tell() : data.tell() + size]
            data.seek(size, os.SEEK_CUR)
            is_file = stat.S_ISREG(mode)
            first = target.lstrip("/") if is_file and target else path  # of a file's hard links
            if is_file and first in left_out:  # a later name takes the place of the first
                content, target = left_out[first], stored_as.get(first, "")
            is_ours = is_file and not target and self._is_ours(path, content)
            if not path or path.partition("/")[0] in RESERVED or is_ours:
                if first == path:
                    left_out[path] = content
                continue
            if first in left_out:
                stored_as.setdefault(first, path)
            changes_usr |= path.partition("/")[0] == "usr"
            self._add_listed(path, mode, (uid, gid), seconds * 10**9 + nanoseconds, target, content)
        return self._finish(changes_usr)

    def _add_listed(
        self,
        path: str,
        mode: int,
        owner: tuple[int, int],
        time: int,
        target: str,
        content: memoryview,
    ) -> None:
        entry = self._new_entry(path, mode, owner, time)
        if entry.isreg() and target:
            entry.type, target = tarfile.LNKTYPE, target.lstrip("/")
        elif stat.S_ISREG(mode):
            entry.size = len(content)
        entry.linkname = target
        self._write_header(entry)
        self._write(content[: entry.size])
        self._write(bytes(-entry.size % tarfile.BLOCKSIZE))
