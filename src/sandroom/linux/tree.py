"""A host folder that is addressed with names from a room. No symlink in it is ever followed."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from sandroom.linux.staging import copy_metadata, kept_mode, staged

# Windows reads these as a path, a stream or a device, or drops their ending.
_NOT_ON_WINDOWS = re.compile(
    r'.*[\0-\x1f"*:<>?\\|].*|.*[. ]|(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?',
    re.DOTALL | re.IGNORECASE,
)
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT, which `stat` has only on Windows
UNFIT_NAME = "Not a name that Windows can hold"


def host_can_hold(path: str) -> bool:
    """Whether this system reads a room's relative path as the room does."""
    return sys.platform != "win32" or not any(map(_NOT_ON_WINDOWS.fullmatch, path.split("/")))


def is_junction(info: os.stat_result) -> bool:
    """Whether it is Windows' other kind of link to a folder, which lstat takes for a folder."""
    return getattr(info, "st_reparse_tag", 0) == _JUNCTION


def _walk_by_name(root: str, names: list[str], create: bool) -> str:
    """Returns the path of the last name, on Windows, which has no descriptors for folders.

    No room can change a folder there, so it is enough to look at each step before it is taken.
    """
    if not all(map(host_can_hold, names)):
        raise OSError(errno.EINVAL, UNFIT_NAME)
    path = os.path.realpath(root)
    for depth, name in enumerate(names, 1):
        path, is_last = os.path.join(path, name), depth == len(names)
        if create and not is_last:
            with suppress(FileExistsError):
                os.mkdir(path)
        # A junction or a short name, such as GIT~1, also leads to something of another name.
        is_alias = os.path.normcase(os.path.realpath(path)) != os.path.normcase(path)
        if is_alias and not (is_last and os.path.islink(path)):
            raise OSError(errno.ENOTDIR, "A link or an alias is in the way")
    return path


class Tree:
    """File operations on relative paths, none of which can lead out of `root`."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.fspath(root)

    @contextmanager
    def parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int | None, str]]:
        """Yields a descriptor of the folder that holds `path`, and the path's last name.

        On Windows it yields None and the whole path, which calls with a `dir_fd` take as well.
        """
        names, fd = path.split("/"), None
        try:
            if {"", ".", ".."} & set(names):
                raise OSError(errno.EINVAL, "Not a plain relative path")
            if sys.platform == "win32":
                yield None, _walk_by_name(self.root, names, create)
                return
            fd = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
            for name in names[:-1]:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                child = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = child
            yield fd, names[-1]
        except OSError as error:
            if error.filename is None or not os.path.isabs(error.filename):
                error.filename = os.path.join(self.root, path)
            raise
        finally:
            if fd is not None:
                os.close(fd)

    def stat(self, path: str) -> os.stat_result | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.parent(path) as (folder, name):
            return os.lstat(name, dir_fd=folder)
        return None

    def names(self, path: str) -> list[str]:
        with self.parent(f"{path}/-" if path else "-") as (folder, name):
            return os.listdir(os.path.dirname(name) if folder is None else folder)

    def read_link(self, path: str) -> bytes:
        with self.parent(path) as (folder, name):
            return os.fsencode(os.readlink(name, dir_fd=folder))

    def open(self, path: str) -> BinaryIO:
        with self.parent(path) as (folder, name):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            return open(os.open(name, flags, dir_fd=folder), "rb")

    def make_folder(self, path: str) -> None:
        with self.parent(f"{path}/-", create=True):
            pass

    def make_link(self, path: str, target: bytes) -> None:
        with self.parent(path, create=True) as (folder, name):
            os.symlink(target, name, dir_fd=folder)

    def remove(self, path: str) -> None:
        with self.parent(path) as (folder, name):
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    @contextmanager
    def replace(
        self, path: str, mode: int, *, stays_executable: bool = False
    ) -> Iterator[BinaryIO]:
        """The file appears only once it is whole. One that was there passes on its owner and mode.

        Whether it is executable follows `mode`, unless `stays_executable`. Other hard links to the
        old file, which may be outside the tree, keep the old contents.
        """
        with (
            self.parent(path, create=True) as (folder, name),
            staged(name, mode & 0o755 | 0o600, folder) as file,
        ):
            try:
                old = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                old = None
            if old and stat.S_ISREG(old.st_mode):
                kept = kept_mode(old.st_mode, mode)
                if not (stays_executable or mode & stat.S_IXUSR):
                    kept &= 0o666
                copy_metadata(file.fileno(), old, f"/proc/self/fd/{folder}/{name}", kept)
            yield file
