"""A hard quota: a sparse ext4 image on a loop device.

A room gets only the mounted file system. The image and the device stay out of its reach, so the
host's kernel never reads metadata that a room wrote.
"""

import errno
import fcntl
import functools
import os
import shutil
import struct
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandroom.api.diagnostics import logging_failure
from sandroom.api.threads import start_thread
from sandroom.linux import libc, locks, loop_devices

BLOCK = 4096
LARGEST = 8 << 40  # which keeps block and inode numbers within 32 bits
AT_RISK = "at-risk"
_MIB = 1 << 20
_LAST_SPACE = 64 * _MIB
_INODE_SIZE = 256  # smaller ones have no nanoseconds in their times
_JOURNAL_MIB = 32
_FEATURES = (
    "none,extent,filetype,dir_index,large_dir,dir_nlink,ext_attr,extra_isize,large_file,huge_file,"
    "flex_bg,sparse_super2,uninit_bg"
)
_FITRIM = 0xC0185879
_LEAST_TRIM = 4 * _MIB
# The first two keep the kernel from going through the whole image in the background.
_OPTIONS = ("noinit_itable", "no_prefetch_block_bitmaps", "errors=remount-ro")


def find_mkfs() -> str | None:
    return shutil.which("mkfs.ext4", path="/usr/sbin:/sbin:/usr/bin:/bin")


