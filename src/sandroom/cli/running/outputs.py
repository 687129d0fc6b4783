"""Saves what a one-shot command wrote, without replacing or installing anything unasked."""

import filecmp
import os
import posixpath
import shutil
import stat
import tempfile
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from sandroom.api.results import FileInfo
from sandroom.cli.console import plural, some_of, tell
from sandroom.cli.guards.path_rules import rules_for
from sandroom.guards.git_folders import repository_at, repository_settings, user_settings
from sandroom.guards.git_hooks import paths_that_git_runs
from sandroom.guards.messages import flag_for, shown_path
from sandroom.guards.rules import GIT_FOLDER_MARKS, GIT_PARTS, aside_name, normalize_path
from sandroom.linux.tree import Tree, host_can_hold
from sandroom.sdk.handles.room import Room
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.policy import Policy


class _Hold(NamedTuple):
    """Why an output is not saved under its own name."""

    part: str  # the output, or the folder above it, that gets another name
    is_protected: bool


def _version(info: os.stat_result) -> tuple[int, ...]:
    """Changes whenever the file is edited or replaced."""
    return info.st_dev, info.st_ino, info.st_mtime_ns, info.st_size


def _prefixes(name: str) -> list[str]:
    return list(accumulate(name.split("/"), "{}/{}".format))


def _folded(path: str | Path) -> str:
    """Gives one form for all the spellings that the disks of macOS and Windows take for a path."""
    text = path if isinstance(path, str) else path.as_posix()
    return normalize_path(unicodedata.normalize("NFD", text))


@cache
def _run_by_git(work_tree: Path) -> frozenset[str]:
    """The folded real paths that git would run or read settings from, if this is a work tree."""
    if not (repository := repository_at(work_tree)):
        return frozenset()
    settings = [*user_settings(repository), *repository_settings(repository)]
    paths = paths_that_git_runs(repository, settings)
    return frozenset(_folded(Path(os.path.realpath(path))) for path in paths)


class OutputFolder:
    """The folder of `--out`. Make it before the command runs, so that it records the inputs."""

    def __init__(self, folder: str, inputs: Sequence[str], policy: Policy, overwrite: bool) -> None:
        with host_errors():
            Path(folder).mkdir(parents=True, exist_ok=True)
        self._given, self._root, self._overwrite = folder, Path(folder).resolve(), overwrite
        self._tree, self._rules = Tree(self._root), rules_for(policy, self._root)
        self._policy_file = policy.file and _folded(policy.file.resolve())
        self._inputs: dict[str, tuple[int, ...]] = {}
        for given in map(os.path.abspath, inputs):
            inside = (os.path.join(top, name) for top, _, names in os.walk(given) for name in names)
            for path in filter(os.path.isfile, (given, *inside)):
                name = Path(path).relative_to(os.path.dirname(given)).as_posix()
                self._inputs[name] = _version(os.stat(path))

    def _is_git_folder(self, folder: str, folded: str, written: set[str]) -> bool:
        def exists(name: str) -> bool:
            is_written = posixpath.join(folded, _folded(name)) in written
            return is_written or os.path.lexists(os.path.join(self._root, folder, name))

        return any(all(map(exists, marks)) for marks in GIT_FOLDER_MARKS)

    def _protected_part(self, name: str, written: set[str]) -> str | None:
        if part := self._rules.protected_part(name):
            return part
        if self._rules.protected.is_removed(name):
            return None
        path = self._root / name
        guarded = {self._policy_file}.union(*map(_run_by_git, path.parents))
        root, spelled = _folded(self._root), ["", *_prefixes(name)]
        folded = ["", *_prefixes(_folded(name))]
        for depth in range(1, len(spelled)):
            if posixpath.join(root, folded[depth]) in guarded:
                return spelled[depth]
            for part in (part for part in GIT_PARTS if f"/{folded[depth]}".endswith(f"/{part}")):
                at = depth - len(part.split("/"))
                is_sample = name.endswith(".sample")
                if not is_sample and self._is_git_folder(spelled[at], folded[at], written):
                    return spelled[depth]
        return None

    def _part_in_the_way(self, name: str) -> str | None:
        """The existing file or folder that saving this output would wrongly replace, if any."""
        for prefix in _prefixes(name):
            if not (found := self._tree.stat(prefix)):
                return None
            if prefix != name and not stat.S_ISDIR(found.st_mode):
                return prefix
        assert found
        may_replace = self._overwrite or self._inputs.get(name) == _version(found)
        return None if may_replace and not stat.S_ISDIR(found.st_mode) else name

    def _holds(self, names: set[str]) -> dict[str, _Hold]:
        holds, written = {}, {prefix for name in names for prefix in _prefixes(_folded(name))}
        # The download refuses the others. Even a look at \\host\share would send a login there.
        for name in filter(host_can_hold, names):
            protected, obstacle = self._protected_part(name, written), self._part_in_the_way(name)
            if protected:
                holds[name] = _Hold(min(protected, obstacle or protected, key=len), True)
            elif obstacle:
                holds[name] = _Hold(obstacle, False)
        return holds

    def _keep_aside(self, room: Room, holds: dict[str, _Hold], user: str | None) -> None:
        asides: dict[_Hold, str] = {}
        with tempfile.TemporaryDirectory(prefix=".sandroom-", dir=self._root) as staging:
            try:
                room.download(".", staging, only=lambda info: info.name in holds, user=user)
            finally:  # what did arrive is kept
                for name, hold in holds.items():
                    new, old = Path(staging, name), self._root / name
                    if not new.exists() or (old.is_file() and filecmp.cmp(new, old, shallow=False)):
                        continue
                    folder, base = posixpath.split(hold.part)
                    label = "untrusted" if hold.is_protected else "new"
                    aside = asides.setdefault(hold, posixpath.join(folder, aside_name(base, label)))
                    target = aside + name.removeprefix(hold.part)
                    with new.open("rb") as source, self._tree.replace(target, 0o644) as file:
                        shutil.copyfileobj(source, file)
                for hold, aside in sorted(asides.items()):
                    self._tell_held(hold, aside)

    def _tell_held(self, hold: _Hold, aside: str) -> None:
        path = self._root / hold.part
        saved = f"so the command's is saved as {shown_path(self._root / aside)}"
        if hold.is_protected:
            flags = flag_for("--unprotect", path)
            if os.path.lexists(path):
                flags += " --overwrite"
            tell(f"{shown_path(path)} is protected, {saved}; to allow it: {flags}")
        elif os.path.isfile(path) and not self._overwrite:
            tell(f"{shown_path(path)} exists, {saved}; to replace it: --overwrite")
        else:
            tell(f"{shown_path(path)} exists, {saved}")

    def save(self, room: Room, outputs: list[FileInfo], user: str | None) -> None:
        """Downloads the outputs. One that is protected, or in another's way, gets a new name."""
        names = {info.name for info in outputs if info.type == "file"}
        with host_errors():
            holds = self._holds(names)
            plain = names - holds.keys()
            try:
                saved = room.download(".", self._root, only=lambda i: i.name in plain, user=user)
                tell(f"saved {plural(len(saved), 'file')} in {self._given}")
            finally:
                if holds:
                    self._keep_aside(room, holds, user)
        if others := [info.name for info in outputs if info.type != "file"]:
            tell(f"left out {some_of(others)}, since only regular files are saved")
