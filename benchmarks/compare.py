"""Times Sandroom beside its peers. Arguments pick rows by name; with none, all run.

Each contender has a process of its own. They take turns, so that noise falls on all alike.
"""

import json
import math
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Row(NamedTuple):
    ours: list[str]
    peers: dict[str, float | None]  # the most that our time may be, as a multiple of the peer's
    turns: int
    in_a_row: int
    pause: float = 0.1  # between turns, for work that goes on in the background


ROWS = {
    "exec": Row(["live_room"], {"no_sandbox": 1.5, "no_sandbox_or_pipes": None}, 40, 50, 0.01),
    "lifecycle": Row(
        ["whole_room", "whole_room_without_pool"], {"bare_bubblewrap": 2, "runc": 1 / 3}, 2, 500
    ),
    "pool": Row(["pooled_room"], {"nono": 1, "sandlock": 1, "srt_library": 1}, 100, 1, 0.05),
    "preload": Row(["preloaded_pandas"], {"plain_pandas": 1 / 10}, 2, 100),
    "command": Row(["sandroom_command"], {"srt_command": 1}, 30, 1),
    "tunnel": Row(["tunnel_download"], {"direct_download": 3}, 20, 1),
    "request": Row(["proxied_requests"], {"direct_requests": 3}, 20, 200),
    "function": Row(["host_function"], {"live_room": 1}, 20, 100, 0.01),
    "isolate": Row(["whole_isolate"], {"quickjs_rs": 1 / 3, "mini_racer": 1 / 8}, 20, 100, 0.01),
    "gas": Row(["with_gas"], {"without_gas": 1.3}, 40, 1, 0.01),
    "image": Row(["room_from_image", "room_from_recipe"], {"whole_room": 1.5}, 10, 50),
    "snapshot": Row(
        ["room_from_large_snapshot"], {"room_from_empty_snapshot": 3, "whole_room": 3}, 10, 50
    ),
    "postgres": Row(
        ["postgres_room", "postgres_room_without_pool"], {"initdb_and_start": 1 / 5}, 20, 1, 0.5
    ),
    "database_fork": Row(
        ["database_fork", "first_database_fork", "database_fork_without_pool"],
        {"database_seeding": 1 / 10},
        8,
        1,
        0.5,
    ),
    **{
        f"{cli}_agent": Row(
            [f"{cli}_room", f"{cli}_room_and_version"], {f"{cli}_version": 2}, turns, 1, 0.2
        )
        for cli, turns in (("claude", 40), ("codex", 20), ("opencode", 5))
    },
    "rpc": Row(["exec_over_rpc"], {"live_room": 2}, 20, 50, 0.01),
    "rest": Row(["exec_over_rest"], {"live_room": 3}, 20, 50, 0.01),
    "e2b": Row(["e2b_command"], {"shell_and_two_rest_execs": 1, "rest_exec": None}, 20, 50, 0.01),
    "gvisor_exec": Row(["gvisor_live_room"], {"runsc_exec": 1 / 3}, 40, 10),
    "gvisor_room": Row(["gvisor_new_room"], {"runsc_run": 1}, 20, 1),
    "gvisor_pool": Row(["gvisor_pooled_room"], {"runsc_run": 1 / 5}, 30, 1, 0.5),
    "microvm": Row(
        ["microvm_new_room", "microvm_pooled_room"], {"microvm_cold_boot": 1 / 10}, 9, 1, 0.5
    ),
}
MEMORY = ("idle_rooms", "tunnel_growth", "live_isolates", "hot_isolates", "node_isolates")
MEMORY += ("idle_gvisor_rooms", "server_load", "server_transfer")


def ask(worker: subprocess.Popen[str], count: int) -> list[float]:
    """Empty if the contender failed, which it has reported on stderr."""
    if worker.poll() is not None:
        return []
    worker.stdin.write(f"{count}\n")
    return json.loads(worker.stdout.readline() or "[]")


def measure(row: Row) -> dict[str, list[float]]:
    with ExitStack() as running:
        workers = {}
        for name in [*row.ours, *row.peers]:
            command = [sys.executable, HERE / "contender.py", name]
            worker = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
            if ask(running.enter_context(worker), 3):  # also warms it up
                workers[name] = worker
        samples = {name: [] for name in workers}
        for _ in range(row.turns):
            for name, worker in workers.items():
                time.sleep(row.pause)
                samples[name] += ask(worker, row.in_a_row)
        return samples


def report(row: Row, samples: dict[str, list[float]]) -> None:
    for name in [*row.ours, *row.peers]:
        if not (times := sorted(samples.get(name, []))):
            print(f"  {name:24} not measured")
            continue
        median, p95 = statistics.median(times), times[math.ceil(len(times) * 0.95) - 1]
        line = (
            f"  {name:24} median {median * 1e3:8.2f} ms  p95 {p95 * 1e3:8.2f} ms  n={len(times):<5}"
        )
        if name in row.peers and samples.get(row.ours[0]):
            ratio, target = statistics.median(samples[row.ours[0]]) / median, row.peers[name]
            line += f" ours/this {ratio:.3f}"
            if target:
                line += f"; at most {target:.3g}: {'met' if ratio <= target else 'MISSED'}"
        print(line, flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*ROWS, *MEMORY]:
        if name in MEMORY:
            subprocess.run([sys.executable, HERE / "memory.py", name], check=True)
        elif name in ROWS:
            print(name, flush=True)
            report(ROWS[name], measure(ROWS[name]))
        else:
            sys.exit(f"Choose from: {', '.join([*ROWS, *MEMORY])}")
