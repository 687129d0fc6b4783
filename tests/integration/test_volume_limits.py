"""What bounds a stack's volumes and tmpfs mounts, and what its binds can do to the host."""

import os
import subprocess
import sys

import pytest
from support import eventually
from support.images import sh

from sandroom import Compose, ForbiddenError, InvalidRequestError, Limits, SandroomError
from sandroom.api.compose import Project, Service
from sandroom.api.operations.stacks import CreateStack
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.api.volumes import VolumeOptions
from sandroom.sdk.compose.reader import read_project
from sandroom.sdk.transport.routing import call_now
from sandroom.storage import disk_folders
from sandroom.walls.container import plan

FILL = "set -e; while :; do head -c 1M /dev/zero >>{}; sleep 0.01; done"


def up(folder, services, **options):
    idle = {"image": "host", "network_mode": "none"}
    services = {name: idle | keys for name, keys in services.items()}
    return Compose({"services": services, "volumes": {"data": None}}, folder=folder, **options)


def disks_of_size(size):
    disks = disk_folders.stored_disks(Settings.from_environment())
    return [disk for disk in disks if disk.size == size]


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
    with up(tmp_path, {"app": app}, copy_binds=True, write_paths=[tmp_path / "out"]) as services:
        room = services["app"]
        sh(room, "echo user >out/a; echo dropped >beside")
        sh(room, "echo root >out/b", user="root" if room.enforced.root_user else None)
        assert not room.exec("chmod u+s out/a").ok
        (tmp_path / "out/c").write_text("host")
        assert sh(room, "cat out/c") == "host"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b", "c", "out"]


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_source_that_has_become_a_symlink_is_refused(tmp_path, is_copy):
    """A running service can do that, if it binds the folder above."""
    for name in ("inner", "canary"):
        (tmp_path / name).mkdir()
    app = {"image": "host", "volumes": [".:/workspace", "./inner:/inner"]}
    project = read_project({"services": {"app": app}}, folder=tmp_path)
    (tmp_path / "inner").rmdir()
    (tmp_path / "inner").symlink_to("canary")
    with pytest.raises(SandroomError, match=r"through a symlink|Symbolic link loop"):
        Compose(project, copy_binds=is_copy)


def test_a_tenant_is_charged_for_volumes_and_names_no_path_of_the_server(served, tmp_path):
    client, stranger = served.client(served.token()), served.client(served.token())
    app = {"app": {"volumes": ["data:/workspace", ".:/src"]}}
    with pytest.raises(ForbiddenError, match="may not write to"):
        up(tmp_path, app, client=client, write_paths=[tmp_path])
    with pytest.raises(InvalidRequestError, match="cannot come back"):
        up(tmp_path, app, client=client)
    guarding = CreateStack(
        project=Project(services={"a": Service(image="host")}),
        spec=RoomSpec(),
        volumes=VolumeOptions(guarded=(str(tmp_path),)),
    )
    with pytest.raises(ForbiddenError, match="may not guard"):
        call_now(client, guarding)
    options = {"name": "shop", "keep_volumes": True, "copy_binds": True}
    with up(tmp_path, app, client=client, **options) as services:
        sh(services["app"], "head -c 4M /dev/urandom >large && sync large")
        eventually(lambda: services["app"].usage() and charged(client) >= 4 << 20)
    assert charged(client) >= 4 << 20
    assert [len(Compose.kept_volumes(client=each)) for each in (client, stranger)] == [1, 0]
    assert not Compose.remove_volumes("shop", client=stranger)
    assert Compose.remove_volumes("shop", client=client)
    eventually(lambda: not charged(client))


def charged(client):
    return client.storage().kinds.get("disks", 0)


def test_a_crash_leaves_only_the_kept_volumes(restart, tmp_path):
    size, name = (6 << 20) + 4096, f"p{os.urandom(4).hex()}"
    app = {"image": "host", "volumes": ["data:/workspace", "/scratch", ".:/app"]}
    project = {"name": name, "services": {"app": app}, "volumes": {"data": None}}
    program = f"""
import os, sandroom
limits = sandroom.Limits(disk={size})
stack = sandroom.Compose({project}, folder=".", keep_volumes=True, limits=limits)
assert stack["app"].exec("echo saved >note && touch /app/.envrc").ok
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -9
    assert disks_of_size(size)
    eventually(lambda: any(tmp_path.glob(".envrc.untrusted-*")))
    restart()
    with Compose(project, folder=tmp_path, keep_volumes=True) as services:
        assert sh(services["app"], "cat note") == "saved"
    assert Compose.remove_volumes(name)
    eventually(lambda: not disks_of_size(size))


def test_a_restore_leaves_volumes_alone_and_follows_no_link_that_a_service_made(tmp_path):
    (tmp_path / "inner").mkdir()
    app = {"volumes": [".:/workspace", "./inner:/workspace/seen"], "tmpfs": ["/scratch"]}
    both = {"app": app, "other": {"volumes": [".:/workspace"]}}
    with up(tmp_path, both, copy_binds=True) as services:
        room, other = services["app"], services["other"]
        before = room.snapshot(expires_in="1h")
        sh(room, "touch /tmp/own /scratch/memory seen/shared")
        room.restore(before)
        assert sh(room, "find /tmp /scratch seen -type f") == "seen/shared"

        sh(other, "mv seen old && ln -s /proc seen")
        with pytest.raises(SandroomError, match="Nothing can be mounted at /workspace/seen"):
            room.restore(before)
        sh(other, "rm seen && mv inner moved && ln -s .. inner")
        with pytest.raises(SandroomError, match="Symbolic link loop"):
            room.restore(before)
        assert sh(room, "ls old") == "shared"


def test_bubblewrap_resolves_no_path_inside_a_bind(tmp_path, monkeypatch):
    """It can still see the host then, and a room outside the stack could swap a folder there."""
    (tmp_path / "app").mkdir()
    (tmp_path / "app/.envrc").touch()
    real, words = plan.command_line, []

    def record(*arguments, **options):
        words.extend(command := real(*arguments, **options))
        return command

    monkeypatch.setattr(plan, "command_line", record)
    with up(tmp_path, {"app": {"volumes": [".:/workspace"]}}) as services:
        assert "Read-only" in services["app"].exec("echo >app/.envrc").stderr
        assert "busy" in services["app"].exec("mv app moved").stderr
    assert {word for word in words if "/staging/" in word} == {"/.sandroom/staging/mount0"}
