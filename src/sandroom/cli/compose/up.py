"""Brings a project up: starts its stack unless that is up to date, and stays with it if asked."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from sandroom.api.compose import Project
from sandroom.api.errors import ConflictError, RoomClosedError, RoomLostError
from sandroom.api.settings import Settings
from sandroom.api.stacks import StackInfo
from sandroom.cli import signals
from sandroom.cli.compose.logs import print_denials, print_logs
from sandroom.cli.compose.project import (
    DIGEST_LABEL,
    ProjectName,
    digest_of,
    stacks_named,
    with_services,
)
from sandroom.cli.console import tell
from sandroom.cli.tables import when
from sandroom.linux import locks
from sandroom.sdk.handles.async_compose import AsyncCompose, ComposeOptions
from sandroom.sharing.control_socket import share_rooms
from sandroom.sharing.holder import lasting_client

_LEASE = 120  # seconds for which a server keeps the stack of an attached `up` that was killed
_POLL_SECONDS = 0.1
_STARTER_LABEL = "compose.starter"


@asynccontextmanager
async def _project_lock(name: str) -> AsyncIterator[None]:
    """Lets one `up` of this machine at a time look for the project's stack and start it."""
    file = Settings.from_environment().folder("compose") / f"{name}.lock"
    with locks.opened(file, os.O_RDONLY | os.O_CREAT) as lock:
        if not locks.try_lock(lock):
            tell(f"waiting for another `up` of {name}")
        while not locks.try_lock(lock):
            await asyncio.sleep(_POLL_SECONDS)
        yield


async def close_stack(info: StackInfo, grace_period: float | None = None) -> None:
    with suppress(RoomClosedError):  # it has ended meanwhile
        await (await AsyncCompose.connect(info.id)).close(grace_period=grace_period)


