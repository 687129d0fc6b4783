"""One isolate: a guest that may be lost and replaced, its files, and its limits."""

import errno
import math
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from sandroom.api.capture import Capture, Emit
from sandroom.api.errors import InvalidRequestError, SnapshotError, file_error
from sandroom.api.limits import Quota
from sandroom.api.results import Cell, CellError, FileInfo
from sandroom.api.units import format_size
from sandroom.walls.isolate import guest
from sandroom.walls.isolate.clock import CoarseClock, virtual_start
from sandroom.walls.isolate.files import FileStore, FileView, first_folders
from sandroom.walls.isolate.grants import Grants
from sandroom.walls.isolate.machine import PAGE, Crashed, Machine, Meter
from sandroom.walls.isolate.paging import Berth
from sandroom.walls.isolate.run import Run
from sandroom.walls.isolate.state import State, apply_to, capture_state

if TYPE_CHECKING:
    from sandroom.walls.isolate.calls import Usage

MAX_CODE = 64 << 20
_LARGEST_RESULT = 64 << 20
_SMALLEST_RESULT = 4096
_FILE_CALL_TIMEOUT = 120
_FILE_CALL_PAGES = 4096
_STOPPED = 137


class _Done(msgspec.Struct):
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    value: Any = None
    value_omitted: str | None = None
    text: str | None = None
    error: CellError | None = None
    truncated: bool = False


def _failure(name: str, message: str, exit_code: int) -> _Done:
    return _Done(exit_code, error=CellError(name, message, f"{name}: {message}"))


class Runtime:
    """`run`, `state` and `close` are for one thread at a time. Every method blocks."""

    __slots__ = (
        *("_berth", "_clock", "_files", "_process", "_usage"),
        *("grants", "memory", "pages", "quota", "running"),
    )

    def __init__(self, quota: Quota, grants: Grants, state: State | None = None) -> None:
        program = state.program if state else guest.load()
        self.quota = quota
        self.grants = grants
        self.pages = program.pages + (quota.memory or 0) // PAGE
        self.running: Run | None = None
        self._process = 0 if state else os.getpid()
        self._usage: Usage | None = None
        self._clock = CoarseClock()
        self._files = FileStore(quota.disk, state.files) if state else None
        if state:
            self._check_room_for(state)
        machine = Machine(program)
        if state:
            apply_to(machine, state)
        self.memory = state.size if state else program.pages * PAGE  # as of the last run
        self._berth = Berth(machine)

    def _check_room_for(self, state: State) -> None:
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
            store = FileStore(self.quota.disk, first_folders(now))
            self._files = self._files or store  # another thread may have made one meanwhile
        return self._files

    @property
    def usage(self) -> "Usage":
        from sandroom.walls.isolate.calls import Usage

        self._usage = self._usage or Usage()
        return self._usage

    def set_env(self, env: Mapping[str, str]) -> None:
        """Between runs. The guest reads its grants again, as it does after a restore."""
        if env != self.grants.env:
            self.grants.env, self._process = dict(env), 0

    def prepare(self, timeout: float | None, emit: Emit | None) -> Run:
        """Apart from `run`, so that another thread can stop it before it has begun."""
        meter = Meter(self.quota.gas or math.inf, time.monotonic() + (timeout or math.inf))
        self.running = Run(self, meter, Capture(self.quota.output, emit), self._clock)
        return self.running

    def run(self, code: str, run: Run) -> Cell:
        with self._berth.lock:
            cell = self._run(machine := self._berth.machine(), code, run)
            self.memory = machine.size if machine.usable else self.memory
            return cell

    def _run(self, machine: Machine, code: str, run: Run) -> Cell:
        started, meter, capture = time.perf_counter(), run.meter, run.capture
        limit = min(max(self.quota.output or _LARGEST_RESULT, _SMALLEST_RESULT), _LARGEST_RESULT)
        try:
            if len(code) > MAX_CODE:
                raise InvalidRequestError("The code is longer than 64 Mi characters.")
            restored = self._process != os.getpid()  # it then draws fresh randomness
            result = run.converse(machine, ["run", code, limit, restored], self.pages)
            done = msgspec.convert(result, _Done)
        except (Crashed, msgspec.ValidationError) as crash:
            machine.close()
            done = _failure("InterpreterDied", f"The isolate crashed: {crash}.", 134)
            if "call stack exhausted" in str(crash):
                done = _failure("RangeError", "Maximum call stack size exceeded", 1)
        finally:
            self.running = None
        if not meter.stop:
            self._process = os.getpid()
        elif meter.stop == "exit":
            done = _Done(run.exit_code)
        elif meter.stop == "interrupt":
            done = _failure("Interrupted", "The host interrupted the cell.", 130)
        elif meter.stop != "raised":
            done = _Done(_STOPPED)
        stopped_by: Any = meter.stop if meter.stop in ("timeout", "memory", "gas") else None
        return Cell(
            exit_code=done.exit_code,
            stdout_bytes=bytes(capture.kept["stdout"]),
            stderr_bytes=bytes(capture.kept["stderr"]),
            truncated=capture.truncated or done.truncated,
            stopped_by=stopped_by,
            seconds=time.perf_counter() - started,
            value=done.value,
            value_omitted=done.value_omitted,
            text=done.text,
            error=done.error,
            state_lost=not machine.usable,
            gas_used=int(min(meter.used, meter.gas)),
        )

    def file_call(
        self, name: str, path: str, *arguments: object, contents: bytes | bytearray = b""
    ) -> Any:
        """One of the `calls` in files.js, on a new guest that no cell can have tampered with."""
        machine = Machine(guest.load())
        meter = Meter(math.inf, time.monotonic() + _FILE_CALL_TIMEOUT)
        run = Run(self, meter, Capture(0), CoarseClock())
        run.files = FileView(self.files, contents)
        try:
            result = run.converse(machine, ["file", name, [path, *arguments]], _FILE_CALL_PAGES)
        except Crashed:
            raise file_error(errno.E2BIG, path, "Too many entries") from None
        finally:
            machine.close()
        if code := result.get("code", run.meter.stop and "ETIMEDOUT"):
            raise file_error(getattr(errno, code), result.get("path", path), hint=_hint(code))
        return result.get("value")

    def open_file(self, path: str) -> bytearray:
        """The file's own buffer, not to be changed. Only an append alters it, by extending it."""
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
        with self._berth.lock:
            return capture_state(self._berth.machine(), self.files.copy())

    def close(self) -> None:
        self._berth.close()
        self._files = None


def _hint(code: str) -> str:
    return "An isolate keeps / and /workspace." if code == "EPERM" else ""


def _file_info(entry: dict[str, Any]) -> FileInfo:
    mode = 0o644 if entry["type"] == "file" else 0o755
    entry["modified"] /= 1000
    return FileInfo(**entry, mode=mode, uid=1000, gid=1000, target=None)
