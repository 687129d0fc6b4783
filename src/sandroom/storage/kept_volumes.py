"""Finds the disk that holds a project's named volumes from one stack to the next.

`SANDROOM_HOME/volumes/KEY/volumes.json` names a kept disk, on which each volume is `NAME/data`.
The folder is locked for as long as a stack uses the volumes. Everything here blocks.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from sandroom.api.errors import ConflictError, StoreError
from sandroom.api.settings import Settings
from sandroom.api.volumes import KeptVolumesInfo
from sandroom.linux import locks
from sandroom.storage import cache
from sandroom.storage.disk_folders import discard_disk, stored_disks


class VolumesRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    tenant: str
    project: str
    disk: str
    named_by: str = ""  # the folder of the Project that they were made for

    def check_folder(self, folder: str) -> None:
        """Refuses a compose file that only claims the name. With no folder, the caller gave it."""
        if folder not in ("", self.named_by):
            raise ConflictError(
                f"The kept volumes of {self.project!r:.80} were not made for {folder!r:.200}.",
                "Give the project's name yourself, with name= or -p: that one if you mean these "
                "volumes, or another for new ones.",
            )


class KeptVolumes:
    """One project's record, while this process has it locked."""

    def __init__(self, settings: Settings, folder: Path, lock: int) -> None:
        self._settings = settings
        self._file = folder / "volumes.json"
        self._lock = lock

    def read(self) -> VolumesRecord | None:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=VolumesRecord)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise StoreError(
                f"{self._file} is damaged, or from a newer release: {error}.",
                "The volumes' files are still in the disk that it names.",
            ) from None

    def write(self, record: VolumesRecord) -> None:
        """Call it before the disk is kept, so that a crash leaves no kept disk without a name."""
        with (draft := self._file.with_suffix(".new")).open("wb") as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file)
        os.fsync(self._lock)
        with locks.opened(self._file.parent.parent) as parent:
            os.fsync(parent)

    def remove(self) -> bool:
        """Removes the volumes, and says whether there were any."""
        if record := self.read():
            discard_disk(self._settings, record.disk)
            self._file.unlink()
        return bool(record)


def _lock(folder: Path, project: str) -> int:
    while True:  # the last holder removes a folder that has no record
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            lock = locks.open(folder)
            if not locks.try_lock(lock):
                locks.close(lock)
                raise ConflictError(
                    f"A stack of the project {project!r:.80} is using its volumes.",
                    "Take that one down first, or give this project another name.",
                )
            if os.fstat(lock).st_nlink:
                return lock
            locks.close(lock)


@contextmanager
def locked(settings: Settings, tenant: str, project: str) -> Iterator[KeptVolumes]:
    """Raises ConflictError if any process, this one included, has the project's volumes."""
    folder = settings.folder("volumes") / cache.digest(tenant, project)
    lock = _lock(folder, project)
    try:
        yield KeptVolumes(settings, folder, lock)
    finally:
        if not (folder / "volumes.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
        locks.close(lock)


def of_tenant(settings: Settings, tenant: str) -> list[KeptVolumesInfo]:
    """Lists the projects that have kept volumes, whether or not a stack is using them."""
    sizes, found = {disk.name: disk.used for disk in stored_disks(settings)}, []
    for file in Path(settings.home).glob("volumes/*/volumes.json"):
        with suppress(OSError, msgspec.DecodeError):  # using a damaged one says what is wrong
            record = msgspec.json.decode(file.read_bytes(), type=VolumesRecord)
            if record.tenant == tenant and (size := sizes.get(record.disk)) is not None:
                found.append(
                    KeptVolumesInfo(project=record.project, folder=record.named_by, bytes=size)
                )
    return sorted(found, key=lambda each: each.project)
