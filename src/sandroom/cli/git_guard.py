"""Keeps a wrapped command from changing what the host's git will run later.

What exists is mounted read-only. What does not exist cannot be mounted without littering the
project, so it is looked for afterwards and set aside.
"""

import fcntl
import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.cli import tell
from sandroom.model.specs import Mount

# What `git init`, `git clone` and `git config user.name` write. None of it runs a program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|worktree)"
    r"|user\.(name|email)|extensions\.(objectformat|refstorage)|branch\..*\.(remote|merge)"
    r"|(remote|submodule)\..*\.(url|fetch|active)"
)
# A git folder that names itself as its common folder works as one that names none.
_OWN_COMMON_FOLDER = "./\n"


def git_settings(*scope: str | Path) -> list[tuple[str, str]] | None:
    """Only parses the files: git is never run inside the project. None if they cannot be read."""
    command = ["git", "config", *scope, "--includes", "--null", "--list"]
    try:
        done = subprocess.run(command, cwd="/", capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return [(key, value) for key, _, value in entries]


def _scan(project: Path) -> tuple[list[Path], list[Path]]:
    """(folders that git would take for its own, .git files that point to one)."""
    folders, pointers = [], []

    def unreadable(error: OSError) -> None:
        tell(f"warning: {error.filename} could not be searched for git hooks")

    for folder, subfolders, files in os.walk(project, onerror=unreadable):
        names = {*subfolders, *files}
        if {"objects", "refs"} <= names or {"HEAD", "commondir"} <= names:
            folders.append(Path(folder))
        if ".git" in files or (".git" in names and os.path.islink(f"{folder}/.git")):
            pointers.append(Path(folder, ".git"))
    return folders, pointers


def _set_aside(path: Path, why: str) -> None:
    aside = path.with_name(f"{path.name}.untrusted-{os.urandom(3).hex()}")
    with suppress(PermissionError):
        path.parent.chmod(path.parent.stat().st_mode | 0o700)
    path.rename(aside)
    tell(f"{why}: moved {path} to {aside.name}")


class GitGuard(ExitStack):
    def __init__(self, project: Path, also: Iterable[Path]) -> None:
        super().__init__()
        self._project = project
        self._read_only: set[Path] = set()
        self._absent: set[Path] = set()
        self._links: dict[Path, str] = {}
        self._known, pointers = _scan(project)
        self.callback(self._clean_up)
        user_settings = git_settings("--global") or []
        for path in (*also, *pointers):
            self._protect(path)
        for folder in self._known:
            self._protect_repository(folder, user_settings)

    def _protect(self, path: Path) -> None:
        path = Path(os.path.normpath(path))
        for step in (*reversed(path.parents), path):
            if step.is_symlink() and step.parent.resolve().is_relative_to(self._project):
                self._links[step.parent.resolve() / step.name] = os.readlink(step)
        real = Path(os.path.realpath(path))
        if real.is_relative_to(self._project):
            (self._read_only if real.exists() else self._absent).add(real)

    def _protect_hooks(self, folder: Path) -> None:
        if (
            not os.path.lexists(folder)
            and folder.parent.is_dir()
            and folder.is_relative_to(self._project)
        ):
            folder.mkdir()  # git ignores an empty folder
        # Husky's hooks, in .husky/_, run the scripts beside that folder.
        self._protect(folder.parent if folder.name == "_" else folder)
        for hook in folder.glob("*"):
            self._protect(hook)

    def _protect_repository(self, folder: Path, user_settings: list[tuple[str, str]]) -> None:
        self._pin_common_folder(folder)
        for name in ("config", "config.worktree", "commondir"):
            self._protect(folder / name)
        if not (folder / "objects").exists():  # a linked worktree's, which shares the rest
            return
        self._protect_hooks(folder / "hooks")
        settings = [*user_settings, *(git_settings("--file", folder / "config") or [])]
        work_tree = folder / dict(settings).get("core.worktree", "..")
        for key, value in settings:
            if key == "core.hookspath":
                self._protect_hooks(Path(os.path.normpath(work_tree / os.path.expanduser(value))))
            elif key.startswith("include") and key.endswith(".path"):
                self._protect(folder / os.path.expanduser(value))

    def _pin_common_folder(self, folder: Path) -> None:
        """A new `commondir` file would send git to other hooks and config at once."""
        path = folder / "commondir"
        with suppress(FileExistsError), path.open("x") as file:
            file.write(_OWN_COMMON_FOLDER)
        held = self.enter_context(path.open())
        if held.read() == _OWN_COMMON_FOLDER:
            fcntl.flock(held, fcntl.LOCK_SH)

            @self.callback
            def unpin() -> None:
                with suppress(OSError):  # another wrap still needs it
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()

    def mounts(self, *, pin_folders: bool) -> list[Mount]:
        """A mount point cannot be renamed, so pinning stops a swap of a whole folder."""
        outermost = {p for p in self._read_only if not self._read_only.intersection(p.parents)}
        pinned = {
            folder
            for path in outermost
            for folder in path.parents
            if pin_folders and self._project in folder.parents
        }
        return [
            Mount(path, str(path), writable=path in pinned) for path in sorted(outermost | pinned)
        ]

    def _clean_up(self) -> None:
        for link, target in self._links.items():
            if not link.is_symlink() or os.readlink(link) != target:
                if os.path.lexists(link):
                    _set_aside(link, "a protected symlink was replaced")
                with suppress(FileNotFoundError):
                    link.symlink_to(target)
        for path in filter(os.path.lexists, self._absent):
            _set_aside(path, "a protected path was created")
        for folder in set(_scan(self._project)[0]) - set(self._known):
            self._disarm(folder)

    def _disarm(self, folder: Path) -> None:
        hooks = folder / "hooks"
        if hooks.is_dir() and (
            hooks.is_symlink()
            or not os.access(hooks, os.R_OK)
            or any(not name.endswith(".sample") for name in os.listdir(hooks))
        ):
            _set_aside(hooks, "a new repository has hooks")
        for config in filter(Path.is_file, (folder / "config", folder / "config.worktree")):
            settings = git_settings("--file", config)
            if settings is None or not all(_HARMLESS.fullmatch(key) for key, _ in settings):
                _set_aside(config, "a new repository has settings that could run a program")
