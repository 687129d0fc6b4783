"""One instance of a room with its features and doors, which is what most handlers get.

Each feature knows the room, and the room knows none of them. Each is made, and its module
imported, on first use, so a room pays only for what it uses.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from sandroom.api.images import HOST, Contents
from sandroom.rooms.features.processes import Processes
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.storage.cache import image_id

if TYPE_CHECKING:
    from sandroom.rooms.doors.network import NetworkDoor
    from sandroom.rooms.doors.proxy import ProxyDoor
    from sandroom.rooms.features.changes.tracker import Changes
    from sandroom.rooms.features.contexts import Contexts
    from sandroom.rooms.features.isolate_watches import IsolateWatches
    from sandroom.rooms.features.watches import Watches


class Workload(Protocol):
    """The database or agent that runs in an instance. The room's identity has its state."""

    saves_memory: bool  # if not, it starts its processes again by itself

    @property
    def is_busy(self) -> bool:
        """Whether a caller would lose something if the room were stored now."""

    def stopped(self) -> AbstractAsyncContextManager[None]:
        """Surrounds the saving of its room. It acknowledges no write meanwhile."""


class OpenRoom(ABC):
    def __init__(self, room: LiveRoom) -> None:
        self.room = room
        self.workload: Workload | None = None  # made on first use

    @property
    @abstractmethod
    def network(self) -> "NetworkDoor": ...

    @property
    @abstractmethod
    def watches(self) -> "Watches | IsolateWatches": ...

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """Gives the version of each part that the room runs on. It blocks."""


class OpenLinuxRoom(OpenRoom):
    room: LinuxRoom

    @cached_property
    def contexts(self) -> "Contexts":
        from sandroom.rooms.features.contexts import Contexts

        return Contexts(self.room)

    @cached_property
    def processes(self) -> Processes:
        return Processes(self.room)

    @cached_property
    def watches(self) -> "Watches":
        from sandroom.rooms.features.watches import Watches

        return Watches(self.room)

    @cached_property
    def changes(self) -> "Changes":
        from sandroom.rooms.features.changes.tracker import Changes

        return Changes(self.room)

    @cached_property
    def network(self) -> "ProxyDoor":
        from sandroom.rooms.doors.proxy import ProxyDoor

        return ProxyDoor(self.room)

    def versions(self) -> dict[str, str]:
        contents = self.room.exec_defaults.contents
        image = HOST if contents == Contents() else image_id(contents)
        return {**self.room.driver.versions(self.room.config), "image": image}
