"""Reads and removes trees whose files belong to a room's ids."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sandroom.linux.ids import choose_ids, open_user_namespace


def run_as_owner(
    program: str, arguments: Sequence[str], launcher: Callable[[], Path], cwd: Path | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Runs a program to its end. For an ordinary user, it is root of the rooms' user namespace."""
    command = [shutil.which(program, path=os.defpath) or program, *arguments]
    if not os.geteuid():
        return subprocess.run(command, capture_output=True, cwd=cwd)
    namespace = open_user_namespace(launcher(), choose_ids())
    try:
        steps = [str(launcher()), "enter-users", str(namespace), "become-root", "exec", *command]
        return subprocess.run(steps, pass_fds=[namespace], capture_output=True, cwd=cwd)
    finally:
        os.close(namespace)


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
    done = run_as_owner("rm", ["-rf", "--", str(path)], launcher)
    if path.exists():
        first_error = done.stderr.partition(b"\n")[0][:500].decode(errors="replace")
        raise OSError(ascii(first_error))  # it can quote a name that a room chose
