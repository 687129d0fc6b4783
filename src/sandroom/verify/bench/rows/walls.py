"""The contenders of the rows for gVisor and microVMs."""

import asyncio
import itertools
import json
import os
import subprocess
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom import Limits, Room
from sandroom.verify.bench.peers import RUNSC_FLAGS, runsc_state
from sandroom.verify.bench.rows.state import snapshot_of_one_line
from sandroom.verify.bench.rows.work import TRUE, Work, expect, run

_TO_INSTALL = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID")


@contextmanager
def runsc_bundle(*argv: str, is_writable: bool = False) -> Iterator[tuple[list[str], str]]:
    """Yields the runsc command with its flags, and a bundle whose root is the host's.

    A writable root has an overlay in gVisor's memory, so the host's files do not change.
    """
    from sandroom.api.settings import Settings
    from sandroom.images.tools.runsc import find_runsc

    runsc, _ = asyncio.run(find_runsc(Settings.from_environment()))
    with runsc_state() as folder:
        process = {"args": argv, "cwd": "/", "user": {"uid": 0, "gid": 0}}
        flags = RUNSC_FLAGS
        if is_writable:
            granted = [f"CAP_{name}" for name in _TO_INSTALL]
            process["capabilities"] = dict.fromkeys(("bounding", "effective", "permitted"), granted)
            flags = [flag for flag in flags if not flag.startswith("--overlay2=")]
            flags.append("--overlay2=all:memory")
        config = {
            "ociVersion": "1.0.0",
            "root": {"path": "/", "readonly": not is_writable},
            "process": process,
        }
        Path(folder, "config.json").write_text(json.dumps(config))
        yield [str(runsc), f"--root={folder}/state", *flags], folder


def runsc_run() -> Work:
    names = map(str, itertools.count())
    with runsc_bundle(TRUE) as (runsc, bundle):
        yield lambda: run(*runsc, "run", f"--bundle={bundle}", next(names))


def runsc_exec() -> Work:
    with runsc_bundle("/usr/bin/sleep", "infinity") as (runsc, bundle):
        sandbox = subprocess.Popen(
            [*runsc, "run", f"--bundle={bundle}", "live"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        is_up = [*runsc, "exec", "live", TRUE]
        while subprocess.run(is_up, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            expect(sandbox.poll() is None)
        try:
            yield lambda: run(*runsc, "exec", "live", TRUE)
        finally:
            run(*runsc, "kill", "live", "KILL")
            sandbox.wait()


def gvisor_live_room() -> Work:
    with Room(wall="gvisor") as room:
        yield lambda: expect(room.exec([TRUE]).ok)


def _new_room(wall: str, pool: int, *, is_cold: bool = False) -> Work:
    """Times a room from the request to its first result."""
    os.environ["SANDROOM_POOL"] = str(pool)
    warnings.simplefilter("ignore")
    # A room whose limits are new has no saved state to start from, so it has to boot.
    process_limits = itertools.count(256) if is_cold else itertools.repeat(256)

    def work() -> float:
        started = time.perf_counter()
        with Room(wall=wall, limits=Limits(processes=next(process_limits))) as room:
            expect(room.exec([TRUE]).ok)
            return time.perf_counter() - started

    yield work


def gvisor_new_room() -> Work:
    yield from _new_room("gvisor", 0)


def gvisor_pooled_room() -> Work:
    yield from _new_room("gvisor", 2)


def gvisor_snapshot_of_one_line() -> Work:
    yield from snapshot_of_one_line("gvisor")


def microvm_new_room() -> Work:
    yield from _new_room("microvm", 0)


def microvm_pooled_room() -> Work:
    yield from _new_room("microvm", 2)


def microvm_cold_boot() -> Work:
    yield from _new_room("microvm", 0, is_cold=True)
