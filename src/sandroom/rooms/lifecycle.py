"""The states of a room, and every transition between them. Does no I/O.

    NEW --STARTED--> RUNNING --SLEEP--> SLEEPING --WAKE--> RUNNING
    RUNNING or STORED --CHANGE--> CHANGING
    CHANGING --STARTED--> RUNNING        after a restore, a wake from disk, or a change that failed
    CHANGING --STOPPED--> STORED         after it went to disk, or failed to wake
    RUNNING or SLEEPING --LOST--> STORED     only a kept room outlives the death of its instance
    CHANGING --RELEASE--> RELEASED
    any of those but RELEASED --CLOSE--> CLOSING --TORN_DOWN--> GONE

Any other event changes nothing. So a room closes once, and a closed one never wakes.
"""

import enum

from sandroom.api.results import State


class Phase(enum.Enum):
    NEW = enum.auto()  # its first instance is starting
    RUNNING = enum.auto()
    SLEEPING = enum.auto()  # its processes are frozen, and use no CPU
    CHANGING = enum.auto()  # its instance is being replaced, saved or started, and calls wait
    STORED = enum.auto()  # it has no instance, and its files are on disk
    RELEASED = enum.auto()  # it is stored, and this process has let go of it
    CLOSING = enum.auto()  # calls fail, and the teardown is under way
    GONE = enum.auto()  # nothing of it is left


class Event(enum.Enum):
    STARTED = enum.auto()
    SLEEP = enum.auto()
    WAKE = enum.auto()
    CHANGE = enum.auto()
    STOPPED = enum.auto()
    LOST = enum.auto()
    RELEASE = enum.auto()
    CLOSE = enum.auto()  # it was asked to, reached its lifetime, or died
    TORN_DOWN = enum.auto()


_OPEN = (Phase.NEW, Phase.RUNNING, Phase.SLEEPING, Phase.CHANGING, Phase.STORED)
_TRANSITIONS = {
    (Phase.NEW, Event.STARTED): Phase.RUNNING,
    (Phase.RUNNING, Event.SLEEP): Phase.SLEEPING,
    (Phase.SLEEPING, Event.WAKE): Phase.RUNNING,
    (Phase.RUNNING, Event.CHANGE): Phase.CHANGING,
    (Phase.STORED, Event.CHANGE): Phase.CHANGING,
    (Phase.CHANGING, Event.STARTED): Phase.RUNNING,
    (Phase.CHANGING, Event.STOPPED): Phase.STORED,
    (Phase.RUNNING, Event.LOST): Phase.STORED,
    (Phase.SLEEPING, Event.LOST): Phase.STORED,
    (Phase.CHANGING, Event.RELEASE): Phase.RELEASED,
    **{(phase, Event.CLOSE): Phase.CLOSING for phase in _OPEN},
    (Phase.CLOSING, Event.TORN_DOWN): Phase.GONE,
}
# While a room is changing, callers see the state that it had before.
_STATES: dict[Phase, State] = {
    Phase.NEW: "running",
    Phase.RUNNING: "running",
    Phase.SLEEPING: "sleeping",
    Phase.STORED: "sleeping",
    Phase.RELEASED: "sleeping",
    Phase.CLOSING: "closed",
    Phase.GONE: "closed",
}


class Lifecycle:
    def __init__(self, phase: Phase = Phase.NEW) -> None:
        self.phase = phase
        self.state = _STATES[phase]  # the phase, as callers see it

    def apply(self, event: Event) -> bool:
        """Says whether the event moved the room to another phase."""
        phase = _TRANSITIONS.get((self.phase, event))
        if phase:
            self.phase, self.state = phase, _STATES.get(phase, self.state)
        return bool(phase)
