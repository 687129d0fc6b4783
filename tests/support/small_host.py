"""A small cgroup that stands in for a host, so that no test uses up the machine's memory."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from sandroom import Room
from sandroom.linux import cgroups
from support import eventually
from support.server import Served

MIB = 1 << 20
JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'
# A server tries each wall as it starts. An isolate takes minutes to compile under emulation.
TRY_ONLY_CONTAINERS = """import runpy, sys
from sandroom.server import catalog
add_walls = catalog.add_walls
catalog.add_walls = lambda *to: add_walls(*to[:2], list({"container"} & set(to[2])))
del sys.argv[:3]
runpy.run_module("sandroom", run_name="__main__")"""


class SmallHost:
    def __init__(self, group, size):
        group.limit_memory(size)
        self.location = group.locations["memory"]
        assert cgroups.memory_limits(self.location)[self.location] == size
        self.prefix = ["/bin/sh", "-c", JOIN, "sh", *group.join_files, "--"]

    def read(self):
        return cgroups.MemoryGauge(self.location).read(rooms=2)

    def tenant_folder(self, tenant):
        (folder,) = Path(self.location.folder).glob(f"sandroom-*/tenant-{tenant}")
        return folder

    def tenant_limit(self, tenant):
        location = cgroups.Location(str(self.tenant_folder(tenant)), self.location.version)
        return cgroups.memory_limits(location).get(location, cgroups.NO_LIMIT)


@contextmanager
def small_host(size):
    group = cgroups.Cgroup(cgroups.find_parents(), f"sandroom-test-{os.getpid()}")
    group.create()
    try:
        yield SmallHost(group, size)
    finally:
        assert cgroups.remove_cgroups(group.folders, 60)


@contextmanager
def small_server(**env):
    env |= {"SANDROOM_RUNSC": "absent", "SANDROOM_WALL": "container"}
    with small_host(600 * MIB) as host:
        prefix = [*host.prefix, sys.executable, "-c", TRY_ONLY_CONTAINERS]
        with Served(env=env, prefix=prefix) as server:
            yield host, server


def check_limits_follow_the_headroom(host, server):
    """Each step waits for the limit that it needs, so nothing depends on the server's speed."""
    newcomer, holder = (f"t{os.urandom(4).hex()}" for _ in range(2))
    token = server.token(newcomer)
    with (
        Room(client=server.client(token)) as a,
        Room(client=server.client(server.token(holder))) as b,
    ):
        assert b.run("kept = b'1' * (250 << 20)").ok
        eventually(lambda: host.tenant_limit(newcomer) < host.read().headroom)
        take = ["python3", "-c", "b'1' * (350 << 20)"]
        assert a.exec(take).stopped_by == "host_memory"
        assert "memory.reclaimed" in server.http(token).get("/api/events").text
        assert "sandroom_memory_reclaims_total{" in server.http(token).get("/metrics").text
        assert b.run("len(kept) >> 20").value == 250

        assert b.run("del kept").ok
        eventually(lambda: host.tenant_limit(newcomer) > 380 * MIB)
        assert a.exec(take).ok
