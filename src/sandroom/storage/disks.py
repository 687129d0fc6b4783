"""Makes and opens the disks of rooms whose files are not held in memory."""

import asyncio
import errno
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import ConflictError, LimitUnenforceableError, NotFoundError, StoreError
from sandroom.api.settings import Settings
from sandroom.api.threads import in_own_thread, run_to_completion
from sandroom.linux import libc, locks
from sandroom.storage import disk_image
from sandroom.storage.disk import Disk
from sandroom.storage.disk_folders import (
    DiskRecord,
    folder_of,
    in_background,
    read_record,
    start_remover,
    stop_counting,
    wait_for_removal,
)
from sandroom.storage.disk_reserve import Reserve, host_is_full

# These can hold an overlay's upper folder, and count their free space as it is written.
_HOLDS_FOLDERS = {0xEF53: "ext4", 0x58465342: "xfs", 0x9123683E: "btrfs", 0xF2F52010: "f2fs"}
_HOLDS_IMAGES = _HOLDS_FOLDERS | {0x794C7630: "overlay", 0x2FC12FC1: "zfs"}
_EXIT_GRACE = 0.25  # seconds that an exiting process waits for removals, which go on without it


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise host_is_full("The disk of SANDROOM_HOME is full.") from None
        raise StoreError(f"The room's disk cannot be set up: {error}.") from None


def _check_kept(folder: Path) -> None:
    if not (folder / "kept").exists():
        raise NotFoundError(f"There is no kept disk {folder.name}.")


