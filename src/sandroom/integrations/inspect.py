"""A sandbox provider for Inspect: `--sandbox sandroom`. Each service of a sample is a room."""

import asyncio
import errno
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, overload
from urllib.parse import urlsplit

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import (
    ConnectionLostError,
    FileError,
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    SpawnError,
    UnsupportedError,
)
from sandroom.api.limits import Limits
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Denial
from sandroom.api.settings import Settings, printable
from sandroom.integrations import inspect_config
from sandroom.integrations.common import (
    eval_options,
    raise_if_host_failed,
    stack_options,
    with_notes,
)
from sandroom.sdk.handles.async_compose import AsyncCompose
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.transport.holders import list_everywhere, locate
from sandroom.sdk.transport.routing import DEFAULT_LINK
from sandroom.sharing.control_socket import share_rooms
from sandroom.sharing.holder import lasting_client

_LABEL = "inspect.task"
_SAMPLE_LABEL = "inspect.sample"  # a random id that the rooms of one sample share
_OWNED_LABEL = "inspect.owned"  # on the rooms that end with their eval, even if that is killed
_CONCURRENCY = 32
_START_TIMEOUT = "1h"  # Inspect's limits do not cover a start, and the rooms have no lifetime
_CANNOT_EXECUTE = 126
_MAX_WARNINGS = 20
_HOW_TO_OPEN = "under [network] in a policy, and pass --sandbox sandroom:POLICY.toml"
_logger = logging.getLogger(__name__)  # Inspect shows its warnings, and puts them in the log


def _room_options(task_name: str, policy: str | None, cleans_up: bool) -> RoomOptions:
    """Gives the options of a sample's rooms. This blocks."""
    labels = {_LABEL: task_name, _SAMPLE_LABEL: os.urandom(8).hex()}
    options = eval_options(policy, client=None if cleans_up else lasting_client())
    if not cleans_up:
        options.pop("lease", None)
    options["labels"] = labels | ({_OWNED_LABEL: "true"} if options.get("lease") else {})
    limits, most = options["limits"] or Limits(), SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    if not limits.output and most != Limits().resolve().output:
        options["limits"] = replace(limits, output=most)
    return options


def _shell_command(room: str, user: str | None) -> str:
    """The command has to work in another terminal, which may lack this one's PATH and settings."""
    url, home = os.environ.get("SANDROOM_URL"), Settings.from_environment().home
    setting = f"SANDROOM_URL={url}" if url else f"SANDROOM_HOME={home}"
    program = ["env", setting, sys.executable, "-P", "-m", "sandroom"]
    return shlex.join([*program, "shell", "--room", room, *(["--user", user] if user else [])])


