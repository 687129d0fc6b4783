"""The bare JavaScript sandbox, in the caller's own process and thread."""

import contextvars
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from sandroom.api.capture import OnText, TextCallbacks
from sandroom.api.errors import ConflictError, InvalidRequestError, RoomClosedError
from sandroom.api.isolate_specs import (
    Clock,
    Modules,
    Seed,
    clock_start,
    is_typescript,
    isolate_quota,
    read_modules,
    seed_text,
)
from sandroom.api.limits import Limits, Seconds, deadline, option_hint
from sandroom.api.results import Cell, FileInfo, PendingCall
from sandroom.api.specs import Function, as_bytes, check_function_name, checked, path_text
from sandroom.sdk.host_paths import StrPath

if TYPE_CHECKING:
    import asyncio

    from sandroom.api.approvals import Denials
    from sandroom.walls.isolate.run import Run
    from sandroom.walls.isolate.state import State

_DEFAULT_QUOTA = isolate_quota(Limits())
# The runs that the current code is inside of. Host functions inherit it, so that one that uses its
# own isolate gets an error instead of a deadlock.
_entered: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("entered", default=())


class IsolateOptions(TypedDict, total=False):
    """The keyword arguments of `Isolate` and `AsyncIsolate`.

    Attributes:
        limits: What it may use. `Limits` has the defaults.
        functions: Your own functions that the code may call as `host.NAME(...)`, by name. Wrap one
            in `Function` to set its options.
        modules: What the code may import, by name. A `str` is source code, and a `Path` is a file,
            a folder or an npm package on the host.
        env: The contents of `process.env`, which is empty by default.
        seed: A seed that makes `Math.random` and `crypto` repeat, so that they are no longer
            secret. It also starts a virtual clock at 0, unless you pass `clock`.
        clock: Where a virtual clock starts, as a Unix time or a time with a zone, or `"real"` for
            the host's clock. By default each cell starts at the real time, but cannot time its own
            work.
    """

    limits: Limits | None
    functions: Mapping[str, Function | Callable[..., Any]] | None
    modules: Modules | None
    env: Mapping[str, str] | None
    seed: Seed
    clock: Clock


