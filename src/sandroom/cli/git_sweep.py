"""After a wrapped command: sets aside whatever is new that would make the host's git run code."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from sandroom.cli import tell

# What `git init`, `git clone` and `git config user.name` write. None of it runs a program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)"
    r"|user\.(name|email)|extensions\.(objectformat|refstorage)|branch\..*\.(remote|merge)"
    r"|(remote|submodule)\..*\.(url|fetch|active)"
)
_REBASE_PLAN = "rebase-merge/git-rebase-todo"
_MAX_PLAN = 1 << 20


class Baseline(Struct):
    """The project before the command."""

    project: str
    repositories: dict[str, list[str]] = {}  # with the commands that an unfinished rebase will run
    absent: list[str] = []  # protected paths that must not appear
    links: dict[str, str] = {}  # protected symlinks, which cannot be mounted over


def git_settings(*scope: str | Path) -> list[tuple[str, str]] | None:
    """Only parses the files: git is never run inside the project. None if they cannot be read."""
    command = ["git", "config", *scope, "--includes", "--null", "--list"]
    try:
        done = subprocess.run(command, cwd="/", capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return [(key, value) for key, _, value in entries]


def rebase_commands(folder: Path) -> list[str]:
    if not os.path.isfile(folder / _REBASE_PLAN):
        return []
    with open(folder / _REBASE_PLAN, "rb") as file:
        plan = os.fsdecode(file.read(_MAX_PLAN))
    return re.findall(r"^[ \t]*(?:x|exec)\s.*", plan, re.MULTILINE) + ["…"] * (
        len(plan) > _MAX_PLAN // 4
    )


def _open_up(folder: str | Path) -> None:
    """Git can enter a folder that cannot be listed, so a mode must not hide one from us."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        with suppress(OSError):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        _open_up(folder)
    return list(os.scandir(folder))


def find_repositories(project: Path, warn: Callable[[str], None]) -> tuple[list[Path], list[Path]]:
    """(folders that git would take for its own, .git files that point to one)."""
    repositories, pointers, pending = [], [], [str(project)]
    while pending:
        try:
            entries = _entries(folder := pending.pop())
        except OSError as error:
            warn(f"warning: {folder[:200]} was not searched for git hooks: {error.strerror}")
            continue
        names = {entry.name for entry in entries}
        if {"objects", "refs"} <= names or {"HEAD", "commondir"} <= names:
            repositories.append(Path(folder))
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            elif entry.name == ".git":
                pointers.append(Path(entry.path))
    return repositories, pointers


def _has_hooks(hooks: Path) -> bool:
    try:
        return hooks.is_symlink() or any(not name.endswith(".sample") for name in os.listdir(hooks))
    except OSError:
        return os.path.lexists(hooks)


def _runs_programs(config: Path, project: str) -> bool:
    if not os.path.lexists(config):
        return False
    settings = git_settings("--file", config) if os.path.isfile(config) else None
    return settings is None or not all(
        Path(os.path.realpath(config.parent / value)).is_relative_to(project)
        if key == "core.worktree"
        else _HARMLESS.fullmatch(key)
        for key, value in settings
    )


def _suspects(baseline: Baseline, warn: Callable[[str], None]) -> dict[Path, str]:
    repositories, _ = find_repositories(Path(baseline.project), warn)
    found = {Path(p): "a protected path was created" for p in baseline.absent if os.path.lexists(p)}
    for link, target in baseline.links.items():
        if os.path.lexists(link) and not (os.path.islink(link) and os.readlink(link) == target):
            found[Path(link)] = "a protected symlink was replaced"
    for folder in repositories:
        known = baseline.repositories.get(str(folder))
        try:
            changed = not set(rebase_commands(folder)) <= set(known or ())
        except OSError:
            changed = True
        if changed:
            found[folder / _REBASE_PLAN] = "an unfinished rebase has new commands"
        if known is None:
            if _has_hooks(folder / "hooks"):
                found[folder / "hooks"] = "a new repository has hooks"
            for config in (folder / "config", folder / "config.worktree"):
                if _runs_programs(config, baseline.project):
                    found[config] = "a new repository has settings that could run a program"
    return found


def sweep(baseline: Baseline) -> None:
    """Nothing is deleted. It reports only at the end, since stderr may be gone."""
    report: list[str] = []
    for path, why in _suspects(baseline, report.append).items():
        aside = f"{path}.untrusted-{os.urandom(3).hex()}"
        try:
            # A folder on the way may have become a link, and we would move something elsewhere.
            if Path(os.path.realpath(path.parent)).is_relative_to(baseline.project):
                _open_up(path.parent)
                os.rename(path, aside)
                report.append(f"{why}: moved {path} to {os.path.basename(aside)}")
            else:
                report.append(f"warning: {why}: {path} now leads out of the project")
        except OSError as error:
            report.append(f"warning: {why}, and {path} cannot be moved: {error.strerror}")
    for link, target in baseline.links.items():
        if os.path.realpath(os.path.dirname(link)) == os.path.dirname(link):
            with suppress(OSError):
                os.symlink(target, link)
    for line in report:
        tell(line)
