"""An isolate under the engine's management. Its work is done on threads, never on the loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import asdict

from sandroom.api.audit import Audit, Settle
from sandroom.api.capture import Emit
from sandroom.api.errors import FunctionError, SandroomError, StoreError
from sandroom.api.isolate_specs import check_language, clock_start, seed_text
from sandroom.api.limits import Quota, deadline
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Cell, Enforced
from sandroom.api.threads import in_own_thread
from sandroom.rooms.room import Deed, LiveRoom
from sandroom.walls.driver import Reading
from sandroom.walls.isolate import snapshots
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.runtime import Runtime

if TYPE_CHECKING:
    from sandroom.rooms.doors.fetch import FetchDoor

R = TypeVar("R")
_MECHANISMS = {
    "isolation": "WebAssembly on wasmtime, with one import and no WASI",
    "gas": "counted in the module",
    "memory": "a cap on the module's memory",
    "disk": "a quota on files in the host's memory",
}


def enforced(quota: Quota) -> Enforced:
    limits = {name: value for name, value in asdict(quota).items() if name != "explicit"}
    return Enforced(
        wall="isolate", **limits, mechanisms=dict(_MECHANISMS), root_user=False, warnings=()
    )


class _Ledger:
    """Takes the isolate's thread to the audit log, which belongs to the loop."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._loop = asyncio.get_running_loop()

    def _wait_for(self, work: Coroutine[Any, Any, R]) -> R:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _begin(self, name: str) -> Settle:
        await self._audit.pace.wait()
        return self._audit.begin_action("function.call", "function", name)

    def begin(self, name: str) -> Settle:
        try:
            settle = self._wait_for(self._begin(name))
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
    def __init__(self, deed: Deed, runtime: Runtime) -> None:
        self.runtime = runtime
        self._turn = asyncio.Lock()
        self._cpu_seconds = 0.0
        self._working: set[asyncio.Task[Any]] = set()
        super().__init__(deed)
        runtime.grants.fetch = self._fetch
        runtime.grants.ledger = _Ledger(self.audit)

    @classmethod
    async def start(cls, deed: Deed, read_snapshot: Callable[[], bytes] | None) -> Self:
        spec = deed.spec
        grants = Grants(
            functions=spec.functions,
            modules=spec.modules,
            env=dict(deed.env),
            seed=seed_text(spec.seed),
            clock=clock_start(spec.clock),
        )

        def make() -> Runtime:
            state = snapshots.decode(read_snapshot(), deed.quota, False) if read_snapshot else None
            return Runtime(deed.quota, grants, state)

        return cls(deed, await in_own_thread(make))

    @property
    def network(self) -> "FetchDoor":
        from sandroom.rooms.doors.fetch import FetchDoor

        return self.part(FetchDoor)

    def _fetch(self, *request: Any) -> Future[object]:
        async def send() -> object:
            return await self.network.fetch(*request)

        return asyncio.run_coroutine_threadsafe(send(), self._loop)

    def _begin(self, work: Callable[[], R]) -> asyncio.Task[R]:
        """A task of its own: if the caller gives up, the thread is still seen to its end."""
        if self.why_closed:
            raise self.why_closed

        def metered() -> R:
            try:
                return work()
            finally:
                self._cpu_seconds += time.thread_time()  # the thread did nothing else

        self._working.add(task := self._loop.create_task(in_own_thread(metered)))
        task.add_done_callback(self._working.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _finish(self, task: asyncio.Task[R]) -> R:
        result = await asyncio.shield(task)
        if self.why_closed:
            raise self.why_closed
        return result

    async def off_loop(self, work: Callable[[], R]) -> R:
        return await self._finish(self._begin(work))

    async def run(self, op: ops.RunCell, emit: Emit | None) -> Cell:
        check_language(op.language)
        timeout = deadline(op.timeout, self.quota.timeout)
        await self._turn.acquire()
        try:
            self.runtime.set_env(self.env)
            run = self.runtime.prepare(
                timeout, emit and (lambda *piece: self._loop.call_soon_threadsafe(emit, *piece))
            )
            task = self._begin(lambda: self.runtime.run(op.code, run))
        except BaseException:
            self._turn.release()
            raise
        task.add_done_callback(lambda _: self._turn.release())
        try:
            return await self._finish(task)
        except asyncio.CancelledError:
            run.stop("interrupt")
            raise

    async def snapshot(self, inspect: Callable[[bytes], None]) -> bytes:
        """Between two cells. `inspect` sees its memory and each file, and may raise."""

        def save() -> bytes:
            state = self.runtime.state()
            inspect(b"".join(state.blocks.values()))
            for entry in state.files.values():
                inspect(bytes(entry.data or b""))
            return snapshots.encode(state, True)

        async with self._turn:
            return await self.off_loop(save)

    def _measure(self) -> Reading:
        disk = self.runtime.files.used
        return Reading(self._cpu_seconds, self.runtime.memory + disk, 0, disk)

    def interrupt(self) -> None:
        if run := self.runtime.running:
            run.stop("interrupt")

    def _pause(self) -> None:
        """Nothing runs between cells."""

    _resume = _pause

    def _cut_off(self, why: SandroomError) -> None:
        self.interrupt()

    async def _demolish(self) -> None:
        for task in list(self._working):
            with suppress(Exception):
                await task
        await in_own_thread(self.runtime.close)
        self.runtime.grants.fetch = None
