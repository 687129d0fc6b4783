"""The generated files of /sys, and the groups that may ping."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from sandroom.api.settings import Settings
from sandroom.linux import ids
from sandroom.walls.container import machine, plan


def shared_files(home, cores):
    return asyncio.run(machine.shared_files(Settings(home=str(home)), cores))


def test_cores_are_listed_as_the_kernel_does_and_any_user_can_read_them(tmp_path):
    previous = os.umask(0o077)
    try:
        folder = shared_files(tmp_path, (0, 1, 2, 5, 32, 33))
    finally:
        os.umask(previous)
    cpus = folder / "sys/devices/system/cpu"
    assert (cpus / "online").read_text() == "0-2,5,32-33\n"
    assert (cpus / "cpu5/topology/core_siblings").read_text() == "00000003,00000027\n"
    assert int((cpus / "possible").read_text().split("-")[1]) >= 33 and (cpus / "cpu4").is_dir()
    assert all(path.stat().st_mode & 0o004 for path in (folder, *folder.rglob("*")))


def test_the_files_are_shared_until_the_cores_differ_or_one_is_damaged(tmp_path):
    first = shared_files(tmp_path, (0, 1))
    assert shared_files(tmp_path, (0, 1)) == first != shared_files(tmp_path, (0,))
    (first / "cpuinfo").unlink()
    assert (shared_files(tmp_path, (0, 1)) / "cpuinfo").exists()


@pytest.mark.parametrize(
    ("gids", "expected"),
    [
        (((0, 1000, 1),), "0 0"),
        (((0, 100_000, 65536),), "0 65535"),
        (ids._for_user(100_000, 1000), "1000 65535"),
        (ids._for_user(100_000, 900_000), "0 1000"),
    ],
)
def test_the_groups_that_may_ping_span_all_of_the_rooms_on_the_host(gids, expected):
    host = SimpleNamespace(ids=ids.Ids(gids, gids))
    assert plan.new_network(host) == ["new-network", expected]
