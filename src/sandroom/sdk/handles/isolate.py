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
from sandroom.api.errors import ConflictError, InvalidRequestError, RoomClosedError, suggestion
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
from sandroom.api.limits import Limits, Seconds, deadline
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
    limits: Limits | None
    functions: Mapping[str, Function | Callable[..., Any]] | None
    modules: Modules | None
    env: Mapping[str, str] | None
    seed: Seed
    clock: Clock


class Isolate:
    """A JavaScript sandbox with no doors but those given here.

    It is safe across threads: cells run one at a time.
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
        """Runs a cell, with its promises and timers. Variables persist, unless `state_lost`."""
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
        """Lists the calls for which a cell has stopped, here or before the snapshot."""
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
        """Answers pending calls by their ids, and goes on with the cell that stopped for them.

        `deny` may be a dict with the reason for each. Calls that are left out stay pending.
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
        """Declares the host functions for a prompt, in "typescript" or else "python"."""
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
        """Saves variables, closures, pending promises and files, for `Isolate(snapshot=...)`.

        Without the guest, which is the WebAssembly module, the snapshot is far smaller, but only
        the same build of the guest can open it.
        """
        from sandroom.walls.isolate import snapshots

        return snapshots.encode(self._state(), with_guest)

    def fork(self, **changes: Unpack[IsolateOptions]) -> Self:
        """Returns an independent copy. It has the same options, except for `changes`."""
        return object.__new__(type(self))._start(self._options | changes, self._loop, self._state())

    def read_file(self, path: StrPath) -> bytes:
        self._check_open()
        return self._runtime.read_file(_path(path))

    def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Writes a file, and makes missing folders. A relative path starts at /workspace."""
        self._check_open()
        self._runtime.write_file(_path(path), checked("data", as_bytes(data), bytes))

    def list_files(self, path: StrPath = ".", *, recursive: bool = False) -> list[FileInfo]:
        self._check_open()
        return self._runtime.list_files(_path(path), recursive)

    def close(self) -> None:
        """Stops a running cell, and frees the memory. Closing twice is harmless."""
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
    if option in Limits.__struct_fields__:
        return f"Use limits=Limits({option}=...)."
    return suggestion(option, IsolateOptions.__optional_keys__)


def _path(path: StrPath) -> str:
    return checked("path", path_text(path), str)
