"""The contenders of the rows for snapshots."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sandroom import Room, Snapshot, remove_snapshot, snapshots
from sandroom.verify.bench.rows.work import TRUE, Work, expect
from sandroom.walls.catalog import BASE

FILL = """
import os
for number in range(10_000):
    os.makedirs(folder := "data/%d" % (number // 100), exist_ok=True)
    with open("%s/%d" % (folder, number), "wb") as file:
        file.write(os.urandom(({mebibytes} << 20) // 10_000))
"""
CHANGED = "data/50/5000"
_STEPS = 16  # timed together, so that each turn has its share of merges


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
    yield from _room_from_snapshot(FILL.format(mebibytes=500), "data/99/9999")


def room_from_empty_snapshot() -> Work:
    yield from _room_from_snapshot("", ".")


@contextmanager
def _filled_room(wall: str | None = None) -> Iterator[Room]:
    """A room with 200 MiB in 10,000 files. Its snapshots are removed afterwards."""
    with Room(wall=wall) as room:
        expect(room.exec(["python", "-c", FILL.format(mebibytes=200)], timeout=300).ok)
        try:
            yield room
        finally:
            for snapshot in snapshots():
                if snapshot.room == room.id:
                    remove_snapshot(snapshot)


def _save(room: Room) -> Snapshot:
    return room.snapshot(expires_in="1h", files_only=True)


def _change_one_line(room: Room) -> str:
    line = os.urandom(8).hex()
    expect(room.exec(f"echo {line} >> {CHANGED}").ok)
    return line


def _ends_with(room: Room, line: str) -> bool:
    return room.read_file(CHANGED).endswith(f"{line}\n".encode())


def empty_room_and_find() -> Work:
    """The least that could be paid: one room's life, and a look at the size of each file."""
    os.environ["SANDROOM_POOL"] = "0"

    def work() -> None:
        with Room() as empty:
            expect(empty.exec([TRUE]).ok)
        expect(len(room.exec(["find", "data", "-type", "f", "-printf", "%s\n"]).stdout) == 60_000)

    with _filled_room() as room:
        yield work


def snapshot_of_one_line(wall: str | None = None) -> Work:
    def work() -> float:
        line, started = _change_one_line(room), time.perf_counter()
        snapshot = _save(room)
        taken = time.perf_counter() - started
        with Room(snapshot=snapshot, wall=BASE.name) as copy:
            expect(_ends_with(copy, line))
        return taken

    with _filled_room(wall) as room:
        _save(room)
        yield work


def fork_after_one_line() -> Work:
    def work() -> float:
        line, started = _change_one_line(room), time.perf_counter()
        with room.fork() as fork:
            taken = time.perf_counter() - started
            expect(_ends_with(fork, line))
        return taken

    with _filled_room() as room:
        _save(room)
        yield work


def restore_after_one_line() -> Work:
    def work() -> float:
        line, started = _change_one_line(room), time.perf_counter()
        room.restore(snapshot)
        taken = time.perf_counter() - started
        expect(not _ends_with(room, line))
        return taken

    os.environ["SANDROOM_POOL"] = "0"
    with _filled_room() as room:
        snapshot = _save(room)
        yield work


class _Chain:
    """Forks of forks, each with one more file and one more line."""

    def __init__(self, opened: ExitStack) -> None:
        self._room = Room()
        self._numbers = itertools.count(1)
        opened.callback(lambda: self._room.close())

    def advance(self, steps: int) -> float:
        """Returns the mean time of a step."""
        started = time.perf_counter()
        for number in itertools.islice(self._numbers, steps):
            done = self._room.exec(f"echo {number} | tee -a log > step{number}; wc -l < log")
            expect(done.stdout == f"{number}\n")
            with self._room as parent:
                self._room = parent.fork()
        return (time.perf_counter() - started) / steps


def chain_from_step_10() -> Work:
    def work() -> float:
        with ExitStack() as opened:
            (chain := _Chain(opened)).advance(9)
            return chain.advance(_STEPS)

    yield work


def chain_from_step_1000() -> Work:
    with ExitStack() as opened:
        (chain := _Chain(opened)).advance(999)
        yield lambda: chain.advance(_STEPS)
