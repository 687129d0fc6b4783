"""How headroom is read, and who gives way. tests/integration has a host that really runs out."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from support import eventually

from sandroom import SandroomError, TooManyRoomsError
from sandroom.api.results import Result
from sandroom.api.tenants import TenantPolicy
from sandroom.cluster.placement import ranked
from sandroom.cluster.status import Status
from sandroom.integrations.common import raise_if_host_failed, with_notes
from sandroom.linux import cgroups
from sandroom.linux.cgroups import Location, MemoryGauge, MemoryReading
from sandroom.rooms.admission import MemoryAdmission
from sandroom.rooms.memory_arbiter import MemoryArbiter
from sandroom.rooms.memory_shares import Shares
from sandroom.rooms.pool import Pools
from sandroom.walls.container.tenant_cgroups import TenantCgroups
from sandroom.walls.driver import HeldMemory, MemoryKills

MIB = 1 << 20


def make_cgroup(folder, stat, **files):
    folder.mkdir()
    (folder / "cgroup.procs").touch()
    (folder / "memory.stat").write_text("".join(f"{k} {v * MIB}\n" for k, v in stat.items()))
    for name, size in files.items():
        text = str(size if size == "max" else size * MIB)
        (folder / f"memory.{name.replace('kmem_', 'kmem.')}").write_text(f"{text}\n")
    return folder


def test_the_v2_ancestor_with_the_least_left_counts_and_its_caches_are_free(tmp_path):
    caches = {"active_file": 30, "inactive_file": 40, "slab_reclaimable": 10, "shmem": 50}
    none = {"active_file": 0, "inactive_file": 0}
    outer = make_cgroup(tmp_path / "pod", caches, max="max", high=200, current=190)
    middle = make_cgroup(outer / "container", none, max=150, high="max", current=20)
    inner = make_cgroup(middle / "own", none, max="max", high="max", current=20)
    assert MemoryGauge(Location(str(inner), 2)).read(0)[:2] == (150 * MIB, 90 * MIB)


def test_a_v1_limit_above_what_a_container_sees_counts(tmp_path):
    stat = {"total_active_file": 5, "total_inactive_file": 15, "hierarchical_memory_limit": 100}
    sizes = {"limit_in_bytes": 1 << 43, "usage_in_bytes": 70, "kmem_usage_in_bytes": 30}
    gauge = MemoryGauge(Location(str(make_cgroup(tmp_path / "own", stat, **sizes)), 1))
    assert gauge.read(rooms=0)[:2] == (100 * MIB, 80 * MIB)
    assert gauge.read(rooms=10)[:2] == (100 * MIB, 70 * MIB)  # whose kernel memory is no cache


def test_swap_and_the_zfs_cache_are_headroom(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 900 kB\nMemAvailable: 10 kB\nSwapFree: 20 kB\n")
    assert cgroups.read_machine_memory(str(tmp_path))[:2] == (900 << 10, 30 << 10)
    (zfs := tmp_path / "spl/kstat/zfs").mkdir(parents=True)
    (zfs / "arcstats").write_text("9 1 0x01 2\nname type data\nc_min 4 1024\nsize 4 5120\n")
    assert cgroups.read_machine_memory(str(tmp_path)).headroom == 34 << 10


def test_figures_that_cannot_be_read_bound_nothing(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 900 kB\nMemFree: 10 kB\n")
    for proc in (tmp_path, tmp_path / "absent"):
        assert cgroups.read_machine_memory(str(proc)).headroom == cgroups.NO_LIMIT
    folder = make_cgroup(tmp_path / "own", {}, max=1, high="max", current=1)
    assert MemoryGauge(Location(str(folder), 2)).read(0).total > MIB


def test_the_reserve_goes_by_what_other_programs_leave():
    assert MemoryReading(16384 * MIB, 400 * MIB, in_rooms=600 * MIB).reserve == 32 * MIB
    assert MemoryReading(16384 * MIB, 400 * MIB, in_rooms=15600 * MIB).reserve == 500 * MIB


@pytest.mark.parametrize(("headroom", "fits"), [(200, True), (10, False)])
def test_a_start_is_refused_only_if_the_host_is_really_short(headroom, fits, monkeypatch):
    laptop = MemoryReading(16384 * MIB, headroom * MIB)
    monkeypatch.setattr(MemoryAdmission, "read", lambda _: laptop)
    room = SimpleNamespace(tenant="a", policy=TenantPolicy(queue=0))
    start = MemoryAdmission(None, Pools(0)).wait_for(room, 2 * MIB)
    if fits:
        return asyncio.run(start)
    with pytest.raises(TooManyRoomsError, match="too little free memory"):
        asyncio.run(start)


def after(*rounds, free=530, total=600, seconds=1):
    """Each round has the MiB that tenants hold."""
    shares = Shares()
    for number, held in enumerate(rounds, 1):
        reading = MemoryReading(total * MIB, (free - sum(held.values())) * MIB)
        sizes = {name: size * MIB for name, size in held.items()}
        shares = shares.after(sizes, reading, number * seconds)
    return shares


def test_a_burst_is_not_taken_for_a_shortage():
    host = {"free": 16000, "total": 16384, "seconds": 0.01}
    shares = after({"a": 14000, "b": 0}, {"a": 14000, "b": 300}, **host)
    assert 0 < shares.expected <= shares.reading.reserve
    assert not after({"a": 14000}, {"a": 14000, "restored": 900}, **host).expected


@pytest.mark.parametrize(
    ("before", "now", "loser"),
    [
        ({"a": 0, "b": 260}, {"a": 245, "b": 260}, "a"),
        ({"a": 400, "b": 0}, {"a": 400, "b": 110}, "a"),
        ({"a": 250, "b": 200, "c": 0}, {"a": 250, "b": 200, "c": 60}, "a"),
        ({"a": 0, "b": 5}, {"a": 20, "b": 5}, None),
    ],
)
def test_who_gives_way(before, now, loser):
    assert after(before, now).first_to_give_way() == loser


def test_a_tenant_that_could_become_the_largest_is_stopped_by_its_own_limit():
    shares = after({"a": 1, "b": 260})
    limits = shares.limits({"": 261 * MIB, **shares.held})
    assert 240 * MIB < limits["a"] < limits[""] - shares.held["b"]
    assert limits[""] < 530 * MIB


def test_a_small_tenant_is_not_limited_and_is_the_kernels_last_choice():
    shares = after({"a": 400, "b": 10})
    assert shares.limits(shares.held).keys() == {"a"}
    assert shares.scores() == {"a": 1000, "b": 0}
    assert after({"a": 20, "b": 10}).scores() == {}


def test_the_tenant_that_stays_can_still_work_while_the_other_is_at_its_limit():
    shares = after({"a": 0, "b": 260}, {"a": 242, "b": 260})
    assert shares.limits(shares.held)["b"] - shares.held["b"] >= 8 * MIB


class Parent:
    """Stands in for the cgroup above all rooms."""

    limit, is_busy = None, False

    def limit_memory(self, size):
        self.limit = size  # as v1 may take one write, and refuse the second
        if self.is_busy:
            raise OSError


def test_a_limit_moves_as_far_as_is_certain():
    tenants = TenantCgroups(parent := Parent())
    for wanted, error, limit in [(100, 30, 100), (120, 30, 100), (400, 30, 370), (90, 30, 90)]:
        tenants.limit_memory({"": wanted * MIB}, error * MIB)
        assert parent.limit == limit * MIB
    parent.is_busy = True
    for wanted in (50, 90):
        tenants.limit_memory({"": wanted * MIB}, 0)
        assert parent.limit == wanted * MIB
    tenants.limit_memory({}, 30 * MIB)
    assert parent.limit == cgroups.NO_LIMIT


class SimulatedHost:
    """Has 600 MiB, and plays the parts of the admission, the drivers and the cgroups."""

    def __init__(self, **tenants):
        self.others = 70 * MIB
        self.by_tenant = {name: SimulatedRoom(name, *sizes) for name, sizes in tenants.items()}
        self.rooms, self.wanted, self.in_rooms = set(self.by_tenant.values()), Counter(), 0
        self.gauge = self.tenant_cgroups = self.memory_cgroup = self
        self.limits = {}

    def read(self, *_):
        held = sum(room.held_memory().total for room in self.rooms)
        return MemoryReading(600 * MIB, 600 * MIB - self.others - held)

    def base_if_prepared(self):
        return self

    def held(self, tenant, rooms):
        return 0

    def limit_memory(self, limits, error):
        self.limits = limits

    async def drop_spares(self):
        pass

    def run(self, scenario):
        async def main():
            arbiter = MemoryArbiter(self, self)
            arbiter.wake()
            try:
                await scenario()
            finally:
                await arbiter.close()

        asyncio.run(main())


class SimulatedRoom:
    identity, why_closed = SimpleNamespace(policy=TenantPolicy()), None

    def __init__(self, tenant, processes, files):
        self.tenant, self.instance, self.lost = tenant, self, []
        self.processes, self.files = processes * MIB, files * MIB

    def held_memory(self):
        return HeldMemory(self.processes + self.files, self.processes)

    def reclaim_process(self):
        self.report_reclaimed("process")
        self.processes = 0

    def report_reclaimed(self, ended):
        self.lost.append(ended)

    def when_gone(self, callback):
        self._on_gone = callback

    def lose(self, why):
        self.why_closed, self.processes, self.files = why, 0, 0
        self._on_gone()


@pytest.mark.parametrize(("sizes", "lost"), [((420, 0), "process"), ((0, 420), "room")])
def test_the_largest_tenant_loses_no_more_than_is_needed(sizes, lost):
    host = SimulatedHost(a=sizes, b=(100, 0))
    host.run(lambda: asyncio.to_thread(eventually, lambda: host.read().headroom > 400 * MIB))
    assert [host.by_tenant[name].lost for name in "ab"] == [[lost], []]


def test_the_arbiter_closes_just_as_a_room_that_it_ended_is_gone():
    host = SimulatedHost(a=(0, 420), b=(100, 0))
    room = host.by_tenant["a"]
    end_room = room.lose

    async def close_with_the_room():
        is_lost = asyncio.Event()
        room.lose = lambda why: is_lost.set()
        await is_lost.wait()
        end_room("lost")
        await asyncio.sleep(0)  # the arbiter's wait has ended, and the arbiter has not woken yet

    host.run(close_with_the_room)
    assert room.lost == ["room"]


def test_limits_follow_the_headroom_while_the_event_loop_is_stalled():
    async def stall():
        eventually(lambda: 0 < host.limits.get("", 0) < 130 * MIB)
        host.by_tenant["a"].processes = 0
        eventually(lambda: host.limits[""] > 500 * MIB)

    host = SimulatedHost(a=(400, 0))
    host.run(stall)


@pytest.mark.parametrize(
    ("kills", "exit_code", "cause"),
    [
        (MemoryKills(killed=1, limit_hits=9), 1, "memory"),
        (MemoryKills(killed=1), 1, "host_memory"),
        (MemoryKills(limit_hits=9), 137, None),
        (MemoryKills(reclaimed=1, limit_hits=9), 1, "host_memory"),
        (MemoryKills(nearby=1), 137, "host_memory"),
        (MemoryKills(nearby=1), 1, None),
    ],
)
def test_a_kill_is_blamed_on_the_limit_that_caused_it(kills, exit_code, cause):
    assert kills.cause_since(MemoryKills(), exit_code) == cause


def test_an_eval_does_not_blame_the_model_for_the_host():
    result = Result(exit_code=137, stopped_by="host_memory")
    assert "The host ran out" in with_notes("", result)
    with pytest.raises(SandroomError, match="The host ran out"):
        raise_if_host_failed(result)
    raise_if_host_failed(Result(exit_code=137, stopped_by="memory"))


def test_a_gateway_prefers_a_node_with_headroom():
    def node(name, taken, free_memory):
        fixed = {"draining": False, "wall": "container", "walls": ["container"], "max_rooms": 10}
        status = Status(run=name, name=name, taken=taken, free_memory=free_memory, **fixed)
        return SimpleNamespace(status=status, placed=0)

    nodes = [node("short", 0, -0.01), node("scarce", 0, 0.05), node("busy", 5, 0.6)]
    nodes.append(node("full", 10, 0.9))
    assert [each.status.name for each in ranked(nodes, None, None)][:2] == ["busy", "scarce"]
