"""Records what a wrap changes, as a step that can be undone.

Wraps that run at once in a project make one step, since no file says which of them changed it.
The first to start opens the step, and the last to end closes it.

Three locks are in the project's folder. `lock` is for using the store. Each wrap shares `running`.
Each wrap's watcher shares `watched`, and closes the step if the wrap is killed.
"""

import fcntl
import os
import shlex
import stat
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from sandroom.api.errors import SandroomError
from sandroom.api.settings import Settings
from sandroom.api.specs import Mount
from sandroom.cli.console import some_of, tell
from sandroom.cli.undo import limits
from sandroom.cli.undo.entries import Files, Places, is_folder, is_within, parent_of, same
from sandroom.cli.undo.planning import difference, is_gits, plan_reversal
from sandroom.cli.undo.plans import Plan
from sandroom.cli.undo.snapshots import Snapshot, file_clock, take_snapshot
from sandroom.cli.undo.store import Step, Store, open_store
from sandroom.cli.wrap.project_state import ProjectState
from sandroom.guards.messages import shown_path
from sandroom.guards.recovery import finish_abandoned, guarded_folders, ignoring_signals, watching
from sandroom.guards.rules import Rules, aside_name
from sandroom.linux import locks

_LOCK_FILE = os.O_RDWR | os.O_CREAT


class _OpenStep(Struct):
    """The step of the wraps that are running. The latest snapshot is from its start."""

    step: Step
    read_only: set[bytes]  # the paths that none of them can change
    shared: set[bytes]  # the folders that other rooms could write at its start
    since: int = 1  # the `file_clock` at its start


def places_of(project: Path, step: Step) -> Places:
    return Places(project, Path(os.fsdecode(step.git_folder)) if step.git_folder else None)


def _without_users_changes(before: Files, after: Files, read_only: Iterable[bytes]) -> Files:
    """Takes the changes to read-only paths into `before`, since the room cannot have made them."""

    def is_in_place(path: str) -> bool:
        old, new = before.get(parent_of(path)), after.get(parent_of(path))
        return path in before and path in after and (old and old.inode) == (new and new.inode)

    tops = list(filter(is_in_place, map(os.fsdecode, read_only)))
    changed = (path for path in {*before, *after} if not same(before.get(path), after.get(path)))
    users = {path for path in changed if is_within(path, tops)}
    kept = {path: entry for path, entry in before.items() if path not in users}
    return kept | {path: after[path] for path in users if path in after}


def shared_folders(own: Iterable[Path | None]) -> set[bytes]:
    """The folders that have a guard, besides one on each of `own`."""
    guarded = Counter(guarded_folders(Settings.from_environment().folder("wraps")))
    return set(map(os.fsencode, guarded - Counter(filter(None, own))))


def with_unswept_set_aside(
    places: Places, before: Files, after: Files, shared: set[bytes]
) -> Files:
    """Renames each protected file that another room may have made, and that undo would bring back.

    That room's sweep had not run when the snapshot was taken.
    """
    folders, rules, result = [Path(os.fsdecode(folder)) for folder in shared], Rules(), dict(before)
    for path, entry in before.items() if shared else ():
        if is_folder(entry) or same(entry, after.get(path)):
            continue
        is_shared = any(map(places.on_host(path).is_relative_to, folders))
        if is_shared and rules.protected_part(path, is_link=stat.S_ISLNK(entry.mode)):
            folder, name = os.path.split(path)
            result[os.path.join(folder, aside_name(name))] = result.pop(path)
    return result


def _is_a_change(places: Places, store: Store, before: Files, after: Files) -> bool:
    """`git status` and the like rewrite files of git's, and change nothing."""
    if any(not is_gits(path) and not same(before.get(path), after[path]) for path in after):
        return True
    plan = plan_reversal(Plan(places, store, before, after, after), ())
    return bool(plan.changes.keys() - plan.minor or plan.obstacles)


