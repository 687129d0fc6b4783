"""Starts rooms on kernels of their own. One that is slow to start comes from a saved state."""

import asyncio
import platform
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import WallUnavailableError
from sandroom.linux.bridges import Interface
from sandroom.linux.ids import USER_ID
from sandroom.linux.programs import digest_of, guest_file
from sandroom.storage import cache
from sandroom.walls.container.driver import ContainerDriver
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import Jail
from sandroom.walls.driver import LaunchConfig, LinuxInstance
from sandroom.walls.jail import addresses, uppers
from sandroom.walls.jail.instance import GuestInstance, SavedState
from sandroom.walls.jail.monitor import Monitor, ScratchFolder

_MAX_READY_STATES = 16
# So that a VM has read these, and gVisor has opened them, before it is saved.
_WARM_UP = ["/bin/bash", "-c", "/usr/bin/true; python -c 'import _sandroom.cells'"]


@dataclass
class _ReadyState:
    """A booted, unused room of one config, saved so that later ones need not boot."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready: SavedState | None = None
    runner: int = 0


def _processor() -> str:
    text = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return cache.digest(platform.machine(), re.findall(r"(?m)^(?:flags|Features).*", text))


async def _destroy_quietly(instance: LinuxInstance) -> None:
    """Destroys an instance and only logs a failure, so that the first error is raised."""
    with logging_failure("Cleaning up after a room that did not start"):
        await instance.destroy()


class JailDriver:
    """The driver of the gVisor and microVM walls. It runs a `Monitor` in a container."""

    short_command_seconds = 0.1

    def __init__(self, container: ContainerDriver, monitor: Monitor, run_folder: Path) -> None:
        self.python = container.python
        self.guarantees = monitor.guarantees(container.guarantees)
        self.file_owner = container.file_owner
        self.system_owner = container.system_owner
        self.environment = container.environment
        self._container = container
        self._system_stamp = container.system_stamp  # a saved room has parts of it in memory
        self._monitor = monitor
        self.run_folder = run_folder
        self._ready_states: dict[
            tuple[LaunchConfig, str, bool], _ReadyState
        ] = {}  # least recently used first

    @cached_property
    def _fixed_versions(self) -> dict[str, str]:
        return {
            **self._monitor.version,
            "CPU": _processor(),
            "Sandroom": digest_of("roomd", "boot", "sudo"),
            "range of ids": str(self.guarantees.root_user),
        }

    def versions(self, config: LaunchConfig) -> Mapping[str, str]:
        return {**self._container.versions(config), **self.restore_conditions(config)}

    def restore_conditions(self, config: LaunchConfig) -> Mapping[str, str]:
        """Gives the versions that must be the same where a room is restored with its memory."""
        return {**self._fixed_versions, "host system": self._system_stamp(config)}

    async def _start_jail(
        self,
        config: LaunchConfig,
        scratch: Path,
        saved: Path | None,
        interfaces: Sequence[Interface],
    ) -> ContainerInstance:
        """Starts the monitor's jail. Saved upper folders are first unpacked by another one."""
        plan = self._monitor.jail(config, scratch, saved)
        if not (saved and (saved / uppers.ARCHIVE).exists()):
            return await self._container.start_jail(config, plan, interfaces)
        tools = {"boot": guest_file("boot")}
        filler = await self._container.start_jail(config, Jail(None, None, tools, fills_disk=True))
        assert filler.disk
        filler.disk.hold()
        try:
            try:
                await uppers.unpack(filler, saved)
            finally:
                await filler.destroy()
            filled = replace(config, disk_name=filler.disk.name)
            return await self._container.start_jail(filled, plan, interfaces)
        finally:
            await filler.disk.release()

    async def restore(
        self, config: LaunchConfig, saved: SavedState | None, interfaces: Sequence[Interface] = ()
    ) -> GuestInstance:
        """Boots an instance, or restores `saved`. A restored one is still frozen."""
        self._container.check_limits(config)
        scratch = ScratchFolder(self.run_folder)
        folder = saved.folder.path if saved else None
        if folder and not interfaces:
            interfaces = addresses.lone_interfaces(folder)
        jail = await self._start_jail(config, scratch.path, folder, interfaces)
        root = 0 if self.guarantees.root_user else USER_ID
        instance = None
        try:
            instance = GuestInstance(self._monitor, jail, config, scratch, root)
            await instance.boot(saved)
        except BaseException:
            await _destroy_quietly(instance or jail)
            raise
        return instance

    async def _prepare(self, instance: GuestInstance, cached: _ReadyState) -> None:
        if instance.config.preload:
            await instance.start_runner()
        await instance.warm_up(_WARM_UP)
        # After a failure, such as a full disk, rooms boot one by one.
        with logging_failure(f"Saving a ready state of {self._monitor.name}"):
            async with instance.quiesced():
                cached.ready = await instance.save(with_root=True)
        if instance.connection.failure:
            raise instance.connection.failure
        cached.runner = instance.runner.number if instance.runner else 0

    async def start(
        self, config: LaunchConfig, interfaces: Sequence[Interface] = ()
    ) -> GuestInstance:
        """Starts an instance, from the config's ready state if there is one.

        The second room of a config is saved as that state before it is handed out. With preload,
        the first is. A kernel that boots quickly has such a state only with preload.
        """
        if not (self._monitor.boots_slowly or config.preload):
            return await self.restore(config, None, interfaces)
        if config.disk_name or config.volumes:  # its files are not those of any ready state
            return await self.restore(config, None, interfaces)
        key = (config, self._system_stamp(config), bool(interfaces))
        known = self._ready_states.pop(key, None)
        cached = self._ready_states[key] = known or _ReadyState()
        if len(self._ready_states) > _MAX_READY_STATES:
            del self._ready_states[next(iter(self._ready_states))]
        if not (known or config.preload):
            return await self.restore(config, None, interfaces)
        instance = None
        try:
            async with cached.lock:
                if not cached.ready:
                    instance = await self.restore(config, None, interfaces)
                    await self._prepare(instance, cached)
                    return instance
                ready = cached.ready
            try:
                instance = await self.restore(config, ready, interfaces)
            except WallUnavailableError:
                with logging_failure(f"Starting {self._monitor.name} from its ready state"):
                    raise
                cached.ready = None
                return await self.restore(config, None, interfaces)
            instance.runner = instance.restored_streams.get(cached.runner)
            await instance.connection.thaw()
            instance.connection.signal_room(signal.SIGCONT)
            return instance
        except BaseException:
            if instance:
                await _destroy_quietly(instance)
            raise

    async def drop_spares(self, which: Callable[[LaunchConfig], bool]) -> None:
        self._ready_states = {
            key: cached for key, cached in self._ready_states.items() if not which(key[0])
        }

    async def close(self) -> None:
        self._ready_states.clear()
