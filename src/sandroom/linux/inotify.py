"""Tells whether anything in a set of folders has changed, without looking at them again."""

import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from sandroom.linux.libc import inotify_add_watch, inotify_init

_EVENT = struct.Struct("iIII")  # watch descriptor, mask, cookie, length of the name that follows
_CHANGES = 0xFC6  # MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF, MOVE_SELF
_ONE_SHOT = 0x80000000
_OVERFLOW = -1
_SHARE = 8  # a process takes at most an eighth of the account's watches


def account_limit(what: str) -> int:
    """Returns how many inotify "watches" or "instances" the account may have."""
    with suppress(OSError):
        return int(Path(f"/proc/sys/fs/inotify/max_user_{what}").read_text())
    return 0


class Watch(Struct):
    has_changed: bool = False  # or it may have, because a folder could not be watched


class Watcher:
    """Serves any number of watches from one inotify instance. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._watches: dict[int, Watch] = {}

    def _forget_all(self) -> None:
        for watch in self._watches.values():
            watch.has_changed = True
        self._watches.clear()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def reset_after_fork(self) -> None:
        """Call it in a forked child, which must not read its parent's events."""
        self._lock = threading.Lock()
        self._forget_all()

    def new_watch(self, folders: int) -> Watch:
        """Makes space for that many folders, at the cost of older watches."""
        allowed = account_limit("watches") // _SHARE
        with self._lock:
            if folders <= allowed < len(self._watches) + folders:
                self._forget_all()
        return Watch(has_changed=folders > allowed)

    def add(self, watch: Watch, folder: str) -> None:
        """Covers the folder's entries, but not those of its subfolders."""
        with self._lock:
            if watch.has_changed:
                return
            try:
                self._fd = inotify_init() if self._fd is None else self._fd
                descriptor = inotify_add_watch(self._fd, folder, _CHANGES | _ONE_SHOT)
            except OSError:
                watch.has_changed = True
                return
            if earlier := self._watches.get(descriptor):
                earlier.has_changed = True
            self._watches[descriptor] = watch

    def has_changed(self, watch: Watch) -> bool:
        with self._lock, suppress(BlockingIOError):
            while self._fd is not None:
                self._handle_events(os.read(self._fd, 1 << 16))
        return watch.has_changed

    def _handle_events(self, events: bytes) -> None:
        position = 0
        while position < len(events):
            descriptor, _, _, length = _EVENT.unpack_from(events, position)
            position += _EVENT.size + length
            if descriptor == _OVERFLOW:
                self._forget_all()
            elif watch := self._watches.pop(descriptor, None):
                watch.has_changed = True
