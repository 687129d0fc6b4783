"""What the kernel says about the processes of one PID namespace, from its /proc."""

import os
from collections.abc import Iterator
from contextlib import suppress

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


def ids(folder: str) -> Iterator[str]:
    """Yields the ids of the processes in a /proc, or of the threads in a process's `task`."""
    return filter(str.isdecimal, os.listdir(folder))


def _stats(folder: str) -> Iterator[tuple[str, list[bytes]]]:
    """Yields each id, with the fields of its `stat` file from the state on."""
    for name in ids(folder):
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            open(f"{folder}/{name}/stat", "rb") as file,
        ):
            if fields := file.read().rpartition(b")")[2].split():
                yield name, fields


def states_by_process(proc: str) -> dict[str, set[bytes]]:
    """Returns the states of each process's threads, leaving out PID 1."""
    states = {}
    for pid in ids(proc):
        with suppress(FileNotFoundError, ProcessLookupError):
            if pid != "1":
                states[pid] = {fields[0] for _, fields in _stats(f"{proc}/{pid}/task")}
    return states


def thread_states(proc: str) -> set[bytes]:
    return set().union(*states_by_process(proc).values())


def is_copying_up(proc: str) -> bool:
    """Whether roomd is changing the room's files for a call: see guest/roomd/supervisor.c."""
    with (
        suppress(FileNotFoundError, ProcessLookupError),
        open(f"{proc}/1/task/3/comm", "rb") as file,
    ):
        return file.read() in (b"copying\n", b"moving\n")
    return False


def cpu_and_memory(proc: str) -> tuple[float, int]:
    """Returns the CPU seconds, with those of reaped children, and the resident bytes."""
    stats = dict(_stats(proc))
    ticks = sum(int(number) for fields in stats.values() for number in fields[11:15])
    sizes = {pid: int(fields[21]) * _PAGE for pid, fields in stats.items()}
    if len(sizes) > 2:  # PID 1 and one more have nothing in common, which saves the slower count
        sizes = {pid: _proportional_size(f"{proc}/{pid}", size) for pid, size in sizes.items()}
    return ticks / _TICKS, sum(sizes.values())


def _proportional_size(process: str, resident: int) -> int:
    """A page that several processes share, as after a fork, is divided among them."""
    with suppress(OSError), open(f"{process}/smaps_rollup", "rb") as file:
        if rest := file.read().partition(b"\nPss:")[2]:
            return int(rest.split(maxsplit=1)[0]) << 10
    return resident
