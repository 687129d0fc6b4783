"""Hides host paths in a room, by mounting blank files and folders over them.

Git in the room must not take a blank for a change, or `git commit -a` would record it. So a blank
has its tracked file's size, a filter gives git the content that the index has, and an untracked one
is ignored.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from sandroom.api.specs import Mount
from sandroom.guards.git_folders import (
    enclosing_repository,
    ignore_file,
    tracked_files,
    user_settings,
)

_IN_ROOM = "/run/sandroom-git"
_CONFIG = f"""[include]
path = /etc/gitconfig
[core]
excludesFile = {_IN_ROOM}/ignore
attributesFile = {_IN_ROOM}/attributes
[filter "sandroom-hidden"]
clean = "if test -w %f; then cat; else git cat-file blob :0:%f; fi"
smudge = cat
required = true
"""
_MAX_BLANK_LINES = 1 << 20


def _pattern(path: str) -> str:
    """A pattern for both gitignore and gitattributes. They quote white space differently."""
    escaped = re.sub(r"[\\*?\[]", r"\\\g<0>", path)
    return "/" + re.sub(r"\s", "?", escaped, flags=re.ASCII)


def _write_blank(blank: Path, original: Path) -> None:
    """Makes a stand-in with the original's type, size and executable bit, and no content."""
    blank.parent.mkdir(parents=True, exist_ok=True)
    if original.is_symlink():
        blank.symlink_to(original.readlink())
    elif original.is_dir():  # a submodule, which git takes for one that is not checked out
        blank.mkdir()
    elif original.is_file():
        info = original.stat()
        blank.write_bytes(b"\n" * min(info.st_size, _MAX_BLANK_LINES))
        os.truncate(blank, info.st_size)
        blank.chmod(0o755 if info.st_mode & 0o100 else 0o644)


def _users_ignore_file(project: Path) -> bytes:
    path = ignore_file(user_settings(enclosing_repository(project)))
    return path.read_bytes() if path.is_absolute() and os.path.isfile(path) else b""


class Masks:
    """Collects the mounts that hide paths. Their blank sources are made in `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._patterns: list[str] = []
        self.mounts: list[Mount] = []
        self._folders: dict[Path, Path] = {}  # from a blank folder's target to its source

    def cover(self, path: Path, target: str | None = None) -> None:
        """Mounts a blank over the path, which the room has at `target`. Git is not told."""
        blank = self._scratch / str(len(self.mounts))
        if path.is_dir():
            blank.mkdir()
            self._folders[Path(target or path)] = blank
        else:
            blank.touch()
        self.mounts.append(Mount(blank, target or str(path)))

    def hide(self, path: Path, target: str | None = None) -> None:
        """Covers the path in such a way that git in the room sees no change."""
        self.cover(path, target)
        if repository := enclosing_repository(path.parent):
            name, tracked = str(path.relative_to(repository.work_tree)), tracked_files(repository)
            self.ignore([name])
            blank = Path(self.mounts[-1].source)
            if path.is_dir():
                for file in (file for file in tracked if file.startswith(f"{name}/")):
                    _write_blank(blank / file[len(name) + 1 :], repository.work_tree / file)
            elif name in tracked:
                _write_blank(blank, path)

    def make_mount_point(self, mount: Mount) -> None:
        """Makes the mount point if it is inside a blank folder, which the room has read-only."""
        target = Path(mount.target)
        if above := next((folder for folder in target.parents if folder in self._folders), None):
            point = self._folders[above] / target.relative_to(above)
            point.parent.mkdir(parents=True, exist_ok=True)
            if os.path.isdir(mount.source):
                point.mkdir(exist_ok=True)
            else:
                point.touch()

    def ignore(self, names: Iterable[str]) -> None:
        self._patterns += map(_pattern, names)

    def configure_git(self, project: Path) -> tuple[Mount, dict[str, str]]:
        """The mount and the variables that give git in the room its settings."""
        folder = self._scratch / "git"
        folder.mkdir()
        ignored = "".join(f"\n{pattern}" for pattern in self._patterns)
        filtered = "".join(
            f"{pattern}{below} filter=sandroom-hidden\n"
            for pattern in self._patterns
            for below in ("", "/**")
        )
        (folder / "config").write_text(_CONFIG)
        (folder / "ignore").write_bytes(_users_ignore_file(project) + os.fsencode(ignored))
        (folder / "attributes").write_bytes(os.fsencode(filtered))
        return Mount(folder, _IN_ROOM), {"GIT_CONFIG_SYSTEM": f"{_IN_ROOM}/config"}
