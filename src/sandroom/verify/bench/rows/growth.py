"""The row that runs each list, transfer and clean-up at its usual size and at ten times that."""

import ctypes
import gc
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import sandroom
from sandroom.api.settings import Settings
from sandroom.api.tenants import SCOPES, TenantPolicy
from sandroom.storage.garbage import discard
from sandroom.store.access import Access
from sandroom.store.backends import open_store
from sandroom.verify.bench.peers import bubblewrap_program
from sandroom.verify.bench.rows import growth_jobs as jobs
from sandroom.verify.bench.rows.server import mebibytes

_MOST_GROWTH = 20  # for ten times the size. Caches and sorting add a little, and a square is 100.
_LEAST_SECONDS, _LEAST_MIB = 0.01, 4  # what is smaller is noise, and counts as this


class Job(NamedTuple):
    name: str
    function: Callable[[jobs.Engine, int], jobs.Prepared]
    usual: int


# By where the rooms are.
JOBS = {
    "embedded": [
        Job("list files", jobs.list_files, 5000),
        Job("upload files", jobs.upload, 500),
        Job("the same as a tar", jobs.upload_as_tar, 500),
        Job("download files", jobs.download, 500),
        Job("the same as a tar", jobs.download_as_tar, 500),
        Job("read_file, MiB", jobs.read_file, 30),
        Job("write_file, MiB", jobs.write_file, 30),
        Job("output, MiB", jobs.output, 3),
        Job("export a snapshot, MiB", jobs.export_snapshot, 10),
        Job("import a snapshot, MiB", jobs.import_snapshot, 10),
        Job("remove snapshots", jobs.remove_snapshots, 10),
        Job("close rooms", jobs.close_rooms, 10),
        Job("sweep after crashes", jobs.sweep_after_crashes, 20),
    ],
    "server": [
        Job("list files", jobs.list_files, 5000),
        Job("list files by REST", jobs.list_files_by_rest, 5000),
        Job("list files by E2B", jobs.list_files_by_e2b, 1000),
        Job("list rooms by REST", jobs.list_rooms_by_rest, 50),
        Job("list events by REST", jobs.list_events_by_rest, 1000),
        Job("upload files", jobs.upload, 500),
        Job("download files", jobs.download, 500),
        Job("stream rows", jobs.stream_rows, 20_000),
        Job("read_file, MiB", jobs.read_file, 30),
        Job("restart with rooms", jobs.restart, 10),
    ],
    "gateway": [Job("list files by REST", jobs.list_files_by_rest, 5000)],
}


class Cost(NamedTuple):
    seconds: float  # of CPU, in the client, the servers and the rooms
    mebibytes: float  # by which the peaks of the client and the servers rose


def _cpu_seconds(engine: jobs.Engine) -> float:
    """A server's children count while it runs, since they count as ours once it has ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = time.process_time() + children.ru_utime + children.ru_stime
    for pid in engine.pids:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        total += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return total


def _measure(job: Job, engine: jobs.Engine, size: int) -> Cost:
    def in_rooms() -> float:
        return sum(room.usage().cpu_seconds for room in engine.measured_rooms)

    with contextmanager(job.function)(engine, size) as work:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or the job would reuse freed memory
        for pid in (os.getpid(), *engine.pids):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        resident = sum(mebibytes(pid, "VmRSS") for pid in (os.getpid(), *engine.pids))
        before = in_rooms() + _cpu_seconds(engine)
        work()
        seconds = _cpu_seconds(engine) + in_rooms() - before
        peak = sum(mebibytes(pid, "VmHWM") for pid in (os.getpid(), *engine.pids))
    return Cost(seconds, max(peak - resident, 0))


def describe(name: str, size: int, usual: Cost, large: Cost) -> str:
    time_growth = large.seconds / max(usual.seconds, _LEAST_SECONDS)
    memory_growth = max(large.mebibytes, _LEAST_MIB) / max(usual.mebibytes, _LEAST_MIB)
    verdict = "linear" if max(time_growth, memory_growth) <= _MOST_GROWTH else "MISSED"
    return (
        f"{name:<34} {size:>5} {usual.seconds * 1e3:>7.0f} {large.seconds * 1e3:>7.0f} "
        f"{time_growth:>6.1f} {usual.mebibytes:>6.0f} {large.mebibytes:>6.0f} "
        f"{memory_growth:>6.1f}  {verdict}"
    )


@contextmanager
def _own_home() -> Iterator[str]:
    """Moves this process and its servers to a new home, and yields a token for it."""
    with ExitStack() as stack:
        home = tempfile.mkdtemp(prefix="sandroom-bench-")
        stack.callback(discard, Path(home))
        stack.callback(sandroom.shutdown)
        os.environ.update(SANDROOM_BWRAP=str(bubblewrap_program()), SANDROOM_HOME=home)
        os.environ.update(SANDROOM_STORE="", SANDROOM_BUCKET="", SANDROOM_OFFLINE="1")
        os.environ.update(SANDROOM_POOL="0")  # a spare that starts would count against a job
        access = Access(open_store(Settings(home=home)))
        policy = TenantPolicy(allow=(), registries=False, rate=1e6, max_rooms=10_000)
        access.change_policy("bench", lambda _: policy)
        yield access.create_token("bench", SCOPES, 3600)


def growth(percent: int) -> Iterator[str]:
    """Runs every job, with sizes that are `percent` of the usual."""
    columns = "size", "CPU ms", "at 10x", "growth", "MiB", "at 10x", "growth"
    yield "{:<34} {:>5} {:>7} {:>7} {:>6} {:>6} {:>6} {:>6}".format("job", *columns)
    with _own_home() as token:
        for place, some in JOBS.items():
            with jobs.Engine(place, token) as engine:
                for job in some:
                    size = max(job.usual * percent // 100, 1)
                    if job.function is not jobs.restart:
                        _measure(job, engine, 1)  # imports what it needs
                    usual, large = (_measure(job, engine, size * times) for times in (1, 10))
                    yield describe(f"{place}: {job.name}", size, usual, large)
