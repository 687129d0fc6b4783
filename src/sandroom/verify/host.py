"""Looks for a room's processes and data in the host's own /proc and on its disk."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandroom.api.settings import Settings

CANARY_VARIABLE = "VERIFY_CANARY"


def _proc_files(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            yield int(folder.name), (folder / name).read_bytes()


def processes_marked(argument: str) -> list[int]:
    """Returns the processes that have exactly this word on their command line."""
    return [pid for pid, line in _proc_files("cmdline") if argument.encode() in line.split(b"\0")]


def _parents() -> dict[int, int]:
    """Maps each process that is not a zombie to its parent."""
    fields = {pid: stat.rpartition(b")")[2].split() for pid, stat in _proc_files("stat")}
    return {pid: int(rest[1]) for pid, rest in fields.items() if rest and rest[0] != b"Z"}


def descendants(ancestor: int) -> set[int]:
    parents, found = _parents(), {ancestor}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {ancestor}


def stored_with(text: str, since: float) -> list[str]:
    """Returns the files of layers in SANDROOM_HOME that contain the text, written `since`."""
    found, depot = [], Path(Settings.from_environment().home, "depot")
    paths = list(depot.glob("blobs/*"))
    for layer in depot.glob("captures/*"):
        with suppress(OSError):
            if layer.stat().st_mtime > since - 2:
                # A room made these, so they can be links or pipes.
                paths += [p for p in layer.rglob("*") if not p.is_symlink() and p.is_file()]
    for path in paths:
        with suppress(OSError, ValueError), path.open("rb") as file:
            if path.stat().st_mtime > since - 2:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    if data.find(text.encode()) >= 0:
                        found.append(path.name)
    return found


def alive(pids: set[int]) -> set[int]:
    return pids & _parents().keys()
