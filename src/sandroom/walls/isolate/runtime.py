"""One isolate: a guest that may be lost and replaced, its files, and its limits."""

import errno
import math
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from sandroom.api.capture import Capture, Emit
from sandroom.api.errors import ConflictError, InvalidRequestError, SnapshotError, file_error
from sandroom.api.limits import Quota
from sandroom.api.results import Cell, CellError, FileInfo, PendingCall
from sandroom.api.units import format_size
from sandroom.walls.isolate import guest, pool
from sandroom.walls.isolate.clock import CoarseClock, virtual_start
from sandroom.walls.isolate.files import FileStore, FileView, initial_folders
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.machine import PAGE, Crashed, Machine, Meter
from sandroom.walls.isolate.paging import PagedMachine
from sandroom.walls.isolate.run import Run
from sandroom.walls.isolate.state import State, apply_to, capture_state

if TYPE_CHECKING:
    from sandroom.api.approvals import Answer
    from sandroom.walls.isolate.approvals import SpentCalls, StoppedCell
    from sandroom.walls.isolate.calls import CallUsage

MAX_CODE = 64 << 20
_LARGEST_RESULT = 64 << 20
_SMALLEST_RESULT = 4096
_FILE_CALL_TIMEOUT = 120
_FILE_CALL_PAGES = 4096
_KILLED_EXIT_CODE = 137
_WAITING_EXIT_CODE = 75  # EX_TEMPFAIL


class _Outcome(msgspec.Struct):
    """What the guest reports at the end of a cell."""

    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    value: Any = None
    value_omitted: str | None = None
    text: str | None = None
    error: CellError | None = None
    truncated: bool = False


def _failure(name: str, message: str, exit_code: int) -> _Outcome:
    return _Outcome(exit_code, error=CellError(name, message, f"{name}: {message}"))


