"""A sandbox's metrics, from the room's own meter."""

import math
from typing import Any

from msgspec import Struct

from sandroom.api.operations import rooms as ops
from sandroom.server.e2b.messages import timestamp
from sandroom.server.e2b.sandbox import Sandbox


class TimeRange(Struct):
    """Both ends are whole seconds, and are included."""

    start: int = 0
    end: int | None = None


async def within(sandbox: Sandbox, asked: TimeRange) -> list[dict[str, Any]]:
    held, end = sandbox.info.enforced, math.inf if asked.end is None else asked.end
    samples = await sandbox.call(ops.ListSamples(room=sandbox.id))
    by_second = {int(sample.time): sample for sample in samples}
    return [
        {
            "timestamp": timestamp(second),
            "timestampUnix": second,
            "cpuCount": math.ceil(held.cpus or 0),
            "cpuUsedPct": round(min(100 * sample.cpus / (held.cpus or 1), 100), 2),
            "memUsed": sample.memory,
            "memTotal": held.memory or 0,
            "memCache": 0,
            "diskUsed": sample.disk_bytes,
            "diskTotal": held.disk or 0,
        }
        for second, sample in by_second.items()
        if asked.start <= second <= end
    ]
