"""Applies a kept review to its project. What is not applied stays in the review."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError
from sandroom.cli.console import tell
from sandroom.cli.reviews.detached import run_detached
from sandroom.cli.reviews.display import describe_files, held_back
from sandroom.cli.reviews.grouping import ChangeGroups, group_changes
from sandroom.cli.reviews.host_git import current_values
from sandroom.cli.reviews.store import KeptReview, Review
from sandroom.cli.undo.recording import Recording
from sandroom.guards.git_files import Role, in_git_folder, role_of
from sandroom.guards.rules import Rules
from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.applying import Update, apply
from sandroom.rooms.features.changes.diffs import quoted
from sandroom.rooms.features.changes.entries import (
    Change,
    ContentFile,
    Entry,
    in_tree_order,
    parents,
    same,
)
from sandroom.rooms.features.changes.originals import read_entry


def _reconcile_git_files(part: ChangeGroups, changes: list[Change]) -> list[Change]:
    """Adjusts the changes to git's files for what the host's git has done since.

    Git rewrites its own files all the time, so only a changed ref or staged file is a conflict.
    """
    tree, values = Tree(part.folder.path), current_values(part.folder.path, part.prefix)
    adjusted: dict[str, Change] = {}
    staying: set[str] = set()
    for change in reversed(changes):  # so that a folder comes after what is in it
        path = part.prefix + change.path
        role = None if change.is_folder else role_of(path)
        if role == Role.OBJECT and (not change.after or tree.stat(change.path)):
            staying.update(parents(change.path))
            continue
        if role in (Role.OBJECT, Role.NOTE, Role.INDEX, Role.REF):
            current = read_entry(tree, change.path)
            if role == Role.NOTE and (change.raced or not same(current, change.before)):
                staying.update(parents(change.path))
                continue
            if change.path not in part.folder.expected:
                change = Change(change.path, current, change.after)
            elif tree.stat(f"{change.path}.lock"):
                raise ConflictError(
                    f"Nothing was applied: git is at work, and has locked {path!r}.", "Try again."
                )
            else:
                is_moved = values.of(path) != part.folder.expected[change.path]
                change = Change(change.path, current, change.after, raced=is_moved)
        elif in_git_folder(path) and change.is_folder and not change.after:
            names = tree.names(change.path) if read_entry(tree, change.path) else []
            if change.path in staying or any(f"{change.path}/{n}" not in adjusted for n in names):
                continue
        adjusted[change.path] = change
    for change in list(adjusted.values()):  # `git gc` removes the folders that it has emptied
        if change.after and role_of(part.prefix + change.path):
            for folder in parents(change.path):
                is_inside = in_git_folder(os.path.dirname(part.prefix + folder))
                if is_inside and folder not in adjusted and not tree.stat(folder):
                    adjusted[folder] = Change(folder, None, Entry("directory", 0o755))
    return in_tree_order(list(adjusted.values()))


def _without(part: ChangeGroups, changes: list[Change], excluded: set[str]) -> list[Change]:
    """Takes out what is under these paths, and the removal of any folder that holds it."""
    holders = {folder for path in excluded for folder in parents(path)}

    def is_excluded(change: Change) -> bool:
        path = part.prefix + change.path
        is_holder = path in holders and bool(change.before)
        return is_holder or not excluded.isdisjoint((path, *parents(path)))

    return [change for change in changes if not is_excluded(change)]


def _update(
    part: ChangeGroups, contents: ContentFile, excluded: set[str]
) -> tuple[Update, list[Change]]:
    """Plans one folder's writes. Gives them, and the changes that then leave the review."""
    if not os.path.isdir(part.folder.path):
        raise NotFoundError(
            f"Nothing was applied: {part.folder.path} is gone.",
            "`sandroom review export` writes the command's files to another folder.",
        )
    wanted = _without(part, in_tree_order(part.applicable), excluded)
    update = Update(part.folder.path, contents, _reconcile_git_files(part, wanted))
    # Both sides fill caches and build folders. That must not stand in the way of the real work.
    clashes = {
        path
        for path, group in part.ignored.items()
        if any(change.path in update.conflicts for change in group)
    }
    if not clashes:
        return update, wanted
    for path in sorted(clashes):
        tell(f"held back: {quoted(path)} (ignored by git, and changed on the host too)")
    return _update(part, contents, excluded | clashes)


def _check_excluded(review: Review, parts: list[ChangeGroups], excluded: set[str]) -> None:
    paths = (part.prefix + change.path for part in parts for change in part.folder.changes)
    known = {above for path in paths for above in (path, *parents(path))}
    for path in sorted(excluded - known):
        raise InvalidRequestError(
            f"The review changes nothing at {path!r}.", f"Give a path from {review.project}."
        )


def _apply(kept: KeptReview, rules: Rules, protected: Sequence[str], excluded: set[str]) -> None:
    with kept.locked(), kept.contents() as contents:
        review = kept.load()
        parts = group_changes(review, contents, rules, protected)
        _check_excluded(review, parts, excluded)
        planned = [_update(part, contents, excluded) for part in parts]
        hint = (
            f"`sandroom review apply {kept.id} --exclude PATH` applies the rest, and `--exclude "
            f".git` leaves out the commits. `sandroom review export {kept.id} DIR` gives the files."
        )
        with Recording() as recording:
            recording.start([Path(folder.path) for folder in review.folders], review.command)
            apply([update for update, _ in planned], hint)
        applied: list[str] = []
        for index, (part, (_, finished)) in enumerate(zip(parts, planned, strict=True)):
            done = {change.path for change in finished}
            applied += part.file_paths(finished)
            rest = [change for change in part.folder.changes if change.path not in done]
            review.folders[index] = replace(part.folder, changes=rest, left_out={})
        if ".git" not in excluded:
            review.refs, review.commits = [], []
        kept.patch.unlink(missing_ok=True)
        if review.is_empty:
            kept.drop()
        else:
            kept.store(review)
    tell(f"applied the changes to {describe_files(applied)}")
    for line in held_back(parts, f"sandroom review apply {kept.id}"):
        tell(line)
    if not review.is_empty:
        tell(f"the rest is kept: sandroom review show {kept.id}")


def apply_review(
    kept: KeptReview, rules: Rules, protected: Sequence[str] = (), excluded: Sequence[str] = ()
) -> int:
    """Applies a review, and gives an exit code. It runs detached, so no signal cuts it short."""

    def work(_: int) -> int:
        _apply(kept, rules, protected, {os.path.normpath(path) for path in excluded})
        return 0

    return run_detached(work)


def export(kept: KeptReview, target: str, rules: Rules) -> list[ChangeGroups]:
    """Writes the command's version of each changed file to a new folder, without git's files."""
    with kept.contents() as contents:
        project = group_changes(kept.load(), contents, rules)[0]
        changes = {}
        for change in project.applicable:
            if not change.after or in_git_folder(change.path):
                continue
            changes[change.path] = Change(change.path, None, change.after)
            for folder in parents(change.path):
                changes.setdefault(folder, Change(folder, None, Entry("directory", 0o755)))
        os.mkdir(target)
        apply([Update(target, contents, in_tree_order(list(changes.values())))])
    return [project]
