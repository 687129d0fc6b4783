"""The room handle. `Room` is derived from it."""

import asyncio
import io
import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, Unpack, cast

from sandroom.api.capture import OnText
from sandroom.api.errors import InvalidRequestError, NotFoundError, RoomClosedError
from sandroom.api.limits import Seconds
from sandroom.api.operations import logs as log_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import snapshots as snapshot_ops
from sandroom.api.operations.base import Operation
from sandroom.api.results import (
    Action,
    Cell,
    Event,
    FileInfo,
    PendingCall,
    ProcessInfo,
    Result,
    RoomInfo,
    Snapshot,
    Usage,
    Versions,
)
from sandroom.api.specs import Network, Secret, as_bytes, checked, path_text
from sandroom.api.units import parse_size
from sandroom.sdk.handles.changes import AsyncChanges
from sandroom.sdk.handles.handle import AsyncHandle
from sandroom.sdk.handles.process import AsyncProcess, OnDisplay, as_command, call_streaming
from sandroom.sdk.handles.room_options import Draft, Functions, RoomOptions, as_dict, check_names
from sandroom.sdk.handles.watch import AsyncWatch
from sandroom.sdk.host_paths import StrPath, host_errors, host_path
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.routing import link_for
from sandroom.sdk.transport.transfer import Transfer

if TYPE_CHECKING:
    from sandroom.api.approvals import Denials
    from sandroom.sdk.handles.session import AsyncSession
    from sandroom.sdk.transport.client import Client

OnApproval = Callable[[PendingCall], object] | None
_blocks: Counter[str] = Counter()  # the `with` blocks that are open on each kept room
_counting = threading.RLock()