class Runtime:
    """Runs an isolate's cells and file calls. Every method blocks.

    Only one thread at a time may use `run`, `state` and `close`. If the guest crashes or cannot be
    stopped cleanly, the next run gets a new one, with the same files but no variables.
    """

    __slots__ = (
        "_clock",
        "_files",
        "_initialised_in",
        "_lost_variables",
        "_new_size",
        "_paged",
        "_usage",
        "grants",
        "memory",
        "pages",
        "quota",
        "running",
        "stopped",
    )

    def __init__(self, quota: Quota, grants: Grants, state: State | None = None) -> None:
        program = state.program if state else guest.load()
        self.quota = quota
        self.grants = grants
        self.pages = program.pages + (quota.memory or 0) // PAGE
        self.running: Run | None = None
        self.stopped: StoppedCell | None = None  # for approval
        # In any other process, or at 0, the guest must read its grants and draw randomness again.
        self._initialised_in = 0 if state else os.getpid()
        self._usage: CallUsage | None = None
        self._clock = CoarseClock()
        self._files = FileStore(quota.disk, state.files) if state else None
        if state:
            self._check_fits(state)
        if state and state.cell:
            from sandroom.walls.isolate import approvals

            self.stopped = approvals.StoppedCell.restored(state.cell, grants.functions)
        machine = pool.take(program)
        if state:
            apply_to(machine, state)
        self._new_size = program.pages * PAGE
        self._lost_variables = False  # between two cells, which the next one reports
        self.memory = state.size if state else self._new_size  # as of the last run
        self._paged = PagedMachine(machine)

    def _check_fits(self, state: State) -> None:
        needs = {"memory": state.size - state.program.pages * PAGE, "disk": self.files.used}
        for limit, need in needs.items():
            if need > (getattr(self.quota, limit) or math.inf):
                raise SnapshotError(
                    f"The snapshot needs {format_size(need)} of {limit}.", f"Raise limits.{limit}."
                )

    @property
    def files(self) -> FileStore:
        if not self._files:
            start = virtual_start(self.grants)
            now = time.time_ns() // 1_000_000 if start is None else start
            store = FileStore(self.quota.disk, initial_folders(now))
            self._files = self._files or store  # another thread may have made one meanwhile
        return self._files

    @property
    def usage(self) -> "CallUsage":
        from sandroom.walls.isolate.calls import CallUsage

        self._usage = self._usage or CallUsage()
        return self._usage

    def set_env(self, env: Mapping[str, str]) -> None:
        """Replaces the environment. Call it between runs: the next one reads its grants again."""
        if env != self.grants.env:
            self.grants.env = dict(env)
            self._initialised_in = 0

    def prepare(self, timeout: float | None, emit: Emit | None) -> Run:
        """Makes the Run to pass to `run`. Another thread can stop it even before it has begun."""
        meter = Meter(self.quota.gas or math.inf, time.monotonic() + (timeout or math.inf))
        self.running = Run(self, meter, Capture(self.quota.output, emit), self._clock)
        return self.running

    def interrupt(self) -> None:
        """Stops the running cell, or drops one that waits for approval. Any thread may call it."""
        if run := self.running:
            run.stop("interrupt")
        self.stopped = None

    def held_memory(self) -> tuple[int, int]:
        """Returns the bytes of its variables and of its files. A new isolate's pages are shared."""
        return self.memory - self._new_size, files.used if (files := self._files) else 0

    def drop_variables(self) -> None:
        """Gives the memory back to the host, and keeps the files. Any thread may call it."""
        if run := self.running:
            run.stop("host_memory")
        elif self._paged.reset_if_idle():
            self.memory, self._lost_variables, self.stopped = self._new_size, True, None

    def pending(self) -> list[PendingCall]:
        return stopped.pending() if (stopped := self.stopped) else []

    def resume(self, answers: "Mapping[str, Answer]", spent: "SpentCalls", run: Run) -> Cell:
        """Goes on with the cell that stopped for approval, on the gas that it had left."""
        try:
            if not (cell := self.stopped):
                raise ConflictError("No cell is waiting for approval.", "Use run().")
            run.meter.gas = max(run.meter.gas - cell.gas, 0)
            if not run.meter.gas:
                run.stop("gas")
            errors = {} if run.meter.stop else cell.accept(answers, self.grants.functions, spent)
            run.resumes, self.stopped = (cell, errors), None
            return self.run("", run)
        finally:
            self.running = None

    def run(self, code: str, run: Run, setup: str = "", typescript: bool = False) -> Cell:
        """Runs a cell. `setup` declares its inputs, and runs first on the same budget."""
        if self.stopped:
            self.running = None
            raise ConflictError(
                "The last cell is waiting for approval.",
                "Answer its pending calls with resume(), or drop it with interrupt().",
            )
        with self._paged.lock:
            machine = self._paged.machine()
            cell = self._run(machine, code, run, setup, typescript)
            self.memory = machine.size if machine.usable else self._new_size
            return cell

    def _run(self, machine: Machine, code: str, run: Run, setup: str, typescript: bool) -> Cell:
        started = time.perf_counter()
        meter, capture = run.meter, run.capture
        limit = min(max(self.quota.output or _LARGEST_RESULT, _SMALLEST_RESULT), _LARGEST_RESULT)
        try:
            if len(code) + len(setup) > MAX_CODE:
                raise InvalidRequestError("The code is longer than 64 Mi characters.")
            if typescript:
                code = run.strip_types(code)
            restored = self._initialised_in != os.getpid()
            result = {}
            if setup:
                result = run.execute(machine, ["run", setup, limit, restored], self.pages)
                restored = False
            if run.resumes:
                result = run.resume(machine, *run.resumes, restored, self.pages)
            elif "error" not in result:
                result = run.execute(machine, ["run", code, limit, restored], self.pages)
            outcome = msgspec.convert(result, _Outcome)
        except (Crashed, msgspec.ValidationError) as crash:
            machine.close()
            outcome = _failure("InterpreterDied", f"The isolate crashed: {crash}.", 134)
            if "call stack exhausted" in str(crash):
                outcome = _failure("RangeError", "Maximum call stack size exceeded", 1)
        finally:
            self.running = None
        if not meter.stop:
            if not run.resumes:  # an older guest reads its grants only as a cell starts
                self._initialised_in = os.getpid()
        elif meter.stop == "exit":
            outcome = _Outcome(run.exit_code)
        elif meter.stop == "interrupt":
            outcome = _failure("Interrupted", "The host interrupted the cell.", 130)
        elif meter.stop != "raised":
            outcome = _Outcome(_KILLED_EXIT_CODE)
        if meter.stop == "host_memory":
            machine.close()
        limits = ("timeout", "memory", "host_memory", "gas")
        stopped_by: Any = meter.stop if meter.stop in limits else None
        was_lost, self._lost_variables = self._lost_variables, False
        if run.needs_approval and not meter.stop:
            self.stopped = run.stopped_cell()
            stopped_by, outcome = "approval", _Outcome(_WAITING_EXIT_CODE)
        return Cell(
            exit_code=outcome.exit_code,
            stdout_bytes=bytes(capture.kept["stdout"]),
            stderr_bytes=bytes(capture.kept["stderr"]),
            truncated=capture.truncated or outcome.truncated,
            stopped_by=stopped_by,
            seconds=time.perf_counter() - started,
            value=outcome.value,
            value_omitted=outcome.value_omitted,
            text=outcome.text,
            error=outcome.error,
            state_lost=was_lost or not machine.usable,
            gas_used=int(min(meter.used, meter.gas)),
            pending=self.pending(),
        )

    def file_call(
        self, name: str, path: str, *arguments: object, contents: bytes | bytearray = b""
    ) -> Any:
        """Runs one of the `calls` in files.js, on a new guest that no cell has tampered with."""
        machine = Machine(guest.load())
        meter = Meter(math.inf, time.monotonic() + _FILE_CALL_TIMEOUT)
        run = Run(self, meter, Capture(0), CoarseClock())
        run.files = FileView(self.files, contents)
        try:
            result = run.execute(machine, ["file", name, [path, *arguments]], _FILE_CALL_PAGES)
        except Crashed:
            raise file_error(errno.E2BIG, path, "Too many entries") from None
        finally:
            machine.close()
        if code := result.get("code", "ETIMEDOUT" if meter.stop else None):
            hint = "An isolate keeps / and /workspace." if code == "EPERM" else ""
            raise file_error(getattr(errno, code), result.get("path", path), hint=hint)
        return result.get("value")

    def open_file(self, path: str) -> bytearray:
        """Returns the file's own buffer, which must not be changed. An append may extend it."""
        info = self.stat(path)
        contents = self.files.contents(info.path)
        if contents is None:
            raise file_error(errno.EISDIR if info.type == "directory" else errno.ENOENT, info.path)
        return contents

    def read_file(self, path: str) -> bytes:
        return bytes(self.open_file(path))

    def write_file(self, path: str, data: bytes | bytearray, append: bool = False) -> None:
        """The guest applies the rules to an empty write, and the store takes `data` in one step."""
        self.file_call("write", path, "", append, contents=data)

    def list_files(self, path: str, recursive: bool) -> list[FileInfo]:
        listed = map(_file_info, self.file_call("list", path, bool(recursive)))
        return sorted(listed, key=lambda info: info.name.split("/"))

    def stat(self, path: str) -> FileInfo:
        return _file_info(self.file_call("stat", path))

    def state(self) -> State:
        with self._paged.lock:
            state = capture_state(self._paged.machine(), self.files.copy())
            return state._replace(cell=stopped.save()) if (stopped := self.stopped) else state

    def close(self) -> None:
        self._paged.close()
        self._files = self.stopped = None


def _file_info(entry: dict[str, Any]) -> FileInfo:
    mode = 0o644 if entry["type"] == "file" else 0o755
    entry["modified"] /= 1000
    return FileInfo(**entry, mode=mode, uid=1000, gid=1000, target=None)
