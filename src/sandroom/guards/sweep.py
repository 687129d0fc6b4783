"""After a room has closed: sets aside each protected path that is new. Nothing is deleted."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from sandroom.guards.git_folders import git_settings, pointer_target
from sandroom.guards.messages import Tell, flag_for, shown_path
from sandroom.guards.rules import Rules, aside_name, is_set_aside
from sandroom.guards.scan import Scan, is_git_folder, make_accessible, overlaps, scan

# What `git init`, `git clone` and `git config user.name` write. None of it runs a program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)"
    r"|user\.(name|email)|extensions\.(objectformat|refstorage)|branch\..*\.(remote|merge)"
    r"|(remote|submodule)\..*\.(url|fetch|active)"
)
_REBASE_PLAN = "rebase-merge/git-rebase-todo"
_MAX_PLAN = 1 << 20
# The kernel takes a mount away when its file is replaced in another mount namespace.
_REPLACED = "was replaced from outside while the command ran, which ended its"


class Identity(Struct, frozen=True):
    """Recognises a protected path again after a folder above it was renamed."""

    parent: int  # inode numbers
    inode: int
    changed: int  # ctime, for file systems whose inode numbers do not last

    @classmethod
    def of(cls, path: Path) -> "Identity":
        info = path.lstat()
        return cls(path.parent.stat().st_ino, info.st_ino, info.st_ctime_ns)


class Baseline(Struct):
    """A guarded folder before the command ran. It is stored; format 1 has the first four fields."""

    project: str
    repositories: dict[str, list[str]] = {}  # with the commands that an unfinished rebase will run
    absent: list[str] = []  # protected paths that must not appear
    links: dict[str, str] = {}  # protected symlinks, which cannot be mounted over
    protected: dict[str, Identity] | None = None
    hidden: dict[str, int] = {}  # with their inode numbers
    pointers: dict[str, str] = {}  # where each `.git` file led
    patterns: list[list[str]] = []  # the arguments of Rules
    roots: list[str] = []  # the project, then its git folders that lie outside it
    writable: list[str] = []  # for a stack: the paths that its services can write

    @property
    def is_git_folder(self) -> bool:
        return self.project in self.roots[1:]

    def holds(self, path: Path) -> bool:
        """Whether the path is in the project or in one of its git folders."""
        return any(map(path.is_relative_to, (self.project, *self.roots)))


def rebase_commands(folder: Path) -> list[str]:
    """The `exec` lines that an unfinished rebase in this git folder will run."""
    if not os.path.isfile(folder / _REBASE_PLAN):
        return []
    with open(folder / _REBASE_PLAN, "rb") as file:
        plan = os.fsdecode(file.read(_MAX_PLAN))
    commands = re.findall(r"^[ \t]*(?:x|exec)\s.*", plan, re.MULTILINE)
    if len(plan) > _MAX_PLAN // 4:  # the part that was not read may hold more
        commands.append("…")
    return commands


def _has_hooks(hooks: Path) -> bool:
    try:
        return hooks.is_symlink() or any(not name.endswith(".sample") for name in os.listdir(hooks))
    except OSError:
        return os.path.lexists(hooks)


def _runs_programs(config: Path, baseline: Baseline) -> bool:
    """Whether a new repository's config could make git run a program."""
    if not os.path.lexists(config):
        return False
    # The room wrote this file, so the paths that it names are not opened.
    settings = git_settings("--file", config, includes=False) if os.path.isfile(config) else None
    if settings is None:
        return True

    def is_harmless(key: str, value: str) -> bool:
        if key == "core.worktree":
            return baseline.holds(Path(os.path.realpath(config.parent / value)))
        return bool(_HARMLESS.fullmatch(key))

    return not all(is_harmless(key, value) for key, value in settings)


def _is_repository(folder: Path) -> bool:
    try:
        return is_git_folder(str(folder), set(os.listdir(folder)))
    except OSError:
        return False


