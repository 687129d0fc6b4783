"""A service's volumes, binds, tmpfs mounts and settings."""

import os
import shutil

import pytest
from support import git
from support.images import busybox_layer, entry, layout, sh, symlink, tar
from support.walls import wall_of

from sandroom import (
    Compose,
    ConflictError,
    Image,
    InvalidRequestError,
    Room,
    SandroomWarning,
    UnsupportedError,
    WallUnavailableError,
)

pytestmark = [pytest.mark.needs("has_volumes"), pytest.mark.filterwarnings("ignore:This account")]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    seeded = tar(
        entry("srv/db/", uid=500, gid=600, mode=0o700),
        entry("srv/db/seed", "from the image", uid=500, gid=50, mode=0o640),
        symlink("srv/db/link", "/etc/passwd"),
        entry("run/"),
        symlink("var/run", "/run"),
        symlink("trap", "/proc"),
        entry("deep/er/"),
        symlink("deep/er/var", "/var"),
    )
    return Image.from_oci(layout(tmp_path_factory.mktemp("image") / "oci", busybox_layer(), seeded))


@pytest.fixture
def up(image, tmp_path):
    def start(services, **options):
        idle = {"image": "unused", "network_mode": "none"}
        project = {
            "services": {name: idle | keys for name, keys in services.items()},
            "volumes": {"data": None},
        }
        return Compose(project, folder=tmp_path, images=dict.fromkeys(services, image), **options)

    return start


