"""Keeps a room from changing the files of a writable folder that the host runs unasked.

What exists is mounted read-only. What does not exist cannot be mounted without littering the
folder, so the sweep looks for it afterwards.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.api.errors import UnsupportedError
from sandroom.api.settings import Settings
from sandroom.api.specs import Mount
from sandroom.guards import git_hooks
from sandroom.guards.git_folders import (
    Repository,
    enclosing_repository,
    is_tracked,
    pointer_target,
    repository_at,
    repository_settings,
    user_settings,
)
from sandroom.guards.messages import Tell, to_stderr
from sandroom.guards.recovery import finish_abandoned, sweeping_afterwards
from sandroom.guards.rules import AUTO_RUN, Rules, is_example, normalize_name
from sandroom.guards.scan import Scan, overlaps, scan
from sandroom.guards.sweep import Baseline, Identity, rebase_commands
from sandroom.linux.host.mounts import ignores_case


def _outermost(paths: set[Path]) -> set[Path]:
    return {path for path in paths if paths.isdisjoint(path.parents)}


def _check_spellings(paths: Iterable[Path]) -> None:
    """A mount covers one name of a file, so the room must not be able to use another."""
    for path in filter(ignores_case, paths):
        raise UnsupportedError(
            f"{path} cannot be protected, since its file system ignores case: a room could reach "
            f"it as {path.name.swapcase()}.",
            "Move the folder to a Linux file system: in WSL, to your home folder; in Docker "
            "Desktop, to a volume.",
        )


class Guard(ExitStack):
    """Guards one writable folder, from `start` until it is closed, when the sweep runs.

    `roots` are the project and its git folders outside it, each of which has its own guard.

    For a stack, `writable` has the paths in the folder that its services bind. They run as any
    user, so the guard also looks after the files' owners: see `owners`.
    """

    def __init__(
        self,
        root: Path,
        rules: Rules | None = None,
        roots: Sequence[Path] = (),
        *,
        writable: Sequence[str] = (),
        tell: Tell = to_stderr,
    ) -> None:
        super().__init__()
        self._writable, self._tell = list(writable), tell
        self.root, self._rules = root, rules or Rules()
        self.found = Scan()
        self.hidden: dict[Path, Path] = {}  # each real path, with the path that matched
        self._read_only: set[Path] = set()
        self._pinned: set[Path] = set()  # the folders above these cannot be renamed
        # Of the read-only paths: those that git runs, and those that a default pattern matched.
        self._for_git: set[Path] = set()
        self._by_default: set[Path] = set()
        patterns = [self._rules.protect, self._rules.unprotect, self._rules.hide, self._rules.show]
        self._baseline = Baseline(
            str(root), patterns=patterns, roots=[*map(str, roots)], writable=self._writable
        )

    def start(self, also: Iterable[Path] = ()) -> None:
        """Finds what to protect and hide. Paths in `also` are protected whatever the rules say."""
        records = Settings.from_environment().folder("wraps")
        finish_abandoned(records, self.root, self._tell)
        is_git = self._baseline.is_git_folder
        self.found = scan(
            self.root, self._rules, lambda _: None, is_git=is_git, writable=self._writable
        )
        self._protect_git()
        self._for_git = set(self._read_only)
        self._protect_matches()
        matched = (self._read_only - self._for_git) | (self._read_only & set(self.found.protected))
        self._by_default = {path for path in matched if not self._is_named(path)}
        for path in also:
            self._protect(path, always=True)
        for path in self.found.hidden:
            self._hide(path)
        _check_spellings([*self._read_only, *self.hidden])
        self.scratch = self.enter_context(sweeping_afterwards(records, self._baseline, self._tell))

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def _is_allowed(self, path: Path) -> bool:
        inside = path.is_relative_to(self.root)
        return inside and self._rules.protected.is_removed(self._relative(path))

    def _protect(self, path: Path, *, always: bool = False, pin: bool = True) -> None:
        """Makes a path read-only, or has the sweep check it if it is a symlink or is missing.

        `always` ignores `--unprotect`. `pin` keeps the folders above it from being renamed.
        """
        path = Path(os.path.normpath(path))
        if self._is_allowed(path) and not always:
            return
        for step in (*reversed(path.parents), path):
            if os.path.islink(step) and step.parent.resolve().is_relative_to(self.root):
                self._baseline.links[str(step.parent.resolve() / step.name)] = os.readlink(step)
        real = Path(os.path.realpath(path))
        if self.root not in real.parents or (self._is_allowed(real) and not always):
            return
        if os.path.isfile(real) or os.path.isdir(real):
            self._read_only.add(real)
            if pin or real != path:
                self._pinned.add(real)
        elif not os.path.lexists(real):
            self._baseline.absent.append(str(real))

    def _is_writable(self, folder: Path) -> bool:
        is_whole = bool(self._writable) and not self._read_only.isdisjoint(
            (folder, *folder.parents)
        )
        return overlaps(folder, self._writable) and not is_whole

    def _is_named(self, path: Path) -> bool:
        """Whether the user's own `--protect` covers this path, and not only a default."""
        return bool(self._rules.protected.part(self._relative(path), defaults=False))

    def _protect_matches(self) -> None:
        self._baseline.protected = {str(path): Identity.of(path) for path in self.found.protected}
        # A pinned folder is a mount, across which `git mv` fails, so the defaults do without.
        # A stack needs it: a restored service mounts by path, while the others go on running.
        for path in self.found.protected:
            pin = bool(self._writable) or self._is_named(path)
            self._protect(path, always=not path.is_symlink(), pin=pin)
        for path in self.found.protected_links:
            self._protect(path)
        for link in self.found.parent_links:
            self._baseline.links[str(link)] = os.readlink(link)
            for pattern in AUTO_RUN:
                name, _, rest = pattern.partition("/")
                if rest and name == normalize_name(link.name):
                    for path in link.glob(rest) if "*" in rest else [link / rest]:
                        self._protect(path)
        for pattern in self._rules.protect:
            if "*" not in pattern and not self._rules.protected.has_exception_below(pattern):
                self._protect(self.root / pattern)

    def _hide(self, path: Path) -> None:
        real = Path(os.path.realpath(path))
        if self.root not in real.parents or not real.exists():
            return
        if self._rules.hidden.part(self._relative(path), defaults=False):
            self._pinned.add(real)  # or the next room would find it under another name
        elif is_example(real.name) and is_tracked(real):
            return
        self.hidden[real] = path
        self._baseline.hidden[str(real)] = real.stat().st_ino

    def _protect_git(self) -> None:
        project = Path(self._baseline.roots[0]) if self._baseline.roots else self.root
        own = enclosing_repository(project)
        repositories = {own, *(repository_at(path.parent) for path in self.found.pointers)}
        for path in self.found.pointers:
            self._baseline.pointers[str(path)] = str(pointer_target(path))
            if path.is_symlink() or path.is_file():
                self._protect(path)
        for folder in self.found.repositories:
            self._baseline.repositories[str(folder)] = rebase_commands(folder)
            if self._writable and folder == self.root / ".git":
                # A stack stays up while the user works, and git replaces its config to change it,
                # which would take a mount on that file away.
                self._protect(folder)
            if self._is_writable(folder):
                git_hooks.pin_common_folder(folder, self)
            common = pointer_target(folder / "commondir") or folder
            repositories.add(Repository(folder.parent, folder, common))
            linked = pointer_target(folder / "gitdir")
            if linked and not (self._baseline.holds(linked) or (own and own.folder == folder)):
                self._protect(folder)  # or git would prune it, since its work tree is not there
        for repository in filter(None, repositories):
            self._protect_repository(repository)

    def _protect_repository(self, repository: Repository) -> None:
        settings = [*user_settings(repository), *repository_settings(repository)]
        if stated := dict(settings).get("core.worktree"):
            repository = repository._replace(work_tree=repository.folder / stated)
        for folder in git_hooks.hook_folders(repository, settings):
            real = Path(os.path.realpath(folder))
            if real.is_relative_to(self.root) and self._is_writable(real):
                with suppress(OSError):
                    folder.mkdir()  # git ignores an empty folder
        for path in git_hooks.paths_that_git_runs(repository, settings):
            self._protect(path)

    def mounts(self, *, pin_folders: bool, at: str | None = None) -> list[Mount]:
        """The read-only mounts, for a room that has the folder at `at` or else at its own path.

        `pin_folders` also makes mount points of the folders above them. A mount point cannot be
        renamed, so the room cannot swap such a folder for its own.
        """
        outermost = _outermost(self._read_only)
        pinned = set()
        if pin_folders:
            for path in self._pinned:
                for folder in path.parents:
                    is_writable = outermost.isdisjoint((folder, *folder.parents))
                    if is_writable and self.root in folder.parents:
                        pinned.add(folder)
        return [
            Mount(path, os.path.join(at or self.root, self._relative(path)), path in pinned)
            for path in sorted(outermost | pinned)
            if self.hidden.keys().isdisjoint(path.parents)
        ]

    def worth_naming(self, *, failed: bool) -> set[Path]:
        """The kernel refuses a write without telling us, so this lists all that it would refuse.

        Every repository has a config and hooks, so those are named only after a failure.
        """
        git_folders = set(self.found.repositories)
        routine = {
            path
            for path in self._for_git
            if path.name == ".git" or not git_folders.isdisjoint((path, *path.parents))
        }
        listed = self._by_default | (self._for_git if failed else self._for_git - routine)
        return {path for path in _outermost(listed) if path.name != "commondir"}