class Isolate:
    """A sandbox for JavaScript and TypeScript that runs inside your own process, on any system.

    The code reaches only what you grant here. For `fetch` and the audit log, use
    `Room(wall="isolate")` instead. Use it in a `with` block, or call `close`. Threads can share one
    `Isolate`, and its cells run one at a time.

    Args:
        snapshot: The bytes from `Isolate.snapshot`, to start from that state.
        trust_guest: Whether to run a WebAssembly module in the snapshot that is not one of
            Sandroom's released builds. The module enforces the limits, so pass this only for your
            own snapshots.

    Raises:
        SnapshotError: The snapshot is damaged, or needs a module that is missing or not trusted.
    """

    __slots__ = (
        "__weakref__",
        "_closed",
        "_expiry",
        "_lock",
        "_loop",
        "_options",
        "_pid",
        "_runtime",
    )

    def __init__(
        self,
        *,
        snapshot: bytes | None = None,
        trust_guest: bool = False,
        **options: Unpack[IsolateOptions],
    ) -> None:
        self._start(options, None, snapshot, trust_guest)

    def _start(
        self,
        options: IsolateOptions,
        loop: "asyncio.AbstractEventLoop | None",
        origin: "bytes | State | None",
        trust_guest: bool = False,
    ) -> Self:
        from sandroom.walls.isolate.grants import Grants
        from sandroom.walls.isolate.runtime import Runtime
        from sandroom.walls.isolate.state import State

        for name in options.keys() - IsolateOptions.__optional_keys__:
            raise InvalidRequestError(f"An isolate has no option {name!r}.", _hint_for(name))
        limits, functions = options.get("limits"), options.get("functions") or {}
        quota = isolate_quota(checked("limits", limits, Limits)) if limits else _DEFAULT_QUOTA
        adapted = _adapted(functions, loop) if functions else {}
        env = options.get("env")
        grants = Grants(
            functions=adapted,
            modules=read_modules(options.get("modules") or {}),
            env=checked("env", env, dict[str, str]) if env else {},
            seed=seed_text(options.get("seed")),
            clock=clock_start(options.get("clock")),
        )
        if origin is not None and not isinstance(origin, State):
            from sandroom.walls.isolate import snapshots

            if not isinstance(origin, bytes | bytearray | memoryview):
                raise InvalidRequestError("snapshot takes the bytes that snapshot() gave.")
            origin = snapshots.decode(bytes(origin), quota, trust_guest)
        self._runtime = Runtime(quota, grants, origin)
        # Copies, so that a fork does not gain what the caller later adds to its own dicts.
        self._options: IsolateOptions = {
            **options,
            "functions": dict(functions) or None,
            "modules": grants.modules,
            "env": grants.env,
        }
        self._loop = loop
        self._lock = threading.Lock()
        self._pid = 0  # the process that last took the lock
        self._closed = False
        lifetime = quota.lifetime if limits and limits.lifetime else None
        self._expiry = time.monotonic() + (lifetime or math.inf)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RoomClosedError("The isolate is closed.", "Create a new one.")
        if time.monotonic() >= self._expiry:
            raise RoomClosedError("The isolate has reached its lifetime.", "Create a new one.")

    def _checked_lock(self) -> threading.Lock:
        """Returns the lock, or raises if taking it would deadlock."""
        if self._lock.locked() and self._pid != os.getpid():  # its holder is in the parent process
            raise ConflictError("The isolate was busy when the process forked.", "Make a new one.")
        if self._runtime.running in _entered.get():
            raise ConflictError(
                "A host function cannot use the isolate that is calling it.", "Use another isolate."
            )
        self._pid = os.getpid()
        return self._lock

    def run(
        self,
        code: str,
        *,
        language: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Runs code, waits for its promises and timers, and returns a `Cell`.

        Variables persist from one call to the next, unless the result has `state_lost`. An
        exception in the code is not raised here: it is in the result's `error`.

        Args:
            code: The source code. The value of its last expression is the result's `value`.
            language: `"javascript"`, which is the default, or `"typescript"`.
            inputs: Values to set as variables before the code runs, by name.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.

        Raises:
            ConflictError: An earlier cell is waiting for approval.
        """
        return self._run(code, language, inputs, timeout, on_stdout, on_stderr, None)

    def _run(
        self,
        code: str,
        language: str | None,
        inputs: Mapping[str, Any] | None,
        timeout: Seconds,
        on_stdout: OnText,
        on_stderr: OnText,
        on_start: "Callable[[Run], None] | None",
    ) -> Cell:
        if not isinstance(code, str):
            raise InvalidRequestError(f"code takes a str, not {type(code).__name__}.")
        typescript = is_typescript(language)
        setup = "" if inputs is None else _declaration(inputs)
        work = partial(self._runtime.run, code, setup=setup, typescript=typescript)
        return self._execute(work, timeout, on_stdout, on_stderr, on_start)

    def pending(self) -> list[PendingCall]:
        """Returns the calls that a stopped cell waits to have approved, even from a snapshot."""
        self._check_open()
        return self._runtime.pending()

    def resume(
        self,
        *,
        approve: Sequence[str] = (),
        deny: "Denials" = (),
        timeout: Seconds = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Cell:
        """Answers pending calls, continues the cell that made them, and returns its next `Cell`.

        Calls that you leave out stay pending.

        Args:
            approve: The ids of the calls to run.
            deny: The ids of the calls to refuse, or a dict from each id to the reason.
            timeout: How long it may run, in seconds or as text such as `"5m"`. The default is
                `limits.timeout`.
            on_stdout, on_stderr: Functions that are called with each piece of text as it arrives.

        Raises:
            ConflictError: No cell is waiting, or a copy of the isolate has already run the call.
        """
        return self._resume(approve, deny, timeout, on_stdout, on_stderr, None)

    def _resume(
        self,
        approve: Sequence[str],
        deny: "Denials",
        timeout: Seconds,
        on_stdout: OnText,
        on_stderr: OnText,
        on_start: "Callable[[Run], None] | None",
    ) -> Cell:
        from sandroom.api.approvals import read_answers
        from sandroom.walls.isolate.approvals import SpentInHome

        work = partial(self._runtime.resume, read_answers(approve, deny), SpentInHome())
        return self._execute(work, timeout, on_stdout, on_stderr, on_start)

    def _execute(
        self,
        work: "Callable[[Run], Cell]",
        timeout: Seconds,
        on_stdout: OnText,
        on_stderr: OnText,
        on_start: "Callable[[Run], None] | None",
    ) -> Cell:
        seconds = deadline(timeout, self._runtime.quota.timeout) or math.inf
        emit = TextCallbacks(stdout=on_stdout, stderr=on_stderr) or None
        with self._checked_lock():
            run = self._runtime.prepare(min(seconds, self._expiry - time.monotonic()), emit)
            outer = _entered.set((*_entered.get(), run))
            try:
                self._check_open()  # after `prepare`, so that close() cannot slip between
                if on_start:
                    on_start(run)
                cell = work(run)
            finally:
                self._runtime.running = None
                _entered.reset(outer)
                if self._closed:
                    self._runtime.close()
        if self._closed:
            self._check_open()
        return cell

    def describe(self, language: str | None = None) -> str:
        """Returns declarations of the host functions, to put in a model's prompt.

        Args:
            language: `"typescript"`, which is the default, or `"python"`.
        """
        from sandroom.api.declarations import describe

        return describe(self._runtime.grants.functions, language or "typescript")

    def interrupt(self) -> None:
        """Stops the cell that is running, or drops one that is waiting for approval."""
        self._runtime.interrupt()

    def _state(self) -> "State":
        with self._checked_lock():
            self._check_open()
            return self._runtime.state()

    def snapshot(self, *, with_guest: bool = True) -> bytes:
        """Returns the isolate's state as bytes, for `Isolate(snapshot=...)`.

        The state includes variables, closures, pending promises and files.

        Args:
            with_guest: Whether to include the WebAssembly module that runs the code. Without it the
                snapshot is far smaller, but only the same build of that module can open it.
        """
        from sandroom.walls.isolate import snapshots

        return snapshots.encode(self._state(), with_guest)

    def fork(self, **changes: Unpack[IsolateOptions]) -> Self:
        """Returns a new `Isolate` that starts as a copy of this one.

        Args:
            changes: Options of `Isolate` that are to differ in the copy.
        """
        return object.__new__(type(self))._start(self._options | changes, self._loop, self._state())

    def read_file(self, path: StrPath) -> bytes:
        """Returns the contents of one of the isolate's files.

        Args:
            path: The path in the isolate. A relative one starts at `/workspace`.
        """
        self._check_open()
        return self._runtime.read_file(_path(path))

    def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Writes a file in the isolate, and makes any missing folders above it.

        Args:
            path: The path in the isolate. A relative one starts at `/workspace`.
            data: Bytes, or text, which is written as UTF-8.
        """
        self._check_open()
        self._runtime.write_file(_path(path), checked("data", as_bytes(data), bytes))

    def list_files(self, path: StrPath = ".", *, recursive: bool = False) -> list[FileInfo]:
        """Returns a `FileInfo` for each entry of one of the isolate's folders.

        Args:
            path: The path in the isolate. A relative one starts at `/workspace`.
            recursive: Whether to include what is in its subfolders.
        """
        self._check_open()
        return self._runtime.list_files(_path(path), recursive)

    def close(self) -> None:
        """Stops any running cell, and releases the memory. Closing it again does nothing."""
        self._closed = True
        self.interrupt()
        with (
            suppress(ConflictError),
            self._checked_lock(),
        ):  # on a conflict, `_run` frees it as it ends
            self._runtime.close()


def _adapted(
    functions: Mapping[str, Function | Callable[..., Any]], loop: "asyncio.AbstractEventLoop | None"
) -> dict[str, Function]:
    from sandroom.sdk.functions import adapt

    for name in checked("functions", functions, dict[str, Any]):
        check_function_name(name)
    return {name: adapt(function, loop) for name, function in functions.items()}


def _declaration(inputs: Mapping[str, Any]) -> str:
    from sandroom.api.inputs import checked_names
    from sandroom.walls.isolate.inputs import declaration

    values = checked_names(inputs, "javascript")
    return declaration(values) if values else ""


def _hint_for(option: str) -> str:
    if option in ("network", "secrets"):
        return 'For fetch, use Room(wall="isolate").'
    return option_hint(option, IsolateOptions.__optional_keys__)


def _path(path: StrPath) -> str:
    return checked("path", path_text(path), str)
