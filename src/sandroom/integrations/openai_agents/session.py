"""One session of the OpenAI Agents SDK, in one room. It answers as the Docker session does."""

import asyncio
import io
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast
from urllib.parse import urlsplit

from agents.sandbox import errors
from agents.sandbox.session import SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from pydantic import Field

from sandroom.api.errors import (
    FileError,
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    SpawnError,
)
from sandroom.api.results import Result
from sandroom.api.specs import Mount
from sandroom.integrations.common import notes_for_model, raise_if_host_failed
from sandroom.integrations.openai_agents.terminals import Terminals
from sandroom.integrations.openai_agents.workspace import Workspace, administrator, copy_output
from sandroom.sdk.handles.async_room import AsyncRoom

Who: TypeAlias = str | User | None
_CANNOT_EXECUTE = 126
_NAME_IN_USE = 9  # the exit code of useradd and groupadd
# A model can cause each of these, so it gets the message, as from Docker, and the run goes on.
_NOT_STARTED = (InvalidRequestError, FileError, SpawnError)
_GONE = (RoomClosedError, NotFoundError)


class RoomSandboxSessionState(SandboxSessionState):
    type: Literal["sandroom"] = "sandroom"
    version: Literal[1] = 1
    room_id: str = ""
    image_id: str | None = Field(default=None, pattern=r"^im-[0-9a-f]+$")  # so it is never pulled
    was_started: bool = False  # there has been a workspace, which a resume must bring back


@dataclass(frozen=True)
class _Endpoint(ExposedPortEndpoint):
    """On a server, the path of an exposed port's URL holds its key."""

    url: str = ""

    def url_for(self, scheme: str) -> str:
        secure_or_not = super().url_for(scheme).partition(":")[0]
        return f"{secure_or_not}:{self.url.partition(':')[2].rstrip('/')}/"

    def __repr__(self) -> str:
        return f"<Endpoint {self.host}:{self.port}>"


def _name(user: Who) -> str | None:
    return (user.name if isinstance(user, User) else user) or None


@contextmanager
def _raised_as(kind: Any, **fields: object) -> Iterator[None]:
    """Turns Sandroom's errors into one of the framework's, which its tools know how to handle."""
    try:
        yield
    except SandroomError as error:
        raised = kind(**fields, cause=error)
        raised.message = f"{raised.message}: {error}"
        raised.args = (raised.message,)
        raise raised from error


def _exec_result(result: Result) -> ExecResult:
    notes = notes_for_model(result)
    if result.truncated:
        notes += "sandroom: The output was cut at the room's limit.\n"
    stderr = result.stderr_bytes + notes.encode()
    return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)