@functools.lru_cache(maxsize=8)
def _empty_image(size: int, has_journal: bool) -> tuple[int, list[tuple[int, bytes]]]:
    """Returns the length of an empty image that holds `size` bytes, and its data by offset."""
    inodes = max(size // BLOCK, 1024)
    # The last two terms are for bitmaps, and for the blocks that ext4 needs to finish a write.
    length = size + inodes * _INODE_SIZE + size // 1000 + min(size // 50, 16 * _MIB) + _MIB
    command = [find_mkfs() or "mkfs.ext4", "-qF", "-m0", f"-b{BLOCK}", f"-N{inodes}"]
    command += [f"-I{_INODE_SIZE}", "-O", _FEATURES]
    command += ["-E", "lazy_itable_init,lazy_journal_init,nodiscard,num_backup_sb=0"]
    if has_journal:
        command += ["-j", "-J", f"size={_JOURNAL_MIB}"]
        length += _JOURNAL_MIB * _MIB * 2  # mkfs refuses a journal that takes half of the image
    with libc.memory_file("disk") as file:
        fd = file.fileno()
        os.ftruncate(fd, length)
        done = subprocess.run([*command, f"/proc/self/fd/{fd}"], pass_fds=[fd], capture_output=True)
        if done.returncode:
            raise OSError(errno.EINVAL, done.stderr.decode(errors="replace").strip())
        os.pwrite(fd, b"\0", length)  # so that the search for data always finds some
        pieces, end = [], 0
        while end < length and (start := os.lseek(fd, end, os.SEEK_DATA)) < length:
            end = min(os.lseek(fd, start, os.SEEK_HOLE), length)
            if data := os.pread(fd, end - start, start).rstrip(b"\0"):
                pieces.append((start, data))
    return length, pieces


def write_empty(image: int, size: int, has_journal: bool) -> None:
    length, pieces = _empty_image(size, has_journal)
    os.ftruncate(image, length)
    for offset, data in pieces:
        if os.pwrite(image, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _used(root: int) -> int:
    space = os.fstatvfs(root)
    return (space.f_blocks - space.f_bfree) * BLOCK


def _allocated(image: int) -> int:
    return os.fstat(image).st_blocks * 512


class DiskImage:
    """A mounted image. It is unmounted once no room has it, and its descriptors are closed."""

    def __init__(self, folder: Path, image: int, size: int, own: Callable[[int], None]) -> None:
        """`own` is given each descriptor that this opens, to close later with `close_mount`."""

        def held(fd: int) -> int:
            own(locks.adopt(fd))
            return fd

        self._image = image
        self._size = size
        self.quota = size  # it may be lowered, and holds from the next `allow`
        device, self._device = loop_devices.attach(image, BLOCK)
        try:
            mount = self.new_mount()
        finally:
            os.close(device)
        self.root = held(os.open(".", os.O_RDONLY, dir_fd=held(mount)))
        self._placeholder = held(os.open(folder / "placeholder", os.O_CREAT | os.O_RDWR, 0o600))
        self._placeholder_size = os.fstat(self._placeholder).st_size
        self._ceiling = self._complaints = 0
        self._overhead = 0  # what the image takes beyond its files, as of the last trim
        self._is_trimming = self._is_flushing = self._has_failed = self._is_at_risk = False
        self._risk_note = folder / AT_RISK
        self._earlier_errors = self._count("errors")  # ext4 keeps that count for good
        self._blocks = os.fstatvfs(self.root).f_blocks
        # An overlay makes a few folders as it is mounted, however full the host is.
        self._least_ceiling = self.used() + _MIB
        self.allow(size)

    def new_mount(self) -> int:
        """Returns another mount of the same file system, since each can be attached only once."""
        return loop_devices.detached_mount("ext4", self._device, _OPTIONS)

    def used(self) -> int:
        return _used(self.root)

    def _setting(self, name: str) -> Path:
        return Path(f"/sys/fs/ext4/{self._device}/{name}")

    def _count(self, what: str) -> int:
        return int(self._setting(f"{what}_count").read_text())

    def allow(self, growth: int) -> None:
        """Makes writes fail with ENOSPC after `growth` more bytes, or at the quota before that."""
        ceiling = min(self._size, max(min(self.quota, self.used() + growth), self._least_ceiling))
        if ceiling != self._ceiling:
            self._setting("reserved_clusters").write_text(str(self._blocks - ceiling // BLOCK))
            self._ceiling = ceiling

    def set_space_aside(self, host_free: Callable[[], int]) -> int:
        """Takes the host's space for data that the image has accepted and not yet written.

        A placeholder file holds that space, so every process sees it as used. Returns the bytes
        that the host could not give.
        """
        pending = max(self.used() - _allocated(self._image), 0) // _MIB * _MIB
        missing = pending - self._placeholder_size
        # When the host is all but full, the image itself needs what is left.
        held = 0 if pending and host_free() - missing < _LAST_SPACE else pending
        if held > self._placeholder_size:
            os.posix_fallocate(self._placeholder, self._placeholder_size, missing)
        elif held < self._placeholder_size:
            os.ftruncate(self._placeholder, held)
        self._placeholder_size = held
        return pending - held

    def return_space(self) -> None:
        """Starts to give the space of deleted files back to the host, if there is enough of it.

        The mount option `discard` would do that too, but makes each unlink wait for the device.
        """
        before = self.used()
        if self._is_trimming or _allocated(self._image) - before < self._overhead + _LEAST_TRIM:
            return
        self._is_trimming = True
        # The thread has descriptors of its own, since the disk may be closed meanwhile.
        root, image = locks.adopt(os.dup(self.root)), locks.adopt(os.dup(self._image))

        def trim() -> None:
            with logging_failure("Giving a disk's free space back"):
                try:
                    os.fsync(root)  # with a journal, deleted blocks are free only after a commit
                    fcntl.ioctl(root, _FITRIM, struct.pack("=QQQ", 0, 2**64 - 1, 0))
                    self._overhead = max(_allocated(image) - max(before, _used(root)), 0)
                    self._is_trimming = False  # after a failure, it is not tried again
                finally:
                    locks.close_mount(root)
                    locks.close_mount(image)

        start_thread(trim)

    def _flush(self, root: int) -> None:
        try:
            libc.sync_file_system(root)
        except OSError:  # the kernel reports each failure only once
            self._has_failed = True

    def start_flush(self) -> None:
        """Starts to write out what the image has accepted, while the host has space for it."""
        if self._is_flushing:
            return
        self._is_flushing = True
        root = locks.adopt(os.dup(self.root))  # the disk may be closed meanwhile

        def flush() -> None:
            self._flush(root)
            self._is_flushing = False
            locks.close_mount(root)

        start_thread(flush)

    def _try_writing(self) -> None:
        """ext4 tells of a journal that it has given up only when something is next written."""
        try:
            os.fchmod(self.root, os.fstat(self.root).st_mode)
        except OSError:
            self._has_failed = True

    def _has_lost_writes(self) -> bool:
        if (warnings := self._count("warning")) != self._complaints:
            self._complaints = warnings
            self._flush(self.root)
        return self._has_failed or self._count("errors") > self._earlier_errors

    def check_writes(self, host_free: int | None) -> bool:
        """Says whether every write to the image has worked, which a room would not hear of.

        While one has failed or could fail, a note tells whoever opens the disk next: after
        SIGKILL, the kernel writes the image out with nobody to report to. `host_free` is None
        once nothing more will be written.
        """
        is_short = host_free is not None and host_free < _LAST_SPACE
        if host_free is None or (self._is_at_risk and not is_short):
            self._try_writing()
        has_lost = self._has_lost_writes()
        is_at_risk = has_lost or is_short
        if is_at_risk != self._is_at_risk:
            with suppress(OSError):  # it is tried again
                if is_at_risk:
                    self._risk_note.touch(0o600)
                else:
                    self._risk_note.unlink()
                self._is_at_risk = is_at_risk
        return not has_lost

    def finish_writes(self) -> None:
        """Writes everything out. The note stays only if that or an earlier write has failed."""
        self._flush(self.root)
        if not self.check_writes(None):
            self._risk_note.touch(0o600)  # it raises if the host has no space even for that
