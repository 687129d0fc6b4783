"""Walks a folder once, and lists its repositories and the paths that the rules match."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from sandroom.guards.rules import (
    GIT_FOLDER_MARKS,
    GIT_PARTS,
    NameSieve,
    PathSet,
    Rules,
    leads_to_auto_run,
    normalize_name,
)


@dataclass
class Scan:
    """What one walk of a folder found."""

    repositories: list[Path] = field(default_factory=list)  # what git would take for a git folder
    pointers: list[Path] = field(default_factory=list)  # `.git` files and symlinks
    protected: list[Path] = field(default_factory=list)  # only the outermost
    hidden: list[Path] = field(default_factory=list)  # only the outermost
    protected_links: list[Path] = field(default_factory=list)  # inside the protected folders
    parent_links: list[Path] = field(default_factory=list)  # such as `.github`, if it is a symlink
    virtual_environments: list[Path] = field(default_factory=list)


class _Coverage(Enum):
    """How much of a path is in a PathSet. With NONE, a deeper name can still match by itself."""

    NONE = auto()
    PART = auto()
    WHOLE = auto()


class _Folder(NamedTuple):
    path: str
    prefix: str  # relative to the root, ending in "/"
    protected: _Coverage
    hidden: _Coverage
    in_git: bool  # where a branch may have any name, so that the default patterns do not apply


def make_accessible(folder: str | Path) -> None:
    """Gives the owner full access, so that a room cannot use a folder's mode to hide files."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        with suppress(OSError):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        make_accessible(folder)
    return list(os.scandir(folder))


def _coverage(
    paths: PathSet, above: _Coverage, folder: _Folder, entry: os.DirEntry[str]
) -> _Coverage:
    if above is _Coverage.WHOLE or (above is _Coverage.NONE and not paths.may_end_with(entry.name)):
        return above
    path = folder.prefix + entry.name
    if not paths.part(path, defaults=not folder.in_git):
        return _Coverage.NONE
    is_split = entry.is_dir(follow_symlinks=False) and paths.has_exception_below(path)
    return _Coverage.PART if is_split else _Coverage.WHOLE


def _is_code_folder(entry: os.DirEntry[str]) -> bool:
    """Whether a folder only looks like an env file: a venv in `.env`, or a package `app.env`."""
    marks = (os.path.join(entry.path, name) for name in ("pyvenv.cfg", "conda-meta"))
    return os.path.isdir(entry.path) and (
        not entry.name.startswith(".") or any(map(os.path.exists, marks))
    )


def _visit(found: Scan, rules: Rules, folder: _Folder, entry: os.DirEntry[str]) -> _Folder | None:
    """Adds the entry to the lists that it belongs in. Gives it back if it is a folder."""
    name, path = entry.name, folder.prefix + entry.name
    protected = _coverage(rules.protected, folder.protected, folder, entry)
    hidden = _coverage(rules.hidden, folder.hidden, folder, entry)
    if hidden is not _Coverage.NONE and folder.hidden is not _Coverage.WHOLE:
        if _is_code_folder(entry) and not rules.hidden.part(path, defaults=False):
            hidden = _Coverage.NONE
        elif hidden is _Coverage.WHOLE:
            found.hidden.append(Path(entry.path))
    if protected is _Coverage.WHOLE and folder.protected is not _Coverage.WHOLE:
        found.protected.append(Path(entry.path))
    elif entry.is_symlink() and protected is _Coverage.WHOLE:
        found.protected_links.append(Path(entry.path))
    elif entry.is_symlink() and leads_to_auto_run(name):
        found.parent_links.append(Path(entry.path))
    if entry.is_dir(follow_symlinks=False):
        return _Folder(entry.path, f"{path}/", protected, hidden, folder.in_git or name == ".git")
    if normalize_name(name) == ".git":
        found.pointers.append(Path(entry.path))
    elif name == "pyvenv.cfg":
        found.virtual_environments.append(Path(folder.path))
    return None


def is_git_folder(path: str, names: set[str]) -> bool:
    """`git init` completes a partial `.git`, and keeps the hooks and settings that it finds."""
    is_begun = path.endswith("/.git") and not names.isdisjoint(GIT_PARTS)
    return is_begun or any(marks <= names for marks in GIT_FOLDER_MARKS)


def overlaps(path: str | Path, writable: Sequence[str]) -> bool:
    """Whether the path is in a writable one, or holds one. With none, all is writable."""
    own = f"{path}/"
    return not writable or any(own.startswith(f"{w}/") or w.startswith(own) for w in writable)


def scan(
    root: Path,
    rules: Rules,
    warn: Callable[[str], None],
    *,
    is_git: bool,
    writable: Sequence[str] = (),
) -> Scan:
    """Walks `root` without following symlinks. `is_git` says that it is itself a git folder.

    Beside the `writable` paths, it enters only git's and protected folders, which may lead there.
    """
    found, pending = Scan(), [_Folder(str(root), "", _Coverage.PART, _Coverage.PART, is_git)]
    sieve = NameSieve([*rules.protected.last_names, *rules.hidden.last_names, ".git", "pyvenv.cfg"])
    while pending:
        folder = pending.pop()
        try:
            entries = _entries(folder.path)
        except OSError as error:
            warn(f"warning: {folder.path[:200]} was not searched: {error.strerror}")
            continue
        names = {entry.name for entry in entries}
        if is_git_folder(folder.path, names):
            found.repositories.append(Path(folder.path))
        # Unless a folder is partly covered, a plain entry matters only by its name.
        is_sieved = _Coverage.PART not in (folder.protected, folder.hidden)
        picked = sieve.pick(names) if is_sieved else names
        for entry in entries:
            inner: _Folder | None
            if entry.name in picked or entry.is_symlink():
                inner = _visit(found, rules, folder, entry)
            elif entry.is_dir(follow_symlinks=False):
                inner = _Folder(entry.path, f"{folder.prefix}{entry.name}/", *folder[2:])
            else:
                continue
            if inner:
                may_lead_there = inner.in_git or inner.protected is _Coverage.WHOLE
                if may_lead_there or overlaps(inner.path, writable):
                    pending.append(inner)
    return found
