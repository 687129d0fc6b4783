"""The contenders of the row for snapshots."""

from sandroom import Room, remove_snapshot
from sandroom.verify.bench.rows.work import Work, expect

FILL = """
import os
for number in range(10_000):
    os.makedirs(folder := f"data/{number // 100}", exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom((500 << 20) // 10_000))
"""


def _room_from_snapshot(code: str, proof: str) -> Work:
    with Room() as room:
        expect(room.run(code).ok)
        snapshot = room.snapshot(expires_in="1h")

    def work() -> None:
        with Room(snapshot=snapshot) as room:
            expect(room.exec(["/usr/bin/test", "-e", proof]).ok)

    try:
        yield work
    finally:
        remove_snapshot(snapshot)


def room_from_large_snapshot() -> Work:
    yield from _room_from_snapshot(FILL, "data/99/9999")


def room_from_empty_snapshot() -> Work:
    yield from _room_from_snapshot("", ".")
