"""Runs one service's command, watches its health, and starts it again by its restart policy."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from sandroom.api.compose import Condition, Service
from sandroom.api.errors import SandroomError
from sandroom.api.results import Output, Result
from sandroom.api.stacks import Health, ServiceError, ServiceInfo, ServiceState
from sandroom.images.health import HealthHistory, probe_command
from sandroom.rooms import entrypoint
from sandroom.rooms.features import commands
from sandroom.rooms.features.processes import ENTRYPOINT, OutputBuffer, SpawnedProcess
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.workloads.compose.services import should_restart

# The pause before a restart, in seconds. As in Docker it doubles, and a long run resets it.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONG_RUN = 0.1, 60, 10
# A service may fail until a peer is up, so it gets many tries before a start fails.
_LONGEST_PAUSE_AT_START, _CRASH_LOOP_SECONDS, _CRASH_LOOP_RESTARTS = 2, 60, 3
_KILL_MILLISECONDS = 2000


class Changes:
    """Lets tasks wait for a condition on the services of a stack."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self) -> None:
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


class Supervisor:
    """One service. Its room stays open when its command ends, until the stack closes.

    After `start`, it comes to be either `is_ready` or to have a `failure`. A job, whose end others
    wait for, is ready when it has succeeded. Any other service is ready when it is healthy, or with
    no health check, when it has not failed as it started.
    """

    def __init__(
        self,
        name: str,
        service: Service,
        managed: ManagedRoom,
        opened: OpenRoom,
        changes: Changes,
        *,
        is_job: bool,
    ) -> None:
        assert isinstance(opened, OpenLinuxRoom)
        self.name = name
        self.service = service
        self.ports: dict[int, str] = {}
        self.is_ready = False
        self._managed = managed
        self._opened = opened
        self._changes = changes
        self._is_job = is_job
        self._config = opened.room.exec_defaults.contents.config
        self._check = None if is_job else probe_command(self._config)
        self._output = OutputBuffer.for_room(self.room)  # of all its runs
        self._state: ServiceState = "created"
        self._health: Health | None = None
        self._exit_code: int | None = None
        self._failure: str | None = None
        self._restarts = 0
        self._has_started = self._is_starting = self._is_stopping = False
        self._was_left_alone = False  # by a restore, since its last start
        self._process: SpawnedProcess | None = None
        self._task: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        managed.service = self
        managed.when_gone(self._on_gone)

    def _on_gone(self) -> None:
        self._managed.service = None  # which would keep both in memory
        self._changes.notify()

    @property
    def room(self) -> LinuxRoom:
        return self._opened.room

    @property
    def state(self) -> ServiceState:
        return "closed" if self.room.why_closed else self._state

    @property
    def is_waiting(self) -> bool:
        """Whether it has never been told to start or to stop."""
        return not (self._task or self._is_stopping)

    @property
    def failure(self) -> str | None:
        """Says what went wrong, as a sentence that may be followed by quoted output."""
        if not self._failure and (why := self.room.why_closed):
            return f"The room of {self.name} closed. {why.message}"
        return self._failure

    @property
    def info(self) -> ServiceInfo:
        return ServiceInfo(
            name=self.name,
            room=self.room.info,
            state=self.state,
            health=self._health if self.state == "running" else None,
            exit_code=self._exit_code,
            restarts=self._restarts,
            ports=dict(self.ports),
            error=self.failure,
        )

    def error(self, message: str, hint: str = "") -> ServiceError:
        """Makes the error for a start that has failed on this service."""
        printed = entrypoint.last_lines(self.room, f"{self.name} printed:", self._output)
        error = ServiceError(message + printed, hint)
        error.service = self.name
        return error

    def meets(self, condition: Condition) -> bool | None:
        """Says whether a `depends_on` condition holds. None means that it still may."""
        if condition == "service_started":
            holds = self._has_started
        elif condition == "service_healthy":
            holds = self._health == "healthy"
        else:
            holds = self.state == "exited" and self._exit_code == 0
        if holds:
            return True
        return False if self.failure or self.state == "exited" else None

    def _update(self, state: ServiceState, failure: str | None = None) -> None:
        self._state, self._failure = state, failure
        self._changes.notify()

    def start(self) -> None:
        """Starts the command in the background, unless it is running or about to restart."""
        if self._task and not self._task.done():
            return
        self.is_ready = self._is_stopping = self._was_left_alone = False
        self._is_starting = True
        self._failure, self._exit_code, self._restarts = None, None, 0
        if self._state != "created":
            self._state = "restarting"
        self._task = asyncio.create_task(self._supervise())

    def move_to(self, opened: OpenRoom) -> None:
        """Goes on in a restored room. A command that has ended stays so, unless memory has it."""
        assert isinstance(opened, OpenLinuxRoom)
        self._opened, self._was_left_alone, was_running = opened, True, False
        if self._task and not self._task.done():
            was_running = not self._is_stopping
            for task in filter(None, (self._task, self._watching)):
                task.cancel()
            self._task = None
            if not was_running:
                self._end(None)
        if was_running or opened.processes.is_running(ENTRYPOINT):
            self.start()

    async def _supervise(self) -> None:
        failure: str | None = f"The service {self.name} failed, through a bug in Sandroom."
        try:
            failure = await self._run_by_policy()
        except SandroomError as error:
            failure = f"The service {self.name} could not start. {error.message}"
        finally:
            if self._task is asyncio.current_task():  # or else `move_to` has replaced it
                self._end(None if self.room.why_closed else failure)

    def _end(self, failure: str | None) -> None:
        self._is_starting, self._health = False, None
        if self._is_stopping and not (self.is_ready or failure):
            failure = f"The service {self.name} was stopped before it was ready."
        self._update("exited", failure)

    async def _run_by_policy(self) -> str | None:
        """Runs the command for as long as it is to run, and returns why it failed, if it did."""
        began, pause = time.monotonic(), 0.0
        while result := await self._run_once():
            code = self._exit_code = result.exit_code
            if self._is_stopping:
                return None
            has_failed = bool(code or (self._check and not self.is_ready))
            self.is_ready |= not has_failed
            when = " before it was healthy" if self._check and not self.is_ready else ""
            ending = f"The service {self.name} {entrypoint.ending(result)}{when}."
            if not should_restart(self.service, code, self._restarts):
                return ending if has_failed else None
            is_late = not self.is_ready and time.monotonic() - began > _CRASH_LOOP_SECONDS
            if is_late and self._restarts >= _CRASH_LOOP_RESTARTS:
                return f"{ending} It was restarted {self._restarts} times."
            longest = _LONGEST_PAUSE if self.is_ready else _LONGEST_PAUSE_AT_START
            pause = 0 if result.seconds >= _LONG_RUN else pause
            pause = min(max(2 * pause, _FIRST_PAUSE), longest)
            self._update("restarting")
            await self._until_stopped(pause)
            if self._is_stopping or self.room.why_closed:
                return None
            self._restarts += 1
        return None

    async def _until_stopped(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changes.until(lambda: self._is_stopping or self.room.why_closed)

    async def _spawn(self) -> SpawnedProcess | None:
        self.room.touch()
        if self._opened.processes.is_running(ENTRYPOINT):  # it came with a snapshot's memory
            process = self._opened.processes.get(ENTRYPOINT)
            process.output = self._output
            return process
        if not entrypoint.has_command(self._config):
            return None
        await self._managed.until_retired()  # an earlier instance may still write to the volumes
        return await entrypoint.start(
            self._opened,
            self._config,
            pty=self.service.tty,
            stdin_open=self.service.stdin_open,
            output=self._output,
        )

    async def _run_once(self) -> Result | None:
        """Runs the command to its end. A service with none only waits to be stopped."""
        self._is_starting = True
        process = self._process = await self._spawn()
        self._has_started, self._is_starting, self._exit_code = True, False, None
        self._health = "starting" if self._check else None
        self._update("running")
        watching = self._watching = asyncio.create_task(self._watch(process))
        try:
            if not process:
                await self._until_stopped()
                return None
            result = await process.wait(None)
        finally:
            self._health = None
            watching.cancel()
        # A container's processes end with its first one. One that stayed could hold a port.
        process.stream.signal(signal.SIGKILL)
        return result

    async def _watch(self, process: SpawnedProcess | None) -> None:
        """Decides when one run of the command is ready, and then keeps its health up to date."""
        if self._is_job:
            return
        if process:
            with suppress(SandroomError):  # the command may have taken all of limits.processes
                await entrypoint.settle(self.room, process, has_check=bool(self._check))
            if process.stream.ended:
                return
        if not self._check:
            self.is_ready = True
            return self._changes.notify()
        assert self._config.healthcheck
        history = HealthHistory(self._config.healthcheck)
        try:
            cause = await entrypoint.first_verdict(
                self.room, self._config, self._check, self._config.healthcheck
            )
        except SandroomError as error:
            cause = f"Its check could not run. {error.message}"
        self._set_health(cause)
        history.is_healthy = not cause
        while not self.room.why_closed:
            await asyncio.sleep(history.interval)
            if self.room.state == "running":  # a sleeping room could only time out
                cause = await self._probe(history.timeout)
                history.add(passed=not cause)
                self._set_health(None if history.is_healthy else cause)

    async def _probe(self, timeout: float) -> str | None:
        """Runs the health check, and returns why it failed, if it did."""
        assert self._check
        try:
            result = await entrypoint.probe(self.room, self._config, self._check, timeout)
        except SandroomError as error:
            return f"Its check could not run. {error.message}"
        return None if result.ok else entrypoint.describe_probe(self.room, result, timeout)

    def _set_health(self, cause: str | None) -> None:
        """`cause` says why the service is unhealthy. None is healthy."""
        health: Health = "unhealthy" if cause else "healthy"
        if health != self._health and not self.room.why_closed:
            self._health = health
            self.is_ready |= not cause
            self.room.audit.record_end("service.health", health=health)
            self._update("running", cause and f"The service {self.name} is unhealthy. {cause}")

    async def stop_command(self, grace_period: float | None) -> None:
        """Sends the stop signal, and kills the command if it outlasts the grace period."""
        self._is_stopping = True
        self._changes.notify()
        await self._changes.until(lambda: not self._is_starting)
        if (process := self._process) and not process.stream.ended:
            grace = self.service.stop_grace_period if grace_period is None else grace_period
            self.room.touch()
            with suppress(SandroomError):  # its room has closed meanwhile
                await entrypoint.ask_to_stop(process, self._config, grace)
            if not process.stream.ended:
                process.signal(signal.SIGKILL)
        if self._task:
            await asyncio.wait([self._task])
        else:
            self._end(None)

    async def stop(self, grace_period: float | None) -> None:
        """Stops the command, and then everything else that runs in the room."""
        await self.stop_command(grace_period)
        if self.room.why_closed:
            raise self.room.why_closed
        if self._state == "exited":  # or else another caller has restarted it already
            self.room.touch()
            self.room.instance.connection.signal_room(signal.SIGKILL)
            user = self.room.exec_defaults.user
            await commands.call_helper(self.room, user, "settle", "/", _KILL_MILLISECONDS)

    async def until_ready(self) -> None:
        """Waits for the last start, and raises if it failed. A restore may have made none."""
        await self._changes.until(lambda: self.is_ready or self.failure or self._was_left_alone)
        if self.failure and not self._was_left_alone:
            raise self.error(self.failure)

    async def read_logs(self, offset: int, *, wait: bool) -> Output:
        def has_ended() -> bool:
            return self.state in ("exited", "closed")

        while wait and self._output.end <= offset and not has_ended():
            if (process := self._process) and not process.stream.ended:
                with suppress(SandroomError):
                    await process.stream.until(lambda: self._output.end > offset)
            else:
                await self._changes.wait()
        pieces, next_offset = self._output.read(offset)
        return Output(pieces, next_offset, has_ended() and next_offset == self._output.end)
