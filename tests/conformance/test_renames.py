"""Folders and hard links that come from a snapshot or a copy-on-write mount act as on a disk."""

import subprocess
from pathlib import Path

import pytest
from support import PROJECT

from sandroom import Mount, Room

CHECKS = (PROJECT / "tests/support/programs/rename_checks.py").read_text()


def check(room, *names):
    result = room.exec(["python", "-c", CHECKS, *names])
    assert result.ok, result.stderr


@pytest.mark.needs("shares_kernel")
def test_folders_of_a_snapshot_rename(room):
    check(room, "make")
    with room.fork() as fork:
        check(fork, "whole_tree", "paths", "flags", "refusals", "is_one_step")
        with fork.fork() as second:
            assert second.exec("cat e0/sub/f; ls -d d0").stdout == "0"


@pytest.mark.vm_sample
@pytest.mark.not_in_cluster("its nodes have their homes on tmpfs")
def test_renames_and_hard_links_in_memory_and_on_disk(backend):
    with Room(wall="container") as room:
        room.exec("mkdir -p d/closed; echo old > d/closed/f; chmod 555 d/closed")
        room.exec("echo old > a; ln a /tmp/b")
        snapshot = room.snapshot()
    script = """
        cat d/closed/f /tmp/b; python -Sc 'import os; os.rename("d", "e")'
        echo new | tee a > e/closed/f; cat e/closed/f /tmp/b; ls
    """
    for storage in ("memory", "disk"):
        twin = "old" if (backend, storage) == ("gvisor", "memory") else "new"  # as the manual says
        with Room(snapshot=snapshot, storage=storage) as restored:
            result = restored.exec(script)
            assert result.stdout.split() == ["old", "old", "new", twin, "a", "e"], result.stderr


@pytest.mark.not_in_cluster("it mounts a folder of this machine")
def test_git_mv_in_a_copy_on_write_mount_is_reviewed_and_applied(tmp_path):
    (tmp_path / "docs/deep").mkdir(parents=True)
    (tmp_path / "docs/deep/page").write_text("text\n")
    (tmp_path / "stays").mkdir()
    (tmp_path / "stays/file").write_text("same\n")
    subprocess.run("git init -q && git add .", shell=True, cwd=tmp_path, check=True)
    with Room(mounts=[Mount(tmp_path, "/project", copy_on_write=True)]) as room:
        script = "git mv docs manual && git mv stays away && git mv away stays"
        moved = room.exec(script, cwd="/project")
        assert moved.ok, moved.stderr
        changes = room.changes()
        listed = {(file.path, file.type) for file in changes.files if file.path != ".git/index"}
        assert listed == {("docs/deep/page", "deleted"), ("manual/deep/page", "added")}
        changes.apply()
    assert Path(tmp_path, "manual/deep/page").read_text() == "text\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == [".git", "manual", "stays"]


TURN_ON_THE_THREADS = """
import os, resource, signal
for thread in (1, 2, 3):
    for number in range(1, 65):
        try:
            os.kill(thread, number)
        except PermissionError:
            pass
    for attempt in (
        lambda: resource.prlimit(thread, resource.RLIMIT_NOFILE, (0, 0)),
        lambda: os.setpriority(os.PRIO_PROCESS, thread, 19),
        lambda: os.sched_setaffinity(thread, os.sched_getaffinity(0)),
        lambda: open(f"/proc/1/task/{thread}/mem", "rb"),
    ):
        try:
            attempt()
            print("allowed", thread, attempt.__code__.co_firstlineno)
        except PermissionError:
            pass
"""


@pytest.mark.needs("shares_kernel")
def test_the_room_has_no_hold_on_the_threads_nor_their_capabilities(room, enforced):
    user = "root" if enforced.root_user else None
    room.exec("mkdir d; touch d/f closed; chmod 0 closed")
    capabilities = room.exec("grep Cap /proc/self/status", user=user).stdout
    with room.fork() as fork:
        result = fork.exec(["python", "-c", TURN_ON_THE_THREADS], user=user)
        assert result.ok and result.stdout == "", result.stderr
        assert fork.exec("grep Cap /proc/self/status", user=user).stdout == capabilities
        with pytest.raises(PermissionError):
            fork.read_file("closed")
        assert fork.exec(["python", "-c", "import os; os.rename('d', 'e')"]).ok
