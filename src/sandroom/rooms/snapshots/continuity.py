"""Hands a restored room the processes and interpreters that the saved one had."""

from sandroom.api.checkpoints import Carried
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.walls.jail.instance import GuestInstance


def describe(opened: OpenLinuxRoom, instance: GuestInstance) -> Carried:
    return Carried(
        processes=opened.processes.carried(),
        runners=opened.contexts.carried(),
        spare_runner=instance.runner.number if instance.runner else 0,
        supplied=sorted(opened.room.supplied),
    )


def adopt(opened: OpenLinuxRoom, instance: GuestInstance, carried: Carried) -> None:
    """While it is frozen. A command that `exec` was waiting for runs on, unheard."""
    streams = instance.carried
    opened.room.supplied.update(carried.supplied)
    instance.runner = streams.pop(carried.spare_runner, None)
    for process in carried.processes:
        if stream := streams.pop(process.stream, None):
            opened.processes.adopt(process, stream)
    for runner in carried.runners:
        opened.contexts.adopt(runner, streams.pop(runner.stream, None))
    while streams:
        streams.popitem()[1].end_input()
