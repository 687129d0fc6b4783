"""Writes a file of the host whole or not at all. guest/roomd/write.c does the same in a room."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

_PARTIAL = ".sandroom-partial-"
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def sync(path: str | os.PathLike[str]) -> None:
    """Blocks until a file, or the names in a folder, would survive a power cut."""
    flags = os.O_RDONLY
    if sys.platform == "win32":  # which syncs only a file, and only one that is open for writing
        if os.path.isdir(path):
            return
        flags = os.O_WRONLY
    fd = os.open(path, flags)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def staged(path: str, mode: int, dir_fd: int | None = None) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block succeeds.

    Until then it has no name, so that a killed process leaves nothing behind. Only Linux can do
    that, and not on every file system: elsewhere it has a temporary one.
    """
    folder, is_named = os.path.dirname(path) or ".", False
    partial = os.path.join(folder, _PARTIAL + os.urandom(6).hex())
    try:
        fd = os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=dir_fd)
    except (AttributeError, OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        fd, is_named = os.open(partial, flags, mode, dir_fd=dir_fd), True
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            if not is_named:  # without a src_dir_fd, Python would link the symlink itself
                os.link(f"/proc/self/fd/{fd}", partial, src_dir_fd=fd, dst_dir_fd=dir_fd)
        os.replace(partial, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=dir_fd)
        raise


def kept_mode(old_mode: int, mode: int) -> int:
    """A replaced file keeps its permissions, except that it may become executable.

    Set-id bits are not passed on, since the new contents are not what they were granted to.
    """
    becomes_executable = mode & stat.S_IXUSR and not old_mode & stat.S_IXUSR
    return old_mode & 0o777 | (old_mode >> 2 & 0o111 if becomes_executable else 0)


def copy_metadata(fd: int, old: os.stat_result, old_path: str, mode: int) -> bool:
    """Gives a new file `mode`, and the old one's owner and access list.

    Returns whether it could be given that owner.
    """
    if not hasattr(os, "fchown"):  # Windows has none of these
        return True
    if hasattr(os, "listxattr"):
        with suppress(OSError):
            os.removexattr(fd, "system.posix_acl_access")  # inherited from the folder
        with suppress(OSError):
            for name in os.listxattr(old_path, follow_symlinks=False):
                if not name.startswith("security."):
                    os.setxattr(fd, name, os.getxattr(old_path, name, follow_symlinks=False))
    os.fchmod(fd, mode)
    with suppress(OSError):  # only root can give a file away, but others may keep its group
        os.fchown(fd, -1, old.st_gid)
        os.fchown(fd, old.st_uid, -1)
    new = os.fstat(fd)
    return (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid)


class _NotReplaceable(Exception):
    pass


def _overwrite(source: BinaryIO, path: str) -> None:
    """What needs more space is written first, so that a full disk leaves the old contents."""
    size = source.seek(0, os.SEEK_END)
    fd = os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
    try:
        old_size = os.fstat(fd).st_size
        try:
            with open(fd, "wb", closefd=False) as target:
                target.seek(source.seek(old_size))
                shutil.copyfileobj(source, target)
        except BaseException:
            os.ftruncate(fd, old_size)
            raise
        with open(fd, "wb", closefd=False) as target:
            target.seek(source.seek(0))
            shutil.copyfileobj(source, target)
            target.truncate(size)
    finally:
        os.close(fd)


@contextmanager
def _renamed_over(path: str, old: os.stat_result, mode: int) -> Iterator[BinaryIO]:
    with staged(path, 0o600) as file:
        if not copy_metadata(file.fileno(), old, path, kept_mode(old.st_mode, mode)):
            raise _NotReplaceable
        yield file


def _is_mount_point(path: str) -> bool:
    """os.path.ismount misses a file that is mounted from the same file system."""
    escaped = os.fsencode(path)
    for character in b"\\ \t\n":
        escaped = escaped.replace(bytes([character]), b"\\%03o" % character)
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split()[4] == escaped for line in mounts)
    return False


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a path that the user named. A regular file changes only if the block succeeds.

    As with open(), symlinks are followed, and `mode` is for a file that is new.
    """
    try:
        with ExitStack() as opened:
            yield _open(opened, os.fspath(path), mode)
    except OSError as error:
        if error.filename is None or _PARTIAL in str(error.filename):
            error.filename = os.fspath(path)
        raise


def _open(opened: ExitStack, path: str, mode: int) -> BinaryIO:
    real = os.path.realpath(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return opened.enter_context(staged(real, mode))
    # A device or a FIFO has no contents to keep, and /dev/stdout stands for one that is open.
    if not stat.S_ISREG(old.st_mode) or path.startswith(_DESCRIPTORS):
        return opened.enter_context(open(path, "ab"))
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    is_only_name = old.st_nlink == 1 and not _is_mount_point(real)
    if is_only_name and os.access(os.path.dirname(real), os.W_OK):
        with suppress(_NotReplaceable):
            return opened.enter_context(_renamed_over(real, old, mode))
    return opened.enter_context(_overwritten(real))


@contextmanager
def _overwritten(path: str) -> Iterator[BinaryIO]:
    """Yields a temporary file that is copied into `path`, which a rename must not replace."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        yield file
        _overwrite(file, path)