def _unsafe_git_paths(baseline: Baseline, folders: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    for folder in folders:
        known = baseline.repositories.get(str(folder))
        try:
            changed = not set(rebase_commands(folder)) <= set(known or ())
        except OSError:
            changed = True
        if changed:
            yield folder / _REBASE_PLAN, "an unfinished rebase has new commands"
        if known is None:
            if _has_hooks(folder / "hooks"):
                yield folder / "hooks", "a new repository has hooks"
            for config in (folder / "config", folder / "config.worktree"):
                if _runs_programs(config, baseline):
                    yield config, "a new repository has settings that could run a program"
            common = pointer_target(folder / "commondir")
            if common and not (baseline.holds(common) and _is_repository(common)):
                yield folder / "commondir", "a new repository takes its settings from elsewhere"


def _new_paths(
    baseline: Baseline, before: dict[str, Identity], now: Scan, warn: Callable[[str], None]
) -> Iterator[tuple[Path, str]]:
    # A mount point cannot be replaced from inside, so a known name in a known folder is the user's.
    inodes = {(old.parent, os.path.basename(path)): old.inode for path, old in before.items()}
    for path in (*now.protected, *now.parent_links):
        is_beside = not overlaps(path, baseline.writable)
        if str(path) in baseline.links or is_set_aside(path.name) or is_beside:
            continue
        try:
            new, old = Identity.of(path), before.get(str(path))
        except OSError:  # gone meanwhile, or too deep for any program to open by its path
            continue
        if old and old.changed == new.changed:
            continue
        if path.is_symlink() or (new.parent, path.name) not in inodes:
            yield path, "a protected path was created"
        elif inodes[new.parent, path.name] != new.inode:
            warn(f"warning: {shown_path(path)} {_REPLACED} protection; check what it holds")
    for path in now.pointers:
        target = pointer_target(path)
        is_new = baseline.pointers.get(str(path)) != str(target)
        if target and is_new and not baseline.holds(target):
            yield path, "a new .git file leads out of the project"
        elif target and is_new and path.is_symlink() and not _is_repository(target):
            yield path, "a new .git link leads to no repository"


def _warn_of_exposed(baseline: Baseline, now: Scan, warn: Callable[[str], None]) -> None:
    """Warns of each hidden file that is no longer at a hidden path."""
    still_hidden = set()
    for path in now.hidden:
        with suppress(OSError):
            still_hidden.add(path.stat().st_ino)
    for name, inode in baseline.hidden.items():
        if inode not in still_hidden:
            gone = "was moved or deleted, so later commands may see it"
            why = f"{_REPLACED} hiding" if os.path.lexists(name) else gone
            warn(f"warning: {shown_path(Path(name))} {why}")


def _paths_to_set_aside(baseline: Baseline, warn: Callable[[str], None]) -> dict[Path, str]:
    """The paths to set aside, each with the reason."""
    root, rules = Path(baseline.project), Rules(*baseline.patterns)
    now = scan(root, rules, warn, is_git=baseline.is_git_folder, writable=baseline.writable)
    found = dict(_unsafe_git_paths(baseline, now.repositories))
    if baseline.protected is not None:
        found.update(_new_paths(baseline, baseline.protected, now, warn))
    # A path can be protected again below one that was taken out, and the scan knows that.
    matched = set(now.protected)
    found = {
        path: why
        for path, why in found.items()
        if path in matched or not rules.protected.is_removed(str(path.relative_to(root)))
    }
    for absent in filter(os.path.lexists, baseline.absent):
        found[Path(absent)] = "a protected path was created"
    for link, target in baseline.links.items():
        if os.path.lexists(link) and not (os.path.islink(link) and os.readlink(link) == target):
            found[Path(link)] = "a protected symlink was replaced"
    _warn_of_exposed(baseline, now, warn)
    if baseline.writable and str(root / ".git") in baseline.repositories:
        # It was read-only as a whole, so what is new in it is the user's.
        found = {path: why for path, why in found.items() if root / ".git" not in path.parents}
    return {path: why for path, why in found.items() if overlaps(path, baseline.writable)}


def _set_aside(path: Path, why: str, project: str) -> str:
    """Renames the path, and gives the line that tells the user so."""
    aside = path.with_name(aside_name(path.name))
    try:
        # A folder on the way may have become a link, and we would move something elsewhere.
        if not Path(os.path.realpath(path.parent)).is_relative_to(project):
            return f"warning: {why}: {path} now leads out of the project"
        make_accessible(path.parent)
        os.rename(path, aside)
    except OSError as error:
        return f"warning: {why}, and {path} cannot be moved: {error.strerror}"
    allow = flag_for("--unprotect", path)
    return f"{why}: moved {shown_path(path)} to {aside.name}; to allow it: {allow}"


def sweep_repositories(folders: Iterable[Path], roots: list[str], tell: Tell) -> None:
    """Checks each of the folders that is a git folder, as one that a room has just made."""
    baseline = Baseline(roots[0], roots=roots)
    found = dict(_unsafe_git_paths(baseline, filter(_is_repository, folders)))
    for path in sorted(found, reverse=True):
        tell(_set_aside(path, found[path], next(filter(path.is_relative_to, roots))))


def sweep(baseline: Baseline, tell: Tell) -> None:
    """Sets aside what is new, and restores protected symlinks. Prints last: stderr may be gone."""
    report: list[str] = []
    suspects = _paths_to_set_aside(baseline, report.append)
    for path in sorted(suspects, reverse=True):  # a child before its folder
        report.append(_set_aside(path, suspects[path], baseline.project))
    for link, target in baseline.links.items():
        is_in_place = os.path.realpath(os.path.dirname(link)) == os.path.dirname(link)
        if is_in_place and overlaps(link, baseline.writable):
            with suppress(OSError):
                os.symlink(target, link)
    for line in report:
        tell(line)
