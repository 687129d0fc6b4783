"""Asks the room's own git about the project, before the command and after it.

The command can mislead that git. So its answers only decide what is summed up instead of shown in
full, and never hide a file that was tracked beforehand.
"""

import os
from contextlib import suppress

from sandroom.api.errors import SandroomError
from sandroom.cli.reviews.store import Folder
from sandroom.rooms.features.changes.entries import parents
from sandroom.sdk.handles.room import Room

_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
}
_IGNORED = ("--others", "--ignored", "--exclude-standard", "--directory")


class RoomGit:
    """Make it before the command runs. With no repository or no git, every answer is empty."""

    def __init__(self, room: Room, project: str) -> None:
        self._room = room
        self._project = project
        self._refs = self._read_refs()
        self._ignored = self._files(*_IGNORED)
        self.tracked = self._files()

    def _git(self, *arguments: str, stdin: str = "") -> str:
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        with suppress(SandroomError):
            done = self._room.exec(
                command, cwd=self._project, env=_ENVIRONMENT, stdin=stdin, timeout=120
            )
            if done.ok and not done.truncated:
                return os.fsdecode(done.stdout_bytes)
        return ""

    def _files(self, *which: str) -> set[str]:
        return {path.rstrip("/") for path in self._git("ls-files", "-z", *which).split("\0")[:-1]}

    def _read_refs(self) -> dict[str, str]:
        lines = (line.partition(" ") for line in self._git("show-ref", "--head").split("\n")[:-1])
        refs = {name: commit for commit, _, name in lines}
        if branch := self._git("symbolic-ref", "HEAD").strip():
            refs["HEAD"] = branch
        return refs

    def ignored(self, folder: Folder) -> list[str]:
        """The outermost ignored paths that hold changes, and hold none that must be shown."""
        now, found = self._files(*_IGNORED), set()
        shown = set[str]()  # a folder that holds a change to show cannot be summed up
        for change in folder.changes:
            path_and_parents = [change.path, *parents(change.path)]
            known = now if change.after else self._ignored
            if not (outermost := [path for path in path_and_parents if path in known][-1:]):
                shown.update(() if change.is_folder else path_and_parents)
            elif change.path in self.tracked:
                shown.update(path_and_parents)
            else:
                found.update(outermost)
        return sorted(found - shown)

    def history(self) -> tuple[list[str], list[str]]:
        """Gives a line for each ref that moved, and the log of the commits that are new."""
        before, after = self._refs, self._read_refs()

        def short(value: str | None) -> str:
            return "nothing" if not value else value if "/" in value else value[:10]

        moved = [
            f"{name}: {short(before.get(name))} -> {short(after.get(name))}"
            for name in sorted(before.keys() | after.keys())
            if before.get(name) != after.get(name)
        ]
        if not moved:
            return [], []
        known = "".join(f"^{value}\n" for value in before.values() if "/" not in value)
        options = "--all", "--name-status", "--no-renames", "--format=commit %h %s (%an)"
        log = self._git("log", "--ignore-missing", "--stdin", *options, stdin=known)
        return moved, [line for line in log.split("\n") if line]
