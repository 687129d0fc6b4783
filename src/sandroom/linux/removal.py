"""Reads and removes trees whose files belong to a room's ids."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandroom.linux.host import core_utility
from sandroom.linux.ids import choose_ids, open_user_namespace


@contextmanager
def _as_owner(
    program: str, launcher: Callable[[], Path], namespace: int | None = None
) -> Iterator[tuple[list[str], list[int]]]:
    """Yields the start of a command line, and the descriptors that it needs."""
    command = [core_utility(program)]
    if not os.geteuid():
        yield command, []
        return
    with ExitStack() as opened:
        if namespace is None:
            namespace = open_user_namespace(launcher(), choose_ids())
            opened.callback(os.close, namespace)
        steps = [str(launcher()), "enter-users", str(namespace), "become-root", "exec"]
        yield [*steps, *command], [namespace]


def run_as_owner(
    program: str, arguments: Sequence[str], launcher: Callable[[], Path], cwd: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Runs a program to its end. For an ordinary user, it is root of the rooms' user namespace."""
    with _as_owner(program, launcher) as (command, fds):
        return subprocess.run([*command, *arguments], pass_fds=fds, capture_output=True, cwd=cwd)


def start_removal(
    folders: Sequence[Path],
    held: Sequence[int],
    launcher: Callable[[], Path],
    namespace: int | None = None,
) -> subprocess.Popen[bytes]:
    """Starts a process that removes the folders, and that goes on if this one exits.

    It inherits `held`, so it has the folders' locks, and it is the one to wait for their unmounts.
    """
    with _as_owner("rm", launcher, namespace) as (command, fds):
        return subprocess.Popen(
            [*command, "-rf", "--", *map(str, folders)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[*held, *fds],
            start_new_session=True,
        )


def tree_size(path: Path, launcher: Callable[[], Path]) -> int:
    """Returns the bytes that a tree takes on its disk, whoever in a room owns it."""
    done = run_as_owner("du", ["-skx", "--", str(path)], launcher)
    if not done.stdout and path.exists():
        raise OSError(f"{path} could not be measured")
    return int(done.stdout.partition(b"\t")[0] or 0) * 1024


def remove_tree(path: Path, launcher: Callable[[], Path]) -> None:
    """Removes a file or folder, whoever in a room owns it. Raises OSError if anything is left."""
    with suppress(OSError, RecursionError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    if not path.exists():
        return
    if sys.platform != "linux":  # where no file is a room's
        raise OSError(f"{path} could not be removed")
    done = run_as_owner("rm", ["-rf", "--", str(path)], launcher)
    if path.exists():
        first_error = done.stderr.partition(b"\n")[0][:500].decode(errors="replace")
        raise OSError(ascii(first_error))  # it can quote a name that a room chose
