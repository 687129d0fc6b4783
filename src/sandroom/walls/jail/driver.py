"""Starts rooms on kernels of their own: from a saved, ready state, once one is worth having."""

import asyncio
import platform
import re
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import WallUnavailableError
from sandroom.linux.ids import USER_ID
from sandroom.linux.programs import digest_of
from sandroom.storage import cache
from sandroom.walls.container.driver import ContainerDriver
from sandroom.walls.driver import LaunchConfig, LinuxInstance
from sandroom.walls.jail.instance import GuestInstance, Saved
from sandroom.walls.jail.monitor import Folder, Monitor

_KINDS = 16
# So that a VM has read these, and gVisor has opened them, before it is saved.
_WARM_UP = ["/bin/bash", "-c", "/usr/bin/true; python -c 'import _sandroom.cells'"]


@dataclass
class _Kind:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready: Saved | None = None
    runner: int = 0


def _processor() -> str:
    text = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return cache.digest(platform.machine(), re.findall(r"(?m)^(?:flags|Features).*", text))


async def _abandon(instance: LinuxInstance) -> None:
    """A failure here is only logged, so that the caller hears why the room did not start."""
    with logging_failure("Cleaning up after a room that did not start"):
        await instance.destroy()


class JailDriver:
    short_command_seconds = 0.1

    def __init__(self, container: ContainerDriver, monitor: Monitor, run_folder: Path) -> None:
        self.python = container.python
        self.guarantees = monitor.guarantees(container.guarantees)
        self.file_owner = container.file_owner
        self.system_owner = container.system_owner
        self.environment = container.environment
        self._container = container
        self._system = container.system_stamp  # a saved room has parts of it in its memory
        self._monitor = monitor
        self.run_folder = run_folder
        self._kinds: dict[tuple[LaunchConfig, str], _Kind] = {}  # least recently used first

    @cached_property
    def _fixed_versions(self) -> dict[str, str]:
        return {
            **self._monitor.version,
            "CPU": _processor(),
            "Sandroom": digest_of("roomd", "boot"),
            "range of ids": str(self.guarantees.root_user),
        }

    def versions(self, config: LaunchConfig) -> Mapping[str, str]:
        return {**self._container.versions(config), **self.restore_conditions(config)}

    def restore_conditions(self, config: LaunchConfig) -> Mapping[str, str]:
        """Gives the versions that must be the same where a room is restored with its memory."""
        return {**self._fixed_versions, "host system": self._system(config)}

    async def restore(self, config: LaunchConfig, saved: Saved | None) -> GuestInstance:
        """It is frozen, if it was saved."""
        self._container.check_limits(config)
        scratch = Folder(self.run_folder)
        plan = self._monitor.jail(config, scratch.path, saved.folder.path if saved else None)
        jail = await self._container.start_jail(config, plan)
        root = 0 if self.guarantees.root_user else USER_ID
        instance = None
        try:
            instance = GuestInstance(self._monitor, jail, config, scratch, root)
            await instance.boot(saved)
        except BaseException:
            await _abandon(instance or jail)
            raise
        return instance

    async def _prepare(self, instance: GuestInstance, kind: _Kind) -> None:
        if instance.config.preload:
            await instance.start_runner()
        await instance.warm_up(_WARM_UP)
        # After a failure, such as a full disk, rooms boot one by one.
        with logging_failure(f"Saving a ready state of {self._monitor.name}"):
            async with instance.still():
                kind.ready = await instance.save()
        if instance.connection.failure:
            raise instance.connection.failure
        kind.runner = instance.runner.number if instance.runner else 0

    async def start(self, config: LaunchConfig) -> GuestInstance:
        """The second room of a kind is saved before it is handed out; with preload, the first."""
        known = self._kinds.pop(key := (config, self._system(config)), None)
        kind = self._kinds[key] = known or _Kind()
        if len(self._kinds) > _KINDS:
            del self._kinds[next(iter(self._kinds))]
        if not (known or config.preload):
            return await self.restore(config, None)
        instance = None
        try:
            async with kind.turn:
                if not kind.ready:
                    instance = await self.restore(config, None)
                    await self._prepare(instance, kind)
                    return instance
                ready = kind.ready
            try:
                instance = await self.restore(config, ready)
            except WallUnavailableError:
                with logging_failure(f"Starting {self._monitor.name} from its ready state"):
                    raise
                kind.ready = None
                return await self.restore(config, None)
            instance.runner = instance.carried.get(kind.runner)
            await instance.connection.thaw()
            instance.connection.signal_room(signal.SIGCONT)
            return instance
        except BaseException:
            if instance:
                await _abandon(instance)
            raise

    async def drop_spares(self, which: Callable[[LaunchConfig], bool]) -> None:
        self._kinds = {key: kind for key, kind in self._kinds.items() if not which(key[0])}

    async def close(self) -> None:
        self._kinds.clear()
