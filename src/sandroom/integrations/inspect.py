"""A sandbox provider for Inspect: `sandbox="sandroom"`, or `("sandroom", "policy.toml")`."""

import asyncio
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from msgspec.structs import replace

from sandroom.api.errors import (
    ConnectionLostError,
    FileError,
    InvalidRequestError,
    RoomClosedError,
    SpawnError,
    UnsupportedError,
)
from sandroom.api.limits import Limits
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.images import GetImage
from sandroom.api.results import describe_denials
from sandroom.integrations import inspect_config
from sandroom.sdk.handles.async_room import AsyncRoom
from sandroom.sdk.transport.routing import DEFAULT_LINK

_LABEL = "inspect.task"
_CONCURRENCY = 32
_CANNOT_EXECUTE = 126


def _limits(stated: Limits) -> Limits:
    """Lifts the time limits that a policy does not state, because Inspect keeps its own."""
    most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    return replace(
        stated,
        timeout=stated.timeout or "unlimited",
        lifetime=stated.lifetime or "unlimited",
        idle=stated.idle or "unlimited",
        output=stated.output or (None if most == Limits().resolve().output else most),
    )


async def _start_entrypoint(room: AsyncRoom) -> None:
    """Starts the image's ENTRYPOINT, with the same CMD that Inspect's Docker provider gives it."""
    info = await DEFAULT_LINK.call(ops.GetRoom(room=room.id))
    image = await DEFAULT_LINK.call(GetImage(image=info.doors["image"]))
    if image.config.entrypoint:
        await room.spawn([*image.config.entrypoint, "tail", "-f", "/dev/null"])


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
    """One room for each sample. `sandbox().as_type(RoomEnvironment).room` is that room."""

    _open: ClassVar[dict[AsyncRoom, object]] = {}  # each open room, and its configuration

    def __init__(self, room: AsyncRoom) -> None:
        super().__init__()
        self.room = room

    @classmethod
    def config_files(cls) -> list[str]:
        return inspect_config.config_files()

    @classmethod
    def is_docker_compatible(cls) -> bool:
        """Says yes, or Inspect would run a task without its Dockerfile or compose file."""
        inspect_config.check_sample()
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        return _CONCURRENCY

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Starts and closes one room, so that a mistake shows once and layers build once."""
        environments = await cls.sample_init(task_name, config, {})
        await cls.sample_cleanup(task_name, config, environments, interrupted=False)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options = await asyncio.to_thread(inspect_config.room_options, config)
        options["limits"] = _limits(options.get("limits") or Limits())
        options["labels"] = {_LABEL: task_name}
        room = await AsyncRoom(**options)
        cls._open[room] = config
        if inspect_config.is_docker_image(config):
            try:
                await _start_entrypoint(room)
            except BaseException:  # Inspect gets no environment that it could clean up
                await cls._close(room)
                raise
        return {"default": cls(room)}

    @classmethod
    async def _close(cls, room: AsyncRoom) -> None:
        with anyio.CancelScope(shield=True):
            await room.close()
        cls._open.pop(room, None)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await cls._close(environment.as_type(RoomEnvironment).room)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        for room in [room for room, own in cls._open.items() if own == config]:
            if cleanup:
                await cls._close(room)
            else:
                del cls._open[room]

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Closes rooms that were left on a server. Embedded rooms end with their process."""
        for info in await DEFAULT_LINK.call(ops.ListRooms()):
            if _LABEL in info.labels and id in (None, info.id):
                await DEFAULT_LINK.call(ops.CloseRoom(room=info.id))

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
        stderr = result.stderr
        if result.denials:  # a model sees nothing but the output
            stderr = f"{stderr.rstrip()}\n{describe_denials(result.denials)}".lstrip("\n")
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