@pytest.mark.not_in_cluster("its nodes' homes are in memory, and so hold no disks")
def test_volumes_and_binds_are_seeded_shared_and_copied(up, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/app.ini").write_text("bound")
    writer = ["data:/srv/db", ".:/app", "/app/conf", "./missing:/var/run/new"]
    reader = ["data:/seen:ro", "./conf/app.ini:/etc/app.ini:ro", ".:/app:ro", "./missing:/new"]
    both = {"reader": {"volumes": reader}, "writer": {"volumes": writer}}
    with up(both, copy_binds=True) as services:
        writing, reading = services["writer"], services["reader"]
        assert sh(reading, "cat /seen/seed /etc/app.ini; readlink /seen/link").splitlines() == [
            "from the imagebound/etc/passwd"
        ]
        if writing.enforced.root_user:
            owners = sh(writing, "stat -c '%u:%g %a' /srv/db /srv/db/seed /app").splitlines()
            assert owners[:2] == ["500:600 700", "500:50 640"] and owners[2].startswith("1000:1000")
            sh(writing, "touch /srv/db/own", user="app")
            sh(writing, "chown 7:8 /srv/db/own")
            assert sh(reading, "stat -c %u:%g /seen/own") == "7:8"
        sh(writing, "echo 1 >/srv/db/a; echo 2 >/app/b; echo 3 >/run/new/c; echo 4 >/app/conf/d")
        assert sh(reading, "cat /seen/a /app/b /new/c /app/missing/c; ls /app/conf").split() == [
            *("1", "2", "3", "3", "app.ini")
        ]
        for path in ("/seen/a", "/app/b", "/etc/app.ini"):
            assert "Read-only" in reading.exec(f"echo >{path}").stderr
        assert "staging" not in sh(reading, "cut -d' ' -f2 /proc/mounts")

        sh(writing, "echo own >/own")
        with pytest.raises(UnsupportedError, match="volumes"):
            writing.fork()
        snapshot = writing.snapshot(expires_in="1h")
        assert snapshot.captures == ("files",)
    with Room(snapshot=snapshot) as copy:
        assert sh(copy, "cat /own; ls /srv/db /app").split() == [
            *("own", "/app:", "/srv/db:", "link", "seed")
        ]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["app.ini", "conf"]


@pytest.mark.backends("container", "gvisor")
def test_a_bind_is_live_and_changes_nothing_that_the_host_runs(up, tmp_path):
    git(tmp_path, "init", "-q")
    (tmp_path / "app/.vscode").mkdir(parents=True)
    for name in (".env", "app/.vscode/tasks.json", "app/.envrc"):
        (tmp_path / name).write_text("KEPT=1")
    # The tmpfs covers the symlink by which the first bind has found its place.
    binds = [".:/var/run/all", "./app/.vscode:/editor", "./app:/app", "/app/node_modules"]
    app = {"volumes": binds, "tmpfs": ["/deep/er/var"]}
    with pytest.warns(SandroomWarning, match=r"\.vscode is read-only"):
        services = up({"app": app}, unprotect=[tmp_path / "app/.envrc"])
    with services:
        room = services["app"]
        (tmp_path / "app/edited").write_text("by the user")
        assert sh(room, "cat /app/edited /run/all/.env") == "by the userKEPT=1"
        sh(room, "echo 1 >/app/written; echo 2 >/app/.envrc")
        assert (tmp_path / "app/written").read_text() == "1\n"
        for path in (".git/config", ".git/hooks/pre-commit", ".env", "app/.vscode/tasks.json"):
            assert "Read-only" in room.exec(f"echo >/run/all/{path}").stderr
        for path in ("/editor/tasks.json", "/app/.vscode/new"):
            assert "Read-only" in room.exec(f"echo >{path}").stderr
        assert not room.exec("mv /run/all/app /run/all/moved").ok
        sh(room, "touch /run/all/compose.override.yaml; mkdir -m 700 /app/own; >/app/own/.mcp.json")
        with pytest.warns(SandroomWarning, match="a protected path was created"):
            services.close()
    aside = sorted(path.name.partition(".untrusted")[0] for path in tmp_path.rglob("*.untrusted-*"))
    assert aside == [".mcp.json", "compose.override.yaml"]
    assert (tmp_path / "app/.envrc").read_text() == "2\n"


@pytest.mark.backends("container", "gvisor")
def test_what_a_services_user_writes_is_the_callers_between_stacks(up, tmp_path):
    db, owner = {"db": {"user": "app", "volumes": ["./var/rows:/new/rows"]}}, "stat -c %u /new/rows"
    with up(db) as services:
        sh(services["db"], "cd /new/rows && chmod 700 . && mkdir -m 700 t && echo 1 >t/row")
        before = sh(services["db"], f"{owner} /new/rows/t/row")
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {os.geteuid()}
    assert (tmp_path / "var/rows/t/row").read_text() == "1\n"
    with up(db) as services:
        up(db).close()  # which takes nothing from the stack that is still up
        assert sh(services["db"], f"echo 2 >>/new/rows/t/row && {owner} /new/rows/t/row") == before
    shutil.rmtree(tmp_path / "var")
    with pytest.raises(InvalidRequestError, match="/trap"):
        up({"db": db["db"] | {"tmpfs": ["/trap"]}})
    assert not any(tmp_path.iterdir())


def test_settings_hold_for_every_command(up, backend):
    wall = wall_of(backend)
    keys = {
        "hostname": "box",
        "extra_hosts": ["api.example:192.0.2.7", "host.example:host-gateway"],
        "shm_size": "2m",
        "tmpfs": ["/var/run:size=1m,mode=1770", "/scripts:exec"],
        "read_only": True,
        "cap_drop": ["ALL"],
        "cap_add": ["KILL"],
        "group_add": ["staff", 77],
        "ulimits": {"stack": -1, "nofile": {"soft": 100, "hard": 200}},
    }
    if wall.shares_kernel:
        keys["sysctls"] = {"net.core.somaxconn": 77}
    with up({"app": keys}) as services:
        room = services["app"]
        assert sh(room, "hostname; cat /etc/hostname; hostname -i").split()[:2] == ["box", "box"]
        assert "192.0.2.7 api.example" in sh(room, "cat /etc/hosts")
        assert sh(room, "ulimit -s; ulimit -Sn; ulimit -Hn").split() == ["unlimited", "100", "200"]
        for path in ("/tmp/new", "/.sandroom/new"):
            assert "Read-only" in room.exec(f"touch {path}").stderr
        assert sh(room, "stat -c %a /run /scripts").split() == ["1770", "1777"]
        for folder, fits in (("/run", "900k"), ("/dev/shm", "1900k")):
            sh(room, f"dd if=/dev/zero of={folder}/a bs={fits} count=1")
            assert "No space" in room.exec(f"dd if=/dev/zero of={folder}/b bs=1M count=1").stderr
            sh(room, f"rm {folder}/a {folder}/b")
        script = "echo '#!/bin/sh' >{0}/run && chmod +x {0}/run && {0}/run"
        assert room.exec(script.format("/scripts")).ok
        assert "Permission denied" in room.exec(script.format("/run")).stderr
        if room.enforced.root_user:
            assert sh(room, "grep CapEff /proc/self/status").endswith("0000000000000020")
            assert set(sh(room, "id -G", user="app").split()) == {"600", "50", "77"}
        if wall.shares_kernel:
            assert sh(room, "cat /proc/sys/net/core/somaxconn") == "77"


def test_what_cannot_be_had_is_named(up):
    with pytest.raises(InvalidRequestError, match="Nothing can be mounted at /trap"):
        up({"app": {"tmpfs": ["/trap"]}})
    with pytest.raises(WallUnavailableError, match=r"ulimits\.core can be at most 0"):
        up({"app": {"ulimits": {"core": -1}}})


@pytest.mark.not_in_cluster("a cluster keeps no volumes")
def test_kept_volumes_stay_until_they_are_removed(up, tmp_path):
    app, name = {"app": {"volumes": ["data:/srv/db", "/scratch"]}}, f"p{os.urandom(4).hex()}"
    with up(app, name=name, keep_volumes=True) as services:
        sh(services["app"], "echo changed >/srv/db/seed; touch /scratch/gone")
        with pytest.raises(ConflictError, match="using its volumes"):
            Compose.remove_volumes(name)
    with pytest.raises(InvalidRequestError):  # a failed start loses nothing
        up({"app": app["app"] | {"tmpfs": ["/trap"]}}, name=name, keep_volumes=True)
    with up(app, name=name, keep_volumes=True) as services:
        assert sh(services["app"], "cat /srv/db/seed; ls /scratch") == "changed"
    claim = {"services": {"app": app["app"] | {"image": "host"}}, "volumes": {"data": None}}
    with pytest.raises(ConflictError, match="were not made for"):  # only the caller may name them
        Compose(claim | {"name": name}, keep_volumes=True)
    (kept,) = (each for each in Compose.kept_volumes() if each.project == name)
    assert kept.folder == str(tmp_path)
    assert Compose.remove_volumes(name) and not Compose.remove_volumes(name)
