"""Reads git's index and refs on the host, as they are now and as they were at the start."""

import glob
from pathlib import Path

from sandroom.cli.reviews.store import Folder
from sandroom.guards.git_files import GitValues, Role, index_digest, role_of
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.entries import ContentFile
from sandroom.rooms.features.changes.originals import Originals

_LARGEST = 256 << 20
_GIT_FOLDERS = ("", "worktrees/*/", "modules/*/", "modules/*/*/", "modules/*/*/*/")
_UNKNOWN = b"changed while the room was open"


def prefix_of(index: int) -> str:
    """The prefix for the paths of a review's nth folder. All but the first are git folders."""
    return ".git/" if index else ""


def _read(tree: Tree, path: str) -> bytes | None:
    try:
        with tree.open(path) as file:
            return file.read(_LARGEST)
    except OSError:
        return None


def current_values(root: str, prefix: str) -> GitValues:
    return GitValues(lambda path: _read(Tree(root), path.removeprefix(prefix)))


class GitBaseline:
    """Git's index and packed refs as they were before the command.

    They are read first, since an editor's `git status` rewrites the index while the command runs.
    """

    def __init__(self, root: Path, prefix: str) -> None:
        self._prefix = prefix
        top = "" if prefix else ".git/"
        self._files = {
            path: _read(Tree(root), path)
            for folder in _GIT_FOLDERS
            for name in ("index", "packed-refs")
            for path in glob.glob(top + folder + name, root_dir=root)
        }

    def compare(self, folder: Folder, originals: Originals, contents: ContentFile) -> None:
        """Fills in `folder.expected`, and drops lock files and indexes that stage nothing new."""

        def read_at_start(path: str) -> bytes | None:
            if (path := path.removeprefix(self._prefix)) in self._files:
                return self._files[path]
            return _UNKNOWN if originals.has_changed(path) else _read(originals.tree, path)

        values, changes = GitValues(read_at_start), []
        for change in folder.changes:
            role = None if change.is_folder else role_of(self._prefix + change.path)
            if role in (Role.INDEX, Role.REF):
                folder.expected[change.path] = values.of(self._prefix + change.path)
            is_index = role == Role.INDEX and change.after and change.after.size <= _LARGEST
            if is_index and change.after and change.after.type == "file":
                staged = index_digest(contents.read(change.after))
                if staged == folder.expected[change.path]:
                    continue
            if role != Role.LOCK:
                changes.append(change)
        folder.changes = changes
