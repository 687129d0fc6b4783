"""What a room changed in a copy-on-write mount: captured, then applied or dropped."""

import asyncio
import errno
import os
import posixpath
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from sandroom.api.errors import (
    ConflictError,
    FileError,
    InvalidRequestError,
    NotFoundError,
    file_error,
)
from sandroom.api.operations import rooms as ops
from sandroom.api.results import ChangeReport, FileChange
from sandroom.api.specs import PRIVATE_FOLDER, Mount
from sandroom.api.units import format_size
from sandroom.rooms.features.changes.applying import Update, apply
from sandroom.rooms.features.changes.diffs import render
from sandroom.rooms.features.changes.entries import (
    CHUNK,
    Change,
    ContentFile,
    Entry,
    Metadata,
    Written,
    in_tree_order,
    parents,
    same,
)
from sandroom.rooms.features.changes.originals import Originals, is_link_out
from sandroom.rooms.features.changes.replay import replay, write_again
from sandroom.rooms.features.changes.upper_folder import TooLarge, UpperFolder
from sandroom.rooms.linux_room import LinuxRoom

_MAX_BYTES = 256 << 20  # a report is made in memory
_MAX_FORKED = 16 << 30  # for a room with no limit on its disk
_NAMES_ALLOWANCE = 64 << 20
_KEPT_FOR_DIFFS = 32 << 20  # of the host's files; the rest show as binary


@dataclass
class Captured:
    """A copy of what the room wrote in one mount, and how that differs from the host's files."""

    contents: ContentFile
    written: dict[str, Entry]  # as the room has them
    unread: dict[str, int]  # path: errno
    changes: list[Change] = field(default_factory=list)
    refused_modes: list[str] = field(default_factory=list)
    metadata: dict[str, Metadata] = field(default_factory=dict)  # as in DumpParser


class SavedMount(Struct, frozen=True):
    """What another instance of the room needs to know of a mount."""

    applied: dict[str, tuple[int, Entry]]  # as in Originals
    # These two are to be made again in this order, unless the room's disk or memory has them.
    changes: list[Change] = []
    written: list[Written] = []


class _Comparison:
    """Fills in a Captured from the host's side. Every method blocks."""

    def __init__(self, captured: Captured, originals: Originals, kept_for_diffs: int) -> None:
        self._captured = captured
        self._originals = originals
        self._limit = captured.contents.end + kept_for_diffs

    def _change(self, path: str, after: Entry | None) -> Change:
        contents = self._captured.contents
        return self._originals.change(path, after, contents if contents.end < self._limit else None)

    def add_written(self) -> tuple[list[str], list[str]]:
        """Gives the host's folders that are still folders in the room, and those that are not."""
        kept, replaced = [""], list[str]()
        for path, entry in self._captured.written.items():
            if self._originals.is_applied(path, entry):
                continue
            try:
                change = self._change(path, entry)
            except PermissionError:
                change = Change(path, None, entry, raced=True)
            if not same(change.before, change.after):
                self._captured.changes.append(change)
            elif change.before and change.before.mode != entry.mode:
                self._captured.refused_modes.append(path)
            if change.before and change.before.type == "directory":
                folders = kept if entry.type == "directory" else replaced
                folders.append(path)
        return kept, replaced

    def add_removed(self, folder: str, remaining: set[str]) -> None:
        try:
            for path in self._originals.paths_below(folder, but=remaining):
                if (change := self._change(path, None)).before:
                    self._captured.changes.append(change)
        except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
            self._captured.unread[folder] = error.errno or errno.EIO


