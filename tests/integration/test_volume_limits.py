"""What bounds a stack's volumes and tmpfs mounts, and what its binds can do to the host."""

import pytest
from support import eventually
from support.images import sh

from sandroom import Compose, Limits, SandroomError
from sandroom.api.settings import Settings
from sandroom.sdk.compose.reader import read_project
from sandroom.storage.disk_folders import stored_disks

FILL = "set -e; while :; do head -c 1M /dev/zero >>{}; sleep 0.01; done"


def up(folder, services, **options):
    idle = {"image": "host", "network_mode": "none"}
    services = {name: idle | keys for name, keys in services.items()}
    return Compose({"services": services, "volumes": {"data": None}}, folder=folder, **options)


def disks_of_size(size):
    return [disk for disk in stored_disks(Settings.from_environment()) if disk.size == size]


def test_a_soft_quota_stops_whichever_service_fills_a_volume(restart, tmp_path):
    restart(loop_devices=0)
    size, both = (5 << 20) + 4096, {"volumes": ["data:/workspace"]}
    with up(tmp_path, {"a": both, "b": both}, limits=Limits(disk=size)) as services:
        services["a"].close()
        assert services["b"].exec(FILL.format("large"), timeout=200).stopped_by == "disk"
        assert disks_of_size(size)[0].used > size  # which is what the tenant is charged
        sh(services["b"], "rm large")
    eventually(lambda: not disks_of_size(size))


@pytest.mark.parametrize("cgroup", ["", "off"])
def test_a_tmpfs_counts_as_memory_wherever_it_is_moved(restart, tmp_path, cgroup):
    restart(**({"cgroup": cgroup} if cgroup else {}))
    app = {"tmpfs": ["/workspace/outer/inner:size=512m"], "mem_limit": "32m"}
    with up(tmp_path, {"app": app}, storage="memory", limits=Limits(disk="8MiB")) as services:
        sh(services["app"], "mv outer moved")
        result = services["app"].exec(FILL.format("moved/inner/large"), timeout=200)
        assert result.stopped_by == "memory"


def test_a_granted_path_is_written_by_any_user_and_nothing_beside_it(tmp_path):
    app = {"volumes": [".:/workspace"]}
    with up(tmp_path, {"app": app}, write_paths=[tmp_path / "out"]) as services:
        room = services["app"]
        sh(room, "echo user >out/a; echo dropped >beside")
        sh(room, "echo root >out/b", user="root" if room.enforced.root_user else None)
        assert not room.exec("chmod u+s out/a").ok
        (tmp_path / "out/c").write_text("host")
        assert sh(room, "cat out/c") == "host"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "c", "out"]


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_source_that_has_become_a_symlink_is_refused(tmp_path, is_granted):
    """A running service can do that, if it binds the folder above."""
    for name in ("inner", "canary"):
        (tmp_path / name).mkdir()
    app = {"image": "host", "volumes": [".:/workspace", "./inner:/inner"]}
    project = read_project({"services": {"app": app}}, folder=tmp_path)
    (tmp_path / "inner").rmdir()
    (tmp_path / "inner").symlink_to("canary")
    with pytest.raises(SandroomError, match=r"through a symlink|Symbolic link loop"):
        Compose(project, write_paths=[tmp_path] if is_granted else [])
