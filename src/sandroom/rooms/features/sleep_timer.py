"""Puts a room to sleep at a set time, however busy it is."""

import asyncio

from sandroom.rooms.room import LiveRoom


class SleepTimer:
    def __init__(self, room: LiveRoom) -> None:
        self._room = room
        self._timer: asyncio.TimerHandle | None = None
        room.when_gone(lambda: self.set(None))

    def set(self, seconds: float | None) -> None:
        """From now. None is never."""
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._room.sleep)
