"""Runs only in the guest of test_debian_guest.py, as an ordinary user in a login session."""

import os
import platform
import sys
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import pytest
from click.testing import CliRunner
from support import HOST, cli, eventually, git, must
from support.small_host import MIB, check_limits_follow_the_headroom, small_server

from sandroom import Image, Limits, Network, Room
from sandroom.cli.commands import doctor
from sandroom.linux import cgroups

pytestmark = pytest.mark.cgroup_v2
FETCH = "exec 3<>/dev/tcp/{}/{}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"


def test_this_is_an_ordinary_account_on_debian_13_with_no_network():
    assert platform.freedesktop_os_release()["VERSION_ID"] == "13"
    assert "deb13" in platform.release() and sys.version_info[:2] == (3, 13)
    assert os.geteuid() == 1000 and os.listdir("/sys/class/net") == ["lo"]
    must("systemctl", "is-active", "apparmor")


def test_rooms_are_in_a_scope_and_the_session_stays_open(enforced):
    for limit in ("memory", "cpus", "processes"):
        assert enforced.mechanisms[limit] == "cgroup v2, in a scope from systemd"
    assert not enforced.warnings
    assert cgroups.own_v2_folder().match("user@1000.service/app.slice/sandroom-*.scope/*")
    session = f"user.slice/user-1000.slice/session-{os.environ['XDG_SESSION_ID']}.scope"
    assert Path("/sys/fs/cgroup", session, "cgroup.procs").read_text()


def test_a_server_gives_two_tenants_cgroups_and_their_rooms_limits(enforced):
    limits = Limits(memory="64MiB", cpus=0.5, processes=20, disk="1MiB")
    with small_server() as (host, server):
        if os.environ.get("EVERY_CASE"):
            check_limits_follow_the_headroom(host, server)
        for tenant in ("a", "b"):
            with Room(client=server.client(server.token(tenant)), limits=limits) as room:
                (events,) = host.tenant_folder(tenant).glob("*/memory.events")
                assert int(events.with_name("memory.max").read_text()) // MIB in (64, 65)
                assert events.with_name("cpu.max").read_text() == "50000 100000\n"
                assert int(events.with_name("pids.max").read_text()) < 30
                eventually(lambda name=tenant: host.tenant_limit(name) < 600 * MIB)
                assert room.exec("head -c 80M /dev/zero | tail").stopped_by == "memory"


def test_doctor_finds_nothing_missing_for_containers(monkeypatch):
    # The isolate's WebAssembly takes minutes to compile under emulation.
    monkeypatch.setattr(doctor, "WALLS", {"container": doctor.WALLS["container"]})
    done = CliRunner().invoke(doctor.doctor)
    assert done.exit_code == 0, done.output
    lines = [" ".join(line.split()) for line in done.output.splitlines()]
    assert {"container works", "user=root works"} <= set(lines)
    assert "memory cgroup v2, in a scope from systemd" in lines


def test_a_network_door_opens_one_port():
    """A direct connection needs the kernel to load nftables for an ordinary user."""
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
        with Room(network=Network(allow=[f"{HOST}:{port}"])) as room:
            assert "200 OK" in room.exec(FETCH.format(HOST, port)).stdout
            room.set_network(Network(allow=[f"{HOST}:1"]))
            assert "200 OK" not in room.exec(FETCH.format(HOST, port)).stdout
        server.shutdown()


def test_sudo_an_image_and_a_snapshot():
    image = Image().run("mkdir built; echo image > built/file")
    with Room(image=image, sudo=True) as room:
        done = room.exec("mv built moved && echo root | sudo tee /etc/new")
        assert done.ok, done.stderr
        snapshot = room.snapshot()
    with Room(snapshot=snapshot.id) as room:
        done = room.exec("cat moved/file /etc/new; stat -c %U /etc/new; ls")
        assert done.stdout.split() == ["image", "root", "root", "moved"], done.stderr


def test_wrap_writes_to_the_project_and_not_to_its_hooks(tmp_path):
    git(tmp_path, "init", "-q")
    script = "echo new > file; touch .git/hooks/pre-commit; git status --short"
    done = cli("wrap", "--", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "?? file\n"), done.stderr
    assert (tmp_path / "file").stat().st_uid == os.geteuid()
    assert not (tmp_path / ".git/hooks/pre-commit").exists()
