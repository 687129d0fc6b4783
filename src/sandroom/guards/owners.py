"""Gives the files that a stack's services wrote to the user, and lends them to the next stack.

A service's users have ids from the rooms' range, whose files an ordinary account can neither read
nor delete. So each file is given back when the stack ends, with a note of whose it was.
"""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sandroom.guards.messages import Tell
from sandroom.linux.ids import RANGE_SIZE, USER_ID, choose_ids
from sandroom.linux.programs import guest_file
from sandroom.linux.removal import run_as_owner

_PROGRAM = str(Path(__file__).with_name("chown_tree.py"))


def _run(action: str, paths: Sequence[str], argument: object, tell: Tell) -> None:
    if not (ids := choose_ids()).is_only_for_rooms:
        return
    # For an ordinary account the program is in the rooms' user namespace, and sees their ids.
    first, tops = (0, 0), dict.fromkeys(paths, (USER_ID, USER_ID))
    if not os.geteuid():
        infos = {path: os.lstat(path) for path in paths if os.path.lexists(path)}
        first = ids.on_host(0)
        tops = {path: ids.host_owner(path, (i.st_uid, i.st_gid)) for path, i in infos.items()}
    request = json.dumps([action, argument, tops, first, RANGE_SIZE])
    launcher = partial(guest_file, "launcher")
    done = run_as_owner(sys.executable, ["-I", "-S", _PROGRAM, request], launcher, Path("/"))
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()[-300:]
        tell(f"warning: some files in {', '.join(paths)} keep their owners: {cause}")


def give_back(paths: Sequence[str], still_in_use: Sequence[str], tell: Tell) -> None:
    _run("give_back", paths, still_in_use, tell)


def restore(paths: Sequence[str], tell: Tell) -> None:
    """Undoes `give_back`, so that a database finds its files as it left them."""
    _run("restore", paths, None, tell)


def lend(folder: str, uid: int, tell: Tell) -> None:
    """Lets one of the rooms' users own a folder, unless another has it."""
    _run("lend", [folder], uid, tell)
