"""What a container's copy-on-write mount holds after a fork, and after a sleep on disk."""

from support.images import sh

from sandroom import Mount, Room

EDITS = """set -e; cd /p; rm deleted replaced; mkdir replaced d; echo room > d/new; ln d/new twin
ln -s d/new link; mkfifo pipe; touch -d @1000.25 touched; touch -d @2000.5 d; chmod 550 d"""
LOOK = """cd /p; find . -printf '%p %y %m %U %T@ %l\\n' | sort; stat -c %h twin; cat twin applied"""


def test_times_modes_hard_links_and_fifos_carry_over(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "inner").mkdir()
    (inner := tmp_path / "inner").mkdir()
    for name in ("deleted", "replaced", "touched", "applied"):
        (project / name).write_text("host")
    mounts = [Mount(project, "/p", copy_on_write=True), Mount(inner, "/p/inner")]
    with Room(mounts=mounts) as room:
        room.write_file("/p/applied", "room")
        room.changes().apply()
        sh(room, EDITS)
        before, changes = sh(room, LOOK), room.changes().diff
        assert "./touched f 644 1000 1000.25" in before and before.endswith("2\nroom\nroom")
        with room.fork() as fork:
            assert sh(fork, LOOK) == before
            assert fork.changes().diff == changes
        room.sleep(to_disk=True)
        assert sh(room, LOOK) == before
