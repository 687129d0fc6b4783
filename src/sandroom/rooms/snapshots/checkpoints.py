"""Keeps the memory of a gVisor or microVM room in the blob store, and gets it out again."""

import asyncio
import hmac
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from sandroom.api.checkpoints import MAX_PARTS, Carried, Checkpoint, Shape
from sandroom.api.errors import ImageError, SnapshotError
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.api.specs import Mount, RoomSpec
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.snapshots import continuity
from sandroom.rooms.snapshots.layers import Layers, refuse_secrets
from sandroom.walls.driver import LaunchConfig
from sandroom.walls.jail.driver import JailDriver
from sandroom.walls.jail.instance import GuestInstance, Saved
from sandroom.walls.jail.monitor import Folder

_FIXED_LIMITS = ("memory", "cpus", "processes", "disk")
_CHUNK = 4 << 20


class Resumption(NamedTuple):
    config: LaunchConfig
    saved: Saved
    carried: Carried


def refusal(cause: str) -> SnapshotError:
    return SnapshotError(
        f"The snapshot's memory cannot be restored: {cause}.",
        "Its files still can: pass files_only=True.",
    )


def _described(mounts: Sequence[Mount]) -> list[str]:
    return [f"{mount.target}:{mount.mode}" for mount in mounts]


def _without(secrets: Sequence[str], file: IO[bytes]) -> Iterator[bytes]:
    """Read, not mapped: the monitor may still be able to shorten the file."""
    overlap, tail = max((len(secret.encode()) for secret in secrets), default=0), b""
    while chunk := file.read(_CHUNK):
        if secrets:
            refuse_secrets(tail + chunk, secrets)
            tail = chunk[-overlap:]
        yield chunk


async def freeze(room: LinuxRoom) -> Resumption:
    """While the room is paused."""
    instance = room.instance
    assert isinstance(instance, GuestInstance)
    saved = await instance.save()
    return Resumption(room.config, saved, continuity.describe(room, instance))


def shaped(spec: RoomSpec, shape: Shape) -> RoomSpec:
    """With the limits and modules that the saved room had."""
    wanted = spec.limits.resolve()
    for name in _FIXED_LIMITS:
        if getattr(spec.limits, name) is not None and getattr(wanted, name) != getattr(shape, name):
            raise refusal(f"it had another limits.{name}")
    if _described(spec.mounts) != shape.mounts:
        raise refusal(f"it needs the mounts that it had ({', '.join(shape.mounts) or 'none'})")
    if spec.packages or spec.preload not in ((), shape.preload):
        raise refusal("packages= and preload= cannot be added to it")
    changed = {
        n: getattr(shape, n) for n in _FIXED_LIMITS if getattr(shape, n) != getattr(wanted, n)
    }
    limits = replace(spec.limits, **{name: value or "unlimited" for name, value in changed.items()})
    return replace(spec, limits=limits, preload=shape.preload)


class Checkpoints:
    """runsc and QEMU trust what they restore, so they get only what this installation sealed."""

    def __init__(self, settings: Settings, layers: Layers) -> None:
        self._settings = settings
        self._layers = layers
        self._blob_store = layers.blob_store

    @cached_property
    def _key(self) -> bytes:
        if self._settings.seal_key:
            return self._settings.seal_key.encode()
        path = self._settings.folder("store") / "seal.key"
        with self._blob_store.draft() as draft, suppress(FileExistsError):
            with draft.open("w") as file:
                file.write(os.urandom(32).hex())
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
        return path.read_bytes()

    def _seal(self, checkpoint: Checkpoint) -> str:
        text = msgspec.json.encode(replace(checkpoint, seal=""), order="deterministic")
        return hmac.new(self._key, text, "sha256").hexdigest()

    def _copy_in(self, folder: Path, secrets: Sequence[str]) -> dict[str, str]:
        """The monitor wrote the folder, so anything may be in it."""
        parts = {}
        for name in sorted(os.listdir(folder))[:MAX_PARTS]:
            with open(
                os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise ImageError("The room's memory was not saved as files.")
                parts[name] = self._blob_store.add(_without(secrets, file))
        return parts

    async def capture(self, room: LinuxRoom, wall: JailDriver) -> tuple[Contents, Checkpoint]:
        """Files and memory, of one moment."""
        frozen: list[Resumption] = []

        async def save_memory() -> None:
            frozen.append(await freeze(room))

        contents = await self._layers.capture(room, meanwhile=save_memory)
        (config, saved, carried), before = frozen[0], room.exec_defaults.contents
        parts = await asyncio.to_thread(self._copy_in, saved.folder.path, room.audit.hidden)
        saved.folder.remove()
        shape = Shape(
            **{name: getattr(config, name) for name in _FIXED_LIMITS},
            mounts=_described(config.mounts),
            writable_usr=bool(config.system_layer),
            preload=config.preload,
        )
        checkpoint = Checkpoint(
            parts=parts,
            base=replace(before, layers=contents.layers[:-1]),
            shape=shape,
            versions=dict(wall.versions(config)),
            next_stream=saved.next_stream,
            carried=carried,
        )
        checkpoint = msgspec.json.decode(msgspec.json.encode(checkpoint), type=Checkpoint)
        return contents, replace(checkpoint, seal=self._seal(checkpoint))

    def _lay_out(self, checkpoint: Checkpoint, folder: Path) -> None:
        for name, digest in checkpoint.parts.items():
            try:
                (blob := self._blob_store.checked(digest)).chmod(
                    0o644
                )  # the blob store's folder is private
            except ImageError:
                raise refusal("it is damaged") from None
            os.link(blob, folder / name)

    async def resumption(
        self, checkpoint: Checkpoint, wall: JailDriver, config: LaunchConfig
    ) -> Resumption:
        for name, version in wall.versions(config).items():
            if checkpoint.versions.get(name) != version:
                raise refusal(f"it was saved with another {name}")
        if not hmac.compare_digest(checkpoint.seal.encode(), self._seal(checkpoint).encode()):
            raise refusal(
                "it was changed, or is from an installation with another SANDROOM_SEAL_KEY"
            )
        folder = Folder(wall.run_folder)
        await asyncio.to_thread(self._lay_out, checkpoint, folder.path)
        return Resumption(config, Saved(folder, checkpoint.next_stream), checkpoint.carried)
