"""Starts rooms on kernels of their own: from a saved, ready state, once one is worth having."""

import asyncio
import platform
import re
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sandroom.images import cache
from sandroom.images.guest import digest_of
from sandroom.linux.ids import USER_ID
from sandroom.model.errors import WallUnavailableError
from sandroom.model.failures import logging_failure
from sandroom.walls.base import Blueprint, Chamber
from sandroom.walls.container.wall import ContainerWall
from sandroom.walls.guest.chamber import GuestChamber, Saved
from sandroom.walls.guest.monitor import Folder, Monitor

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


async def _abandon(chamber: Chamber) -> None:
    """A failure here is only logged, so that the caller hears why the room did not start."""
    with logging_failure("Cleaning up after a room that did not start"):
        await chamber.destroy()


class GuestWall:
    short_command_seconds = 0.1

    def __init__(self, container: ContainerWall, monitor: Monitor, run_folder: Path) -> None:
        self.python = container.python
        self.guarantees = monitor.guarantees(container.guarantees)
        self.file_owner = container.file_owner
        self.system_owner = container.system_owner
        self.environment = container.environment
        self._container = container
        self._system = container.system_stamp  # a saved room has parts of it in its memory
        self._monitor = monitor
        self.run_folder = run_folder
        self._kinds: dict[tuple[Blueprint, str], _Kind] = {}  # least recently used first

    @cached_property
    def _fixed_versions(self) -> dict[str, str]:
        return {
            **self._monitor.version,
            "CPU": _processor(),
            "Sandroom": digest_of("roomd", "boot"),
            "range of ids": str(self.guarantees.root_user),
        }

    def versions(self, blueprint: Blueprint) -> Mapping[str, str]:
        """All must be the same where a room is restored with its memory."""
        return {**self._fixed_versions, "host system": self._system(blueprint)}

    async def restore(self, blueprint: Blueprint, saved: Saved | None) -> GuestChamber:
        """It is frozen, if it was saved."""
        self._container.check_limits(blueprint)
        scratch = Folder(self.run_folder)
        plan = self._monitor.yard(blueprint, scratch.path, saved.folder.path if saved else None)
        yard = await self._container.start_yard(blueprint, plan)
        root = 0 if self.guarantees.root_user else USER_ID
        chamber = None
        try:
            chamber = GuestChamber(self._monitor, yard, blueprint, scratch, root)
            await chamber.boot(saved)
        except BaseException:
            await _abandon(chamber or yard)
            raise
        return chamber

    async def _prepare(self, chamber: GuestChamber, kind: _Kind) -> None:
        if chamber.blueprint.preload:
            await chamber.start_runner()
        await chamber.warm_up(_WARM_UP)
        # After a failure, such as a full disk, rooms boot one by one.
        with logging_failure(f"Saving a ready state of {self._monitor.name}"):
            async with chamber.still():
                kind.ready = await chamber.save()
        if chamber.connection.failure:
            raise chamber.connection.failure
        kind.runner = chamber.runner.number if chamber.runner else 0

    async def start(self, blueprint: Blueprint) -> GuestChamber:
        """The second room of a kind is saved before it is handed out; with preload, the first."""
        known = self._kinds.pop(key := (blueprint, self._system(blueprint)), None)
        kind = self._kinds[key] = known or _Kind()
        if len(self._kinds) > _KINDS:
            del self._kinds[next(iter(self._kinds))]
        if not (known or blueprint.preload):
            return await self.restore(blueprint, None)
        chamber = None
        try:
            async with kind.turn:
                if not kind.ready:
                    chamber = await self.restore(blueprint, None)
                    await self._prepare(chamber, kind)
                    return chamber
                ready = kind.ready
            try:
                chamber = await self.restore(blueprint, ready)
            except WallUnavailableError:
                with logging_failure(f"Starting {self._monitor.name} from its ready state"):
                    raise
                kind.ready = None
                return await self.restore(blueprint, None)
            chamber.runner = chamber.carried.get(kind.runner)
            await chamber.connection.thaw()
            chamber.connection.signal_room(signal.SIGCONT)
            return chamber
        except BaseException:
            if chamber:
                await _abandon(chamber)
            raise

    async def drop_spares(self, which: Callable[[Blueprint], bool]) -> None:
        self._kinds = {key: kind for key, kind in self._kinds.items() if not which(key[0])}

    async def close(self) -> None:
        self._kinds.clear()
