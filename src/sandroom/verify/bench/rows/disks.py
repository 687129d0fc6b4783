"""The contenders of the rows for rooms whose files are on disk."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable

from sandroom import Limits, Room
from sandroom.api.settings import Settings
from sandroom.images.bare_root import UPPER
from sandroom.verify.bench.rows.work import TRUE, Work, expect

_LIMITS = Limits(disk="10GiB", memory="512MiB", timeout="10m")
_WRITE = "dd if=/dev/zero of=large bs=1M count=2861 status=none"  # 3 GB


def _timed_write(run: Callable[[str], object], folder: str, *, syncs: bool) -> float:
    """Times the write. Each starts on a disk with nothing pending, and cleans up untimed.

    A room's own fsync does nothing, so `folder` is on the file system that is under its overlay.
    """
    os.sync()
    started = time.perf_counter()
    run(f"{_WRITE} && sync -f {folder}" if syncs else _WRITE)
    seconds = time.perf_counter() - started
    run("rm large")
    return seconds


def _in_room(*, syncs: bool) -> Work:
    with Room(limits=_LIMITS, storage="disk") as room:
        yield lambda: _timed_write(lambda line: expect(room.exec(line).ok), UPPER, syncs=syncs)


def _outside(*, syncs: bool) -> Work:
    with tempfile.TemporaryDirectory(dir=Settings.from_environment().folder("")) as folder:

        def run(line: str) -> None:
            subprocess.run(line, shell=True, cwd=folder, check=True)

        yield lambda: _timed_write(run, ".", syncs=syncs)


def synced_write_in_room() -> Work:
    yield from _in_room(syncs=True)


def write_in_room() -> Work:
    yield from _in_room(syncs=False)


def synced_write_outside() -> Work:
    yield from _outside(syncs=True)


def write_outside() -> Work:
    yield from _outside(syncs=False)


def pooled_room_on_disk() -> Work:
    def work() -> None:
        with Room(limits=_LIMITS, storage="disk") as room:
            expect(room.exec([TRUE]).ok)

    yield work


def room_on_disk_without_pool() -> Work:
    os.environ["SANDROOM_POOL"] = "0"
    yield from pooled_room_on_disk()
