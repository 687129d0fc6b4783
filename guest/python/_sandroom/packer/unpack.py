"""Unpacks layers into one folder: either a whole root, or changes for an overlay on top of one.

The folder shows what overlayfs would show with each layer in a folder of its own. One thing goes
further, as in containerd: where a whole root's layer has `bin/x` and no entry for `bin`, a symlink
at `bin` is followed.
"""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from urllib.parse import unquote

from _sandroom.packer import (
    ATTRIBUTE_KEY,
    CAPABILITY_ATTRIBUTE,
    LITERAL,
    OPAQUE,
    OPAQUE_ATTRIBUTE,
    RESERVED,
    WHITEOUT,
    Budget,
    Refused,
    carried_attributes,
    is_carried,
)

_NOBODY = 65534
_IDS = range(65536)
# Overlayfs lists the whiteouts of a folder that is in one layer only, unless it has this mark.
_ORIGIN_ATTRIBUTE = "user.overlay.origin"
_MAX_LINKS = 40
_BLOCK = 4096
# What a container runtime is expected to supply.
_FOLDERS = {"etc": 0o755, "tmp": 0o1777, "workspace": 0o777}
_FILES = {
    "etc/hosts": "127.0.0.1 localhost sandroom\n::1 localhost\n",
    "etc/hostname": "sandroom\n",
    "etc/resolv.conf": "nameserver 127.0.0.11\n",
}


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> bool:
    """Returns whether there was anything to remove."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    except IsADirectoryError:
        shutil.rmtree(path)
    return True


def _nanoseconds(entry: tarfile.TarInfo) -> int:
    """Returns the entry's exact time, since tarfile's own float is too coarse."""
    return int(Decimal(entry.pax_headers.get("mtime", entry.mtime)) * 10**9)


def _is_whiteout(entry: tarfile.TarInfo) -> bool:
    return os.path.basename(entry.name).startswith(WHITEOUT) and LITERAL not in entry.pax_headers


def _hidden_path(whiteout: tarfile.TarInfo) -> tuple[str, ...]:
    """Returns the parts of the hidden path. The last is "/" if a folder's contents are hidden."""
    *folder, name = whiteout.name.split("/")
    return (*folder, "/" if name == OPAQUE else name.removeprefix(WHITEOUT))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


def _extents(entry: tarfile.TarInfo) -> list[tuple[int, int]]:
    """Returns the start and length of each stored part. A sparse file has holes between them."""
    return getattr(entry, "sparse", None) or [(0, entry.size)]


def _stored_size(entry: tarfile.TarInfo) -> int:
    """Holes take no space, but each part between them takes at least a block."""
    if not entry.sparse:
        return max(entry.size, 0)
    return sum(max(length, _BLOCK) for _, length in _extents(entry) if length)


def _set_attributes(entry: tarfile.TarInfo, path: str) -> None:
    if entry.isdir():  # which an earlier layer may have made
        for name in carried_attributes(path):
            os.removexattr(path, name)
    for key, value in entry.pax_headers.items():
        if key.startswith(ATTRIBUTE_KEY):
            name = unquote(key.removeprefix(ATTRIBUTE_KEY), errors="surrogateescape")
            if is_carried(name) and name != CAPABILITY_ATTRIBUTE:
                os.setxattr(path, name, value.encode(errors="surrogateescape"))


def _set_capabilities(entry: tarfile.TarInfo, path: str) -> None:
    """The kernel ties them to the rooms' root, so they mean nothing on the host."""
    if value := entry.pax_headers.get(ATTRIBUTE_KEY + CAPABILITY_ATTRIBUTE):
        try:
            os.setxattr(path, CAPABILITY_ATTRIBUTE, value.encode(errors="surrogateescape"))
        except OSError as error:
            # These are for the root of some other namespace, or malformed, and would give nothing.
            if error.errno != errno.EINVAL:
                raise


