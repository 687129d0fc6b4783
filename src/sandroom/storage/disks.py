"""The disks of rooms whose files are not held in memory.

Each is a folder `SANDROOM_HOME/disks/NAME`, private to this user, and locked by the process that
uses it. It has these entries:

    disk.json    its tenant and size
    kept         if present, the disk outlives its process
    unsynced     the id of the boot in which it may have writes that only the page cache holds
    files, used  under a soft quota: the room's files, and their size as the watcher last saw it
    image, placeholder
                 under a hard quota: see disk_image.py

A disk that is neither locked nor kept is garbage, which any process may remove.
"""

import asyncio
import errno
import os
import re
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from sandroom.api.diagnostics import logger, logging_failure
from sandroom.api.errors import (
    ConflictError,
    LimitUnenforceableError,
    NotFoundError,
    StoreError,
)
from sandroom.api.settings import Settings
from sandroom.api.threads import in_own_thread, run_to_completion, start_thread
from sandroom.linux import libc, locks
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import start_removal
from sandroom.storage import disk_image
from sandroom.storage.disk_image import DiskImage
from sandroom.storage.disk_reserve import Reserve, host_is_full

HARD = "hard quota: an ext4 image on a loop device"
SOFT = "soft quota: a watcher of a folder, which stops the processes that write past it"
# These can hold an overlay's upper folder, and count their free space as it is written.
_HOLDS_FOLDERS = {0xEF53: "ext4", 0x58465342: "xfs", 0x9123683E: "btrfs", 0xF2F52010: "f2fs"}
_HOLDS_IMAGES = _HOLDS_FOLDERS | {0x794C7630: "overlay", 0x2FC12FC1: "zfs"}
_NAME = re.compile(r"[0-9a-f]{16}")
_LAUNCHER = partial(guest_file, "launcher")
_UNMOUNT_TIMEOUT = 60
_EXIT_GRACE = 0.25  # seconds that an exiting process waits for removals, which go on without it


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


def _read_record(folder: Path) -> DiskRecord:
    try:
        return msgspec.json.decode((folder / "disk.json").read_bytes(), type=DiskRecord)
    except (OSError, msgspec.DecodeError) as error:
        raise StoreError(f"The disk in {folder} is damaged: {error}.", "Close its room.") from None


