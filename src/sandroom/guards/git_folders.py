"""Finds a work tree's git folders and tracked files, without running git inside the project."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_MAX_POINTER = 8192


class Repository(NamedTuple):
    work_tree: Path
    folder: Path  # holds HEAD and the index
    common: Path  # holds the objects, hooks and config; it differs for a linked worktree


def _git(*arguments: str | Path, **variables: str) -> list[str] | None:
    """Runs git outside any project. Gives its NUL-separated output, or None if it failed."""
    env = {name: value for name, value in os.environ.items() if name != "GIT_DIR"} | variables
    try:
        done = subprocess.run(
            ["git", *arguments], cwd="/", env=env, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).split("\0")[:-1]


def git_settings(
    *scope: str | Path, includes: bool = True, **variables: str
) -> list[tuple[str, str]] | None:
    """Git's settings as (key, value), or None if they cannot be read. Git only parses the files."""
    follow = "--includes" if includes else "--no-includes"
    lines = _git("config", *scope, follow, "--null", "--list", **variables)
    if lines is None:
        return None
    return [(key, value) for key, _, value in (line.partition("\n") for line in lines)]


def user_settings(repository: Repository | None) -> list[tuple[str, str]]:
    """The user's global settings, with what an `includeIf` adds for this repository."""
    settings = git_settings("--global") or []
    if repository and any(key.startswith("includeif.") for key, _ in settings):
        return git_settings("--global", GIT_DIR=str(repository.folder)) or settings
    return settings


def repository_settings(repository: Repository) -> list[tuple[str, str]]:
    files = (repository.common / "config", repository.folder / "config.worktree")
    settings: list[tuple[str, str]] = []
    for file in filter(os.path.isfile, files):
        settings += git_settings("--file", file) or []
    return settings


def pointer_target(file: Path) -> Path | None:
    """Where a `.git`, `commondir` or `gitdir` file leads."""
    if not os.path.isfile(file):
        return Path(os.path.realpath(file)) if os.path.lexists(file) else None
    try:
        with file.open("rb") as opened:
            text = os.fsdecode(opened.read(_MAX_POINTER)).removeprefix("gitdir: ").rstrip("\r\n")
        return Path(os.path.realpath(file.parent / text))
    except (OSError, ValueError):
        return None


def repository_at(work_tree: Path) -> Repository | None:
    folder = pointer_target(work_tree / ".git")
    if not folder or not os.path.lexists(folder / "HEAD"):
        return None
    return Repository(work_tree, folder, pointer_target(folder / "commondir") or folder)


def enclosing_repository(folder: Path) -> Repository | None:
    """The nearest repository whose work tree holds this folder."""
    return next(filter(None, map(repository_at, (folder, *folder.parents))), None)


def belongs_to_work_tree(repository: Repository) -> bool:
    """Whether the git folders agree that they serve this work tree.

    A `.git` file in an unpacked archive could otherwise name any repository of the user's.
    """
    work_tree, folder, common = repository
    if folder != common:
        is_linked = folder.parent == common / "worktrees"
        return is_linked and pointer_target(folder / "gitdir") == work_tree / ".git"
    if folder.is_relative_to(work_tree):
        return True
    settings = dict(repository_settings(repository))
    if "core.worktree" in settings:
        return Path(os.path.realpath(folder / settings["core.worktree"])) == work_tree
    return folder.name != ".git" and settings.get("core.bare") == "false"


@functools.cache
def tracked_files(repository: Repository) -> frozenset[str]:
    """The paths in the index. Git reads it in an empty repository, where no setting applies."""
    hashing = dict(repository_settings(repository)).get("extensions.objectformat")
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "refs").mkdir()
        Path(empty, "HEAD").write_text("ref: refs/heads/none\n")
        if hashing == "sha256":
            config = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
            Path(empty, "config").write_text(config)
        for path in (repository.common / "objects", *repository.folder.glob("*index*")):
            if path.is_dir() or path.is_file():
                Path(empty, path.name).symlink_to(path)
        listed = _git("-c", "core.fsmonitor=", "--git-dir", empty, "ls-files", "-z")
    return frozenset(listed or ())


def is_tracked(path: Path) -> bool:
    found = enclosing_repository(path.parent)
    return bool(found and str(path.relative_to(found.work_tree)) in tracked_files(found))
