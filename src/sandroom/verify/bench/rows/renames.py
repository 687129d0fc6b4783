"""The contenders of the row for renames, which pass through roomd in a room with layers."""

from sandroom import Room
from sandroom.verify.bench.rows.work import Work, expect

_RENAMES = """
import os
open("0", "w").close()
for number in range(1000):
    os.rename(str(number), str(number + 1))
os.remove("1000")
"""


def in_a_plain_room() -> Work:
    with Room() as room:
        yield lambda: expect(room.run(_RENAMES).ok)


def in_a_fork() -> Work:
    with Room() as room, room.fork() as fork:
        yield lambda: expect(fork.run(_RENAMES).ok)
