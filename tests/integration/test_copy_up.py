"""The edges of roomd's copy-up: hard links, rights, full disks and crashes."""

from support import PROJECT

from sandroom import Limits, Mount, Room

RENAME = "python -c 'import os, sys; os.rename(*sys.argv[1:])'"
UPPER = "/.sandroom/upper/workspace"
CHANGES = {
    "echo new > a": "new",
    "ln -s a link; echo new > link": "new",
    "truncate -s 2 a": "ol",
    "chmod 600 a; echo new > a": "new",
    "touch -h a; echo new > a": "new",
    "mv a c; echo new > c": "new",
    "ln a c; echo new > c": "new",
    "python -c 'import os; os.fchmod(os.open(\"a\", 0), 0o600)'; echo new > a": "new",
    "exec 5< a; echo new > /dev/fd/5": "new",
    "echo new > c; mv c a": "old",
}


def test_hard_links_stay_one_file_in_forks(room):
    for number in range(len(CHANGES)):
        room.exec(
            f"mkdir -p {number} /tmp/far; echo old > {number}/a; ln {number}/a /tmp/far/{number}"
        )
    with room.fork() as first, first.fork() as fork:
        for number, change in enumerate(CHANGES):
            assert fork.exec(["sh", "-ec", change], cwd=str(number)).ok
        read = [fork.exec(f"cat /tmp/far/{n}").stdout.strip() for n in range(len(CHANGES))]
        assert read == list(CHANGES.values())
        with fork.fork() as last:
            assert last.exec("echo last > /tmp/far/0; cat 0/a").stdout == "last\n"


def test_the_callers_rights_decide_and_owners_stay(room, needs_root_user):
    setup = """
        mkdir -p mine/secret roots/d sticky/d; echo x > mine/secret/f; chmod 700 mine/secret
        chown 1000 mine; chown 7:8 mine/secret/f; chmod 4711 mine/secret/f; chmod 1777 sticky
    """
    assert room.exec(["sh", "-ec", setup], user="root").ok
    with room.fork() as fork:
        assert "Errno 13" in fork.exec(f"{RENAME} roots/d roots/e").stderr
        assert "Errno 1]" in fork.exec(f"{RENAME} sticky/d sticky/e").stderr
        assert fork.exec(f"ls -d {UPPER}/roots/d {UPPER}/sticky/d").stdout == ""
        marks = 'python -c \'import os; os.setxattr("mine/secret", "user.a", b"b")\''
        assert fork.exec(marks, user="root").ok
        assert fork.exec(f"{RENAME} mine moved").ok
        assert not fork.exec("cat moved/secret/f").ok
        seen = fork.exec("stat -c '%u:%g %a' moved/secret moved/secret/f", user="root")
        assert seen.stdout == "0:0 700\n7:8 4711\n"
        read = 'python -c \'import os; print(os.getxattr("moved/secret", "user.a"))\''
        assert fork.exec(read, user="root").stdout == "b'b'\n"


FILL_THEN_RENAME = """
import errno, itertools, os
def fill():
    for number in itertools.count():
        try:
            os.symlink("x", f"/tmp/{number}")
        except OSError:
            return number
before = sorted(os.walk("small"))
for number in range(fill()):  # with one more inode each time, every step fails once
    try:
        os.rename("small", "moved")
        break
    except OSError as error:
        assert error.errno == errno.ENOSPC, error
        assert sorted(os.listdir()) == ["large", "small"]
        assert [sorted(names) for *_, names in sorted(os.walk("small"))] == [["a", "b"], ["c"]]
    os.remove(f"/tmp/{number}")
print(number > 3, os.listdir("moved/sub"))
"""


def test_a_full_disk_leaves_the_folder_whole(room):
    room.exec("mkdir -p large small/sub; touch small/a small/b small/sub/c")
    room.exec("for n in 1 2 3; do head -c 2M /dev/urandom > large/$n; done")
    with Room(snapshot=room.snapshot(), limits=Limits(disk="4MiB")) as small:
        assert "No space left" in small.exec(f"{RENAME} large moved").stderr
        assert small.exec(f"ls large {UPPER}/large").stdout.split() == ["large:", "1", "2", "3"]
        result = small.exec(["python", "-c", FILL_THEN_RENAME])
        assert result.stdout == "True ['c']\n", result.stderr


def test_a_snapshot_waits_for_a_rename_that_is_under_way(room):
    room.exec("mkdir -p a/sub; cd a/sub; seq 1500 | xargs touch")
    with room.fork() as fork:
        fork.exec(f"{RENAME} a b >/dev/null 2>&1 &")
        fork.exec("until test -e b || grep -qE 'copying|moving' /proc/1/task/3/comm; do :; done")
        with fork.fork() as copy:
            assert copy.exec("ls -A; ls -A */; ls -A */sub | wc -l").stdout[1:] == "\nsub\n1500\n"


def test_a_preloaded_interpreter_renames_too(tmp_path):
    (tmp_path / "docs/sub").mkdir(parents=True)
    mounts = [Mount(tmp_path, "/project", copy_on_write=True)]
    with Room(preload=["decimal"], mounts=mounts, limits=Limits(processes=1)) as room:
        cell = room.run(
            "import os; os.rename('/project/docs', '/project/manual'); os.listdir('/project')"
        )
        assert cell.value == ["manual"]


def test_a_move_that_a_crash_cut_short_is_undone(room, enforced):
    """A snapshot stands in for the disk that the crash left."""
    crashed = """
        mkdir -p d .sandroom-partial-v1-0; touch d/stayed .sandroom-partial-v1-0/moved
        ln -s v1/.sandroom-partial-v1-0/./workspace/d /.sandroom-partial-v0-journal
    """
    assert room.exec(["sh", "-ec", crashed], user="root" if enforced.root_user else None).ok
    with room.fork() as fork:
        assert (
            fork.exec("ls -A . d; ls -A / | grep partial").stdout == ".:\nd\n\nd:\nmoved\nstayed\n"
        )


def test_random_changes_over_layers_equal_those_on_a_plain_folder(room):
    program = (PROJECT / "tests/support/programs/random_renames.py").read_text()

    def change(where, seed, steps):
        result = where.exec(["python", "-Sc", program, str(seed), str(steps)])
        assert result.ok, result.stderr
        return result.stdout.splitlines()

    change(room, "start", 250)
    layered = room.fork()
    try:
        for seed in range(6):
            assert change(layered, seed, 40) == change(room, seed, 40)
            previous, layered = layered, layered.fork()
            previous.close()
    finally:
        layered.close()


def test_a_folder_that_would_pass_a_soft_quota_is_not_copied(restart):
    restart(loop_devices="0")
    with Room() as room:
        room.exec("mkdir large; head -c 12M /dev/urandom > large/file")
        snapshot = room.snapshot()
    with Room(snapshot=snapshot, storage="disk", limits=Limits(disk="20MiB")) as room:
        room.exec("head -c 12M /dev/urandom > other")
        assert "No space left" in room.exec(f"{RENAME} large moved").stderr
        assert room.exec(f"rm other && {RENAME} large moved").ok
