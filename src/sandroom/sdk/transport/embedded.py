"""The engine of this process, on a thread of its own that every caller shares."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sandroom.api.errors import RoomClosedError
from sandroom.api.operations.base import Operation
from sandroom.api.results import State
from sandroom.api.settings import Settings
from sandroom.api.threads import start_thread
from sandroom.sdk.transport.link import Call, Deliver

if TYPE_CHECKING:
    from sandroom.rooms.room import LiveRoom

T = TypeVar("T")


class _Closeable(Protocol):
    async def close(self) -> None: ...


class _ThreadForEach(ThreadPoolExecutor):
    """Works while Python exits, when kept rooms are saved and a pool of threads takes no work."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return start_thread(lambda: work(*args, **kwargs))


class Embedded:
    """The backend that runs operations in this process, on an event loop of its own."""

    is_embedded = True
    is_local = True

    def __init__(self) -> None:
        from sandroom.service.handler import Caller
        from sandroom.service.wiring import Wiring

        self.wiring = Wiring(Settings.from_environment())
        self.dispatcher = self.wiring.dispatcher
        self._caller = Caller("local")
        self.control_socket: _Closeable | None = None  # once the rooms are shared
        self._loop = asyncio.SelectorEventLoop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandroom", daemon=True)
        self._thread.start()

    def prepare(self, op: Operation[Any], deliver: Deliver, streamed: bool) -> Call:
        """Returns the call. If it is abandoned, the operation is cancelled or its result undone."""
        task: asyncio.Task[None] | None = None
        result = None
        is_abandoned = False

        async def run() -> None:
            nonlocal result
            emit = (lambda name, data: deliver((name, data))) if streamed else None
            try:
                result = await self.dispatcher.dispatch(self._caller, op, emit)
            except asyncio.CancelledError:
                deliver(("error", RoomClosedError("Sandroom has shut down.")))
            except Exception as error:
                deliver(("error", error))
            else:
                deliver(("result", result))
                if is_abandoned:
                    undo()
            finally:  # a done callback would cost each call one more turn of the loop
                self._tasks.discard(task)

        def undo() -> None:
            opposite = op.undo(result) if result else None
            if opposite:
                self.prepare(opposite, lambda _: None, False).start()

        def start() -> None:
            nonlocal task
            task = self._loop.create_task(run())
            self._tasks.add(task)

        def abandon() -> None:
            nonlocal is_abandoned
            is_abandoned = True
            if task and task.done():
                undo()
            elif task and op.can_be_cancelled:
                task.cancel()
                task.add_done_callback(self._tasks.discard)  # it may never begin to run

        return Call(
            lambda: self._loop.call_soon_threadsafe(start),
            lambda: self._loop.is_closed() or self._loop.call_soon_threadsafe(abandon),
        )

    def known_state(self, room: str, lookup: Operation[Any]) -> State:
        return self.wiring.registry.known_state(self._caller.tenant, room)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the engine's thread, and blocks until it returns."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def in_room(self, room_id: str, work: "Callable[[LiveRoom], Awaitable[T]]") -> T:
        """Runs `work` on the engine's thread with the live room, and blocks until it returns.

        This is for work that no remote client may ask for, and that is therefore not an operation.
        """

        async def run() -> T:
            room = await self.wiring.registry.use(self._caller.owner, room_id)
            async with room.call() as opened:
                return await work(opened.room)

        return self.run(run())

    async def _cancel_and_close(self) -> None:
        self._loop.set_default_executor(_ThreadForEach())
        if self.control_socket:
            await self.control_socket.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.wiring.close()

    def close(self) -> None:
        self.run(self._cancel_and_close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


_lock = threading.RLock()  # a signal handler may call in while it is held
_current: Embedded | None = None
_inherited: list[Embedded] = []  # the engines of the processes that this one was forked from


def embedded() -> Embedded:
    """Returns this process's engine, which the first call starts."""
    global _current
    with _lock:
        _current = _current or Embedded()
        return _current


def stop_embedded() -> None:
    """Closes this process's engine and its rooms, if it has started."""
    global _current
    with _lock:
        closing, _current = _current, None
    if closing:
        closing.close()


def _reset_after_fork() -> None:
    global _current, _lock
    if _current:
        # If it were garbage collected, its event loop would unregister the parent's descriptors.
        _inherited.append(_current)
    _current, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
