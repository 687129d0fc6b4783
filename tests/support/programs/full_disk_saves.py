"""Tries each kind of save of a room on one wall, in a SANDROOM_HOME whose small disk is full."""

import os
import shutil
import sys
from pathlib import Path

import sandroom
from sandroom import Limits, Room

wall, ballast = sys.argv[1], Path(os.environ["SANDROOM_HOME"], "ballast")
NOISE = "globalThis.noise = Float64Array.from({length: 1 << 19}, Math.random); 0"
options = {} if wall == "isolate" else {"limits": Limits(memory="128MiB", disk="64MiB")}

with Room(wall=wall, **options) as room:
    if wall == "isolate":
        assert room.run(NOISE).ok
    else:
        assert room.exec("head -c 4M /dev/urandom > noise").ok
        echo = room.spawn("cat")

    def check(room):
        if wall == "isolate":
            assert room.run("noise.length").value == 1 << 19
        else:
            assert room.stat("noise").size == 4 << 20

    with ballast.open("wb") as file:  # a save can start, and then fails halfway
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(ballast).free - (2 << 20))
    for save in (room.snapshot, lambda: room.sleep(to_disk=True)):
        try:
            save()
        except sandroom.SandroomError as error:
            print(error.code, error.message)
        check(room)
        if wall != "isolate":
            echo.write("still here\n")
            assert next(iter(echo)) == "still here\n"
    assert not sandroom.snapshots()
    ballast.unlink()
    with room.fork() as fork:
        check(fork)
