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
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import END_OF_TIME, Operation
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

if TYPE_CHECKING:
    from sandroom.api.approvals import Denials
    from sandroom.sdk.handles.session import AsyncSession
    from sandroom.sdk.transport.client import Client
    from sandroom.sdk.transport.transfer import Transfer

OnApproval = Callable[[PendingCall], object] | None
_blocks: Counter[str] = Counter()  # the `with` blocks that are open on each kept room
_counting = threading.RLock()


class AsyncRoom(AsyncHandle[RoomInfo]):
    """A `Room` for async code. It starts with `async with`, `await`, or its first call."""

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
        """Returns a new handle on an existing room, as `Room.connect` does."""
        return await cls._connect(link_for(client, blocks=False), room_id, secrets, functions)

    async def start(self) -> Self:
        """Starts the room unless it has started, and returns this handle."""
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
        """The snapshot that the room was restored or forked from, if any."""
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
        """Runs a command, waits for it to exit, and returns its `Result`.

        A command that fails or times out raises nothing, so check `ok`. Processes that it leaves in
        the background run on until the room closes.

        Args:
            command: A string, which bash runs, or a list of a program and its arguments.
            stdin: The command's whole input. By default it is empty.
            cwd: The folder to run in. The default is the room's working folder, usually
                `/workspace`.
            env: Environment variables to add for this command.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.
            on_approval: A function that is called with each `PendingCall` of the room meanwhile. It
                returns `True` to approve, `False` or a reason to deny, or `None` to leave the call
                to others.

        Raises:
            SpawnError: The room has no process or memory to spare for the command.
        """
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
        """Returns a bash that keeps its state between commands, as `Room.session` does."""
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
        """Runs code as a notebook runs a cell, and returns a `Cell`.

        Variables persist from one call to the next, unless the result has `state_lost`. An
        exception in the code is not raised here: it is in the result's `error`.

        Args:
            code: The source code. The value of its last expression is the result's `value`.
            language: `"python"`, `"bash"`, `"javascript"`, `"typescript"` or `"r"`. The default is
                Python, or JavaScript in an isolate.
            inputs: Values to set as variables before the code runs, by name.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.
            on_display: A function that is called with a `CellEvent` for each display, such as a
                figure, as it arrives.
            on_approval: A function that is called with each `PendingCall` of the room meanwhile. It
                returns `True` to approve, `False` or a reason to deny, or `None` to leave the call
                to others.
        """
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
        """Returns the calls to host functions that wait for approval, oldest first."""
        from sandroom.api.operations.approvals import ListApprovals

        return await self._link.call(ListApprovals(room=await self._id()))

    async def approve(self, call_id: str, *, by: str = "") -> None:
        """Lets a waiting call run: at once, or in an isolate at the next `resume`.

        Args:
            call_id: The id of a `PendingCall`.
            by: Who approved it, for the ledger.

        Raises:
            NotFoundError: No such call is waiting.
            ConflictError: The call has already been denied.
        """
        from sandroom.api.operations.approvals import ApproveCall

        await self._link.call(ApproveCall(room=await self._id(), call=call_id, by=by))

    async def deny(self, call_id: str, reason: str = "", *, by: str = "") -> None:
        """Refuses a waiting call. The code that made it gets an error that it can catch.

        Args:
            call_id: The id of a `PendingCall`.
            reason: What the error tells the code.
            by: Who denied it, for the ledger.

        Raises:
            NotFoundError: No such call is waiting.
            ConflictError: The call has already been approved.
        """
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
        """Continues an isolate's cell that stopped for approval, and returns its next `Cell`.

        Args:
            approve: The ids of the calls to run.
            deny: The ids of the calls to refuse, or a dict from each id to the reason.
            by: Who answered, for the ledger.
            wait: Whether to wait first until others have answered the remaining calls.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.

        Raises:
            UnsupportedError: The room is not an isolate. On other walls the code waits in its call.
        """
        from sandroom.api.operations.approvals import ResumeCell

        answers: dict[str, Any] = {"approve": approve, "deny": as_dict(cast(Any, deny))}
        op = ResumeCell(room=await self._id(), **answers, by=by, wait=wait, timeout=timeout)
        return await call_streaming(self._link, op, on_stdout, on_stderr)

    async def describe(self, language: str | None = None) -> str:
        """Returns declarations of the host functions, to put in a model's prompt.

        Args:
            language: `"python"` or `"typescript"`. The default is Python, or TypeScript in an
                isolate.
        """
        from sandroom.api.operations.functions import DescribeFunctions

        return await self._link.call(DescribeFunctions(room=await self._id(), language=language))

    async def interrupt(self) -> None:
        """Stops the cell that is running, if any. Python code gets a `KeyboardInterrupt`."""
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
        """Starts a command without waiting for it, and returns its `Process`.

        Args:
            command: A string, which bash runs, or a list of a program and its arguments.
            pty: Whether to give the command a terminal.
            rows, columns: The size of that terminal, in characters.
            cwd: The folder to run in. The default is the room's working folder, usually
                `/workspace`.
            env: Environment variables to add for this command.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
            timeout: When to kill it, in seconds or as text such as `"5m"`. By default it has no
                timeout.
            backpressure: Whether the process waits for you to read its output. Otherwise only the
                last `limits.output` bytes are kept.

        Raises:
            SpawnError: The room has no process or memory to spare for the command.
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
        """Returns the spawned processes that are running or have ended recently."""
        return await self._link.call(ops.ListProcesses(room=await self._id()))

    async def attach(self, process_id: str) -> AsyncProcess:
        """Returns a new `Process` for a spawned process, which reads from its oldest kept output.

        Args:
            process_id: The `id` of a `Process` or a `ProcessInfo`.

        Raises:
            NotFoundError: The room has no such process.
        """
        for info in await self.processes():
            if info.id == process_id:
                return AsyncProcess(self._link, self.id, info)
        raise NotFoundError(f"The room has no process {process_id!r}.")

    async def _file_fields(self, path: StrPath, user: str | None) -> dict[str, Any]:
        return {"room": await self._id(), "path": path_text(path), "user": user}

    async def _transfer(self, user: str | None, max_size: int | str | None = None) -> "Transfer":
        from sandroom.sdk.transport.transfer import Transfer

        room = await self._id()
        budget = self.enforced.disk if max_size is None else parse_size("max_size", max_size)
        return Transfer(self._link, room, user, budget)

    async def read_file(
        self, path: StrPath, *, user: str | None = None, max_size: int | str | None = None
    ) -> bytes:
        """Returns the whole contents of a file.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
            max_size: The most to read, in bytes or as text such as `"10MiB"`. The default is
                `limits.disk`.

        Raises:
            FileError: The file cannot be read, or is larger than `max_size`.
        """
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
        """Writes a file, and makes any missing folders above it.

        The file changes only once all of the data has arrived, so a write that fails leaves the old
        contents.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            data: Text, which is written as UTF-8, or bytes, or an open file, which is streamed.
            mode: The file's permission bits, such as `0o755`. By default an existing file keeps its
                own.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.

        Raises:
            DiskFullError: The data does not fit in `limits.disk`.
        """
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
        """Returns a `FileInfo` for each entry of a folder, sorted by name.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            recursive: Whether to include what is in its subfolders.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        return await self._link.call(
            ops.ListFiles(**await self._file_fields(path, user), recursive=recursive)
        )

    async def stat(self, path: StrPath, *, user: str | None = None) -> FileInfo:
        """Returns the `FileInfo` of a path. A symlink is described, and not followed.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        return await self._link.call(ops.Stat(**await self._file_fields(path, user)))

    async def mkdir(self, path: StrPath, *, user: str | None = None) -> None:
        """Makes a folder, and any missing folders above it. It is no error if it exists.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        await self._link.call(ops.MakeFolder(**await self._file_fields(path, user)))

    async def move(self, source: StrPath, destination: StrPath, *, user: str | None = None) -> None:
        """Moves or renames a file or folder within the room.

        Args:
            source: Its path now.
            destination: Its new path, whose parent folder must exist. A file that is there is
                replaced.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        op = ops.Move(**await self._file_fields(source, user), destination=path_text(destination))
        await self._link.call(op)

    async def remove(
        self, path: StrPath, *, recursive: bool = True, user: str | None = None
    ) -> None:
        """Removes a file or folder. A path that does not exist raises `FileNotFoundError`.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            recursive: Whether to remove a folder with its contents. Otherwise it must be empty.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        await self._link.call(
            ops.Remove(**await self._file_fields(path, user), recursive=recursive)
        )

    async def watch(
        self, path: StrPath = ".", *, recursive: bool = True, user: str | None = None
    ) -> AsyncWatch:
        """Returns a `Watch` that reports every change in a folder from now on.

        Args:
            path: The path in the room. A relative one starts at the working folder, usually
                `/workspace`.
            recursive: Whether to include changes in its subfolders.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
        op = ops.StartWatch(**await self._file_fields(path, user), recursive=recursive)
        return AsyncWatch(self._link, op.room, await self._link.call(op))

    async def upload(
        self, source: StrPath, target: StrPath | None = None, *, user: str | None = None
    ) -> None:
        """Copies a file or folder from the host into the room.

        Symlinks in a folder stay symlinks. A FIFO, socket or device is left out, with a
        `SandroomWarning`.

        Args:
            source: The path on the host.
            target: The path that the copy gets in the room. The default is its own name, in the
                working folder.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
        """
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
        """Copies a file or folder from the room to the host, and returns the files that it wrote.

        Only regular files and folders are copied. A `SandroomWarning` names anything else.

        Args:
            source: The path in the room.
            target: The path that the copy gets on the host.
            only: A function that gets the `FileInfo` of each entry of a folder, and returns whether
                to copy it.
            user: The room's user to act as, such as `"root"`. The default is the room's own user.
            max_size: The most to read, in bytes or as text such as `"10MiB"`. The default is
                `limits.disk`.
        """
        transfer = await self._transfer(user, max_size)
        mounts = self._started().doors.get("mounts", ())  # each is SOURCE:TARGET:MODE
        writable = [mount.rsplit(":/", 1)[0] for mount in mounts if mount.endswith(":rw")]
        with host_errors():
            return await transfer.download(path_text(source), host_path(target), only, writable)

    async def changes(self, target: StrPath | None = None) -> AsyncChanges:
        """Returns the `Changes` that the room has made in a copy-on-write mount.

        Args:
            target: The mount's path in the room. It can be left out if there is only one such
                mount.

        Raises:
            ConflictError: There are more than 256 MiB of changes. The room keeps them.
        """
        op = ops.ReadChanges(room=await self._id(), target=path_text(target))
        return AsyncChanges(self._link, op.room, await self._link.call(op))

    async def set_network(self, network: Network, *, extend: bool = False) -> None:
        """Replaces the room's network rules, and cuts connections that they no longer allow.

        Args:
            network: The new rules. What the room has used since it started counts against their
                budgets.
            extend: Whether to add to the current rules instead of replacing them.
        """
        await self._link.call(ops.SetNetwork(room=await self._id(), network=network, extend=extend))

    async def set_secret(self, name: str, secret: Secret) -> None:
        """Adds a secret, or changes one's value, from the next request on.

        A secret that is changed keeps its placeholder, so running programs need no restart.

        Args:
            name: The name of the variable that holds the placeholder.
            secret: The value, and the hosts that may receive it.
        """
        secret = checked("secret", secret, Secret)
        await self._link.call(ops.SetSecret(room=await self._id(), name=name, secret=secret))

    async def revoke_secret(self, name: str) -> None:
        """Withdraws a secret. From the next request on, its placeholder is sent unchanged.

        Args:
            name: The name under which the secret was given.

        Raises:
            NotFoundError: The room has no such secret.
        """
        await self._link.call(ops.SetSecret(room=await self._id(), name=name, secret=None))

    async def expose(self, port: int) -> str:
        """Makes a TCP port of the room reachable from outside, and returns its URL.

        The URL is on the host's loopback, where any local program can use it. Through a server, it
        is a preview URL of that server.

        Args:
            port: The port on which a program in the room listens.
        """
        return await self._link.call(ops.Expose(room=await self._id(), port=port))

    async def ports(self) -> dict[int, str]:
        """Returns the URL of each exposed port, by port. It does not wake a sleeping room."""
        found = await self._link.call(ops.ListPorts(room=await self._id()))
        return {each.port: each.url for each in found}

    async def unexpose(self, port: int) -> None:
        """Closes an exposed port, and the connections to it.

        Args:
            port: The port that was passed to `expose`.
        """
        await self._link.call(ops.Unexpose(room=await self._id(), port=port))

    async def events(
        self,
        *,
        type: str | None = None,
        text: str = "",
        since: float = 0,
        until: float = END_OF_TIME,
        limit: int | None = None,
    ) -> list[Event]:
        """Returns the room's audit log, oldest first. It can still be read after the room closes.

        Args:
            type: Only events of this type and those under it. `"network"` covers
                `"network.denied"`.
            text: Only events that contain this text, ignoring case.
            since, until: Only events from one Unix time, and before another.
            limit: Only the newest events, up to this many.
        """
        from sandroom.api.operations.logs import ListEvents

        return await self._link.call(
            ListEvents(
                room=await self._id(), type=type, text=text, since=since, until=until, limit=limit
            )
        )

    async def actions(self) -> list[Action]:
        """Returns the room's outbound requests and host-function calls, and how each ended."""
        from sandroom.api.operations.logs import ListActions

        return await self._link.call(ListActions(room=await self._id()))

    async def usage(self) -> Usage:
        """Returns the room's `Usage`, as measured from the host.

        It does not wake a sleeping room, and still works after the room has closed.
        """
        return await self._link.call(ops.GetUsage(room=await self._id()))

    async def versions(self) -> Versions:
        """Returns the `Versions` of the kernel, runtime and image that the room runs on."""
        return await self._link.call(ops.GetVersions(room=await self._id()))

    async def snapshot(self, *, expires_in: Seconds = None, files_only: bool = False) -> Snapshot:
        """Saves the room's state, and returns a `Snapshot` from which new rooms can start.

        The room's processes are paused meanwhile. A container's snapshot has only its files. On the
        other walls it has the room's memory too.

        Args:
            expires_in: When to remove the snapshot, in seconds or as text such as `"7d"` or
                `"unlimited"`. The default is `SANDROOM_SNAPSHOT_DAYS`, which is 30 days unless you
                set it.
            files_only: Whether to save only the files, on any wall.

        Raises:
            DiskFullError: The host has no space for the snapshot.
        """
        from sandroom.api.operations.snapshots import TakeSnapshot

        return await self._link.call(
            TakeSnapshot(room=await self._id(), expires_in=expires_in, files_only=files_only)
        )

    async def restore(
        self, snapshot: Snapshot | str, *, files_only: bool = False, drop_changes: bool = False
    ) -> None:
        """Rolls the room back to a snapshot. If that fails, the room is as it was.

        The room keeps its id, limits, doors and exposed ports. Mounts are not rolled back.

        Args:
            snapshot: A `Snapshot`, or its id.
            files_only: Whether to take only the snapshot's files, and not its processes and memory.
            drop_changes: Whether to discard changes in copy-on-write mounts that have not been
                applied.

        Raises:
            ConflictError: There are such changes, and `drop_changes` is false.
            SnapshotError: The snapshot is damaged.
        """
        from sandroom.api.operations.snapshots import RestoreRoom

        op = RestoreRoom(
            room=await self._id(),
            snapshot=snapshot.id if isinstance(snapshot, Snapshot) else snapshot,
            files_only=files_only,
            drop_changes=drop_changes,
        )
        self._info = await self._link.call(op)

    async def fork(self) -> Self:
        """Returns a new room that starts as a copy of this one, as `Room.fork` does."""
        return await self._existing(self._link, ops.ForkRoom(room=await self._id()))

    async def set_lifetime(self, lifetime: float | str) -> None:
        """Sets when the room closes, in place of its earlier lifetime.

        Args:
            lifetime: The time from now, in seconds or as text such as `"2h"` or `"unlimited"`.
        """
        await self._link.call(ops.SetLifetime(room=await self._id(), lifetime=lifetime))

    async def sleep(self, *, to_disk: bool = False) -> None:
        """Freezes the room's processes until its next use, so that it uses no CPU.

        Args:
            to_disk: Whether to free its memory too. A container then keeps only its files, and its
                processes end.
        """
        await self._link.call(ops.SleepRoom(room=await self._id(), to_disk=to_disk))

    async def close(self) -> None:
        """Destroys the room with its processes and files, even if it is a kept one.

        Closing it again does nothing.
        """
        if info := await self._mark_closed():
            with suppress(NotFoundError):  # it closed so long ago that the engine has forgotten it
                await self._link.call(ops.CloseRoom(room=info.id))
