"""Fills a small SANDROOM_HOME from two rooms at once. test_disks.py runs it."""

import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import sandroom
from sandroom import Limits, Room
from sandroom.storage.disk_reserve import Reserve

HOME, MIB = os.environ["SANDROOM_HOME"], 1 << 20
WRITE = """
import time
with open("file", "wb", buffering=0) as file:
    for _ in range(400):
        assert file.write(b"x" * (1 << 20)) == 1 << 20, "No space left"
        print(end=".", flush=True)
        time.sleep(0.004)
"""


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free():
    return shutil.disk_usage(HOME).free


def allocated():
    return sum(path.stat().st_blocks * 512 for path in Path(HOME).glob("disks/*/image"))


def write_out(room):
    """Drops the cache too, so that a read shows what the host really stored."""
    return room.exec("sync -f /.sandroom/upper && dd if=file iflag=nocache count=0")


rooms = [Room(limits=Limits(disk="unlimited")) for _ in range(2)]
with ThreadPoolExecutor() as threads:
    results = list(threads.map(lambda room: room.exec(["python", "-c", WRITE]), rooms))
for room, done in zip(rooms, results, strict=True):
    assert done.stopped_by == "disk" or "No space left" in done.stderr, done
    assert write_out(room).ok
    assert int(room.exec("tr -cd x < file | wc -c").stdout) >= len(done.stdout) * MIB
wait_for(lambda: 300 * MIB < free() <= 404 * MIB)

with open(f"{HOME}/other", "wb") as other:  # another program takes a little more
    os.posix_fallocate(other.fileno(), 0, 16 * MIB)
with pytest.raises(sandroom.DiskFullError, match="reserve of 400 MiB"):
    Room(storage="disk")
Room().close()

for room in rooms:
    assert room.exec("rm file").ok
wait_for(lambda: free() > 430 * MIB)  # so deleted files went back to the host
wait_for(lambda: rooms[0].exec("head -c 20M /dev/zero > file && rm file").ok)

if os.environ["SANDROOM_LOOP_DEVICES"] == "1":
    # The other program takes all that is left, just before the limits are next renewed.
    wait_for(lambda: allocated() < 4 * MIB)  # or the images have space in hand, or give some back
    kept, quiet = Room(keep=True), Room(keep=True)
    assert kept.exec("echo old > old && sync old").ok
    (journal,) = Path(HOME).glob("runs/*/journal-*")  # or the audit log would refuse the calls
    subprocess.run(["fallocate", "--keep-size", "--length", "1MiB", journal], check=True)
    paused = threading.Event()
    with pytest.MonkeyPatch.context() as patch, open(f"{HOME}/other", "wb") as other:
        patch.setattr(Reserve, "renew", lambda _: paused.set() or 0.01)
        paused.wait()
        with suppress(OSError):
            os.posix_fallocate(other.fileno(), 0, 512 * MIB)
        for room in (rooms[0], kept):
            assert room.exec("head -c 12M /dev/urandom > file").ok
        assert not write_out(rooms[0]).ok and not write_out(kept).ok
        # Only its journal fails: now, or already at one of ext4's commits, which come every 5 s.
        refusal = quiet.exec("touch new && sync new").stderr
        assert "error" in refusal or "Read-only" in refusal, refusal
    wait_for(lambda: (rooms[0].state, kept.state) == ("closed", "sleeping"))
    os.unlink(f"{HOME}/other")
    with pytest.raises(sandroom.RoomLostError, match="lost its writes"):
        rooms[0].exec("true")
    assert rooms[1].exec("true").ok
    # A kept room says once that its files may be older, and then goes on.
    with pytest.raises(sandroom.StoreError, match="lost its writes"):
        kept.exec("true")
    assert kept.read_file("old") == b"old\n"
    kept.write_file("new", "")
    kept.sleep(to_disk=True)
    assert kept.read_file("new") == b""
    kept.close()
    wait_for(lambda: quiet.state == "sleeping")
    with pytest.raises(sandroom.StoreError, match="lost its writes"):
        quiet.exec("true")
    quiet.close()
