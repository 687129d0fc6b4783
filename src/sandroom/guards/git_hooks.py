"""Lists the files that decide what the host's git will run, and pins a git folder's `commondir`."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.guards.git_folders import Repository
from sandroom.linux import locks

# Settings whose value is a command line, which may name a script of the project.
_COMMANDS = re.compile(
    r"(core\.(fsmonitor|pager|editor|sshcommand|askpass)|sequence\.editor|diff\.external)"
    r"|(alias|pager)\..*|.*\.(clean|smudge|process|textconv|command|cmd|driver|helper|program)"
)
# A git folder that names itself as its common folder works as one that names none.
OWN_COMMON_FOLDER = "./\n"

Settings = list[tuple[str, str]]


def hook_folders(repository: Repository, settings: Settings) -> list[Path]:
    named = (os.path.expanduser(value) for key, value in settings if key == "core.hookspath")
    others = (Path(os.path.normpath(repository.work_tree / path)) for path in named)
    return [repository.common / "hooks", *others]


def paths_that_git_runs(repository: Repository, settings: Settings) -> Iterator[Path]:
    """Config and its includes, hooks, and the scripts that the config names. Some may not exist."""
    for name in ("config", "config.worktree", "commondir"):
        yield repository.folder / name
    for folder in hook_folders(repository, settings):
        # Husky's hooks, in .husky/_, run the scripts beside that folder.
        yield folder.parent if folder.name == "_" else folder
        yield from (hook for hook in folder.glob("*") if hook.is_symlink())
    for key, value in settings:
        if key.startswith("include") and key.endswith(".path"):
            yield repository.common / os.path.expanduser(value)
        elif _COMMANDS.fullmatch(key):
            scripts = (repository.work_tree / word for word in re.split(r"[\s!'\";|&]+", value))
            yield from filter(os.path.isfile, scripts)


def pin_common_folder(folder: Path, held: ExitStack) -> None:
    """Puts a harmless `commondir` file in a git folder until `held` closes.

    The file can then be mounted read-only. One that the room made would at once send the host's git
    to other hooks and config.
    """
    path = folder / "commondir"
    if folder.stat().st_uid != os.geteuid() and not os.access(folder, os.W_OK):
        return  # the room cannot write there either
    with suppress(FileExistsError), path.open("x") as file:
        file.write(OWN_COMMON_FOLDER)
    if path.is_file():
        held.callback(unpin_common_folder, folder)
        import fcntl  # here, since `--out` uses this module on Windows too

        fcntl.flock(lock := held.enter_context(path.open("rb")), fcntl.LOCK_SH)
        # Closing would leave the lock with a child that another thread is just starting.
        held.callback(fcntl.flock, lock, fcntl.LOCK_UN)


def unpin_common_folder(folder: Path) -> None:
    """Leaves the file if it is git's own, or if another guard still holds its lock."""
    path = folder / "commondir"
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            if file.read(4) == OWN_COMMON_FOLDER.encode():
                locks.lock(file.fileno(), wait=False)
                path.unlink()
