"""A room behind the isolate wall, which runs one cell at a time."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from sandroom.api.audit import Audit, Settle
from sandroom.api.capture import Emit
from sandroom.api.errors import FunctionError, SandroomError, StoreError
from sandroom.api.isolate_specs import is_typescript
from sandroom.api.limits import deadline
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Cell, PendingCall
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.record import RoomRecord
from sandroom.rooms.room import LiveRoom
from sandroom.walls.driver import Driver
from sandroom.walls.isolate import snapshots
from sandroom.walls.isolate.driver import IsolateConfig, IsolateInstance
from sandroom.walls.isolate.machine import Meter
from sandroom.walls.isolate.run import Run

if TYPE_CHECKING:
    from sandroom.walls.isolate.approvals import SpentCalls

R = TypeVar("R")
_SMALL = 4 << 20  # an isolate that holds less never waits for the host's memory
_MEMORY_WAIT, _MEMORY_POLL_INTERVAL = 3, 0.005


def _declaration(op: ops.RunCell) -> str:
    from sandroom.api import inputs
    from sandroom.walls.isolate.inputs import declaration

    return declaration(inputs.read(op, "javascript"))


class _AuditBridge:
    """Lets the isolate's thread write to the audit log, which belongs to the event loop."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._loop = asyncio.get_running_loop()

    def _wait_for(self, work: Coroutine[Any, Any, R]) -> R:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _begin(self, name: str, key: str) -> Settle:
        await self._audit.throttle.wait()
        return self._audit.begin_action("function.call", "function", name, key=key)

    def begin(self, name: str, key: str) -> Settle:
        try:
            settle = self._wait_for(self._begin(name, key))
        except StoreError:
            raise FunctionError("The audit log cannot be written.") from None

        def settle_on_loop(outcome: str, **detail: object) -> None:
            self._loop.call_soon_threadsafe(partial(settle, outcome, **detail))

        return settle_on_loop

    def refuse(self, name: str, reason: str) -> None:
        self._wait_for(
            self._audit.refuse_action("function.denied", "function", name, reason=reason)
        )


class IsolateRoom(LiveRoom):
    """Does the isolate's work on threads, so that it never blocks the event loop."""

    instance: IsolateInstance

    def __init__(
        self,
        record: RoomRecord,
        driver: Driver[IsolateConfig],
        config: IsolateConfig,
        instance: IsolateInstance,
        identity: RoomIdentity,
    ) -> None:
        super().__init__(record, instance, driver.guarantees, identity)
        self.driver = driver
        self.config = config
        self.runtime = instance.runtime
        self.runtime.grants.ledger = _AuditBridge(self.audit)
        self.runtime.usage.calls = identity.function_calls
        self.runtime.usage.unknown = identity.unknown_calls
        self._cell_lock = asyncio.Lock()
        self._is_running = False

    def _begin(self, work: Callable[[], R]) -> asyncio.Task[R]:
        if self.why_closed:
            raise self.why_closed
        return self.instance.start_thread(work)

    async def _finish(self, task: asyncio.Task[R]) -> R:
        result = await asyncio.shield(task)
        if self.why_closed:
            raise self.why_closed
        return result

    async def in_thread(self, work: Callable[[], R]) -> R:
        """Runs `work` on a thread, and raises if the room has closed meanwhile."""
        return await self._finish(self._begin(work))

    async def run(self, op: ops.RunCell, emit: Emit | None) -> Cell:
        typescript = is_typescript(op.language)
        timeout = deadline(op.timeout, self.quota.timeout)
        setup = await self.in_thread(partial(_declaration, op)) if op.inputs else ""
        work = partial(self.runtime.run, op.code, setup=setup, typescript=typescript)
        return await self._execute(work, timeout, emit)

    async def resume(
        self, timeout: float | str | None, emit: Emit | None, spent: "SpentCalls"
    ) -> Cell:
        """Goes on with the cell that stopped for approval, with the answers that the room has."""
        approvals = self.identity.approvals
        answers, seconds = dict(approvals.for_resume), deadline(timeout, self.quota.timeout)
        work = partial(self.runtime.resume, answers, spent)
        try:
            return await self._execute(work, seconds, emit)
        except SandroomError:
            for call in answers:  # one of them cannot be honoured, so they are asked for again
                approvals.for_resume.pop(call, None)
            self.note_pending()
            raise

    def note_pending(self) -> None:
        """Tells the room which calls wait for approval. While a cell runs, that is not known."""
        if self._is_running:
            return
        if not self.why_closed and (self.runtime.stopped or self.identity.has_approvals):
            self.identity.approvals.replace_all(self._with_room(self.runtime.pending()))

    def _with_room(self, calls: list[PendingCall]) -> list[PendingCall]:
        return [replace(call, room=self.id) for call in calls]

    async def _execute(
        self, work: Callable[[Run], Cell], timeout: float | None, emit: Emit | None
    ) -> Cell:
        await self._cell_lock.acquire()
        try:
            self.runtime.set_env(self.env)
            self.runtime.grants.functions = self.spec.functions
            run = self.runtime.prepare(
                timeout, emit and (lambda *piece: self._loop.call_soon_threadsafe(emit, *piece))
            )
            run.meter.on_host_call = partial(self._wait_for_memory, run.meter)
            task = self._begin(partial(work, run))
        except BaseException:
            self._cell_lock.release()
            raise
        self._is_running = True
        task.add_done_callback(partial(self._on_cell_done, run.meter))
        denials = self.audit.denials.count
        try:
            cell = await self._finish(task)
        except asyncio.CancelledError:
            run.stop("interrupt")
            raise
        pending = self._with_room(cell.pending)
        return replace(cell, denials=self.audit.denials.since(denials), pending=pending)

    def _wait_for_memory(self, meter: Meter, size: int) -> bool:
        """Holds the cell's thread while the host is short of memory, and stops it if that lasts.

        The kernel could end an isolate only by killing this whole process. What the memory has
        just grown by must fit too, since a large allocation is written only after this call.
        """
        grown, self.runtime.memory = max(size - self.runtime.memory, 0), size
        is_short = partial(self.host_memory.is_process_short, self.identity, grown)
        if sum(self.runtime.held_memory()) < _SMALL or not is_short():
            return True
        give_up_at, on_loop = time.monotonic() + _MEMORY_WAIT, self._loop.call_soon_threadsafe
        on_loop(self.host_memory.count_wanted, self.tenant, grown)
        while (is_still_short := is_short()) and not meter.check():
            if time.monotonic() < give_up_at:
                time.sleep(_MEMORY_POLL_INTERVAL)
            else:
                meter.stop = "host_memory"
                on_loop(self.report_reclaimed, "process")
        on_loop(self.host_memory.count_wanted, self.tenant, -grown)
        return not (is_still_short and grown >= _SMALL)

    def _on_cell_done(self, meter: Meter, _: object) -> None:
        meter.on_host_call = None  # it refers to the meter and to the room
        self._is_running = False
        self._cell_lock.release()
        self.note_pending()

    async def snapshot(self, inspect: Callable[[bytes], None]) -> bytes:
        """Saves the isolate between two cells.

        `inspect` sees its memory and files, and may raise.
        """

        def save() -> bytes:
            state = self.runtime.state()
            inspect(b"".join(state.blocks.values()))
            for entry in state.files.values():
                inspect(bytes(entry.data or b""))
            for call in state.cell.calls if state.cell else ():
                inspect(call.request)
            return snapshots.encode(state, True)

        async with self._cell_lock:
            return await self.in_thread(save)

    def _fail_calls(self, why: SandroomError) -> None:
        self.instance.interrupt()