class AsyncRoom(AsyncHandle[RoomInfo]):
    """A disposable room. It starts with `async with`, `await`, or its first call."""

    _noun = "room"
    _closed_hint = RoomClosedError.default_hint

    def __init__(self, **options: Unpack[RoomOptions]) -> None:
        check_names(options)
        super().__init__(link_for(options.pop("client", None), blocks=False))
        self._draft = Draft(options)

    def _lookup(self) -> ops.GetRoom:
        return ops.GetRoom(room=self.id)

    async def _create(self) -> RoomInfo:
        await self._draft.create_dependencies(self._link)
        spec = self._draft.spec(None if self._link.blocks else asyncio.get_running_loop())
        return await self._link.call(ops.CreateRoom(spec=spec))

    async def _id(self) -> str:
        return (self._info or await self._start_once(self._create)).id

    @classmethod
    async def _existing(cls, link: Link, op: Operation[RoomInfo]) -> Self:
        room = cls()
        room._link, room._info = link, await link.call(op)
        return room

    @classmethod
    async def _connect(
        cls,
        link: Link,
        room_id: str,
        secrets: Mapping[str, Secret] | None,
        functions: Functions | None,
    ) -> Self:
        from sandroom.sdk.transport.holders import locate

        loop = None if link.blocks else asyncio.get_running_loop()
        given = Draft({"secrets": secrets, "functions": functions}).spec(loop)
        room = cls()
        room._link, room._info = await locate(link, ops.GetRoom(room=room_id))
        if room._started().kept or room._started().lease or secrets or functions:
            op = ops.ConnectRoom(room=room_id, secrets=given.secrets, functions=given.functions)
            room._info = await room._link.call(op)
        return room

    @classmethod
    async def connect(
        cls,
        room_id: str,
        *,
        secrets: Mapping[str, Secret] | None = None,
        functions: Functions | None = None,
        client: "Client | None" = None,
    ) -> Self:
        """A new handle on a room that is open, or that another process has kept or shares.

        Secrets and host functions are never stored, so a kept room is given them again.
        """
        return await cls._connect(link_for(client, blocks=False), room_id, secrets, functions)

    async def start(self) -> Self:
        await self._id()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        await self.start()
        if self._started().kept:
            with _counting:
                _blocks[self.id] += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        """Closes the room. A kept one stays: after its last block, this process lets go of it."""
        if not (self._info and self._info.kept):
            return await self.close()
        with _counting:
            _blocks[self.id] -= 1
            if _blocks[self.id] > 0:
                return
            del _blocks[self.id]
        if self._link.is_embedded:
            await self._link.call(ops.ReleaseRoom(room=self.id))

    @property
    def origin(self) -> Snapshot | None:
        """What the room was restored or forked from. It says what did not carry over."""
        return self._started().origin

    async def exec(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_approval: OnApproval = None,
    ) -> Result:
        """Runs a command to its end: a str in bash, a list as argv. Background children live on."""
        op = ops.Exec(
            room=await self._id(),
            command=as_command(command),
            stdin=as_bytes(stdin or b""),
            cwd=path_text(cwd),
            env=as_dict(env),
            user=user,
            timeout=timeout,
        )
        return await call_streaming(self._answering(on_approval), op, on_stdout, on_stderr)

    def session(
        self,
        name: str | None = None,
        *,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> "AsyncSession":
        """One bash, whose folder, variables, functions and jobs persist between its commands.

        With the `name` of a session that is open, as in a fork, it is a new handle on that one.
        """
        from sandroom.sdk.handles.session import AsyncSession

        options = {"cwd": path_text(cwd) or ".", "env": as_dict(env), "user": user}
        return AsyncSession(self._link, self._id, name, options)

    async def run(
        self,
        code: str,
        *,
        language: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_display: OnDisplay = None,
        on_approval: OnApproval = None,
    ) -> Cell:
        """Runs Python, or JavaScript in an isolate. Variables persist, unless `state_lost`."""
        given: dict[str, Any] = {"stream_displays": on_display is not None}
        if inputs is not None:
            from sandroom.api.inputs import fields

            given |= fields(inputs)
        room = await self._id()
        op = ops.RunCell(room=room, code=code, language=language, timeout=timeout, **given)
        return await call_streaming(
            self._answering(on_approval), op, on_stdout, on_stderr, on_display
        )

    def _answering(self, on_approval: OnApproval) -> Link:
        if on_approval is None:
            return self._link
        from sandroom.sdk.handles.approvals import AnsweringLink

        return AnsweringLink(self._link, on_approval)

    async def pending(self) -> list[PendingCall]:
        """Lists the calls to host functions that wait for approval, oldest first."""
        from sandroom.api.operations.approvals import ListApprovals

        return await self._link.call(ListApprovals(room=await self._id()))

    async def approve(self, call_id: str, *, by: str = "") -> None:
        """Lets a call run: now, or in an isolate at `resume`. The ledger names the person `by`."""
        from sandroom.api.operations.approvals import ApproveCall

        await self._link.call(ApproveCall(room=await self._id(), call=call_id, by=by))

    async def deny(self, call_id: str, reason: str = "", *, by: str = "") -> None:
        """Gives the code an error, with the reason, in place of the call's result."""
        from sandroom.api.operations.approvals import DenyCall

        await self._link.call(DenyCall(room=await self._id(), call=call_id, reason=reason, by=by))

    async def resume(
        self,
        *,
        approve: Sequence[str] = (),
        deny: "Denials" = (),
        by: str = "",
        wait: bool = False,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Goes on with an isolate's cell that stopped for approval, like `Isolate.resume`.

        With `wait`, it first waits until others have answered the rest of the calls.
        """
        from sandroom.api.operations.approvals import ResumeCell

        answers: dict[str, Any] = {"approve": approve, "deny": as_dict(cast(Any, deny))}
        op = ResumeCell(room=await self._id(), **answers, by=by, wait=wait, timeout=timeout)
        return await call_streaming(self._link, op, on_stdout, on_stderr)

    async def describe(self, language: str | None = None) -> str:
        """Declares the host functions for a prompt: in Python, or for an isolate in TypeScript."""
        from sandroom.api.operations.functions import DescribeFunctions

        return await self._link.call(DescribeFunctions(room=await self._id(), language=language))

    async def interrupt(self) -> None:
        """Stops the cell that is running. In Python, it raises KeyboardInterrupt."""
        await self._link.call(ops.InterruptCell(room=await self._id()))

    async def spawn(
        self,
        command: str | Sequence[StrPath],
        *,
        pty: bool = False,
        rows: int = 24,
        columns: int = 80,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Seconds = None,
        backpressure: bool = False,
    ) -> AsyncProcess:
        """Starts a command, by default with no timeout.

        Output past limits.output pushes out the oldest. With `backpressure` none is lost: the
        process waits until it is read.
        """
        op = ops.Spawn(
            room=await self._id(),
            command=as_command(command),
            pty=pty,
            rows=rows,
            columns=columns,
            cwd=path_text(cwd),
            env=as_dict(env),
            user=user,
            timeout=timeout,
            backpressure=backpressure,
        )
        return AsyncProcess(self._link, op.room, await self._link.call(op))

    async def processes(self) -> list[ProcessInfo]:
        """Lists the spawned processes that are running or have ended recently."""
        return await self._link.call(ops.ListProcesses(room=await self._id()))

    async def attach(self, process_id: str) -> AsyncProcess:
        """A new handle on a spawned process. It reads from the oldest output still kept."""
        for info in await self.processes():
            if info.id == process_id:
                return AsyncProcess(self._link, self.id, info)
        raise NotFoundError(f"The room has no process {process_id!r}.")

    async def _file_fields(self, path: StrPath, user: str | None) -> dict[str, Any]:
        return {"room": await self._id(), "path": path_text(path), "user": user}

    async def _transfer(self, user: str | None, max_size: int | str | None = None) -> Transfer:
        room = await self._id()
        budget = self.enforced.disk if max_size is None else parse_size("max_size", max_size)
        return Transfer(self._link, room, user, budget)

    async def read_file(
        self, path: StrPath, *, user: str | None = None, max_size: int | str | None = None
    ) -> bytes:
        """Returns the whole file. `max_size` defaults to limits.disk."""
        transfer = await self._transfer(user, max_size)
        return await transfer.read(path_text(path))

    async def write_file(
        self,
        path: StrPath,
        data: str | bytes | IO[bytes] | IO[str],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Writes all of the data or none, and makes missing folders. An open file is streamed."""
        if isinstance(data, str | bytes | bytearray | memoryview):
            data = io.BytesIO(as_bytes(data))
        if not hasattr(data, "read"):
            raise InvalidRequestError(
                f"data cannot be a {type(data).__name__}.",
                "Pass str, bytes or an open file. upload() takes a path.",
            )
        transfer = await self._transfer(user)
        if mode is not None:
            mode = checked("mode", mode, int)
        await transfer.write(path_text(path), data.read, mode)

    async def list_files(
        self, path: StrPath = ".", *, recursive: bool = False, user: str | None = None
    ) -> list[FileInfo]:
        return await self._link.call(
            ops.ListFiles(**await self._file_fields(path, user), recursive=recursive)
        )

    async def stat(self, path: StrPath, *, user: str | None = None) -> FileInfo:
        """Describes a file. A symlink is described, not followed."""
        return await self._link.call(ops.Stat(**await self._file_fields(path, user)))

    async def mkdir(self, path: StrPath, *, user: str | None = None) -> None:
        """Makes a folder and its parents. It is no error if the folder exists."""
        await self._link.call(ops.MakeFolder(**await self._file_fields(path, user)))

    async def move(self, source: StrPath, destination: StrPath, *, user: str | None = None) -> None:
        op = ops.Move(**await self._file_fields(source, user), destination=path_text(destination))
        await self._link.call(op)

    async def remove(
        self, path: StrPath, *, recursive: bool = True, user: str | None = None
    ) -> None:
        await self._link.call(
            ops.Remove(**await self._file_fields(path, user), recursive=recursive)
        )

    async def watch(
        self, path: StrPath = ".", *, recursive: bool = True, user: str | None = None
    ) -> AsyncWatch:
        """Watches a folder. Every change after this call returns is reported."""
        op = ops.StartWatch(**await self._file_fields(path, user), recursive=recursive)
        return AsyncWatch(self._link, op.room, await self._link.call(op))

    async def upload(
        self, source: StrPath, target: StrPath | None = None, *, user: str | None = None
    ) -> None:
        """Streams a host file or folder to `target`, by default its own name in /workspace."""
        transfer = await self._transfer(user)
        name = os.path.basename(os.path.abspath(host_path(source)))
        with host_errors():
            await transfer.upload(Path(source), name if target is None else path_text(target))

    async def download(
        self,
        source: StrPath,
        target: StrPath,
        *,
        only: Callable[[FileInfo], bool] | None = None,
        user: str | None = None,
        max_size: int | str | None = None,
    ) -> list[Path]:
        """Streams a file, or a folder's regular files, to the host, and lists what it wrote."""
        transfer = await self._transfer(user, max_size)
        mounts = self._started().doors.get("mounts", ())  # each is SOURCE:TARGET:MODE
        writable = [mount.rsplit(":/", 1)[0] for mount in mounts if mount.endswith(":rw")]
        with host_errors():
            return await transfer.download(path_text(source), host_path(target), only, writable)

    async def changes(self, target: StrPath | None = None) -> AsyncChanges:
        """What was changed in the copy-on-write mount at `target`, or in the only one."""
        op = ops.ReadChanges(room=await self._id(), target=path_text(target))
        return AsyncChanges(self._link, op.room, await self._link.call(op))

    async def set_network(self, network: Network, *, extend: bool = False) -> None:
        """Replaces the rules, and cuts what they no longer allow. Budgets count from the start.

        With `extend`, it adds to the rules.
        """
        await self._link.call(ops.SetNetwork(room=await self._id(), network=network, extend=extend))

    async def set_secret(self, name: str, secret: Secret) -> None:
        """Adds or rotates a secret. The placeholder stays the same."""
        secret = checked("secret", secret, Secret)
        await self._link.call(ops.SetSecret(room=await self._id(), name=name, secret=secret))

    async def revoke_secret(self, name: str) -> None:
        """Withdraws a secret. From the next request on, its placeholder is sent unchanged."""
        await self._link.call(ops.SetSecret(room=await self._id(), name=name, secret=None))

    async def expose(self, port: int) -> str:
        """A URL on the host's loopback for the room's port. Any local program can use it."""
        return await self._link.call(ops.Expose(room=await self._id(), port=port))

    async def ports(self) -> dict[int, str]:
        """The URL of each exposed port. It does not wake the room."""
        found = await self._link.call(ops.ListPorts(room=await self._id()))
        return {each.port: each.url for each in found}

    async def unexpose(self, port: int) -> None:
        await self._link.call(ops.Unexpose(room=await self._id(), port=port))

    async def events(
        self,
        *,
        type: str | None = None,
        text: str = "",
        since: float = 0,
        until: float = log_ops.END_OF_TIME,
        limit: int | None = None,
    ) -> list[Event]:
        """The room's audit log, oldest first. It can still be read after the room closes."""
        return await self._link.call(
            log_ops.ListEvents(
                room=await self._id(), type=type, text=text, since=since, until=until, limit=limit
            )
        )

    async def actions(self) -> list[Action]:
        """The room's outbound requests and host-function calls, and how each ended."""
        return await self._link.call(log_ops.ListActions(room=await self._id()))

    async def usage(self) -> Usage:
        """Returns what the room has used, as measured from the host.

        It does not wake the room, and works after the room has closed.
        """
        return await self._link.call(ops.GetUsage(room=await self._id()))

    async def versions(self) -> Versions:
        """Returns the versions of the kernel, runtime and image that the room runs on."""
        return await self._link.call(ops.GetVersions(room=await self._id()))

    async def snapshot(self, *, expires_in: Seconds = None, files_only: bool = False) -> Snapshot:
        """Saves the room's state, for `Room(snapshot=...)`. Its processes pause meanwhile."""
        return await self._link.call(
            snapshot_ops.TakeSnapshot(
                room=await self._id(), expires_in=expires_in, files_only=files_only
            )
        )

    async def restore(
        self, snapshot: Snapshot | str, *, files_only: bool = False, drop_changes: bool = False
    ) -> None:
        """Rolls the room back to a snapshot, with the same id, limits, doors and exposed ports.

        Unapplied changes in a copy-on-write mount make it fail, unless `drop_changes`.
        """
        op = snapshot_ops.RestoreRoom(
            room=await self._id(),
            snapshot=snapshot.id if isinstance(snapshot, Snapshot) else snapshot,
            files_only=files_only,
            drop_changes=drop_changes,
        )
        self._info = await self._link.call(op)

    async def fork(self) -> Self:
        """A new room with the same limits and doors, and what a snapshot would capture."""
        return await self._existing(self._link, ops.ForkRoom(room=await self._id()))

    async def set_lifetime(self, lifetime: float | str) -> None:
        """Makes the room close when `lifetime` has passed, counted from now."""
        await self._link.call(ops.SetLifetime(room=await self._id(), lifetime=lifetime))

    async def sleep(self, *, to_disk: bool = False) -> None:
        """Pauses the room's processes until its next use.

        On disk it gives its memory back. A container then keeps only its files.
        """
        await self._link.call(ops.SleepRoom(room=await self._id(), to_disk=to_disk))

    async def close(self) -> None:
        """Destroys the room with its processes and files, kept or not. Twice is harmless."""
        if info := await self._mark_closed():
            with suppress(NotFoundError):  # it closed so long ago that the engine has forgotten it
                await self._link.call(ops.CloseRoom(room=info.id))
