"""The states of a room, and every transition between them. Does no I/O.

    RUNNING --SLEEP--> SLEEPING --WAKE--> RUNNING
    RUNNING or SLEEPING --CLOSE--> CLOSING --TORN_DOWN--> GONE

Any other event changes nothing. So a room closes once, and a closed one never wakes.
"""

import enum

from sandroom.api.results import State


class Phase(enum.Enum):
    RUNNING = enum.auto()
    SLEEPING = enum.auto()  # its processes are frozen, and use no CPU
    CLOSING = enum.auto()  # calls fail, and the teardown is under way
    GONE = enum.auto()  # nothing of it is left


class Event(enum.Enum):
    SLEEP = enum.auto()
    WAKE = enum.auto()
    CLOSE = enum.auto()  # it was asked to, reached its lifetime, or died
    TORN_DOWN = enum.auto()


_TRANSITIONS = {
    (Phase.RUNNING, Event.SLEEP): Phase.SLEEPING,
    (Phase.SLEEPING, Event.WAKE): Phase.RUNNING,
    (Phase.RUNNING, Event.CLOSE): Phase.CLOSING,
    (Phase.SLEEPING, Event.CLOSE): Phase.CLOSING,
    (Phase.CLOSING, Event.TORN_DOWN): Phase.GONE,
}
_STATES: dict[Phase, State] = {
    Phase.RUNNING: "running",
    Phase.SLEEPING: "sleeping",
    Phase.CLOSING: "closed",
    Phase.GONE: "closed",
}


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.RUNNING
        self.state: State = "running"  # the phase, as callers see it

    def apply(self, event: Event) -> bool:
        """Says whether the event moved the room to another phase."""
        phase = _TRANSITIONS.get((self.phase, event))
        if phase:
            self.phase, self.state = phase, _STATES[phase]
        return bool(phase)