async def capture(
    room: LinuxRoom,
    mount: Mount,
    originals: Originals,
    contents: ContentFile,
    *,
    budget: int,
    kept_for_diffs: int,
    is_last: bool = False,
) -> Captured:
    """Copies out at most `budget` bytes. `is_last` is as for UpperFolder."""
    upper = UpperFolder(room, mount, contents, budget, is_last)
    captured = Captured(contents, await upper.read(), upper.unread, metadata=upper.metadata)
    comparison = _Comparison(captured, originals, kept_for_diffs)
    kept, replaced = await asyncio.to_thread(comparison.add_written)
    for folder in replaced:
        await asyncio.to_thread(comparison.add_removed, folder, set())
    for folder in kept:  # a name that the room's listing lacks was deleted
        try:
            remaining = {info.name for info in await upper.listing(f"{mount.target}/{folder}")}
        except FileError as error:
            captured.unread[folder] = error.errno or errno.EIO
        else:
            await asyncio.to_thread(comparison.add_removed, folder, remaining)
    captured.changes = in_tree_order(captured.changes)
    return captured


def _split(captured: Captured) -> tuple[list[Change], list[str]]:
    """Gives the changes that can be applied, and the paths of those that are skipped."""
    applied, skipped = [], list(captured.refused_modes)
    for change in captured.changes:
        is_special = any(entry and entry.type == "other" for entry in (change.before, change.after))
        if is_special or is_link_out(captured.contents, change):
            skipped.append(change.path)
        else:
            applied.append(change)
    return applied, sorted(skipped)


def _report(report_id: str, captured: Captured) -> ChangeReport:
    changes, skipped = _split(captured)
    listed = [FileChange(change.path, change.type) for change in changes if not change.is_folder]
    diff = "".join(render(captured.contents, c.path, c.before, c.after) for c in changes)
    return ChangeReport(report_id, listed, diff, skipped)


def _written(captured: Captured, inner_mounts: set[str]) -> list[Written]:
    """Lists all of the upper folder, since even a file that equals the host's has its own time.

    Sockets are left out, and so is what lies under another mount.
    """
    return [
        Written(os.fsencode(f"./{path}" if path else "."), entry, metadata)
        for path, entry in {"": Entry("directory"), **captured.written}.items()
        if (metadata := captured.metadata.get(path))
        and not stat.S_ISSOCK(metadata.mode)
        and inner_mounts.isdisjoint((path, *parents(path)))
    ]


