"""The generated files of /sys, and the groups that may ping."""

import os
from types import SimpleNamespace

import pytest

from sandroom.linux import ids
from sandroom.walls.container import machine, plan


def test_cores_are_listed_as_the_kernel_does_and_any_user_can_read_them(tmp_path):
    previous = os.umask(0o077)
    try:
        machine.write_shared_files(tmp_path / "machine", (0, 1, 2, 5, 32, 33))
    finally:
        os.umask(previous)
    cpus = tmp_path / "machine/sys/devices/system/cpu"
    assert (cpus / "online").read_text() == "0-2,5,32-33\n"
    assert (cpus / "cpu5/topology/core_siblings").read_text() == "00000003,00000027\n"
    assert int((cpus / "possible").read_text().split("-")[1]) >= 33 and (cpus / "cpu4").is_dir()
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.rglob("*"))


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
