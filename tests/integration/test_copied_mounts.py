"""What a container's copy-on-write mount holds after a fork, and after a sleep on disk."""

import msgspec
from support import FORMATS
from support.images import sh

from sandroom import Mount, Room
from sandroom.rooms.features.changes.entries import Metadata
from sandroom.rooms.features.changes.tracker import SavedMount
from sandroom.storage.catalog import StoredRoom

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


def test_the_record_of_a_room_that_sleeps_on_disk_opens():
    record = msgspec.json.decode((FORMATS / "room-v2.json").read_bytes(), type=StoredRoom)
    mount = msgspec.json.decode(record.instance.mounts, type=dict[str, SavedMount])["/p"]
    assert [(change.path, change.after) for change in mount.changes] == [("gone", None)]
    last = mount.written[-1]
    assert (last.name, last.entry.size, last.entry.offset) == (b"./d/new", 5, 5)
    assert last.metadata == Metadata(
        mode=0o100644, seconds=1000, uid=1000, gid=1000, nanoseconds=250_000_000, target=b"./twin"
    )