class Unpacker:
    """Applies layers to the folder `root`.

    With `is_base` the folder becomes a whole root. Otherwise it keeps whiteouts, for an overlay.
    """

    def __init__(self, root: str, budget: Budget, owners: bool, is_base: bool) -> None:
        self._root = root
        self._budget = budget
        self._owners = owners
        self._is_base = is_base
        self._folder_times: dict[str, int] = {}
        self._parents: dict[str, str] = {}  # forgotten whenever anything is removed
        self._listed_folders: set[str] = set()  # those that the current layer has an entry for
        self._devices: set[str] = set()  # paths at which one was left out

    def unpack(self, layers: list[int]) -> None:
        os.umask(0o022)
        for layer in layers:
            if not self._is_base:  # each was saved within the limits, so together they must open
                self._budget.renew()
            self._apply(layer)
        for name in RESERVED:
            _remove(f"{self._root}/{name}")
        if self._is_base:
            self._add_runtime_files()
        for path, time in self._folder_times.items():
            if os.path.isdir(path) and os.path.realpath(path) == path:  # or it has been replaced
                os.utime(path, ns=(time, time))

    def _apply(self, layer: int) -> None:
        whiteouts, entries = [], []
        for entry in self._entries(layer):
            if _is_whiteout(entry):
                whiteouts.append(_hidden_path(entry))
            else:
                entries.append(entry)
        last_entries = {entry.name: entry for entry in entries}
        self._listed_folders = {name for name, entry in last_entries.items() if entry.isdir()}
        self._parents.clear()
        # Whiteouts go first, since they are about earlier layers. One inside another adds nothing.
        outer = None
        for parts in sorted(whiteouts):
            if outer is None or parts[: len(outer)] != outer:
                outer = parts
                self._white_out("/".join(parts[:-1]), parts[-1])
        for entry in entries:
            self._extract(layer, entry)

    def _entries(self, layer: int) -> Iterator[tarfile.TarInfo]:
        size, end = os.fstat(layer).st_size, 0
        with open(layer, "rb", closefd=False) as file:
            file.seek(0)
            for entry in tarfile.TarFile(fileobj=file, encoding="utf-8") if size else ():
                self._budget.spend(entry.name, _stored_size(entry))
                parts = _parts(entry.name)
                if ".." in parts:
                    raise Refused(f"has an entry that points outside its root: {entry.name!r}")
                entry.name, end = "/".join(parts), entry.offset_data
                if entry.isreg():
                    end += sum(length for _, length in _extents(entry))
                if parts:
                    yield entry
            file.seek(end + -end % tarfile.BLOCKSIZE)
            if end > size or any(file.read(tarfile.BLOCKSIZE)):  # tarfile takes it for the end
                raise Refused("is damaged: it is cut short, or has a bad header")

    def _folder(self, name: str, entry_name: str) -> str:
        """Returns the real path of a folder, and makes it if it is missing.

        A link is followed only to a folder of this root.
        """
        done: list[str] = []
        named: list[str] = []  # the same folder, as the layer spells it
        ahead, links = [(part, False) for part in reversed(_parts(name))], 0
        while ahead:
            part, is_linked = ahead.pop()
            path = "/".join([self._root, *done, part])
            if not is_linked:
                named.append(part)
                if os.path.islink(path) and "/".join(named) in self._listed_folders:
                    self._make_folder(path)
            if part == ".." and done:
                done.pop()
            elif os.path.islink(path) and self._is_base and (links := links + 1) < _MAX_LINKS:
                target = os.readlink(path)
                done = [] if target.startswith("/") else done
                ahead += [(part, True) for part in reversed(target.split("/"))]
            elif part == ".." or os.path.islink(path) or (is_linked and not _is_folder(path)):
                raise Refused(f"has an entry that points outside its root: {entry_name!r}")
            elif part not in ("", "."):
                self._make_folder(path)
                done.append(part)
        return "/".join([self._root, *done])

    def _path(self, name: str) -> str:
        parent, _, last = name.rpartition("/")
        if parent not in self._parents:
            self._parents[parent] = self._folder(parent, name)
        if last in ("", ".", ".."):
            raise Refused(f"has an entry that points outside its root: {name!r}")
        return f"{self._parents[parent]}/{last}"

    def _clear(self, path: str) -> bool:
        if removed := _remove(path):
            self._parents.clear()
        return removed

    def _make_folder(self, path: str) -> None:
        if not _is_folder(path):
            replaces = self._clear(path)
            os.mkdir(path)
            if replaces and not self._is_base:
                os.setxattr(path, OPAQUE_ATTRIBUTE, b"y")

    def _hide(self, path: str) -> None:
        self._clear(path)
        if not self._is_base:
            os.mknod(path, stat.S_IFCHR, 0)
            os.setxattr(os.path.dirname(path), _ORIGIN_ATTRIBUTE, b"")

    def _white_out(self, folder: str, name: str) -> None:
        if name != "/":
            return self._hide(self._path(f"{folder}/{name}".lstrip("/")))
        path = self._folder(folder, f"{folder}/{OPAQUE}")
        for child in os.listdir(path):
            self._clear(f"{path}/{child}")
        if not self._is_base:
            os.setxattr(path, OPAQUE_ATTRIBUTE, b"y")

    def _extract(self, layer: int, entry: tarfile.TarInfo) -> None:
        path, time = self._path(entry.name), _nanoseconds(entry)
        source = self._path(entry.linkname) if entry.islnk() else None
        if entry.ischr() or entry.isblk() or source in self._devices:  # a room could not use it
            self._devices.add(path)
            return self._hide(path)
        self._devices.discard(path)
        if source == path:  # tar writes this for a file that it was given twice
            return
        if entry.isdir():
            self._make_folder(path)
            self._folder_times[path] = time
        else:
            self._clear(path)
        if source:
            return os.link(source, path, follow_symlinks=False)
        if entry.issym():
            os.symlink(entry.linkname, path)
        elif entry.isfifo():
            os.mkfifo(path)
        elif entry.isreg():
            self._copy(layer, entry, path)
        elif not entry.isdir():
            raise Refused(f"has an entry of an unknown type: {entry.name!r}")
        if entry.isreg() or entry.isdir():
            _set_attributes(entry, path)
        if self._owners:
            os.lchown(path, *(n if n in _IDS else _NOBODY for n in (entry.uid, entry.gid)))
            if entry.isreg():  # only now, since a change of owner clears them
                _set_capabilities(entry, path)
        if not entry.issym():
            os.chmod(path, entry.mode & 0o7777)
        os.utime(path, ns=(time, time), follow_symlinks=False)

    def _copy(self, layer: int, entry: tarfile.TarInfo, path: str) -> None:
        position = entry.offset_data
        with open(path, "xb", buffering=0) as file:
            for start, left in _extents(entry):
                file.seek(start)
                while left > 0:
                    if not (sent := os.sendfile(file.fileno(), layer, position, left)):
                        raise Refused("is damaged: it is cut short")
                    position, left = position + sent, left - sent
            if entry.sparse:  # past 8 GiB of data, tarfile gives the size without the holes
                file.truncate(max(entry.size, sum(_extents(entry)[-1])))

    def _add_runtime_files(self) -> None:
        for name, mode in _FOLDERS.items():
            with suppress(FileExistsError):
                os.mkdir(path := f"{self._root}/{name}")
                os.chmod(path, mode)
        for name, text in _FILES.items():
            self._clear(path := self._path(name))
            with open(path, "x") as file:
                file.write(text)
