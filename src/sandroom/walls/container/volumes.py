"""Holds the disks of a container's volumes, and has their quotas enforced on it."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack

from sandroom.storage.disk import Disk
from sandroom.storage.disks import Disks
from sandroom.walls.container import plan
from sandroom.walls.container.disk import open_disk
from sandroom.walls.container.watcher import Watch, Watcher
from sandroom.walls.options import VolumeMount


class VolumeDisks:
    """The disks that one container has volumes of. Other containers may have them too."""

    def __init__(self, volumes: Sequence[VolumeMount]) -> None:
        self._volumes = volumes
        self._disks: dict[str, Disk] = {}
        self._watches: list[Watch] = []
        self._held = AsyncExitStack()

    async def hold(self, disks: Disks) -> None:
        for name in dict.fromkeys(volume.disk for volume in self._volumes):
            self._disks[name] = disk = await disks.open(name)
            self._held.push_async_callback(disk.release)

    @property
    def under_soft_quota(self) -> list[Disk]:
        """Those that the container can write to, and that only the watcher bounds."""
        written = {volume.disk for volume in self._volumes if not volume.read_only}
        return [disk for name, disk in self._disks.items() if name in written and not disk.image]

    def open(self, opened: ExitStack) -> dict[str, plan.Source]:
        return {name: open_disk(disk, opened) for name, disk in self._disks.items()}

    def watch(self, watcher: Watcher, pid: int, action: int) -> None:
        for disk in self.under_soft_quota:
            self._watches.append(watch := watcher.watch(pid, None, None, action, disk))
            self._held.callback(watch.end)

    def call_on_failure(self, callback: Callable[[str], None]) -> None:
        """`callback` gets the cause if a disk loses writes, or its quota cannot be held."""
        for watch in self._watches:
            watch.on_failure = callback
        for disk in self._disks.values():
            disk.on_lost.add(callback)
            self._held.callback(disk.on_lost.discard, callback)

    def stops(self) -> int:
        """How many of the container's processes a soft quota has stopped so far."""
        return sum(watch.disk_stops() for watch in self._watches)

    async def release(self) -> None:
        await self._held.aclose()
