"""Makes sure that a guard's sweep happens, even if its process is killed or the machine stops."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sandroom.cli.guards.git_hooks import unpin_common_folder
from sandroom.cli.guards.sweep import Baseline, sweep

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# A shell waits, so that Python starts only if the pipe closes with no line in it.
_WAIT = 'read -r line || exec "$@"'
_RECOVER = f"""import sys
records, project, *sys.path[:] = sys.argv[1:]
from {__name__} import Path, finish_abandoned
finish_abandoned(Path(records), Path(project), just_killed=True)"""
_ROOM_EXIT_SECONDS = 0.5


def finish_abandoned(records: Path, project: Path, *, just_killed: bool = False) -> None:
    """Sweeps for each guard of this project whose process is gone, and so holds no lock."""
    with (records / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in records.glob("v[12]-*.json"):
            with (
                suppress(BlockingIOError, FileNotFoundError, json.JSONDecodeError),
                path.open("rb") as file,
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                baseline = msgspec.convert(json.load(file), Baseline)
                root = Path(baseline.project)
                if project.is_relative_to(root) or root.is_relative_to(project):
                    sweep(baseline)
                    if just_killed:  # the kernel may not have ended the room's processes yet
                        time.sleep(_ROOM_EXIT_SECONDS)
                        sweep(baseline)
                    for folder in baseline.repositories:
                        unpin_common_folder(Path(folder))
                    _remove_record(path)


def _remove_record(record: Path) -> None:
    shutil.rmtree(record.with_suffix(""), ignore_errors=True)
    record.unlink()


@contextmanager
def sweeping_afterwards(records: Path, baseline: Baseline) -> Iterator[Path]:
    """Runs the sweep when the block ends. Gives a scratch folder that lasts until then.

    If this process is killed, a watcher process runs it. If the machine stops, the record that is
    left in `records` makes the project's next guard run it.
    """
    path = records / f"v2-{os.urandom(6).hex()}.json"
    recover = [sys.executable, "-I", "-c", _RECOVER, str(records), baseline.project, *sys.path]
    with (
        subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, "sh", *recover],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        ) as watcher,
        path.open("xb", buffering=0) as record,
    ):
        fcntl.flock(record, fcntl.LOCK_EX)
        record.write(json.dumps(msgspec.to_builtins(baseline)).encode())
        os.fsync(record.fileno())
        path.with_suffix("").mkdir()
        try:
            yield path.with_suffix("")
        finally:
            handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
            sweep(baseline)
            _remove_record(path)
            watcher.communicate(b"\n")
            for number, handler in handlers.items():
                signal.signal(number, handler)
