"""The folder of a room that is kept, or that sleeps on disk: `SANDROOM_HOME/rooms/ID`.

The process that holds the room locks the folder, so no two run it at once. It has these entries:

    kept or temporary   the tenant's name. A temporary folder that is unlocked is garbage.
    disk-NAME           an empty file for each disk that was marked as kept for the room
    changes             the contents of its copy-on-write changes, if it has no disk

The room's record is in the catalog, where the collector finds it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandroom.api.settings import Settings
from sandroom.linux import locks
from sandroom.linux.staging import sync
from sandroom.storage.disk import Disk
from sandroom.storage.disk_folders import discard_disk

_ID = re.compile(r"rm-[0-9a-z-]{1,64}")


class RoomFolder:
    def __init__(self, settings: Settings, room_id: str) -> None:
        self.id = room_id
        self.path = Path(settings.home, "rooms", room_id)
        self.changes = self.path / "changes"
        self._settings = settings
        self._lock: int | None = None

    @classmethod
    def create(cls, settings: Settings, tenant: str, room_id: str) -> Self:
        """Makes a temporary folder, and locks it."""
        folder = cls(settings, room_id)
        settings.folder("rooms")
        while folder._lock is None:  # another process's sweep can take it before it is locked
            folder.path.mkdir(0o700, exist_ok=True)
            folder.try_lock()
        try:
            (folder.path / "temporary").write_text(tenant)
        except BaseException:
            folder.remove()
            raise
        return folder

    @classmethod
    def all(cls, settings: Settings) -> Iterator[Self]:
        for path in Path(settings.home, "rooms").glob("*"):
            if _ID.fullmatch(path.name):
                yield cls(settings, path.name)

    def _read(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return (self.path / name).read_text(errors="replace")
        return None

    @property
    def kept_for(self) -> str | None:
        """The tenant, if there is such a room and it is kept. The id may be any caller's text."""
        return self._read("kept") if _ID.fullmatch(self.id) else None

    @property
    def tenant(self) -> str | None:
        return self.kept_for or self._read("temporary")

    def try_lock(self) -> bool:
        """Returns False if another process holds the room, or if the folder is gone."""
        with suppress(FileNotFoundError):
            lock = locks.open(self.path)
            if locks.try_lock(lock) and os.fstat(lock).st_nlink:
                self._lock = lock
                return True
            locks.close(lock)
        return False

    def is_held(self) -> bool:
        with suppress(FileNotFoundError), locks.opened(self.path) as lock:
            return not locks.try_lock(lock, shared=True)
        return False

    def unlock(self) -> None:
        if self._lock is not None:
            locks.close(self._lock)
            self._lock = None

    def keep(self) -> None:
        """Makes the room outlive this process, and a power cut. It blocks."""
        sync(self.path / "temporary")
        (self.path / "temporary").rename(self.path / "kept")
        for folder in (self.path, *self.path.parents[:2]):
            sync(folder)

    def stop_keeping(self, *, durably: bool = False) -> None:
        """Ends the room. If this process then dies, the next one removes the rest."""
        with suppress(FileNotFoundError):
            (self.path / "kept").rename(self.path / "temporary")
            if durably:
                sync(self.path)

    def keep_disk(self, disk: Disk) -> None:
        """Keeps a disk. It is noted first, so that no crash leaves one that nobody knows of."""
        (self.path / f"disk-{disk.name}").touch()
        sync(self.path)
        disk.keep()

    def discard_disks(self, but: str | None = None) -> None:
        for note in list(self.path.glob("disk-*")):
            if (name := note.name.removeprefix("disk-")) != but:
                discard_disk(self._settings, name)
                note.unlink()

    def remove(self) -> None:
        try:
            self.discard_disks()
            with suppress(FileNotFoundError):
                shutil.rmtree(self.path)
        finally:
            self.unlock()
