"""Tells RPC sessions when a room that they know of sleeps, wakes or closes."""

from collections.abc import Callable

from sandroom.api.results import State

Subscriber = Callable[[str, State], None]
_MAX_REMEMBERED = 4096


class StateFeed:
    def __init__(self) -> None:
        self._subscribers: dict[str, set[Subscriber]] = {}  # by room
        self._latest: dict[str, State] = {}  # of the rooms that changed last, oldest first

    def latest(self, room: str) -> State | None:
        """Gives the state that was last published, which may be newer than that in a reply."""
        return self._latest.get(room)

    def subscribe(self, room: str, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(room, set()).add(subscriber)

    def unsubscribe(self, room: str, subscriber: Subscriber) -> None:
        subscribers = self._subscribers.get(room, set())
        subscribers.discard(subscriber)
        if not subscribers:
            self._subscribers.pop(room, None)

    def publish(self, room: str, state: State) -> None:
        if self._latest.get(room) in (state, "closed"):
            return
        self._latest.pop(room, None)
        self._latest[room] = state
        if len(self._latest) > _MAX_REMEMBERED:
            del self._latest[next(iter(self._latest))]
        for subscriber in list(self._subscribers.get(room, ())):
            subscriber(room, state)
