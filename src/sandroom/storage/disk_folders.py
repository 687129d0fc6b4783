"""The folders of rooms' disks: their format, and how any process lists and removes them.

Each is a folder `SANDROOM_HOME/disks/NAME`, private to this user, and locked by the process that
uses it. It has these entries:

    disk.json    its tenant and size
    kept         if present, the disk outlives its process
    unsynced     the id of the boot in which it may have writes that only the page cache holds
    at-risk      if present, the image may have lost writes, since the host had no space for them
    files, used  under a soft quota: the room's files, and their size as the watcher last saw it
    image, placeholder
                 under a hard quota: see disk_image.py

A disk that is neither locked nor kept is garbage, which any process may remove.
"""

import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import NotFoundError, StoreError
from sandroom.api.settings import Settings
from sandroom.api.threads import start_thread
from sandroom.linux import locks
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import start_removal

_NAME = re.compile(r"[0-9a-f]{16}")


class DiskRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of disk.json."""

    format: Literal[1] = 1
    tenant: str
    size: int
    durable: bool = False


class StoredDisk(NamedTuple):
    name: str
    tenant: str  # empty if its record is damaged
    size: int
    used: int  # on the host
    kept: bool


def read_record(folder: Path) -> DiskRecord:
    try:
        return msgspec.json.decode((folder / "disk.json").read_bytes(), type=DiskRecord)
    except (OSError, msgspec.DecodeError) as error:
        raise StoreError(f"The disk in {folder} is damaged: {error}.", "Close its room.") from None


def used_on_host(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return sum((folder / name).stat().st_blocks * 512 for name in ("image", "placeholder"))
    with suppress(FileNotFoundError, ValueError):
        return int((folder / "used").read_bytes())
    return 0


def stop_counting(folder: Path) -> None:
    """Makes `used_on_host` 0 at once, so a tenant need not wait for a removal to get its space."""
    for name in ("placeholder", "used"):
        with suppress(OSError):
            (folder / name).unlink()


def _folders(settings: Settings) -> list[Path]:
    return [path for path in Path(settings.home, "disks").glob("*") if _NAME.fullmatch(path.name)]


def folder_of(settings: Settings, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise NotFoundError(f"There is no disk {name!r:.40}.")
    return Path(settings.home, "disks", name)


def stored_disks(settings: Settings) -> Iterator[StoredDisk]:
    """Lists the disks of all processes on this home."""
    for folder in _folders(settings):
        record, is_kept = DiskRecord(tenant="", size=0), (folder / "kept").exists()
        with suppress(StoreError):
            record = read_record(folder)
        yield StoredDisk(folder.name, record.tenant, record.size, used_on_host(folder), is_kept)


def in_background(work: Callable[[], None]) -> Future[None]:
    try:
        return start_thread(work)
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def start_remover(
    folders: Sequence[Path], held: Sequence[int], user_namespace: int | None = None
) -> subprocess.Popen[bytes]:
    """`held` has the folders' locks, which the new process keeps until they are gone."""
    return start_removal(folders, held, partial(guest_file, "launcher"), user_namespace)


def wait_for_removal(remover: subprocess.Popen[bytes]) -> None:
    if remover.wait():
        logger.warning("A disk was not removed. The next start tries again: %s", remover.args)


def remove_garbage(folders: Sequence[Path]) -> None:
    """Starts to remove those of the folders that are neither kept nor locked."""
    with ExitStack() as opened, logging_failure("Removing unused disks"):
        garbage = {}
        for folder in folders:
            if (folder / "kept").exists():  # its lock stays free for a process that is opening it
                continue
            with suppress(FileNotFoundError):
                lock = opened.enter_context(locks.opened(folder))
                if locks.try_lock(lock) and not (folder / "kept").exists():
                    garbage[folder] = lock
                    stop_counting(folder)
        if garbage:
            remover = start_remover(list(garbage), list(garbage.values()))
            in_background(partial(wait_for_removal, remover))


def sweep(settings: Settings) -> None:
    """Starts to remove the disks that ended processes left, but for kept ones."""
    remove_garbage(_folders(settings))


def discard_disk(settings: Settings, name: str) -> None:
    """Stops keeping a disk. It is removed in the background, or by the process that uses it."""
    folder = folder_of(settings, name)
    (folder / "kept").unlink(missing_ok=True)
    remove_garbage([folder])
