"""How headroom is read, and who gives way. tests/integration has a host that really runs out."""

from types import SimpleNamespace

import pytest

from sandroom import SandroomError
from sandroom.api.results import Result
from sandroom.cluster.placement import ranked
from sandroom.cluster.status import Status
from sandroom.integrations.common import raise_if_host_failed, with_notes
from sandroom.linux import cgroups
from sandroom.linux.cgroups import Location, MemoryGauge, MemoryReading
from sandroom.rooms.memory_shares import Shares
from sandroom.walls.driver import MemoryKills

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
    assert MemoryGauge(Location(str(inner), 2)).read(0) == (150 * MIB, 90 * MIB)


def test_a_v1_limit_above_what_a_container_sees_counts(tmp_path):
    stat = {"total_active_file": 5, "total_inactive_file": 15, "hierarchical_memory_limit": 100}
    sizes = {"limit_in_bytes": 1 << 43, "usage_in_bytes": 70, "kmem_usage_in_bytes": 30}
    gauge = MemoryGauge(Location(str(make_cgroup(tmp_path / "own", stat, **sizes)), 1))
    assert gauge.read(rooms=0) == (100 * MIB, 80 * MIB)
    assert gauge.read(rooms=10) == (100 * MIB, 70 * MIB)  # whose kernel memory is no cache


def test_swap_and_the_zfs_cache_are_headroom(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 900 kB\nMemAvailable: 10 kB\nSwapFree: 20 kB\n")
    assert cgroups.read_machine_memory(str(tmp_path)) == (900 << 10, 30 << 10)
    (zfs := tmp_path / "spl/kstat/zfs").mkdir(parents=True)
    (zfs / "arcstats").write_text("9 1 0x01 2\nname type data\nc_min 4 1024\nsize 4 5120\n")
    assert cgroups.read_machine_memory(str(tmp_path)).headroom == 34 << 10


def after(*rounds, free=530):
    """Each round has the MiB that tenants hold, on a host of 600 MiB."""
    shares = Shares()
    for second, held in enumerate(rounds, 1):
        reading = MemoryReading(600 * MIB, (free - sum(held.values())) * MIB)
        shares.update({name: size * MIB for name, size in held.items()}, reading, second)
    return shares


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
