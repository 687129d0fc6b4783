"""Keeps the memory of a gVisor or microVM room in the blob store, and gets it out again."""

import hmac
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from sandroom.api.checkpoints import (
    FIXED_LIMITS,
    MAX_PARTS,
    Checkpoint,
    HostState,
    Shape,
    cannot_restore,
    describe_mounts,
)
from sandroom.api.errors import ImageError
from sandroom.api.images import Contents
from sandroom.api.settings import Settings, printable
from sandroom.api.threads import finish_in_thread
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.snapshots.capturing import refuse_secrets
from sandroom.rooms.snapshots.host_state import adopt_host_state, save_host_state
from sandroom.rooms.snapshots.layers import Layers
from sandroom.walls.driver import LaunchConfig, LinuxDriver
from sandroom.walls.jail.driver import JailDriver
from sandroom.walls.jail.instance import GuestInstance, SavedState
from sandroom.walls.jail.monitor import ScratchFolder

_CHUNK = 4 << 20


class RestoreSource(NamedTuple):
    """All that a driver and the host need to start a room from saved memory."""

    config: LaunchConfig
    saved: SavedState
    host_state: HostState

    async def adopt_processes(self, opened: OpenLinuxRoom) -> None:
        """Gives a restored room the saved one's processes and interpreters, and thaws roomd."""
        instance = opened.room.instance
        assert isinstance(instance, GuestInstance)
        with instance.connection.holding_back():
            adopt_host_state(opened, instance, self.host_state)
            await instance.connection.thaw()


def _chunks_without_secrets(secrets: Sequence[str], file: IO[bytes]) -> Iterator[bytes]:
    """Yields the file's chunks, and raises if it holds a secret.

    The file is read, not mapped, since the monitor may still be able to shorten it.
    """
    overlap, tail = max((len(secret.encode()) for secret in secrets), default=0), b""
    while chunk := file.read(_CHUNK):
        if secrets:
            refuse_secrets(tail + chunk, secrets)
            tail = chunk[-overlap:]
        yield chunk


async def _freeze(opened: OpenLinuxRoom) -> RestoreSource:
    """Saves the memory of a room that is paused."""
    instance = opened.room.instance
    assert isinstance(instance, GuestInstance)
    saved = await instance.save()
    return RestoreSource(opened.room.config, saved, save_host_state(opened, instance))


