"""Hands a restored room the processes and interpreters that the saved one had."""

from sandroom.api.checkpoints import Carried
from sandroom.rooms.features.contexts import Contexts
from sandroom.rooms.features.processes import Processes
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.walls.jail.instance import GuestInstance


def describe(room: LinuxRoom, instance: GuestInstance) -> Carried:
    return Carried(
        processes=room.part(Processes).carried(),
        runners=room.part(Contexts).carried(),
        spare_runner=instance.runner.number if instance.runner else 0,
        supplied=sorted(room.supplied),
    )


def adopt(room: LinuxRoom, instance: GuestInstance, carried: Carried) -> None:
    """While it is frozen. A command that `exec` was waiting for runs on, unheard."""
    streams = instance.carried
    room.supplied.update(carried.supplied)
    instance.runner = streams.pop(carried.spare_runner, None)
    for process in carried.processes:
        if stream := streams.pop(process.stream, None):
            room.part(Processes).adopt(process, stream)
    for runner in carried.runners:
        room.part(Contexts).adopt(runner, streams.pop(runner.stream, None))
    while streams:
        streams.popitem()[1].end_input()
