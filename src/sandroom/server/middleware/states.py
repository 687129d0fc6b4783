"""Tells RPC sessions when a room that they know of sleeps, wakes or closes."""

from collections.abc import Callable

from sandroom.api.results import State

Subscriber = Callable[[str, State], None]


class StateFeed:
    def __init__(self) -> None:
        self._subscribers: dict[str, set[Subscriber]] = {}  # by room

    def subscribe(self, room: str, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(room, set()).add(subscriber)

    def unsubscribe(self, room: str, subscriber: Subscriber) -> None:
        subscribers = self._subscribers.get(room, set())
        subscribers.discard(subscriber)
        if not subscribers:
            self._subscribers.pop(room, None)

    def publish(self, room: str, state: State) -> None:
        for subscriber in list(self._subscribers.get(room, ())):
            subscriber(room, state)