class Changes:
    """Reports, applies and drops the changes in a room's copy-on-write mounts."""

    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._lock = asyncio.Lock()
        self._latest: dict[Mount, tuple[str, Captured]] = {}
        self._originals = {
            mount: Originals(mount.source, room.started_ns)
            for mount in room.config.mounts
            if mount.copy_on_write
        }
        room.when_gone(self._forget_all)

    def _forget(self, mount: Mount) -> None:
        if latest := self._latest.pop(mount, None):
            latest[1].contents.file.close()

    def _forget_all(self) -> None:
        if not self._lock.locked():  # or a thread is still reading, and the files close when freed
            for mount in list(self._latest):
                self._forget(mount)

    def _mount(self, target: str | None) -> Mount:
        path = target and posixpath.normpath(self._room.path(target))
        if len(chosen := [mount for mount in self._originals if path in (None, mount.target)]) != 1:
            targets = [mount.target for mount in self._originals]
            raise InvalidRequestError(
                f"Name one copy-on-write mount. The room has: {targets}.",
                "Mount(source, target, copy_on_write=True) makes one.",
            )
        return chosen[0]

    async def _capture(
        self, mount: Mount, contents: ContentFile, maximum: int, *, kept_for_diffs: int
    ) -> Captured:
        too_large = ConflictError(
            f"The changes exceed {format_size(maximum)}.", "Use download, or a writable mount."
        )
        try:
            captured = await capture(
                self._room,
                mount,
                self._originals[mount],
                contents,
                budget=maximum + _NAMES_ALLOWANCE,
                kept_for_diffs=kept_for_diffs,
            )
        except TooLarge:
            raise too_large from None
        if sum(entry.size for entry in captured.written.values()) > maximum:
            raise too_large
        for path, number in captured.unread.items():
            raise file_error(number, path, hint="Make it readable in the room first.")
        return captured

    async def read(self, target: str | None) -> ChangeReport:
        """Captures a mount's changes. The report replaces that mount's previous one."""
        mount, report_id = self._mount(target), self._room.identity.new_name("c")
        async with self._lock:
            contents = ContentFile(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            try:
                captured = await self._capture(
                    mount, contents, _MAX_BYTES, kept_for_diffs=_KEPT_FOR_DIFFS
                )
                report = await asyncio.to_thread(_report, report_id, captured)
            except Exception:
                contents.file.close()
                raise
            self._forget(mount)
            self._latest[mount] = report_id, captured
        return report

    async def settle(self, op: ops.SettleChanges) -> None:
        """Applies a report's changes to the host, or reverts them in the room."""
        async with self._lock:
            mount = next((m for m, latest in self._latest.items() if latest[0] == op.changes), None)
            if not mount:
                raise NotFoundError(
                    "Those changes are settled or outdated.", "Call changes() again."
                )
            captured = self._latest[mount][1]
            paths = [change.path for change in captured.changes]
            self._room.audit.record(f"mount.{op.action}", source=mount.source, paths=paths)
            if op.action == "apply":
                await asyncio.to_thread(self._apply, mount, captured)
            else:
                await self._drop(mount, captured.changes)
            self._forget(mount)

    def _apply(self, mount: Mount, captured: Captured) -> None:
        changes, _ = _split(captured)
        apply([Update(mount.source, captured.contents, changes)])
        files_written = (c.path for c in changes if c.after and c.after.type != "directory")
        self._originals[mount].note_applied({p: captured.written[p] for p in files_written})

    async def _drop(self, mount: Mount, changes: list[Change]) -> None:
        tree = self._originals[mount].tree

        def read_original(path: str, entry: Entry) -> Iterator[bytes]:
            if entry.type == "symlink":
                yield tree.read_link(path)
            else:
                with tree.open(path) as file:
                    yield from iter(partial(file.read, CHUNK), b"")

        reverted = [Change(change.path, change.after, change.before) for change in changes]
        await replay(self._room, mount.target, reverted, read_original)

    async def _capture_all(self, mount: Mount, contents: ContentFile) -> Captured:
        maximum = self._room.quota.disk or _MAX_FORKED
        async with self._lock:
            return await self._capture(mount, contents, maximum, kept_for_diffs=0)

    async def first_unapplied(self) -> str | None:
        """Gives the target of a mount of the caller's that has changes, if there is one."""
        for mount in self._originals:
            if not mount.target.startswith(f"{PRIVATE_FOLDER}/"):
                with tempfile.TemporaryFile(buffering=0) as file:
                    if (await self._capture_all(mount, ContentFile(file))).changes:
                        return mount.target
        return None

    def saved_state(self) -> dict[str, SavedMount]:
        return {m.target: SavedMount(dict(known.applied)) for m, known in self._originals.items()}

    async def save(self, contents: ContentFile) -> dict[str, SavedMount]:
        """Like `saved_state`, with all that the room wrote in its mounts copied to `contents`."""
        saved, targets = {}, [mount.target for mount in self._room.config.mounts]
        for mount, known in self._originals.items():
            captured = await self._capture_all(mount, contents)
            removals = [Change(c.path, c.before) for c in captured.changes if c.before]
            inner = {posixpath.relpath(target, mount.target) for target in targets}
            written = _written(captured, inner)
            saved[mount.target] = SavedMount(dict(known.applied), removals, written)
        return saved

    def adopt(self, saved: dict[str, SavedMount]) -> None:
        """Learns what the last instance applied, which is then no conflict with the host."""
        for mount, originals in self._originals.items():
            originals.applied.update(saved[mount.target].applied)

    async def repeat(self, saved: dict[str, SavedMount], contents: ContentFile) -> None:
        """Makes the changes that were saved from a room with the same mounts."""
        for target, mount in saved.items():
            await replay(self._room, target, mount.changes, lambda _, entry: contents.chunks(entry))
            await write_again(self._room, target, mount.written, contents)

    async def copy_to(self, fork: "Changes") -> None:
        """Repeats the changes in a fork with the same mounts."""
        with tempfile.TemporaryFile(buffering=0) as file:
            saved = await self.save(contents := ContentFile(file))
            fork.adopt(saved)
            await fork.repeat(saved, contents)
