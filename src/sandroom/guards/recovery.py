"""Makes sure that a guard's sweep happens, even if its process is killed or the machine stops."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from sandroom.guards import owners
from sandroom.guards.git_hooks import unpin_common_folder
from sandroom.guards.messages import Tell, to_stderr
from sandroom.guards.search_paths import trusted
from sandroom.guards.sweep import Baseline, sweep

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A shell waits, so that Python starts only if the pipe closes with no line in it.
_WAIT = 'read -r line || exec "$@"'
# Sandroom is loaded by its path, since the folder that holds it may be one that the room writes.
_RECOVER = """import importlib.util, json, sys
package, module, function, arguments, sys.path[:] = json.loads(sys.argv[1])
spec = importlib.util.spec_from_file_location("sandroom", package)
sys.modules["sandroom"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["sandroom"])
getattr(importlib.import_module(module), function)(*arguments)"""
_ROOM_EXIT_SECONDS = 0.5


@contextmanager
def _alone(records: Path) -> Iterator[None]:
    with (records / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:  # closing would leave the lock with a child that another thread has forked
            fcntl.flock(lock, fcntl.LOCK_UN)


def _read(file: IO[bytes]) -> Baseline:
    return msgspec.convert(json.load(file), Baseline)


def _running_guards(records: Path) -> dict[Path, Baseline]:
    """The guards whose processes are alive, by their records."""
    found = {}
    for record in records.glob("v2-*.json"):
        with suppress(FileNotFoundError, json.JSONDecodeError), record.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found[record] = _read(file)
    return found


def _bound_by_others(record: Path) -> list[str]:
    """Lists the paths that other stacks write. The last of them gives the files back."""
    guards = _running_guards(record.parent)
    return [path for other in guards.keys() - {record} for path in guards[other].writable]


def guarded_folders(records: Path) -> list[Path]:
    """The folder of each guard that has yet to sweep."""
    with _alone(records):  # or the probe could make an abandoned guard look alive
        return [Path(baseline.project) for baseline in _running_guards(records).values()]


def _sweep(record: Path, baseline: Baseline, tell: Tell) -> None:
    if baseline.writable:  # first, since the sweep cannot look into another user's folder
        owners.give_back(baseline.writable, _bound_by_others(record), tell)
    sweep(baseline, tell)


def finish_abandoned(
    records: Path, project: Path, tell: Tell = to_stderr, *, just_killed: bool = False
) -> None:
    """Sweeps for each guard of this project whose process is gone, and so holds no lock."""
    with _alone(records):
        for path in records.glob("v[12]-*.json"):
            with (
                suppress(BlockingIOError, FileNotFoundError, json.JSONDecodeError),
                path.open("rb") as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                baseline = _read(file)
                root = Path(baseline.project)
                if project.is_relative_to(root) or root.is_relative_to(project):
                    _sweep(path, baseline, tell)
                    if just_killed:  # the kernel may not have ended the room's processes yet
                        time.sleep(_ROOM_EXIT_SECONDS)
                        _sweep(path, baseline, tell)
                    for folder in baseline.repositories:
                        unpin_common_folder(Path(folder))
                    _remove_record(path)


def _remove_record(record: Path) -> None:
    shutil.rmtree(record.with_suffix(""), ignore_errors=True)
    record.unlink(missing_ok=True)


@contextmanager
def ignoring_signals() -> Iterator[None]:
    """Only the main thread is interrupted by a signal, and only it may set a handler."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def watching(
    function: Callable[..., None], arguments: Sequence[str], project: Path, held: Sequence[int] = ()
) -> Iterator[Callable[[], object]]:
    """Starts a watcher, which calls the function if this process dies. Gives a way to dismiss it.

    The watcher keeps the descriptors in `held`, and runs no code from the project.
    """
    package = str(Path(__file__).parents[1] / "__init__.py")
    call = [package, function.__module__, function.__name__, arguments, trusted(sys.path, project)]
    with subprocess.Popen(
        ["/bin/sh", "-c", _WAIT, "sh", sys.executable, "-I", "-c", _RECOVER, json.dumps(call)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        pass_fds=held,
    ) as watcher:
        yield lambda: watcher.communicate(b"\n")


def _sweep_after_kill(records: str, project: str) -> None:
    with suppress(FileNotFoundError):  # SANDROOM_HOME was removed, and the record with it
        finish_abandoned(Path(records), Path(project), just_killed=True)


@contextmanager
def sweeping_afterwards(records: Path, baseline: Baseline, tell: Tell) -> Iterator[Path]:
    """Runs the sweep when the block ends. Gives a scratch folder that lasts until then.

    If this process is killed, a watcher process runs it. If the machine stops, the record that is
    left in `records` makes the project's next guard run it.
    """
    path = records / f"v2-{os.urandom(6).hex()}.json"
    arguments = str(records), baseline.project
    with (
        watching(_sweep_after_kill, arguments, Path(baseline.project)) as dismiss,
        path.open("xb", buffering=0) as record,
    ):
        fcntl.flock(record, fcntl.LOCK_EX)
        record.write(json.dumps(msgspec.to_builtins(baseline)).encode())
        os.fsync(record.fileno())
        path.with_suffix("").mkdir()
        try:
            if baseline.writable:
                with _alone(records):  # another stack may be giving the same files back
                    owners.restore(baseline.writable, tell)
            yield path.with_suffix("")
        finally:
            with ignoring_signals():
                for folder in (records.parent, records):  # the user may have removed them
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with _alone(records):
                    _sweep(path, baseline, tell)
                    _remove_record(path)
                dismiss()