class RoomSandboxSession(BaseSandboxSession):
    """`shutdown` puts the room to sleep, as Docker stops a container. `delete` closes it."""

    state: RoomSandboxSessionState

    def __init__(
        self,
        state: RoomSandboxSessionState,
        room: AsyncRoom,
        env: Mapping[str, str],
        mounts: Sequence[Mount],
    ) -> None:
        self.state = state
        self.room = room
        self._env = env  # sent with each command, since a kept room's own is stored in plain text
        self._mounts = mounts
        self._terminals = Terminals(room)
        self._exposed: set[int] = set()
        self._is_started = False
        self._has_root = state.workspace_root_ready

    async def open_room(self) -> None:
        """Starts a new room, and makes the state refer to it."""
        await self.room
        self.state.room_id = self.room.id
        self.state.image_id = self.room._started().doors.get("image")
        self.state.workspace_root_ready = self._has_root = False

    async def close_room(self) -> None:
        self._is_started = False
        await self.room.close()

    # Starting and stopping

    async def _ensure_backend_started(self) -> None:
        self._is_started = True

    async def _prepare_backend_workspace(self) -> None:
        root = self.state.manifest.root
        try:
            await self.room.mkdir(root)
        except PermissionError:
            if not self.room.enforced.root_user:
                raise
            owner = await self.room.exec("echo $(id -u):$(id -g)", cwd="/")
            await self.room.mkdir(root, user="root")
            await self._exec_checked_nonzero("chown", owner.stdout.strip(), root)
        self._has_root = True

    async def _after_start(self) -> None:
        self.state.was_started = True
        self._set_start_state_preserved(True)

    async def _after_start_failed(self) -> None:
        self._is_started = False

    def _wrap_start_error(self, error: Exception) -> Any:
        if not isinstance(error, SandroomError):
            return error
        root = self._workspace_root_path()
        return errors.WorkspaceStartError(path=root, message=str(error), cause=error)

    async def running(self) -> bool:
        if self._is_started:
            with suppress(*_GONE):
                return bool((await self.room._link.call(self.room._lookup())).state != "closed")
        return False

    async def _shutdown_backend(self) -> None:
        self._is_started = False
        with suppress(*_GONE):
            while self._exposed:
                await self.room.unexpose(self._exposed.pop())
            if self.room._started().kept:
                async with self.room:  # leaving the block lets another process take the room
                    pass
            else:
                await self.room.sleep()

    # Commands

    def _placement(self, user: Who) -> dict[str, Any]:
        cwd = self.state.manifest.root if self._has_root else "/"
        return {"cwd": cwd, "env": self._env, "user": _name(user)}

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
    ) -> ExecResult:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*argv, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: Who = None
    ) -> ExecResult:
        if timeout is not None and timeout <= 0:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        with _raised_as(errors.ExecTransportError, command=command):
            try:
                result = await self.room.exec(command, timeout=timeout, **self._placement(user))
            except _NOT_STARTED as error:
                result = Result(exit_code=_CANNOT_EXECUTE, stderr_bytes=f"{error}\n".encode())
            raise_if_host_failed(result)
        if result.stopped_by == "timeout":
            seconds = timeout or self.room.enforced.timeout
            context = {"termination_confirmed": True}
            raise errors.ExecTimeoutError(command=command, timeout_s=seconds, context=context)
        return _exec_result(result)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        """Runs a step of a manifest. Those that need root get it, which Docker's users have."""
        adds_account = command[0] in ("useradd", "groupadd")
        if adds_account or command[0] in ("usermod", "chgrp", "chown"):
            # The manifest's variables, such as PATH, are not for root's commands.
            with _raised_as(errors.ExecTransportError, command=command):
                result = _exec_result(await self.room.exec(command, cwd="/", user="root"))
        else:
            result = await self._exec_internal(*command)
        if not (result.ok() or (adds_account and result.exit_code == _NAME_IN_USE)):
            raise errors.ExecNonZeroError(result, command=command)
        return result

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """As with Docker, `timeout` covers only the start of the process."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        with _raised_as(errors.ExecTransportError, command=command):
            try:
                async with asyncio.timeout(timeout):
                    process = await self.room.spawn(argv, pty=tty, **self._placement(user))
            except _NOT_STARTED as error:
                return PtyExecUpdate(None, f"{error}\n".encode(), _CANNOT_EXECUTE, None)
            except TimeoutError as error:
                raise errors.ExecTimeoutError(command=command, timeout_s=timeout) from error
            return await self._terminals.start(process, tty, yield_time_s, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _raised_as(errors.ExecTransportError, command=("write_stdin", str(session_id))):
            return await self._terminals.write(session_id, chars, yield_time_s, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.kill_all()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = await self.room.expose(port)
        except SandroomError as error:
            raise errors.ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                cause=error,
            ) from error
        self._exposed.add(port)
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        address = {"host": parts.hostname, "port": parts.port or (443 if tls else 80), "tls": tls}
        return _Endpoint(url=url, **cast(Any, address))

    # Files

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Any:
        """Resolves symlinks in the room. The inherited method would look at the host's files."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        with _raised_as(errors.WorkspaceArchiveReadError, path=path):
            try:
                yield
            except FileNotFoundError as error:
                raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error

    async def read(self, path: Path, *, user: Who = None) -> io.IOBase:
        checked = await self._validate_path_access(path)
        with self._reading(path):
            return io.BytesIO(await self.room.read_file(checked, user=_name(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        checked = await self._validate_path_access(path)
        with self._reading(path):
            await self.room.stat(checked)
            code = '[ -f "$1" ] && exec head -c "$2" < "$1"'
            command = ["sh", "-c", code, "sh", str(checked), str(max_bytes)]
            result = await copy_output(self.room, command, start := io.BytesIO(), max_bytes)
        if not result.ok:
            raise errors.WorkspaceArchiveReadError(path=path)
        return start.getvalue()

    async def write(self, path: Path, data: io.IOBase, *, user: Who = None) -> None:
        stream = coerce_write_payload(path=path, data=data).stream
        checked = await self._validate_path_access(path, for_write=True)
        with _raised_as(errors.WorkspaceArchiveWriteError, path=checked):
            await self.room.write_file(checked, stream, user=_name(user))

    async def _write_with_execute_bits(
        self, path: Path, data: io.IOBase, *, execute_bits: int, checksum: str, user: Who = None
    ) -> None:
        await self.write(path, data, user=user)
        bits = {"u": stat.S_IXUSR, "g": stat.S_IXGRP, "o": stat.S_IXOTH}
        classes = "".join(name for name, bit in bits.items() if execute_bits & bit)
        target = self._workspace_path_policy().normalize_sandbox_path(path, for_write=True)
        result = await self.exec("chmod", f"{classes}+x", target, shell=False, user=user)
        if not result.ok():
            raise errors.WorkspaceArchiveWriteError(path=path, context={"operation": "install"})

    # The workspace as an archive

    def _workspace(self) -> Workspace:
        return Workspace(self.room, self._workspace_root_path(), self._mounts)

    def _mount_relpaths_within_workspace(self) -> set[Path]:
        return self._workspace().host_paths

    async def persist_workspace(self) -> io.IOBase:
        with _raised_as(errors.WorkspaceArchiveReadError, path=self._workspace_root_path()):
            return await self._workspace().pack(self._persist_workspace_skip_relpaths())

    async def hydrate_workspace(self, data: io.IOBase, *, clear: bool = False) -> None:
        """Files keep their owners if the manifest has accounts. Otherwise they are the user's."""
        manifest = self.state.manifest
        user = administrator(self.room) if manifest.users or manifest.groups else None
        with _raised_as(errors.WorkspaceArchiveWriteError, path=self._workspace_root_path()):
            await self._workspace().unpack(data, user, clear=clear)

    async def _restore_snapshot_and_reapply_ephemeral_on_resume(self) -> None:
        """Adds the accounts first, so that files find their owners, and clears the files last."""
        if self.should_provision_manifest_accounts_on_resume():
            await self.provision_manifest_accounts()
        with await self.state.snapshot.restore(dependencies=self.dependencies) as archive:
            await self.hydrate_workspace(archive, clear=True)
        await self._reapply_ephemeral_manifest_on_resume()
