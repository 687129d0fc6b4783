"""The least that a default room can cost: its container, with no engine and no roomd."""

import asyncio
import itertools
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandroom import Room, shutdown
from sandroom.api.settings import Settings
from sandroom.linux import cgroups
from sandroom.linux.libc import memory_file
from sandroom.verify.bench.rows.work import TRUE, Work, expect
from sandroom.walls.container import driver, plan
from sandroom.walls.container.sources import open_source
from sandroom.walls.driver import LaunchConfig

_ROOMS_FOR_EACH_CORE = 10  # in one sample


def _default_config() -> LaunchConfig:
    with Room() as room:
        limits = {name: getattr(room.enforced, name) for name in LaunchConfig.LIMITS}
    shutdown()
    return LaunchConfig(**limits)


def container_alone() -> Work:
    """Runs `true` as PID 1, with a room's namespaces, mounts, seccomp filter and cgroups."""
    config, numbers = _default_config(), itertools.count()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(cgroups.remove_recorded, folder)
        wall = asyncio.run(driver.ContainerDriver.prepare(Settings.from_environment(), folder))
        host, program = wall.host, driver._filter_for(wall.host, config)
        own = {path: open_source(path, stack) for path in host.paths(config)}
        machine = open_source(asyncio.run(wall._machine(host.cores_of(config))), stack)
        filter_fd = stack.enter_context(memory_file("seccomp")).fileno()
        os.write(filter_fd, program)
        handles = plan.Handles(wall._user_namespace, filter_fd, own, [], machine=machine)
        launcher, *steps = plan.command_line(host, config, handles)
        # Each launch reads the filter from its start.
        steps[:0] = ["open-to-read", str(filter_fd), f"/proc/self/fd/{filter_fd}"]
        steps[steps.index("--") + 1 :] = [TRUE]
        fds = handles.descriptors()

        def work() -> None:
            cgroup = cgroups.Cgroup(wall._parent.locations, str(next(numbers)))
            wall._limit(cgroup, config, helpers=2)
            joining = [word for path in cgroup.join_files for word in ("write", path, "0")]
            subprocess.run([launcher, *joining, *steps], pass_fds=fds, env={}, check=True)
            expect(cgroups.remove_cgroups(cgroup.folders, timeout=1))

        yield work


def containers_on_all_cores() -> Work:
    """The time for each such container while one runs on every core, as under a busy pool."""
    cores = len(os.sched_getaffinity(0))
    count = cores * _ROOMS_FOR_EACH_CORE
    with contextmanager(container_alone)() as run_one, ThreadPoolExecutor(cores) as threads:

        def work() -> list[float]:
            started = time.perf_counter()
            for future in [threads.submit(run_one) for _ in range(count)]:
                future.result()
            return [(time.perf_counter() - started) / count] * count

        yield work
