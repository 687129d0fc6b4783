"""Applies captured changes to folders of the host: all of them, or none. Everything blocks."""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from sandroom.api.errors import ConflictError
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.entries import Change, ContentFile, Entry, parents, same
from sandroom.rooms.features.changes.originals import read_entry

_MAX_NAMED = 10


def _identity(info: os.stat_result | None) -> tuple[int, ...] | None:
    """Returns the stat fields that a write or a chmod changes, and a rename does not.

    A folder has only its inode here, and the caller checks its entries.
    """
    if info and stat.S_ISDIR(info.st_mode):
        return (info.st_ino,)
    return info and (info.st_ino, info.st_mode, info.st_size, info.st_mtime_ns)


def _is_done(change: Change, current: Entry | None) -> bool:
    """Whether the host has the result already, as after an apply that a power cut interrupted."""
    after = change.after
    if after and current and not change.before:  # the umask may have changed a new file's mode
        return (current.id, current.git_mode) == (after.id, after.git_mode) or (
            current.type == after.type == "directory"
        )
    return same(current, after)


@dataclass
class _Step:
    change: Change
    found: os.stat_result | None
    staged: str = ""
    aside: str = ""


class Update(Tree):
    """The changes to one folder, in tree order, checked against what it holds now."""

    def __init__(self, root: str, contents: ContentFile, changes: Sequence[Change]) -> None:
        super().__init__(root)
        self.conflicts: dict[str, str] = {}
        self._contents = contents
        self._steps: dict[str, _Step] = {}
        self._prefix = f".sandroom-{os.urandom(4).hex()}"
        self._owner = os.stat(root)
        paths = {change.path for change in changes}
        for change in changes:
            found = self.stat(change.path)
            if _is_done(change, current := read_entry(self, change.path)):
                continue
            if conflict := self._conflict(change, current, paths):
                self.conflicts[change.path] = conflict
            self._steps[change.path] = _Step(change, found)

    def _conflict(self, change: Change, current: Entry | None, paths: set[str]) -> str | None:
        path, folder = change.path, change.path.rpartition("/")[0]
        if change.raced:
            return "changed on the host while the room was open"
        if not same(current, change.before):
            return "changed on the host" if change.before else "exists on the host"
        if current and current.type == "directory":
            unseen = [name for name in self.names(path) if f"{path}/{name}" not in paths]
            if unseen:
                return f"would be removed, and holds {min(unseen)!r}"
        if folder and folder not in self._steps:
            info = self.stat(folder)
            if not (info and stat.S_ISDIR(info.st_mode)):
                return "is in a folder that the host has removed"
        return None

    def _temporary(self, path: str, suffix: str) -> str:
        """Returns a temporary name in the nearest folder that stays, on the same file system."""
        folder = next((folder for folder in parents(path) if folder not in self._steps), "")
        return os.path.join(folder, f"{self._prefix}-{suffix}")

    def _rename(self, source: str, target: str) -> None:
        with self.parent(source) as (old, old_name), self.parent(target) as (new, new_name):
            if self.stat(target):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
            os.rename(old_name, new_name, src_dir_fd=old, dst_dir_fd=new)

    def _create(self, path: str, entry: Entry, old: os.stat_result | None) -> None:
        with self.parent(path) as (folder, name):
            if entry.type == "directory":
                os.mkdir(name, entry.mode & 0o755 | 0o700, dir_fd=folder)
            elif entry.type == "symlink":
                os.symlink(self._contents.read(entry), name, dir_fd=folder)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, entry.mode & 0o777, dir_fd=folder), "wb") as file:
                    for data in self._contents.chunks(entry):
                        if data.strip(b"\0"):
                            file.write(data)
                        else:  # keep a sparse file sparse
                            file.seek(len(data), os.SEEK_CUR)
                    file.truncate()
                    if old and stat.S_ISREG(old.st_mode):  # a new file's mode follows the umask
                        os.fchmod(file.fileno(), entry.mode & 0o777)
            # Only root can give a file away, but others may keep its group.
            if owner := old or (self._owner if os.geteuid() == 0 else None):
                for uid, gid in ((-1, owner.st_gid), (owner.st_uid, -1)):
                    with suppress(OSError):
                        os.chown(name, uid, gid, dir_fd=folder, follow_symlinks=False)

    def _discard(self, path: str) -> None:
        with suppress(OSError):
            self.remove(path)

    def stage(self, undo: ExitStack) -> None:
        """Writes the new contents under temporary names. This is the step that needs space."""
        for number, (path, step) in enumerate(self._steps.items()):
            step.aside = self._temporary(path, f"{number}.old")
            if entry := step.change.after:
                step.staged = self._temporary(path, f"{number}.new")
                undo.callback(self._discard, step.staged)
                self._create(step.staged, entry, step.found)

    def swap(self, undo: ExitStack) -> None:
        """Renames the staged files into place, and records in `undo` how to reverse each rename."""

        def move(source: str, target: str) -> None:
            self._rename(source, target)
            undo.callback(self._rename, target, source)

        def set_aside(path: str, step: _Step) -> None:
            move(path, step.aside)
            # It is looked at once it is out of reach, so that a last-moment edit is seen too.
            info = self.stat(step.aside)
            is_filled = info and stat.S_ISDIR(info.st_mode) and self.names(step.aside)
            if is_filled or _identity(info) != _identity(step.found):
                raise _conflict_error({path: "changed on the host"})

        def is_folder(step: _Step) -> bool:
            return bool(step.found and stat.S_ISDIR(step.found.st_mode))

        # What goes is removed from the inside out, and what comes is added from the outside in.
        for path, step in reversed(self._steps.items()):
            if step.found and (not step.staged or is_folder(step)):
                set_aside(path, step)
        for path, step in self._steps.items():
            if step.staged:
                if step.found and not is_folder(step):
                    set_aside(path, step)
                move(step.staged, path)

    def clean_up(self) -> None:
        for step in self._steps.values():
            if step.found:
                self._discard(step.aside)


def _conflict_error(conflicts: dict[str, str], hint: str = "") -> ConflictError:
    named = [f"{path!r} {why}" for path, why in conflicts.items()]
    more = f"; and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
    return ConflictError(
        f"Nothing was applied: {'; '.join(named[:_MAX_NAMED])}{more}.",
        hint or "Merge the diff by hand, or drop it.",
    )


def apply(updates: Sequence[Update], hint: str = "") -> None:
    """Applies every update, or none of them. `hint` is for the error that a conflict raises."""
    if conflicts := {path: why for update in updates for path, why in update.conflicts.items()}:
        raise _conflict_error(conflicts, hint)
    with ExitStack() as undo:
        for update in updates:
            update.stage(undo)
        for update in updates:
            update.swap(undo)
        undo.pop_all()
    for update in updates:
        update.clean_up()