class Disks:
    """Makes and opens this process's disks. It belongs to one event loop."""

    def __init__(self, settings: Settings, user_namespace: int, owner: tuple[int, int]) -> None:
        """`user_namespace` holds the rooms' ids. `owner` is their root, or an ordinary user."""
        self.settings = settings
        self.folder = settings.folder("disks")
        self.reserve = Reserve(settings, self.folder)
        self._user_namespace = user_namespace
        self._file_owner = owner
        # Root gives a disk's folder to an id that no mount maps. So a room that is given a mount of
        # the whole home can neither reach an image, nor plant one.
        self._folder_owner = owner if os.geteuid() else (owner[0] + 1, owner[1] + 1)
        self._file_system = libc.file_system_type(str(self.folder))
        self._open: dict[str, Disk] = {}
        self._changing: dict[str, Future[None]] = {}  # those that are being opened or closed
        self._handovers: set[Future[None]] = set()  # removals whose process has not started yet
        self._removals: set[Future[None]] = set()

    @cached_property
    def _has_images(self) -> bool:
        """Whether this account can mount an image here. It blocks while it tries a small one."""
        if os.geteuid() or not self.settings.loop_devices:
            return False
        if self._file_system not in _HOLDS_IMAGES or not disk_image.find_mkfs():
            return False
        disk = self._make_folder(DiskRecord(tenant="", size=1 << 20))
        try:
            disk.mount_image()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            logger.debug("Disks get a soft quota, since no image can be mounted: %s", error)
            return False
        finally:
            self._remove(disk)
        return True

    async def are_available(self) -> bool:
        """Whether the home is on a file system that can hold a disk."""
        if self._file_system in _HOLDS_FOLDERS:
            return True
        with _explaining_failure():
            return await asyncio.to_thread(lambda: self._has_images)

    def _unavailable(self) -> LimitUnenforceableError:
        return LimitUnenforceableError(
            f"The file system of {self.settings.home} cannot hold a room's disk.",
            f"Put SANDROOM_HOME on one of {', '.join(_HOLDS_FOLDERS.values())}; in Docker, on a "
            'volume. Or use storage="memory".',
        )

    async def create(self, tenant: str, size: int | None, *, durable: bool = False) -> Disk:
        """Makes an empty disk. With no size, it is as large as the host's."""
        space = os.statvfs(self.folder)
        largest = min(space.f_blocks * space.f_frsize, disk_image.LARGEST)
        record = DiskRecord(tenant=tenant, size=min(size or largest, largest), durable=durable)
        self.reserve.check_space()
        return await self._acquire(partial(self._create, record))

    async def open(self, name: str) -> Disk:
        """Returns a disk that this process holds already, or else a kept one."""
        folder = folder_of(self.settings, name)
        while changing := self._changing.get(name):
            await asyncio.wait([asyncio.wrap_future(changing)])
        if disk := self._open.get(name):
            disk.hold()
            return disk
        self._changing[name] = opening = Future[None]()
        try:
            return await self._acquire(partial(self._reopen, folder))
        finally:
            del self._changing[name]
            opening.set_result(None)

    async def _acquire(self, get: Callable[[], Disk]) -> Disk:
        """Runs `get` on a thread. If the caller is cancelled, the disk is released again."""
        loop, disks = asyncio.get_running_loop(), list[Disk]()

        def lose(disk: Disk, cause: str) -> None:
            for callback in disk.on_lost.copy():
                callback(cause)

        async def acquire() -> None:
            with _explaining_failure():
                disks.append(disk := await in_own_thread(get))
            self._open[disk.name] = disk
            if disk.image:
                self.reserve.add(disk.image, lambda why: loop.call_soon_threadsafe(lose, disk, why))

        try:
            await run_to_completion(acquire())
        except BaseException:
            if disks:
                await disks[0].release()
            raise
        return disks[0]

    def _make_folder(self, record: DiskRecord) -> Disk:
        while True:  # another process's sweep can take a folder before it is locked
            (folder := self.folder / os.urandom(8).hex()).mkdir(0o700)
            with suppress(FileNotFoundError):
                lock = locks.open(folder)
                if locks.try_lock(lock) and folder.exists():
                    return Disk(folder, record, lock, self.reserve, self._finish)
                locks.close(lock)

    def _create(self, record: DiskRecord) -> Disk:
        if not self._has_images and self._file_system not in _HOLDS_FOLDERS:
            raise self._unavailable()
        disk = self._make_folder(record)
        try:
            os.chown(disk.folder, *self._folder_owner)
            (disk.folder / "disk.json").write_bytes(msgspec.json.encode(record))
            if not (self._has_images and self._try_mount(disk)):
                # A room's files must not inherit the home's default ACL, or its group.
                with suppress(OSError):
                    os.removexattr(disk.folder, "system.posix_acl_default")
                disk.files.mkdir()
                (disk.folder / "used").write_text("0")
            os.chown(disk.files, *self._file_owner)
            os.chmod(disk.files, 0o755)
        except BaseException:
            self._remove(disk)
            raise
        return disk

    def _try_mount(self, disk: Disk) -> bool:
        """Returns False if no loop device is left, as in a container that sees only a few."""
        try:
            disk.mount_image()
        except (FileNotFoundError, PermissionError):
            if self._file_system not in _HOLDS_FOLDERS:
                raise
            disk.unmount()
            (disk.folder / "image").unlink()
            return False
        return True

    def _reopen(self, folder: Path) -> Disk:
        # The lock of a disk that is not kept stays free, for the process that is removing it.
        _check_kept(folder)
        lock = locks.open(folder)
        try:
            if not locks.try_lock(lock):
                raise ConflictError(f"Another process is using the disk {folder.name}.")
            _check_kept(folder)
            if os.fstat(lock).st_uid != self._folder_owner[0]:
                raise StoreError(
                    f"The disk in {folder} was made with other ids.", "Close its room."
                )
            disk = Disk(folder, read_record(folder), lock, self.reserve, self._finish)
        except BaseException:
            locks.close(lock)
            raise
        try:
            disk.resume()
        except BaseException:
            disk.close()
            raise
        return disk

    async def _finish(self, disk: Disk) -> None:
        """Removes a disk that has no hold left. A kept one is written out and unlocked."""
        del self._open[disk.name]
        if disk.image:
            self.reserve.remove(disk.image)
        if not disk.is_kept:
            stop_counting(disk.folder)
            self._remove(disk)
            return
        self._changing[disk.name] = closing = in_background(disk.sync_and_close)
        try:
            await asyncio.wrap_future(closing)
        finally:
            del self._changing[disk.name]
        if not disk.is_kept:  # it was discarded meanwhile
            disk.discard()

    def _remove(self, disk: Disk) -> None:
        """Hands the disk to a process of its own, so that not even an exit waits for it."""
        handed_over: Future[None] = Future()

        def remove() -> None:
            with logging_failure(f"Removing {disk.folder}"):
                try:
                    remover = start_remover([disk.folder], disk.descriptors, self._user_namespace)
                finally:
                    handed_over.set_result(None)
                    disk.close()
                wait_for_removal(remover)

        pending = ((self._handovers, handed_over), (self._removals, in_background(remove)))
        for futures, future in pending:
            futures.add(future)
            future.add_done_callback(futures.discard)

    async def close(self) -> None:
        """Releases the disks that are still held."""
        for disk in list(self._open.values()):
            while disk.holds:
                with logging_failure(f"Releasing {disk.folder}"):
                    await disk.release()
        # This blocks the loop, since no thread can be started while the interpreter exits.
        wait(self._handovers.copy())
        wait(self._removals.copy(), _EXIT_GRACE)
