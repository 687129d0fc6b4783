"""Caches the room states that a server reports, so that reading one needs no round trip."""

from collections import deque
from collections.abc import Callable

from sandroom.api.results import State


class KnownStates:
    """Only open rooms are kept, so a room that is not here has closed."""

    def __init__(self, on_change: Callable[[str, State], None] = lambda room, state: None) -> None:
        self.open: dict[str, State] = {}
        self.outdated: set[str] = set()  # rooms whose changes the server no longer sends
        self._on_change = on_change
        # The notification that a room closed can overtake a reply that describes it as open.
        self._just_closed: deque[str] = deque(maxlen=64)

    def set(self, room: str, state: State) -> None:
        if room in self._just_closed:
            return
        before = self.open.get(room)
        if state == "closed":
            self._just_closed.append(room)
            self.open.pop(room, None)
        else:
            self.open[room] = state
        self.outdated.discard(room)
        if before not in (None, state):
            self._on_change(room, state)

    def mark_outdated(self) -> None:
        self.outdated.update(list(self.open))
