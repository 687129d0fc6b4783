"""A room with the instance that it has now, if any. This is what the registry holds.

There is one way to change the instance, `change`. A restore starts another and installs it.
Sleeping on disk saves the instance and retires it, and waking starts another from what was saved.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ConflictError, SandroomError, UnavailableError
from sandroom.api.tenants import TenantPolicy
from sandroom.rooms.identity import Reporting, RoomIdentity
from sandroom.rooms.lifecycle import Event, Phase
from sandroom.rooms.open_room import OpenRoom
from sandroom.rooms.record import RoomRecord
from sandroom.walls.driver import Instance

if TYPE_CHECKING:
    from sandroom.api.operations.contexts import ContextInfo
    from sandroom.rooms.doors.ports import Ports


def interrupted(cause: str) -> ConflictError:
    """The error for a call that was under way. `cause` completes "The room ..."."""
    return ConflictError(
        f"The room {cause} while this call was under way.", "The room is still open: call again."
    )


class Stored(Protocol):
    """What a room has under SANDROOM_HOME, while it sleeps on disk or because it is kept."""

    @property
    def contexts(self) -> "list[ContextInfo]":
        """The named interpreters that the room had."""

    @property
    def has_processes(self) -> bool:
        """Whether memory was saved, so that processes will come back."""

    async def wake(self, room: "ManagedRoom") -> None:
        """Starts an instance from it, and installs that."""

    async def commit(self, room: "ManagedRoom", opened: OpenRoom) -> None:
        """Makes a new instance's files the room's, just before that instance is installed."""

    async def save(self, room: "ManagedRoom") -> None: ...

    async def discard(self, room: "ManagedRoom") -> None: ...


class Service(Protocol):
    """What runs the command of a room that belongs to a compose stack."""

    def move_to(self, opened: OpenRoom) -> None:
        """Goes on in the instance that a restore has just installed."""

    async def until_ready(self) -> None: ...


class ManagedRoom(RoomIdentity):
    def __init__(
        self,
        record: RoomRecord,
        reporting: Reporting,
        policy: TenantPolicy | None,
        generation: int = 0,
    ) -> None:
        super().__init__(record, reporting, generation)
        self.policy = policy  # the tenant's, as of its latest call on the room
        self.opened: OpenRoom | None = None
        self.stored: Stored | None = None
        self.service: Service | None = None
        self.mount_sources: dict[str, str] = {}  # where each led when the room was made
        self._ports: Ports | None = None
        self._change: asyncio.Task[None] | None = None
        self._calls: dict[asyncio.Timeout, bool] = {}  # and whether a change waits for it
        self._call_ended = asyncio.Event()
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def ports(self) -> "Ports":
        from sandroom.rooms.doors.ports import Ports

        if not self._ports:
            self._ports = Ports(self, self.call)
            self.when_gone(lambda: setattr(self, "_ports", None))  # it refers to the room
        return self._ports

    @property
    def is_quiet(self) -> bool:
        """Whether no call or change is under way, and no connection to a port is open."""
        return not (self._calls or self._change)

    async def settled(self) -> None:
        """Waits until no change is under way."""
        while self._change:
            await asyncio.wait([self._change])

    async def started(self) -> OpenRoom:
        """Gives the room's instance, and first starts one if the room sleeps on disk."""
        while True:
            await self.settled()
            if self.why_closed:
                raise self.why_closed
            if self.opened:
                return self.opened
            await self.change(self.wake)

    async def wake(self) -> None:
        """Starts an instance if there is none. Call it inside `change`."""
        if not self.opened:
            assert self.stored
            await self.until_retired()  # the last one may still have the disk
            await self.stored.wake(self)
            self.audit.record_end("room.woke")

    @asynccontextmanager
    async def call(self, *, wakes: bool = True, pins: bool = False) -> AsyncIterator[OpenRoom]:
        """Yields the room's instance for one call. `cut_calls` ends the block with an error.

        With `wakes`, the room is awake meanwhile. With `pins`, a change waits for the block.
        """
        if wakes and self.opened:
            await self.opened.room.until_it_can_wake()
        opened = await self.started()
        scope = asyncio.timeout(None)
        if wakes:
            self.hold()
        try:
            async with scope:
                self._calls[scope] = pins
                yield opened
        except TimeoutError:
            if scope.expired():
                raise interrupted("was put to sleep on disk") from None
            raise
        finally:
            self._calls.pop(scope, None)
            self._call_ended.set()
            if wakes:
                self.release()

    async def _until_calls(self, are_done: Callable[[], bool]) -> None:
        while not are_done():
            self._call_ended.clear()
            await self._call_ended.wait()

    async def cut_calls(self) -> None:
        """Ends the calls under way, so that no write is acknowledged after the files are saved."""
        for scope in self._calls:
            scope.reschedule(0)
        await self._until_calls(lambda: not self._calls)

    async def change(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs work that installs or retires an instance. Other calls and changes wait for it.

        Once it has begun it runs to its end, even if the caller is cancelled.
        """
        await self.settled()
        if self.why_closed:
            raise self.why_closed
        self.touch()
        self._apply(Event.CHANGE)
        self._change = task = self._loop.create_task(self._run_change(work))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # nobody may wait
        await asyncio.shield(task)

    async def _run_change(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._until_calls(lambda: not any(self._calls.values()))
            if not self.why_closed:
                await work()
            if self.why_closed and not self.is_released:
                raise self.why_closed
        finally:
            self._change = None
            self._last_used = self._loop.time()
            if self._apply(Event.STARTED if self.opened else Event.STOPPED) and self.opened:
                self._check_idle()

    def install(self, opened: OpenRoom) -> None:
        """Makes an instance the room's own, in place of any that it had."""
        self.retire(interrupted("was restored"))
        self.opened, self._instance = opened, opened.room.instance
        self.enforced = opened.room.enforced
        if not opened.room.why_closed:  # first, since going to sleep stops the meter
            self.meter.follow(opened.room.instance.measure)
        if self._lifecycle.phase is Phase.NEW:
            self._apply(Event.STARTED)
            self.set_lifetime(self.quota.lifetime)
            self.touch()  # a slow start is not idle time
            self._check_idle()
        if why := opened.room.why_closed:
            self.instance_lost(opened.room.instance, why)

    def retire(self, why: SandroomError) -> None:
        """Ends the room's instance, if it has one, and has it torn down in the background."""
        if opened := self.opened:
            self.meter.follow(None)
            self.opened = self._instance = None
            self.abandon(opened, why)

    def abandon(self, opened: OpenRoom, why: SandroomError) -> None:
        """Ends an instance that is not installed, and has it torn down in the background."""
        opened.room.end(why)
        self._retiring.add(task := self._loop.create_task(opened.room.tear_down()))
        task.add_done_callback(self._retiring.discard)

    async def until_retired(self) -> None:
        while self._retiring:
            await asyncio.wait(self._retiring)

    async def let_go(self, unlock: Callable[[], None]) -> None:
        """Leaves a stored room to whichever process takes it next. Call it inside `change`."""
        await self._close_doors()
        await self.until_retired()
        if not self.why_closed:  # or else its teardown waits to remove it
            self.why_closed = UnavailableError("This process has just let go of the kept room.")
            self._apply(Event.RELEASE)
            self._cancel_timers()
            unlock()
            self._report_gone()

    async def save(self) -> None:
        if self.stored and self.is_kept and not self.why_closed:
            await self.stored.save(self)

    def instance_lost(self, instance: Instance, why: SandroomError) -> None:
        if instance is not self._instance:
            return  # it was being set up, which now fails
        if self.is_kept and not self.why_closed:
            self.audit.record_end("room.stopped", reason=why.message)
            self.retire(why)
            self._apply(Event.LOST)
        else:
            self._begin_closing(why)

    def _on_idle(self) -> None:
        # The host sees no traffic between peers, so that could not wake a room on a network.
        if self.opened and not self._change and not self.record.member:
            self.opened.room.on_idle()

    def _fail_calls(self, why: SandroomError) -> None:
        if self.opened:
            self.opened.room.end(why)

    async def _destroy(self, why: SandroomError) -> None:
        await self.settled()
        if self.stored:  # first, so that its disk is not written out, nor found after a crash
            with logging_failure(f"Removing the stored files of room {self.id}"):
                await self.stored.discard(self)
            self.stored = None
        opened, self.opened, self._instance = self.opened, None, None
        if opened:
            opened.room.end(why)  # a change may have installed it since the room closed
            await opened.room.tear_down()
        await self.until_retired()
