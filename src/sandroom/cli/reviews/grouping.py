"""Groups a review's changes: those to show in full, to summarise, and to hold back."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from sandroom.cli.reviews.host_git import prefix_of
from sandroom.cli.reviews.store import Folder, Review
from sandroom.guards.git_files import in_git_folder, is_plain_config, role_of
from sandroom.guards.rules import GIT_FOLDER_MARKS, Rules, git_part, normalize_path
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.entries import Change, ContentFile, parents
from sandroom.rooms.features.changes.originals import is_link_out

_LARGEST_CONFIG = 1 << 16


@dataclass(frozen=True)
class Hold:
    """A path that is not applied unless the user names it, and why."""

    path: str  # as `--unprotect` takes it
    why: str


@dataclass
class ChangeGroups:
    """One folder's changes. Each is in one of the four groups."""

    folder: Folder
    prefix: str
    shown: list[Change] = field(default_factory=list)
    git: list[Change] = field(default_factory=list)
    ignored: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    held: dict[Hold, list[Change]] = field(default_factory=lambda: defaultdict(list))

    @property
    def applicable(self) -> list[Change]:
        """All the changes that are not held back."""
        return [*self.shown, *self.git, *chain.from_iterable(self.ignored.values())]

    def file_paths(self, changes: Sequence[Change]) -> list[str]:
        return [self.prefix + change.path for change in changes if not change.is_folder]


class _HoldPolicy:
    """Decides which changes to one folder are held back."""

    def __init__(
        self, review: Review, index: int, contents: ContentFile, rules: Rules, extra: Sequence[str]
    ) -> None:
        self._folder, self._prefix = review.folders[index], prefix_of(index)
        self._contents = contents
        self._rules = rules
        root = self._folder.path
        self._protected = {
            normalize_path(os.path.relpath(path, root))
            for path in (*review.protected, *extra)
            if path.startswith(f"{root}/")
        }
        self._above_protected = {folder for path in self._protected for folder in parents(path)}
        self._unnamed_repositories = self._find_unnamed_repositories()

    def _find_unnamed_repositories(self) -> set[str]:
        """The folders that git would now take for git folders, though they are not named `.git`."""
        tree, found = Tree(self._folder.path), set()
        added = {change.path for change in self._folder.changes if change.after}
        for path in added:
            folder, _, name = path.rpartition("/")
            for marks in (marks for marks in GIT_FOLDER_MARKS if name in marks):
                (other,) = (os.path.join(folder, mark) for mark in marks - {name})
                if not in_git_folder(self._prefix + path) and (other in added or tree.stat(other)):
                    found.add(folder)
        return found

    def _is_new_plain_config(self, change: Change, part: str) -> bool:
        after = change.after
        if change.before or not after or after.type != "file" or after.size > _LARGEST_CONFIG:
            return False
        is_config = f"/{part}".endswith("/.git/config") and not self._rules.protected.part(part)
        return is_config and is_plain_config(self._contents.read(after))

    def _protected_part(self, change: Change, is_link: bool) -> str | None:
        rules, path = self._rules, self._prefix + change.path
        folded, folders = normalize_path(change.path), [*parents(change.path), ""]
        for above, spelled in zip(
            (folded, *parents(folded)), (change.path, *folders), strict=False
        ):
            if above in self._protected:
                return self._prefix + spelled
        if is_link and (in_git_folder(path) or folded in self._above_protected):
            return path
        if change.is_folder:
            return rules.protected.part(path)
        if part := rules.protected_part(path, is_link=is_link):
            return None if self._is_new_plain_config(change, part) else part
        unnamed = self._unnamed_repositories
        depths = {depth for depth, folder in enumerate(reversed(folders)) if folder in unnamed}
        return git_part(change.path, depths) if depths else None

    def _hold(self, change: Change) -> Hold | None:
        path = self._prefix + change.path
        if self._rules.protected.is_removed(path) and not self._rules.protected.part(path):
            return None
        is_link = bool(change.after and change.after.type == "symlink")
        if part := self._protected_part(change, is_link):
            return Hold(part, "protected")
        if change.before and not change.is_folder and self._rules.hidden.part(path):
            return Hold(path, "hidden from the command")
        if is_link_out(self._contents, change):
            return Hold(path, "a symlink that leads out of the project")
        return None

    def holds(self) -> dict[str, Hold]:
        """Maps the path of each held-back change to the reason."""
        changes = {change.path: change for change in self._folder.changes}
        holds = {path: hold for path, change in changes.items() if (hold := self._hold(change))}
        # A folder stays while something in it stays, and nothing goes into one that is not made.
        for path, change in changes.items():
            if path not in holds and (folder := path.rpartition("/")[0]) in holds:
                holds[path] = holds[folder]
            elif path in holds and change.before:
                for folder in (folder for folder in parents(path) if folder in changes):
                    holds.setdefault(folder, holds[path])
        return holds


def group_changes(
    review: Review, contents: ContentFile, rules: Rules, protected: Sequence[str] = ()
) -> list[ChangeGroups]:
    """Groups each folder's changes. `protected` adds absolute paths to those in the review."""
    results = []
    for index, folder in enumerate(review.folders):
        holds = _HoldPolicy(review, index, contents, rules, protected).holds()
        result, ignored = ChangeGroups(folder, prefix_of(index)), set(folder.ignored)
        new_git_folders = {
            change.path
            for change in folder.changes
            if not change.before and os.path.basename(change.path) == ".git"
        }
        for change in folder.changes:
            path, above = result.prefix + change.path, [change.path, *parents(change.path)]
            if hold := holds.get(change.path):
                result.held[hold].append(change)
            elif outermost := [folder for folder in above if folder in ignored][-1:]:
                result.ignored[outermost[0]].append(change)
            elif in_git_folder(path) and (
                change.is_folder or role_of(path) or not new_git_folders.isdisjoint(above)
            ):
                result.git.append(change)
            else:
                result.shown.append(change)
        results.append(result)
    return results
