"""Handles on what a room changed in a copy-on-write mount."""

from sandroom.api.operations import rooms as ops
from sandroom.api.results import ChangeReport
from sandroom.sdk.transport.link import Link, blocking


class AsyncChanges:
    """`Changes` for async code, which `AsyncRoom.changes` returns."""

    def __init__(self, link: Link, room: str, report: ChangeReport) -> None:
        self.files = report.files
        self.diff = report.diff
        self.skipped = report.skipped
        self._link = link
        self._room = room
        self._id = report.id

    async def apply(self) -> None:
        """Writes exactly these changes to the host's folder. The room must still be open.

        Raises:
            ConflictError: One of the files has changed on the host meanwhile. Nothing is written.
        """
        await self._link.call(ops.SettleChanges(room=self._room, changes=self._id, action="apply"))

    async def drop(self) -> None:
        """Undoes these changes in the room. Closing the room discards them too."""
        await self._link.call(ops.SettleChanges(room=self._room, changes=self._id, action="drop"))


class Changes:
    """What a room had changed in a copy-on-write mount when `Room.changes` was called.

    Later writes are not part of it, so what you apply is exactly what you have read.

    Attributes:
        files: A `FileChange` for each file that was added, modified or deleted.
        diff: The changes as text that `git apply` takes.
        skipped: The paths whose changes are never applied, such as symlinks that lead out of the
            mount.
    """

    def __init__(self, inner: AsyncChanges) -> None:
        self._inner = inner
        self.files = inner.files
        self.diff = inner.diff
        self.skipped = inner.skipped

    apply = blocking(AsyncChanges.apply)
    drop = blocking(AsyncChanges.drop)
