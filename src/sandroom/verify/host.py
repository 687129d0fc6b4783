"""What the host's own /proc says of a room."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CANARY_VARIABLE = "VERIFY_CANARY"


def _each(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield int(folder.name), (folder / name).read_bytes()


def processes_marked(argument: str) -> list[int]:
    return [pid for pid, line in _each("cmdline") if argument.encode() in line.split(b"\0")]


def _parents() -> dict[int, int]:
    """Of the processes that are not zombies."""
    fields = {pid: stat.rpartition(b")")[2].split() for pid, stat in _each("stat")}
    return {pid: int(rest[1]) for pid, rest in fields.items() if rest and rest[0] != b"Z"}


def descendants(ancestor: int) -> set[int]:
    parents, found = _parents(), {ancestor}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {ancestor}


def alive(pids: set[int]) -> set[int]:
    return pids & _parents().keys()
