"""Finds the ignore files that hold in each folder, and what git tracks in spite of them."""

import os
import stat
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from sandroom.cli.undo.entries import Places, folders_above
from sandroom.cli.undo.ignores import IgnoreFile
from sandroom.guards.git_folders import (
    Repository,
    enclosing_repository,
    ignore_file,
    repository_at,
    repository_settings,
    tracked_files,
    user_settings,
)
from sandroom.linux.tree import Tree

_LARGEST = 256 << 10


class FolderRules(Struct, frozen=True, array_like=True):
    """What one folder adds to the rules of the folder above it. It is stored."""

    # The text of each ignore file, weakest first, after the path from its folder to this one.
    files: tuple[tuple[bytes, bytes], ...] = ()
    is_top: bool = False  # of a repository, where the rules from above end
    is_ignored: bool = False  # it is entered only for what is tracked in it


NO_RULES = FolderRules()


def _read(folder: Path, path: str) -> bytes:
    """The whole lines of a regular file, up to a limit. No symlink below `folder` is followed."""
    try:
        tree = Tree(folder)
        if not (info := tree.stat(path)) or not stat.S_ISREG(info.st_mode):
            return b""
        with tree.open(path) as file:
            text = file.read(_LARGEST) or b""
    except OSError:
        return b""
    return text if len(text) < _LARGEST else text.rpartition(b"\n")[0]


class _Tracked:
    """The paths that one work tree's index names, with their folders."""

    def __init__(self, reader: "RuleReader", prefix: str) -> None:
        self._reader, self._prefix = reader, prefix

    @cached_property
    def _index(self) -> tuple[str, frozenset[str], set[str]]:
        if not (repository := self._reader.repository(self._prefix)):
            return "", frozenset(), set()
        lead = (self._reader.places.project / self._prefix).relative_to(repository.work_tree)
        files = tracked_files(repository)
        return "".join(f"{name}/" for name in lead.parts), files, folders_above(files)

    def __contains__(self, path: str) -> bool:
        lead, files, folders = self._index
        name = lead + path[len(self._prefix) :]
        return name in files or name in folders


class Ignores:
    """All the rules that hold in the folder `prefix`, which is "" or ends in a slash."""

    def __init__(
        self, reader: "RuleReader", prefix: str, rules: FolderRules, above: "Ignores | None"
    ) -> None:
        self._is_ignored = rules.is_ignored
        self._files: list[tuple[int, str, IgnoreFile]] = [
            (len(prefix), os.fsdecode(lead), IgnoreFile(text))
            for lead, text in reversed(rules.files)
        ]
        self.tracked: _Tracked
        if above and not rules.is_top:
            self._files += above._files
            self.tracked = above.tracked
        else:
            self.tracked = _Tracked(reader, prefix)

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether an entry of this folder is ignored, if it is not tracked."""
        if self._is_ignored:
            return True
        for start, lead, file in self._files:
            if (decision := file.decide(lead + path[start:], is_folder)) is not None:
                return decision
        return False


class RuleReader:
    """Reads the rules that hold now."""

    def __init__(self, places: Places) -> None:
        self.places = places

    def repository(self, prefix: str) -> Repository | None:
        """The repository of a work tree's top folder, if the wrap has its git folders too."""
        folder = self.places.project / prefix
        found = repository_at(folder) if prefix else enclosing_repository(folder)
        is_ours = found and self.places.name_of(found.folder) and self.places.name_of(found.common)
        return found if is_ours else None

    @cached_property
    def _users_file(self) -> bytes:
        repository = self.repository("")
        own = repository_settings(repository) if repository else []
        path = self.places.project / ignore_file([*user_settings(repository), *own])
        if name := self.places.name_of(Path(os.path.normpath(path))):
            return _read(*self.places.split(name))
        return _read(Path("/"), os.path.realpath(path)[1:])

    def _from_outside(self, prefix: str) -> list[tuple[bytes, bytes]]:
        """The ignore files that hold in a top folder, apart from its own."""
        if not (repository := self.repository(prefix)):
            return [(b"", self._users_file)]
        top = repository.work_tree
        names = (self.places.project / prefix).relative_to(top).parts
        # Each file comes with the number of names between the top and its folder.
        files = [(0, self._users_file), (0, _read(repository.common, "info/exclude"))]
        for depth in range(len(names)):
            files.append((depth, _read(top, "/".join((*names[:depth], ".gitignore")))))
            paths = ((text, "/".join(names[at : depth + 1])) for at, text in reversed(files))
            decisions = (IgnoreFile(text).decide(path, True) for text, path in paths)
            if next((decision for decision in decisions if decision is not None), False):
                return [(b"", self._users_file)]  # or all of the project would be ignored
        return [(os.fsencode("".join(f"{n}/" for n in names[at:])), text) for at, text in files]

    def own_file(self, prefix: str) -> bytes:
        return _read(self.places.project, f"{prefix}.gitignore")

    def rules_of(self, prefix: str, names: list[str], is_ignored: bool) -> FolderRules:
        is_top = not prefix or ".git" in names
        if not (is_top or is_ignored or ".gitignore" in names):
            return NO_RULES
        files = [*(self._from_outside(prefix) if is_top else ()), (b"", self.own_file(prefix))]
        return FolderRules(
            tuple(file for file in files if file[1]), is_top, is_ignored and not is_top
        )

    def rules_of_new(self, prefix: str, names: list[str], is_ignored: bool) -> FolderRules:
        """The rules of a folder that a wrap made, as they will be once that is undone.

        Its own file counts only if that ignores itself, as in `.venv` and `.pytest_cache`.
        """
        text = self.own_file(prefix) if ".gitignore" in names else b""
        stays = text and IgnoreFile(text).decide(".gitignore", False)
        return FolderRules(((b"", text),) if stays else (), is_ignored=is_ignored)