class Up:
    """One run of `compose up`. `services` are those that the user named, if any."""

    def __init__(
        self, project: Project, services: Sequence[str], options: ComposeOptions, *, detach: bool
    ) -> None:
        self._project = project
        self._wanted = list(with_services(project, services).services)
        self._options = options
        self._detach = detach
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        self._starter = os.urandom(8).hex()  # by which the stack is found while it starts
        self._stack: AsyncCompose | None = None  # from the moment at which it has rooms
        self._has_stack = asyncio.Event()
        self._is_own = False  # this run started it

    def _found(self, stack: AsyncCompose) -> None:
        self._stack = stack
        self._has_stack.set()

    async def _watch_for_stack(self) -> None:
        """A start returns only when all is ready, and its logs matter most before that."""
        with suppress(RoomClosedError):  # the start has failed, and will say why
            while not self._stack:
                await asyncio.sleep(_POLL_SECONDS)
                for info in await AsyncCompose.stacks(client=self._options.get("client")):
                    if info.labels.get(_STARTER_LABEL) == self._starter:
                        self._found(await self._connect(info))

    async def _connect(self, info: StackInfo) -> AsyncCompose:
        return await AsyncCompose.connect(info.id, client=self._options.get("client"))

    async def _start(self, services: Sequence[str], digest: str) -> AsyncCompose:
        options, name = self._options, self._project.name
        options["labels"] = {DIGEST_LABEL: digest, _STARTER_LABEL: self._starter}
        if self._detach:
            options["client"] = await asyncio.to_thread(lasting_client)
        else:
            options.setdefault("lease", _LEASE)
            share_rooms()
        watching = asyncio.create_task(self._watch_for_stack())
        try:
            stack = await AsyncCompose(with_services(self._project, services), **options)
        finally:
            watching.cancel()
        self._is_own = True
        self._found(stack)
        # The lock does not reach the other machines that use a server.
        listed = await AsyncCompose.stacks(client=options.get("client"))
        rivals = stacks_named(ProjectName(name), listed)
        if rivals and rivals[0].id != stack.id:
            await stack.close(grace_period=0)
            raise ConflictError(f"Another `up` has started {name} meanwhile.", "Use that stack.")
        return stack

    async def _reuse(self, info: StackInfo) -> AsyncCompose:
        """Takes up a stack that is up to date, and starts the services that have exited again."""
        tell(f"{info.name} is up already")
        self._found(stack := await self._connect(info))
        for name in filter(self._project.has_way_out, stack):
            for variable, secret in (self._options.get("secrets") or {}).items():
                await stack[name].set_secret(variable, secret)
        exited = {service.name for service in info.services if service.state == "exited"}
        exited.intersection_update(self._wanted)
        while exited:  # each after those that it depends on
            name = next(
                name
                for name in self._wanted
                if name in exited and exited.isdisjoint(self._project.services[name].depends_on)
            )
            await stack.restart(name)
            exited.remove(name)
        return stack

    async def _bring_up(self, recreate: bool) -> None:
        project, services = self._project, self._wanted
        digest = digest_of(project, _without_start_options(self._options))
        async with _project_lock(project.name):
            found = stacks_named(project, await AsyncCompose.stacks())
            for info in found:
                has = [service.name for service in info.services if service.state != "closed"]
                is_current = info.labels[DIGEST_LABEL] == digest and set(services) <= set(has)
                if is_current and not recreate:
                    return await _announce(await self._reuse(info), project.name)
                services = [*services, *(name for name in has if name in project.services)]
            for info in found:
                tell(f"recreating {project.name}")
                await close_stack(info)
            await _announce(await self._start(services, digest), project.name)

    async def _follow(self) -> None:
        await self._has_stack.wait()
        assert self._stack
        await print_logs(self._stack, self._wanted, follow=True)

    async def _unless_signalled(self, work: Coroutine[Any, Any, Any]) -> int:
        """Runs the work and returns 0, or else cancels it at a signal and returns its number."""
        working, waiting = asyncio.create_task(work), asyncio.create_task(self._signals.get())
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            if not waiting.cancel():  # a signal came at the same moment, and is for the next step
                self._signals.put_nowait(waiting.result())
            working.result()
            return 0
        working.cancel()
        await asyncio.wait([working])
        return waiting.result()

    async def _stay(self, stack: AsyncCompose, following: asyncio.Task[None]) -> None:
        """Returns when the services have exited, or another command has closed the stack."""
        await asyncio.shield(following)
        with suppress(RoomClosedError):
            for service in await stack.ps():
                if service.state == "exited":
                    tell(f"{service.name} exited with code {service.exit_code}")
                elif service.error:
                    tell(service.error)

    async def _stop(self, stack: AsyncCompose) -> None:
        tell(f"stopping {self._project.name}; press Ctrl-C again to kill it")
        with suppress(RoomLostError):
            if await self._unless_signalled(stack.close()):
                await stack.close(grace_period=0)

    async def run(self, *, recreate: bool) -> int:
        """Returns the command's exit code."""
        for number in signals.named("SIGINT", "SIGTERM", "SIGHUP"):
            if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                signals.call_on(number, self._signals.put_nowait)
        following = None if self._detach else asyncio.create_task(self._follow())
        try:
            stopped_by = await self._unless_signalled(self._bring_up(recreate))
            if following and self._stack and not stopped_by:
                stopped_by = await self._unless_signalled(self._stay(self._stack, following))
                if stopped_by:
                    await self._stop(self._stack)
                    await following  # which has their last words
        finally:
            if self._stack and following and self._is_own:
                await self._stack.close()
            if self._stack:
                await print_denials(self._stack, list(self._stack))
        return 128 + stopped_by if stopped_by else 0


def _without_start_options(options: ComposeOptions) -> ComposeOptions:
    """Leaves out what says how to start a stack, and not what it is."""
    kept = options.copy()
    kept.pop("rebuild", None)
    kept.pop("timeout", None)
    return kept


async def _announce(stack: AsyncCompose, name: str) -> None:
    services = await stack.ps()
    for service in services:
        for port, url in service.ports.items():
            tell(f"port {port} of {service.name} is at {url}")
    expires = min((each.room.expires for each in services if each.room.expires), default=None)
    if expires:
        tell(f"{name} ends at {when(expires)}; see --lifetime")
    tell(f"{name} is ready")
