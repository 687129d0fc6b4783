"""Handles on what a room changed in a copy-on-write mount."""

from sandroom.api.operations import rooms as ops
from sandroom.api.results import ChangeReport
from sandroom.sdk.transport.link import Link, blocking


class AsyncChanges:
    """The changes in a copy-on-write mount when they were read, without any later writes."""

    def __init__(self, link: Link, room: str, report: ChangeReport) -> None:
        self.files = report.files
        self.diff = report.diff
        self.skipped = report.skipped
        self._link = link
        self._room = room
        self._id = report.id

    async def apply(self) -> None:
        """Writes exactly these changes to the host, or none if the host changed one such file."""
        await self._link.call(ops.SettleChanges(room=self._room, changes=self._id, action="apply"))

    async def drop(self) -> None:
        """Undoes these changes in the room. Closing the room drops them too."""
        await self._link.call(ops.SettleChanges(room=self._room, changes=self._id, action="drop"))


class Changes:
    """The changes in a copy-on-write mount when they were read, without any later writes."""

    def __init__(self, inner: AsyncChanges) -> None:
        self._inner = inner
        self.files = inner.files
        self.diff = inner.diff
        self.skipped = inner.skipped

    apply = blocking(AsyncChanges.apply)
    drop = blocking(AsyncChanges.drop)
