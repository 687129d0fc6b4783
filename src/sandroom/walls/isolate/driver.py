"""Starts isolates as rooms. Their work is done on threads, and never on the event loop."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

from sandroom.api.isolate_specs import clock_start, seed_text
from sandroom.api.limits import Quota
from sandroom.api.specs import RoomSpec
from sandroom.api.threads import in_own_thread
from sandroom.walls.driver import Guarantees, HeldMemory, ResourceSample
from sandroom.walls.isolate import snapshots
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.guest import own_code
from sandroom.walls.isolate.runtime import Runtime

R = TypeVar("R")
_MECHANISMS = {
    "isolation": "WebAssembly on wasmtime, with one import and no WASI",
    "gas": "counted in the module",
    "memory": "a cap on the module's memory",
    "disk": "a quota on files in the host's memory",
}


class IsolateConfig(NamedTuple):
    quota: Quota
    grants: Grants
    read_snapshot: Callable[[], bytes] | None = None  # it may block

    @classmethod
    def of(cls, spec: RoomSpec, quota: Quota) -> "IsolateConfig":
        grants = Grants(
            functions=spec.functions,
            modules=spec.modules,
            env=dict(spec.env),
            seed=seed_text(spec.seed),
            clock=clock_start(spec.clock),
        )
        return cls(quota, grants)


class IsolateInstance:
    command = ()  # it runs in this process

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._cpu_seconds = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()

    def start_thread(self, work: Callable[[], R]) -> asyncio.Task[R]:
        """The task is its own, so `destroy` waits for the thread even if the caller gives up."""

        def metered() -> R:
            try:
                return work()
            finally:
                self._cpu_seconds += time.thread_time()  # the thread did nothing else

        task = asyncio.create_task(in_own_thread(metered))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # so that asyncio does not log what a caller gave up on

    def interrupt(self) -> None:
        self.runtime.interrupt()

    def expect_activity(self) -> None:
        """Nothing watches an isolate."""

    def measure(self) -> ResourceSample:
        disk = self.runtime.files.used
        return ResourceSample(self._cpu_seconds, self.runtime.memory + disk, 0, disk)

    def held_memory(self) -> HeldMemory:
        variables, files = self.runtime.held_memory()
        return HeldMemory(variables + files, variables)

    def kill_largest_process(self) -> None:
        self.start_thread(self.runtime.drop_variables)

    def pause(self) -> None:
        """Nothing runs between cells."""

    def resume(self) -> None:
        """Nothing was paused."""

    async def destroy(self) -> None:
        for task in list(self._tasks):
            with suppress(Exception):
                await task
        await in_own_thread(self.runtime.close)
        self.runtime.grants.fetch = None


class IsolateDriver:
    guarantees = Guarantees(_MECHANISMS, root_user=False)

    def versions(self, config: IsolateConfig) -> Mapping[str, str]:
        guest = hashlib.sha256(own_code()).hexdigest()[:24]
        return {"wasmtime": version("wasmtime"), "guest": guest}

    async def start(self, config: IsolateConfig) -> IsolateInstance:
        def make_runtime() -> Runtime:
            state = None
            if config.read_snapshot:
                state = snapshots.decode(config.read_snapshot(), config.quota, False)
            return Runtime(config.quota, config.grants, state)

        return IsolateInstance(await in_own_thread(make_runtime))

    async def close(self) -> None:
        """It holds nothing between rooms."""
