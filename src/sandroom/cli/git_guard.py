"""Keeps a wrapped command from changing what the host's git will run later.

What exists is mounted read-only here. What does not exist cannot be mounted without littering the
project, so git_sweep looks for it afterwards.
"""

import fcntl
import json
import os
import re
import signal
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from sandroom.cli.git_sweep import Baseline, find_repositories, git_settings, rebase_commands, sweep
from sandroom.model.settings import Settings
from sandroom.model.specs import Mount

# Settings whose value is a command line, which may name a script of the project.
_COMMANDS = re.compile(
    r"(core\.(fsmonitor|pager|editor|sshcommand|askpass)|sequence\.editor|diff\.external)"
    r"|(alias|pager)\..*|.*\.(clean|smudge|process|textconv|command|cmd|driver|helper|program)"
)
# A git folder that names itself as its common folder works as one that names none.
_OWN_COMMON_FOLDER = "./\n"
_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def _finish_killed_wraps(records: Path, project: Path) -> None:
    for path in records.glob("v1-*.json"):
        with (
            suppress(BlockingIOError, FileNotFoundError, json.JSONDecodeError),
            path.open("rb") as file,
        ):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            baseline = msgspec.convert(json.load(file), Baseline)
            if (
                project.is_relative_to(baseline.project)
                or project in Path(baseline.project).parents
            ):
                sweep(baseline)
                path.unlink()


class GitGuard(ExitStack):
    def __init__(self, project: Path) -> None:
        super().__init__()
        self._project = project
        self._read_only: set[Path] = set()
        self._baseline = Baseline(str(project))

    def arm(self, also: Iterable[Path]) -> None:
        records = Settings.from_environment().folder("wraps")
        _finish_killed_wraps(records, self._project)
        repositories, pointers = find_repositories(self._project, warn=lambda _: None)
        user_settings = git_settings("--global") or []
        for path in (*also, *pointers):
            self._protect(path)
        for folder in repositories:
            self._baseline.repositories[str(folder)] = rebase_commands(folder)
            self._protect_repository(folder, user_settings)
        # If we are killed, the next wrap of this project finds the record unlocked.
        path = records / f"v1-{os.urandom(6).hex()}.json"
        record = self.enter_context(path.open("xb", buffering=0))
        fcntl.flock(record, fcntl.LOCK_EX)
        record.write(json.dumps(msgspec.to_builtins(self._baseline)).encode())

        @self.callback
        def finish() -> None:
            for number in _STOPS:
                signal.signal(number, signal.SIG_IGN)
            sweep(self._baseline)
            path.unlink()

    def _protect(self, path: Path) -> None:
        path = Path(os.path.normpath(path))
        for step in (*reversed(path.parents), path):
            if os.path.islink(step) and step.parent.resolve().is_relative_to(self._project):
                self._baseline.links[str(step.parent.resolve() / step.name)] = os.readlink(step)
        real = Path(os.path.realpath(path))
        if real.is_relative_to(self._project) and real.exists():
            self._read_only.add(real)
        elif real.is_relative_to(self._project):
            self._baseline.absent.append(str(real))

    def _protect_hooks(self, folder: Path) -> None:
        if folder.is_relative_to(self._project):
            with suppress(FileExistsError, FileNotFoundError):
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
            elif _COMMANDS.fullmatch(key):
                for word in re.split(r"[\s!'\";|&]+", value):
                    if os.path.isfile(work_tree / word):
                        self._protect(work_tree / word)

    def _pin_common_folder(self, folder: Path) -> None:
        """A new `commondir` file would send git to other hooks and config at once."""
        path = folder / "commondir"
        with suppress(FileExistsError), path.open("x") as file:
            file.write(_OWN_COMMON_FOLDER)
        if not path.is_file():
            return
        held = self.enter_context(path.open("rb"))
        if held.read(4) == _OWN_COMMON_FOLDER.encode():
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
