"""What `sandroom bench` finds. Times are seconds."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from sandroom.api.results import Enforced
from sandroom.verify.bench.cost import Cost
from sandroom.verify.bench.trial import PERCENTILE_METHOD, percentile


class Spread(Struct, frozen=True):
    """The distribution of a list of times."""

    n: int
    median: float
    p95: float
    max: float
    samples: list[float]


def spread(samples: Sequence[float]) -> Spread | None:
    if not samples:
        return None
    median, p95 = percentile(samples, 50), percentile(samples, 95)
    return Spread(len(samples), median, p95, max(samples), [*samples])


class Series(Struct, frozen=True, kw_only=True):
    """The results of one contender. `means` explains its conditions to the reader."""

    means: str
    tasks: int
    ready: Spread | None  # None for a peer, which starts and runs in one step
    accepted: Spread | None
    queued: Spread | None
    failures: list[str]  # one for each attempt that failed
    cost: Cost | None


class Conditions(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    created: float
    percentile_method: str = PERCENTILE_METHOD
    machine: dict[str, Any]  # on which the command ran


class WorkloadReport(Conditions, frozen=True, kw_only=True):
    workload: str
    digest: str
    server: str | None
    policy: str | None
    concurrency: int
    retries: int
    enforced: Enforced  # the wall, and the size of a room
    pool: int | None  # unknown on a server
    caches: str
    first_request: float  # to ready, with any download; it is in no series
    series: dict[str, Series]
    not_measured: dict[str, str]


class Comparison(Struct, frozen=True):
    ratio: float  # our median over the peer's
    target: float | None


class RowResult(Struct, kw_only=True):
    times: dict[str, Spread] = {}
    peers: dict[str, Comparison] = {}
    findings: list[str] = []  # of a row that measures no time
    not_measured: dict[str, str] = {}


class RowsReport(Conditions, frozen=True, kw_only=True):
    rows: dict[str, RowResult]


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if lines else os.cpu_count(),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "load": round(os.getloadavg()[0], 2),
        "system": f"{platform.system()} {platform.release()}",
        "root": os.geteuid() == 0,
        "python": platform.python_version(),
        "sandroom": version("sandroom"),
    }
