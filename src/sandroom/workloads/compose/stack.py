"""The services of one project: starts them in the order of `depends_on`, and closes them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from sandroom.api.audit import Audit
from sandroom.api.compose import Project
from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import NotFoundError, RoomClosedError, RoomLostError, suggestion
from sandroom.api.stacks import StackInfo
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenRoom
from sandroom.workloads.compose import services
from sandroom.workloads.compose.supervisor import Changes, Supervisor
from sandroom.workloads.compose.volumes import StackVolumes


class Stack:
    """It ends when the last of its rooms has gone, whatever closed them."""

    def __init__(
        self,
        stack_id: str,
        tenant: str,
        project: Project,
        labels: dict[str, str],
        audit: Audit,
        volumes: StackVolumes,
    ) -> None:
        self.id = stack_id
        self.tenant = tenant
        self.project = project
        self.audit = audit
        self.volumes = volumes
        self.warnings: list[str] = []
        self._labels = labels
        self._created = time.time()
        self._jobs = services.jobs(project)
        self._services: dict[str, Supervisor] = {}
        self._changes = Changes()
        self._is_closing = False
        self._holds = 1  # one for each room, and one until `end_with_rooms`
        self._on_gone: list[Callable[[], object]] = [volumes.start_closing]

    @property
    def info(self) -> StackInfo:
        return StackInfo(
            id=self.id,
            name=self.project.name,
            folder=self.project.folder,
            created=self._created,
            labels=self._labels,
            services=[self._services[name].info for name in self.project.services],
            warnings=list(self.warnings),
        )

    def service(self, name: str) -> Supervisor:
        if name not in self._services:
            hint = suggestion(name, self._services)
            raise NotFoundError(f"The stack has no service {name!r:.80}.", hint)
        return self._services[name]

    def add(self, name: str, room: ManagedRoom, opened: OpenRoom) -> None:
        """Takes over a service's new room. Its command does not start yet."""
        service, is_job = self.project.services[name], name in self._jobs
        self._services[name] = Supervisor(name, service, room, opened, self._changes, is_job=is_job)
        self._holds += 1
        room.when_gone(self._release)

    def end_with_rooms(self) -> None:
        """Call it once, when no more rooms will be added."""
        self._release()

    def when_gone(self, callback: Callable[[], object]) -> None:
        """Calls back after the last room's teardown. Call it before `end_with_rooms`."""
        self._on_gone.append(callback)

    def _release(self) -> None:
        self._holds -= 1
        while self._on_gone and not self._holds:
            with logging_failure(f"Cleaning up after stack {self.id}"):
                self._on_gone.pop()()

    async def start(self, timeout: float | None) -> None:
        """Starts each command as soon as its dependencies allow, and waits until all are ready."""
        optional = services.optional_services(self.project)
        try:
            async with asyncio.timeout(timeout):
                await self._changes.until(lambda: self._advance(optional))
        except TimeoutError:
            if late := self._unready():
                cause = f"The service {late[0].name} was not ready within {timeout:g} s."
                raise late[0].error(cause, "Give it a longer timeout.") from None
        for name in sorted(optional):
            if failure := self._services[name].failure:
                self.warnings.append(f"The stack runs without {name}, which is optional. {failure}")

    def _unready(self) -> list[Supervisor]:
        """Lists the services that hold up the start, with those that wait for others last."""
        in_order = map(self.service, self.project.services)
        unready = [each for each in in_order if not (each.is_ready or each.failure)]
        return sorted(unready, key=lambda each: each.is_waiting)

    def _advance(self, optional: set[str]) -> bool:
        """Starts the services that can start now. Says whether all are ready, or raises."""
        if self._is_closing:
            raise RoomClosedError("The stack was closed while it started.", "Create a new one.")
        for name, each in self._services.items():
            if each.failure and name not in optional:
                raise each.error(each.failure)
        for each in self._services.values():
            if each.is_waiting and self._may_start(each):
                each.start()
        return not self._unready()

    def _may_start(self, waiting: Supervisor) -> bool:
        may_start = True
        for name, dependency in waiting.service.depends_on.items():
            other = self._services[name]
            verdict = other.meets(dependency.condition)
            if verdict is False and dependency.required:
                raise other.error(
                    f"The service {waiting.name} depends on {name} with {dependency.condition}, "
                    f"but {name} has ended."
                )
            may_start &= verdict is not None
        return may_start

    async def close(
        self,
        grace_period: float | None = None,
        *,
        within: float | None = None,
        lost: RoomLostError | None = None,
    ) -> None:
        """Closes each service after those that depend on it. With no grace, all go at once.

        `within` bounds the whole stop, and `lost` has the rooms reported as lost, for that reason.
        """
        self._is_closing = True
        self._changes.notify()
        stopped = {name: asyncio.Event() for name in self._services}
        shares, began = services.stop_shares(self.project), asyncio.get_running_loop().time()

        async def stop_in_turn(name: str, supervisor: Supervisor) -> None:
            for other, each in self._services.items():
                if name in each.service.depends_on:
                    await stopped[other].wait()
            deadline = None if within is None else began + within * shares[name]
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await supervisor.stop_command(grace_period)

        async def close_service(name: str, supervisor: Supervisor) -> None:
            try:
                if grace_period != 0:
                    await stop_in_turn(name, supervisor)
            finally:
                stopped[name].set()
                room = supervisor.room.identity
                await (room.lose(lost) if lost else room.close())

        await asyncio.gather(*(close_service(*each) for each in self._services.items()))
        await self.volumes.close()  # so that the project's next stack finds kept ones free
