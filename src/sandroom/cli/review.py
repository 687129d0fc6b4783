"""Shows what a wrapped command changed, and asks before applying it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from sandroom.cli import FAILED, tell
from sandroom.cli.options import open_room
from sandroom.model.errors import SandroomError
from sandroom.model.settings import Settings, printable
from sandroom.sdk.policy import Policy
from sandroom.sdk.room import Room

_BINARY = re.compile(r"^GIT binary patch\n(?:.+\n)+\n", re.MULTILINE)
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def _agreed(count: int) -> bool | None:
    """Asks on the terminal, since stdin was the command's. None if there is no terminal."""
    import termios

    try:
        with open("/dev/tty", "rb+", buffering=0) as terminal:
            # The command could have made the terminal type an answer of its own.
            termios.tcflush(terminal, termios.TCIFLUSH)
            terminal.write(b"Apply the changes to %d file%s? [y/N] " % (count, b"s" * (count != 1)))
            return terminal.readline().strip().lower() in (b"y", b"yes")
    except (OSError, termios.error):
        return None


def _keep(room: Room, diff: str) -> None:
    patch = Settings.from_environment().folder("reviews") / f"{room.id}.patch"
    patch.write_bytes(diff.encode())
    tell(f"nothing was applied; the changes are in {patch}, for `git apply`")


def _review(room: Room, target: str, exit_code: int) -> int:
    changes = room.changes(target)
    for path in changes.skipped:
        tell(f"left out: {path}, a symlink that leads out of the project")
    if not changes.files:
        tell("no file was changed")
        return exit_code
    for line in printable(_BINARY.sub("(binary content)\n", changes.diff)).split("\n")[:-1]:
        click.secho(line, fg=_COLOURS.get(line[:1]), err=True)
    answer = _agreed(len(changes.files))
    if answer is None:
        _keep(room, changes.diff)
    elif not answer:
        tell("the changes were dropped")
    else:
        try:
            changes.apply()
        except SandroomError as error:
            tell(error.message)
            _keep(room, changes.diff)
            return FAILED
    return exit_code


def run_reviewed(
    run: Callable[[Room], int],
    policy: Policy,
    command: Sequence[str],
    *,
    folders: Sequence[Path],
    protected: Sequence[Path],
) -> int:
    """Opens the room, calls `run` in it, and reviews what changed. Gives wrap's exit code.

    `folders` are the project, then any git folders outside it. The policy must mount each one
    copy-on-write at its own path. The caller's guard must stay armed until this returns.
    `protected` are the paths that the user named, for the guard of a review that is applied later.
    """
    with open_room(policy) as room:
        exit_code = run(room)
        for folder in folders:
            exit_code = _review(room, str(folder), exit_code)
        return exit_code
