"""What the kernel says about the processes of one PID namespace, from its /proc."""

import os
from collections.abc import Iterator
from contextlib import suppress

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


def ids(folder: str) -> Iterator[str]:
    """Of the processes in a /proc, or of the threads in a process's `task`."""
    return filter(str.isdecimal, os.listdir(folder))


def _stats(folder: str) -> Iterator[tuple[str, list[bytes]]]:
    """(id, the fields of `stat` from the state on)."""
    for name in ids(folder):
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            open(f"{folder}/{name}/stat", "rb") as file,
        ):
            if fields := file.read().rpartition(b")")[2].split():
                yield name, fields


def states_by_process(proc: str) -> dict[str, set[bytes]]:
    """Of the threads of all but PID 1."""
    states = {}
    for pid in ids(proc):
        with suppress(FileNotFoundError, ProcessLookupError):
            if pid != "1":
                states[pid] = {fields[0] for _, fields in _stats(f"{proc}/{pid}/task")}
    return states


def thread_states(proc: str) -> set[bytes]:
    return set().union(*states_by_process(proc).values())


def cpu_and_memory(proc: str) -> tuple[float, int]:
    """Seconds, with those of children that were waited for, and resident bytes."""
    stats = [fields for _, fields in _stats(proc)]
    ticks = sum(int(number) for fields in stats for number in fields[11:15])
    return ticks / _TICKS, sum(int(fields[21]) for fields in stats) * _PAGE
