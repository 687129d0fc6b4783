import os
import shutil
import tempfile

import pytest
from support import git, must
from support.walls import wall_of

import sandroom
from sandroom import Mount, Room

pytestmark = pytest.mark.not_in_cluster("the server must share the test's files")


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    for name, text in {
        "keep": "k\n",
        "edit": "1\n2\n",
        "gone": "g\n",
        "dir/a": "a\n",
        "dir/sub/b": "b",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_read_only_is_the_default_and_shows_nothing_around_it(data):
    (data.parent / "canary").write_text("private")
    (data / "link").symlink_to("../canary")
    with Room(mounts=[Mount(data, "/deep/down/data"), Mount(data / "keep", "one")]) as room:
        assert room.exec("cat /deep/down/data/keep one").stdout == "k\nk\n"
        assert "private" not in room.exec("cat /deep/down/data/{link,../canary}").stdout
        for user in ["user"] + ["root"] * room.enforced.root_user:
            assert "Read-only" in room.exec("echo > /deep/down/data/keep", user=user).stderr


@pytest.mark.rootless_gvisor
@pytest.mark.needs("writable_mounts")
def test_a_writable_mount_makes_the_callers_files_and_no_set_id_ones(data):
    with Room(mounts=[Mount(data, "/data", writable=True)]) as room:
        assert room.exec("echo new > /data/new && chmod 755 /data/new").ok
        for bit in ("u+s", "g+s"):
            assert (
                room.exec(f"chmod {bit} /data/new").ok
                != wall_of(room.enforced.wall).reports_refused_chmod
            )
        assert room.run("import os; os.open('/data/made', os.O_CREAT, 0o4755)").error
    assert not (data / "made").exists()
    info = (data / "new").stat()
    assert (info.st_uid, info.st_gid, info.st_mode & 0o7777) == (os.getuid(), os.getgid(), 0o755)


def test_a_mount_through_a_symlink_of_another_is_refused(data, tmp_path):
    (data / "link").symlink_to(tmp_path)
    with pytest.raises(sandroom.InvalidRequestError, match="symlink"):
        Room(mounts=[Mount(data, "/data"), Mount(data / "dir", "/data/link/x")])


def test_a_mount_follows_the_symlinks_of_the_default_root(data):
    with Room(mounts=[Mount(data, "/var/run/a/b"), Mount(data / "keep", "/var/lock/c")]) as room:
        assert room.exec("cat /run/a/b/keep /run/lock/c").stdout == "k\nk\n"
        assert room.exec("grep -cE ' /run/(a/b|lock/c) ro' /proc/self/mountinfo").stdout == "2\n"


@pytest.mark.parametrize("target", ["/usr/missing", "/etc/passwd"])
def test_a_mount_that_fails_is_named(data, target):
    with pytest.raises(sandroom.InvalidRequestError, match=f"data cannot be mounted at {target}: "):
        Room(mounts=[Mount(data, "/data"), Mount(data, target)])


@pytest.mark.backends("container")
def test_a_mount_of_tmp_shows_the_hosts_and_not_the_launchers():
    """The launcher has its own /tmp, with every source in it, and each of them writable."""
    mounts = [Mount("/tmp", "/host/tmp")]
    with tempfile.NamedTemporaryFile(dir="/tmp") as canary, Room(mounts=mounts) as room:
        assert room.exec(["test", "-e", f"/host{canary.name}"]).ok


EDITS = r"""set -e; cd /data; echo 3 >> edit; rm gone; touch keep; chmod +x edit
rm -r dir; mkdir dir; echo c > dir/c; printf 'a\0b' > 'bin é'; ln -s ../keep dir/link; : > empty"""


def snapshot(folder):
    return {
        str(path.relative_to(folder)): (
            path.is_symlink(),
            path.read_bytes(),
            os.access(path, os.X_OK),
        )
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.vm_sample
def test_copy_on_write_gives_a_diff_that_applies(data, tmp_path):
    before = snapshot(data)
    copy = shutil.copytree(data, tmp_path / "copy")
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        assert room.exec(EDITS).ok
        changes = room.changes()
        assert snapshot(data) == before
        assert {change.path: change.type for change in changes.files} == {
            "edit": "modified",
            **dict.fromkeys(["gone", "dir/a", "dir/sub/b"], "deleted"),
            **dict.fromkeys(["dir/c", "dir/link", "bin é", "empty"], "added"),
        }
        assert " 2\n+3\n" in changes.diff
        room.exec("echo unreviewed > /data/edit")
        changes.apply()
        assert (data / "edit").read_text() == "1\n2\n3\n" and not (data / "dir/sub").exists()
        (tmp_path / "patch").write_text(changes.diff)
        git(copy, "apply", tmp_path / "patch")
        assert snapshot(copy) == snapshot(data)
        room.changes().apply()
        assert (data / "edit").read_text() == "unreviewed\n"


def test_dropping_restores_the_rooms_view(data):
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        room.exec(EDITS)
        room.changes("/data").drop()
        assert room.changes().files == []
        listing = "find . -type f | sort | xargs sha256sum"
        assert room.exec(listing, cwd="/data").stdout == must("sh", "-c", listing, cwd=data)


@pytest.mark.parametrize("meddle", ["edit", "special file"])
def test_nothing_is_applied_on_a_conflict(data, meddle):
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        room.exec("echo room > edit; echo a > added; rm -r gone dir; sleep 0.05", cwd="/data")
        (data / "edit").write_text("host") if meddle == "edit" else os.mkfifo(data / "dir/pipe")
        before = snapshot(data)
        with pytest.raises(sandroom.ConflictError):
            room.changes().apply()
    assert snapshot(data) == before


def test_links_that_lead_out_are_skipped_and_a_private_file_stays_private(data):
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        room.exec("ln -s /etc a; ln -s dir/../.. b; ln -s ../.. dir/c; umask 77; >key", cwd="/data")
        changes = room.changes()
        changes.apply()
    assert changes.skipped == ["a", "b", "dir/c"] and not os.path.lexists(data / "a")
    assert (data / "key").stat().st_mode & 0o777 == 0o600


def test_a_mode_is_applied_and_what_cannot_be_is_named(data):
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        room.exec("chmod 600 keep; chmod 700 dir; mkfifo pipe; ln edit twin", cwd="/data")
        changes = room.changes()
        assert [change.path for change in changes.files] == ["keep", "twin"]
        assert changes.skipped == ["dir", "pipe"]
        changes.apply()
        assert room.changes().files == []
    assert (data / "keep").stat().st_mode & 0o777 == 0o600
    assert (data / "twin").read_text() == "1\n2\n"


def test_a_large_deleted_file_is_not_held_in_memory(data):
    (data / "large").write_text("line\n" * (10 << 20))
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        room.remove("/data/large")
        changes = room.changes()
        assert len(changes.diff) < 1000
        changes.apply()
    assert not (data / "large").exists()


def test_applying_does_not_follow_a_symlink_of_the_host(data, tmp_path):
    (tmp_path / "outside").mkdir()
    (data / "link").symlink_to(tmp_path / "outside")
    with Room(mounts=[Mount(data, "/data", copy_on_write=True)]) as room:
        assert room.exec("rm link && mkdir link && echo x > link/file", cwd="/data").ok
        room.changes().apply()
    assert os.listdir(tmp_path / "outside") == [] and (data / "link/file").read_text() == "x\n"