def _port_mapping(port: int, url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    usual_port = 443 if parts.scheme == "https" else 80
    host = {"host_ip": parts.hostname, "host_port": parts.port or usual_port}
    return {"container_port": port, "protocol": "tcp", "mappings": [host]}


@contextmanager
def _as_inspect_errors(user: str | None) -> Iterator[None]:
    try:
        yield
    except (RoomClosedError, ConnectionLostError, SpawnError) as error:
        raise SandboxUnavailableError(str(error)) from error
    except (InvalidRequestError, UnsupportedError) as error:
        if user is not None and error.message.startswith(("The room has no user", "user=")):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise


class RoomEnvironment(SandboxEnvironment):
    """A sample's room, or one of its services. `as_type(RoomEnvironment).room` is that room."""

    _open: ClassVar[set["RoomEnvironment"]] = set()  # each sample's default one
    _warnings: ClassVar[dict[str, set[str]]] = {}  # those that were given, by task

    def __init__(
        self,
        room: AsyncRoom,
        task_name: str = "",
        stack: AsyncCompose | None = None,
        ports: dict[int, str] | None = None,
        *,
        expects_network: bool = True,
    ) -> None:
        super().__init__()
        self.room = room
        self.stack = stack
        self._task_name = task_name
        self._ports = ports or {}
        self._expects_network = expects_network
        self._config: object = None  # by which `task_cleanup` knows its own

    @classmethod
    def config_files(cls) -> list[str]:
        """Docker's files are left out, since Inspect would prefer them to the one a task names."""
        return [inspect_config.POLICY]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        return _CONCURRENCY

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    def _warn_once(cls, task_name: str, text: str) -> None:
        given = cls._warnings.setdefault(task_name, set())
        if text not in given and len(given) < _MAX_WARNINGS:
            given.add(text)
            _logger.warning("Task %s: %s", task_name, printable(text))

    def _report(self, denial: Denial) -> None:
        """Tells the person who runs the eval, since the score may be the network's fault."""
        if denial.rule and self._expects_network:
            text = f'The network is shut to {denial.target}. To open it, allow "{denial.rule}"'
            self._warn_once(self._task_name, f"{text} {_HOW_TO_OPEN}.")

    @classmethod
    async def _start_services(
        cls, task_name: str, project: Project, options: RoomOptions
    ) -> dict[str, "RoomEnvironment"]:
        default = inspect_config.default_service(project)
        online = [name for name in project.services if project.has_way_out(name)]
        if online and not options.get("network"):
            text = f"Docker gives {', '.join(online)} the internet, but here the network is shut."
            cls._warn_once(task_name, f"{text} If the task needs it, allow hosts {_HOW_TO_OPEN}.")
        for_services = stack_options(options)
        for_services["timeout"] = _START_TIMEOUT
        for_services["copy_binds"] = True  # so that samples do not see each other
        stack = await AsyncCompose(project, **for_services)
        try:
            services = {service.name: service for service in await stack.ps()}
        except BaseException:  # Inspect gets no environment that it could clean up
            with anyio.CancelScope(shield=True):
                await stack.close(grace_period=0)
            raise
        # As in Docker, a service that has done its work and exited is no sandbox.
        running = (name for name, service in services.items() if service.state != "exited")
        return {
            name: cls(
                stack[name], task_name, stack, services[name].ports, expects_network=name in online
            )
            for name in dict.fromkeys([default, *running])
        }

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        declared = inspect_config.declared_for(config, metadata)
        policy, project = await asyncio.to_thread(inspect_config.plan_for, declared, metadata)
        options = await asyncio.to_thread(_room_options, task_name, policy, declared.cleans_up)
        if project:
            environments = await cls._start_services(task_name, project, options)
        else:
            environments = {"default": cls(await AsyncRoom(**options), task_name)}
        default = next(iter(environments.values()))
        default._config = config
        cls._open.add(default)
        return dict(environments)

    async def _close(self) -> None:
        with anyio.CancelScope(shield=True):
            await (self.stack.close(grace_period=0) if self.stack else self.room.close())
        self._open.discard(self)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await next(iter(environments.values())).as_type(RoomEnvironment)._close()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        cls._warnings.clear()
        for environment in [each for each in cls._open if each._config == config]:
            if cleanup:
                await environment._close()
                continue
            cls._open.discard(environment)
            for name, room in (environment.stack or {"default": environment.room}).items():
                print(f"{environment._task_name}, {name}: {_shell_command(room.id, None)}")
            print(f"To remove it: inspect sandbox cleanup sandroom {environment.room.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Closes the sample that has the room `id`, or else all that were not to be cleaned up."""
        listed = await list_everywhere(DEFAULT_LINK, ops.ListRooms())
        rooms = [room for room in listed if _LABEL in room.labels]
        sample_of = {room.id: room.labels.get(_SAMPLE_LABEL, room.id) for room in rooms}
        if id is None:
            samples = {sample_of[room.id] for room in rooms if _OWNED_LABEL not in room.labels}
        elif id in sample_of:
            samples = {sample_of[id]}
        else:
            raise NotFoundError(f"No eval has left a room {id!r:.80}.")
        for room_id, sample in sample_of.items():
            if sample in samples:
                await locate(DEFAULT_LINK, ops.CloseRoom(room=room_id))

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if self.room.state == "closed":
            raise ConnectionError(f"The room {self.room.id} is closed.")
        share_rooms()
        return SandboxConnection(
            type="sandroom",
            command=_shell_command(self.room.id, user),
            ports=[_port_mapping(*each) for each in self._ports.items()] or None,
            container=self.room.id,
        )

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            with _as_inspect_errors(user):
                result = await self.room.exec(
                    cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout or None
                )
        except InvalidRequestError as error:  # a model's mistake must not end its sample
            return ExecResult(False, _CANNOT_EXECUTE, "", str(error))
        raise_if_host_failed(result)
        stderr = with_notes(result.stderr, result)
        for refused in result.denials:
            self._report(refused)
        if result.stopped_by == "timeout":
            message = f"The command timed out after {result.seconds:.0f} s."
            raise SandboxTimeoutError(message, result.stdout + stderr, reason="command")
        longest = max(len(result.stdout_bytes), len(result.stderr_bytes))
        if result.truncated or longest > SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            if longest < SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE:
                limit = f"{longest} bytes"  # the room's own limit was the lower one
            raise OutputLimitExceededError(limit, result.stdout + result.stderr)
        denial = f"sandroom: {cmd[0]}: Permission denied\n"
        if (result.exit_code, result.stderr) == (_CANNOT_EXECUTE, denial):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.ok, result.exit_code, result.stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_errors(user):
            await self.room.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_errors(user):
                data = await self.room.read_file(file, user=user, max_size=limit)
        except FileError as error:
            if error.errno != errno.EFBIG:
                raise
            stated = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(stated, None) from None
        return data.decode() if text else data


sandboxenv(name="sandroom")(RoomEnvironment)
