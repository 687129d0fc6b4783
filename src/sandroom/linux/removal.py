"""Removes a tree whose files belong to a room's ids."""

import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandroom.linux.ids import choose_ids, open_user_namespace


def remove_tree(path: Path, launcher: Callable[[], Path]) -> None:
    """Blocks. An ordinary user has to be root of the rooms' namespace for it."""
    with suppress(OSError, RecursionError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not path.exists():
        return
    command = [shutil.which("rm", path=os.defpath) or "rm", "-rf", "--", str(path)]
    if not os.geteuid():
        subprocess.run(command, capture_output=True)
        return
    namespace = open_user_namespace(launcher(), choose_ids())
    try:
        steps = [str(launcher()), "enter-users", str(namespace), "become-root", "exec"]
        subprocess.run([*steps, *command], pass_fds=[namespace], capture_output=True)
    finally:
        os.close(namespace)
