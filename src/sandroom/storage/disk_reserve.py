"""Keeps rooms from filling the host's disk.

No room starts once the free space is down to the reserve. This module also holds disk images to
it while they are written. The watcher does that for disks under a soft quota.
"""

import errno
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import DiskFullError
from sandroom.api.settings import Settings
from sandroom.api.threads import start_thread
from sandroom.api.units import format_size
from sandroom.linux.watcher.disk_usage import spare_space
from sandroom.storage.disk_image import DiskImage

_FASTEST_WRITERS = 8e9  # bytes a second
_SHORTEST_WAIT, _LONGEST_BUSY_WAIT, _LONGEST_WAIT = 0.01, 0.1, 1.0
_FLUSH_STEP, _LEAST_FOR_FLUSH = 1 << 20, 8 << 20
_HINT = "Close some rooms, or free some space: `sandroom doctor` shows what takes it."


def host_is_full(message: str, hint: str = _HINT) -> DiskFullError:
    error = DiskFullError(message, hint)
    error.errno = errno.ENOSPC
    return error


class Reserve:
    """Lets each image grow by no more than the host can spare, so a room gets a plain ENOSPC.

    That limit holds by itself for one room. Several rooms share the same spare space, so a thread
    renews their limits, more often as it runs out.
    """

    def __init__(self, settings: Settings, folder: Path) -> None:
        space = os.statvfs(folder)
        self.size = settings.reserve_of(space.f_blocks * space.f_frsize)
        self._folder = folder
        self._images: dict[DiskImage, Callable[[str], object]] = {}
        self._lock = threading.Lock()
        self._is_watching = False
        self._unplaced = 0  # bytes that images have accepted, and that the host has no space for
        self._used = 0
        self._flush_below = self.size  # of free space

    def _free(self) -> int:
        space = os.statvfs(self._folder)
        return space.f_bavail * space.f_frsize

    def spare(self) -> int:
        """The bytes that rooms may still write. Below zero, the reserve has been cut into."""
        return self._free() - self.size - self._unplaced

    def check_space(self) -> None:
        if min(self.spare(), spare_space(os.statvfs(self._folder), self.size)) <= 0:
            raise host_is_full(
                f"The disk of SANDROOM_HOME is down to its reserve of {format_size(self.size)}, "
                "so no room can start on it.",
                f'{_HINT} Or use storage="memory", or a lower SANDROOM_DISK_RESERVE.',
            )

    def add(self, image: DiskImage, on_lost: Callable[[str], object]) -> None:
        """`on_lost` is called on another thread, if the host has failed to store a write."""
        with self._lock:
            image.allow(max(self.spare(), 0))
            self._images[image] = on_lost
            if not self._is_watching:
                start_thread(self._watch)
                self._is_watching = True

    def set_quota(self, image: DiskImage, size: int) -> None:
        with self._lock:
            image.quota = size
            image.allow(max(self.spare(), 0))

    def remove(self, image: DiskImage) -> None:
        with self._lock:
            self._images.pop(image, None)

    def _each(self, work: Callable[[DiskImage], int]) -> int:
        """Adds up `work` over the images. The lock is free in between, for rooms to come and go."""
        total = 0
        for image in self._images.copy():
            with self._lock, logging_failure("Keeping the disk's reserve"):
                total += work(image) if image in self._images else 0
        return total

    def _is_time_to_flush(self, free: int) -> bool:
        """Whether something goes on taking the reserve, and so may soon leave images no space."""
        is_falling = free < self._flush_below
        if is_falling or free - _FLUSH_STEP > self._flush_below:
            self._flush_below = min(free - _FLUSH_STEP, self.size)
        return is_falling and free > _LEAST_FOR_FLUSH

    def renew(self) -> float:
        """Brings every image's limit up to date, and returns the seconds until the next time."""
        self._unplaced = self._each(lambda image: image.set_space_aside(self._free))
        spare, free = self.spare(), self._free()
        is_time_to_flush = self._is_time_to_flush(free)

        def limit(image: DiskImage) -> int:
            image.allow(max(spare, 0))
            image.return_space()
            if is_time_to_flush:
                image.start_flush()
            if not image.check_writes(free):
                self._images.pop(image)("the host's disk is full or failing, and lost its writes")
            return image.used()

        before, self._used = self._used, self._each(limit)
        shortest = _LONGEST_BUSY_WAIT if self._used == before else _SHORTEST_WAIT
        return min(max(spare / _FASTEST_WRITERS, shortest), _LONGEST_WAIT)

    def _watch(self) -> None:
        wait = _LONGEST_BUSY_WAIT
        while True:
            time.sleep(wait)
            with self._lock:
                if not self._images:
                    self._is_watching, self._unplaced = False, 0
                    return
            with logging_failure("Keeping the disk's reserve"):
                wait = self.renew()
