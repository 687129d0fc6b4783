"""Reads git's index and refs on the host, as they are now and as they were at the start."""

import glob
from pathlib import Path

from sandroom.cli.reviews.git_files import Meanings, Role, index_meaning, role_of
from sandroom.cli.reviews.store import Folder
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.entries import ContentFile
from sandroom.rooms.features.changes.originals import Originals

_LARGEST = 256 << 20
_GIT_FOLDERS = ("", "worktrees/*/", "modules/*/", "modules/*/*/", "modules/*/*/*/")
_UNKNOWN = b"changed while the room was open"


def prefix_of(index: int) -> str:
    """Goes before a folder's paths, so that a git folder outside the project counts as `.git`."""
    return ".git/" if index else ""


def _read(tree: Tree, path: str) -> bytes | None:
    try:
        with tree.open(path) as file:
            return file.read(_LARGEST)
    except OSError:
        return None


def current_meanings(root: str, prefix: str) -> Meanings:
    return Meanings(lambda path: _read(Tree(root), path.removeprefix(prefix)))


class GitBaseline:
    """An editor's `git status` rewrites the index while the command runs, so it is read first."""

    def __init__(self, root: Path, prefix: str) -> None:
        self._prefix = prefix
        top = "" if prefix else ".git/"
        self._files = {
            path: _read(Tree(root), path)
            for folder in _GIT_FOLDERS
            for name in ("index", "packed-refs")
            for path in glob.glob(top + folder + name, root_dir=root)
        }

    def settle(self, folder: Folder, originals: Originals, contents: ContentFile) -> None:
        """Fills in `expected`, and takes out the changes that mean nothing."""

        def read_at_start(path: str) -> bytes | None:
            if (path := path.removeprefix(self._prefix)) in self._files:
                return self._files[path]
            return _UNKNOWN if originals.has_changed(path) else _read(originals.tree, path)

        meanings, changes = Meanings(read_at_start), []
        for change in folder.changes:
            role = None if change.is_folder else role_of(self._prefix + change.path)
            if role in (Role.INDEX, Role.REF):
                folder.expected[change.path] = meanings.of(self._prefix + change.path)
            is_index = role == Role.INDEX and change.after and change.after.size <= _LARGEST
            if is_index and change.after and change.after.type == "file":
                staged = index_meaning(contents.read(change.after))
                if staged == folder.expected[change.path]:
                    continue
            if role != Role.LOCK:
                changes.append(change)
        folder.changes = changes
