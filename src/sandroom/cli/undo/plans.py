"""A plan: what has to be written to reverse a step, and what stands in the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sandroom.cli.undo.entries import Entry, Files, Places, is_folder, is_within, same
from sandroom.cli.undo.store import Store

LATER = "was changed afterwards"


@dataclass
class Plan:
    """`before` and `after` are the step's files, and `now` has all of the project's."""

    places: Places
    store: Store
    before: Files
    after: Files
    now: Files
    excluded: Sequence[str] = ()
    is_resumed: bool = False  # an earlier attempt was interrupted

    changes: dict[str, Entry | None] = field(default_factory=dict)
    minor: set[str] = field(default_factory=set)  # changes that alone are no step
    refs: list[str] = field(default_factory=list)  # those that get another value
    conflicts: dict[str, str] = field(default_factory=dict)  # by path, with the reason
    obstacles: dict[str, str] = field(default_factory=dict)  # conflicts that no force overcomes

    def is_excluded(self, path: str) -> bool:
        return bool(self.excluded) and is_within(path, self.excluded)

    def conflict(self, path: str, why: str) -> None:
        if not self.is_excluded(path):
            self.conflicts[path] = why

    def obstacle(self, path: str, why: str) -> None:
        self.changes.pop(path, None)
        self.obstacles[path] = why

    def put(self, path: str, entry: Entry | None, conflict: str | None = None) -> None:
        """Plans for the path to hold `entry`, unless it does already."""
        if not (same(entry, self.now.get(path)) or self.is_excluded(path)):
            self.changes[path] = entry
            if conflict:
                self.conflict(path, conflict)

    def revert(self, path: str, *, is_minor: bool = False) -> None:
        """Plans for the path to be as it was before the step, if the step changed it."""
        before, after, now = self.before.get(path), self.after.get(path), self.now.get(path)
        if not same(before, after):
            # A file and a folder cannot replace each other in one move.
            is_halfway = self.is_resumed and not now and is_folder(before) != is_folder(after)
            self.put(path, before, None if same(after, now) or is_halfway else LATER)
        elif before and after and now and before.mode != after.mode == now.mode:
            self.changes |= {} if self.is_excluded(path) else {path: before}  # a folder's mode
        if is_minor:
            self.minor.add(path)