class Checkpoints:
    """Stores and loads checkpoints.

    runsc and QEMU trust what they restore, so they get only what this installation has sealed with
    its HMAC key.
    """

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self._settings = settings
        self._layers = layers
        self._blob_store = layers.blob_store

    @cached_property
    def _key(self) -> bytes:
        if self._settings.seal_key:
            return self._settings.seal_key.encode()
        path = self._settings.folder("store") / "seal.key"
        with self._blob_store.temporary_file() as draft, suppress(FileExistsError):
            with draft.open("w") as file:
                file.write(os.urandom(32).hex())
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
        return path.read_bytes()

    def _seal(self, checkpoint: Checkpoint) -> str:
        text = msgspec.json.encode(replace(checkpoint, seal=""), order="deterministic")
        return hmac.new(self._key, text, "sha256").hexdigest()

    def _is_sealed(self, checkpoint: Checkpoint) -> bool:
        return hmac.compare_digest(checkpoint.seal.encode(), self._seal(checkpoint).encode())

    def with_base(self, checkpoint: Checkpoint, base: Contents) -> Checkpoint:
        """Puts a checkpoint on other layers that show the same files. A bad seal stays bad."""
        moved = replace(checkpoint, base=base)
        return replace(moved, seal=self._seal(moved) if self._is_sealed(checkpoint) else "")

    def _store_parts(self, folder: Path, secrets: Sequence[str]) -> dict[str, str]:
        """Adds the saved files to the blob store. The monitor wrote them, so they are hostile."""
        parts = {}
        for name in sorted(os.listdir(folder))[:MAX_PARTS]:
            fd = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise ImageError("The room's memory was not saved as files.")
                parts[name] = self._blob_store.add(_chunks_without_secrets(secrets, file))
        return parts

    async def _save(self, opened: OpenLinuxRoom) -> tuple[Contents, RestoreSource]:
        """Saves the room's files and its memory, both at the same moment."""
        frozen: list[RestoreSource] = []

        async def save_memory() -> None:
            frozen.append(await _freeze(opened))

        contents = await self._layers.capture(opened.room, meanwhile=save_memory)
        return contents, frozen[0]

    async def save_for_fork(self, opened: OpenLinuxRoom) -> tuple[Contents | None, RestoreSource]:
        """Gives what a fork starts on, and its memory. Call it inside `blob_store.in_use()`."""
        room = opened.room
        if not room.config.on_disk:
            async with room.paused():
                return room.record.contents, await _freeze(opened)
        contents, source = await self._save(opened)
        trees = await self._layers.trees(contents)  # the packages' layers are among them now
        config = replace(
            room.config,
            trees=trees,
            layers=(),
            hard_links=bool(contents.hard_links),
            disk_name=None,
        )
        return contents, source._replace(config=config)

    async def capture(self, opened: OpenLinuxRoom) -> tuple[Contents, Checkpoint]:
        """Stores the room's files and its memory."""
        contents, source = await self._save(opened)
        return contents, await self._store(opened.room, contents, source)

    async def capture_last(self, opened: OpenLinuxRoom, retire: Callable[[], None]) -> Checkpoint:
        """Stores the memory of a room whose files stay on its disk, to be restored on that disk.

        The memory fits only the files of that moment, so `retire` ends the room within the pause.
        """
        async with opened.room.paused():
            source = await _freeze(opened)
            retire()
        return await self._store(opened.room, opened.room.exec_defaults.contents, source)

    async def _store(
        self, room: LinuxRoom, contents: Contents, source: RestoreSource
    ) -> Checkpoint:
        driver, (config, saved, host_state) = room.driver, source
        assert isinstance(driver, JailDriver)
        parts = await finish_in_thread(self._store_parts, saved.folder.path, room.unsavable_values)
        saved.folder.remove()
        shape = Shape(
            **{name: getattr(config, name) for name in FIXED_LIMITS},
            mounts=describe_mounts(config.mounts),
            writable_usr=bool(config.system_layer),
            preload=config.preload,
            on_disk=config.on_disk,
        )
        checkpoint = Checkpoint(
            parts=parts,
            base=contents if config.on_disk else await self._layers.lower(room),
            shape=shape,
            versions=dict(driver.restore_conditions(config)),
            next_stream=saved.next_stream,
            host_state=host_state,
        )
        checkpoint = msgspec.json.decode(msgspec.json.encode(checkpoint), type=Checkpoint)
        return replace(checkpoint, seal=self._seal(checkpoint))

    def _link_parts(self, checkpoint: Checkpoint, folder: Path) -> None:
        for name, digest in checkpoint.parts.items():
            try:
                blob = self._blob_store.checked(digest)
                blob.chmod(0o644)  # safe, since the blob store's folder is private
            except ImageError:
                raise cannot_restore("it is damaged") from None
            os.link(blob, folder / name)

    async def load(
        self, checkpoint: Checkpoint, driver: LinuxDriver, config: LaunchConfig
    ) -> RestoreSource:
        """Checks a checkpoint's versions and seal, and links its files into a scratch folder."""
        if not isinstance(driver, JailDriver):
            raise cannot_restore("its wall has no memory to restore")
        if config.on_disk != checkpoint.shape.on_disk:
            raise cannot_restore(f"its files were {'in memory' if config.on_disk else 'on disk'}")
        for name, version in driver.restore_conditions(config).items():
            if (saved := checkpoint.versions.get(name)) != version:
                both = printable(f"{saved!s:.80}, and here it is {version}")
                raise cannot_restore(f"it was saved with another {name} ({both})")
        if not self._is_sealed(checkpoint):
            raise cannot_restore(
                "it was changed, or is from an installation with another SANDROOM_SEAL_KEY"
            )
        folder = ScratchFolder(driver.run_folder)
        await finish_in_thread(self._link_parts, checkpoint, folder.path)
        return RestoreSource(
            config, SavedState(folder, checkpoint.next_stream), checkpoint.host_state
        )
