"""A room as one of its instances has it, on any wall."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Literal, Protocol

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import SandroomError
from sandroom.api.results import Enforced, RoomInfo, State
from sandroom.api.specs import RoomSpec
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.transfers import Transfers
from sandroom.walls.driver import Guarantees, Instance


class HostMemory(Protocol):
    """What a room needs of `admission.MemoryAdmission`."""

    reclaimed: Counter[str]

    async def wait_for(self, room: RoomIdentity, size: int) -> None: ...
    def is_process_short(self, room: RoomIdentity, size: int) -> bool: ...
    def count_wanted(self, tenant: str, change: int) -> None: ...


class LiveRoom(ABC):
    """One instance, with the identity of its room. Its features and doors are in an `OpenRoom`.

    A restore, or a wake from disk, makes a new one. So a call that began on the old instance can
    never reach the new one, and a new one that fails to start has changed nothing.
    """

    host_memory: HostMemory  # set by the launcher

    def __init__(
        self, record: RoomRecord, instance: Instance, guarantees: Guarantees, identity: RoomIdentity
    ) -> None:
        self.identity = identity
        self.record = record  # what this instance started from
        self.id = record.id
        self.tenant = record.tenant
        self.quota = record.quota
        self.env = dict(record.spec.env)
        self.instance = instance
        self.enforced = Enforced(
            wall=record.wall.name,
            **record.limits,
            mechanisms=dict(guarantees.mechanisms),
            root_user=guarantees.root_user,
            warnings=guarantees.warnings,
        )
        self.audit = identity.audit
        self.meter = identity.meter
        self.touch, self.hold, self.release = identity.touch, identity.hold, identity.release
        self.close = identity.close
        self.transfers = Transfers()
        # Counts so many bytes of saved memory against the tenant, until its result is closed.
        self.count_memory: Callable[[int], ExitStack] = lambda size: ExitStack()
        self.passwords: set[str] = set()  # of the databases that it was given
        self.is_being_stored = False
        self._loop = asyncio.get_running_loop()
        self._why_ended: SandroomError | None = None
        self._doors: list[Callable[[], Awaitable[None]]] = []
        self._on_gone: list[Callable[[], None]] | None = [self.transfers.close_all]

    @property
    def spec(self) -> RoomSpec:
        return self.identity.spec

    @property
    def state(self) -> State:
        return self.identity.state

    @property
    def info(self) -> RoomInfo:
        return self.identity.info

    @property
    def why_closed(self) -> SandroomError | None:
        """Why this instance cannot be used any more. The room may go on with another."""
        return self._why_ended or self.identity.why_closed

    @property
    def unsavable_values(self) -> list[str]:
        """What its saved files and memory must not hold.

        A database's password is in that database's own record, so only snapshots refuse it.
        """
        allowed = self.passwords if self.is_being_stored else ()
        return [value for value in self.audit.hidden if value not in allowed]

    def on_idle(self) -> None:
        self.identity.sleep()

    async def until_it_can_wake(self) -> None:  # noqa: B027 (most rooms keep their memory)
        """Waits until the host has the memory that waking this instance would take."""

    def report_reclaimed(self, ended: Literal["process", "room"]) -> None:
        """Records that the host's lack of memory has cost the room a process, or its life."""
        self.host_memory.reclaimed[self.tenant] += 1
        self.audit.record_end("memory.reclaimed", ended=ended)

    def reclaim_process(self) -> None:
        self.report_reclaimed("process")
        self.instance.kill_largest_process()

    def lose(self, why: SandroomError) -> None:
        """Ends this instance. Only a kept room outlives that."""
        self.end(why)
        self.identity.instance_lost(self.instance, why)

    async def update_usage(self) -> None:  # noqa: B027 (most rooms have nothing to do)
        """Renews any reading that the meter cannot take at once."""

    async def close_with_room(self, close_door: Callable[[], Awaitable[None]]) -> None:
        """Has a door closed with this instance. If that has ended, does so now and raises."""
        if why := self.why_closed:
            await close_door()
            raise why
        self._doors.append(close_door)

    def when_gone(self, callback: Callable[[], None]) -> None:
        """Calls back after this instance's teardown, at once if that has happened already."""
        if self._on_gone is None:
            callback()
        else:
            self._on_gone.append(callback)

    @abstractmethod
    def _fail_calls(self, why: SandroomError) -> None:
        """Ends the calls that are under way."""

    def end(self, why: SandroomError) -> None:
        """Makes every call on this instance fail with `why`, from now on."""
        if not self._why_ended:
            self._why_ended = why
            self._fail_calls(why)

    async def tear_down(self) -> None:
        """Closes the doors and destroys the instance. Every step runs, whichever others fail."""
        for step in (*self._doors, self.instance.destroy):
            with logging_failure(f"Tearing down room {self.id}"):
                await step()
        self._doors.clear()
        callbacks, self._on_gone = self._on_gone or [], None
        for callback in reversed(callbacks):
            with logging_failure(f"Cleaning up after room {self.id}"):
                callback()
