"""A host folder that is addressed with names from a room. No symlink in it is ever followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


class Tree:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.fspath(root)

    @contextmanager
    def _parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """(descriptor of the folder that holds `path`, its last name)."""
        names = path.split("/")
        fd = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if {"", ".", ".."} & set(names):
                raise OSError(errno.EINVAL, "Not a plain relative path")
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
            os.close(fd)

    def stat(self, path: str) -> os.stat_result | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._parent(path) as (folder, name):
            return os.lstat(name, dir_fd=folder)
        return None

    def names(self, path: str) -> list[str]:
        with self._parent(f"{path}/-" if path else "-") as (folder, _):
            return os.listdir(folder)

    def read_link(self, path: str) -> bytes:
        with self._parent(path) as (folder, name):
            return os.fsencode(os.readlink(name, dir_fd=folder))

    def open(self, path: str) -> BinaryIO:
        with self._parent(path) as (folder, name):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            return open(os.open(name, flags, dir_fd=folder), "rb")

    def make_folder(self, path: str) -> None:
        with self._parent(f"{path}/-", create=True):
            pass

    def make_link(self, path: str, target: bytes) -> None:
        with self._parent(path, create=True) as (folder, name):
            os.symlink(target, name, dir_fd=folder)

    def remove(self, path: str) -> None:
        with self._parent(path) as (folder, name):
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    @contextmanager
    def replace(self, path: str, mode: int) -> Iterator[BinaryIO]:
        """The file appears only once it is whole. One that was there passes on its permissions."""
        with self._parent(path, create=True) as (folder, name):
            partial = f".sandroom-{os.urandom(6).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            fd = os.open(partial, flags, mode & 0o755 | 0o600, dir_fd=folder)
            try:
                with open(fd, "wb") as file:
                    if (old := self.stat(path)) and stat.S_ISREG(old.st_mode):
                        executable = (old.st_mode >> 2 & 0o111) * bool(mode & 0o100)
                        os.fchmod(fd, old.st_mode & 0o666 | executable)
                    yield file
                os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(partial, dir_fd=folder)
                raise
