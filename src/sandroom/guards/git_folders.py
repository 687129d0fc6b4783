"""Finds a work tree's git folders and tracked files, without running git inside the project."""

import functools
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandroom.linux.tree import Tree

_MAX_POINTER = 8192
_INDEX_STATUS = re.compile(
    r"(?P<path>[^\0]+)\0 +ctime: (?P<ctime>\d+).*\n.*\n.*ino: (?P<inode>\d+)\n.*\n.*\n"
)


class Repository(NamedTuple):
    work_tree: Path
    folder: Path  # holds HEAD and the index
    common: Path  # holds the objects, hooks and config; it differs for a linked worktree


def _git(*arguments: str | Path, **variables: str) -> str | None:
    """Runs git outside any project. Gives its output, or None if it failed."""
    env = {name: value for name, value in os.environ.items() if name != "GIT_DIR"} | variables
    try:
        done = subprocess.run(
            ["git", *arguments], cwd="/", env=env, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


def git_settings(
    *scope: str | Path, includes: bool = True, **variables: str
) -> list[tuple[str, str]] | None:
    """Git's settings as (key, value), or None if they cannot be read. Git only parses the files."""
    follow = "--includes" if includes else "--no-includes"
    listed = _git("config", *scope, follow, "--null", "--list", **variables)
    if listed is None:
        return None
    lines = listed.split("\0")[:-1]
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


def ignore_file(settings: list[tuple[str, str]]) -> Path:
    """The ignore file that holds in every repository, by these settings."""
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    return Path(os.path.expanduser(dict(settings).get("core.excludesfile", default)))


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
    """Whether the git folders say that they serve this work tree.

    A `.git` file that a room or an archive wrote could otherwise name any folder of the user's.
    So only what is in the git folders counts.
    """
    work_tree, folder, common = repository
    if not all(map(os.path.exists, (common / "HEAD", common / "objects", common / "refs"))):
        return False
    if folder != common:
        is_linked = folder.parent == common / "worktrees"
        return is_linked and pointer_target(folder / "gitdir") == work_tree / ".git"
    if folder == work_tree / ".git":
        return True
    settings = dict(repository_settings(repository))
    if "core.worktree" in settings:
        return Path(os.path.realpath(folder / settings["core.worktree"])) == work_tree
    return folder.name != ".git" and _index_has_seen(repository)


def _index_has_seen(repository: Repository) -> bool:
    """Whether the index has the inode and ctime of one of the work tree's files.

    `--separate-git-dir` leaves no other trace of the work tree, and neither can be forged.
    """
    tree = Tree(repository.work_tree)
    for match in _INDEX_STATUS.finditer(_list_index(repository, "--debug")):
        with suppress(OSError):
            info = tree.stat(match["path"])
            seen = int(match["ctime"]), int(match["inode"])
            if info and (info.st_ctime_ns // 10**9, info.st_ino & 0xFFFFFFFF) == seen:
                return True
    return False


def _list_index(repository: Repository, *options: str) -> str:
    """Runs `git ls-files` on the index in an empty repository, where no setting applies."""
    hashing = dict(repository_settings(repository)).get("extensions.objectformat")
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "refs").mkdir()
        Path(empty, "HEAD").write_text("ref: refs/heads/none\n")
        if hashing == "sha256":
            config = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
            Path(empty, "config").write_text(config)
        Path(empty, "objects").symlink_to(repository.common / "objects")
        for path in repository.folder.glob("*index*"):
            if path.is_file() and not path.is_symlink():  # a room could aim one at another index
                Path(empty, path.name).symlink_to(path)
        return _git("-c", "core.fsmonitor=", "--git-dir", empty, "ls-files", "-z", *options) or ""


@functools.cache
def tracked_files(repository: Repository) -> frozenset[str]:
    """The paths in the index."""
    return frozenset(_list_index(repository).split("\0")[:-1])


def is_tracked(path: Path) -> bool:
    found = enclosing_repository(path.parent)
    return bool(found and str(path.relative_to(found.work_tree)) in tracked_files(found))