def _used_on_host(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return sum((folder / name).stat().st_blocks * 512 for name in ("image", "placeholder"))
    with suppress(FileNotFoundError, ValueError):
        return int((folder / "used").read_bytes())
    return 0


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise host_is_full("The disk of SANDROOM_HOME is full.") from None
        raise StoreError(f"The room's disk cannot be set up: {error}.") from None


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _fsync(*paths: Path) -> None:
    for path in paths:
        with locks.opened(path) as fd:
            os.fsync(fd)


def _folders(settings: Settings) -> list[Path]:
    return [path for path in Path(settings.home, "disks").glob("*") if _NAME.fullmatch(path.name)]


def _folder(settings: Settings, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise NotFoundError(f"There is no disk {name!r:.40}.")
    return Path(settings.home, "disks", name)


def stored_disks(settings: Settings) -> Iterator[StoredDisk]:
    """Lists the disks of all processes on this home."""
    for folder in _folders(settings):
        record, is_kept = DiskRecord(tenant="", size=0), (folder / "kept").exists()
        with suppress(StoreError):
            record = _read_record(folder)
        yield StoredDisk(folder.name, record.tenant, record.size, _used_on_host(folder), is_kept)


def _in_background(work: Callable[[], None]) -> Future[None]:
    try:
        return start_thread(work)
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _wait_for_removal(remover: subprocess.Popen[bytes]) -> None:
    if remover.wait():
        logger.warning("A disk was not removed. The next start tries again: %s", remover.args)


def _remove_garbage(folders: Sequence[Path]) -> None:
    with ExitStack() as opened, logging_failure("Removing unused disks"):
        garbage = {}
        for folder in folders:
            if (folder / "kept").exists():  # its lock stays free for a process that is opening it
                continue
            with suppress(FileNotFoundError):
                lock = opened.enter_context(locks.opened(folder))
                if locks.try_lock(lock) and not (folder / "kept").exists():
                    garbage[folder] = lock
        if garbage:
            remover = start_removal(list(garbage), list(garbage.values()), _LAUNCHER)
            _in_background(partial(_wait_for_removal, remover))


def sweep(settings: Settings) -> None:
    """Starts to remove the disks that ended processes left, but for kept ones."""
    _remove_garbage(_folders(settings))


def discard_disk(settings: Settings, name: str) -> None:
    """Stops keeping a disk. It is removed in the background, or by the process that uses it."""
    folder = _folder(settings, name)
    (folder / "kept").unlink(missing_ok=True)
    _remove_garbage([folder])


class Disk:
    """A disk that this process has locked. Each `create`, `open` and `hold` needs a `release`."""

    def __init__(self, owner: "Disks", folder: Path, record: DiskRecord, lock: int) -> None:
        self.name = folder.name
        self.folder = folder
        self.tenant = record.tenant
        self.size = record.size
        self.durable = record.durable
        self.reserve = owner.reserve.size  # what it must leave free on the host
        self.image: DiskImage | None = None  # None under a soft quota
        self.is_empty = True  # no instance has started on it
        # The instance that runs on the disk sets these.
        self.on_lost: Callable[[str], None] | None = None
        self.update_used: Callable[[], Awaitable[None]] | None = None
        self.stops: Callable[[], int] = int  # how often a soft quota has stopped its processes
        self._owner = owner
        self._descriptors = [lock]
        self._holds = 1

    @property
    def mechanism(self) -> str:
        return HARD if self.image else SOFT

    @property
    def files(self) -> Path:
        """Where the host finds the disk's files. They are hostile: follow no symlink in them."""
        if self.image:
            return Path(f"/proc/{os.getpid()}/fd/{self.image.root}")
        return self.folder / "files"

    @property
    def is_kept(self) -> bool:
        return (self.folder / "kept").exists()

    def used(self) -> int:
        """Under a soft quota this is the last reading, which `update_used` renews."""
        return self.image.used() if self.image else _used_on_host(self.folder)

    def keep(self) -> None:
        """Makes the disk outlive this process, and a crash. It blocks for a few fsyncs."""
        if self.is_kept:
            return
        if self.durable:
            _fsync(self.folder / ("image" if self.image else "files"))
        else:
            self._mark_unsynced()
        _fsync(self.folder / "disk.json")
        (self.folder / "kept").touch(0o600)
        _fsync(self.folder, self.folder.parent)

    def discard(self) -> None:
        """Stops keeping the disk. It is removed in the background, after its last release."""
        if self._holds:
            (self.folder / "kept").unlink(missing_ok=True)
        else:
            discard_disk(self._owner.settings, self.name)

    def hold(self) -> None:
        """Keeps the disk locked after its instance is destroyed, for another one to start on."""
        self._holds += 1

    async def release(self, mounts: int | None = None) -> None:
        """Ends one hold. The last one unlocks a kept disk, and starts to remove any other.

        `mounts` is the mount namespace of an instance that has ended, which this closes. Unmounting
        can take seconds, so it is waited for only if the disk may be used again.
        """
        await run_to_completion(self._release(mounts))

    async def _release(self, mounts: int | None) -> None:
        if mounts is not None:
            if self._holds > 1 or self.is_kept:
                await asyncio.wrap_future(_in_background(partial(locks.close, mounts)))
            else:
                self._descriptors.append(mounts)
        self._holds -= 1
        if not self._holds:
            await self._owner.finish(self)

    def _mark_unsynced(self) -> None:
        (self.folder / "unsynced").write_text(_boot_id())
        _fsync(self.folder / "unsynced", self.folder)

    def _sync_and_close(self) -> None:
        try:
            with locks.opened(self.files) as files:
                libc.sync_file_system(files)
            if self.image:
                self._close(keeping=2)  # which unmounts it
                _fsync(self.folder / "image")
            (self.folder / "unsynced").unlink(missing_ok=True)
            _fsync(self.folder)
        finally:
            self._close()

    def _close(self, keeping: int = 0) -> None:
        while len(self._descriptors) > keeping:
            locks.close(self._descriptors.pop())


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
        self._handovers: set[Future[None]] = set()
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
            self._mount(disk)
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
        folder = _folder(self.settings, name)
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
            if disk.on_lost:
                disk.on_lost(cause)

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
                    return Disk(self, folder, record, lock)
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
            self._mount(disk)
        except (FileNotFoundError, PermissionError):
            if self._file_system not in _HOLDS_FOLDERS:
                raise
            disk._close(keeping=1)
            (disk.folder / "image").unlink()
            return False
        return True

    def _mount(self, disk: Disk) -> None:
        image = locks.open(disk.folder / "image", os.O_RDWR | os.O_CREAT)
        disk._descriptors.append(image)
        # A loop device shares this lock for as long as it has the file. After its process dies,
        # that is until the kernel has written everything out. Two mounts would corrupt the image.
        deadline = time.monotonic() + _UNMOUNT_TIMEOUT
        while not locks.try_lock(image):
            if time.monotonic() > deadline:
                raise ConflictError(f"The disk {disk.name} is still mounted.", "Try again later.")
            time.sleep(0.01)
        if disk.is_empty:
            disk_image.write_empty(image, disk.size, has_journal=disk.durable)
        disk.image = DiskImage(disk.folder, image, disk.size, disk._descriptors.append)

    def _reopen(self, folder: Path) -> Disk:
        with ExitStack() as undo:
            if not (folder / "kept").exists():
                raise NotFoundError(f"There is no kept disk {folder.name}.")
            lock = locks.open(folder)
            undo.callback(locks.close, lock)
            if not locks.try_lock(lock):
                raise ConflictError(f"Another process is using the disk {folder.name}.")
            if not (folder / "kept").exists():
                raise NotFoundError(f"There is no kept disk {folder.name}.")
            if os.fstat(lock).st_uid != self._folder_owner[0]:
                raise StoreError(
                    f"The disk in {folder} was made with other ids.", "Close its room."
                )
            disk = Disk(self, folder, _read_record(folder), lock)
            undo.pop_all()
            undo.callback(disk._close)
            disk.is_empty = False
            unsynced = folder / "unsynced"
            if unsynced.exists() and unsynced.read_text() != _boot_id():
                raise StoreError(
                    f"The disk {disk.name} was not written out before this machine went down.",
                    "Close its room. One with keep=True survives that.",
                )
            if not (disk.durable or unsynced.exists()):
                disk._mark_unsynced()
            if (folder / "image").exists():
                self._mount(disk)
            undo.pop_all()
        return disk

    async def finish(self, disk: Disk) -> None:
        """Called after a disk's last release."""
        del self._open[disk.name]
        if disk.image:
            self.reserve.remove(disk.image)
        if not disk.is_kept:
            self._remove(disk)
            return
        self._changing[disk.name] = closing = _in_background(disk._sync_and_close)
        try:
            await asyncio.wrap_future(closing)
        finally:
            del self._changing[disk.name]
        if not disk.is_kept:  # it was discarded meanwhile
            discard_disk(self.settings, disk.name)

    def _remove(self, disk: Disk) -> None:
        """Hands the disk to a process of its own, so that not even an exit waits for it."""
        handed_over: Future[None] = Future()

        def remove() -> None:
            with logging_failure(f"Removing {disk.folder}"):
                try:
                    remover = start_removal(
                        [disk.folder], disk._descriptors, _LAUNCHER, self._user_namespace
                    )
                finally:
                    handed_over.set_result(None)
                    disk._close()
                _wait_for_removal(remover)

        pending = ((self._handovers, handed_over), (self._removals, _in_background(remove)))
        for futures, future in pending:
            futures.add(future)
            future.add_done_callback(futures.discard)

    async def close(self) -> None:
        """Releases the disks that are still held."""
        for disk in list(self._open.values()):
            while disk._holds:
                with logging_failure(f"Releasing {disk.folder}"):
                    await disk.release()
        # This blocks the loop, since no thread can be started while the interpreter exits.
        wait(self._handovers.copy())
        wait(self._removals.copy(), _EXIT_GRACE)