class History:
    """One project's steps."""

    def __init__(self, project: Path) -> None:
        self.project, self.state = project, ProjectState(project)
        self.folder = self.state.folder / "undo"

    @contextmanager
    def locked(self, name: str, kind: int) -> Iterator[None]:
        with locks.opened(self.folder / name, _LOCK_FILE) as lock:
            fcntl.flock(lock, kind)
            try:
                yield
            finally:  # closing would leave the lock with a child that another thread is starting
                fcntl.flock(lock, fcntl.LOCK_UN)

    @contextmanager
    def opened(self) -> Iterator[Store]:
        with self.locked("lock", fcntl.LOCK_EX), open_store(self.folder) as store:
            yield store

    def _is_held(self, name: str) -> bool:
        with suppress(BlockingIOError), self.locked(name, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        return True

    def close_step(self, store: Store) -> None:
        """Closes the open step, if there is one and all its wraps have ended."""
        if not (opened := store.load("open", _OpenStep)) or self._is_held("running"):
            return
        # The sweep of a wrap that was killed belongs to the step.
        finish_abandoned(
            Settings.from_environment().folder("wraps"), self.project, just_killed=True
        )
        step, start = opened.step, Snapshot.latest(store)
        step.is_end_known = self._is_held("watched")
        places = places_of(self.project, step)
        if places.git_folder and not places.git_folder.is_dir():  # the user has removed it
            places, step.git_folder = Places(self.project), b""
            start.files = {p: entry for p, entry in start.files.items() if not p.startswith("../")}
        end = take_snapshot(places, store, start, limits.budget(self.folder), since=opened.since)
        step.moved_over = list(map(os.fsencode, end.moved_over))
        if end != start:
            before, after = difference(start.files, end.files)
            before = _without_users_changes(before, after, opened.read_only)
            before = with_unswept_set_aside(places, before, after, opened.shared)
            if _is_a_change(places, store, before, after):
                store.add_step(step, before, after)
            end.save(store)
        store.save("open", None)
        limits.tidy(store, end.files)
        store.commit()

    def join_step(
        self, store: Store, places: Places, command: bytes, read_only: set[bytes]
    ) -> None:
        """Adds a wrap to the open step, or opens one."""
        if opened := store.load("open", _OpenStep):
            opened.step.commands = [*dict.fromkeys([*opened.step.commands, command])][:20]
            opened.read_only &= read_only
        else:
            last, shared, since = Snapshot.latest(store), shared_folders(places), file_clock()
            start = take_snapshot(places, store, last, limits.budget(self.folder))
            if start != last:
                start.save(store)
                _warn_of_uncopied(places, last.files, start.files)
            git_folder = os.fsencode(places.git_folder or "")
            step = Step(started=time.time(), commands=[command], git_folder=git_folder)
            opened = _OpenStep(step, read_only, shared | shared_folders(places), since)
        store.save("open", opened)


def _warn_of_uncopied(places: Places, last: Files, files: Files) -> None:
    paths = [path for path, entry in files.items() if entry.content is None]
    if any(path not in last or last[path].content is not None for path in paths):
        names = some_of(sorted(shown_path(places.on_host(path)) for path in paths))
        tell(f"undo has no copy of what is unreadable or past SANDROOM_UNDO_SIZE: {names}")


def _read_only_paths(places: Places, mounts: Sequence[Mount]) -> set[bytes]:
    writable = [Path(mount.source) for mount in mounts if mount.writable]
    targets = {Path(mount.target) for mount in mounts if not mount.writable}
    targets -= {folder for path in writable for folder in (path, *path.parents)}
    return {os.fsencode(name) for name in map(places.name_of, targets) if name}


def close_after_kill(home: str, project: str) -> None:
    """The watcher calls this."""
    os.environ["SANDROOM_HOME"] = home
    if os.path.isdir(home):  # or the user has removed it
        _close(History(Path(project)))


def _close(history: History, running: ExitStack | None = None) -> None:
    try:
        with history.opened() as store:
            if running:
                running.close()
            history.close_step(store)
    except (SandroomError, OSError) as error:
        if history.folder.exists():  # or the user has removed it
            tell(f"warning: the end of this wrap was not recorded for undo: {error}")


class Recording(ExitStack):
    """Records from `start` until it is closed. Close it after the guards have swept."""

    def start(
        self, folders: Sequence[Path], command: Sequence[str], mounts: Sequence[Mount] = ()
    ) -> None:
        """`folders` are the project, then any git folder outside it. `mounts` are the room's."""
        settings = Settings.from_environment()
        if not settings.undo:
            return
        places, history = Places(*folders), History(folders[0])
        self.enter_context(history.state.in_use())
        history.folder.mkdir(exist_ok=True)
        running = self.enter_context(ExitStack())
        with history.opened() as store:
            history.close_step(store)
            running.enter_context(history.locked("running", fcntl.LOCK_SH))
            text = os.fsencode(textwrap.shorten(shlex.join(command), 80, placeholder=" ..."))
            history.join_step(store, places, text, _read_only_paths(places, mounts))
            with locks.opened(history.folder / "watched", _LOCK_FILE) as watched:
                fcntl.flock(watched, fcntl.LOCK_SH)
                arguments = settings.home, str(places.project)
                watcher = watching(close_after_kill, arguments, places.project, held=[watched])
                dismiss = self.enter_context(watcher)

            @self.callback
            def close() -> None:
                with ignoring_signals():
                    _close(history, running)
                    with suppress(OSError):
                        dismiss()
